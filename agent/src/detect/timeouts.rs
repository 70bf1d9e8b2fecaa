//! Folds `nfs.timeout` events: a dead server makes thousands of RPCs time out together.

use std::collections::BTreeMap;

use super::SECOND;
use crate::event::{NfsTimeout, TimeoutStage};

const FOLD_FOR: u64 = 5 * SECOND;
const MOST_KINDS: usize = 4096;

#[derive(Default)]
pub struct Timeouts {
    /// When each kind was last let through, and those held back since.
    recent: BTreeMap<(String, u16, TimeoutStage, String), (u64, NfsTimeout)>,
}

impl Timeouts {
    /// Gives the timeout back if it is the first of its kind for a while.
    pub fn observe(&mut self, timeout: NfsTimeout, now: u64) -> Option<NfsTimeout> {
        let kind = (timeout.server.clone(), timeout.port, timeout.stage, timeout.procedure.clone());
        if let Some((_, held)) = self.recent.get_mut(&kind) {
            held.count += timeout.count;
            return None;
        }
        if self.recent.len() < MOST_KINDS {
            self.recent.insert(kind, (now, NfsTimeout { count: 0, ..timeout.clone() }));
        }
        Some(timeout)
    }

    /// Gives what has been held back for long enough.
    pub fn tick(&mut self, now: u64) -> Vec<NfsTimeout> {
        let mut due = Vec::new();
        self.recent.retain(|_, (since, held)| {
            let (is_due, repeated) = (now.saturating_sub(*since) >= FOLD_FOR, held.count > 0);
            if is_due && repeated {
                due.push(held.clone());
                (*since, held.count) = (now, 0);
            }
            !is_due || repeated
        });
        due
    }
}

#[cfg(test)]
mod tests {
    use super::{NfsTimeout, SECOND, TimeoutStage, Timeouts};

    #[test]
    fn the_first_goes_at_once_and_none_is_left_uncounted() {
        let timeout = NfsTimeout {
            server: "::1".into(),
            port: 2049,
            stage: TimeoutStage::Minor,
            procedure: "READ".into(),
            count: 1,
        };
        let mut timeouts = Timeouts::default();
        assert_eq!((0..100).filter_map(|_| timeouts.observe(timeout.clone(), 0)).count(), 1);
        let counts = [4, 5, 10].map(|seconds| {
            timeouts.tick(seconds * SECOND).iter().map(|timeout| timeout.count).sum::<u64>()
        });
        assert_eq!(counts, [0, 99, 0]);
        assert!(timeouts.observe(timeout, 11 * SECOND).is_some());
    }
}
