//! Keeps the executor from saying "mounted" of a filesystem that is known not to work.

use mountscope_model::{event::FindingKind, options::Switches, table::Mount};
use mountscope_worker::spec::MountSpec;

use super::{Attempt, Halt};
use crate::Failure;

impl Attempt {
    /// Says why the filesystem of `mount` is of no use to this request, if a passive check shows that.
    fn why_unusable(&self, mount: &Mount, flags: Switches) -> Option<String> {
        let verdict = self.checker().known_fault(mount)?;
        let state = match verdict.faults.first()?.kind() {
            FindingKind::Failed => "has failed",
            FindingKind::Disconnected => "is dead",
            FindingKind::ReadOnly if !flags.asks_for_read_only() => "cannot be written to",
            _ => return None,
        };
        Some(format!("{state} ({})", verdict.detail()?))
    }

    /// Warns of a fault that is no reason to refuse, such as a stall, which can pass by itself.
    pub(super) fn warn_of_fault(&mut self, mount: &Mount) {
        if let Some(problem) =
            self.checker().known_fault(mount).and_then(|verdict| verdict.detail())
        {
            self.warn(format!("{} is mounted, but {problem}", self.target));
        }
    }

    /// Fails if the local filesystem that is on the target already does not work. One with a server is
    /// left to the health check, which comes after it has been compared with the request.
    pub(super) fn refuse_if_failed(&self, present: &Mount, spec: &MountSpec) -> Result<(), Halt> {
        let Some(problem) = self.why_unusable(present, spec.flags).filter(|_| !present.is_remote())
        else {
            return Ok(());
        };
        let message = format!("{} holds a mount that {problem}, so unmount it first", self.target);
        Err(Failure::occupied(message).into())
    }

    /// Fails if a remount says `rw` of a filesystem that an error has stopped. Before Linux 6.15, ext4
    /// accepts that and goes on printing `rw`.
    pub(super) fn refuse_if_unwritable(&self, mount: &Mount, flags: Switches) -> Result<(), Halt> {
        let Some(problem) = self.why_unusable(mount, flags).filter(|_| flags.insists_on_writing())
        else {
            return Ok(());
        };
        let message = format!(
            "{} is still read-only, because its filesystem {problem}, which no remount can undo",
            self.target
        );
        Err(Failure::occupied(message).into())
    }

    /// Fails if the request is a bind whose source does not work.
    pub(super) fn refuse_if_source_failed(&self, spec: &MountSpec) -> Result<(), Halt> {
        let Some(source) = spec.bind_source() else { return Ok(()) };
        let origin =
            self.engine().last_table(|table| Some(table.containing(source)?.mount.clone()));
        let Some(problem) = origin.and_then(|origin| self.why_unusable(&origin, spec.flags)) else {
            return Ok(());
        };
        Err(Failure::occupied(format!(
            "nothing was mounted, because the source {source} {problem}"
        ))
        .into())
    }

    /// Fails if a new mount of a filesystem does not work. The kernel hands out a failed filesystem for as
    /// long as anything else keeps it alive.
    pub(super) fn refuse_if_new_failed(&self, new: &Mount, spec: &MountSpec) -> Result<(), Halt> {
        let Some(problem) = spec.filesystem().and_then(|_| self.why_unusable(new, spec.flags))
        else {
            return Ok(());
        };
        let message = format!(
            "{} was not mounted: its filesystem {problem}, and stays so until all its mounts have gone, \
             which `mountscope doctor` lists",
            self.target
        );
        Err(Failure::occupied(message).into())
    }
}
