//! An attempt at a mount, which may turn out to be there already.

use super::{Attempt, Halt};
use crate::{
    executor::{
        Failure, FailureKind,
        matching::{self, Spread},
    },
    table::{Mount, Table},
    worker::{
        WorkerError,
        protocol::{Job, JobError, MountSpec, Mountable, Reply},
    },
};

/// Any other refusal of a probe is an answer, so there is someone to give it.
const SIGNS_OF_DEATH: [&str; 6] =
    ["ENOTCONN", "ECONNABORTED", "ESTALE", "EIO", "EHOSTDOWN", "ETIMEDOUT"];

impl Attempt {
    pub(super) async fn mount(&mut self, spec: &MountSpec) -> Result<(), Halt> {
        if let Some(present) = self.top().await? {
            self.accept(&present, spec).await?;
            self.effect.mount = Some(present.uid);
            return Ok(());
        }
        let target = self.target.clone();
        let job = Job::Mount { spec: spec.clone(), target: target.clone(), roots: self.roots() };
        let cut_short = match self.send(&job, None).await {
            Ok(Reply::Resolved { path, .. }) => return Err(Halt::Redirected(path)),
            Ok(Reply::Raced) => {
                return Err(Halt::StartOver("another program keeps mounting there"));
            }
            Ok(_) => None,
            Err(halt) => Some(halt),
        };
        // However the worker ended, it is the table that says whether the mount landed. Only a
        // helper can have made one that looks unlike the request.
        let is_ours = |mount: &Mount, table: &Table| {
            cut_short.is_none()
                || spec.what.may_need_helper()
                || matching::satisfies(mount, spec, table)
        };
        let landed = self.look(|table| {
            let mount = &table.visible_at(&target)?.mount;
            is_ours(mount, table).then(|| (mount.uid, matching::spread(mount, spec, table)))
        });
        let Some((uid, spread)) = landed.await? else {
            let message =
                format!("the mount was reported as made, but nothing is mounted on {target}");
            return Err(cut_short.unwrap_or(Failure::new(FailureKind::Refused, message).into()));
        };
        (self.effect.changed, self.effect.mount) = (true, Some(uid));
        if matches!(&cut_short, Some(Halt::Failed(failure)) if failure.kind != FailureKind::Deadline)
        {
            return cut_short.map_or(Ok(()), Err);
        }
        self.executor.remember(uid, spec);
        match cut_short {
            Some(Halt::Failed(_)) if spread == Spread::Right => Ok(()),
            // After a worker's death, the next round checks what it left.
            cut_short => cut_short.map_or(Ok(()), Err),
        }
    }

    /// Passes if `present` is the mount that was asked for, and is alive.
    async fn accept(&mut self, present: &Mount, spec: &MountSpec) -> Result<(), Halt> {
        let spread = if self.is_wanted(present, spec).await? {
            self.look(|table| matching::spread(present, spec, table)).await?
        } else {
            Spread::Wrong
        };
        let target = self.target.clone();
        if spread == Spread::Wrong {
            let source =
                present.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
            return Err(Failure::occupied(format!(
                "{target} already holds a different mount: {}{source} ({})",
                present.fstype, present.options
            ))
            .into());
        }
        if present.is_served() {
            self.probe(present).await?;
        }
        if spread == Spread::Unfinished {
            self.send(&Job::Propagate { target, propagation: spec.propagation }, None).await?;
            self.effect.changed = true;
        }
        Ok(())
    }

    async fn is_wanted(&self, present: &Mount, spec: &MountSpec) -> Result<bool, Halt> {
        let lost_its_source =
            present.root.as_ref().is_some_and(|root| root.ends_with(b"//deleted"));
        match self.executor.remembered(present.uid) {
            Some((made_for, options)) if made_for == *spec && options == present.options => {
                Ok(!lost_its_source)
            }
            Some((made_for, _)) if matching::differ(&made_for, spec) => Ok(false),
            _ => {
                let mut spec = spec.clone();
                if let Mountable::Bind { source, .. } = &mut spec.what {
                    let job = Job::Resolve { path: source.clone(), roots: self.roots() };
                    *source = self.resolve(&job).await?.0;
                }
                // Under `hooks` this may read mountinfo, so only if the answer depends on it.
                let complete = present.root.is_none()
                    || !present.is_complete() && matches!(spec.what, Mountable::Filesystem(_));
                self.look_closely(complete, |table| {
                    matching::satisfies(table.get(present.uid).unwrap_or(present), &spec, table)
                })
                .await
            }
        }
    }

    /// A probe changes nothing, so one that cannot be killed need not keep the target locked
    /// against the unmount that would cure it. It keeps out other probes of its filesystem instead.
    async fn probe(&self, present: &Mount) -> Result<(), Halt> {
        let (workers, job) = (self.executor.0.workers.clone(), Job::Probe(self.target.clone()));
        let (turn, stopped) = (self.executor.turn_to_probe(present.dev), self.stopped());
        let probing = async {
            let turn = turn.lock_owned().await;
            let task = tokio::spawn(async move {
                let _turn = turn;
                workers.run(&job, None, stopped).await
            });
            task.await.unwrap_or(Err(WorkerError::Died))
        };
        let probed = tokio::select! {
            probed = probing => probed,
            () = self.stopped() => Err(WorkerError::Stopped),
        };
        match probed {
            Err(WorkerError::Job(JobError::Refused { code, .. }))
                if SIGNS_OF_DEATH.contains(&&*code) =>
            {
                Err(Failure::occupied(format!(
                    "{} holds this mount, but it is dead ({code}): unmount it first",
                    self.target
                ))
                .into())
            }
            Ok(_) | Err(WorkerError::Job(_)) => Ok(()),
            Err(error) => Err(self.halt(error)),
        }
    }
}
