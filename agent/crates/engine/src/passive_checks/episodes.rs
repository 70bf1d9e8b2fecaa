//! Follows each filesystem's fault from one look to the next, to learn its cause and how long it keeps
//! something waiting.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::kernel::Waiter;
use mountscope_model::table::Dev;
use mountscope_sys::clock::Monotonic;

use super::{Fault, evidence::Evidence};

/// For how long after a failure the kernel's log is searched for its cause, and how often.
const CAUSE_COMES_WITHIN: Duration = Duration::from_secs(2);
const LOG_READ_PAUSE: Duration = Duration::from_millis(200);

/// One filesystem's spell of one kind of fault.
struct Episode {
    fault: Fault,
    began: Monotonic,
    /// What the kernel's log says of it.
    cause: Option<String>,
    next_log_read: Monotonic,
    /// The wait that was last seen, and when it was first seen.
    wait: Option<(Waiter, Monotonic)>,
    seen: Monotonic,
}

#[derive(Default)]
pub struct Episodes(HashMap<Dev, Episode>);

impl Episodes {
    pub fn forget_unseen_for(&mut self, time: Duration, now: Monotonic) {
        self.0.retain(|_, episode| now - episode.seen < time);
    }

    /// Gives for how long something has been waiting, and what the kernel's log says of the fault.
    /// `read_log` searches that log.
    pub fn follow(
        &mut self,
        dev: Dev,
        found: &Evidence,
        now: Monotonic,
        read_log: impl FnOnce() -> Option<String>,
    ) -> (Option<Duration>, Option<String>) {
        let earlier = self.0.remove(&dev);
        let Some(fault) = found.fault.clone() else { return (None, None) };
        let mut episode = earlier.filter(|episode| episode.fault == fault).unwrap_or(Episode {
            fault,
            began: now,
            seen: now,
            cause: None,
            next_log_read: now,
            wait: None,
        });
        // The kernel logs a failure a moment after it shows, so at first the log is read again and again.
        let is_log_due = (episode.next_log_read..episode.began + CAUSE_COMES_WITHIN).contains(&now);
        if episode.fault.is_failure() && episode.cause.is_none() && is_log_due {
            episode.cause = read_log();
            episode.next_log_read = now + LOG_READ_PAUSE;
        }
        let same_wait = episode.wait.filter(|(waiter, _)| Some(*waiter) == found.waiter);
        episode.wait = same_wait.or(found.waiter.map(|waiter| (waiter, now)));
        episode.seen = now;
        let waited = found.stuck_for.max(episode.wait.map(|(_, since)| now - since));
        (waited, self.0.entry(dev).or_insert(episode).cause.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::{Dev, Duration, Episodes, Evidence, Fault, Monotonic, Waiter};

    fn at(milliseconds: u64) -> Monotonic {
        Monotonic::ZERO + Duration::from_millis(milliseconds)
    }

    #[test]
    fn a_wait_lasts_while_the_same_waiter_meets_the_same_fault() {
        let first = Some(Waiter::new(1, 0));
        let second = Some(Waiter::new(2, 0));
        let suspended = Fault::Suspended("a".to_owned());
        let mut episodes = Episodes::default();
        for (now, fault, waiter, expected) in [
            (0, Some(Fault::Frozen), None, None),
            (100, Some(Fault::Frozen), first, Some(0)),
            (400, Some(Fault::Frozen), first, Some(300)),
            (500, Some(Fault::Frozen), second, Some(0)),
            (600, Some(suspended.clone()), second, Some(0)),
            (700, None, None, None),
            (800, Some(suspended), second, Some(0)),
        ] {
            let found = Evidence { fault, waiter, ..Evidence::default() };
            let (waited, _) = episodes.follow(Dev::default(), &found, at(now), || None);
            assert_eq!(waited, expected.map(Duration::from_millis), "at {now} ms");
        }
    }

    #[test]
    fn the_log_is_read_only_early_in_a_failure_and_until_it_has_the_cause() {
        const LOOKS: [u64; 6] = [0, 100, 200, 1900, 2100, 5000];
        for (fault, logged_at, expected_reads, expected_cause) in [
            (Fault::Frozen, 0, &[][..], None),
            (Fault::ShutDown, 0, &[0], Some("bad block")),
            (Fault::ReadOnly, 50, &[0, 200], Some("bad block")),
            (Fault::ShutDown, 2000, &[0, 200, 1900], None),
        ] {
            let found = Evidence { fault: Some(fault), ..Evidence::default() };
            let mut episodes = Episodes::default();
            let mut reads = Vec::new();
            let mut cause = None;
            for now in LOOKS {
                let read_log = || {
                    reads.push(now);
                    (now >= logged_at).then(|| "bad block".to_owned())
                };
                cause = episodes.follow(Dev::default(), &found, at(now), read_log).1;
            }
            assert_eq!(reads, expected_reads, "{:?} logged at {logged_at} ms", found.fault);
            assert_eq!(cause.as_deref(), expected_cause);
        }
    }
}
