//! Decides which calls and helpers are left out of the log although its filter would let them through.
//!
//! The probes have already cut any flood of failures down to a pace that the daemon can take. These
//! limits are for what would still fill a log in time. A stream of all calls is exempt from them.

use std::hash::BuildHasher;

use foldhash::{HashMap, fast::RandomState};
use mountscope_model::event::{Call, CallFilter, Caller, Event, Payload, Process, Suppression};

const SECOND: i64 = 1_000_000_000;
/// This many identical failures in a row are logged, and further ones are only counted.
const MAX_REPEATS: u32 = 50;
/// A failure after a pause of this long is no repeat.
const REPEATS_END: i64 = 5 * SECOND;
/// Each caller may log 1,000 failed helpers, set-ups and calls in running containers at once, and then 20 a
/// second. The limit is a leaky bucket, whose level is kept as the time that it takes to drain.
const COST_OF_ONE: i64 = SECOND / 20;
const BUCKET_SIZE: i64 = 1000 * COST_OF_ONE;
/// A call counts once more for every so many bytes in its paths.
const BYTES_PER_CALL: usize = 256;
const MAX_REMEMBERED: usize = 4096;

/// The failures of one call with no success between them.
struct Repeats {
    /// A hash of the error and the caller.
    how: u64,
    count: u32,
    latest: i64,
}

#[derive(Default)]
pub struct Limits {
    /// The key is a hash of the namespace, the syscall and its paths.
    repeats: HashMap<u64, Repeats>,
    /// When each caller's bucket will have drained.
    drained_at: HashMap<Caller, i64>,
    hasher: RandomState,
}

impl Limits {
    /// Says why the event is to be left out, if it is. `needs` is the strictest filter that it passes.
    pub fn judge(&mut self, event: &Event, needs: CallFilter, home_ns: u32) -> Option<Suppression> {
        let process = event.body.process.as_deref()?;
        let now = event.time.0;
        match &event.body.payload {
            Payload::Call { call } if self.is_repeat(call, process, now) => {
                Some(Suppression::Repeats)
            }
            Payload::Call { call } if needs == CallFilter::Home && call.mnt_ns != home_ns => {
                let paths =
                    [&call.source, &call.target, &call.resolved_source, &call.resolved_target];
                let bytes: usize = paths.into_iter().flatten().map(|path| path.len()).sum();
                let calls = 1 + (bytes / BYTES_PER_CALL) as i64;
                (!self.allows(process, calls, now)).then_some(Suppression::Container)
            }
            Payload::ContainerSetup { .. } => {
                (!self.allows(process, 1, now)).then_some(Suppression::Container)
            }
            Payload::Helper { helper } if helper.exit_code != Some(0) => {
                (!self.allows(process, 1, now)).then_some(Suppression::Repeats)
            }
            _ => None,
        }
    }

    fn is_repeat(&mut self, call: &Call, process: &Process, now: i64) -> bool {
        if call.error.is_none() && self.repeats.is_empty() {
            return false;
        }
        let namespace = (call.mnt_ns, call.ns_born);
        let what = self.hasher.hash_one((namespace, call.syscall, call.place(), &call.source));
        let Some(error) = &call.error else {
            self.repeats.remove(&what);
            return false;
        };
        if self.repeats.len() >= MAX_REMEMBERED {
            self.repeats.clear();
        }
        let how = self.hasher.hash_one((error.as_str(), process.caller()));
        let repeats = self.repeats.entry(what).or_insert(Repeats { how, count: 0, latest: now });
        let goes_on = repeats.how == how && (now - repeats.latest).abs() < REPEATS_END;
        let count = if goes_on { repeats.count.saturating_add(1) } else { 1 };
        *repeats = Repeats { how, count, latest: now };
        count > MAX_REPEATS
    }

    fn allows(&mut self, process: &Process, calls: i64, now: i64) -> bool {
        if self.drained_at.len() >= MAX_REMEMBERED {
            self.drained_at.clear();
        }
        let until = self.drained_at.entry(process.caller()).or_insert(now);
        // The upper bound matters only if the clock has been set back.
        *until = (*until).clamp(now, now + 2 * BUCKET_SIZE);
        let is_allowed = *until - now < BUCKET_SIZE;
        *until += if is_allowed { calls * COST_OF_ONE } else { 0 };
        is_allowed
    }
}

/// Describes an event that is left out, as an example of its kind.
pub fn describe(event: &Event) -> String {
    match &event.body.payload {
        Payload::Call { call } => {
            let place = call.place().map(|place| format!(" on {place}")).unwrap_or_default();
            let error = call.error.as_ref().map(|error| format!(" failing with {error}"));
            format!("{}{place}{}", call.syscall, error.unwrap_or_default())
        }
        Payload::Helper { helper } => format!("{}, which {}", helper.name, helper.outcome()),
        other => other.name().to_owned(),
    }
}
