//! What an unmount says of the writes that outlive it. Dirty pages keep a network filesystem alive after its
//! last mount has gone, and the kernel sends them whenever it can.

use mountscope_diagnosis::health::SILENCE_TIMEOUT;
use mountscope_model::{
    event::Monotonic,
    table::{Dev, Mount},
};
use mountscope_worker::{protocol::FlushFailure, spec::UnmountMode};

use super::{Attempt, Halt};
use crate::{Failure, FailureKind, request::UnmountSpec};

fn unflushed_warning(name: &dyn std::fmt::Display) -> String {
    format!(
        "{name} still has unflushed writes, which the kernel sends when it can: do not restart this node or \
         use those files elsewhere while `mountscope doctor` names its server"
    )
}

impl Attempt {
    /// Tells the caller of the writes that the servers of the `removed` mounts have not taken. The record
    /// of such a mount stays, since only that can tell a restarted daemon where it was.
    pub(super) fn report_on_writes(
        &mut self,
        removed: &[Mount],
        failures: &[FlushFailure],
        spec: UnmountSpec,
    ) {
        for mount in removed {
            let name = mount.source.as_ref().unwrap_or(&mount.target);
            let may_have_writes = mount.is_remote() && !spec.is_unpublish;
            let failure = failures.iter().find(|failure| failure.target == mount.target);
            if let Some(failure) = failure.filter(|_| may_have_writes) {
                self.warn(format!("writes to {name} may be lost: {}", failure.cause));
            } else if may_have_writes && self.checker().writes.has_unflushed(mount.dev) {
                self.warn(unflushed_warning(name));
                continue;
            }
            self.executor.records().forget_mounts([mount.uid]);
        }
    }

    /// An NFS filesystem whose last mount was on the target, and that still has unflushed writes.
    pub(super) fn detached_with_writes(&self) -> Option<Dev> {
        let engine = self.engine();
        let was_last_here = |mount: &Mount| {
            mount.is_nfs()
                && mount.target == self.target
                && engine.departure_of(mount.dev).is_some_and(|(last, _)| last.uid == mount.uid)
        };
        let mut filesystems = self.executor.records().detached_from(&self.target);
        let departed = engine.departures_since(Monotonic::ZERO);
        filesystems
            .extend(departed.iter().filter(|mount| was_last_here(mount)).map(|mount| mount.dev));
        filesystems.into_iter().find(|dev| {
            engine.last_table(|table| table.of_dev(*dev).next().is_none())
                && self.checker().writes.has_unflushed(*dev)
        })
    }

    /// Keeps a plain unmount from being done while the writes of the target's last mount wait for a dead
    /// server. If that server is alive, or the unmount is lazy or forced, there is only a warning.
    pub(super) async fn require_nothing_stranded(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        let Some(dev) = self.detached_with_writes() else { return Ok(()) };
        let writes = &self.checker().writes;
        if spec.how == UnmountMode::PLAIN
            && let Some(stranded) = writes.unflushed_among(&[dev], SILENCE_TIMEOUT).await.pop()
        {
            let message = format!(
                "{} is detached, but its NFS server {} has not taken its unflushed writes: bring that server \
                 back, and repeat the request",
                self.target,
                stranded.server.ip()
            );
            return Err(Failure::new(FailureKind::Deadline, message).into());
        }
        if self.effect.warning.is_none() && writes.has_unflushed(dev) {
            self.warn(unflushed_warning(&format_args!("what was mounted on {}", self.target)));
        }
        Ok(())
    }
}
