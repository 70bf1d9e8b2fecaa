//! Makes the detached mount for a bind.

use std::os::fd::OwnedFd;

use mountscope_model::{
    event::Text,
    options::{Flags, Propagation, Switches},
};
use mountscope_sys::mount_api::Reach;
use rustix::fs::{StatVfsMountFlags, fstatvfs};

use super::{attributes, subvolume};
use crate::{
    jobs::{
        errors::cannot,
        lookup::{paths, target},
    },
    protocol::{ExpectedTarget, JobError, Mount},
};

/// Makes the bind, without attaching it. Returns it with a warning if it is read-only although that
/// was not asked for.
pub fn build(job: &Mount, source: &Text) -> Result<(OwnedFd, Option<String>), JobError> {
    let spec = &job.spec;
    let opened = paths::open_sources(std::slice::from_ref(source), &job.roots)?.remove(0);
    let handle = opened.map_err(cannot(format_args!("open {source}")))?;
    target::check(
        &ExpectedTarget { path: source.clone(), location: job.source_location },
        &handle,
    )?;
    let ask =
        || fstatvfs(&handle).is_ok_and(|status| status.f_flag.contains(StatVfsMountFlags::RDONLY));
    let is_forced_read_only =
        !spec.flags.asks_for_read_only() && job.source_is_read_only.unwrap_or_else(ask);
    if is_forced_read_only && spec.flags.insists_on_writing() {
        return Err(JobError::Occupied(format!(
            "{source} is read-only, and rw was asked for, so it was not bound"
        )));
    }
    let warning = if job.source_is_btrfs {
        subvolume::check_access(&handle, spec.flags, &job.target.path)?
    } else {
        None
    };

    let reach = if spec.is_rbind() { Reach::Tree } else { Reach::Mount };
    let tree = attributes::clone(&handle, reach).map_err(cannot(format_args!("bind {source}")))?;
    let failed = || cannot(format!("set the flags of the bind of {source}"));
    // A bind is private by default: as a peer of its source, its recursive unmount would propagate
    // to the source's children. A mount can be made unbindable only once it is attached.
    let propagation = spec
        .propagation
        .filter(|propagation| *propagation != Propagation::Unbindable)
        .unwrap_or(Propagation::Private);
    let is_right_already =
        reach == Reach::Mount && job.source_is_private && propagation == Propagation::Private;
    if !is_right_already || spec.flags.on.intersects(Flags::OF_MOUNT) {
        // This only adds flags, so the restrictions of the source stay.
        attributes::change(
            &tree,
            Switches::turning_on(spec.flags.on),
            Some(propagation),
            Reach::Tree,
        )
        .map_err(|errno| failed()(errno))?;
    }
    if !is_forced_read_only {
        return Ok((tree, warning));
    }
    // Set `ro` on the bind itself. mountinfo then shows what the caller gets, and a repeated
    // request can tell that this bind was never writable.
    attributes::change(&tree, Switches::turning_on(Flags::READ_ONLY), None, Reach::Mount)
        .map_err(failed())?;
    Ok((tree, Some(format!("{source} is read-only, so the bind is too"))))
}
