//! The daemon's place on its host: which namespace it is in, and what it owes to systemd.

use std::{fs::File, path::Path, time::Duration};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use sd_notify::NotifyState;

use crate::{
    engine::Handle,
    event::Text,
    sys::{self, procfs::Procfs},
    table::Table,
};

/// Moves this process into a mount namespace. The kernel allows that only before any thread exists.
pub fn enter_namespace(path: &Path) -> Result<()> {
    let namespace = File::open(path)
        .with_context(|| format!("cannot open the mount namespace {}", path.display()))?;
    sys::process::prepare_to_leave_namespace().context("cannot open /proc")?;
    setns(namespace, CloneFlags::CLONE_NEWNS).with_context(|| {
        format!(
            "cannot enter {}: it must be a mount namespace, and entering one needs CAP_SYS_ADMIN and \
             CAP_SYS_CHROOT",
            path.display()
        )
    })
}

/// Warns if the executor's mounts would never reach the host. That happens when a container, or the
/// sandboxing of a systemd unit, has given the daemon a mount namespace of its own.
pub fn warn_if_apart(engine: &Handle, procfs: &Procfs, roots: &[Text]) {
    // A plain user can neither see which namespace is the host's, nor mount in it.
    let is_hosts = procfs.namespace(1, "mnt").is_ok_and(|hosts| hosts == engine.coverage.home_ns);
    if is_hosts || !rustix::process::geteuid().is_root() {
        return;
    }
    // Only a peer of the host's mount passes new mounts back. A slave only receives them.
    let passes_back = |root: &Text, table: &Table| {
        table.containing(root).is_some_and(|entry| {
            entry.mount.peer_group().is_some() && entry.mount.followed_groups().next().is_none()
        })
    };
    if let Some(root) = engine.last_table(|table| roots.iter().find(|it| !passes_back(it, table))) {
        let reason = format!(
            "mounts under {root} cannot reach the host, because the daemon is in a mount namespace of its own"
        );
        tracing::warn!("{reason}");
        let remedy = "pass --mount-ns /proc/1/ns/mnt, or take sandboxing such as PrivateTmp and \
                      ProtectSystem out of the unit";
        engine.report_feature_off("host_mounts", reason, remedy);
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
