//! `cargo xtask test`, `soak` and `bench`: each builds as the user, and runs the daemon as root.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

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
    ("mountpoint", "util-linux"),
    ("sfdisk", "fdisk"),
    ("openssl", "openssl"),
    ("rclone", "rclone"),
    ("runc", "runc"),
    ("/usr/lib/openssh/sftp-server", "openssh-sftp-server"),
    ("sshfs", "sshfs"),
    ("socat", "socat"),
];

/// The packages that are not part of the product. Of these, only xtask has unit tests.
const DEVELOPMENT_PACKAGES: [&str; 4] =
    ["mountscope-bench", "mountscope-test-macros", "mountscope-tests", "xtask"];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let scenarios = build_scenarios(Architecture::of_this_machine()?, Profile::Dev)?.scenarios;
    let commands = || unit_tests().into_iter().chain([shell::as_root(&scenarios)]);
    if let Some(name) = arguments.first().filter(|word| !word.as_encoded_bytes().starts_with(b"-"))
    {
        let mut matches = 0;
        for mut command in commands() {
            matches += names(command.arg(name))?.len();
        }
        ensure!(matches > 0, "no test has {} in its name", name.display());
    }
    commands().try_for_each(|mut command| shell::run(command.args(arguments)))
}

/// The commands that run the unit tests, ready for the test runner's arguments.
///
/// Cargo gives a dependency the features that any of the selected packages wants. So the product is
/// tested apart from the other packages, and reuses the dependencies that were built for the daemon.
fn unit_tests() -> [Command; 2] {
    let mut product = vec!["--workspace"];
    product.extend(DEVELOPMENT_PACKAGES.iter().flat_map(|package| ["--exclude", package]));
    [product, vec!["--package", "xtask"]].map(|packages| {
        let mut cargo = shell::cargo();
        // `--tests` leaves out the doc tests, for which each library would be compiled again.
        cargo.args(["test", "--locked", "--tests"]).args(packages).arg("--");
        cargo
    })
}

/// The names of the tests that a test runner would run or ignore.
pub fn names(runner: &mut Command) -> Result<Vec<String>> {
    let list = shell::output(runner.arg("--list"))?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

pub fn soak(minutes: u32, profile: Profile) -> Result<()> {
    shell::require(&[("bpftool", "bpftool"), ("mkfs.ext4", "e2fsprogs"), ("runc", "runc")])?;
    let words = with_daemon("mountscope-tests", profile)?;
    shell::run(shell::as_root("env").args(words).arg(minutes.to_string()))
}

pub fn bench(kernel: Option<&str>, arguments: &[OsString]) -> Result<()> {
    shell::require(&[
        ("findmnt", "util-linux"),
        ("fio", "fio"),
        ("mountsnoop", "libbpf-tools"),
        ("runc", "runc"),
        ("sqlite3", "sqlite3"),
        ("/usr/bin/time", "time"),
    ])?;
    let mut plugin = OsString::from("MOUNTSCOPE_PLUGIN=");
    plugin.push(shell::build(
        "kubectl-mountscope",
        Architecture::of_this_machine()?,
        Profile::ReleaseLto,
    )?);
    let words = with_daemon("mountscope-bench", Profile::ReleaseLto)?;
    let mut env = match kernel {
        None => shell::as_root("env"),
        Some(kernel) => {
            let mut guest = Command::new(std::env::current_exe()?);
            guest.args(["vm", kernel, "--count-instructions", "--memory", "2048", "--", "env"]);
            guest
        }
    };
    shell::run(env.arg(plugin).args(words).args(arguments))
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
    let daemon = shell::daemon_under_test(architecture, profile)?;
    Ok(Built { scenarios: build_only_scenarios(architecture, profile)?, daemon })
}

/// Builds the executable of the scenarios, without the daemon and the tools that they run.
pub fn build_only_scenarios(architecture: Architecture, profile: Profile) -> Result<PathBuf> {
    let mut cargo = architecture.cargo("test")?;
    cargo.args(["--package", "mountscope-tests", "--no-run", "--profile", profile.name()]);
    let mut built = shell::executables(cargo.args(["--test", "scenarios"]), &[])?.into_iter();
    let scenarios = built.find(|(name, _)| name == "scenarios");
    Ok(scenarios.context("cargo built no scenarios")?.1)
}
