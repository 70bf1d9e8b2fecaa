//! A request that has been checked. The modules here make one from what a caller sends.

mod mount;
pub mod publish;
mod unmount;

use std::time::Duration;

use mountscope_model::{
    event::{OperationKind, Text},
    table::{Uid, path},
};
use mountscope_worker::spec::{MountSpec, Mountable, RemountSpec, UnmountMode};

use super::{Failure, roots::Roots};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_NAME_BYTES: usize = 255;

/// A request that has been checked. Equal requests share one operation, and one backoff.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Request {
    pub target: Text,
    pub volume: Option<Text>,
    pub action: Action,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Action {
    Mount(MountSpec),
    Remount(RemountSpec),
    Unmount(UnmountSpec),
    /// Work that is not the executor's own, and only takes its turn on the target. No two have the same number.
    Fix(u64),
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct UnmountSpec {
    /// The request's `mount_uid`: if it is given, no other mount may be removed.
    pub only: Option<Uid>,
    pub how: UnmountMode,
    pub recursive: bool,
    pub remove: bool,
    /// Whether kubelet has asked for it.
    pub is_unpublish: bool,
}

impl UnmountSpec {
    /// Whether this unmount may go ahead of the operations that hang in its filesystem. A lazy or
    /// forced one may, because that is how a hung filesystem is removed.
    pub fn may_overtake(self) -> bool {
        self.how.lazy || self.how.force
    }
}

/// How long one caller is willing to wait.
#[derive(Clone, Copy)]
pub struct Timing {
    pub timeout: Duration,
    pub retry_for: Duration,
}

impl Timing {
    pub fn new(timeout_ms: Option<u64>, retry_for_ms: Option<u64>) -> Result<Self, Failure> {
        let timeout = timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        if timeout.is_zero() || timeout > MAX_TIMEOUT {
            return Err(Failure::malformed(format!(
                "timeout_ms must be from 1 to {}",
                MAX_TIMEOUT.as_millis()
            )));
        }
        Ok(Self {
            timeout,
            retry_for: Duration::from_millis(retry_for_ms.unwrap_or(0)).min(timeout),
        })
    }
}

impl Request {
    /// A copy without its secrets, for whatever outlives the operation.
    pub fn redacted(&self) -> Self {
        let mut request = self.clone();
        match &mut request.action {
            Action::Mount(MountSpec { what: Mountable::Filesystem(what), .. })
            | Action::Remount(RemountSpec { filesystem: Some(what), .. }) => what.redact(),
            _ => {}
        }
        request
    }

    pub fn kind(&self) -> OperationKind {
        match self.action {
            Action::Mount(_) | Action::Remount(_) => OperationKind::Mount,
            Action::Unmount(_) => OperationKind::Unmount,
            Action::Fix(_) => OperationKind::Fix,
        }
    }

    /// The paths that the request reads from, on which earlier operations must finish first. The
    /// list begins with those of [`MountSpec::sources`], in the same order.
    pub fn sources(&self) -> Vec<Text> {
        let Action::Mount(spec) = &self.action else { return Vec::new() };
        let mut sources = spec.sources();
        if let Mountable::Filesystem(what) = &spec.what
            && !what.fs_type().needs_no_helper()
        {
            // This may be an image file, or a directory that a helper shows.
            sources.extend(path::normalize(&what.source));
        }
        sources
    }

    /// Whether it publishes or unpublishes one of kubelet's volumes.
    pub fn is_from_kubelet(&self) -> bool {
        match &self.action {
            Action::Mount(spec) => spec.publication.is_some(),
            Action::Remount(_) | Action::Fix(_) => false,
            Action::Unmount(spec) => spec.is_unpublish,
        }
    }

    /// The volume on which it takes turns with other requests. kubelet's volumes are mounted afresh for
    /// each pod, so their requests need no turns unless only one pod may have the volume.
    pub fn locked_volume(&self) -> Option<&Text> {
        let is_exclusive = matches!(
            &self.action,
            Action::Mount(MountSpec { publication: Some(publication), .. }) if publication.is_exclusive
        );
        self.volume.as_ref().filter(|_| is_exclusive || !self.is_from_kubelet())
    }

    pub fn may_overtake(&self) -> bool {
        matches!(&self.action, Action::Unmount(spec) if spec.may_overtake())
    }

    fn new(
        target: &[u8],
        volume: Option<Text>,
        action: Action,
        roots: &Roots,
    ) -> Result<Self, Failure> {
        require(
            volume.as_ref().is_none_or(|volume| volume.len() <= MAX_NAME_BYTES),
            "a volume's name can be 255 bytes long at most",
        )?;
        Ok(Self {
            target: roots.confine(target)?,
            volume: volume.filter(|volume| !volume.is_empty()),
            action,
        })
    }
}

fn require(condition: bool, otherwise: &str) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::malformed(otherwise)) }
}
