//! Looks at a target that holds a mount, and at what a repeated request would mount there now.
//!
//! This only gathers facts. The executor compares them.

use std::os::fd::OwnedFd;

use mountscope_model::{event::Text, options::Flags, table::split_option};
use rustix::io::Errno;

use super::{
    context::{self, Context},
    filesystem, host_options, subvolume,
};
use crate::{
    jobs::{
        channel::Channel,
        devices::device::{self, Device, Source},
        errors::cannot,
        lookup::{identity, paths, target},
        nfs::negotiation,
    },
    protocol::{DeviceComparison, Examination, Examine, ExpectedTarget, Found, JobError, Reason},
    spec::{Filesystem, Mountable},
};

pub fn examine(job: &Examine, channel: &Channel) -> Result<Examination, JobError> {
    // The handle on the target is closed before the slow steps, since it would make another
    // program's unmount fail with EBUSY.
    let root = target::open_mount(&job.target, &job.roots)?;
    let is_read_only_subvolume = job.present.is_btrfs() && subvolume::is_read_only(&root);
    let target = identity::describe(root);
    let written = job.spec.sources();
    let describe = |(path, opened): (&Text, Result<OwnedFd, Errno>)| match opened {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(Found::Missing),
        Err(errno) => Err(cannot(format_args!("open {path}"))(errno)),
        Ok(handle) => {
            if matches!(job.spec.what, Mountable::Bind { .. }) {
                target::check(
                    &ExpectedTarget { path: path.clone(), location: job.source_location },
                    &handle,
                )?;
            }
            Ok(identity::describe(handle))
        }
    };
    let sources = written.iter().zip(paths::open_sources(&written, &job.roots)?).map(describe);
    let sources = sources.collect::<Result<_, _>>()?;
    let (options, device) = match &job.spec.what {
        Mountable::Bind { .. } => (Vec::new(), None),
        Mountable::Filesystem(what) => {
            (host_options::translate(&what.options)?, compare_device(what, job, target, channel)?)
        }
    };
    let is_same_export = job.asks_server && shows_export(job, &options, target);
    Ok(Examination { target, sources, options, device, is_same_export, is_read_only_subvolume })
}

/// Whether the target shows the directory of an NFS server that the request would mount now.
///
/// mountinfo cannot tell. It has the name under which the server was first mounted, and the path with
/// its symlinks resolved. So this makes a detached mount for the request, and compares the two roots.
fn shows_export(job: &Examine, options: &[Text], target: Found) -> bool {
    let Some(what) = job.spec.filesystem() else { return false };
    let what = Filesystem { options: options.to_vec(), ..what.clone() };
    let namespaces = job.spec.publication.as_ref().map(|publication| &publication.namespaces);
    let root = negotiation::negotiate(&what, namespaces, |what| {
        filesystem::detached(Context::for_new(&what.fstype, &[])?, what, job.spec.flags.on)
    });
    root.is_ok_and(|root| target != Found::Undescribed && identity::describe(root) == target)
}

fn compare_device(
    what: &Filesystem,
    job: &Examine,
    target: Found,
    channel: &Channel,
) -> Result<Option<DeviceComparison>, JobError> {
    let not_mounted = Some(DeviceComparison {
        path: what.source.clone(),
        is_mounted: false,
        is_write_protected: false,
        is_same_subvolume: None,
    });
    let device = match device::identify(what, Some(&job.present), &job.roots, channel) {
        Ok(Source::Other) => return Ok(None),
        Ok(Source::Device(device)) => device,
        Ok(Source::Image(image)) => match image.find_loop()? {
            Some((node, handle)) => Device::at(&node, Some(handle))?,
            None => return Ok(not_mounted),
        },
        // A source that names no device, or several, cannot be what is mounted.
        Err(JobError::Refused { reason, .. }) if reason != Reason::HelperFailed => {
            return Ok(not_mounted);
        }
        Err(error) => return Err(error),
    };
    let is_mounted = device.carries(&job.present);
    let can_ask = what.options.iter().all(|option| context::fits(option));
    let is_same_subvolume = (is_mounted && can_ask && job.present.is_btrfs())
        .then(|| shows_subvolume(what, &device, job, target))
        .transpose()?;
    let is_write_protected = device.is_write_protected();
    Ok(Some(DeviceComparison {
        path: device.path,
        is_mounted,
        is_write_protected,
        is_same_subvolume,
    }))
}

/// Whether the target shows the btrfs subvolume that the request would mount now.
///
/// Names cannot tell: a subvolume can be renamed or replaced, and the default one can be changed.
/// So this makes a detached mount for the request, and compares the two roots. That mount shares
/// the superblock, and changes nothing in it.
fn shows_subvolume(
    what: &Filesystem,
    device: &Device,
    job: &Examine,
    target: Found,
) -> Result<bool, JobError> {
    // Holding the mount keeps the superblock alive, so that the device is not mounted afresh.
    let _held = target::open_mount(&job.target, &job.roots)?;
    let names_subvolume =
        |option: &&Text| matches!(split_option(option).0, b"subvol" | b"subvolid");
    let copy = Filesystem {
        source: device.path.clone(),
        options: what.options.iter().filter(names_subvolume).cloned().collect(),
        subdirectory: what.subdirectory.clone(),
        ..Filesystem::default()
    };
    let flags = if job.present.is_read_only { Flags::READ_ONLY } else { Flags::empty() };
    match filesystem::detached(Context::for_new("btrfs", &[])?, &copy, flags) {
        Ok(root) => Ok(target != Found::Undescribed && identity::describe(root) == target),
        Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::INVAL)) => Ok(false),
        Err(error) => Err(error),
    }
}
