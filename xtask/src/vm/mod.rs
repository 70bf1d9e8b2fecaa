//! `cargo xtask vm`: runs the scenarios, or a command, on another kernel.

pub mod apt;
mod image;
mod initramfs;
mod job;
mod kernel;
mod nfs_tools;
mod qemu;

use std::{path::Path, process::ExitCode};

use anyhow::Result;

use self::{image::Image, job::Job, kernel::Kernel, qemu::Machine};
use crate::shell;

/// What builds and boots a guest, and the Debian package of each.
const TOOLS: &[(&str, &str)] = &[
    (qemu::PROGRAM, "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("setpriv", "util-linux"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Which of Debian 12's kernels to boot
    kernel: Kernel,
    #[command(flatten)]
    machine: Machine,
    /// Start the guest's NFS server first; `nfs-server` controls it
    #[arg(long)]
    nfs: bool,
    /// Run only the scenarios whose names contain this; can be repeated
    #[arg(long, value_name = "TEXT", conflicts_with = "command")]
    filter: Vec<String>,
    /// Run this as root instead of the scenarios. Nothing is built, and what it writes is discarded
    #[arg(last = true)]
    command: Vec<String>,
}

/// `directory` is where the user called from.
pub fn run(options: &Options, directory: &Path) -> Result<ExitCode> {
    shell::require(TOOLS)?;
    let image = Image::fetch(options.kernel)?;
    let job = if options.command.is_empty() {
        Job::scenarios(&options.filter)?
    } else {
        Job::command(&options.command, directory)
    };
    let scratch = tempfile::Builder::new().prefix("mountscope-vm").tempdir()?;
    let initramfs = initramfs::build(&image, &job.script(options.nfs), scratch.path())?;
    options.machine.run(&image, &initramfs, scratch.path())
}
