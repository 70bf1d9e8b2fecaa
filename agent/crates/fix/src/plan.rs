//! Turns findings into a plan, and carries one of its actions out.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use mountscope_engine::Fields;
use mountscope_model::{
    answers::Finding,
    event::{
        ContainerMount, FindingKind, FixAction, FixKind, FixResult, Health, Level, Process, Text,
    },
    table::Dev,
};
use mountscope_worker::{WorkerError, protocol::Fixed};

use crate::{Fixer, Scope, rebind::Swap, unmount::Leftovers};

/// How long a worker gets for looking, and for acting.
pub const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
pub const WORK_TIMEOUT: Duration = Duration::from_secs(20);
/// The same for an action, with the wait for its turn.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Plan {
    pub actions: Vec<Planned>,
    /// The findings of volumes that do not work, and would not after the actions either.
    pub left: Vec<Finding>,
}

pub struct Planned {
    pub action: FixAction,
    /// Whether a person has named its mount, its pod or its claim.
    pub(crate) is_named: bool,
    /// This is `None` if the action is refused.
    pub(crate) work: Option<Work>,
}

pub(crate) enum Work {
    Rebind(Box<Swap>),
    Unmount(Leftovers),
    Abort(Dev),
    Shutdown(mountscope_worker::protocol::ShutDownNfs),
}

/// How an action has ended.
pub(crate) struct Outcome {
    pub result: FixResult,
    pub message: String,
    /// Whether somebody else had seen to it.
    pub is_needless: bool,
}

impl Outcome {
    pub fn new(result: FixResult, message: impl ToString) -> Self {
        Self { result, message: message.to_string(), is_needless: false }
    }

    /// `done` says what a success means.
    pub fn of(answer: Result<Fixed, WorkerError>, done: &str) -> Self {
        match answer {
            Ok(Fixed::Done) => Self::new(FixResult::Done, done),
            Ok(Fixed::Needless) => Self {
                is_needless: true,
                ..Self::new(FixResult::Done, "it needed nothing any more")
            },
            Ok(Fixed::Refused(reason)) => Self::new(FixResult::Refused, reason),
            Err(WorkerError::Job(error)) => Self::new(FixResult::Failed, error),
            Err(error) => Self::new(
                FixResult::Failed,
                format!("{}, so run this again to see how things stand", error.reason()),
            ),
        }
    }
}

impl Planned {
    pub(crate) fn new(action: FixAction, is_named: bool, work: Result<Work, String>) -> Self {
        match work {
            Ok(work) => Self { action, is_named, work: Some(work) },
            Err(message) => Self {
                action: FixAction { result: FixResult::Refused, message, ..action },
                is_named,
                work: None,
            },
        }
    }

    /// Refuses it unless it needs no force, or has that and was named.
    pub fn require_force(&mut self, is_forced: bool) {
        if self.action.needs_force && !(is_forced && self.is_named) && self.work.take().is_some() {
            self.action.result = FixResult::Refused;
            self.action.message = format!(
                "nothing proves that this is over for good, so it takes --force, with a path, a pod or a claim that \
                 names it. The plan was to {}",
                self.action.message
            );
        }
    }
}

impl Fixer {
    /// `findings` are all that concern the scope. This changes nothing.
    pub async fn plan(&self, findings: &[Finding], scope: &Scope) -> Plan {
        self.engine.current_table(Fields::Complete, |_| ()).await;
        let mut plan = Plan::default();
        for finding in findings {
            let is_touched = self.engine.last_table(|home| scope.touches(finding, home));
            let offer = finding.fix.as_ref();
            let dev = offer.and_then(|offer| Dev::parse(offer.dev.as_ref()?));
            let actions = match (offer.map(|offer| offer.action), dev) {
                // Only a container's configuration tells whether it was given the path that was named.
                (Some(FixKind::Rebind), Some(dev)) => {
                    self.plan_rebinds(finding, dev, findings, scope).await
                }
                _ if !is_touched => continue,
                (Some(FixKind::Unmount), _) => {
                    Vec::from_iter(self.plan_unmount(finding, findings, scope))
                }
                (Some(FixKind::Abort), Some(dev)) => {
                    vec![self.plan_abort(finding, dev, findings, scope).await]
                }
                (Some(FixKind::Shutdown), Some(dev)) => {
                    vec![self.plan_shutdown(finding, dev, findings, scope).await]
                }
                _ => Vec::new(),
            };
            let is_seen_to = |target: &Text| {
                actions.iter().any(|planned| planned.action.targets.contains(target))
                    || !self.engine.last_table(|home| scope.includes(target, finding, home))
            };
            let is_broken = finding.level == Level::Error && Health::of(finding.kind).is_some();
            let is_left = match offer {
                Some(offer) => {
                    offer.action == FixKind::Rebind && !finding.targets.iter().all(is_seen_to)
                }
                None => is_touched && is_broken,
            };
            plan.left.extend(is_left.then(|| finding.clone()));
            plan.actions.extend(actions);
        }
        let unmounts = plan
            .actions
            .iter()
            .map(|planned| &planned.action)
            .filter(|action| action.action == FixKind::Unmount);
        let going = Vec::from_iter(unmounts.flat_map(|action| &action.targets));
        plan.left.retain(|finding| {
            finding.targets.is_empty()
                || !finding.containers.is_empty()
                || finding.targets.iter().any(|target| !going.contains(&target))
        });
        plan
    }

    /// Gives the action with its result, and whether that is news. One that is refused already is given back as it is.
    pub async fn carry_out(
        &self,
        Planned { mut action, work, .. }: Planned,
        requester: &Arc<Process>,
    ) -> (FixAction, bool) {
        let Outcome { result, message, is_needless } = match work {
            None => return (action, true),
            Some(Work::Rebind(swap)) => self.rebind(*swap, &mut action, requester).await,
            Some(Work::Unmount(leftovers)) => self.unmount(leftovers, requester).await,
            Some(Work::Abort(dev)) => self.abort(dev).await,
            Some(Work::Shutdown(job)) => self.shut_down(job).await,
        };
        (FixAction { result, message, ..action }, !is_needless)
    }

    /// A planned action on these mounts, with the pods and the claims that they belong to.
    pub(crate) fn describe(
        &self,
        action: FixKind,
        finding: &Finding,
        targets: Vec<Text>,
        containers: Vec<ContainerMount>,
        message: String,
    ) -> FixAction {
        let owners =
            Vec::from_iter(targets.iter().flat_map(|target| self.engine.names().owners_of(target)));
        let pods = owners
            .iter()
            .map(|owner| &owner.pod)
            .chain(containers.iter().flat_map(|mount| &mount.pod));
        // The finding may come from a daemon, which knows more names.
        let pods = BTreeSet::from_iter(pods.map(|pod| {
            finding.pods.iter().find(|named| named.uid == pod.uid).unwrap_or(pod).clone()
        }));
        let mut claims = BTreeSet::from_iter(owners.iter().filter_map(|owner| owner.claim.clone()));
        if claims.is_empty() && finding.claims.len() == 1 && !pods.is_empty() {
            claims.extend(finding.claims.iter().cloned());
        }
        FixAction {
            action,
            finding: finding.kind,
            targets,
            containers,
            pods: Vec::from_iter(pods),
            claims: Vec::from_iter(claims),
            loses: None,
            needs_force: finding.fix.as_ref().is_some_and(|offer| offer.needs_force),
            result: FixResult::Planned,
            message,
            holders: Vec::new(),
        }
    }
}

/// The worst of these kinds of finding that any of these paths has.
pub(crate) fn fault_of<'a>(
    targets: &[Text],
    findings: &'a [Finding],
    wanted: impl Fn(FindingKind) -> bool,
) -> Option<&'a Finding> {
    let has_one = |finding: &&Finding| {
        wanted(finding.kind) && finding.targets.iter().any(|target| targets.contains(target))
    };
    findings.iter().filter(has_one).min_by_key(|finding| finding.kind)
}

/// A slow volume is never touched, whatever else is said of it.
pub(crate) fn require_not_slow(targets: &[Text], findings: &[Finding]) -> Result<(), String> {
    match fault_of(targets, findings, |kind| kind == FindingKind::Slow) {
        Some(_) => {
            Err("it is slow, and still completes requests. Lower its load, or check its server"
                .to_owned())
        }
        None => Ok(()),
    }
}
