//! Turns each change in an operation's state into an event, and writes failures to the daemon's
//! log.

use std::collections::HashMap;

use super::schedule::Operation;
use crate::event::{self, Event, Level, OperationState as State, Payload};

const MOST_REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Reporter {
    /// How often each failure has been seen.
    failures: HashMap<String, u64>,
}

impl Reporter {
    pub fn event(&mut self, operation: &Operation, view: event::Operation) -> Event {
        let outcome = match view.state {
            State::Failed => Some((Level::Warn, "failed".to_owned())),
            State::Backoff => Some((Level::Warn, "will be tried again".to_owned())),
            State::Stuck => Some((Level::Error, "is stuck".to_owned())),
            _ => None,
        };
        let trouble = outcome.zip(view.error.as_ref().map(|error| &error.message));
        // CSI's answer has no place for a warning, so only the event can tell anyone.
        let warning = view.warning.as_ref().filter(|_| operation.request.is_kubelets());
        let trouble = trouble.or(warning.map(|it| ((Level::Warn, "is done".to_owned()), it)));
        let trouble = trouble.map(|((level, outcome), why)| {
            (level, format!("the {} of {} {outcome}: {why}", view.kind, view.target))
        });
        let event = Event::now(Payload::Operation { operation: view })
            .by(Some(operation.requester.clone()));
        let Some((level, message)) = trouble else { return event };
        self.log(&message);
        event.at_level(level, message)
    }

    /// Logs a message the 1st time that it occurs, then the 4th, the 16th, and so on, so that a
    /// request that keeps failing cannot fill the log.
    fn log(&mut self, message: &str) {
        if self.failures.len() >= MOST_REMEMBERED {
            self.failures.clear();
        }
        let count = self.failures.entry(message.to_owned()).or_default();
        *count += 1;
        match *count {
            1 => tracing::warn!("{message}"),
            count if count.is_power_of_two() && count.ilog2() % 2 == 0 => {
                tracing::warn!("{message} ({count} times so far)")
            }
            _ => {}
        }
    }
}
