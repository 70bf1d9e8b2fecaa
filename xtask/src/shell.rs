//! Running other programs.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use serde_json::Value;

pub fn checkout() -> &'static Path {
    // Cargo does not rebuild xtask in a copy of a checkout, so the built-in path can be stale.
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
    // These describe xtask itself, and would make build scripts that watch them run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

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

/// Runs a cargo command that builds, and gives each executable with its target's name.
pub fn executables(arguments: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    let messages = output(
        cargo().args(arguments).args(["--locked", "--message-format=json-render-diagnostics"]),
    )?;
    let executable = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((
            message["target"]["name"].as_str()?.to_owned(),
            message["executable"].as_str()?.into(),
        ))
    };
    Ok(messages.lines().filter_map(executable).collect())
}

pub fn build_daemon(profile: &str) -> Result<PathBuf> {
    let mut built = executables(&["build", "--package", "mountscope", "--profile", profile])?;
    Ok(built.pop().context("cargo built no executable")?.1)
}

/// Installs the Debian packages whose programs are missing, given as (program, package).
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
        "install your distribution's equivalent of: {}",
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

/// Looks in PATH, and where root's programs are.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(program))
        .find(|file| file.is_file())
}
