//! Changes a mount that exists, once it has been confirmed to be the one that the table has.

use mountscope_model::options::Switches;
use mountscope_sys::mount_api::Reach;
use rustix::io::Errno;

use super::{attributes, context::Context, host_options, subvolume};
use crate::{
    jobs::{
        errors::{cannot, refusal},
        lookup::target,
        nfs::negotiation,
    },
    protocol::{Adjust, JobError, Remount},
};

const OPEN_FOR_WRITING: &str =
    "a file on it may be open for writing, and `mountscope why` lists the open files";

pub fn adjust(job: &Adjust) -> Result<(), JobError> {
    let mount = target::open_mount(&job.target, &job.roots)?;
    attributes::change(mount, Switches::turning_on(job.restrictions), job.propagation, Reach::Tree)
        .map_err(cannot(format_args!("set the flags and the propagation of {}", job.target.path)))
}

pub fn remount(job: &Remount) -> Result<(), JobError> {
    let mount = target::open_mount(&job.target, &job.roots)?;
    let doing = format!("remount {}", job.target.path);
    let hint = |errno| match errno {
        Errno::BUSY => Some(OPEN_FOR_WRITING),
        Errno::ACCESS | Errno::ROFS => {
            Some("its device may be write-protected; an image file that was mounted ro always is")
        }
        _ => None,
    };
    // A read-only subvolume shows only through a writable mount, which this may become only below.
    let check_subvolume = || {
        if job.is_btrfs && job.mount_flags.insists_on_writing() {
            subvolume::check_access(&mount, job.mount_flags, &job.target.path)?;
        }
        Ok::<(), JobError>(())
    };
    check_subvolume()?;
    // The superblock goes first, because it is the more likely to refuse.
    if let Some((flags, what)) = &job.superblock {
        let mut options = host_options::translate(&what.options)?;
        options.retain(|option| !what.is_nfs() || negotiation::is_for_kernel(option));
        let context = Context::for_mounted(&mount, &what.secrets)?;
        context.configure(*flags, &options)?;
        context.reconfigure(&doing, hint)?;
    }
    let reach = if job.recursive { Reach::Tree } else { Reach::Mount };
    attributes::change(&mount, job.mount_flags, None, reach)
        .map_err(|errno| refusal(errno, &doing, hint(errno)))?;
    attributes::propagate(&mount, job.propagation)?;
    check_subvolume()
}
