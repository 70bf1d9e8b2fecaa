//! `cargo xtask vm`: runs the scenarios, or a command, on another kernel.

pub mod apt;
pub mod batch;
mod cache;
pub mod catalog;
mod ceph;
mod image;
mod initramfs;
pub mod job;
mod kernel;
pub mod matrix;
mod programs;
pub mod qemu;

use std::{io, path::Path, process::ExitCode};

use anyhow::Result;

use self::{
    catalog::Catalog,
    job::Job,
    kernel::Kernel,
    qemu::{Machine, Outputs},
};
use crate::{
    shell::{self, Profile},
    test,
};

/// The programs that build and boot a guest, each with its Debian package.
const TOOLS: &[(&str, &str)] = &[
    ("busybox", "busybox-static"),
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("setpriv", "util-linux"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Which of Debian's kernels to boot
    kernel: Kernel,
    #[command(flatten)]
    machine: Machine,
    /// Start the guest's NFS server first; `nfs-server` controls it
    #[arg(long)]
    nfs: bool,
    /// Run only the scenarios whose names contain this; can be repeated
    #[arg(long, value_name = "TEXT", conflicts_with = "command")]
    filter: Vec<String>,
    /// Use a release build of the daemon and the scenarios, which runs faster
    #[arg(long, conflicts_with = "command")]
    release: bool,
    /// Run this command as root instead of the scenarios. Nothing is built first, and the files
    /// that it writes are discarded
    #[arg(last = true)]
    command: Vec<String>,
}

/// `directory` is where the user ran `cargo xtask`. A command starts there in the guest too.
pub fn run(options: &Options, directory: &Path) -> Result<ExitCode> {
    let mut job = if options.command.is_empty() {
        let profile = if options.release { Profile::Release } else { Profile::Dev };
        let built = test::build_scenarios(options.kernel.architecture, profile)?;
        let catalog = Catalog::of(&built, options.kernel.architecture)?;
        catalog.job(&built, &catalog.filter(options.kernel, &options.filter)?)?
    } else {
        Job::command(&options.command, directory)
    };
    if options.nfs {
        job.prepare_with("nfs-server start");
    }
    let outputs: Outputs<'_> = [&mut io::stdout(), &mut io::stderr()];
    Ok(boot(options.kernel, &options.machine, &job, outputs)?.into())
}

/// Installs and downloads what a guest of this kernel needs, unless that has been done.
fn prepare(kernel: Kernel) -> Result<image::Image> {
    shell::require(&[TOOLS, &[qemu::program(kernel.architecture)]].concat())?;
    cache::fetch(kernel)
}

/// Runs a job in a new guest, and gives its exit code.
fn boot(kernel: Kernel, machine: &Machine, job: &Job, outputs: Outputs<'_>) -> Result<u8> {
    let image = prepare(kernel)?;
    let scratch = tempfile::Builder::new().prefix("mountscope-vm").tempdir()?;
    let initramfs = initramfs::build(&image, &job.script(), scratch.path())?;
    machine.run(&image, &initramfs, scratch.path(), outputs)
}
