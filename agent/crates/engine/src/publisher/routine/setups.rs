//! Adds up the calls in a new mount namespace, so that a container's set-up is one event.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_model::{
    event::{Call, ContainerSetup, Event, Monotonic, Payload, Process, Syscall, Time},
    units,
};

/// A set-up is over once the container has its root and has made no call for this long.
const QUIET: Duration = Duration::from_secs(1);
/// Beyond this many at once, calls are logged as those of a running container are, within its caller's limit.
const MAX_SETUPS: usize = 8192;

struct Setup {
    /// This is `None` once its event has been given.
    sums: Option<ContainerSetup>,
    /// That of the latest call. A runtime may make the first ones before it is in the container's cgroup.
    process: Arc<Process>,
    ended: (Monotonic, Time),
}

/// By the number of the namespace and the time of its creation.
#[derive(Default)]
pub struct Setups(HashMap<(u32, Monotonic), Setup>);

impl Setups {
    /// Counts a call that ended at `time`, and says so, if it is part of a set-up that is still going on.
    pub fn add(&mut self, call: &Call, process: &Arc<Process>, time: Time) -> bool {
        let Some(born) = call.ns_born.filter(|_| call.is_part_of_a_start()) else { return false };
        let key = (call.mnt_ns, born);
        if self.0.len() >= MAX_SETUPS && !self.0.contains_key(&key) {
            return false;
        }
        let ended = (call.ended(), time);
        let setup = self.0.entry(key).or_insert_with(|| Setup {
            sums: Some(ContainerSetup { mnt_ns: call.mnt_ns, ..ContainerSetup::default() }),
            process: process.clone(),
            ended,
        });
        let Some(sums) = &mut setup.sums else { return false };
        // The daemon may be behind, so this goes by the calls' own times too.
        if sums.new_root && call.id.started - setup.ended.0 >= QUIET {
            return false;
        }
        sums.calls += 1;
        sums.expected_failures += u64::from(call.error.is_some());
        sums.duration_ns += call.duration_ns;
        sums.new_root |= call.syscall == Syscall::PivotRoot;
        setup.ended = setup.ended.max(ended);
        sums.elapsed_ns = units::nanoseconds(setup.ended.0 - born);
        setup.process.clone_from(process);
        true
    }

    /// The events of the set-ups that are over, in the order in which they ended.
    pub fn take_ended(&mut self, now: Monotonic) -> Vec<Event> {
        let mut events = Vec::new();
        self.0.retain(|(_, born), setup| {
            // A call that began just within the start may not have been reported yet.
            let is_old = now - *born >= Call::START_LASTS + QUIET;
            let is_over =
                |sums: &mut ContainerSetup| is_old || sums.new_root && now - setup.ended.0 >= QUIET;
            if let Some(sums) = setup.sums.take_if(is_over) {
                let event = Event::new(setup.ended.1, Payload::ContainerSetup { setup: sums });
                events.push(event.by(Some(setup.process.clone())));
            }
            !is_old
        });
        events.sort_by_key(|event| event.time);
        events
    }

    pub fn take_all(&mut self) -> Vec<Event> {
        self.take_ended(Monotonic::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_one_event_and_what_it_mounts_later_is_not_part_of_it() {
        let at = |milliseconds| Monotonic::ZERO + Duration::from_millis(milliseconds);
        let mut setups = Setups::default();
        let add = |setups: &mut Setups, mnt_ns, syscall, error, milliseconds| {
            let call =
                mountscope_testing::call(syscall, "/", error, Duration::from_millis(milliseconds));
            setups.add(&Call { mnt_ns, ns_born: Some(at(10)), ..call }, &Arc::default(), Time(0))
        };
        let take = |setups: &mut Setups, milliseconds| {
            Vec::from_iter(setups.take_ended(at(milliseconds)).into_iter().map(|event| {
                match event.body.payload {
                    Payload::ContainerSetup { setup } => {
                        (setup.mnt_ns, setup.calls, setup.expected_failures)
                    }
                    _ => unreachable!(),
                }
            }))
        };
        assert!(add(&mut setups, 1, "mount", None, 20) && add(&mut setups, 2, "mount", None, 20));
        // A hook may keep the runtime waiting before it changes the root.
        assert_eq!(take(&mut setups, 2000), []);
        assert!(
            add(&mut setups, 1, "pivot_root", None, 2000)
                && add(&mut setups, 1, "mount", Some("ENOENT"), 2010)
        );
        assert_eq!(take(&mut setups, 3000), []);
        assert!(!add(&mut setups, 1, "mount", None, 3100));
        assert_eq!(take(&mut setups, 3200), [(1, 3, 1)]);
        assert!(
            !add(&mut setups, 1, "mount", None, 3300) && !add(&mut setups, 2, "mount", None, 5010)
        );
        assert_eq!(take(&mut setups, 6010), [(2, 1, 0)]);
        assert!(setups.0.is_empty());
    }
}
