//! Starts the operations that nothing blocks, as far as their work queues have room.

use std::time::Instant;

use mountscope_model::event::OperationState as State;

use super::{Operation, OperationId, Order, Scheduler, work_queue::WorkQueue};
use crate::{Failure, FailureKind};

impl Scheduler {
    /// Starts, in arrival order, whatever is free to start.
    pub(super) fn dispatch(&mut self, now: Instant) {
        while self.defer_a_reader(now) {}
        for id in self.ready_to_start(now) {
            if let Some(operation) = self.unfinished.get_mut(&id) {
                operation.state = State::Running;
                operation.attempts += 1;
            }
            self.announce(id, now);
            self.orders.push(Order::Start(id));
        }
    }

    /// Sets aside one waiting operation that reads from the target of an earlier one in backoff,
    /// and says whether there was one.
    ///
    /// An operation in backoff holds no lock. A later bind of its target would therefore overtake
    /// it, and show the empty directory. So that bind waits too, until the same moment.
    fn defer_a_reader(&mut self, now: Instant) -> bool {
        let with_reader = |earlier: &Operation| {
            let is_reader = |operation: &&Operation| {
                operation.state == State::Waiting && operation.reads_from(&earlier.target)
            };
            let mut later = self.unfinished.range(earlier.id..).map(|(_, operation)| operation);
            Some((later.find(is_reader)?.id, earlier.id, earlier.retry_at?))
        };
        let is_backing_off = |operation: &&Operation| operation.state == State::Backoff;
        let pair = self.unfinished().filter(is_backing_off).find_map(with_reader);
        let Some((reader, earlier, until)) = pair else { return false };
        let message = format!(
            "it waits for operation {earlier} on its source, which failed and will be retried"
        );
        let failure = Some(Failure::new(FailureKind::BackingOff, message));
        if let Some(operation) = self.dequeue(reader) {
            self.set_aside(Operation { failure, ..operation }, until, now);
        }
        true
    }

    fn ready_to_start(&self, now: Instant) -> Vec<OperationId> {
        let is_clear = |operation: &&Operation| {
            let passes =
                |id| self.unfinished.get(id).is_none_or(|blocker| operation.may_pass(blocker));
            operation.state == State::Waiting
                && operation.deadline > now
                && operation.blockers.iter().all(passes)
        };
        let active = self.unfinished().filter(|operation| operation.is_active());
        let mut taken: Vec<&WorkQueue> = active.map(|operation| &operation.work_queue).collect();
        let mut starting = Vec::new();
        for operation in self.queue.iter().filter_map(|id| self.unfinished.get(id)).filter(is_clear)
        {
            let work_queue = &operation.work_queue;
            let same_work = || taken.iter().filter(|other| other.work == work_queue.work);
            let in_work_queue = same_work().filter(|other| other.on == work_queue.on).count();
            if work_queue.work.has_room(same_work().count(), in_work_queue)
                && in_work_queue < work_queue.max_running()
            {
                taken.push(work_queue);
                starting.push(operation.id);
            }
        }
        starting
    }
}
