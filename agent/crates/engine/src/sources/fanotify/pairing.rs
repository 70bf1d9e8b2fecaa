//! Checks that the probes miss no change, by comparing their reports with fanotify's.
//!
//! Each attach or detach should be reported twice: by a probe, which is a *sighting*, and by
//! fanotify, which is a *notification*. This file pairs them up. A notification that stays without a sighting
//! means that the table has missed a change.

use foldhash::HashMap;
use mountscope_sys::fanotify::Notification;

/// After this many iterations, a sighting that has no notification is forgotten. Its notification follows
/// closely if it comes at all, so there is no point in waiting longer.
const MAX_ITERATIONS: u64 = 100;

#[derive(Default)]
pub struct Pairing {
    iteration: u64,
    /// For each change that is not paired up yet: the number of its sightings minus the number of
    /// its notifications, and the iteration in which the latest of them arrived.
    balances: HashMap<Notification, (i32, u64)>,
}

impl Pairing {
    pub fn sighted(&mut self, notification: Notification) {
        self.count(notification, 1);
    }

    pub fn notified(&mut self, notification: Notification) {
        self.count(notification, -1);
    }

    fn count(&mut self, notification: Notification, amount: i32) {
        let (balance, iteration) = self.balances.entry(notification).or_default();
        *balance += amount;
        *iteration = self.iteration;
        if *balance == 0 {
            self.balances.remove(&notification);
        }
    }

    /// Ends an iteration. Returns true if a notification from two or more iterations ago still has no sighting.
    pub fn end_iteration(&mut self) -> bool {
        let now = self.iteration;
        self.iteration += 1;
        self.balances
            .retain(|_, (balance, iteration)| *balance < 0 || now - *iteration < MAX_ITERATIONS);
        // An iteration reads the ring buffer before it reads fanotify. So the sighting for a recent
        // notification may still be in the ring, and does not count as missing yet.
        self.balances.values().any(|(balance, iteration)| *balance < 0 && now - *iteration > 1)
    }

    /// Takes the notifications that were queued when a resync began. Its listing covers them, so none needs a
    /// sighting. A sighting that has no notification yet is kept, since its thread may have been preempted.
    pub fn resync(&mut self, queued: Vec<Notification>) {
        queued.into_iter().for_each(|notification| self.notified(notification));
        self.balances.retain(|_, (balance, _)| *balance > 0);
    }

    pub fn awaits_sightings(&self) -> bool {
        self.balances.values().any(|(balance, _)| *balance < 0)
    }
}

#[cfg(test)]
mod tests {
    use super::{Notification, Pairing};

    #[test]
    fn a_sighting_may_be_late_but_not_missing() {
        let mut pairing = Pairing::default();
        pairing.notified(Notification::Attached(1));
        assert!(!pairing.end_iteration());
        pairing.sighted(Notification::Attached(1));
        pairing.notified(Notification::Detached(1));
        assert_eq!([(); 3].map(|()| pairing.end_iteration()), [false, false, true]);
    }

    #[test]
    fn a_resync_between_a_sighting_and_its_notification_is_no_miss() {
        let mut pairing = Pairing::default();
        pairing.sighted(Notification::Attached(1));
        pairing.resync(vec![Notification::Attached(2)]);
        pairing.notified(Notification::Attached(1));
        assert_eq!([(); 3].map(|()| pairing.end_iteration()), [false; 3]);
    }
}
