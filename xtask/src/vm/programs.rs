//! Adds to an image the programs that a guest needs and does not get from the host. They are unpacked
//! and not installed, because installing them would start services on the host.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use super::{apt::Archive, image::Image};
use crate::{architecture::Architecture, shell, test};

/// The suite of Debian whose programs a guest runs, where they cannot be the host's.
const SUITE: &str = "bookworm";

/// What the guest's `nfs-server`, `smb-server` and `block-device` scripts run.
const SERVERS: &[&str] = &[
    "ksmbd-tools",
    "libtirpc-common",
    "mdadm",
    "netbase",
    "nfs-common",
    "nfs-kernel-server",
    "nftables",
    "open-iscsi",
    "rpcbind",
];

/// What a guest of another architecture needs besides the scenarios' own tools.
const BASICS: &[&str] = &[
    "bash",
    "coreutils",
    "dash",
    "findutils",
    "grep",
    "kmod",
    "libgcc-s1",
    "procps",
    "sed",
    "tar",
    "util-linux-extra",
];

/// The paths that are taken from the packages.
const KEPT: &[&str] = &["etc/netconfig", "etc/protocols", "etc/rpc", "etc/services", "usr/libexec"];
const KEPT_IF_NATIVE: &[&str] = &["usr/sbin", "usr/lib/x86_64-linux-gnu"];
const KEPT_IF_FOREIGN: &[&str] = &["usr/bin", "usr/sbin", "usr/lib"];

pub fn install(architecture: Architecture, image: &Image, scratch: &Path) -> Result<()> {
    let tree = scratch.join("programs");
    let kept = if architecture.is_native() {
        let archive = Archive::of_this_machine();
        let mut packages = archive.missing_for(SERVERS)?;
        packages.retain(|package| package.starts_with("lib") && !SERVERS.contains(&&**package));
        packages.extend(SERVERS.iter().map(ToString::to_string));
        archive.unpack(&packages, &tree)?;
        KEPT_IF_NATIVE
    } else {
        let archive = Archive::suite(SUITE, architecture.name(), scratch)?;
        let tools: Vec<&str> = test::TOOLS.iter().map(|(_, package)| *package).collect();
        archive.unpack(&archive.missing_for(&[SERVERS, BASICS, &tools].concat())?, &tree)?;
        KEPT_IF_FOREIGN
    };
    let paths = KEPT.iter().chain(kept).filter(|path| tree.join(path).exists());
    shell::run(
        Command::new("cp")
            .current_dir(&tree)
            .args(["--archive", "--parents"])
            .args(paths)
            .arg(image.layer()),
    )?;
    // The kernel would run this for every new client, which is slow under emulation.
    fs::remove_file(image.layer().join("usr/sbin/nfsdcltrack"))?;
    install_narrow_busybox(architecture, image, scratch)
}

/// Adds `busybox32`, with which the scenarios make 32-bit syscalls.
fn install_narrow_busybox(architecture: Architecture, image: &Image, scratch: &Path) -> Result<()> {
    let tree = scratch.join("narrow");
    Archive::suite(SUITE, architecture.narrow_name(), scratch)?
        .unpack(&["busybox-static".to_owned()], &tree)?;
    fs::copy(tree.join("bin/busybox"), image.layer().join("usr/sbin/busybox32"))?;
    Ok(())
}
