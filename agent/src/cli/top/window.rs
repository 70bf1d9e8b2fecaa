//! Keeps the actions of a sliding window of time, and adds them up for `top`.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use mountscope_profile::{
    Action, Actions, By, Joiner, Summary,
    report::{GroupRow, OperationRow},
};

use crate::cli::live::records;

/// The most actions that are kept. On a node with more, the window is shorter than was asked for.
const MAX_ACTIONS: usize = 20_000;

pub struct Window {
    length: Duration,
    /// The time since which no action has been dropped. Rates are measured from here.
    since: Instant,
    actions: VecDeque<(Instant, Action)>,
}

pub struct Sums {
    pub period: Duration,
    pub by: By,
    pub total: Summary,
    pub operations: Vec<OperationRow>,
    pub callers: Vec<GroupRow>,
}

impl Window {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self { length: length.max(Duration::from_secs(1)), since: now, actions: VecDeque::new() }
    }

    /// Adds the actions that these lines of events complete.
    pub fn add(&mut self, lines: &[u8], joiner: &mut Joiner) {
        let actions =
            records(lines).filter_map(|(_, record)| joiner.push(&record, record.call.as_ref()?));
        self.extend(actions, Instant::now());
    }

    pub fn extend(&mut self, actions: impl IntoIterator<Item = Action>, now: Instant) {
        self.actions.extend(actions.into_iter().map(|action| (now, action)));
        while let Some((time, _)) = self.actions.front()
            && (now - *time > self.length || self.actions.len() > MAX_ACTIONS)
        {
            self.since = *time;
            self.actions.pop_front();
        }
    }

    pub fn sum(&self, by: By, now: Instant) -> Sums {
        let mut sums = Actions::new(Some(by));
        self.actions.iter().for_each(|(_, action)| sums.add(action.clone()));
        Sums {
            period: (now - self.since).clamp(Duration::from_millis(100), self.length),
            by,
            total: sums.total.summary(),
            operations: sums.take_operations(),
            callers: sums.take_groups(),
        }
    }
}
