//! The daemon's place on its host: which namespace it is in, and what it owes to systemd.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use mountscope_engine::Handle;
use mountscope_model::{event::Text, table::Table};
use mountscope_sys::{self as sys, procfs::Procfs};
use mountscope_worker::cgroup::Placement;
use nix::sched::{CloneFlags, setns};
use sd_notify::NotifyState;
use tokio::sync::watch;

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

/// Fails unless this namespace has that directory. kubelet would never find a plugin under a mistyped one.
pub fn require_kubelet_root(root: &Text) -> Result<()> {
    let advice =
        || format!("cannot use {root} as --kubelet-root, which must be kubelet's --root-dir");
    let found = fs::metadata(OsStr::from_bytes(root)).with_context(advice)?;
    ensure!(found.is_dir(), "{}: it is not a directory", advice());
    Ok(())
}

/// Warns if the executor's mounts would never reach the host. That happens when a container, or the
/// sandboxing of a systemd unit, has given the daemon a mount namespace of its own.
pub fn warn_if_mounts_cannot_reach_host(engine: &Handle, procfs: &Procfs, roots: &[Text]) {
    // A plain user can neither see which namespace is the host's, nor mount in it.
    let is_hosts = procfs.namespace(1, "mnt").is_ok_and(|hosts| hosts == engine.coverage().home_ns);
    if is_hosts || !rustix::process::geteuid().is_root() {
        return;
    }
    // Only a peer of the host's mount passes new mounts back. A slave only receives them.
    let passes_back = |root: &Text, table: &Table| {
        table.containing(root).is_some_and(|entry| {
            entry.mount.peer_group().is_some() && entry.mount.master_groups().next().is_none()
        })
    };
    if let Some(root) =
        engine.last_table(|table| roots.iter().find(|root| !passes_back(root, table)))
    {
        let reason = format!(
            "mounts under {root} cannot reach the host, because the daemon is in a mount namespace of its own"
        );
        tracing::warn!("{reason}");
        let remedy = "pass --mount-ns /proc/1/ns/mnt, or take sandboxing such as PrivateTmp and \
                      ProtectSystem out of the unit";
        engine.features().off("host_mounts", reason, remedy);
    }
}

/// Shows in `status` whether workers get out of the daemon's cgroup.
pub async fn report_worker_cgroup(engine: Handle, mut placements: watch::Receiver<Placement>) {
    const FEATURE: &str = "worker_cgroup";
    while placements.changed().await.is_ok() {
        let placement = placements.borrow_and_update().clone();
        match placement {
            Placement::Moved => engine.features().on(FEATURE),
            Placement::NothingToLeave => engine.features().withdraw(FEATURE),
            Placement::Failed(error) => engine.features().off(
                FEATURE,
                format!(
                    "workers, and the servers that helpers start, stay in the daemon's cgroup and are \
                     killed with it, because {error}"
                ),
                "run the daemon as root with the host's /sys/fs/cgroup writable; in a container, share \
                 the host's pids and pass --mount-ns /proc/1/ns/mnt",
            ),
        }
    }
}

/// Tells systemd that the daemon is ready, and from then on that its event loop is running.
pub async fn report_to_systemd(engine: Handle) {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    loop {
        if engine.is_running().await {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep((deadline / 3).max(Duration::from_millis(10))).await;
    }
}
