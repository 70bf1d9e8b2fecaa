//! Carries out an unmount.
//!
//! A mount leaves the table before its *teardown*, in which the kernel flushes and shuts down a
//! filesystem that has lost its last mount. An unmount counts as done only when that has ended,
//! except that a lazy unmount waits only briefly for a filesystem that depends on a server.

use std::{future::pending, time::Duration};

use mountscope_engine::{Fields, sources::Uids};
use mountscope_model::table::{Mount, Table, Uid, path};
use mountscope_worker::{
    Supervision, WorkerError,
    protocol::{Confirm, ExpectedTarget, Remove, ReplanReason, Unmount},
    spec::UnmountMode,
};
use rustix::io::Errno;
use tokio::time::{sleep, timeout};

use super::{Attempt, Detail, Halt, RETRY_PAUSE, disks};
use crate::{
    Failure, FailureKind,
    boundary::Boundary,
    removed_mounts,
    request::UnmountSpec,
    schedule::work_queue::{Resource, Work, WorkQueue},
};

/// How long a lazy unmount waits for the teardown of a filesystem whose server may be dead.
const REMOTE_TEARDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// The most mounts that are checked with the kernel among the others stacked on the target.
const MAX_RECOUNTED: usize = 16;

enum Plan {
    /// The table has nothing there for the request to remove.
    Nothing,
    Refuse(Failure),
    /// Each of these is unmounted by a call of its own, in this order.
    Remove(Vec<Uid>),
}

impl Attempt {
    pub(super) async fn unmount(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        let target = self.target.clone();
        let refuse = |because: &str| Err(Failure::occupied(format!("{target} {because}")).into());
        // An earlier attempt may have done the unmount, and left only the directory to remove.
        if self.effect.detached != Some(true) {
            match self.detach(spec).await {
                Err(Halt::Replan(ReplanReason::Target { ends_in_symlink: true, .. }))
                    if spec.remove =>
                {
                    return refuse("is a symlink, so nothing was unmounted or removed");
                }
                detached => detached?,
            }
            self.report_on_disks(spec).await;
        }
        if !spec.remove {
            return Ok(());
        }
        if self.executor.shared.roots.real.contains(&target) {
            return refuse("is given by --allow-under, so it was not removed");
        }
        if self.effect.remaining != Some(0) {
            return refuse("holds a mount, so it was not removed");
        }
        self.effect.changed |= self.send(Remove { path: target, takes_file: true }).await?;
        Ok(())
    }

    async fn detach(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        let look = |table: &Table| {
            (
                self.plan_unmount(spec, table),
                ExpectedTarget::in_table(table, &self.target),
                table.count_at(&self.target),
            )
        };
        // A worker confirms where the table has the target before any answer is given.
        let (plan, expected, count) =
            self.plan(Detail::Data, |table| self.mounts_to_reread(spec, table), look).await?;
        self.effect.detached = Some(false);
        self.effect.remaining = Some(count);
        match plan {
            Plan::Nothing => {
                self.confirm_absence(expected).await?;
                // Waiting for someone else's teardown can take minutes. The operation moves to a
                // work queue of its own for that, so that it does not hold up work on healthy
                // filesystems.
                if self.work_queue.work == Work::Local
                    && !self.effect.changed
                    && self.is_in_teardown().await?
                {
                    let on = Resource::TeardownAt(self.target.clone());
                    return Err(Halt::WrongWorkQueue(WorkQueue { work: Work::Unmount, on }));
                }
                self.await_teardown().await?;
                // An earlier round of a recursive unmount may have done the work.
                self.effect.detached = Some(self.effect.changed);
                self.require_nothing_stranded(spec).await
            }
            Plan::Refuse(failure) => self.refuse(expected, failure).await,
            Plan::Remove(order) => {
                for uid in order {
                    self.remove(uid, spec).await?;
                }
                let others_came = |table: &Table| {
                    !removed_mounts::removed_by(spec, &self.target, table).is_empty()
                };
                if spec.recursive && spec.only.is_none() && self.look(others_came).await? {
                    return Err(Halt::StartOver("another program keeps mounting there"));
                }
                self.effect.detached = Some(self.effect.changed);
                Ok(())
            }
        }
    }

    /// Lists the mounts that the plan depends on. The kernel is asked about them again before the
    /// plan is made.
    pub(super) fn mounts_to_reread(&self, spec: UnmountSpec, table: &Table) -> Vec<Uid> {
        let going = removed_mounts::removed_by(spec, &self.target, table);
        let mut to_reread: Vec<Uid> = spec.only.into_iter().collect();
        for mount in &going {
            to_reread.extend(table.copies_of(mount).iter().map(|copy| copy.uid));
            // Normally the directory above a mount is inside its parent mount. If it is not, this one is
            // stacked directly on its parent, and a rename can have changed that parent's path unseen.
            let may_be_stacked = |parent: &&Mount| {
                !path::is_at_or_under(
                    path::parent(&mount.target).unwrap_or_default(),
                    &parent.target,
                )
            };
            let parent = table
                .parent_of(mount)
                .filter(|parent| may_be_stacked(parent) || self.needs_rereading(parent));
            to_reread.extend(parent.map(|parent| parent.uid));
            // For one mount with nothing to flush, the check that the worker makes anyway is enough.
            let is_left_to_worker = going.len() == 1 && !mount.is_on_disk() && !mount.is_remote();
            to_reread.extend((!is_left_to_worker).then_some(mount.uid));
        }
        // The other mounts on the target are reported in `remaining`, so they are checked too.
        // Their number is limited, because asking about every mount of a tall stack would take
        // seconds.
        let others =
            table.all_at(&self.target).filter(|uid| going.last().is_none_or(|top| top.uid != *uid));
        to_reread.extend(others.take(MAX_RECOUNTED));
        if spec.recursive {
            // A rename can have moved any other child of the containing mount to below the target.
            let neighbours =
                removed_mounts::beneath(&self.target, table).map(|base| table.children_of(base.id));
            to_reread.extend(neighbours.into_iter().flatten());
        }
        to_reread
    }

    fn plan_unmount(&self, spec: UnmountSpec, table: &Table) -> Plan {
        let target = &self.target;
        let top = table.visible_at(target);
        let going = removed_mounts::removed_by(spec, target, table);
        let not_on_top = || {
            Plan::Refuse(Failure::occupied(format!(
                "the mount to remove is not the top one on {target}: another covers it, or it is elsewhere"
            )))
        };
        match spec.only {
            Some(named) if table.get(named).is_none() => {
                if !table.all_at(target).any(|present| Uids::could_be_the_same(named, present)) {
                    return Plan::Nothing;
                }
                return Plan::Refuse(Failure::occupied(format!(
                    "mount_uid {} was not given by this daemon, and {target} holds a mount that may be \
                     the one meant: `mountscope check --json` gives its uid",
                    named.0
                )));
            }
            Some(named) if top.is_none_or(|top| top.mount.uid != named) => return not_on_top(),
            None if going.is_empty() && table.count_at(target) > 0 => return not_on_top(),
            None if going.is_empty() => return Plan::Nothing,
            _ => {}
        }
        let boundary = Boundary::new(self.allowed(), table);
        if let Err(failure) = boundary.check_unmount(&going, spec.how) {
            return Plan::Refuse(failure);
        }
        // A lazy unmount of the top takes the whole tree along.
        let calls = if spec.how.lazy { &going[going.len() - 1..] } else { &going[..] };
        Plan::Remove(calls.iter().map(|mount| mount.uid).collect())
    }

    pub(super) async fn confirm_absence(&mut self, expected: ExpectedTarget) -> Result<(), Halt> {
        let job = Confirm { target: expected, roots: self.roots() };
        let Err(error) = self.workers.run(job, self.stopped()).await else {
            return Ok(());
        };
        match error.errno() {
            Some(Errno::NAMETOOLONG | Errno::LOOP) => Ok(()),
            // The path leads through a dead filesystem, so no worker can walk it to confirm that
            // nothing is mounted there. Instead, the kernel is asked where every mount is.
            Some(Errno::NOTCONN | Errno::STALE) => {
                self.engine().reconcile();
                let count = self.look(|table| table.count_at(&self.target)).await?;
                if Some(count) == self.effect.remaining {
                    return Ok(());
                }
                Err(Halt::StartOver("another program keeps mounting there"))
            }
            _ => Err(self.halt(error)),
        }
    }

    /// Unmounts one mount, unless it has gone along with an earlier one.
    pub(super) async fn remove(&mut self, uid: Uid, spec: UnmountSpec) -> Result<(), Halt> {
        let Some((job, removed)) = self.prepare_removal(uid, spec) else {
            return self.await_teardown_by_others(spec).await;
        };
        let engine = self.engine().clone();
        let flushed = job.flush.clone();
        // Once a lazy unmount has detached a remote mount, we stop waiting, and leave the teardown to the worker.
        // The same goes for kubelet's volumes, which have been flushed by now.
        let leave = async {
            if !((spec.how.lazy || spec.is_unpublish) && removed.iter().any(Mount::is_remote)) {
                return pending().await;
            }
            sleep(REMOTE_TEARDOWN_TIMEOUT).await;
            while engine.current_table(Fields::Known, |view| view.table.get(uid).is_some()).await {
                sleep(REMOTE_TEARDOWN_TIMEOUT).await;
            }
        };
        let supervision = Supervision { stop: self.stopped(), leave, progress: &mut Vec::new() };
        let sent = self.workers.supervise(job, supervision).await;
        let (is_gone, remaining) =
            self.look(|table| (table.get(uid).is_none(), table.count_at(&self.target))).await?;
        self.effect.remaining = Some(remaining);
        // If our job failed and the mount has gone all the same, another process has unmounted it first.
        let was_beaten = matches!(sent, Err(WorkerError::Job(_) | WorkerError::Spawn(_)));
        // A worker that died may have done so before its call, and then the unmount was another's.
        let may_be_beaten = was_beaten || matches!(sent, Err(WorkerError::Died));
        let failures = match sent {
            Ok(failures) => Some(failures),
            // The job did not succeed, but the mount has gone. A worker that was killed is past its
            // teardown even though it could not say so, because no signal interrupts one.
            Err(_) if is_gone => None,
            Err(error) => return Err(self.halt(error)),
        };
        self.effect.changed |= !was_beaten;
        self.note_released(&removed, &flushed, failures.as_deref());
        self.report_on_writes(&removed, failures.as_deref().unwrap_or_default(), spec);
        if failures.is_none() && !flushed.is_empty() {
            self.require_nothing_stranded(spec).await?;
        }
        if may_be_beaten { self.await_teardown_by_others(spec).await } else { Ok(()) }
    }

    /// Returns the job that unmounts `uid`, and the mounts that it removes, or `None` if the mount
    /// has already left the table. It also tells the executor that these mounts are being removed.
    fn prepare_removal(&self, uid: Uid, spec: UnmountSpec) -> Option<(Unmount, Vec<Mount>)> {
        let engine = self.engine();
        let mut uids =
            if spec.how.lazy { engine.last_table(|table| table.subtree(uid)) } else { vec![uid] };
        uids.reverse();
        let also_going = self.executor.note_unmounting(self.id, uids.clone());
        engine.last_table(|table| self.removal(&uids, &also_going, spec, table))
    }

    /// `uids` are the mounts that one call removes, and the last of them is the one that it names.
    /// `also_going` are those that all running unmounts are removing.
    fn removal(
        &self,
        uids: &[Uid],
        also_going: &[Uid],
        spec: UnmountSpec,
        table: &Table,
    ) -> Option<(Unmount, Vec<Mount>)> {
        let mount = table.get(*uids.last()?)?;
        let going: Vec<&Mount> = uids.iter().filter_map(|uid| table.get(*uid)).collect();
        // Propagated copies are unmounted along with a mount, but are not in `also_going`. So a
        // mount that has copies is assumed to be the last of its filesystem.
        let is_losing_filesystem = |mount: &&Mount| {
            table.of_dev(mount.dev).all(|uid| also_going.contains(&uid))
                || !table.copies_of(mount).is_empty()
        };
        let mut flush = disks::to_flush(&going, also_going, table);
        // Dirty pages keep an NFS filesystem alive after its last unmount, which then flushes nothing.
        let is_plain = spec.how == UnmountMode::PLAIN && !spec.is_unpublish;
        if is_plain
            && mount.is_remote()
            && is_losing_filesystem(&mount)
            && self.checker().writes.has_unflushed(mount.dev)
        {
            flush.push(ExpectedTarget::of(mount));
        }
        let job = Unmount {
            target: ExpectedTarget::of(mount),
            how: spec.how,
            is_remote: mount.is_remote(),
            may_tear_down: going.iter().any(is_losing_filesystem),
            flush,
            roots: self.roots(),
        };
        Some((job, going.into_iter().cloned().collect()))
    }

    async fn is_in_teardown(&self) -> Result<bool, Halt> {
        if self.executor.shared.leftover_workers.are_unmounting(&self.target) {
            return Ok(true);
        }
        // Looking at the table makes the engine handle the record of every call that has exited.
        self.look(|_| ()).await?;
        Ok(self.engine().calls().is_being_unmounted(&self.target))
    }

    async fn await_teardown_by_others(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        if spec.is_unpublish {
            self.await_teardown_briefly().await
        } else {
            self.await_teardown().await
        }
    }

    /// Waits until no other process is unmounting the target. A mount can leave the table long
    /// before its data is flushed, so its absence does not show that the unmount is done.
    pub(super) async fn await_teardown(&self) -> Result<(), Halt> {
        while self.is_in_teardown().await? {
            if timeout(RETRY_PAUSE, self.stopped()).await.is_ok() {
                let message = format!(
                    "an earlier unmount of {} was still in its teardown at the deadline",
                    self.target
                );
                return Err(Failure::new(FailureKind::Deadline, message).into());
            }
        }
        Ok(())
    }
}
