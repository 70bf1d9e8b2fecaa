//! Keeps the executor from saying "mounted" of a filesystem that is known not to work.

use super::{Attempt, Halt};
use crate::{
    event::Health,
    executor::Failure,
    table::Mount,
    worker::{
        protocol::{Site, Unmount},
        spec::{MountSpec, UnmountMode},
    },
};

impl Attempt {
    /// Says why the filesystem of `mount` is of no use to this request, if its vitals show that.
    fn why_unusable(&self, mount: &Mount, spec: &MountSpec) -> Option<String> {
        let verdict = self.executor.0.prober.known_trouble(mount)?;
        let state = match verdict.health {
            Health::Failed => "has failed",
            Health::Disconnected => "is dead",
            Health::ReadOnly if !spec.flags.asks_for_read_only() => "cannot be written to",
            _ => return None,
        };
        Some(format!("{state} ({})", verdict.detail))
    }

    /// Warns of trouble that is no reason to refuse, such as a stall, which can pass by itself.
    pub(super) fn warn_of_trouble(&mut self, mount: &Mount) {
        if let Some(verdict) = self.executor.0.prober.known_trouble(mount) {
            self.warn(format!("{} is mounted, but {}", self.target, verdict.detail));
        }
    }

    /// Fails if the local filesystem that is on the target already does not work. One with a server is
    /// left to the health probe, which comes after it has been compared with the request.
    pub(super) fn refuse_if_failed(&self, present: &Mount, spec: &MountSpec) -> Result<(), Halt> {
        let Some(problem) = self.why_unusable(present, spec).filter(|_| !present.is_served())
        else {
            return Ok(());
        };
        let message = format!("{} holds a mount that {problem}, so unmount it first", self.target);
        Err(Failure::occupied(message).into())
    }

    /// Fails if the request is a bind whose source does not work.
    pub(super) fn refuse_if_source_failed(&self, spec: &MountSpec) -> Result<(), Halt> {
        let Some(source) = spec.bind_source() else { return Ok(()) };
        let origin = self
            .executor
            .0
            .engine
            .last_table(|table| Some(table.containing(source)?.mount.clone()));
        let Some(problem) = origin.and_then(|origin| self.why_unusable(&origin, spec)) else {
            return Ok(());
        };
        Err(Failure::occupied(format!(
            "nothing was mounted, because the source {source} {problem}"
        ))
        .into())
    }

    /// Takes a new mount of a filesystem away again, and fails, if that does not work. The kernel hands out
    /// a failed filesystem for as long as anything else keeps it alive.
    pub(super) async fn undo_if_failed(
        &mut self,
        new: &Mount,
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        let Some(problem) = spec.filesystem().and_then(|_| self.why_unusable(new, spec)) else {
            return Ok(());
        };
        let job = Unmount {
            target: Site::of(new),
            how: UnmountMode { lazy: true, force: false },
            is_served: new.is_served(),
            may_tear_down: true,
            flush: Vec::new(),
            roots: self.roots(),
        };
        self.effect.changed = self.send_anyway(job).await.is_err();
        let outcome = if self.effect.changed {
            "has a mount that could not be removed"
        } else {
            "was not mounted"
        };
        let message = format!(
            "{} {outcome}: its filesystem {problem}, and stays so until all its mounts have gone, which \
             `mountscope doctor` lists",
            self.target
        );
        Err(Failure::occupied(message).into())
    }
}
