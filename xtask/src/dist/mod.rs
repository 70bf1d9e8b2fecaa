//! `cargo xtask dist`: a static binary, a Debian package and an OCI image archive.

mod deb;
pub mod image;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::shell;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages {
    pub binary: PathBuf,
    pub deb: PathBuf,
    pub image: PathBuf,
}

/// Debian and OCI use the same names.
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

/// After `--mount-ns`, workers start among the host's libraries, so the binary must need none.
fn link_statically(to: &Path) -> Result<()> {
    let build =
        ["rustc", "--locked", "--release", "--package", "mountscope", "--target-dir", "target"];
    shell::run(shell::cargo().args(build).args(["--", "-Ctarget-feature=+crt-static"]))?;
    fs::copy("target/release/mountscope", to)?;
    ensure!(
        !shell::output(Command::new("readelf").arg("--dynamic").arg(to))?.contains("(NEEDED)"),
        "the binary is not static"
    );
    Ok(())
}
