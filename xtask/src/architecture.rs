//! The architectures that mountscope is built for, and how to build for one that is not this machine's.

use std::process::Command;

use anyhow::{Result, bail};

use crate::{shell, toolchain};

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    pub fn of_this_machine() -> Result<Self> {
        match Self::ALL.into_iter().find(|architecture| architecture.is_native()) {
            Some(architecture) => Ok(architecture),
            None => bail!("there are no probes for {}", std::env::consts::ARCH),
        }
    }

    pub fn is_native(self) -> bool {
        self.processor() == std::env::consts::ARCH
    }

    /// The name that Debian and OCI use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The name that Rust, gcc and QEMU use.
    pub fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Debian's name for the 32-bit architecture whose programs this one can run.
    pub fn narrow_name(self) -> &'static str {
        match self {
            Self::Amd64 => "i386",
            Self::Arm64 => "armhf",
        }
    }

    /// Cargo, set to run `subcommand` for this architecture.
    pub fn cargo(self, subcommand: &str) -> Result<Command> {
        let mut cargo = shell::cargo();
        cargo.args([subcommand, "--locked"]);
        if self.is_native() {
            return Ok(cargo);
        }
        let gcc = format!("{}-linux-gnu-gcc", self.processor());
        let compiler = format!("gcc-{}-linux-gnu", self.processor().replace('_', "-"));
        let libc = format!("libc6-dev-{}-cross", self.name());
        shell::require(&[(&gcc, &compiler), (&gcc, &libc)])?;
        let target = format!("{}-unknown-linux-gnu", self.processor());
        cargo.args(["--config", &format!("target.{target}.linker='{gcc}'")]);
        toolchain::for_another_target(&mut cargo, &target)?;
        Ok(cargo)
    }
}
