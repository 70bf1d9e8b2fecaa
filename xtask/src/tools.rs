//! Installs programs that only some commands need into the cache, and leaves the system as it is.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    conda::{self, Dependencies},
    shell,
    vm::apt::{self, Archive},
};

const KUBERNETES: &str = "1.34.3";
const HELM: &str = "4.2.0";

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
pub fn debian(package: &str) -> Result<PathBuf> {
    cached(package, "usr", |prefix| {
        apt::retry_with_fresh_lists(|| {
            Archive::of_this_machine().unpack(&[package.to_owned()], prefix)
        })
    })
    .map(|usr| usr.join("bin"))
}

/// The directory of the programs in a Python environment of its own, in which `pip install` was given
/// these arguments.
pub fn pypi(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    cached(name, "bin", |prefix| {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(prefix))
            .context("this needs Python with venv, which is python3-venv in Debian")?;
        shell::run(
            Command::new(prefix.join("bin/pip")).args(["install", "--quiet"]).args(arguments),
        )
    })
}

pub fn collector() -> Result<PathBuf> {
    pypi("rotel", &["--pre", "rotel"])
}

/// `python3` with the libraries for a gRPC server.
pub fn grpc_python() -> Result<PathBuf> {
    pypi("grpc", &["grpcio", "protobuf"])
}

pub fn zigbuild() -> Result<PathBuf> {
    pypi("zigbuild", &["cargo-zigbuild", "ziglang==0.15.2"])
}

pub fn kubernetes() -> Result<PathBuf> {
    let parts = ["node", "server", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    conda(&format!("kubernetes-{KUBERNETES}"), &[&parts[..], &["etcd".to_owned()]].concat())
}

pub fn helm() -> Result<PathBuf> {
    conda(&format!("helm-{HELM}"), &[format!("kubernetes-helm={HELM}")])
}

pub fn coredns() -> Result<PathBuf> {
    conda("coredns", &["coredns".to_owned()])
}

/// The directory of the programs in these packages of conda-forge.
fn conda(name: &str, packages: &[String]) -> Result<PathBuf> {
    cached(name, "bin", |prefix| conda::install(packages, Dependencies::With, prefix))
}
