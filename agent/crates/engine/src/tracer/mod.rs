//! The tracer: it owns the probes, and turns what they report about calls into finished events.
//!
//! Without probes, as when the daemon has no privileges, every question gets an empty answer.

mod calls;
mod routine_failures;

use std::time::{Duration, Instant};

use mountscope_bpf::probes::{
    Measurement, OptionalKind, Probes,
    calls::{CallInFlight, Returned},
};
use mountscope_model::{
    errors::one_line,
    event::{CallId, CallSource, DurationBound, Event, Syscall, Text},
    features::Features,
};
use mountscope_sys::{
    clock::{self, Now},
    procfs::Procfs,
};

use self::calls::Calls;

/// A thread in an unmount's teardown is checked on after the first of these times at the soonest, and
/// after the second at the latest.
const TEARDOWN_CHECKS: (Duration, Duration) =
    (Duration::from_millis(25), Duration::from_millis(500));

/// A call that has been in flight for this long is compared with its thread's registers.
const DOUBT_AFTER: Duration = Duration::from_millis(25);

/// What is being traced. None of this changes while the daemon runs.
#[derive(Clone, Copy)]
pub struct Coverage {
    pub call_source: CallSource,
    /// The inode of the mount namespace that the table is of.
    pub home_ns: u32,
    /// Whether calls in other mount namespaces are left out.
    pub home_only: bool,
    /// Whether the probes mark the processes that descend from this one.
    pub follows_descendants: bool,
}

impl Coverage {
    pub fn includes(&self, mnt_ns: u32) -> bool {
        !self.home_only || mnt_ns == self.home_ns
    }
}

pub struct Tracer {
    pub probes: Option<Probes>,
    pub coverage: Coverage,
    pub calls: Calls,
    optional_kinds: Vec<Box<dyn OptionalKind>>,
    teardowns_checked: Instant,
}

impl Tracer {
    pub fn new(
        probes: Option<Probes>,
        coverage: Coverage,
        optional_kinds: Vec<Box<dyn OptionalKind>>,
    ) -> Self {
        Self {
            probes,
            coverage,
            optional_kinds,
            calls: Calls::default(),
            teardowns_checked: Instant::now(),
        }
    }

    /// Attaches the optional probes that had to wait, and updates their features.
    pub fn attach_late(&mut self, features: &Features) {
        let Some(probes) = &mut self.probes else { return };
        for kind in &mut self.optional_kinds {
            match kind.attach_late(probes) {
                Some(Ok(())) => features.on(kind.feature()),
                Some(Err(error)) => features.off(kind.feature(), one_line(&error), error.remedy()),
                None => {}
            }
        }
    }

    /// Passes to `show` what each optional kind of probe finds in its maps.
    pub fn measure(&mut self, procfs: &Procfs, mut show: impl FnMut(&Measurement<'_>)) {
        let Some(probes) = &mut self.probes else { return };
        for kind in &mut self.optional_kinds {
            kind.measure(probes, procfs, &mut show);
        }
    }

    /// Gives the event of a call whose teardown has ended.
    pub fn returned(&mut self, returned: Returned, now: Now) -> Option<Event> {
        // A tracepoint sees the end of a teardown only when the thread makes its next syscall.
        let is_exact = self.coverage.call_source != CallSource::Tracepoint;
        let bound = if is_exact { DurationBound::Exact } else { DurationBound::Upper };
        self.calls.returned(returned, bound, now)
    }

    /// The calls that have begun and not yet returned to their callers, oldest first.
    pub fn calls_in_flight(&mut self) -> Vec<CallInFlight> {
        let mut calls = self.probes.as_mut().map(Probes::calls_in_flight).unwrap_or_default();
        calls.retain(|call| self.coverage.includes(call.mnt_ns) && self.goes_on(call.id));
        calls.sort_unstable_by_key(|call| call.id);
        for call in &mut calls {
            call.target = self.calls.place_of(call.id).or(call.target.take());
        }
        calls
    }

    /// Whether a call that the probes have in flight really goes on. The kernel can skip a probe on a function, and
    /// the call would then seem to be stuck. The tracepoints find that out at the thread's next syscall.
    fn goes_on(&mut self, call: CallId) -> bool {
        let is_in_doubt = self.coverage.call_source != CallSource::Tracepoint
            && clock::monotonic() - call.started >= DOUBT_AFTER;
        let Some(probes) = self.probes.as_mut().filter(|_| is_in_doubt) else { return true };
        if let Err(error) = probes.forget_if_returned(call) {
            tracing::debug!("{}", one_line(&error));
        }
        probes.is_in_flight(call)
    }

    /// Whether some process is inside an unmount of `target` in the home namespace.
    pub fn is_being_unmounted(&mut self, target: &Text) -> bool {
        let home_ns = self.coverage.home_ns;
        // Until a call has exited, only the path that its caller wrote is known.
        self.calls.is_tearing_down(target, home_ns)
            || self.calls_in_flight().iter().any(|call| {
                call.syscall == Syscall::Umount2
                    && call.mnt_ns == home_ns
                    && call.target.as_ref() == Some(target)
            })
    }

    /// Drops what is remembered about calls that have ended without a record of their exit.
    pub fn forget_ended_calls(&mut self) {
        if let Some(probes) = &self.probes {
            self.calls.forget_effects_of_ended(|call| probes.is_in_flight(call));
        }
    }

    /// Looks after the calls in teardown, whose end the probes may never report by themselves. Gives
    /// the events of those that have ended unseen, and the time at which to call this again.
    pub fn check_teardowns(&mut self, now: Now) -> Option<(Vec<Event>, Instant)> {
        let newest = self.calls.in_teardown().map(|call| call.started).max()?;
        let probes = self.probes.as_mut()?;
        // A teardown that has lasted long is checked on less often.
        let pause = ((now.monotonic - newest) / 4).clamp(TEARDOWN_CHECKS.0, TEARDOWN_CHECKS.1);
        let next = Instant::now() + pause;
        if self.teardowns_checked.elapsed() < pause {
            return Some((Vec::new(), next));
        }
        self.teardowns_checked = Instant::now();
        if self.coverage.call_source == CallSource::Tracepoint {
            let has_lasted = |call: &CallId| now.monotonic - call.started >= TEARDOWN_CHECKS.0;
            for call in self.calls.in_teardown().filter(has_lasted) {
                if let Err(error) = probes.finish_if_computing(call) {
                    tracing::debug!("{}", one_line(&error));
                }
            }
        }
        Some((self.calls.take_vanished(|call| probes.is_in_flight(call), now), next))
    }
}
