//! Writes `nfs.timeout` events. A dead server makes thousands of RPCs time out together, so equal
//! timeouts are folded into one event with a count. This detector raises no alert.

use std::{collections::BTreeMap, time::Duration};

use mountscope_bpf::probes::Report;
use mountscope_model::event::{Event, NfsTimeout, Payload, TimeoutStage};
use mountscope_sys::clock::Monotonic;

use super::detector::{Context, Detector, Observation};
use crate::findings::Findings;

/// After a timeout has been reported, equal ones are gathered for this long.
const FOLD_FOR: Duration = Duration::from_secs(5);
const MAX_KINDS: usize = 4096;

/// Timeouts are equal if they have the same server, port, stage and procedure.
type Kind = (String, u16, TimeoutStage, String);

#[derive(Default)]
pub struct Timeouts {
    /// For each kind of timeout: when it was last reported, and the sum of those that have come since.
    recent: BTreeMap<Kind, (Monotonic, NfsTimeout)>,
}

impl Detector for Timeouts {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        match seen {
            Observation::Reported(Report::NfsTimeout(timeout)) => {
                self.add(timeout, context.now.monotonic, findings)
            }
            Observation::Check(_) => self.report_gathered(context.now.monotonic, findings),
            Observation::End => self.report_gathered(Monotonic::MAX, findings),
            _ => {}
        }
    }
}

impl Timeouts {
    /// The first timeout of its kind is reported at once.
    fn add(&mut self, timeout: &NfsTimeout, now: Monotonic, findings: &mut Findings) {
        let kind = (timeout.server.clone(), timeout.port, timeout.stage, timeout.procedure.clone());
        if let Some((_, gathered)) = self.recent.get_mut(&kind) {
            gathered.count += timeout.count;
            return;
        }
        if self.recent.len() < MAX_KINDS {
            self.recent.insert(kind, (now, NfsTimeout { count: 0, ..timeout.clone() }));
        }
        findings.report(event_of(timeout.clone()));
    }

    /// Reports the kinds that have been gathered for long enough, and forgets those that have stopped.
    fn report_gathered(&mut self, now: Monotonic, findings: &mut Findings) {
        self.recent.retain(|_, (since, gathered)| {
            let is_due = now - *since >= FOLD_FOR;
            let has_repeated = gathered.count > 0;
            if is_due && has_repeated {
                findings.report(event_of(gathered.clone()));
                *since = now;
                gathered.count = 0;
            }
            !is_due || has_repeated
        });
    }
}

fn event_of(nfs: NfsTimeout) -> Event {
    let outcome = match nfs.stage {
        TimeoutStage::Minor => "timed out",
        TimeoutStage::Major => "timed out after all retries",
        TimeoutStage::GaveUp => "was given up, so an application got an I/O error",
    };
    let times = if nfs.count > 1 { format!(" ({} times)", nfs.count) } else { String::new() };
    let message = format!(
        "{} to the NFS server {} {outcome}{times}: check the server and the network",
        nfs.procedure, nfs.server
    );
    Event::now(Payload::NfsTimeout { nfs }).warning(message)
}

#[cfg(test)]
mod tests {
    use super::{Duration, NfsTimeout, Observation, Payload, Report, TimeoutStage, Timeouts};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };

    fn take_counts(trial: &mut Trial<Timeouts>) -> Vec<u64> {
        let count = |payload| match payload {
            Payload::NfsTimeout { nfs } => nfs.count,
            other => panic!("{other:?} is not a timeout"),
        };
        trial.take_events().into_iter().map(|event| count(event.body.payload)).collect()
    }

    #[test]
    fn the_first_goes_at_once_and_none_is_left_uncounted() {
        let timeout = NfsTimeout {
            server: "::1".into(),
            port: 2049,
            stage: TimeoutStage::Minor,
            procedure: "READ".into(),
            count: 1,
        };
        let report = Report::NfsTimeout(timeout);
        let mut trial = Trial::new(Timeouts::default(), Settings::default());
        (0..100).for_each(|_| trial.show(Duration::ZERO, Observation::Reported(&report)));
        assert_eq!(take_counts(&mut trial), [1]);
        let counts = [4, 5, 10].map(|seconds| {
            trial.check(seconds * SECOND);
            take_counts(&mut trial)
        });
        assert_eq!(counts, [vec![], vec![99], vec![]]);
        trial.show(11 * SECOND, Observation::Reported(&report));
        assert_eq!(take_counts(&mut trial), [1]);
    }
}
