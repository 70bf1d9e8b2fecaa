//! `call_stuck`: a mount call that has been in flight for too long, in its teardown or before.

use super::{Board, Finding, Subject};
use crate::{
    event::{CurrentPhase, Facts, Phase},
    probes::CallInFlight,
    units,
};

pub fn check_calls(calls: &[CallInFlight], stuck_after: u64, now: u64, board: &mut Board) {
    board.clear_if(now, "the call has returned", |subject, _| matches!(subject, Subject::Call(id) if calls.binary_search_by_key(id, |call| call.id).is_err()));
    for call in calls {
        let age = now.saturating_sub(call.id.started);
        if age >= stuck_after {
            board.raise(Subject::Call(call.id), now, || describe(call, age));
        }
    }
}

fn describe(call: &CallInFlight, age: u64) -> Finding {
    let advice = match call.phase {
        CurrentPhase::In(Phase::Teardown) => {
            "the mount has left the table but its filesystem is still being flushed or waits for its server, so do not detach its disk yet"
        }
        CurrentPhase::In(Phase::LockWait) => {
            "it waits for a lock, so look for an older call in `mountscope status`"
        }
        CurrentPhase::In(Phase::FsSetup) => {
            "the filesystem is being set up, so check its device or its server, and dmesg"
        }
        _ => "check its device or server, and run `mountscope why` on the mounts along its path",
    };
    let place = call.target.as_ref().map(|target| format!(" on {target}")).unwrap_or_default();
    Finding {
        facts: Facts {
            syscall: Some(call.syscall),
            target: call.target.clone(),
            phase: Some(call.phase.into()),
            age_ns: Some(age),
            mnt_ns: Some(call.mnt_ns),
            ..Facts::default()
        },
        process: Some(call.process.clone()),
        message: format!(
            "{}{place} by {} has not returned for {}: {advice}",
            call.syscall,
            call.process,
            units::duration(age)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::{Board, CallInFlight, check_calls};
    use crate::event::{CallId, CurrentPhase, Phase, Syscall};

    #[test]
    fn a_call_is_stuck_from_the_threshold_until_it_returns() {
        let id = CallId { started: 100, thread: 1 };
        let calls = [CallInFlight {
            id,
            syscall: Syscall::Umount2,
            target: None,
            process: Default::default(),
            mnt_ns: 1,
            phase: CurrentPhase::In(Phase::Teardown),
        }];
        let mut board = Board::default();
        check_calls(&calls, 30, 129, &mut board);
        assert!(board.take_events().is_empty());
        for (calls, now) in [(&calls[..], 130), (&calls, 140), (&[], 150), (&[], 160)] {
            check_calls(calls, 30, now, &mut board);
        }
        let ages: Vec<_> =
            board.take_summary().into_iter().map(|(name, facts)| (name, facts.age_ns)).collect();
        assert_eq!(ages, [("alert", Some(30)), ("alert.cleared", Some(50))]);
    }
}
