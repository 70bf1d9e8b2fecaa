//! The worker's side: takes jobs from stdin, one at a time. Its working directory is procfs.

mod attributes;
mod bind;
mod blkid;
mod channel;
mod context;
mod copies;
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
mod places;
mod pods;
mod probe;
mod processes;
mod program;
mod remount;
mod rpc;
mod surroundings;
mod target;
mod translate;
mod unmount;
mod volume;

use std::io::{self, BufRead};

use rustix::fs::Mode;

use self::channel::Channel;
use super::{
    protocol::{AnyJob, WORKER_NAME},
    wire,
};
use crate::sys::procfs::Procfs;

pub fn serve() -> io::Result<()> {
    crate::sys::process::keep_child_statuses()?;
    // The process was started through procfs, so its name is `exe`, which would tell a reader of
    // events nothing.
    nix::sys::prctl::set_name(WORKER_NAME)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let procfs = &Procfs::in_working_directory()?;
    crate::sys::process::follow_parent(procfs)?;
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
            AnyJob::Flush(job) => channel.answer(job, |job| volume::flush(&job)),
            AnyJob::IsInUse(job) => channel.answer(job, |job| device::is_in_use(&job.0)),
            AnyJob::Remove(job) => channel.answer(job, |job| target::remove(&job)),
            AnyJob::Probe(job) => channel.answer(job, |job| probe::probe(&job, procfs, channel)),
            AnyJob::Measure(job) => channel.answer(job, |job| Ok(probe::measure(&job.0))),
            AnyJob::LookUp(job) => channel.answer(job, |job| places::look_up(&job)),
            AnyJob::FindOpenFiles(job) => {
                channel.answer(job, |job| Ok(holders::open_files(&job.0, procfs, channel)));
            }
            AnyJob::FindMappedFiles(job) => {
                channel.answer(job, |job| Ok(holders::mapped_files(&job.0, procfs, channel)));
            }
            AnyJob::FindLoopsAndSwaps(job) => {
                channel.answer(job, |_| Ok(holders::loops_and_swaps()))
            }
            AnyJob::FindCopies(job) => {
                channel.answer(job, |job| Ok(copies::find(&job.0, procfs, channel)))
            }
            AnyJob::FindNamespaces(job) => {
                channel.answer(job, |_| Ok(processes::namespaces(procfs)))
            }
            AnyJob::ReadMountinfo(job) => {
                channel.answer(job, |job| Ok(processes::mountinfo(&job.0)))
            }
            AnyJob::FindSleepingCalls(job) => {
                channel.answer(job, |_| Ok(processes::sleeping_calls(procfs)))
            }
            AnyJob::FindKubelet(job) => channel.answer(job, |_| Ok(pods::find_kubelet(procfs))),
            AnyJob::ListPods(job) => channel.answer(job, |job| Ok(pods::list(&job.0))),
            AnyJob::ReadVolumeFiles(job) => {
                channel.answer(job, |job| Ok(job.0.iter().map(pods::volume_file).collect()))
            }
            AnyJob::ReadBinds(job) => channel.answer(job, |job| {
                Ok(job.0.iter().map(|pid| pods::binds(*pid, procfs).unwrap_or_default()).collect())
            }),
            AnyJob::FindRpcWaiters(job) => {
                channel.answer(job, |_| Ok(processes::any_waits_for_rpc(procfs)))
            }
        }
    }
    Ok(())
}
