//! One attempt at an operation: decide from the table, send a worker, and ask the table again.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    Action, Executor, Failure, FailureKind, Request,
    lane::Lane,
    matching,
    request::UnmountSpec,
    schedule::{Effect, OperationId, Outcome},
};
use crate::{
    event::Text,
    table::{Mount, Table},
    worker::{
        WorkerError,
        protocol::{Job, JobError, MountSpec, Mountable, Reply},
    },
};

/// How often an attempt starts over when a worker dies or another program gets in between.
const ROUNDS: usize = 3;
/// How long a lazy unmount waits for the teardown of a filesystem whose server may be dead.
const SERVED_TEARDOWN: Duration = Duration::from_secs(1);

/// Why a round ended early.
enum Halt {
    Failed(Failure),
    Redirected(Text),
    StartOver(&'static str),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Attempt {
    pub executor: Executor,
    pub id: OperationId,
    pub request: Arc<Request>,
    pub target: Text,
    /// Turns true at the deadline.
    pub stop: watch::Receiver<bool>,
    pub effect: Effect,
}

impl Attempt {
    pub async fn run(mut self) -> Outcome {
        let request = self.request.clone();
        let mut trouble = "";
        for _ in 0..ROUNDS {
            let round = match &request.action {
                Action::Mount(spec) => self.mount(spec).await,
                Action::Unmount(spec) => self.unmount(*spec).await,
            };
            trouble = match round {
                Ok(()) => return Outcome::Done(self.effect),
                Err(Halt::Failed(failure)) => return Outcome::Failed(self.effect, failure),
                Err(Halt::Redirected(target)) => {
                    let lane = Lane::of(
                        &Request { target: target.clone(), ..Request::clone(&request) },
                        self.executor.0.engine.lock().table(),
                    );
                    return Outcome::Redirected(target, lane);
                }
                Err(Halt::StartOver(trouble)) => trouble,
            };
        }
        Outcome::Failed(
            self.effect,
            Failure::new(
                FailureKind::Refused,
                format!("gave up on {} because {trouble}", self.target),
            ),
        )
    }

    async fn mount(&mut self, spec: &MountSpec) -> Result<(), Halt> {
        if let Some(present) = self.top().await? {
            self.accept(&present, spec).await?;
            self.effect.mount = Some(present.uid);
            return Ok(());
        }
        let job = Job::Mount {
            spec: spec.clone(),
            target: self.target.clone(),
            roots: self.executor.0.roots.real.clone(),
        };
        let sent = self.send(&job, None).await;
        match sent {
            Ok(Reply::Resolved { path, .. }) => return Err(Halt::Redirected(path)),
            Ok(Reply::Raced) => {
                return Err(Halt::StartOver("another program keeps mounting there"));
            }
            _ => {}
        }
        // However the worker ended, it is the table that says whether the mount landed.
        let landed = self.top().await?;
        (self.effect.changed, self.effect.mount) =
            (landed.is_some(), landed.as_ref().map(|mount| mount.uid));
        match (sent, landed) {
            (Err(Halt::Failed(failure)), _) if failure.kind != FailureKind::Deadline => {
                Err(failure.into())
            }
            (_, Some(mount)) => {
                self.executor.remember(mount.uid, spec);
                Ok(())
            }
            (Ok(_), None) => Err(Failure::new(
                FailureKind::Refused,
                format!(
                    "the mount was reported as made, but nothing is mounted on {}",
                    self.target
                ),
            )
            .into()),
            (Err(halt), None) => Err(halt),
        }
    }

    /// Passes if `present` is the mount that was asked for, and is alive.
    async fn accept(&mut self, present: &Arc<Mount>, spec: &MountSpec) -> Result<(), Halt> {
        let is_wanted = match self.executor.remembered(present.uid) {
            Some((made_for, options)) if made_for == *spec && options == present.options => true,
            Some((made_for, _)) if matching::differ(&made_for, spec) => false,
            _ => {
                let mut spec = spec.clone();
                if let Mountable::Bind { source, .. } = &mut spec.what {
                    *source = self.resolve(source.clone()).await?.0;
                }
                self.look(|table| {
                    table
                        .get(present.uid)
                        .is_some_and(|mount| matching::satisfies(mount, &spec, table))
                })
                .await?
            }
        };
        let target = self.target.clone();
        if !is_wanted {
            let source =
                present.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
            return Err(Failure::occupied(format!(
                "{target} already holds a different mount: {}{source} ({})",
                present.fstype, present.options
            ))
            .into());
        }
        if present.is_served() {
            match self.send(&Job::Probe(target.clone()), None).await {
                Err(Halt::Failed(failure))
                    if matches!(
                        &*failure.error.code,
                        "ENOTCONN" | "ECONNABORTED" | "ESTALE" | "EIO"
                    ) =>
                {
                    return Err(Failure::occupied(format!(
                        "{target} holds this mount, but it is dead ({}): unmount it first",
                        failure.error.code
                    ))
                    .into());
                }
                // Any other refusal is an answer, so there is someone to give it.
                Err(Halt::Failed(failure)) if failure.kind == FailureKind::Refused => {}
                probed => drop(probed?),
            }
        }
        Ok(())
    }

    async fn unmount(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        if self.effect.detached != Some(true) {
            self.detach(spec).await?;
        }
        let target = &self.target;
        if spec.remove {
            if self.executor.0.roots.real.contains(target) {
                return Err(Failure::occupied(format!(
                    "{target} is given by --allow-under, so it was not removed"
                ))
                .into());
            }
            if self.effect.remaining != Some(0) {
                return Err(Failure::occupied(format!(
                    "{target} holds a mount, so it was not removed"
                ))
                .into());
            }
            self.effect.changed |=
                matches!(self.send(&Job::Remove(target.clone()), None).await?, Reply::Changed);
        }
        Ok(())
    }

    async fn detach(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        let target = self.target.clone();
        let look = |table: &Table| {
            (
                table.visible_at(&target).map(|entry| entry.mount.clone()),
                table.count_at(&target),
                spec.only.is_some_and(|uid| table.get(uid).is_none()),
            )
        };
        let (top, count, named_is_gone) = self.look(look).await?;
        (self.effect.detached, self.effect.remaining) = (Some(false), Some(count));
        if count == 0 {
            let (path, ends_in_symlink) = self.resolve(target.clone()).await?;
            if spec.remove && ends_in_symlink {
                return Err(Failure::occupied(format!(
                    "{target} is a symlink, so nothing was unmounted or removed"
                ))
                .into());
            }
            if path != target {
                return Err(Halt::Redirected(path));
            }
        }
        if named_is_gone || count == 0 && spec.only.is_none() {
            return self.await_teardown_by_others().await;
        }
        let Some(top) = top.filter(|top| spec.only.is_none_or(|uid| uid == top.uid)) else {
            return Err(Failure::occupied(format!("the mount to remove is not the top one on {target}: another covers it, or it is elsewhere")).into());
        };

        self.executor.note_unmounting(self.id, top.uid);
        let job = Job::Unmount {
            target: target.clone(),
            how: spec.how,
            only_id: spec.only.map(|_| top.id),
        };
        let sent = self.send(&job, top.is_served().then_some(SERVED_TEARDOWN)).await;
        let (is_gone, remaining) =
            self.look(|table| (table.get(top.uid).is_none(), table.count_at(&target))).await?;
        let detached = is_gone || matches!(sent, Ok(Reply::Changed));
        self.effect = Effect {
            changed: detached,
            detached: Some(detached),
            remaining: Some(remaining),
            mount: None,
        };
        match sent {
            Ok(Reply::Raced) if is_gone => self.await_teardown_by_others().await,
            Ok(Reply::Raced) => {
                Err(Halt::StartOver("another program keeps changing what is mounted there"))
            }
            // A worker that has gone is past its teardown, whether or not it lived to say so.
            Err(_) if is_gone => Ok(()),
            sent => sent.map(drop),
        }
    }

    /// A mount leaves the table long before its data is flushed, also when others unmount it.
    async fn await_teardown_by_others(&mut self) -> Result<(), Halt> {
        while self.executor.0.engine.query(|engine| engine.is_tearing_down(&self.target)).await {
            if tokio::time::timeout(Duration::from_millis(20), self.stop.wait_for(|stop| *stop))
                .await
                .is_ok()
            {
                return Err(Failure::new(
                    FailureKind::Deadline,
                    format!(
                        "another program's unmount of {} was still in its teardown at the deadline",
                        self.target
                    ),
                )
                .into());
            }
        }
        Ok(())
    }

    async fn resolve(&self, path: Text) -> Result<(Text, bool), Halt> {
        match self
            .send(&Job::Resolve { path, roots: self.executor.0.roots.real.clone() }, None)
            .await?
        {
            Reply::Resolved { path, ends_in_symlink } => Ok((path, ends_in_symlink)),
            _ => Err(Halt::StartOver("a worker gave a wrong answer")),
        }
    }

    async fn top(&self) -> Result<Option<Arc<Mount>>, Halt> {
        self.look(|table| table.visible_at(&self.target).map(|entry| entry.mount.clone())).await
    }

    /// Nothing is ever decided from a stale table.
    async fn look<T>(&self, at: impl Fn(&Table) -> T) -> Result<T, Halt> {
        loop {
            if let Some(seen) = self
                .executor
                .0
                .engine
                .query(|engine| (!engine.is_stale()).then(|| at(engine.table())))
                .await
            {
                return Ok(seen);
            }
            if *self.stop.borrow() {
                return Err(Failure::new(
                    FailureKind::Deadline,
                    "the table was stale until the deadline",
                )
                .into());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn send(
        &self,
        job: &Job,
        patience_for_teardown: Option<Duration>,
    ) -> Result<Reply, Halt> {
        let mut stop = self.stop.clone();
        let stopped = async move { drop(stop.wait_for(|stop| *stop).await) };
        self.executor.0.workers.run(job, patience_for_teardown, stopped).await.map_err(|error| {
            match error {
                WorkerError::Job(error) => Failure::from(error).into(),
                WorkerError::Died => Halt::StartOver("its workers keep dying"),
                WorkerError::Stopped => Failure::new(
                    FailureKind::Deadline,
                    format!(
                        "the work on {} did not end by the deadline, so it was stopped",
                        self.target
                    ),
                )
                .into(),
                WorkerError::Spawn(_) => Failure::from(JobError::Refused {
                    code: "no_worker".to_owned(),
                    message: error.to_string(),
                })
                .into(),
            }
        })
    }
}
