//! `cargo xtask e2e`: tests the packages with the real programs that operators use beside them.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    dist, shell,
    vm::apt::{self, Archive},
};

const KUBERNETES: &str = "1.34.3";

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Prometheus, promtool, an OTLP collector and systemd-analyze, on this machine
    Consumers,
    /// kubelet and containerd, in a guest
    Node,
}

pub fn run(only: Option<Part>) -> Result<()> {
    shell::require(&[
        ("busybox", "busybox-static"),
        ("curl", "curl"),
        ("jq", "jq"),
        ("openssl", "openssl"),
        ("systemd-analyze", "systemd"),
    ])?;
    let packages = dist::build(dist::Reach::ThisMachine)?;
    if only != Some(Part::Node) {
        let path = search_path(&[debian("prometheus")?, collector()?])?;
        shell::run(
            shell::as_root("unshare")
                .args(["--mount", "--net", "env"])
                .arg(path)
                .args(["bash", "xtask/src/e2e/consumers.sh"])
                .arg(&packages.deb),
        )?;
    }
    if only != Some(Part::Consumers) {
        let busybox = packages.image.with_file_name("busybox.oci.tar");
        dist::image::build(
            &[(
                Architecture::of_this_machine()?,
                shell::find("busybox").context("busybox is missing")?,
            )],
            &["/busybox", "sleep", "86400"],
            "localhost/busybox:1",
            &busybox,
        )?;
        let path = search_path(&[
            kubernetes()?,
            debian("containerd")?,
            debian("runc")?.with_file_name("sbin"),
        ])?;
        // kubelet changes sysctls and cgroups, so it never runs outside a guest.
        let guest =
            ["vm", "6.12", "--cpus", "2", "--memory", "4096", "--timeout", "1800", "--", "env"];
        shell::run(
            Command::new(std::env::current_exe()?)
                .args(guest)
                .arg(path)
                .args(["bash", "xtask/src/e2e/node.sh"])
                .args([packages.image, busybox]),
        )?;
    }
    Ok(())
}

/// A `PATH=...` argument for env(1), which has these directories before the usual ones.
fn search_path(first: &[PathBuf]) -> Result<OsString> {
    let mut setting = OsString::from("PATH=");
    setting.push(std::env::join_paths(
        first.iter().map(PathBuf::as_path).chain(["/usr/sbin", "/usr/bin"].map(Path::new)),
    )?);
    Ok(setting)
}

/// Returns the subdirectory `programs` of the tool `name` in the cache. If it does not exist yet,
/// `install` is first called with the directory to install the tool in.
fn cached(
    name: &str,
    programs: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let prefix = shell::cache()?.join(name);
    if !prefix.join(programs).exists() {
        install(&prefix).inspect_err(|_| drop(fs::remove_dir_all(&prefix)))?;
    }
    Ok(prefix.join(programs))
}

/// The directory of a Debian package's programs. The package is only unpacked, because installing
/// it would start its service.
fn debian(package: &str) -> Result<PathBuf> {
    cached(package, "usr", |prefix| {
        apt::retry_with_fresh_lists(|| {
            Archive::of_this_machine().unpack(&[package.to_owned()], prefix)
        })
    })
    .map(|usr| usr.join("bin"))
}

fn collector() -> Result<PathBuf> {
    cached("rotel", "bin", |prefix| {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
        shell::run(
            Command::new(prefix.join("bin/pip")).args(["install", "--quiet", "--pre", "rotel"]),
        )
    })
}

fn kubernetes() -> Result<PathBuf> {
    cached(&format!("kubernetes-{KUBERNETES}"), "bin", |prefix| {
        let packages =
            ["node", "server", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
        shell::run(
            Command::new("micromamba")
                .args(["create", "-qy", "-c", "conda-forge", "etcd"])
                .args(packages)
                .arg("-p")
                .arg(prefix),
        )
    })
}
