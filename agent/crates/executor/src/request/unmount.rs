//! Checks a request for an unmount.

use mountscope_model::{requests::UnmountBody, table::Uid};
use mountscope_worker::spec::UnmountMode;

use super::{Action, Request, Timing, UnmountSpec, require};
use crate::{Failure, roots::Roots};

impl Request {
    /// Checks a request for an unmount.
    pub fn unmount(body: UnmountBody, roots: &Roots) -> Result<(Self, Timing), Failure> {
        let only = body.mount_uid.map(|uid| uid.parse().map(Uid)).transpose().map_err(|_| {
            Failure::malformed("mount_uid must be a mount's uid, which is a number")
        })?;
        let how = UnmountMode { lazy: body.lazy == Some(true), force: body.force == Some(true) };
        let recursive = body.recursive == Some(true);
        let remove = body.remove == Some(true);
        require(
            !(recursive && how.lazy),
            "recursive and lazy cannot be combined: lazy alone detaches the whole tree",
        )?;
        let action =
            Action::Unmount(UnmountSpec { only, how, recursive, remove, is_unpublish: false });
        let timing = Timing::new(body.timeout_ms, body.retry_for_ms)?;
        Ok((Self::new(&body.target, body.volume, action, roots)?, timing))
    }
}
