//! Checks that a probe sighted each change that fanotify reports.

use foldhash::HashMap;

use crate::sys::fanotify::Notice;

/// A sighting comes first, so one that is still unmatched after this many turns will stay so.
const PATIENCE: u64 = 100;

#[derive(Default)]
pub struct Ledger {
    turn: u64,
    /// Sightings less notices, and the turn of the latest of either.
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

    /// Ends a turn, and says whether an earlier turn's notice was never sighted.
    pub fn close_turn(&mut self) -> bool {
        let now = self.turn;
        self.turn += 1;
        self.balances.retain(|_, (balance, turn)| *balance < 0 || now - *turn < PATIENCE);
        // The ring was read before fanotify, so this turn's sightings may still be in it.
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
