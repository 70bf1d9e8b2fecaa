//! How an attempt looks at the table, and makes sure that what it sees there is true.
//!
//! The kernel sends no notification when a directory above a mount is renamed, or when a filesystem makes
//! itself read-only. So an attempt has the kernel describe anew the mounts that its plan rests on.

use foldhash::HashMap;
use mountscope_engine::{Fields, View};
use mountscope_model::{
    event::Text,
    table::{Mount, Table, Uid},
};
use mountscope_worker::protocol::Location;
use tokio::time::sleep;

use super::{Attempt, Halt, RETRY_PAUSE};
use crate::{
    Failure, FailureKind,
    schedule::work_queue::{Work, WorkQueue},
};

/// The most passes that [`Attempt::reread_and_look`] makes. Another pass is needed when the kernel's
/// answers show that more mounts must be checked.
const MAX_LOOKS: usize = 4;

/// What the table must know of a mount before a decision rests on it. Under `hooks`, what only a
/// filesystem can print costs a read of mountinfo, so no more is asked for than is needed.
#[derive(Clone, Copy)]
pub(super) enum Detail {
    /// It is enough to know where the mount is, with its type and its flags.
    Place,
    /// The table must know the mount's source, and which directory of its filesystem it shows.
    Data,
    /// The table must also know the options of the mount's superblock.
    Complete,
}

impl Detail {
    fn is_met_by(self, mount: &Mount) -> bool {
        match self {
            Self::Place => true,
            Self::Data => mount.root.is_some() && mount.source.is_some(),
            Self::Complete => mount.is_complete(),
        }
    }
}

impl Attempt {
    /// Whether the kernel must be asked again about a mount on a request's path, although a worker
    /// will confirm that the path leads through it. That is so if calls are not traced, because its
    /// flags or its propagation can then change unseen. It is also so if the mount is shared,
    /// because the places to which work propagates depend on its paths, which a rename can have
    /// changed.
    pub(super) fn needs_rereading(&self, mount: &Mount) -> bool {
        !self.sees_every_call || mount.peer_group().is_some()
    }

    /// Corrects the table after a worker has found `path` at `found`, where the table did not have
    /// it. Reconciliation is tried first. If the same disagreement comes back, the table is read afresh.
    pub(super) async fn reconcile(&mut self, path: &Text, found: Location) -> Result<(), Halt> {
        // Most often another program has just changed something, and the table knows that by now.
        if self.look(|table| found.is_as_expected(Location::in_table(table, path))).await? {
            return Ok(());
        }
        let disagreement = Some((path.clone(), found));
        let engine = self.engine();
        if self.reconciled_for == disagreement {
            engine.resync("a worker and the table disagree about which mount holds a path");
        } else {
            engine.reconcile();
        }
        self.reconciled_for = disagreement;
        Ok(())
    }

    pub(super) async fn look<T>(&self, at: impl Fn(&Table) -> T) -> Result<T, Halt> {
        self.ask(|view| at(view.table)).await
    }

    /// Has the kernel describe the `to_reread` mounts anew, and then looks at the table.
    pub(super) async fn reread_and_look<T>(
        &self,
        detail: Detail,
        to_reread: impl Fn(&Table) -> Vec<Uid>,
        at: impl Fn(&Table) -> T,
    ) -> Result<T, Halt> {
        let engine = self.engine();
        // The mounts that have been described anew, with the target that each had before.
        let mut checked = HashMap::<Uid, Text>::default();
        let mut fields = Fields::Known;
        for _ in 0..MAX_LOOKS {
            let (unchecked, was_renamed) = engine.last_table(|table| {
                let has_moved = |uid: &Uid, target: &mut Text| {
                    table.get(*uid).is_some_and(|mount| mount.target != *target)
                };
                let was_renamed = checked.extract_if(has_moved).count() > 0;
                let mut unchecked = to_reread(table);
                unchecked.retain(|uid| {
                    table
                        .get(*uid)
                        .is_some_and(|mount| checked.insert(*uid, mount.target.clone()).is_none())
                });
                (unchecked, was_renamed)
            });
            engine.look_again(unchecked);
            // A rename that has moved one mount unnoticed will have moved its neighbours too.
            if was_renamed {
                engine.reconcile();
            }
            let if_settled = |view: &View<'_>| {
                let table = view.table;
                let mounts =
                    || checked.iter().filter_map(|(uid, target)| Some((table.get(*uid)?, target)));
                let has_moved = || mounts().any(|(mount, target)| mount.target != *target);
                let is_unchecked =
                    |uid: &Uid| !checked.contains_key(uid) && table.get(*uid).is_some();
                let lacks_detail = || !mounts().all(|(mount, _)| detail.is_met_by(mount));
                // The table may have lagged, so that other mounts must be read again by now.
                if has_moved() || to_reread(table).iter().any(is_unchecked) {
                    Err(fields)
                } else if fields == Fields::Known && lacks_detail() {
                    Err(Fields::Complete)
                } else {
                    Ok(at(table))
                }
            };
            match self.ask_until_current(fields, if_settled).await? {
                Ok(seen) => return Ok(seen),
                Err(needed) => fields = needed,
            }
        }
        // New mounts keep appearing, so the checking stops here. They are newer than the first
        // pass, and the kernel described each of them when it was attached.
        self.ask_until_current(fields, |view| at(view.table)).await
    }

    /// As [`Self::reread_and_look`], for the plan that a round begins with. It also ends the round if
    /// the table shows that the operation was scheduled in the wrong work queue.
    pub(super) async fn plan<T>(
        &self,
        detail: Detail,
        to_reread: impl Fn(&Table) -> Vec<Uid>,
        at: impl Fn(&Table) -> T,
    ) -> Result<T, Halt> {
        let with_work_queue = |table: &Table| {
            (at(table), WorkQueue::of(&self.request, &self.target, &self.sources, table))
        };
        let (plan, work_queue) = self.reread_and_look(detail, to_reread, with_work_queue).await?;
        // Two kinds of work stay in the wrong work queue: local work, which is quick and so delays nobody
        // there, and work that has already changed something, which must be finished.
        if work_queue != self.work_queue && work_queue.work != Work::Local && !self.effect.changed {
            return Err(Halt::WrongWorkQueue(work_queue));
        }
        Ok(plan)
    }

    pub(super) async fn ask<T>(&self, answer: impl Fn(&View<'_>) -> T) -> Result<T, Halt> {
        self.ask_until_current(Fields::Known, answer).await
    }

    /// Nothing is ever decided from a stale table, so this waits for a current one until the deadline.
    async fn ask_until_current<T>(
        &self,
        fields: Fields,
        answer: impl Fn(&View<'_>) -> T,
    ) -> Result<T, Halt> {
        let if_current = |view: &View<'_>| (!view.position.stale).then(|| answer(view));
        loop {
            if let Some(seen) = self.engine().current_table(fields, if_current).await {
                return Ok(seen);
            }
            if *self.stop.borrow() {
                let message = "the daemon's mount table was still out of date at the deadline";
                return Err(Failure::new(FailureKind::Deadline, message).into());
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
