//! Downloads Debian packages and unpacks them into a directory, without installing them.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
};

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

/// A collection of packages, as apt sees it with these options.
pub struct Archive {
    options: Vec<String>,
}

impl Archive {
    /// What this machine would install from.
    pub fn of_this_machine() -> Self {
        Self { options: Vec::new() }
    }

    /// A suite of Debian for an architecture, read from this machine's mirror. Its lists are kept in
    /// `directory`, so that this machine's own apt is left alone, and nothing counts as installed.
    pub fn suite(suite: &str, architecture: &str, directory: &Path) -> Result<Self> {
        let mirrors = shell::output(Self::of_this_machine().apt("apt-get").args([
            "indextargets",
            "--format=$(REPO_URI)",
            "Origin: Debian",
            "Label: Debian",
        ]))?;
        let mirror = mirrors.lines().next().context("apt has no mirror of Debian")?;
        let directory = directory.join(format!("{suite}-{architecture}"));
        fs::create_dir_all(directory.join("lists/partial"))?;
        fs::write(directory.join("sources.list"), format!("deb {mirror} {suite} main\n"))?;
        let directory = directory.display();
        let archive = Self {
            options: vec![
                format!("-oDir::Etc::SourceList={directory}/sources.list"),
                "-oDir::Etc::SourceParts=-".to_owned(),
                format!("-oDir::State::Lists={directory}/lists"),
                "-oDir::State::Status=/dev/null".to_owned(),
                format!("-oDir::Cache={directory}"),
                format!("-oAPT::Architecture={architecture}"),
                format!("-oAPT::Architectures={architecture}"),
            ],
        };
        shell::run(archive.apt("apt-get").args(["update", "-qq"]))?;
        Ok(archive)
    }

    pub fn names_beginning(&self, prefix: &str) -> Result<Vec<String>> {
        let names = shell::output(self.apt("apt-cache").args(["pkgnames", prefix]))?;
        Ok(names.lines().map(str::to_owned).collect())
    }

    /// The packages that installing `packages` would add.
    pub fn missing_for(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = shell::output(
            self.apt("apt-get")
                .args(["install", "--simulate", "--no-install-recommends"])
                .args(packages),
        )?;
        let added = |line: &str| {
            let (package, versions) = line.strip_prefix("Inst ")?.split_once(' ')?;
            // Upgrades are left out. Their lines give the installed version first, in square brackets.
            (!versions.starts_with('[')).then(|| package.to_owned())
        };
        Ok(plan.lines().filter_map(added).collect())
    }

    /// Unpacks packages into a tree in which `bin`, `lib` and `sbin` are links into `usr`.
    pub fn unpack(&self, packages: &[String], into: &Path) -> Result<()> {
        for name in ["bin", "lib", "sbin"] {
            fs::create_dir_all(into.join("usr").join(name))?;
            if !into.join(name).exists() {
                std::os::unix::fs::symlink(format!("usr/{name}"), into.join(name))?;
            }
        }
        let downloads = tempfile::tempdir_in(into)?;
        shell::run(
            self.apt("apt-get").current_dir(&downloads).args(["download", "-qq"]).args(packages),
        )?;
        for package in downloads.path().read_dir()? {
            let mut files = Command::new("dpkg-deb")
                .arg("--fsys-tarfile")
                .arg(package?.path())
                .stdout(Stdio::piped())
                .spawn()?;
            shell::run(
                Command::new("tar")
                    .args(["--extract", "--keep-directory-symlink", "--directory"])
                    .arg(into)
                    .stdin(files.stdout.take().context("dpkg-deb has no pipe")?),
            )?;
            files.wait()?;
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        // apt downloads as the user `_apt`, who cannot write to our directories, and would warn about it.
        command.env("LC_ALL", "C").arg("-oAPT::Sandbox::User=root").args(&self.options);
        command
    }
}
