//! What is different for kubelet when a target already holds the volume, or another target does.
//!
//! kubelet never unmounts a volume in order to fix it, so a stale mount is replaced here.

use mountscope_diagnosis::health::{Fault, Reply};
use mountscope_model::table::{Mount, Table};
use mountscope_worker::{
    WorkerError,
    protocol::{JobError, Reason},
    spec::{MountSpec, UnmountMode},
};
use rustix::io::Errno;

use super::{Attempt, Halt, unpublish::SERVER_TIMEOUT};
use crate::{Failure, FailureKind, request::UnmountSpec};

impl Attempt {
    /// Passes if the server of a published volume answers. A stale mount is detached, and the attempt
    /// starts over.
    pub(super) async fn confirm_alive(&mut self, present: &Mount) -> Result<(), Halt> {
        let reply = tokio::select! {
            biased;
            () = self.stopped() => return Err(self.halt(WorkerError::Stopped)),
            reply = self.checker().ask_for(present, SERVER_TIMEOUT) => reply,
        };
        let cause = match reply {
            Reply::Alive(_) => return Ok(()),
            Reply::Dead(Fault::Stale, _) => return self.detach_stale(present).await,
            Reply::WorkerDied => return Err(self.halt(WorkerError::Died)),
            Reply::Silent => format!("the server has not answered for {SERVER_TIMEOUT:?}"),
            Reply::TooLate => "the server could not be asked in time".to_owned(),
            Reply::Dead(_, cause) | Reply::Inconclusive(cause) | Reply::NoWorker(cause) => cause,
        };
        let message = format!("the volume is mounted, but may not work: {cause}");
        let reason = Reason::Errno(Errno::TIMEDOUT.raw_os_error());
        Err(Failure::from(JobError::Refused { reason, message }).into())
    }

    async fn detach_stale(&mut self, stale: &Mount) -> Result<(), Halt> {
        let how = UnmountMode::LAZY;
        let spec = UnmountSpec { how, is_unpublish: true, ..UnmountSpec::default() };
        self.remove(stale.uid, spec).await?;
        self.effect.remaining = None;
        self.effect.mount = None;
        self.has_replaced_stale = true;
        self.warn("its mount was stale, so restart any container that still has that".to_owned());
        Err(Halt::StartOver("the server calls each new mount of that directory stale"))
    }

    /// Gives the refusal for a volume that only one pod may have, if another target has it.
    pub(super) fn held_elsewhere(&self, spec: &MountSpec, table: &Table) -> Option<Failure> {
        let volume =
            &spec.publication.as_ref().filter(|publication| publication.is_exclusive)?.volume;
        let other = self.executor.records().target_of_volume(volume, table)?;
        let message = format!("only one pod may have this volume, and it is mounted on {other}");
        Some(Failure::new(FailureKind::HeldElsewhere, message))
    }
}
