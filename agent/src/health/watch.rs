//! Looks for the dead servers that no eBPF probe would report.

use std::{collections::HashSet, io, time::Duration};

use super::Prober;
use crate::{
    detect::{FuseConnection, Observation},
    engine::Handle,
    errors::one_line,
    sys::fusectl::FuseControl,
    table::{Dev, Mount},
    worker::{Pool, protocol::FindRpcWaiters},
};

const SEARCH_PATIENCE: Duration = Duration::from_secs(10);

/// Starts the tasks that watch FUSE and NFS servers.
pub fn watch_servers(engine: &Handle, prober: &Prober, workers: &Pool) {
    tokio::spawn(watch_fuse(engine.clone(), prober.clone()));
    tokio::spawn(expose_old_nfs_outages(engine.clone(), prober.clone(), workers.clone()));
}

fn served_filesystems(engine: &Handle, is_wanted: fn(&Mount) -> bool) -> HashSet<Dev> {
    engine.last_table(|table| table.served().filter(|it| is_wanted(it)).map(|it| it.dev).collect())
}

/// Shows the detectors the state of each FUSE connection, after each of the engine's regular checks.
async fn watch_fuse(engine: Handle, prober: Prober) {
    // Opening fusectl could load the FUSE module, so it waits until there is a FUSE mount.
    while served_filesystems(&engine, Mount::is_fuse).is_empty() {
        engine.next_check().await;
    }
    let control = match FuseControl::open() {
        Ok(control) => control,
        Err(error) => {
            let reason = format!("cannot open fusectl: {}", one_line(&error));
            return engine.report_feature_off("fuse", reason, remedy_for(&error));
        }
    };
    loop {
        let look_at = |dev: Dev| {
            let (waiting, probing_since) =
                (control.waiting(dev.major, dev.minor)?, prober.probing_since(dev));
            Some(FuseConnection { dev, waiting, probing_since })
        };
        let connections: Vec<FuseConnection> =
            served_filesystems(&engine, Mount::is_fuse).into_iter().filter_map(look_at).collect();
        for dev in engine.observe(&Observation::FuseConnections(&connections)) {
            prober.nudge(dev);
        }
        engine.next_check().await;
    }
}

fn remedy_for(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied if rustix::process::geteuid().is_root() => {
            "give the daemon CAP_SYS_ADMIN, outside any user namespace, as a privileged container does"
        }
        io::ErrorKind::PermissionDenied => "run as root",
        _ => "use Linux 5.2 or later, with the filesystem type fusectl",
    }
}

/// An RPC that was sent before the eBPF probes were attached stays unseen until it times out, minutes
/// later. So if any thread is waiting for an RPC at the start, each NFS filesystem is sent a new one.
async fn expose_old_nfs_outages(engine: Handle, prober: Prober, workers: Pool) {
    let filesystems = served_filesystems(&engine, Mount::is_nfs);
    if !filesystems.is_empty()
        && matches!(workers.run_for(FindRpcWaiters, SEARCH_PATIENCE).await, Ok(true))
    {
        filesystems.into_iter().for_each(|dev| prober.nudge(dev));
    }
}
