//! Writes the `nfs.timeout` and `io.error` events. One fault makes thousands of them together, so equal ones are
//! folded into one event with a count. This detector raises no alert.

use std::{collections::BTreeMap, time::Duration};

use mountscope_bpf::probes::Report;
use mountscope_model::event::{Errno, Event, IoError, NfsTimeout, Payload, Process, TimeoutStage};
use mountscope_sys::clock::Monotonic;

use super::detector::{Context, Detector, Observation};
use crate::findings::{Findings, Id};

/// After an event has been reported, equal ones are gathered for this long.
const FOLD_FOR: Duration = Duration::from_secs(5);
const MAX_KINDS: usize = 4096;

#[derive(Default)]
pub struct Repeats {
    /// For each kind of event: when it was last reported, and the sum of those that have come since.
    recent: BTreeMap<Id, (Monotonic, Option<Event>)>,
}

impl Detector for Repeats {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        let now = context.now.monotonic;
        match seen {
            Observation::Reported(Report::NfsTimeout(timeout)) => {
                self.add(Event::now(Payload::NfsTimeout { nfs: timeout.clone() }), now, findings)
            }
            Observation::FileError(event) => self.add((*event).clone(), now, findings),
            Observation::Check(_) => self.report_gathered(now, findings),
            Observation::End => self.report_gathered(Monotonic::MAX, findings),
            _ => {}
        }
    }
}

impl Repeats {
    /// The first event of its kind is reported at once.
    fn add(&mut self, mut event: Event, now: Monotonic, findings: &mut Findings) {
        let kind = kind_of(&event);
        if let Some((_, gathered)) = self.recent.get_mut(&kind) {
            let before = gathered.as_mut().and_then(count_of).map_or(0, |count| *count);
            count_of(&mut event).into_iter().for_each(|count| *count += before);
            *gathered = Some(event);
            return;
        }
        if self.recent.len() < MAX_KINDS {
            self.recent.insert(kind, (now, None));
        }
        findings.report(with_message(event));
    }

    /// Reports the kinds that have been gathered for long enough, and forgets those that have stopped.
    fn report_gathered(&mut self, now: Monotonic, findings: &mut Findings) {
        self.recent.retain(|_, (since, gathered)| {
            if now - *since < FOLD_FOR {
                return true;
            }
            *since = now;
            gathered.take().map(|event| findings.report(with_message(event))).is_some()
        });
    }
}

/// Events are equal if they have the same kind.
fn kind_of(event: &Event) -> Id {
    let process = event.body.process.as_deref();
    match &event.body.payload {
        Payload::NfsTimeout { nfs } => Id::of((&nfs.server, nfs.port, nfs.stage, &nfs.procedure)),
        Payload::IoError { io_error } => {
            let IoError { error, syscall, target, dev, .. } = &**io_error;
            let caller = process.map(|process| (process.caller(), &process.cgroup));
            Id::of((error.as_str(), syscall, target, dev, caller))
        }
        other => Id::of(other.name()),
    }
}

fn count_of(event: &mut Event) -> Option<&mut u64> {
    match &mut event.body.payload {
        Payload::NfsTimeout { nfs } => Some(&mut nfs.count),
        Payload::IoError { io_error } => Some(&mut io_error.count),
        _ => None,
    }
}

fn with_message(event: Event) -> Event {
    let message = match &event.body.payload {
        Payload::NfsTimeout { nfs } => Some(of_timeout(nfs)),
        Payload::IoError { io_error } => of_error(io_error, event.body.process.as_deref()),
        _ => None,
    };
    match message {
        Some(message) => event.warning(message),
        None => event,
    }
}

fn times(count: u64) -> String {
    if count > 1 { format!(" ({count} times)") } else { String::new() }
}

fn of_timeout(nfs: &NfsTimeout) -> String {
    let outcome = match nfs.stage {
        TimeoutStage::Minor => "timed out",
        TimeoutStage::Major => "timed out after all retries",
        TimeoutStage::GaveUp => "was given up, so an application got an I/O error",
    };
    let NfsTimeout { procedure, server, count, .. } = nfs;
    format!(
        "{procedure} to the NFS server {server} {outcome}{}: check the server and the network",
        times(*count)
    )
}

/// ESTALE is normal for a file that another client has replaced, and a mount that is stale or disconnected has
/// an alert. So those two are no warning.
fn of_error(io_error: &IoError, process: Option<&Process>) -> Option<String> {
    let IoError { error, syscall, target, path, dev, count } = io_error;
    if ["ESTALE", "ENOTCONN"].contains(&error.as_str()) {
        return None;
    }
    let mount =
        target.as_ref().map_or_else(|| format!("the filesystem {dev}"), ToString::to_string);
    let what = match (syscall, path, process) {
        (Some(syscall), Some(path), Some(process)) => format!("{syscall} of {path} by {process}"),
        _ => "a writeback".to_owned(),
    };
    let advice = match error.known() {
        Some(Errno::ENOSPC) => "make room there",
        _ => "`mountscope doctor` says whether it has a lasting fault",
    };
    Some(format!("{what} failed with {error} on {mount}{}: {advice}", times(*count)))
}

#[cfg(test)]
mod tests {
    use super::{Duration, NfsTimeout, Observation, Payload, Repeats, Report, TimeoutStage};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };

    fn take_counts(trial: &mut Trial<Repeats>) -> Vec<u64> {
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
        let mut trial = Trial::new(Repeats::default(), Settings::default());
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
