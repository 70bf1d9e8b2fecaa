//! Sets stable Rust up to build for other targets. For BPF, every machine builds the same bytes.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    conda::{self, Dependencies},
    shell,
};

/// Set when cargo runs xtask as its `RUSTC_WRAPPER`.
pub const AS_RUSTC_WRAPPER: &str = "XTASK_WRAPS_RUSTC";

/// The release of Rust that built the committed object. Another release would build other bytes.
const RUST: &str = env!("CARGO_PKG_RUST_VERSION");
/// The version of bpf-linker. It uses rustc's own LLVM, so no other LLVM needs to be installed.
const LINKER: &str = "0.10.3";

pub struct Toolchain {
    sysroot: PathBuf,
    library: PathBuf,
    linker: PathBuf,
}

impl Toolchain {
    pub fn install() -> Result<Self> {
        let version = shell::output(Command::new("rustc").arg("--version"))?;
        ensure!(
            version.starts_with(&format!("rustc {RUST}.")),
            "the probes are built with Rust {RUST}, and this is {version}: \
             run `cargo +{RUST} xtask ...`"
        );
        Ok(Self { library: standard_library()?, linker: linker()?, sysroot: sysroot()? })
    }

    /// Cargo, set to run `subcommand` on the package in `directory` for the BPF target.
    pub fn cargo(&self, subcommand: &str, directory: &Path) -> Result<Command> {
        shell::run(shell::cargo().current_dir(directory).args(["fetch", "--locked", "--quiet"]))?;
        let mut flags = vec![
            // Only aya-ebpf's bindings look at this. The probes serve every architecture, because
            // they are given their offsets when they are loaded.
            r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
            "-Cdebuginfo=2".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            format!("-Clinker={}", self.linker.display()),
        ];
        // The object must hold no path of this machine. If several prefixes match a path, rustc
        // uses the last one.
        let mut remap = |from: &Path, to: &str| {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()))
        };
        remap(shell::checkout(), "/mountscope");
        remap(&self.library, "/rust");
        for registry in registry_sources()? {
            remap(&registry, "/crates");
        }
        let mut cargo = shell::cargo();
        cargo
            .current_dir(directory)
            .args([
                subcommand,
                "--locked",
                "--release",
                "--target=bpfel-unknown-none",
                "-Zbuild-std=core",
            ])
            .env("CARGO_TARGET_DIR", shell::checkout().join("target/ebpf"))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library)
            .env("RUSTC_WRAPPER", env::current_exe()?)
            .env(AS_RUSTC_WRAPPER, "1");
        Ok(cargo)
    }

    /// Copies an object without its DWARF debug information, but with its BTF.
    pub fn strip(&self, from: &Path, to: &Path) -> Result<()> {
        let host = shell::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
        let objcopy = self.sysroot.join(format!("lib/rustlib/{host}/bin/rust-objcopy"));
        shell::run(
            Command::new(objcopy)
                .env("LD_LIBRARY_PATH", self.sysroot.join("lib"))
                .arg("--strip-debug")
                .args([from, to]),
        )
    }
}

/// Runs rustc with a `-C metadata` that, unlike cargo's, does not depend on where the source is.
pub fn wrap_rustc() -> anyhow::Error {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let Some((rustc, arguments)) = arguments.split_first() else {
        return anyhow::anyhow!("no compiler to run");
    };
    let variable = |name| env::var(name).unwrap_or_default();
    let pinned = OsString::from(format!(
        "metadata={}-{}",
        variable("CARGO_PKG_NAME"),
        variable("CARGO_PKG_VERSION")
    ));
    let for_bpf = arguments.iter().any(|argument| argument == "bpfel-unknown-none");
    let pin = |argument| {
        if for_bpf && OsString::as_os_str(argument).as_encoded_bytes().starts_with(b"metadata=") {
            &pinned
        } else {
            argument
        }
    };
    Command::new(rustc).args(arguments.iter().map(pin)).exec().into()
}

fn linker() -> Result<PathBuf> {
    let root = shell::cache()?.join(format!("bpf-linker-{LINKER}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        shell::run(
            shell::cargo()
                .args([
                    "install",
                    "bpf-linker",
                    "--version",
                    LINKER,
                    "--locked",
                    "--debug",
                    "--root",
                ])
                .arg(&root),
        )?;
    }
    Ok(linker)
}

fn sysroot() -> Result<PathBuf> {
    Ok(shell::output(Command::new("rustc").args(["--print", "sysroot"]))?.into())
}

/// Has cargo build for `target`, with the standard library from source, so that it works where rustup cannot add one.
pub fn for_another_target(cargo: &mut Command, target: &str) -> Result<()> {
    cargo
        .args(["-Zbuild-std", "--target", target])
        // Build scripts notice RUSTC_BOOTSTRAP, so they would be run again at every change of target.
        .env("CARGO_TARGET_DIR", shell::checkout().join("target/cross"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", standard_library()?);
    Ok(())
}

/// The source of the standard library: rustup's, or conda-forge's where rustup cannot download.
pub fn standard_library() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let prefix = shell::cache()?.join(format!("rust-src-{RUST}"));
    let sysroot = sysroot()?;
    let installed = || {
        [&sysroot, &prefix]
            .map(|root| root.join(LIBRARY))
            .into_iter()
            .find(|library| library.exists())
    };
    if installed().is_none()
        && shell::run(Command::new("rustup").args(["component", "add", "rust-src"])).is_err()
    {
        conda::install(&[format!("rust-src={RUST}.0")], Dependencies::Without, &prefix)
            .context("rust-src could be installed neither by rustup nor from conda-forge")?;
    }
    installed().context("rust-src is not where it was installed")
}

fn registry_sources() -> Result<Vec<PathBuf>> {
    let home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")));
    let sources = home.context("neither CARGO_HOME nor HOME is set")?.join("registry/src");
    sources.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}
