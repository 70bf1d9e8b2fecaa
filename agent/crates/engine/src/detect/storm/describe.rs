//! Words the findings about storms.

use std::{sync::Arc, time::Duration};

use mountscope_model::{
    event::{Call, CallError, Facts, FindingKind, Process, Syscall},
    remedy::Remedy,
    units,
};

use super::streak::Attempted;
use crate::findings::{Affected, Draft};

const ADVICE: &str = "remove the cause of that error, or stop the caller";

/// The finding for one call that has failed `count` times.
pub fn of_call(
    call: &Call,
    error: &CallError,
    process: &Arc<Process>,
    count: u64,
    interval: Duration,
    home_ns: u32,
) -> Draft {
    let what = call
        .place()
        .or(call.source.as_ref())
        .or(call.fstype.as_ref())
        .map(|what| format!(" of {what}"))
        .unwrap_or_default();
    let hint = call.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
    let problem = format!(
        "{process} retries {}{what} every {} without backing off, and it has failed at least {count} times with \
         {error}{hint}",
        call.syscall,
        units::elapsed(interval)
    );
    Draft {
        remedies: vec![Remedy::advice(ADVICE)],
        affected: Affected::by_call(call.place(), call.mnt_ns, process, home_ns),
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
        ..Draft::new(FindingKind::RetryStorm, Attempted::by(call), problem)
    }
}

/// The finding for a caller that fails in many places. `syscall` and `error` are of its latest failure.
pub fn of_caller(process: &Arc<Process>, syscall: Syscall, error: &CallError, count: u64) -> Draft {
    let user = process.uid.map(|uid| format!(" of uid {uid}"));
    let problem = format!(
        "{process}{} has made at least {} mount calls that failed, in many places and without backing off, such as \
         {syscall} with {error}",
        user.unwrap_or_default(),
        units::count(count)
    );
    Draft {
        remedies: vec![Remedy::advice(ADVICE)],
        facts: Facts {
            syscall: Some(syscall),
            error: Some(error.clone()),
            count: Some(count),
            ..Facts::default()
        },
        process: Some(process.clone()),
        ..Draft::new(FindingKind::RetryStorm, process.caller(), problem)
    }
}
