//! One operation, and when two of them may not run together.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use mountscope_model::{
    event::{self, OperationKind, OperationState, Process, Text},
    table::{Uid, path},
};

use super::work_queue::{Work, WorkQueue};
use crate::{Action, Failure, Request};

/// The most ids in an event's `blocked_by`. Without a limit, each event of a long queue on one
/// target would list the whole queue.
const MAX_BLOCKERS_SHOWN: usize = 32;

pub type OperationId = u64;

/// What an attempt did, whether or not it succeeded.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub changed: bool,
    pub detached: Option<bool>,
    pub remaining: Option<usize>,
    pub mount: Option<Uid>,
    pub in_use: Option<bool>,
    pub warning: Option<String>,
}

/// How an attempt ended.
pub enum Outcome {
    Done(Effect),
    Failed(Effect, Failure),
    /// The target has a symlink in it, and leads to this path. The operation must queue again, to
    /// lock that path instead.
    Redirected(Text, WorkQueue),
    /// The sources resolve to these paths, or the work belongs in this other work queue. The operation
    /// keeps its place in the queue, and waits again.
    Rescheduled(Vec<Text>, WorkQueue),
}

#[derive(Clone)]
pub struct Operation {
    pub id: OperationId,
    pub request: Arc<Request>,
    /// The place that is locked: the request's target, with symlinks resolved.
    pub target: Text,
    /// The paths that it reads from, with the symlinks resolved that have been met so far.
    pub sources: Vec<Text>,
    pub requester: Arc<Process>,
    pub state: OperationState,
    pub attempts: u32,
    pub effect: Effect,
    pub failure: Option<Failure>,
    pub retry_at: Option<Instant>,
    pub work_queue: WorkQueue,
    pub(super) deadline: Instant,
    pub(super) retry_until: Instant,
    /// How often an attempt has ended as `Redirected` or `Rescheduled`.
    pub(super) redirects: u32,
    /// The conflicting operations that were in the queue when this one joined it.
    pub(super) blockers: BTreeSet<OperationId>,
    /// Whether a conflicting operation has queued behind this one. A new, equal request can then no
    /// longer share this one's result, since the conflicting one may undo it.
    pub(super) overtaken: bool,
    /// Whether it is a publish whose deadline an unpublish has brought forward.
    pub(super) is_unwanted: bool,
}

impl Operation {
    pub fn is_active(&self) -> bool {
        matches!(self.state, OperationState::Running | OperationState::Stuck)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, OperationState::Done | OperationState::Failed)
    }

    /// Whether it may start only after `earlier` has finished.
    pub(super) fn must_follow(&self, earlier: &Self) -> bool {
        let volume = self.request.locked_volume();
        let share_volume = volume.is_some() && volume == earlier.request.locked_volume();
        let either_mounts = [self, earlier]
            .iter()
            .any(|operation| operation.request.kind() == OperationKind::Mount);
        // Binds from a dead server can wait for minutes, and must not hold up its removal.
        let overtakes_readers =
            self.request.may_overtake() && earlier.work_queue.work == Work::Remote;
        path::is_at_or_under(&self.target, &earlier.target)
            || path::is_at_or_under(&earlier.target, &self.target)
            || share_volume && either_mounts
            || self.reads_from(&earlier.target)
            || earlier.reads_from(&self.target) && !overtakes_readers
    }

    /// Whether what is mounted on `target` decides what this operation's mount will show.
    pub(super) fn reads_from(&self, target: &[u8]) -> bool {
        let copies_mounts = matches!(&self.request.action, Action::Mount(spec) if spec.is_rbind());
        self.sources.iter().any(|source| {
            path::is_at_or_under(source, target)
                || copies_mounts && path::is_at_or_under(target, source)
        })
    }

    /// Whether this operation may start although `other` blocks it. A killed worker can stay in a
    /// hung filesystem until that is unmounted, so the lazy or forced unmount that would free it
    /// must not wait for it.
    pub(super) fn may_pass(&self, other: &Self) -> bool {
        let is_inside =
            path::below(&other.target, &self.target).is_some_and(|rest| !rest.is_empty());
        let reads_inside = other.target != self.target && other.reads_from(&self.target);
        self.request.may_overtake()
            && other.state == OperationState::Stuck
            && (is_inside || reads_inside)
    }

    /// Describes the operation for the API and the event stream. `holding_workers` are the operations
    /// that occupy the workers that it needs. They are shown as its blockers if it waits for
    /// nothing else.
    pub fn to_event(
        &self,
        holding_workers: impl Iterator<Item = OperationId>,
        now: Instant,
    ) -> event::Operation {
        let blockers: Vec<OperationId> = match self.state {
            OperationState::Waiting if self.blockers.is_empty() => {
                holding_workers.take(MAX_BLOCKERS_SHOWN).collect()
            }
            OperationState::Waiting => {
                self.blockers.iter().copied().take(MAX_BLOCKERS_SHOWN).collect()
            }
            _ => Vec::new(),
        };
        event::Operation {
            id: self.id.to_string(),
            kind: self.request.kind(),
            target: self.target.clone(),
            volume: self.request.volume.clone(),
            state: self.state,
            changed: self.is_finished().then_some(self.effect.changed),
            blocked_by: blockers.iter().map(OperationId::to_string).collect(),
            attempts: self.attempts,
            retry_after_ms: self
                .retry_at
                .map(|time| time.saturating_duration_since(now).as_micros().div_ceil(1000) as u64),
            error: self.failure.as_ref().map(|failure| failure.error.clone()),
            detached: self
                .effect
                .detached
                .or((self.request.kind() == OperationKind::Unmount).then_some(false)),
            remaining: self.effect.remaining,
            in_use: self.effect.in_use,
            warning: self.effect.warning.clone(),
            mount_uid: self.effect.mount.map(|uid| uid.0.to_string()),
        }
    }
}
