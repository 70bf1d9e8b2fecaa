//! Adds to an image the programs that the guest's `nfs-server` and `smb-server` scripts run. They are
//! unpacked and not installed, because installing them would start services on the host.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use super::{apt, image::Image};
use crate::shell;

const PACKAGES: &[&str] = &[
    "ksmbd-tools",
    "libtirpc-common",
    "netbase",
    "nfs-common",
    "nfs-kernel-server",
    "nftables",
    "rpcbind",
];

/// The paths that are taken from those packages, each with the directory of the image that it goes
/// into. `/sbin` and `/lib` must remain the host's symlinks, so their contents go under `/usr`.
const KEPT: &[(&str, &str)] = &[
    ("etc/netconfig", "etc"),
    ("etc/protocols", "etc"),
    ("etc/rpc", "etc"),
    ("etc/services", "etc"),
    ("sbin", "usr"),
    ("usr/libexec", "usr"),
    ("usr/sbin", "usr"),
    ("lib/x86_64-linux-gnu", "usr/lib"),
    ("usr/lib/x86_64-linux-gnu", "usr/lib"),
];

pub fn install(image: &Image, scratch: &Path) -> Result<()> {
    let mut packages = apt::missing_for(PACKAGES)?;
    packages.retain(|package| package.starts_with("lib") && !PACKAGES.contains(&&**package));
    packages.extend(PACKAGES.iter().map(ToString::to_string));
    apt::unpack(&packages, scratch)?;
    for (from, to) in KEPT {
        let (from, to) = (scratch.join(from), image.layer().join(to));
        if from.exists() {
            fs::create_dir_all(&to)?;
            shell::run(Command::new("cp").arg("--archive").args([from, to]))?;
        }
    }
    // The kernel would run this for every new client, which is slow under emulation.
    Ok(fs::remove_file(image.layer().join("usr/sbin/nfsdcltrack"))?)
}
