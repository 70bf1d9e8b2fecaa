//! Adds up the calls in a new mount namespace, so that a container's set-up is one event.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_model::{
    event::{Call, CallId, ContainerSetup, Event, Monotonic, Payload, Process, Time},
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
    /// No call that begins at this time or later belongs to it.
    deadline: Monotonic,
}

impl Setup {
    fn event(&self, sums: ContainerSetup) -> Event {
        Event::new(self.ended.1, Payload::ContainerSetup { setup: sums })
            .by(Some(self.process.clone()))
    }
}

/// By the number of the namespace and the time of its creation.
#[derive(Default)]
pub struct Setups(HashMap<(u32, Monotonic), Setup>);

impl Setups {
    /// Counts a call that ended at `time`, if it is part of a set-up that is still going on, and gives the id of the
    /// first one that was counted. One that `stands_out` is not counted, but may still give the container its root.
    pub fn add(
        &mut self,
        call: &Call,
        process: &Arc<Process>,
        time: Time,
        stands_out: bool,
    ) -> Option<CallId> {
        let born = call.ns_born?;
        let key = (call.mnt_ns, born);
        let ended = (call.ended(), time);
        // A slow hook can keep a runtime waiting until its set-up has been reported. The rest is then a second one.
        let may_begin = call.is_part_of_a_start() || call.gives_new_root();
        if may_begin && self.0.len() < MAX_SETUPS {
            self.0.entry(key).or_insert_with(|| Setup {
                sums: Some(ContainerSetup { mnt_ns: call.mnt_ns, ..ContainerSetup::default() }),
                process: process.clone(),
                ended,
                deadline: born + Call::START_LASTS,
            });
        }
        let setup = self.0.get_mut(&key)?;
        let sums = setup.sums.as_mut()?;
        if sums.new_root {
            // The daemon may be behind, so this goes by the calls' own times too.
            let is_over = call.id.started - setup.ended.0 >= QUIET;
            // The container's own program takes over the runtime's process, but not its name.
            if is_over || (process.pid, &process.comm) != (setup.process.pid, &setup.process.comm) {
                return None;
            }
        } else if call.gives_new_root() {
            sums.new_root = true;
            setup.deadline = call.ended() + Call::START_LASTS;
        }
        if call.id.started >= setup.deadline {
            return None;
        }
        setup.ended = setup.ended.max(ended);
        sums.elapsed_ns = units::nanoseconds(setup.ended.0 - born);
        setup.process.clone_from(process);
        if stands_out {
            return None;
        }
        if sums.calls == 0 {
            sums.first_call_id = call.id;
        }
        sums.calls += 1;
        sums.expected_failures += u64::from(call.error.is_some());
        sums.duration_ns += call.duration_ns;
        Some(sums.first_call_id)
    }

    /// The events of the set-ups that are over, in the order in which they ended.
    pub fn take_ended(&mut self, now: Monotonic) -> Vec<Event> {
        let mut events = Vec::new();
        self.0.retain(|_, setup| {
            // A call that began just before the deadline may not have been reported yet.
            let is_old = now - setup.deadline >= QUIET;
            let is_over =
                |sums: &mut ContainerSetup| is_old || sums.new_root && now - setup.ended.0 >= QUIET;
            if let Some(sums) = setup.sums.take_if(is_over).filter(|sums| sums.calls > 0) {
                events.push(setup.event(sums));
            }
            !is_old
        });
        events.sort_by_key(|event| event.time);
        events
    }

    /// The events of all that has been counted so far. A set-up that goes on gets another for its further calls.
    pub fn take_all(&mut self) -> Vec<Event> {
        let take = |setup: &mut Setup| {
            let sums = setup.sums.as_mut().filter(|sums| sums.calls > 0)?;
            let rest = ContainerSetup { calls: 0, expected_failures: 0, duration_ns: 0, ..*sums };
            let so_far = std::mem::replace(sums, rest);
            Some(setup.event(so_far))
        };
        let mut events = Vec::from_iter(self.0.values_mut().filter_map(take));
        events.sort_by_key(|event| event.time);
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Monotonic {
        Monotonic::ZERO + Duration::from_millis(milliseconds)
    }

    /// A call in a namespace that was created after 10 ms.
    fn call(mnt_ns: u32, syscall: &str, error: Option<&str>, milliseconds: u64) -> Call {
        let call =
            mountscope_testing::call(syscall, "/a", error, Duration::from_millis(milliseconds));
        Call { mnt_ns, ns_born: Some(at(10)), ..call }
    }

    fn add(
        setups: &mut Setups,
        mnt_ns: u32,
        syscall: &str,
        error: Option<&str>,
        time: u64,
    ) -> bool {
        setups.add(&call(mnt_ns, syscall, error, time), &Arc::default(), Time(0), false).is_some()
    }

    /// The namespace, the calls, the expected failures and the new root of each set-up that is over.
    fn take(setups: &mut Setups, milliseconds: u64) -> Vec<(u32, u64, u64, bool)> {
        let sums = |event: Event| match event.body.payload {
            Payload::ContainerSetup { setup } => {
                (setup.mnt_ns, setup.calls, setup.expected_failures, setup.new_root)
            }
            _ => unreachable!(),
        };
        setups.take_ended(at(milliseconds)).into_iter().map(sums).collect()
    }

    #[test]
    fn a_container_is_one_event_and_what_it_mounts_later_is_not_part_of_it() {
        let setups = &mut Setups::default();
        assert!(add(setups, 1, "mount", None, 20) && add(setups, 2, "mount", None, 20));
        // A hook may keep the runtime waiting before it changes the root.
        assert_eq!(take(setups, 2000), []);
        assert!(add(setups, 1, "pivot_root", None, 2000));
        assert!(add(setups, 1, "mount", Some("ENOENT"), 2010));
        let program = Arc::new(Process { comm: Some("mount".into()), ..Process::default() });
        assert_eq!(setups.add(&call(1, "mount", None, 2020), &program, Time(0), false), None);
        assert_eq!(take(setups, 3000), []);
        assert!(!add(setups, 1, "mount", None, 3100));
        assert_eq!(take(setups, 3200), [(1, 3, 1, true)]);
        assert!(!add(setups, 1, "mount", None, 3300) && !add(setups, 2, "mount", None, 5010));
        assert_eq!(take(setups, 6010), [(2, 1, 0, false)]);
        assert_eq!(take(setups, 8100), []);
        assert!(setups.0.is_empty());
    }

    #[test]
    fn a_start_that_is_reported_early_has_its_further_calls_in_a_second_event() {
        let setups = &mut Setups::default();
        assert!(add(setups, 1, "mount", None, 20) && add(setups, 1, "pivot_root", None, 30));
        assert_eq!((setups.take_all().len(), setups.take_all().len()), (1, 0));
        assert!(add(setups, 1, "mount", Some("ENOENT"), 40));
        assert_eq!(take(setups, 1100), [(1, 1, 1, true)]);
    }

    #[test]
    fn a_slow_start_goes_on_at_its_new_root_even_if_that_call_is_logged_itself() {
        let setups = &mut Setups::default();
        assert!(add(setups, 1, "mount", None, 20));
        assert_eq!(take(setups, 7000), [(1, 1, 0, false)]);
        let slow_root = call(1, "pivot_root", None, 9000);
        assert_eq!(setups.add(&slow_root, &Arc::default(), Time(0), true), None);
        assert!(add(setups, 1, "mount", Some("ENOENT"), 9010));
        assert_eq!(take(setups, 10_100), [(1, 1, 1, true)]);
    }
}
