//! `cargo xtask vm`: runs the scenarios, or a command, on another kernel.

pub mod apt;
mod cache;
mod image;
mod initramfs;
mod job;
mod kernel;
mod qemu;
mod servers;

use std::{path::Path, process::ExitCode};

use anyhow::Result;

use self::{job::Job, kernel::Kernel, qemu::Machine};
use crate::shell;

/// The programs that build and boot a guest, each with its Debian package.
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
    /// Run this command as root instead of the scenarios. Nothing is built first, and the files
    /// that it writes are discarded
    #[arg(last = true)]
    command: Vec<String>,
}

/// `directory` is where the user ran `cargo xtask`. A command starts there in the guest too.
pub fn run(options: &Options, directory: &Path) -> Result<ExitCode> {
    shell::require(TOOLS)?;
    let image = cache::fetch(options.kernel)?;
    let job = if options.command.is_empty() {
        Job::scenarios(&options.filter)?
    } else {
        Job::command(&options.command, directory)
    };
    let scratch = tempfile::Builder::new().prefix("mountscope-vm").tempdir()?;
    let initramfs = initramfs::build(&image, &job.script(options.nfs), scratch.path())?;
    options.machine.run(&image, &initramfs, scratch.path())
}
