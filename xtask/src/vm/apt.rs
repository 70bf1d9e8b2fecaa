//! Downloads Debian packages and unpacks them into a directory, without installing them.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::shell;

/// Runs `attempt`, and if it fails, again after `apt-get update`. apt's lists of packages can be
/// missing, or so old that the archive no longer has the versions that they name.
pub fn retry_with_fresh_lists<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt().or_else(|error| {
        eprintln!("{error:#}; updating the package lists");
        shell::run(shell::as_root("apt-get").args(["update", "-qq"]))?;
        attempt()
    })
}

/// The package that a metapackage stands for today.
pub fn resolve(metapackage: &str) -> Result<String> {
    let relations = shell::output(apt("apt-cache").args(["depends", metapackage]))?;
    let package = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(package.with_context(|| format!("apt does not know {metapackage}"))?.to_owned())
}

/// The packages that installing `packages` would add to this machine.
pub fn missing_for(packages: &[&str]) -> Result<Vec<String>> {
    let plan = shell::output(
        apt("apt-get").args(["install", "--simulate", "--no-install-recommends"]).args(packages),
    )?;
    let added = |line: &str| {
        let (package, versions) = line.strip_prefix("Inst ")?.split_once(' ')?;
        // Upgrades are left out. Their lines give the installed version first, in square brackets.
        (!versions.starts_with('[')).then(|| package.to_owned())
    };
    Ok(plan.lines().filter_map(added).collect())
}

pub fn unpack(packages: &[String], into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    let downloads = tempfile::tempdir_in(into)?;
    shell::run(
        apt("apt-get")
            .current_dir(&downloads)
            // apt downloads as the user `_apt`, who cannot write here, and would warn about it.
            .args(["download", "-qq", "-oAPT::Sandbox::User=root"])
            .args(packages),
    )?;
    for archive in downloads.path().read_dir()? {
        shell::run(Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(into))?;
    }
    Ok(())
}

fn apt(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("LC_ALL", "C");
    command
}
