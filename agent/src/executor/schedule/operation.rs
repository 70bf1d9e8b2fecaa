//! One operation, and when two of them may not run together.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use crate::{
    event::{self, OperationKind, OperationState, Process, Text},
    executor::{Action, Failure, Request, lane::Lane},
    table::{Uid, path},
};

/// A long queue on one target would else make each of its events as long.
const MOST_BLOCKERS_SHOWN: usize = 32;

pub type OperationId = u64;

/// What an attempt did, whether or not it succeeded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effect {
    pub changed: bool,
    pub detached: Option<bool>,
    pub remaining: Option<usize>,
    pub mount: Option<Uid>,
}

pub enum Outcome {
    Done(Effect),
    Failed(Effect, Failure),
    /// The target has a symlink in it, and leads here. That place must be locked instead.
    Redirected(Text, Lane),
}

#[derive(Clone)]
pub struct Operation {
    pub id: OperationId,
    pub request: Arc<Request>,
    /// The place that is locked: the request's target, with symlinks resolved.
    pub target: Text,
    pub requester: Arc<Process>,
    pub state: OperationState,
    pub attempts: u32,
    pub effect: Effect,
    pub failure: Option<Failure>,
    pub retry_at: Option<Instant>,
    pub(super) lane: Lane,
    pub(super) deadline: Instant,
    pub(super) retry_until: Instant,
    pub(super) redirects: u32,
    /// The conflicting operations that were in the queue when this one joined it.
    pub(super) blockers: BTreeSet<OperationId>,
    /// A conflicting request came later, so an equal one can no longer share this one's result.
    pub(super) overtaken: bool,
}

impl Operation {
    pub fn is_active(&self) -> bool {
        matches!(self.state, OperationState::Running | OperationState::Stuck)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, OperationState::Done | OperationState::Failed)
    }

    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let share_volume =
            self.request.volume.is_some() && self.request.volume == other.request.volume;
        let either_mounts =
            [self, other].iter().any(|operation| operation.request.kind() == OperationKind::Mount);
        path::is_at_or_under(&self.target, &other.target)
            || path::is_at_or_under(&other.target, &self.target)
            || share_volume && either_mounts
    }

    /// A killed worker can stay in a hung filesystem until that is got rid of, so the lazy or
    /// forced unmount that does so must not wait for it.
    pub(super) fn may_pass(&self, other: &Self) -> bool {
        let is_cure = matches!(&self.request.action, Action::Unmount(spec) if spec.how.lazy || spec.how.force);
        is_cure
            && other.state == OperationState::Stuck
            && path::below(&other.target, &self.target).is_some_and(|rest| !rest.is_empty())
    }

    /// `holding_lane` stands in for blockers when all that it waits for is a worker.
    pub fn to_event(
        &self,
        holding_lane: impl Iterator<Item = OperationId>,
        now: Instant,
    ) -> event::Operation {
        let blockers: Vec<OperationId> = match self.state {
            OperationState::Waiting if self.blockers.is_empty() => {
                holding_lane.take(MOST_BLOCKERS_SHOWN).collect()
            }
            OperationState::Waiting => {
                self.blockers.iter().copied().take(MOST_BLOCKERS_SHOWN).collect()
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
            mount_uid: self.effect.mount.map(|uid| uid.0.to_string()),
        }
    }
}
