//! Follows each stalled filesystem from one look to the next, to learn how long it keeps one writer waiting.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::kernel::Waiter;
use mountscope_model::table::Dev;
use mountscope_sys::clock::Monotonic;

use super::signs::Signs;
use crate::health::Fault;

/// One wait, for one kind of fault.
struct Episode {
    fault: Fault,
    waiter: Waiter,
    began: Monotonic,
    seen: Monotonic,
}

#[derive(Default)]
pub struct Episodes(HashMap<Dev, Episode>);

impl Episodes {
    pub fn forget_unseen_for(&mut self, time: Duration, now: Monotonic) {
        self.0.retain(|_, episode| now - episode.seen < time);
    }

    /// Gives since when something has been waiting.
    pub fn follow(&mut self, dev: Dev, found: &Signs, now: Monotonic) -> Option<Monotonic> {
        let earlier = self.0.remove(&dev);
        let fault = found.fault.clone()?;
        let Some(waiter) = found.waiter else { return found.stuck_since };
        let is_same = |episode: &Episode| episode.fault == fault && episode.waiter == waiter;
        let began = earlier.filter(is_same).map_or(now, |episode| episode.began);
        self.0.insert(dev, Episode { fault, waiter, began, seen: now });
        Some(found.stuck_since.map_or(began, |since| since.min(began)))
    }
}

#[cfg(test)]
mod tests {
    use super::{Dev, Duration, Episodes, Fault, Monotonic, Signs, Waiter};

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
            (100, Some(Fault::Frozen), first, Some(100)),
            (400, Some(Fault::Frozen), first, Some(100)),
            (500, Some(Fault::Frozen), second, Some(500)),
            (600, Some(suspended.clone()), second, Some(600)),
            (700, None, None, None),
            (800, Some(suspended), second, Some(800)),
        ] {
            let found = Signs { fault, waiter, ..Signs::default() };
            assert_eq!(
                episodes.follow(Dev::default(), &found, at(now)),
                expected.map(at),
                "at {now} ms"
            );
        }
    }
}
