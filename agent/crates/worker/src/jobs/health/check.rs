//! Asks mounted filesystems for a sign of life, and for their free space.

use std::{os::fd::OwnedFd, time::SystemTime};

use mountscope_model::space::{Space, Usage};
use mountscope_sys::{
    block::{self, Quota},
    procfs::Procfs,
    sysfs,
};
use rustix::{fs, io::Errno};

use super::lock::{lock_filesystem, mark_waiting};
use crate::{
    findings::{Checked, Place},
    jobs::{
        channel::Channel,
        errors::cannot,
        lookup::places::{self, Fallback},
    },
    protocol::{Access, HealthCheck, JobError, ShutDownNfs},
};

/// Calls `statfs`, which a server must answer.
pub fn check(job: &HealthCheck, procfs: &Procfs, channel: &Channel) -> Result<Checked, JobError> {
    let target = &job.place.target;
    let Ok(_lock) = lock_filesystem(job.dev, procfs, channel) else {
        return Ok(Checked::LeftToAnother);
    };
    let handle = match &job.access {
        Access::Clone => places::open_clone(&job.place, Fallback::Fail),
        Access::CloneOrMount => places::open_clone(&job.place, Fallback::HoldMount),
        Access::Mount => places::open(&job.place),
        Access::Quota { device, project } => {
            let space = space_of_project(device, *project).map(Checked::Answered);
            return space.map_err(cannot(format_args!("read the quota of {target}")));
        }
    };
    let is_shut_down =
        || sysfs::line(&ShutDownNfs::file_of(job.dev)).is_ok_and(|state| state == "1");
    if matches!(handle, Err(Errno::IO)) && is_shut_down() {
        return Ok(Checked::ShutDown);
    }
    let handle = handle.map_err(cannot(format_args!("open {target}")))?;
    let _marker = mark_waiting(procfs, channel);
    let checked = match space(&handle) {
        Err(Errno::ACCESS) => Ok(Checked::Refused),
        Err(Errno::NOENT) => Ok(Checked::HasNoRoot),
        Err(Errno::IO) if is_shut_down() => Ok(Checked::ShutDown),
        space => space.map(Checked::Answered),
    };
    checked.map_err(cannot(format_args!("get an answer from the filesystem on {target}")))
}

/// Calls `statfs` on filesystems that cannot hang.
pub fn measure(places: &[Place]) -> Vec<Result<Space, JobError>> {
    let measure = |place: &Place| {
        let space = places::open(place).and_then(|handle| space(&handle));
        space.map_err(cannot(format_args!("look at {}", place.target)))
    };
    places.iter().map(measure).collect()
}

fn space(handle: &OwnedFd) -> Result<Space, Errno> {
    let found = fs::fstatfs(handle)?;
    Ok(Space {
        block_bytes: found.f_frsize.unsigned_abs(),
        is_blank: found.f_namelen == 0 && found.f_blocks == 0,
        bytes: Usage::of(
            found.f_frsize.unsigned_abs(),
            found.f_blocks,
            found.f_bfree,
            found.f_bavail,
        ),
        inodes: Usage::of(1, found.f_files, found.f_ffree, found.f_ffree),
    })
}

fn space_of_project(device: &str, project: u32) -> Result<Space, Errno> {
    const BLOCK_BYTES: u64 = 512;

    let [blocks, inodes] = match block::project_quotas(device, project) {
        // XFS keeps no record of a project that has neither limits nor files.
        Err(Errno::NOENT) if fs::stat(device).is_ok() => return Ok(Space::default()),
        quotas => quotas?,
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let bytes = usage(BLOCK_BYTES, blocks, now);
    Ok(Space { block_bytes: BLOCK_BYTES, is_blank: false, bytes, inodes: usage(1, inodes, now) })
}

/// A soft limit refuses nothing until its time of grace is over.
fn usage(unit: u64, quota: Quota, now: u64) -> Usage {
    let is_grace_over =
        quota.soft_limit != 0 && quota.grace_ends != 0 && now >= quota.grace_ends.into();
    let limit = if is_grace_over { quota.soft_limit } else { quota.hard_limit };
    let free = limit.saturating_sub(quota.used);
    Usage::of(unit, limit, free, free)
}

#[cfg(test)]
mod tests {
    use super::{Quota, usage};

    #[test]
    fn a_soft_limit_counts_only_after_its_grace() {
        let quota = Quota { hard_limit: 100, soft_limit: 50, used: 60, grace_ends: 1000 };
        assert_eq!([999, 1000].map(|now| usage(1, quota, now).available), [40, 0]);
        assert_eq!(usage(1, Quota { hard_limit: 0, ..quota }, 999).total, 0);
    }
}
