//! The work of `fix`. A job answers [`Fixed::Refused`] if its evidence no longer holds, and has then changed nothing.

pub mod abort;
mod child;
pub mod leftover;
mod locked_flags;
mod namespace;
mod pause;
pub mod rebind;
pub mod shutdown;

use std::{
    fmt::Display,
    io,
    thread::sleep,
    time::{Duration, Instant},
};

use mountscope_model::{
    secrets,
    table::{Mount, mountinfo},
};
use mountscope_sys::procfs::Procfs;
use rustix::io::Errno;

use super::errors::refusal;
use crate::protocol::{Fixed, JobError, ListedMount};

const POLL_PERIOD: Duration = Duration::from_millis(1);

/// Why a job ends early.
enum Stop {
    Answer(Fixed),
    Failure(JobError),
}

impl From<JobError> for Stop {
    fn from(error: JobError) -> Self {
        Self::Failure(error)
    }
}

fn refuse(reason: impl ToString) -> Stop {
    Stop::Answer(Fixed::Refused(reason.to_string()))
}

fn answer_of(result: Result<(), Stop>) -> Result<Fixed, JobError> {
    match result {
        Ok(()) => Ok(Fixed::Done),
        Err(Stop::Answer(answer)) => Ok(answer),
        Err(Stop::Failure(error)) => Err(error),
    }
}

/// Returns a function for `map_err` that turns any error of the system into "cannot `doing`: ...".
fn failed_to<Error: Into<io::Error>>(doing: impl Display) -> impl FnOnce(Error) -> JobError {
    move |error| {
        let error = error.into();
        match Errno::from_io_error(&error) {
            Some(errno) => refusal(errno, doing, None),
            None => JobError::Malformed(format!("cannot {doing}: {error}")),
        }
    }
}

/// The mounts that this process sees now, masked as those of the plan are.
fn own_mounts(procfs: &Procfs) -> Result<Vec<Mount>, JobError> {
    let text = procfs.read("self/mountinfo").map_err(failed_to("read mountinfo"))?;
    Ok(text
        .split(|byte| *byte == b'\n')
        .flat_map(mountinfo::parse_line)
        .map(secrets::mask_mount)
        .collect())
}

/// Whether a mount is still as the plan has it.
fn is_listed(planned: &ListedMount, mounts: &[Mount]) -> bool {
    mounts.iter().any(|mount| mount.id == planned.id && ListedMount::of(mount) == *planned)
}

fn comes_true(within: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + within;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(POLL_PERIOD);
    }
    true
}
