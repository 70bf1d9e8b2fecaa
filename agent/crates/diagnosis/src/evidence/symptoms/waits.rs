//! Follows the waiting threads from one scan to the next. No I/O happens here.
//!
//! That gives the age of a call which keeps waking to try again. It also estimates the requests of a filesystem that
//! has no counters: a thread that waits there at two scans has slept, in between, for the time that it has not run.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_bpf::kernel::{Basis, Counts, Place, Wait};
use mountscope_model::{
    answers::symptoms::DEFAULT_LONGER,
    fstype::{Driver, FsType},
    table::Dev,
};
use mountscope_sys::clock::Monotonic;

use super::is_our_worker;

/// A scan that comes later than this says nothing of the time before it.
const MAX_SAMPLE_PERIOD: Duration = Duration::from_secs(5);

pub struct Waiting {
    pub wait: Arc<Wait>,
    /// The likeliest of its places.
    pub place: Place,
    /// When its call last got anywhere. That is earlier than its sleep if it has only woken to try again.
    pub since: Monotonic,
    /// The scan that has first found it.
    pub noticed: Monotonic,
}

#[derive(Default)]
pub struct Waits {
    /// The oldest comes first.
    pub all: Vec<Waiting>,
    pub seen: Monotonic,
}

impl Waiting {
    /// Whether this later sleep of its thread may be in the same call. FUSE wakes a thread only with an answer.
    fn may_go_on_in(&self, later: &Wait) -> bool {
        self.wait.call == later.call && FsType::named(&*self.place.fstype).driver != Driver::Fuse
    }
}

impl Waits {
    pub fn age_of(&self, waiting: &Waiting) -> Duration {
        self.seen - waiting.since
    }

    /// Those that findings, `why` and the metrics show.
    pub fn listed(&self) -> impl Iterator<Item = &Waiting> {
        self.longer_than(DEFAULT_LONGER)
    }

    pub fn longer_than(&self, age: Duration) -> impl Iterator<Item = &Waiting> {
        self.all.iter().take_while(move |waiting| self.age_of(waiting) >= age)
    }

    /// Takes in a scan, and gives the requests that it estimates to have ended since the previous one. `completed`
    /// says when a filesystem was last seen to complete a request.
    pub fn follow(
        &mut self,
        mut found: Vec<Arc<Wait>>,
        now: Monotonic,
        is_sick: impl Fn(Dev) -> bool,
        completed: impl Fn(Dev) -> Option<Monotonic>,
    ) -> HashMap<Dev, Counts> {
        found.retain(|wait| !is_our_worker(&wait.process));
        let is_certain = |wait: &&Arc<Wait>| wait.basis == Basis::Certain;
        let waited_for: HashSet<Dev> =
            found.iter().filter(is_certain).map(|wait| wait.places[0].dev).collect();
        let previous_scan = std::mem::replace(&mut self.seen, now);
        let period = Some(now - previous_scan).filter(|period| *period <= MAX_SAMPLE_PERIOD);
        let mut before: HashMap<u32, Waiting> =
            self.all.drain(..).map(|waiting| (waiting.wait.thread, waiting)).collect();
        let mut samples = HashMap::<Dev, Counts>::default();
        for wait in found {
            // Of several guesses, one that other evidence speaks for is the better.
            let has_evidence =
                |place: &&Place| is_sick(place.dev) || waited_for.contains(&place.dev);
            let place = wait.places.iter().find(has_evidence).unwrap_or(&wait.places[0]).clone();
            let mut waiting = Waiting { since: wait.since, noticed: now, place, wait };
            let dev = waiting.place.dev;
            let sample = samples.entry(dev).or_default();
            if let Some(earlier) =
                before.remove(&waiting.wait.thread).filter(|earlier| earlier.place.dev == dev)
            {
                let is_retry =
                    earlier.may_go_on_in(&waiting.wait) && completed(dev) < Some(earlier.since);
                if earlier.wait.sleeps == waiting.wait.sleeps || is_retry {
                    waiting.since = earlier.since;
                    waiting.noticed = earlier.noticed;
                } else if period.is_some() {
                    *sample = *sample + between(&earlier.wait, &waiting.wait);
                }
            }
            self.all.push(waiting);
        }
        // A wait that only one scan has found may have been of any length. One that has ended may have been killed.
        for ended in before.into_values().filter(|ended| ended.noticed < previous_scan) {
            let Some(period) = period.filter(|_| ended.wait.basis < Basis::Possible) else {
                continue;
            };
            let counts = samples.entry(ended.place.dev).or_default();
            counts.operations += 1;
            counts.time += previous_scan - ended.since + period / 2;
        }
        self.all.sort_by_key(|waiting| (waiting.since, waiting.wait.thread));
        samples
    }
}

/// The sleeps that a thread has finished from one of its waits to a later one.
fn between(earlier: &Wait, later: &Wait) -> Counts {
    if later.is_dying || earlier.basis.max(later.basis) == Basis::Possible {
        return Counts::default();
    }
    let sleeps = later.sleeps.saturating_sub(earlier.sleeps);
    let time =
        (later.since - earlier.since).saturating_sub(later.runtime.saturating_sub(earlier.runtime));
    Counts { completed: sleeps, operations: sleeps, time, bytes: 0 }
}

#[cfg(test)]
mod tests {
    use super::{Basis, Duration, Monotonic, Wait, Waits};
    use crate::fixtures::{at, dev, wait};

    /// The start of the one wait after two scans, at 10 s and at 11 s, and what they estimate.
    fn follow(
        first: Wait,
        second: Wait,
        completed: Option<Monotonic>,
    ) -> (Monotonic, u64, Duration) {
        let mut waits = Waits::default();
        waits.follow(vec![first.into()], at(10.0), |_| false, |_| None);
        let counts =
            waits.follow(vec![second.into()], at(11.0), |_| false, |_| completed)[&dev("0:50")];
        (waits.all[0].since, counts.completed, counts.time)
    }

    #[test]
    fn waking_to_try_again_is_one_wait_and_an_answer_begins_another() {
        let woken =
            |fstype| Wait { sleeps: 5, runtime: Duration::from_millis(500), ..wait(fstype, 10.5) };
        let answered = (at(10.5), 4, Duration::from_secs(2));
        let unchanged = (at(8.0), 0, Duration::ZERO);
        #[rustfmt::skip]
        let cases = [
            ("the same sleep", "fuse", wait("fuse", 8.0), None, unchanged),
            ("a retry", "nfs4", woken("nfs4"), Some(at(7.0)), unchanged),
            ("the server has replied", "nfs4", woken("nfs4"), Some(at(9.0)), answered),
            ("another call", "ceph", Wait { call: 2, ..woken("ceph") }, None, answered),
            ("FUSE does not retry", "fuse", woken("fuse"), None, answered),
            ("it was killed", "fuse", Wait { is_dying: true, ..woken("fuse") }, None, (at(10.5), 0, Duration::ZERO)),
        ];
        for (name, fstype, second, completed, expected) in cases {
            assert_eq!(follow(wait(fstype, 8.0), second, completed), expected, "{name}");
        }
    }

    #[test]
    fn a_wait_that_one_scan_has_found_says_nothing_of_latency() {
        for (scans, operations) in [(1, 0), (2, 1)] {
            let mut waits = Waits::default();
            for scan in 0..scans {
                waits.follow(
                    vec![wait("ceph", 9.9).into()],
                    at(10.0 + f64::from(scan)),
                    |_| false,
                    |_| None,
                );
            }
            let samples = waits.follow(Vec::new(), at(12.0), |_| false, |_| None);
            let counts = samples.get(&dev("0:50")).copied().unwrap_or_default();
            assert_eq!((counts.operations, counts.completed), (operations, 0));
        }
    }

    #[test]
    fn of_several_guesses_a_sick_filesystem_is_chosen() {
        let mut guess = Wait { basis: Basis::Possible, ..wait("ext4", 1.0) };
        guess.places.push(super::Place { dev: dev("8:16"), ..guess.places[0].clone() });
        for (sick, chosen) in [("8:16", "8:16"), ("8:32", "0:50")] {
            let mut waits = Waits::default();
            waits.follow(vec![guess.clone().into()], at(2.0), |other| other == dev(sick), |_| None);
            assert_eq!(waits.all[0].place.dev, dev(chosen));
        }
    }
}
