//! The worker's side: takes jobs from stdin, one at a time. Its working directory is procfs.

mod attributes;
mod bind;
mod blkid;
mod channel;
mod context;
mod device;
mod errors;
mod examine;
mod filesystem;
mod helper;
mod holders;
mod identity;
mod image;
mod mount;
mod nfs;
mod overlay;
mod paths;
mod portmap;
mod probe;
mod program;
mod remount;
mod target;
mod translate;
mod unmount;

use std::io::{self, BufRead};

use rustix::fs::Mode;

use self::channel::Channel;
use super::{
    protocol::{AnyJob, WORKER_NAME},
    wire,
};

pub fn serve() -> io::Result<()> {
    crate::sys::process::keep_child_statuses()?;
    // The process was started through procfs, so its name is `exe`, which would tell a reader of
    // events nothing.
    nix::sys::prctl::set_name(WORKER_NAME)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let channel = &Channel::open()?;
    for bytes in io::stdin().lock().split(wire::END) {
        match wire::decode(&mut bytes?)? {
            AnyJob::Follow(job) => channel.answer(job, |job| paths::follow(&job.0)),
            AnyJob::Confirm(job) => {
                channel.answer(job, |job| target::confirm(&job.target, &job.roots).map(drop));
            }
            AnyJob::Examine(job) => channel.answer(job, |job| examine::examine(&job, channel)),
            AnyJob::Mount(job) => channel.answer(job, |job| mount::mount(&job, channel)),
            AnyJob::Adjust(job) => channel.answer(job, |job| remount::adjust(&job)),
            AnyJob::Remount(job) => channel.answer(job, |job| remount::remount(&job)),
            AnyJob::Unmount(job) => channel.answer(job, |job| unmount::unmount(&job)),
            AnyJob::IsInUse(job) => channel.answer(job, |job| device::is_in_use(&job.0)),
            AnyJob::Remove(job) => channel.answer(job, |job| target::remove(&job.0)),
            AnyJob::Probe(job) => channel.answer(job, |job| probe::probe(&job.0)),
            AnyJob::FindOpenFiles(job) => {
                channel.answer(job, |job| Ok(holders::open_files(&job.0)))
            }
            AnyJob::FindMappedFiles(job) => {
                channel.answer(job, |job| Ok(holders::mapped_files(&job.0)));
            }
            AnyJob::FindCopies(job) => channel.answer(job, |job| Ok(holders::copies(&job.0))),
            AnyJob::FindDevice(job) => channel.answer(job, |job| device::number_of(&job.0)),
            AnyJob::FindRpcWaiters(job) => {
                channel.answer(job, |_| Ok(holders::any_waits_for_rpc()))
            }
        }
    }
    Ok(())
}
