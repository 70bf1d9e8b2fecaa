//! Turns each change in an operation's state into an event, and writes failures to the daemon's
//! log.

use std::collections::HashMap;

use mountscope_model::event::{self, Event, Level, OperationState as State, Payload};

use crate::schedule::Operation;

const MAX_REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Reporter {
    /// How often each failure has been seen.
    failures: HashMap<String, u64>,
}

/// The level and the message of an operation's event, if something has gone wrong.
fn problem_of(operation: &Operation, view: &event::Operation) -> Option<(Level, String)> {
    let (level, outcome, why) = match (view.state, &view.error) {
        (State::Failed, Some(error)) => (Level::Warn, "failed", &error.message),
        (State::Backoff, Some(error)) => (Level::Warn, "will be tried again", &error.message),
        (State::Stuck, Some(error)) => (Level::Error, "is stuck", &error.message),
        // CSI's answer has no place for a warning, so only the event can tell anyone.
        _ if operation.request.is_from_kubelet() => {
            (Level::Warn, "is done", view.warning.as_ref()?)
        }
        _ => return None,
    };
    Some((level, format!("the {} of {} {outcome}: {why}", view.kind, view.target)))
}

impl Reporter {
    pub fn event(&mut self, operation: &Operation, view: event::Operation) -> Event {
        let problem = problem_of(operation, &view);
        let event = Event::now(Payload::Operation { operation: view })
            .by(Some(operation.requester.clone()));
        let Some((level, message)) = problem else { return event };
        self.log(&message);
        event.at_level(level, message)
    }

    /// Logs a message the 1st time that it occurs, then the 4th, the 16th, and so on, so that a
    /// request that keeps failing cannot fill the log.
    fn log(&mut self, message: &str) {
        if self.failures.len() >= MAX_REMEMBERED {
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
