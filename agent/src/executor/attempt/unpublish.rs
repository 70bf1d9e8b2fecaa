//! Takes one of kubelet's volumes away from a pod.
//!
//! Other pods may share the volume's superblock, and an unmount then flushes nothing. So the volume is
//! flushed first, while it is still mounted, and a daemon that is killed meanwhile leaves that to be done
//! again. If the server is dead, the pod must go all the same: the mount is detached, and the writes are
//! left to the kernel. It is never forced, which would abort the other pods' requests too.

use std::time::Duration;

use tokio::time::timeout;

use super::{Attempt, Detail, Halt};
use crate::{
    detect::Observation,
    executor::request::UnmountSpec,
    table::{Mount, Table},
    worker::{
        WorkerError,
        protocol::{Flush, JobError, Remove, Site},
        spec::UnmountMode,
    },
};

/// A server that gives no sign of life for this long is taken to be dead.
pub(super) const SERVER_PATIENCE: Duration = Duration::from_secs(8);

impl Attempt {
    pub(super) async fn unpublish(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        // Each pass takes one mount, since another driver may have left several on the target.
        while self.effect.remaining != Some(0) {
            let look = |table: &Table| {
                let top = table.visible_at(&self.target).map(|entry| entry.mount.clone());
                (top, Site::in_table(table, &self.target))
            };
            let doubted = |table: &Table| self.mounts_in_doubt(spec, table);
            let (top, premise) = self.plan(Detail::Place, doubted, look).await?;
            let Some(mount) = top else {
                self.effect.remaining = Some(0);
                let absence = self.confirm_absence(premise).await;
                absence.inspect_err(|_| self.effect.remaining = None)?;
                self.await_teardown_briefly().await?;
                break;
            };
            let obstacle = if mount.is_served() { self.flush(&mount).await? } else { None };
            let how = UnmountMode { lazy: obstacle.is_some(), force: false };
            let warning = match obstacle.filter(|_| !mount.has_option(b"ro")) {
                Some(cause) => Some(self.warning_for(&mount, &cause).await?),
                None => None,
            };
            self.remove(mount.uid, UnmountSpec { how, ..spec }).await?;
            self.effect.detached = Some(self.effect.changed);
            warning.into_iter().for_each(|warning| self.warn_of_writes(warning));
        }
        self.report_on_disks(spec).await;
        let directory = Remove { path: self.target.clone(), takes_file: false };
        self.effect.changed |= self.send(directory).await?;
        Ok(())
    }

    /// Flushes a mount for as long as its server shows that it is alive. If that cannot be done, this gives
    /// the reason.
    async fn flush(&self, mount: &Mount) -> Result<Option<String>, Halt> {
        let is_read_only = mount.has_option(b"ro");
        let job = Flush { target: Site::of(mount), is_read_only, roots: self.roots() };
        Ok(Some(tokio::select! {
            biased;
            () = self.executor.0.prober.await_silence(mount, SERVER_PATIENCE) => {
                format!("its server has not answered for {SERVER_PATIENCE:?}")
            }
            flushed = self.workers.run(job, self.stopped()) => match flushed {
                Ok(()) => return Ok(None),
                Err(WorkerError::Job(JobError::Refused { message, .. })) => format!("the daemon {message}"),
                Err(error) => return Err(self.halt(error)),
            },
        }))
    }

    /// Words the warning for a mount that was not flushed. That can cost a read of mountinfo.
    async fn warning_for(&self, mount: &Mount, cause: &str) -> Result<String, Halt> {
        let in_full = |table: &Table| table.get(mount.uid).cloned();
        let in_full = self.look_afresh(Detail::Complete, |_| vec![mount.uid], in_full).await?;
        let mount = in_full.as_ref().unwrap_or(mount);
        let source = mount.source.as_ref().unwrap_or(&mount.target);
        let is_soft = mount.is_nfs() && mount.has_super_option(b"hard") == Some(false);
        let fate = if is_soft { ", and a soft mount soon gives them up" } else { "" };
        Ok(format!("writes to {source} may be unflushed: {cause}{fate}"))
    }

    fn warn_of_writes(&mut self, warning: String) {
        let seen = Observation::Unflushed { target: &self.target, warning: &warning };
        self.executor.0.engine.observe(&seen);
        self.warn(warning);
    }

    /// Another program's unmount may still be flushing the volume, or may be waiting for a dead server.
    pub(super) async fn await_teardown_briefly(&mut self) -> Result<(), Halt> {
        timeout(SERVER_PATIENCE, self.await_teardown()).await.unwrap_or_else(|_| {
            self.warn_of_writes(format!(
                "writes may be unflushed: an earlier unmount has not ended in {SERVER_PATIENCE:?}"
            ));
            Ok(())
        })
    }
}
