//! Drives the scheduler: gives it the time, and starts, stops and announces what it orders.

use std::time::Instant;

use mountscope_model::event::{self, OperationState};
use tokio::time::timeout_at;

use super::{Executor, State};
use crate::{
    attempt::Attempt,
    schedule::{Operation, OperationId, Order, Outcome},
};

impl Executor {
    /// Runs `change` on the scheduler, and then carries out the orders that the scheduler gives.
    pub(super) fn schedule<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state, Instant::now());
        let mut attempts = Vec::new();
        for order in state.scheduler.take_orders() {
            match order {
                Order::Start(id) => attempts.extend(self.prepare(&mut state, id)),
                Order::Stop(id) => {
                    if let Some(stop) = state.stops.get(&id) {
                        stop.send_replace(true);
                    }
                }
                Order::Announce(operation, view) => self.announce(&mut state, operation, *view),
            }
        }
        if let Some(alarm) = state.scheduler.next_alarm()
            && state.alarm.is_none_or(|set| alarm < set)
        {
            state.alarm = Some(alarm);
            self.shared.alarm_moved.notify_one();
        }
        drop(state);
        for attempt in attempts {
            let executor = self.clone();
            let id = attempt.id;
            let requester = attempt.requester.clone();
            // This task is never cancelled, and a panic ends the daemon. So its target is always released.
            let outcome = Box::pin(attempt.run());
            tokio::spawn(async move {
                let outcome = outcome.await;
                requester.end();
                let saved = executor.records().saved();
                if let Some(saved) = saved {
                    saved.await;
                }
                executor.release(id, outcome);
            });
        }
        result
    }

    fn release(&self, id: OperationId, outcome: Outcome) {
        self.schedule(|state, now| {
            state.stops.remove(&id);
            state.unmounting.remove(&id);
            state.scheduler.finish(id, outcome, now);
        });
    }

    fn prepare(&self, state: &mut State, id: OperationId) -> Option<Attempt> {
        let operation = state.scheduler.get(id)?;
        let stop = state.stops.entry(id).or_default().subscribe();
        Some(Attempt::new(self.clone(), operation, stop))
    }

    fn announce(&self, state: &mut State, operation: Box<Operation>, mut view: event::Operation) {
        let id = operation.id;
        if operation.state == OperationState::Stuck {
            view = self.shared.engine.recent_table(|table| state.describe(&operation, table));
        }
        self.shared.engine.stream().publish(state.reporter.event(&operation, view));
        let listeners = if operation.is_finished() {
            state.listeners.remove(&id)
        } else {
            state.listeners.get(&id).cloned()
        };
        if let Some(listeners) = listeners {
            listeners.send_replace(Some(operation));
        }
    }

    pub(super) async fn run_timer(self) {
        loop {
            let alarm = self.schedule(|state, now| {
                state.scheduler.advance(now);
                state.alarm = state.scheduler.next_alarm();
                state.alarm
            });
            match alarm {
                Some(alarm) => {
                    drop(timeout_at(alarm.into(), self.shared.alarm_moved.notified()).await)
                }
                None => self.shared.alarm_moved.notified().await,
            }
        }
    }
}
