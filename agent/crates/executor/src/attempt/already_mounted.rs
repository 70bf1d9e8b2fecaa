//! Handles a mount request whose target already holds a mount, as when a caller repeats a request.
//!
//! The request succeeds only if that mount is the one that was asked for and is alive. The table
//! alone is not trusted for this, so a worker examines the mount.

use std::sync::Arc;

use mountscope_diagnosis::health::Reply;
use mountscope_model::{
    options::Flags,
    table::{Mount, Table, Uid, path},
};
use mountscope_worker::{
    WorkerError,
    protocol::{
        Adjust, Examination, Examine, ExpectedTarget, JobError, Location, Reason, Superblock,
    },
    spec::MountSpec,
};
use rustix::io::Errno;

use super::{Attempt, Detail, Halt};
use crate::{
    Failure,
    matching::{self, Comparison, PropagationMatch, has_source},
    removed_mounts,
};

const KEEPS_CHANGING: &str = "another program keeps changing what is mounted there";

impl Attempt {
    /// Passes if the mount with this uid is on the target, is what was asked for, and is alive.
    pub(super) async fn accept(&mut self, uid: Uid, spec: &MountSpec) -> Result<(), Halt> {
        let job = self.examination_job(uid, spec).await?;
        let present = self.engine().last_table(|table| table.get(uid).cloned());
        if let Some(present) = present {
            self.refuse_if_failed(&present, spec)?;
        }
        let seen = match self.workers.run(job, self.stopped()).await {
            Ok(seen) => seen,
            // A stale volume is replaced if it is the one that was asked for, which the table can tell.
            Err(error) if spec.publication.is_some() && error.errno() == Some(Errno::STALE) => {
                Examination::of_unopenable(spec)
            }
            Err(error) => {
                // The root of a stale NFS mount cannot even be opened. A health check turns that
                // error into a message that says that the mount is dead.
                let present = self.look(|table| table.get(uid).cloned()).await?;
                if let Some(present) = present
                    && present.is_remote()
                    && error.errno() == Some(Errno::STALE)
                {
                    self.check_health(&present).await?;
                }
                return Err(self.halt(error));
            }
        };
        let (present, propagation_match) = self.compare(uid, spec, &seen).await?;
        self.warn_of_fault(&present);
        if spec.publication.is_some() {
            self.confirm_alive(&present).await?;
        } else if present.is_remote() {
            self.check_health(&present).await?;
        }
        if propagation_match == PropagationMatch::Unfinished {
            let target = ExpectedTarget::of(&present);
            let propagation = spec.propagation;
            self.send(Adjust {
                target,
                restrictions: Flags::empty(),
                propagation,
                roots: self.roots(),
            })
            .await?;
            self.effect.changed = true;
        }
        self.effect.mount = Some(uid);
        self.made.clear();
        Ok(())
    }

    /// As [`Self::accept`], for a mount that appeared while the attempt was running. Its jobs are
    /// given time to run even if the deadline has passed.
    pub(super) async fn accept_late(&mut self, uid: Uid, spec: &MountSpec) -> Result<(), Halt> {
        self.is_finishing = true;
        let is_ours = self.ask(|view| view.is_made_by_descendant(uid)).await?;
        self.accept(uid, spec).await?;
        self.effect.changed |= is_ours != Some(false);
        Ok(())
    }

    async fn examination_job(&self, uid: Uid, spec: &MountSpec) -> Result<Examine, Halt> {
        // If the executor has made the mount, it knows for which source.
        let is_unknown = self.executor.records().record_of(uid).is_none();
        let job = |table: &Table| {
            let present = table.get(uid)?;
            let is_named_otherwise =
                spec.filesystem().is_some_and(|what| !has_source(present, what));
            Some(Examine {
                spec: spec.clone(),
                target: ExpectedTarget::of(present),
                source_location: spec
                    .bind_source()
                    .and_then(|source| Location::in_table(table, source)),
                present: Superblock::of(present),
                asks_server: spec.publication.is_some()
                    && present.is_nfs()
                    && is_unknown
                    && is_named_otherwise,
                roots: self.roots(),
            })
        };
        let job = self.look_in_full(uid, spec, job).await?;
        job.filter(|job| job.target.path == self.target).ok_or(Halt::StartOver(KEEPS_CHANGING))
    }

    /// Compares the mount with the request, using what the worker has `seen`. The worker knows the
    /// mount by its id, which the kernel reuses after an unmount. So its findings count only if the
    /// mount with this uid is still on the target afterwards.
    async fn compare(
        &mut self,
        uid: Uid,
        spec: &MountSpec,
        seen: &Examination,
    ) -> Result<(Arc<Mount>, PropagationMatch), Halt> {
        let record = self.executor.records().record_of(uid);
        let judge = |table: &Table| {
            let present = &table.visible_at(&self.target).filter(|top| top.mount.uid == uid)?.mount;
            let verdict =
                Comparison { present, spec, seen, record: record.as_deref(), table }.judge();
            Some((present.clone(), verdict, matching::compare_propagation(present, spec, table)))
        };
        let judged = self.look_in_full(uid, spec, judge).await?;
        let (present, verdict, propagation_match) =
            judged.ok_or(Halt::StartOver(KEEPS_CHANGING))?;
        let verdict = verdict.and_then(|warning| {
            match spec.propagation.filter(|_| propagation_match == PropagationMatch::Wrong) {
                Some(wanted) => Err(format!("does not have the propagation {wanted}")),
                None => Ok(warning),
            }
        });
        let conflict = |difference| {
            Failure::occupied(format!(
                "{} already holds a different mount: it {difference}",
                self.target
            ))
        };
        self.effect.warning = verdict.map_err(conflict)?;
        Ok((present, propagation_match))
    }

    /// Asks the kernel again about every mount that the comparison depends on, and then runs `at`
    /// on the table.
    async fn look_in_full<T>(
        &self,
        uid: Uid,
        spec: &MountSpec,
        at: impl Fn(&Table) -> T,
    ) -> Result<T, Halt> {
        let involved = |table: &Table| {
            let origin =
                spec.bind_source().and_then(|source| Some((source, table.containing(source)?)));
            let mut mounts: Vec<Uid> =
                origin.map(|(_, entry)| entry.mount.uid).into_iter().chain([uid]).collect();
            if spec.is_rbind()
                && let Some((source, origin)) = origin
            {
                let below = removed_mounts::children(&origin.mount, table)
                    .filter(|child| path::is_at_or_under(&child.target, source));
                mounts.extend(
                    below.map(|child| child.uid).chain([uid]).flat_map(|top| table.subtree(top)),
                );
            }
            mounts
        };
        // A read-only bind is the same whether or not its filesystem could be written to, so the
        // options of the superblock are not needed for it.
        let is_read_only_bind = spec.bind_source().is_some() && spec.flags.asks_for_read_only();
        let detail = if is_read_only_bind { Detail::Data } else { Detail::Complete };
        self.reread_and_look(detail, involved, at).await
    }

    /// Runs a health check, and fails if the mount's server is dead. A health check changes
    /// nothing, so the attempt ends at its deadline even if the check's worker cannot be killed.
    /// That frees the target for the unmount that will remove the dead mount.
    pub(super) async fn check_health(&self, present: &Mount) -> Result<(), Halt> {
        match self.checker().ask_until(present, || self.stopped()).await {
            Reply::Alive(_) | Reply::Inconclusive(_) => Ok(()),
            Reply::Dead(_, cause) => {
                let message = format!(
                    "{} holds this mount, but it is dead, so unmount it first: {cause}",
                    self.target
                );
                Err(Failure::occupied(message).into())
            }
            Reply::TooLate | Reply::Silent => Err(self.halt(WorkerError::Stopped)),
            Reply::WorkerDied => Err(self.halt(WorkerError::Died)),
            Reply::NoWorker(message) => {
                Err(self.halt(JobError::Refused { reason: Reason::NoWorker, message }.into()))
            }
        }
    }
}
