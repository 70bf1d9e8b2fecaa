//! Gives the root of one of kubelet's volumes the mode that its `mountPermissions` asks for.

use std::os::fd::OwnedFd;

use rustix::fs::{self, Mode};

use crate::jobs::{errors::cannot, lookup::paths};

/// Gives the root of a new mount this mode, and returns a warning if the server refuses. That is no
/// failure, since an export that squashes root always refuses, and its volume is of use all the same.
pub fn set_permissions(root: &OwnedFd, mode: u32) -> Option<String> {
    let wanted = Mode::from_raw_mode(mode);
    let is_set = fs::fstat(root).is_ok_and(|status| Mode::from_raw_mode(status.st_mode) == wanted);
    if is_set {
        return None;
    }
    let errno = fs::chmod(paths::pinned(root), wanted).err()?;
    let doing = format!("give its root the mode {mode:04o} that mountPermissions asks for");
    Some(format!("the daemon {}", cannot(doing)(errno)))
}
