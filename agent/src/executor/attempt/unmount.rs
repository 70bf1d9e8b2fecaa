//! An attempt at an unmount. It is done only when the teardown has returned.

use std::time::Duration;

use super::{Attempt, Halt};
use crate::{
    engine::Engine,
    event::{Syscall, Text},
    executor::{Failure, FailureKind, request::UnmountSpec, schedule::Effect},
    table::Table,
    worker::protocol::{Job, Reply},
};

/// How long a lazy unmount waits for the teardown of a filesystem whose server may be dead.
const SERVED_TEARDOWN: Duration = Duration::from_secs(1);
/// A path whose lookup fails with one of these leads to no mount.
const DEAD_ENDS: [&str; 4] = ["ENAMETOOLONG", "ELOOP", "ENOTCONN", "ESTALE"];

impl Attempt {
    pub(super) async fn unmount(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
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
            let (path, ends_in_symlink) = match self
                .resolve(&Job::Locate { target: target.clone(), roots: self.roots() })
                .await
            {
                Err(Halt::Failed(failure)) if DEAD_ENDS.contains(&&*failure.error.code) => {
                    (target.clone(), false)
                }
                located => located?,
            };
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
        let shared = &self.executor.0;
        while shared.predecessors.are_unmounting(&self.target)
            || shared.engine.query(|engine| is_being_unmounted(engine, &self.target)).await
        {
            if tokio::time::timeout(Duration::from_millis(20), self.stop.wait_for(|stop| *stop))
                .await
                .is_ok()
            {
                return Err(Failure::new(
                    FailureKind::Deadline,
                    format!(
                        "an earlier unmount of {} was still in its teardown at the deadline",
                        self.target
                    ),
                )
                .into());
            }
        }
        Ok(())
    }
}

/// Until a call has exited, only the path that its caller wrote is known.
fn is_being_unmounted(engine: &mut Engine, target: &Text) -> bool {
    let home = engine.home_ns;
    engine.is_tearing_down(target)
        || engine.calls_in_flight().iter().any(|call| {
            let is_ours = call.mnt_ns == home && call.target.as_ref() == Some(target);
            is_ours && call.syscall == Syscall::Umount2
        })
}
