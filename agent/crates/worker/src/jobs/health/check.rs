//! Asks mounted filesystems for a sign of life, and for their free space.

use std::os::fd::OwnedFd;

use mountscope_sys::procfs::Procfs;
use rustix::{fs, io::Errno};

use super::lock::{lock_filesystem, mark_waiting};
use crate::{
    findings::{Place, Space, Usage},
    jobs::{
        channel::Channel,
        errors::cannot,
        lookup::places::{self, Fallback},
    },
    protocol::{HealthCheck, JobError},
};

/// Calls `statfs`, which a server must answer.
pub fn check(job: &HealthCheck, procfs: &Procfs, channel: &Channel) -> Result<Space, JobError> {
    let target = &job.place.target;
    let _lock = lock_filesystem(job.dev, procfs, channel);
    let fallback = if job.may_hold { Fallback::HoldMount } else { Fallback::Fail };
    let handle =
        places::open_clone(&job.place, fallback).map_err(cannot(format_args!("clone {target}")))?;
    let _marker = mark_waiting(procfs, channel);
    space(&handle).map_err(cannot(format_args!("get an answer from the filesystem on {target}")))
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
    let usage = |unit: u64, total: u64, free: u64, available: u64| Usage {
        total: total.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
        available: available.saturating_mul(unit),
    };
    Ok(Space {
        block_bytes: found.f_frsize.unsigned_abs(),
        is_blank: found.f_namelen == 0 && found.f_blocks == 0,
        bytes: usage(found.f_frsize.unsigned_abs(), found.f_blocks, found.f_bfree, found.f_bavail),
        inodes: usage(1, found.f_files, found.f_ffree, found.f_ffree),
    })
}
