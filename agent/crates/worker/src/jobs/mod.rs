//! The worker's side: takes jobs from stdin, one at a time. Its working directory is procfs.
//!
//! Each folder has the work of one subject. The input of each job is declared in `protocol::jobs`.

mod channel;
mod devices;
mod errors;
mod fixing;
mod health;
mod holders;
mod kubelet;
mod lookup;
mod mounting;
mod nfs;
mod output;
mod processes;
mod program;
mod unmounting;

use std::io::{self, BufRead};

use mountscope_sys::procfs::Procfs;
use rustix::fs::Mode;

use self::{
    channel::Channel,
    devices::{device, mapper},
    fixing::{abort, leftover, rebind, shutdown},
    health::check,
    holders::{copies, files},
    kubelet::{bundles, pod_cgroups, pods, root},
    lookup::{locate, paths, places, target},
    mounting::{examine, mount, remount},
    nfs::{rpc, sockets},
    unmounting::{flush, unmount},
};
use super::{
    cgroup,
    protocol::{AnyJob, WORKER_NAME},
    wire,
};

pub fn serve(leaves_cgroup: bool) -> io::Result<()> {
    mountscope_sys::process::keep_child_statuses()?;
    // The process was started through procfs, so its name is `exe`, which would tell a reader of
    // events nothing.
    nix::sys::prctl::set_name(WORKER_NAME)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let procfs = &Procfs::in_working_directory()?;
    mountscope_sys::process::follow_parent_prepared(procfs)?;
    let channel = &Channel::open()?;
    if leaves_cgroup {
        channel.report_placement(cgroup::leave(procfs));
    }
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
            AnyJob::Flush(job) => channel.answer(job, |job| flush::flush(&job)),
            AnyJob::PingNfsServer(job) => {
                channel.answer(job, |job| Ok(rpc::answers(job.server, job.timeout)))
            }
            AnyJob::IsSendingTo(job) => channel.answer(job, |job| sockets::is_sending_to(&job)),
            AnyJob::IsInUse(job) => channel.answer(job, |job| device::is_in_use(&job.0)),
            AnyJob::Remove(job) => channel.answer(job, |job| target::remove(&job)),
            AnyJob::HealthCheck(job) => {
                channel.answer(job, |job| check::check(&job, procfs, channel))
            }
            AnyJob::Measure(job) => channel.answer(job, |job| Ok(check::measure(&job.0))),
            AnyJob::LookUp(job) => channel.answer(job, |job| places::look_up(&job)),
            AnyJob::Locate(job) => channel.answer(job, |job| locate::locate(&job, procfs, channel)),
            AnyJob::CountEntries(job) => channel.answer(job, |job| places::count_entries(&job.0)),
            AnyJob::ReadMapperStatus(job) => channel.answer(job, |job| mapper::status(&job.0)),
            AnyJob::FindOpenFiles(job) => {
                channel.answer(job, |job| Ok(files::open_files(&job.0, procfs, channel)));
            }
            AnyJob::FindMappedFiles(job) => {
                channel.answer(job, |job| Ok(files::mapped_files(&job.0, procfs, channel)));
            }
            AnyJob::FindLoopsAndSwaps(job) => channel.answer(job, |_| Ok(files::loops_and_swaps())),
            AnyJob::FindCopies(job) => {
                channel.answer(job, |job| Ok(copies::find(&job.0, procfs, channel)))
            }
            AnyJob::FindNamespaces(job) => {
                channel.answer(job, |job| Ok(processes::namespaces(procfs, job.among)))
            }
            AnyJob::ReadMountinfo(job) => {
                channel.answer(job, |job| Ok(processes::mountinfo(&job.0)))
            }
            AnyJob::FindSleepingCalls(job) => {
                channel.answer(job, |_| Ok(processes::sleeping_calls(procfs)))
            }
            AnyJob::FindKubelet(job) => {
                channel.answer(job, |job| Ok(root::find_kubelet(&job, procfs)))
            }
            AnyJob::ListPods(job) => channel.answer(job, |job| Ok(pods::list(&job.0))),
            AnyJob::FindPodCgroups(job) => channel.answer(job, |_| Ok(pod_cgroups::find())),
            AnyJob::ReadVolumeFiles(job) => {
                channel.answer(job, |job| Ok(job.0.iter().map(pods::volume_file).collect()))
            }
            AnyJob::ReadBinds(job) => channel.answer(job, |job| {
                Ok(job
                    .0
                    .iter()
                    .map(|pid| bundles::binds(*pid, procfs).unwrap_or_default())
                    .collect())
            }),
            AnyJob::ReadBundle(job) => {
                channel.answer(job, |job| Ok(bundles::read_bundle(&job, procfs)))
            }
            AnyJob::Rebind(job) => channel.answer(job, |job| rebind::rebind(&job, procfs)),
            AnyJob::UnmountLeftover(job) => {
                channel.answer(job, |job| leftover::unmount(&job, procfs))
            }
            AnyJob::AbortConnection(job) => channel.answer(job, |job| abort::abort(job.0)),
            AnyJob::ShutDownNfs(job) => {
                channel.answer(job, |job| shutdown::shut_down(&job, procfs))
            }
            AnyJob::WriteFile(job) => channel.answer(job, |job| Ok(output::write_file(&job))),
        }
    }
    Ok(())
}
