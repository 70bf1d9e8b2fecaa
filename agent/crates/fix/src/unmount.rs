//! `unmount`: unmounts what a pod that has gone left behind. It is never lazy or forced, so what is in use stays.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use mountscope_engine::{Fields, View, workload::pod_directory_of};
use mountscope_model::{
    answers::Finding,
    event::{FindingKind, FixKind, FixResult, Process, Text},
    fstype::Class,
    table::{Mount, Table, Uid, path},
    units,
};
use mountscope_worker::{
    Supervision,
    protocol::{ExpectedTarget, ListedMount, Unmount, UnmountLeftover},
    spec::UnmountMode,
};
use tokio::time::sleep;

use crate::{
    Fixer, Planned, Scope,
    plan::{Outcome, TURN_TIMEOUT, WORK_TIMEOUT, Work, fault_of, require_not_slow},
};

/// The last unmount of a hung filesystem goes on after its mount has gone, and is not waited for.
const HUNG_TEARDOWN_TIME: Duration = Duration::from_secs(2);

pub struct Leftovers {
    directory: Text,
    pod: String,
    mounts: Vec<Uid>,
    is_hung: bool,
}

impl Fixer {
    pub(crate) fn plan_unmount(
        &self,
        finding: &Finding,
        findings: &[Finding],
        scope: &Scope,
    ) -> Option<Planned> {
        let (directory, pod) = pod_directory_of(finding.targets.first()?)?;
        let (mounts, is_named, outside) = self.engine.last_table(|home| {
            let is_wanted = |mount: &Mount| {
                finding.targets.contains(&mount.target)
                    && scope.includes(&mount.target, finding, home)
            };
            let mounts =
                Vec::from_iter(home.select(is_wanted).into_iter().map(|entry| entry.mount));
            let is_named = mounts.iter().all(|mount| scope.names(&mount.target, finding, home));
            let is_outside =
                |copy: &&Mount| !path::components(&copy.target).any(|name| name == pod.as_bytes());
            let outside = mounts.iter().find_map(|mount| {
                Some(home.copies_of(mount).into_iter().find(is_outside)?.target.clone())
            });
            (mounts, is_named, outside)
        });
        mounts.first()?;
        let targets = Vec::from_iter(mounts.iter().map(|mount| mount.target.clone()));
        let is_hung = fault_of(&targets, findings, |kind| {
            matches!(kind, FindingKind::Stalled | FindingKind::Unresponsive | FindingKind::Blocked)
        })
        .is_some();
        let unflushed = mounts.iter().find(|mount| {
            mount.is_nfs() && is_hung && self.checker.writes.has_unflushed(mount.dev)
        });
        let work = match (outside, unflushed) {
            (Some(copy), _) => {
                Err(format!("its unmount would propagate to {copy}, which is not this pod's"))
            }
            (_, Some(mount)) => Err(format!(
                "the server of {} has not taken its writes. Bring that server back first",
                mount.target
            )),
            _ => require_not_slow(&targets, findings).map(|()| {
                let mounts = mounts.iter().map(|mount| mount.uid).collect();
                Work::Unmount(Leftovers {
                    directory: Text::copy(directory),
                    pod: pod.to_owned(),
                    mounts,
                    is_hung,
                })
            }),
        };
        let message = format!(
            "unmount {} under {}",
            units::counted(mounts.len() as u64, "mount"),
            Text::copy(directory)
        );
        let mut action = self.describe(FixKind::Unmount, finding, targets, Vec::new(), message);
        let in_memory =
            mounts.iter().filter(|mount| mount.fs_type().class == Class::Memory).count();
        action.loses = (in_memory > 0).then(|| {
            format!(
                "the files of {} in memory, such as a token or an emptyDir",
                units::counted(in_memory as u64, "mount")
            )
        });
        action.needs_force |= is_hung;
        Some(Planned::new(action, is_named, work))
    }

    pub(crate) async fn unmount(
        &self,
        Leftovers { directory, pod, mut mounts, is_hung }: Leftovers,
        requester: &Arc<Process>,
    ) -> Outcome {
        let turn = match self.executor.take_turn(directory, requester.clone(), TURN_TIMEOUT).await {
            Ok(turn) => turn,
            Err(denial) => return Outcome::new(FixResult::Refused, denial.failure.error.message),
        };
        let mut unmounted = 0;
        let mut problems = Vec::new();
        while let Some(mount) =
            self.engine.current_table(Fields::Complete, |view| next_of(&mounts, view.table)).await
        {
            mounts.retain(|uid| *uid != mount.uid);
            let unmount = Unmount {
                target: ExpectedTarget::of(&mount),
                how: UnmountMode::PLAIN,
                is_remote: mount.is_remote(),
                may_tear_down: true,
                flush: Vec::new(),
                roots: Vec::new(),
            };
            let job = UnmountLeftover { pod: pod.clone(), mount: ListedMount::of(&mount), unmount };
            let leave = sleep(if is_hung { HUNG_TEARDOWN_TIME } else { WORK_TIMEOUT });
            let supervision =
                Supervision { stop: std::future::pending(), leave, progress: &mut Vec::new() };
            let outcome =
                Outcome::of(turn.workers.supervise(job, supervision).await, "it is still mounted");
            if self
                .engine
                .current_table(Fields::Known, |view: &View<'_>| view.table.get(mount.uid).is_none())
                .await
            {
                unmounted += u64::from(!outcome.is_needless);
            } else {
                problems.push(outcome);
            }
        }
        let covered = self
            .engine
            .last_table(|home| mounts.iter().find_map(|uid| Some(home.get(*uid)?.target.clone())));
        problems.extend(covered.map(|target| {
            Outcome::new(FixResult::Refused, format!("another mount is on or in {target}"))
        }));
        let count = units::counted(unmounted, "mount");
        if unmounted > 0 {
            turn.end_with_change();
        }
        match problems.into_iter().next() {
            None => Outcome {
                is_needless: unmounted == 0,
                ..Outcome::new(
                    FixResult::Done,
                    format!("unmounted {count}. kubelet removes the directories"),
                )
            },
            Some(problem) if unmounted == 0 && problem.result == FixResult::Refused => problem,
            Some(problem) => Outcome::new(
                FixResult::Failed,
                format!("unmounted {count}, but {}", problem.message),
            ),
        }
    }
}

/// One of these mounts that has nothing on it or in it.
fn next_of(mounts: &[Uid], home: &Table) -> Option<Arc<Mount>> {
    let entries = home.entries_of(mounts.iter().copied()).into_iter();
    let free =
        entries.filter(|entry| !entry.covered && home.children_of(entry.mount.id).next().is_none());
    free.min_by_key(|entry| Reverse(entry.mount.target.len())).map(|entry| entry.mount)
}
