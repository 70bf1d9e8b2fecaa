//! `cargo xtask test`: unit tests as the user, scenarios as root.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell;

/// What the scenarios run, and the Debian package of each.
const TOOLS: &[(&str, &str)] = &[
    ("findmnt", "util-linux"),
    ("gzip", "gzip"),
    ("setsid", "util-linux"),
    ("unshare", "util-linux"),
    ("losetup", "mount"),
    ("mkfs.ext4", "e2fsprogs"),
];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let scenarios = build_scenarios()?;
    shell::run(
        shell::cargo().args(["test", "--locked", "--package", "mountscope", "--"]).args(arguments),
    )?;
    shell::run(shell::as_root(scenarios).args(arguments))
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
