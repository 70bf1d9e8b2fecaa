//! Ends the connection of a FUSE filesystem through fusectl.

use std::{fs::File, io, time::Duration};

use mountscope_model::table::Dev;
use mountscope_sys::mount_api;
use rustix::fs::{Mode, OFlags, openat};

use super::{comes_true, failed_to};
use crate::protocol::{Fixed, JobError};

/// Requests must wait for all of this time.
const WATCH_TIME: Duration = Duration::from_millis(300);
const RELEASE_TIME: Duration = Duration::from_secs(3);

pub fn abort(dev: Dev) -> Result<Fixed, JobError> {
    let fusectl = mount_api::detached("fusectl", None).map_err(failed_to("open fusectl"))?;
    // This directory stays that of one connection, even if another gets its number.
    let Ok(connection) = openat(
        &fusectl,
        dev.to_kernel().to_string(),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    ) else {
        return Ok(Fixed::Needless);
    };
    let open =
        |name: &str, access| openat(&connection, name, access | OFlags::CLOEXEC, Mode::empty());
    let is_idle = || {
        let waiting = open("waiting", OFlags::RDONLY)
            .ok()
            .and_then(|file| io::read_to_string(File::from(file)).ok());
        waiting.is_none_or(|count| matches!(count.trim(), "0" | ""))
    };
    if comes_true(WATCH_TIME, is_idle) {
        return Ok(Fixed::Refused("no request waits for its server any more".to_owned()));
    }
    open("abort", OFlags::WRONLY)
        .and_then(|file| rustix::io::write(file, b"1"))
        .map_err(failed_to("abort the connection"))?;
    if comes_true(RELEASE_TIME, is_idle) {
        Ok(Fixed::Done)
    } else {
        Err(JobError::Occupied(
            "the connection was aborted, but requests still wait for it".to_owned(),
        ))
    }
}
