//! The daemon's place on its host: which namespace it is in, and what it owes to systemd.

use std::{fs::File, path::Path, time::Duration};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use sd_notify::NotifyState;

use crate::{
    engine::{Engine, Handle},
    event::Text,
};

/// Call it before any thread exists.
pub fn enter_namespace(path: &Path) -> Result<()> {
    let namespace = File::open(path)
        .with_context(|| format!("cannot open the mount namespace {}", path.display()))?;
    setns(namespace, CloneFlags::CLONE_NEWNS).with_context(|| {
        format!(
            "cannot enter {}: it must be a mount namespace, and this needs root",
            path.display()
        )
    })
}

/// A unit's sandboxing, or a container, gives the daemon a namespace that nobody asked for.
pub fn warn_if_apart(engine: &mut Engine, roots: &[Text]) {
    if engine.mountinfo.procfs.namespace(1, "mnt").is_ok_and(|hosts| hosts == engine.home_ns) {
        return;
    }
    // Only a peer of the host's mount passes new mounts back. A slave only receives them.
    let passes_back = |root: &Text| {
        engine.table().containing(root).is_some_and(|entry| {
            entry.mount.peer_group().is_some() && entry.mount.followed_groups().next().is_none()
        })
    };
    if let Some(root) = roots.iter().find(|root| !passes_back(root)) {
        let reason = format!(
            "mounts under {root} cannot reach the host, because the daemon is in a mount namespace of its own"
        );
        tracing::warn!("{reason}");
        engine.features.off("host_mounts", reason, "pass --mount-ns /proc/1/ns/mnt, or take sandboxing such as PrivateTmp and ProtectSystem out of the unit");
    }
}

/// Tells systemd that the daemon is ready, and from then on that its loop turns.
pub async fn report_to_systemd(engine: Handle) {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    loop {
        if engine.is_turning().await {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep((deadline / 3).max(Duration::from_millis(10))).await;
    }
}
