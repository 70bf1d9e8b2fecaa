//! Checks that the probes miss no change, by comparing their reports with fanotify's.
//!
//! Each attach or detach should be reported twice: by a probe, which is a *sighting*, and by
//! fanotify, which is a *notice*. The ledger pairs them up. A notice that stays without a sighting
//! means that the table has missed a change.

use foldhash::HashMap;

use crate::sys::fanotify::Notice;

/// After this many turns, a sighting that has no notice is forgotten. Its notice follows closely if
/// it comes at all, so there is no point in waiting longer.
const PATIENCE: u64 = 100;

#[derive(Default)]
pub struct Ledger {
    turn: u64,
    /// For each change that is not paired up yet: the number of its sightings minus the number of
    /// its notices, and the turn in which the latest of them arrived.
    balances: HashMap<Notice, (i32, u64)>,
}

impl Ledger {
    pub fn sighted(&mut self, notice: Notice) {
        self.book(notice, 1);
    }

    pub fn noticed(&mut self, notice: Notice) {
        self.book(notice, -1);
    }

    fn book(&mut self, notice: Notice, amount: i32) {
        let (balance, turn) = self.balances.entry(notice).or_default();
        (*balance, *turn) = (*balance + amount, self.turn);
        if *balance == 0 {
            self.balances.remove(&notice);
        }
    }

    /// Ends a turn. Returns true if a notice from two or more turns ago still has no sighting.
    pub fn close_turn(&mut self) -> bool {
        let now = self.turn;
        self.turn += 1;
        self.balances.retain(|_, (balance, turn)| *balance < 0 || now - *turn < PATIENCE);
        // A turn reads the ring buffer before it reads fanotify. So the sighting for a recent
        // notice may still be in the ring, and does not count as missing yet.
        self.balances.values().any(|(balance, turn)| *balance < 0 && now - *turn > 1)
    }

    pub fn awaits_sightings(&self) -> bool {
        self.balances.values().any(|(balance, _)| *balance < 0)
    }
}

#[cfg(test)]
mod tests {
    use super::{Ledger, Notice};

    #[test]
    fn a_sighting_may_be_late_but_not_missing() {
        let mut ledger = Ledger::default();
        ledger.noticed(Notice::Attached(1));
        assert!(!ledger.close_turn());
        ledger.sighted(Notice::Attached(1));
        ledger.noticed(Notice::Detached(1));
        assert_eq!([(); 3].map(|()| ledger.close_turn()), [false, false, true]);
    }
}
