//! `cargo xtask dist`: a static binary and a Debian package for each architecture, one OCI image
//! archive that serves them all, and the kubectl plugin.

mod deb;
pub mod image;
mod plugin;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    architecture::Architecture,
    shell::{self, Profile},
};

pub const DEFAULT_BASE_URL: &str = "https://localhost";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The package for this machine, and the image.
pub struct Packages {
    pub deb: PathBuf,
    pub image: PathBuf,
    /// The directory of `mountscope` and `kubectl-mountscope`.
    pub programs: PathBuf,
}

/// Which architectures the packages are built for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Reach {
    ThisMachine,
    All,
}

impl Reach {
    /// This machine's comes first.
    fn architectures(self) -> impl Iterator<Item = Architecture> {
        let mut all = Architecture::ALL;
        all.sort_by_key(|architecture| !architecture.is_native());
        all.into_iter().filter(move |architecture| self == Self::All || architecture.is_native())
    }
}

/// `base_url` is where the plugin's archives will be served from.
pub fn build(reach: Reach, base_url: &str) -> Result<Packages> {
    shell::require(&[("dpkg-deb", "dpkg"), ("readelf", "binutils")])?;
    let directory = shell::checkout().join("target/dist");
    fs::create_dir_all(&directory)?;
    let native = Architecture::of_this_machine()?;
    let mut binaries = vec![(native, directory.join("mountscope"))];
    for other in reach.architectures().skip(1) {
        binaries.push((other, directory.join(format!("mountscope-{}", other.name()))));
    }
    let deb = |architecture: Architecture| {
        directory.join(format!("mountscope_{VERSION}_{}.deb", architecture.name()))
    };
    for (architecture, binary) in &binaries {
        link_statically("mountscope", *architecture, binary)?;
        deb::build(*architecture, binary, &binaries[0].1, &deb(*architecture))?;
        println!("{}\n{}", binary.display(), deb(*architecture).display());
    }
    let image = directory.join(format!("mountscope-{VERSION}.oci.tar"));
    image::build(&binaries, &["/mountscope"], &format!("localhost/mountscope:{VERSION}"), &image)?;
    println!("{}", image.display());
    plugin::build(reach, &directory, base_url)?;
    Ok(Packages { deb: deb(native), image, programs: directory })
}

/// Builds a binary that needs no shared library. A daemon that runs with `--mount-ns` starts its
/// workers in the host's mount namespace, where the libraries of its own image are not to be found.
fn link_statically(package: &str, architecture: Architecture, to: &Path) -> Result<()> {
    let mut cargo = architecture.cargo("rustc")?;
    cargo.args(["--package", package, "--profile", Profile::ReleaseLto.name()]);
    let mut built = shell::executables(&mut cargo, &["-Ctarget-feature=+crt-static"])?;
    fs::copy(built.pop().context("cargo built no executable")?.1, to)?;
    ensure!(
        !shell::output(Command::new("readelf").arg("--dynamic").arg(to))?.contains("(NEEDED)"),
        "the binary is not static"
    );
    Ok(())
}
