//! Running other programs.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use serde_json::Value;

use crate::architecture::Architecture;

/// The root of the repository.
pub fn checkout() -> &'static Path {
    // Cargo does not rebuild xtask in a copy of a checkout, so the path that was compiled in can be
    // that of the original. The variable that cargo sets at run time is therefore preferred.
    static XTASK: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("CARGO_MANIFEST_DIR")
            .map(PathBuf::from)
            .filter(|directory| directory.ends_with("xtask"))
            .unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into())
    });
    XTASK.parent().unwrap_or(&XTASK)
}

/// Where downloaded and built tools are kept, across checkouts.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("mountscope"))
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Cargo set these variables to describe xtask. If they were passed on, build scripts that watch
    // them would see a change and run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// A command that runs `program` as root, through sudo if needed.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if Uid::effective().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    sudo.args(
        env::vars()
            .filter(|(name, _)| name == "CI" || name.starts_with("MOUNTSCOPE_"))
            .map(|(name, value)| format!("{name}={value}")),
    );
    sudo.arg(program);
    sudo
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot start {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

pub fn sha256(file: &Path) -> Result<String> {
    let line = output(Command::new("sha256sum").stdin(File::open(file)?))?;
    Ok(line.split(' ').next().unwrap_or_default().to_owned())
}

/// Runs a cargo command that builds, and returns the target name and path of each executable.
pub fn executables(cargo: &mut Command, for_rustc: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    let messages =
        output(cargo.args(["--message-format=json-render-diagnostics", "--"]).args(for_rustc))?;
    let executable = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((
            message["target"]["name"].as_str()?.to_owned(),
            message["executable"].as_str()?.into(),
        ))
    };
    Ok(messages.lines().filter_map(executable).collect())
}

/// The profiles that the daemon is built with. The workspace's `Cargo.toml` defines them.
#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    /// Optimised, and quick to build.
    Release,
    /// Optimised as a whole, for packages and benchmarks.
    ReleaseLto,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dev => "dev",
            Self::Release => "release",
            Self::ReleaseLto => "release-lto",
        }
    }
}

pub fn build_daemon(architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    build("mountscope", architecture, profile)
}

pub fn build(package: &str, architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    let mut cargo = architecture.cargo("build")?;
    let mut built =
        executables(cargo.args(["--package", package, "--profile", profile.name()]), &[])?;
    Ok(built.pop().context("cargo built no executable")?.1)
}

/// The daemon to test: the one that `MOUNTSCOPE_BINARY` names, or else one that is built now.
pub fn daemon_under_test(architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    match env::var_os("MOUNTSCOPE_BINARY") {
        Some(path) => Ok(path.into()),
        None => build_daemon(architecture, profile),
    }
}

/// Takes pairs of a program and its Debian package, and installs those whose program is missing.
pub fn require(tools: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<&str> = tools
        .iter()
        .filter(|(program, _)| find(program).is_none())
        .map(|(_, package)| *package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        find("apt-get").is_some(),
        "some programs are missing: install your distribution's equivalent of these Debian \
         packages: {}",
        missing.join(" ")
    );
    run(as_root("apt-get").args(["update", "-qq"]))?;
    run(as_root("env")
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "install",
            "-qqy",
            "--no-install-recommends",
        ])
        .args(missing))
}

/// Looks for a program in PATH, and in the sbin directories, which a user's PATH may lack.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(program))
        .find(|file| file.is_file())
}
