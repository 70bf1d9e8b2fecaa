//! `call_stuck`: a mount call has kept its caller waiting for too long, in its teardown or before.

use std::{sync::Arc, time::Duration};

use mountscope_bpf::probes::calls::CallInFlight;
use mountscope_model::{
    event::{CallId, CurrentPhase, Facts, FindingKind, Phase, Process, Syscall, Text},
    remedy::Remedy,
    units,
};

use super::{
    detector::{Context, Detector, Observation},
    opened::Opened,
};
use crate::findings::{Affected, Draft, Findings};

#[derive(Default)]
pub(super) struct StuckCalls(Opened<CallId>);

impl Detector for StuckCalls {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        let Observation::Check(in_flight) = seen else { return };
        let now = context.now;
        self.0.end_if(now, findings, "the call has returned", |id, _| {
            in_flight.binary_search_by_key(id, |call| call.id).is_err()
        });
        for call in *in_flight {
            let age = now.monotonic - call.id.started;
            if age >= context.settings.stuck_after {
                let describe = || Draft {
                    began: Some(call.id.started),
                    ..StuckCall::from(call).finding(age, context.settings.home_ns)
                };
                self.0.amend(&call.id, findings, |draft| *draft = describe());
                self.0.open(call.id, now, findings, describe);
            }
        }
    }
}

/// A call that has not returned, as the probes or procfs show it.
pub struct StuckCall {
    pub thread: u32,
    pub process: Arc<Process>,
    pub syscall: Syscall,
    pub target: Option<Text>,
    pub mnt_ns: u32,
    /// Only the probes know this.
    pub phase: Option<CurrentPhase>,
}

impl From<&CallInFlight> for StuckCall {
    fn from(call: &CallInFlight) -> Self {
        Self {
            thread: call.process.tid.unwrap_or(call.id.thread),
            process: call.process.clone(),
            syscall: call.syscall,
            target: call.target.clone(),
            mnt_ns: call.mnt_ns,
            phase: Some(call.phase),
        }
    }
}

impl StuckCall {
    pub fn finding(self, age: Duration, home_ns: u32) -> Draft {
        let Self { thread, process, syscall, target, mnt_ns, phase } = self;
        let (state, advice) = match phase {
            Some(CurrentPhase::In(Phase::Teardown)) => (
                ". The mount has left the table, but its filesystem is still being flushed or waits for its server",
                "check its device or its server, and do not detach its disk yet",
            ),
            Some(CurrentPhase::In(Phase::LockWait)) => (
                ", and waits for a lock",
                "look for an older call that is stuck, and fix what that waits for",
            ),
            Some(CurrentPhase::In(Phase::FsSetup)) => (
                ", while the filesystem is being set up",
                "check its device or its server, and the kernel's log",
            ),
            _ => (
                "",
                "fix the filesystem, device or server that it waits for, which another finding may name; do not \
                 detach a disk whose unmount has not returned",
            ),
        };
        let place = target.as_ref().map(|target| format!(" on {target}")).unwrap_or_default();
        let bound = if phase.is_some() { "" } else { "at least " };
        let problem = format!(
            "{syscall}{place} by {process} has not returned for {bound}{}{state}",
            units::elapsed(age)
        );
        Draft {
            remedies: vec![Remedy::advice(advice)],
            affected: Affected::by_call(target.as_ref(), mnt_ns, &process, home_ns),
            facts: Facts {
                syscall: Some(syscall),
                target,
                phase: phase.map(Into::into),
                mnt_ns: Some(mnt_ns),
                ..Facts::default()
            },
            process: Some(process),
            ..Draft::new(FindingKind::CallStuck, thread, problem)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{CallId, CallInFlight, CurrentPhase, Observation, Phase, StuckCalls};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial, at},
    };
    use mountscope_model::event::Syscall;

    #[test]
    fn a_call_is_stuck_from_the_threshold_until_it_returns() {
        let calls = [CallInFlight {
            id: CallId { started: at(100 * SECOND), thread: 1 },
            syscall: Syscall::Umount2,
            target: None,
            process: Default::default(),
            mnt_ns: 1,
            phase: CurrentPhase::In(Phase::Teardown),
        }];
        let settings = Settings { stuck_after: 30 * SECOND, ..Settings::default() };
        let mut trial = Trial::new(StuckCalls::default(), settings);
        trial.show(129 * SECOND, Observation::Check(&calls));
        assert!(trial.take_types().is_empty());
        for (calls, now) in [(&calls[..], 130), (&calls, 140), (&[], 150), (&[], 160)] {
            trial.show(now * SECOND, Observation::Check(calls));
        }
        let ages: Vec<_> =
            trial.take_alerts().into_iter().map(|(name, facts)| (name, facts.age_ns)).collect();
        assert_eq!(
            ages,
            [("alert", Some(30_000_000_000)), ("alert.cleared", Some(50_000_000_000))]
        );
    }
}
