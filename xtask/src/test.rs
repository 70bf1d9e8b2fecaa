//! `cargo xtask test`, `soak` and `bench`: each builds as the user, and runs the daemon as root.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    shell::{self, Profile},
};

/// The programs that the scenarios run, each with its Debian package.
pub const TOOLS: &[(&str, &str)] = &[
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
    let scenarios = build_scenarios(Architecture::of_this_machine()?, Profile::Dev)?.scenarios;
    shell::run(
        shell::cargo().args(["test", "--locked", "--package", "mountscope", "--"]).args(arguments),
    )?;
    shell::run(shell::as_root(scenarios).args(arguments))
}

pub fn soak(minutes: u32, profile: Profile) -> Result<()> {
    shell::require(&[("bpftool", "bpftool")])?;
    let words = with_daemon("mountscope-tests", profile)?;
    shell::run(shell::as_root("env").args(words).arg(minutes.to_string()))
}

pub fn bench(kernel: Option<&str>, arguments: &[OsString]) -> Result<()> {
    shell::require(&[("findmnt", "util-linux"), ("mountsnoop", "libbpf-tools"), ("runc", "runc")])?;
    let words = with_daemon("mountscope-bench", Profile::ReleaseLto)?;
    let mut env = match kernel {
        None => shell::as_root("env"),
        Some(kernel) => {
            let mut guest = Command::new(std::env::current_exe()?);
            guest.args(["vm", kernel, "--count-instructions", "--memory", "2048", "--", "env"]);
            guest
        }
    };
    shell::run(env.args(words).args(arguments))
}

/// Builds the program of `package`, and the daemon with `profile`. Returns the arguments with which
/// `env` runs the program and tells it to use that daemon.
fn with_daemon(package: &str, profile: Profile) -> Result<[OsString; 2]> {
    let mut daemon = OsString::from("MOUNTSCOPE_BINARY=");
    daemon.push(shell::build_daemon(Architecture::of_this_machine()?, profile)?);
    let (_, program) =
        shell::executables(shell::cargo().args(["build", "--locked", "--package", package]), &[])?
            .pop()
            .context("cargo built no executable")?;
    Ok([daemon, program.into()])
}

/// The executables of the scenarios, and of the daemon that they run.
pub struct Built {
    pub scenarios: PathBuf,
    pub daemon: PathBuf,
}

impl Built {
    /// Makes copies, which a later build cannot replace.
    pub fn copy_to(&self, directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let copies =
            Self { scenarios: directory.join("scenarios"), daemon: directory.join("mountscope") };
        fs::copy(&self.scenarios, &copies.scenarios)?;
        fs::copy(&self.daemon, &copies.daemon)?;
        Ok(copies)
    }
}

pub fn build_scenarios(architecture: Architecture, profile: Profile) -> Result<Built> {
    shell::require(TOOLS)?;
    let daemon = shell::build_daemon(architecture, profile)?;
    let mut cargo = architecture.cargo("test")?;
    cargo.args(["--package", "mountscope-tests", "--no-run", "--profile", profile.name()]);
    let mut built = shell::executables(cargo.args(["--test", "scenarios"]), &[])?.into_iter();
    let scenarios = built.find(|(name, _)| name == "scenarios");
    Ok(Built { scenarios: scenarios.context("cargo built no scenarios")?.1, daemon })
}
