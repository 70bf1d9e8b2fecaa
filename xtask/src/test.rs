//! `cargo xtask test`, `soak` and `bench`: each builds as the user, and runs the daemon as root.

use std::{ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::shell::{self, Profile};

/// The programs that the scenarios run, each with its Debian package.
const TOOLS: &[(&str, &str)] = &[
    ("bindfs", "bindfs"),
    ("blkid", "util-linux"),
    ("busybox", "busybox-static"),
    ("dmsetup", "dmsetup"),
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
    ("runc", "runc"),
    ("socat", "socat"),
];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let scenarios = build_scenarios()?;
    shell::run(
        shell::cargo().args(["test", "--locked", "--package", "mountscope", "--"]).args(arguments),
    )?;
    shell::run(shell::as_root(scenarios).args(arguments))
}

pub fn soak(minutes: u32, profile: Profile) -> Result<()> {
    shell::require(&[("bpftool", "bpftool")])?;
    shell::run(with_daemon("mountscope-tests", profile)?.arg(minutes.to_string()))
}

pub fn bench(arguments: &[OsString]) -> Result<()> {
    shell::require(&[("findmnt", "util-linux"), ("mountsnoop", "libbpf-tools"), ("runc", "runc")])?;
    shell::run(with_daemon("mountscope-bench", Profile::ReleaseLto)?.args(arguments))
}

/// Builds the program of `package`, and the daemon with `profile`. Returns a command that runs the
/// program as root and tells it to use that daemon.
fn with_daemon(package: &str, profile: Profile) -> Result<Command> {
    let mut daemon = OsString::from("MOUNTSCOPE_BINARY=");
    daemon.push(shell::build_daemon(profile)?);
    let (_, program) = shell::executables(&["build", "--package", package])?
        .pop()
        .context("cargo built no executable")?;
    let mut command = shell::as_root("env");
    command.arg(daemon).arg(program);
    Ok(command)
}

/// Builds the scenarios and the debug daemon that they run. Returns the scenarios' executable.
pub fn build_scenarios() -> Result<PathBuf> {
    shell::require(TOOLS)?;
    shell::build_daemon(Profile::Dev)?;
    let built = shell::executables(&["test", "--package", "mountscope-tests", "--no-run"])?;
    Ok(built
        .into_iter()
        .find(|(name, _)| name == "scenarios")
        .context("cargo built no scenarios")?
        .1)
}
