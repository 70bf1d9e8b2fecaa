//! `cargo xtask dist`: a static binary, a Debian package and an OCI image archive.

mod deb;
pub mod image;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::shell::{self, Profile};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages {
    pub binary: PathBuf,
    pub deb: PathBuf,
    pub image: PathBuf,
}

/// The name of this machine's architecture, which is the same for Debian and for OCI.
fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("there are no probes for {other}"),
    }
}

pub fn build() -> Result<Packages> {
    shell::require(&[("dpkg-deb", "dpkg"), ("readelf", "binutils")])?;
    let directory = shell::checkout().join("target/dist");
    fs::create_dir_all(&directory)?;
    let binary = directory.join("mountscope");
    link_statically(&binary)?;
    let packages = Packages {
        deb: directory.join(format!("mountscope_{VERSION}_{}.deb", architecture()?)),
        image: directory.join(format!("mountscope-{VERSION}.oci.tar")),
        binary,
    };
    deb::build(&packages.binary, &packages.deb)?;
    image::build(
        &packages.binary,
        &["/mountscope"],
        &format!("localhost/mountscope:{VERSION}"),
        &packages.image,
    )?;
    for package in [&packages.binary, &packages.deb, &packages.image] {
        println!("{}", package.display());
    }
    Ok(packages)
}

/// Builds a binary that needs no shared library. A daemon that runs with `--mount-ns` starts its
/// workers in the host's mount namespace, where the libraries of its own image are not to be found.
fn link_statically(to: &Path) -> Result<()> {
    let profile = Profile::ReleaseLto.name();
    shell::run(
        shell::cargo()
            .args(["rustc", "--locked", "--package", "mountscope", "--profile", profile])
            .args(["--target-dir", "target", "--", "-Ctarget-feature=+crt-static"]),
    )?;
    fs::copy(format!("target/{profile}/mountscope"), to)?;
    ensure!(
        !shell::output(Command::new("readelf").arg("--dynamic").arg(to))?.contains("(NEEDED)"),
        "the binary is not static"
    );
    Ok(())
}
