//! `call_stuck`: a mount call has kept its caller waiting for too long, in its teardown or before.

use std::time::Duration;

use mountscope_bpf::probes::calls::CallInFlight;
use mountscope_model::{
    event::{AlertKind, CallId, CurrentPhase, Facts, Level, Phase},
    units,
};

use super::{
    detector::{Context, Detector, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

pub struct StuckCalls(Alerts<CallId>);

impl StuckCalls {
    pub fn new() -> Self {
        Self(Alerts::new(AlertKind::CallStuck, Level::Error))
    }
}

impl Detector for StuckCalls {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let Observation::Check(in_flight) = seen else { return };
        let now = context.now.monotonic;
        self.0.clear_if(now, open_alerts, "the call has returned", |id, _| {
            in_flight.binary_search_by_key(id, |call| call.id).is_err()
        });
        for call in *in_flight {
            let age = now - call.id.started;
            if age >= context.settings.stuck_after {
                self.0.raise(call.id, now, open_alerts, || describe(call, age));
            }
        }
    }
}

fn describe(call: &CallInFlight, age: Duration) -> NewAlert {
    let advice = match call.phase {
        CurrentPhase::In(Phase::Teardown) => {
            "the mount has left the table but its filesystem is still being flushed or waits for its \
             server, so do not detach its disk yet"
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
    NewAlert {
        facts: Facts {
            syscall: Some(call.syscall),
            target: call.target.clone(),
            phase: Some(call.phase.into()),
            age_ns: Some(units::nanoseconds(age)),
            mnt_ns: Some(call.mnt_ns),
            ..Facts::default()
        },
        process: Some(call.process.clone()),
        message: format!(
            "{}{place} by {} has not returned for {}: {advice}",
            call.syscall,
            call.process,
            units::elapsed(age)
        ),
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
        let mut trial = Trial::new(StuckCalls::new(), settings);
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
