//! The CPU priority of a thread.

use std::io;

use nix::errno::Errno;
use rustix::process::{getpriority_process, setpriority_process};

/// This gives a thread as much of a contended CPU as nine ordinary ones get together.
const NICE: i32 = -10;

/// Raises the priority of the calling thread, but not of any thread or process that it starts. A priority or a
/// scheduling policy that the operator has chosen is kept.
pub fn raise_for_this_thread() -> io::Result<()> {
    // SAFETY: the call takes and returns only numbers.
    let policy = unsafe { libc::sched_getscheduler(0) };
    if policy != libc::SCHED_OTHER || getpriority_process(None)? != 0 {
        return Ok(());
    }
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads the parameters, which outlive it.
    Errno::result(unsafe {
        libc::sched_setscheduler(0, policy | libc::SCHED_RESET_ON_FORK, &parameters)
    })?;
    Ok(setpriority_process(None, NICE)?)
}
