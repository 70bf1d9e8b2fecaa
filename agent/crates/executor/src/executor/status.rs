//! Describes the operations that are under way or have just finished, as `ops` shows them.

use std::{sync::Arc, time::Instant};

use mountscope_model::{
    event::{self, Process},
    table::Table,
};

use super::{Executor, State};
use crate::schedule::{Operation, OperationId};

impl Executor {
    pub fn unfinished(&self) -> Vec<event::Operation> {
        let state = self.lock();
        self.shared.engine.recent_table(|table| {
            state.scheduler.unfinished().map(|operation| state.describe(operation, table)).collect()
        })
    }

    /// The unfinished operations that kubelet has asked for.
    pub fn unfinished_for_kubelet(&self) -> Vec<event::Operation> {
        let state = self.lock();
        let from_kubelet =
            state.scheduler.unfinished().filter(|operation| operation.request.is_from_kubelet());
        from_kubelet
            .map(|operation| operation.to_event(std::iter::empty(), Instant::now()))
            .collect()
    }

    pub fn operation(&self, id: OperationId) -> Option<event::Operation> {
        let state = self.lock();
        let operation = state.scheduler.get(id)?;
        Some(self.shared.engine.recent_table(|table| state.describe(operation, table)))
    }

    pub fn requester(&self, id: OperationId) -> Option<Arc<Process>> {
        Some(self.lock().scheduler.get(id)?.requester.clone())
    }
}

impl State {
    /// Describes an operation for a client. For a running unmount, the table says whether its mount has
    /// been detached yet.
    pub(super) fn describe(&self, operation: &Operation, table: &Table) -> event::Operation {
        let view = self.scheduler.describe(operation, Instant::now());
        match self.unmounting.get(&operation.id).and_then(|mounts| mounts.last()) {
            Some(uid) => event::Operation {
                detached: Some(table.get(*uid).is_none()),
                remaining: Some(table.count_at(&operation.target)),
                ..view
            },
            None => view,
        }
    }
}
