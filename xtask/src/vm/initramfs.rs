//! Builds a guest's initramfs, which holds its init scripts and its job. Each run gets a new one.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::image::Image;
use crate::shell;

pub fn build(image: &Image, job: &str, scratch: &Path) -> Result<PathBuf> {
    let tree = scratch.join("tree");
    let archive = scratch.join("initramfs");
    fs::create_dir_all(tree.join("guest/bin"))?;
    for (name, text) in [
        ("init", include_str!("guest/init.sh")),
        ("guest/supervise", include_str!("guest/supervise.sh")),
        ("guest/bin/block-device", include_str!("guest/block-device.sh")),
        ("guest/bin/ceph-server", include_str!("guest/ceph-server.sh")),
        ("guest/bin/nfs-server", include_str!("guest/nfs-server.sh")),
        ("guest/bin/smb-server", include_str!("guest/smb-server.sh")),
        ("guest/job", job),
    ] {
        fs::write(tree.join(name), text)?;
        fs::set_permissions(tree.join(name), Permissions::from_mode(0o755))?;
    }
    // A guest of another architecture has a busybox of its own.
    let own = Some(image.layer().join("usr/bin/busybox")).filter(|path| path.exists());
    let busybox = own.or_else(|| shell::find("busybox")).context("busybox is missing")?;
    fs::copy(busybox, tree.join("guest/busybox"))?;
    shell::run(Command::new("cp").arg("-r").args([image.boot_modules(), tree.join("modules")]))?;
    shell::run(
        Command::new("sh")
            .args(["-c", "find . | cpio --create --quiet --format=newc --owner=0:0"])
            .current_dir(tree)
            .stdout(fs::File::create(&archive)?),
    )?;
    Ok(archive)
}
