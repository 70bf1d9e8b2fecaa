//! Words the alerts of storms.

use std::{sync::Arc, time::Duration};

use mountscope_model::{
    event::{Call, CallError, Facts, Process, Syscall},
    units,
};

use crate::detect::open_alerts::NewAlert;

/// The alert for one call that has failed `count` times.
pub fn of_call(
    call: &Call,
    error: &CallError,
    process: &Arc<Process>,
    count: u64,
    interval: Duration,
) -> NewAlert {
    let what = call
        .place()
        .or(call.source.as_ref())
        .or(call.fstype.as_ref())
        .map(|what| format!(" of {what}"))
        .unwrap_or_default();
    let hint = call.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
    NewAlert {
        message: format!(
            "{process} retries {}{what} every {} without backing off, and it has failed {count} \
             times with {error}{hint}: fix that cause, or stop the caller",
            call.syscall,
            units::elapsed(interval)
        ),
        facts: Facts {
            syscall: Some(call.syscall),
            target: call.place().cloned(),
            error: Some(error.clone()),
            count: Some(count),
            interval_ns: Some(units::nanoseconds(interval)),
            mnt_ns: Some(call.mnt_ns),
            ..Facts::default()
        },
        process: Some(process.clone()),
    }
}

/// The alert for a caller that fails in many places. `syscall` and `error` are of its latest failure.
pub fn of_caller(
    process: &Arc<Process>,
    syscall: Syscall,
    error: &CallError,
    count: u64,
) -> NewAlert {
    let user = process.uid.map(|uid| format!(" of uid {uid}"));
    NewAlert {
        message: format!(
            "{process}{} has made {} mount calls that failed, in many places and without backing \
             off, such as {syscall} with {error}: fix that cause, or stop the caller",
            user.unwrap_or_default(),
            units::count(count)
        ),
        facts: Facts {
            syscall: Some(syscall),
            error: Some(error.clone()),
            count: Some(count),
            ..Facts::default()
        },
        process: Some(process.clone()),
    }
}
