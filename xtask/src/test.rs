//! `cargo xtask test`, `soak` and `bench`: each builds as the user, and runs the daemon as root.

use std::{ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::shell;

/// What the scenarios run, and the Debian package of each.
const TOOLS: &[(&str, &str)] = &[
    ("bindfs", "bindfs"),
    ("blkid", "util-linux"),
    ("findmnt", "util-linux"),
    ("fusermount3", "fuse3"),
    ("gzip", "gzip"),
    ("setsid", "util-linux"),
    ("unshare", "util-linux"),
    ("losetup", "mount"),
    ("mkfs.btrfs", "btrfs-progs"),
    ("mkfs.ext4", "e2fsprogs"),
    ("mkfs.xfs", "xfsprogs"),
    ("mksquashfs", "squashfs-tools"),
    ("sfdisk", "fdisk"),
    ("openssl", "openssl"),
    ("socat", "socat"),
];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let scenarios = build_scenarios()?;
    shell::run(
        shell::cargo().args(["test", "--locked", "--package", "mountscope", "--"]).args(arguments),
    )?;
    shell::run(shell::as_root(scenarios).args(arguments))
}

pub fn soak(minutes: u32, profile: &str) -> Result<()> {
    shell::require(&[("bpftool", "bpftool")])?;
    shell::run(beside_daemon("mountscope-tests", profile)?.arg(minutes.to_string()))
}

pub fn bench(arguments: &[OsString]) -> Result<()> {
    shell::require(&[("findmnt", "util-linux"), ("mountsnoop", "libbpf-tools")])?;
    shell::run(beside_daemon("mountscope-bench", "release")?.args(arguments))
}

/// A package's program, set to run the daemon of `profile`.
fn beside_daemon(package: &str, profile: &str) -> Result<Command> {
    let mut daemon = OsString::from("MOUNTSCOPE_BINARY=");
    daemon.push(shell::build_daemon(profile)?);
    let (_, program) = shell::executables(&["build", "--package", package])?
        .pop()
        .context("cargo built no executable")?;
    let mut command = shell::as_root("env");
    command.arg(daemon).arg(program);
    Ok(command)
}

/// Builds the scenarios, and the daemon where they look for it.
pub fn build_scenarios() -> Result<PathBuf> {
    shell::require(TOOLS)?;
    shell::build_daemon("dev")?;
    let built = shell::executables(&["test", "--package", "mountscope-tests", "--no-run"])?;
    Ok(built
        .into_iter()
        .find(|(name, _)| name == "scenarios")
        .context("cargo built no scenarios")?
        .1)
}
