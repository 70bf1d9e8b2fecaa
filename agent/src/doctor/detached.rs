//! Finds the dead NFS servers that the kernel still waits for although their mounts have gone, as after a
//! lazy unmount. No mount is left to examine, so only a daemon's alert knows of them.

use super::report::{Finding, Kind};
use crate::{answers::OpenAlert, event::AlertKind, table::Entry};

const REMEDY: &str = "bring the server back, and do not restart this node before that";

/// `home` is the table, and `others` are the findings about filesystems that are mounted.
pub fn from_alerts(alerts: &[OpenAlert], home: &[Entry], others: &[Finding]) -> Vec<Finding> {
    // The mount that the alert is about may be one that only a container has.
    if others.iter().any(|it| it.kind == Kind::Unresponsive && it.targets.is_empty()) {
        return Vec::new();
    }
    let finding = |OpenAlert { alert, .. }: &OpenAlert| {
        let facts = Some(&alert.facts).filter(|_| alert.kind == AlertKind::NfsUnresponsive)?;
        let (server, targets) = (facts.server.as_ref()?, facts.targets.as_ref()?);
        let is_mounted =
            home.iter().any(|it| it.mount.is_nfs() && targets.contains(&it.mount.target));
        let message = format!(
            "the NFS server {server} does not answer. Nothing is mounted from it here, but the kernel \
             still has requests for it, which may be the unflushed writes of a detached mount"
        );
        (!is_mounted).then(|| Finding::new(Kind::Unresponsive, message, REMEDY))
    };
    alerts.iter().filter_map(finding).collect()
}
