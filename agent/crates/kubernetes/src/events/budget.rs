//! The rate limit for Events, and each one's share of it.
//!
//! A dead server can concern every pod on every node at once. So a node has [`BURST`] requests, and earns one more in
//! each [`REFILL_PERIOD`]. The last [`RESERVE`] are kept for news, so that neither one wide alert nor a crowd of like
//! alerts hides the next fault.

use std::{collections::VecDeque, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_engine::findings::Topic;
use tokio::time::Instant;

use super::draft::Draft;

const BURST: u32 = 50;
const RESERVE: u32 = 10;
const REFILL_PERIOD: Duration = Duration::from_secs(5);
/// Shares are taken of this many of the latest requests, which is what it takes to come down to the reserve.
const RECENT: usize = (BURST - RESERVE) as usize;
/// An alert is no news if those requests were for this many others of its kind.
const CROWD: usize = 3;

struct Spent {
    kind: Topic,
    namespace: String,
    alert: u64,
}

pub struct Budget {
    /// When the rate limit will allow a full burst again, if nothing more is sent.
    full_at: Instant,
    recent: VecDeque<Spent>,
    /// How many requests each alert has had answered.
    answered: HashMap<u64, u32>,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now, recent: VecDeque::new(), answered: HashMap::default() }
    }

    /// What a draft's kind, its namespace and its alert have had. The draft with the least goes first.
    pub fn shares(&self, draft: &Draft) -> (usize, usize, u32) {
        let recent = self.recent.iter();
        (
            recent.clone().filter(|spent| spent.kind == draft.subject.kind).count(),
            recent.filter(|spent| spent.namespace == draft.subject.object.namespace).count(),
            self.answered_for(draft),
        )
    }

    /// Whether a draft is among the first of its alert, and that alert among the first of its kind.
    pub fn is_news(&self, draft: &Draft) -> bool {
        let of_kind = self.recent.iter().filter(|spent| spent.kind == draft.subject.kind);
        let others: HashSet<u64> =
            of_kind.map(|spent| spent.alert).filter(|alert| *alert != draft.alert).collect();
        self.answered_for(draft) < RESERVE && others.len() < CROWD
    }

    /// How many requests may be sent now, the reserve included.
    fn left(&self, now: Instant) -> u32 {
        let owed = self.full_at.saturating_duration_since(now).div_duration_f64(REFILL_PERIOD);
        BURST.saturating_sub(owed.ceil() as u32)
    }

    pub fn is_spent(&self, now: Instant) -> bool {
        self.left(now) == 0
    }

    pub fn has_more_than_reserve(&self, now: Instant) -> bool {
        self.left(now) > RESERVE
    }

    pub fn spend(&mut self, draft: &Draft, now: Instant) {
        self.full_at = self.full_at.max(now) + REFILL_PERIOD;
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        let namespace = draft.subject.object.namespace.clone();
        self.recent.push_back(Spent { kind: draft.subject.kind, namespace, alert: draft.alert });
    }

    pub fn count_answer(&mut self, draft: &Draft) {
        *self.answered.entry(draft.alert).or_default() += 1;
    }

    pub fn forget_all_but(&mut self, alerts: &HashSet<u64>) {
        self.answered.retain(|alert, _| alerts.contains(alert));
    }

    fn answered_for(&self, draft: &Draft) -> u32 {
        self.answered.get(&draft.alert).copied().unwrap_or(0)
    }
}
