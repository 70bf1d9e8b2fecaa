//! Counts the failures of each mount since its last success, however slowly they come.

use std::{collections::VecDeque, hash::BuildHasher, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::{calls::TracedCall, steps::Tool};
use mountscope_model::{
    event::{
        CallError, Errno, Event, Flag, Monotonic, OperationKind, OperationState, Payload, Process,
        Text, WireName,
    },
    kubelet::ids,
    table::path,
};

use super::sequences::Mounting;
use crate::workload::volume_path;

/// This many failures in a row make a finding.
pub const MIN_FAILURES: u64 = 3;
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// A helper tries one type or version after another. Its failure stands once it has tried nothing for this long.
const SETTLES_AFTER: Duration = Duration::from_millis(250);
/// A success stands once it is this old, and no helper is running on its target.
const SUCCESS_STANDS_AFTER: Duration = Duration::from_secs(1);
const MAX_STREAKS: usize = 512;
const MAX_ATTEMPTS_KEPT: usize = 10;
/// The executor's errors for a request that it has not tried.
const UNTRIED: [&str; 6] =
    ["malformed", "not_allowed", "conflict", "backoff", "queue_full", "no_worker"];
/// How many different tries are taken for one attempt.
const MAX_VARIANTS: usize = 32;

#[derive(Clone)]
pub struct Attempt {
    pub started: Monotonic,
    pub ended: Monotonic,
    /// This is `None` if a helper has failed without a failing syscall.
    pub error: Option<CallError>,
    pub process: Arc<Process>,
    /// The executor's own explanation, if the attempt was one of its own.
    pub message: Option<String>,
}

#[derive(Clone, Default)]
pub struct Streak {
    pub source: Option<Text>,
    pub target: Option<Text>,
    /// Where a runtime has last tried to bind the source, which is a pod's volume. There is then no `target`.
    pub destination: Option<Text>,
    pub fstype: Option<Text>,
    pub count: u64,
    pub began: Monotonic,
    /// The latest attempts, oldest first. There is at least one.
    pub attempts: VecDeque<Attempt>,
    /// Whether it has failed often enough, and no try is left that could still succeed.
    pub is_finding: bool,
    /// When a mount has succeeded. Its helper may yet fail and undo it, as sshfs does if it cannot connect.
    succeeded: Option<Monotonic>,
    /// A hash of the type and the options of each try of the latest attempt.
    variants: Vec<u64>,
}

impl Streak {
    /// The path on the node that this is about: the target, or the pod's volume that a runtime cannot bind.
    pub fn place(&self) -> Option<&Text> {
        self.target.as_ref().or(self.source.as_ref().filter(|_| self.destination.is_some()))
    }
}

#[derive(Default)]
pub struct Failures {
    /// By the target. Where that is not known or lies in a container, it is by the source.
    streaks: HashMap<Text, Streak>,
    /// The tries that have named no target. The exit of their helper may yet tell it.
    unplaced: Vec<(Mounting, Attempt, u64)>,
    /// Changes whenever the findings would.
    pub version: u64,
    has_news: bool,
}

impl Failures {
    pub fn all(&self) -> impl Iterator<Item = &Streak> {
        self.streaks.values().filter(|streak| streak.is_finding || streak.succeeded.is_none())
    }

    pub(super) fn take_in_failed_call(
        &mut self,
        mounting: Mounting,
        traced: &TracedCall,
        home_ns: u32,
    ) {
        let TracedCall { call, process, is_routine, .. } = traced;
        let pod = mounting.source.as_ref().and_then(volume_path).and_then(|volume| volume.pod);
        // In a pod with a user namespace of its own, the runtime is not the node's root.
        let is_in_that_pod = || {
            let own = process.cgroup.as_ref().and_then(|cgroup| ids::in_cgroup(cgroup).pod);
            own.is_some_and(|own| Some(own.uid) == pod)
        };
        let is_unprivileged = process.uid != Some(0) && !is_in_that_pod()
            || call.mnt_ns != home_ns
                && call.error.as_ref().is_some_and(|error| *error == Errno::EPERM);
        // The executor's failures are taken from its operations, which know their targets.
        if *is_routine || is_unprivileged || process.is_descendant {
            return;
        }
        let attempt = Attempt {
            started: mounting.started,
            ended: call.ended(),
            error: call.error.clone(),
            process: process.clone(),
            message: None,
        };
        let variant = foldhash::fast::FixedState::default().hash_one((
            &mounting.fstype,
            &call.options,
            call.has_flag(Flag::MS_RDONLY),
        ));
        match &mounting.target {
            Some(target) if is_of_interest(target, call.mnt_ns, home_ns) => {
                self.add(mounting, attempt, variant)
            }
            // Each try at starting a container has a root of its own, so only the source stays the same.
            Some(_) if pod.is_some() => {
                let (source, destination) = (mounting.source.clone(), mounting.target);
                self.add(Mounting { target: None, ..mounting }, attempt, variant);
                if let Some(streak) = source.and_then(|source| self.streaks.get_mut(&source)) {
                    streak.destination = destination;
                }
            }
            None if self.unplaced.len() < MAX_STREAKS => {
                // A container's own mounts are its own business, and only a device tells a driver's from those.
                let is_of_device =
                    mounting.source.as_ref().is_some_and(|source| source.starts_with(b"/dev/"));
                let is_helper =
                    process.comm.as_ref().is_some_and(|comm| comm.starts_with(b"mount"));
                let source =
                    mounting.source.filter(|_| is_of_device || is_helper || call.mnt_ns == home_ns);
                self.unplaced.push((Mounting { source, ..mounting }, attempt, variant));
            }
            _ => {}
        }
    }

    pub(super) fn take_in_failed_helper(&mut self, tool: &Tool, exited: Monotonic, home_ns: u32) {
        let Some(target) = &tool.target else { return };
        let is_its_own = |(_, attempt, _): &mut (Mounting, Attempt, u64)| {
            let process = &attempt.process;
            attempt.started >= tool.started
                && [process.pid, process.parent.as_ref().and_then(|parent| parent.pid)]
                    .contains(&tool.process.pid)
        };
        let tries = Vec::from_iter(self.unplaced.extract_if(.., is_its_own));
        if tool.process.is_descendant || !is_of_interest(target, tool.mnt_ns, home_ns) {
            return;
        }
        for (mounting, attempt, variant) in tries {
            self.add(Mounting { target: Some(target.clone()), ..mounting }, attempt, variant);
        }
        // A symlink on the way makes a call's target differ from the helper's, so only the time tells whose it is.
        let is_counted =
            self.streaks.values().filter_map(|streak| streak.attempts.back()).any(|latest| {
                let process = &latest.process;
                latest.ended >= tool.started
                    && [process.pid, process.parent.as_ref().and_then(|parent| parent.pid)]
                        .contains(&tool.process.pid)
            });
        let is_on_target = self.streaks.get(target).and_then(|streak| streak.attempts.back());
        if !is_counted && is_on_target.is_none_or(|latest| latest.ended < tool.started) {
            let source = tool.device.as_ref().map(|device| device.written.clone());
            let mounting = Mounting {
                started: tool.started,
                source,
                target: Some(target.clone()),
                fstype: None,
            };
            let process = tool.process.clone();
            self.add(
                mounting,
                Attempt {
                    started: tool.started,
                    ended: exited,
                    error: None,
                    process,
                    message: None,
                },
                0,
            );
        }
    }

    pub(super) fn take_in_operation(&mut self, event: &Event, now: Monotonic) {
        let Payload::Operation { operation } = &event.body.payload else { return };
        if operation.kind != OperationKind::Mount {
            return;
        }
        let error = match (operation.state, &operation.error) {
            (OperationState::Done, _) => return self.end(&operation.target),
            (OperationState::Failed | OperationState::Backoff, Some(error)) => error,
            _ => return,
        };
        let variant =
            foldhash::fast::FixedState::default().hash_one((&operation.id, operation.attempts));
        let is_counted = self
            .streaks
            .get(&operation.target)
            .is_some_and(|streak| streak.variants.contains(&variant));
        if is_counted || UNTRIED.contains(&&*error.code) {
            return;
        }
        let errno = Errno::from_name(&error.code);
        let attempt = Attempt {
            started: now,
            ended: now,
            error: errno.map(Into::into),
            process: event.body.process.clone().unwrap_or_default(),
            message: Some(error.message.clone()),
        };
        self.add(
            Mounting { target: Some(operation.target.clone()), ..Mounting::default() },
            attempt,
            variant,
        );
    }

    fn add(
        &mut self,
        Mounting { source, target, fstype, .. }: Mounting,
        attempt: Attempt,
        variant: u64,
    ) {
        let target = target.map(|target| path::normalize(&target).unwrap_or(target));
        let Some(key) = target.clone().or(source.clone()) else { return };
        if self.streaks.len() >= MAX_STREAKS && !self.streaks.contains_key(&key) {
            // A flood of failures in many places must not push out a finding.
            let least = self
                .streaks
                .iter()
                .min_by_key(|(_, streak)| (streak.count.min(MIN_FAILURES), streak.began));
            let least = least.filter(|(_, streak)| !streak.is_finding).map(|(key, _)| key.clone());
            let Some(least) = least else { return };
            self.streaks.remove(&least);
        }
        let streak = self.streaks.entry(key).or_default();
        if streak.count == 0
            || streak.succeeded.take().is_some_and(|succeeded| succeeded < attempt.started)
            || source.is_some() && streak.source.is_some() && source != streak.source
        {
            self.version += u64::from(streak.is_finding);
            *streak = Streak { target, began: attempt.ended, ..Streak::default() };
        }
        streak.source = source.or(streak.source.take());
        let is_another_try = |latest: &&mut Attempt| {
            latest.process.pid == attempt.process.pid
                && attempt.message.is_none()
                && !streak.variants.contains(&variant)
                && streak.variants.len() < MAX_VARIANTS
        };
        if let Some(latest) = streak.attempts.back_mut().filter(is_another_try) {
            latest.ended = attempt.ended;
            // Each wrong guess of a type fails with EINVAL, so another error is the one that tells something.
            if latest.error.as_ref().is_some_and(|error| *error == Errno::EINVAL) {
                let is_guess = attempt.error == latest.error && fstype != streak.fstype;
                latest.error = attempt.error;
                streak.fstype = fstype.filter(|_| !is_guess);
            }
        } else {
            streak.count += 1;
            streak.fstype = fstype;
            streak.variants.clear();
            streak.attempts.push_back(attempt);
            streak.attempts.drain(..streak.attempts.len().saturating_sub(MAX_ATTEMPTS_KEPT));
        }
        streak.variants.push(variant);
        self.has_news |= streak.count >= MIN_FAILURES;
    }

    pub(super) fn note_success(&mut self, target: &Text, source: Option<&Text>, now: Monotonic) {
        if self.streaks.is_empty() {
            return;
        }
        if let Some(streak) =
            self.streaks.get_mut(&path::normalize(target).unwrap_or_else(|_| target.clone()))
        {
            streak.succeeded.get_or_insert(now);
        }
        // A pod can have one volume in several places, of which only one fails.
        let has_same_name = |other: &Text| {
            path::components(other).next_back() == path::components(target).next_back()
        };
        let is_its_own = |streak: &Streak| {
            streak.target.is_none() && streak.destination.as_ref().is_none_or(has_same_name)
        };
        if let Some(source) =
            source.filter(|source| self.streaks.get(*source).is_some_and(is_its_own))
        {
            self.end(source);
        }
    }

    /// Forgets the failures at a [place](Streak::place).
    pub fn end(&mut self, target: &Text) {
        self.version +=
            u64::from(self.streaks.remove(target).is_some_and(|streak| streak.is_finding));
    }

    pub(super) fn let_time_pass(&mut self, running: &[Tool], now: Monotonic) {
        let settled =
            self.unplaced.extract_if(.., |(_, attempt, _)| now - attempt.ended >= SETTLES_AFTER);
        for (mounting, attempt, variant) in Vec::from_iter(settled) {
            self.add(mounting, attempt, variant);
        }
        let mut has_changed = std::mem::take(&mut self.has_news);
        self.streaks.retain(|target, streak| {
            if let Some(succeeded) = streak.succeeded {
                let may_fail = now - succeeded < SUCCESS_STANDS_AFTER
                    || running.iter().any(|tool| {
                        tool.target.as_ref() == Some(target) && tool.started <= succeeded
                    });
                has_changed |= streak.is_finding && !may_fail;
                return may_fail;
            }
            let quiet_for =
                streak.attempts.back().map_or(FORGET_AFTER, |latest| now - latest.ended);
            let was_finding = streak.is_finding;
            streak.is_finding |= streak.count > MIN_FAILURES
                || streak.count == MIN_FAILURES && quiet_for >= SETTLES_AFTER;
            has_changed |=
                streak.is_finding != was_finding || streak.is_finding && quiet_for >= FORGET_AFTER;
            quiet_for < FORGET_AFTER
        });
        self.version += u64::from(has_changed);
    }
}

/// In another namespace, only the targets of a CSI driver are the node's business.
fn is_of_interest(target: &Text, mnt_ns: u32, home_ns: u32) -> bool {
    mnt_ns == home_ns || volume_path(target).is_some()
}
