//! Changes a mount that exists, once it has been confirmed to be the one that the table has.

use rustix::io::Errno;

use super::{
    attributes, context::Context, errors::cannot, errors::refusal, nfs, target, translate,
};
use crate::{
    sys::mount_api::Reach,
    worker::protocol::{Adjust, JobError, Remount},
};

const OPEN_FOR_WRITING: &str =
    "a file on it may be open for writing, and `mountscope why` names who has one";

pub fn adjust(job: &Adjust) -> Result<(), JobError> {
    let mount = target::open_mount(&job.target, &job.roots)?;
    attributes::add(mount, job.restrictions, job.propagation, Reach::Tree)
        .map_err(cannot(format_args!("set the flags and the propagation of {}", job.target.path)))
}

pub fn remount(job: &Remount) -> Result<(), JobError> {
    let mount = target::open_mount(&job.target, &job.roots)?;
    let doing = format!("remount {}", job.target.path);
    let hint = |errno| (errno == Errno::BUSY).then_some(OPEN_FOR_WRITING);
    // The superblock goes first, because it is the more likely to refuse.
    if let Some((flags, what)) = &job.superblock {
        let mut options = translate::options(&what.options)?;
        options.retain(|option| !what.is_nfs() || nfs::is_for_kernel(option));
        let context = Context::for_mounted(&mount, &what.secrets)?;
        context.configure(*flags, &options)?;
        context.reconfigure(&doing, hint)?;
    }
    attributes::replace(&mount, job.mount_flags)
        .map_err(|errno| refusal(errno, &doing, hint(errno)))?;
    attributes::propagate(&mount, job.propagation)
}
