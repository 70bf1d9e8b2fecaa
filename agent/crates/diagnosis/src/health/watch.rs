//! Makes a passive check of every disk, FUSE and SMB filesystem after each of the engine's regular checks, and
//! shows the results to the detectors. It opens no mount, unless a detector suspects a server and asks for that.

use std::{io, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_engine::{
    Handle,
    detect::{CheckState, Observation, Protocol, ServerConnection},
    passive_checks::{Condition, UnknownReason},
};
use mountscope_model::{
    answers::Unchecked,
    errors::one_line,
    table::{Dev, Mount, Table},
};
use mountscope_sys::fusectl::FuseControl;
use mountscope_worker::{Pool, protocol::FindRpcWaiters};

use super::{checker::HealthChecker, statfs::StatfsCaller};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);

pub fn start_watching(engine: &Handle, checker: &HealthChecker, workers: &Pool) {
    let statfs = checker.statfs.clone();
    tokio::spawn(expose_old_nfs_outages(engine.clone(), statfs.clone(), workers.clone()));
    tokio::spawn(checker.writes.clone().keep_watching());
    let mut watch =
        Watch { engine: engine.clone(), statfs, fuse: None, smb_replies: HashMap::default() };
    let mut checks = engine.alerts().regular_checks();
    tokio::spawn(async move {
        while checks.changed().await.is_ok() {
            watch.check_all();
        }
    });
}

struct Watch {
    engine: Handle,
    statfs: StatfsCaller,
    /// Opening fusectl could load the FUSE module, so it is not tried until there is a FUSE mount.
    fuse: Option<Option<FuseControl>>,
    /// The mark of each SMB server's latest reply, as of the previous check.
    smb_replies: HashMap<Dev, u64>,
}

impl Watch {
    fn check_all(&mut self) {
        let mounts: Vec<_> = self
            .engine
            .last_table(|table| table.watched().map(|entry| entry.mount.clone()).collect());
        let mut conditions = Vec::new();
        let mut connections = Vec::new();
        let mut unchecked = Vec::new();
        for mount in &mounts {
            let condition = self.engine.passive_checks().condition(mount);
            let connection = self.connection(mount, &condition);
            let is_unanswered = connection.as_ref().is_some_and(|connection| {
                connection.waiting > 0 && connection.health_check == CheckState::Idle
            });
            let obstacle = is_unanswered.then(|| self.statfs.obstacle(mount.dev)).flatten();
            let obstacle =
                obstacle.map(|reason| format!("requests wait for its server, but {reason}"));
            let unknown_reason = condition.unknown_reason.filter(|reason| {
                matches!(reason, UnknownReason::NotUnderstood | UnknownReason::NoSysfs)
            });
            let reason =
                obstacle.or(unknown_reason.map(|unknown_reason| unknown_reason.to_string()));
            unchecked.extend(reason.map(|reason| (reason, mount.target.clone())));
            connections.extend(connection);
            conditions.push(condition);
        }
        let is_connected = |dev: &Dev| {
            connections.iter().any(|connection: &ServerConnection| connection.dev == *dev)
        };
        self.smb_replies.retain(|dev, _| is_connected(dev));
        self.statfs.forget_unmounted(is_connected);
        self.engine.alerts().report_unchecked(Unchecked::grouped(unchecked));
        self.engine.alerts().observe(&Observation::Filesystems(&conditions));
        for dev in self.engine.alerts().observe(&Observation::Connections(&connections)) {
            self.statfs.check_in_background(dev);
        }
    }

    fn connection(&mut self, mount: &Mount, condition: &Condition) -> Option<ServerConnection> {
        let dev = mount.dev;
        if mount.is_fuse() {
            let waiting = self.fuse_control()?.waiting(dev.major, dev.minor)?;
            return Some(ServerConnection {
                dev,
                protocol: Protocol::Fuse,
                waiting,
                health_check: self.statfs.check_state(dev),
            });
        }
        let smb = condition.superblock_state.as_ref()?.connection?;
        let health_check = self.statfs.check_state(dev);
        // A server that has just sent something is alive, however many requests it still owes.
        let has_replied = self
            .smb_replies
            .insert(dev, smb.last_reply)
            .is_some_and(|previous| previous != smb.last_reply);
        let waiting =
            if smb.is_up && has_replied { 0 } else { smb.in_flight.max((!smb.is_up).into()) };
        Some(ServerConnection { dev, protocol: Protocol::Smb, waiting, health_check })
    }

    fn fuse_control(&mut self) -> Option<&FuseControl> {
        let report = |error: &io::Error| {
            let reason = format!("cannot open fusectl: {}", one_line(error));
            self.engine.features().off("fuse", reason, remedy_for(error));
        };
        self.fuse.get_or_insert_with(|| FuseControl::open().inspect_err(report).ok()).as_ref()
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
async fn expose_old_nfs_outages(engine: Handle, statfs: StatfsCaller, workers: Pool) {
    let nfs = |table: &Table| {
        table.remote().filter(|mount| mount.is_nfs()).map(|mount| mount.dev).collect()
    };
    let filesystems: HashSet<Dev> = engine.last_table(nfs);
    if !filesystems.is_empty()
        && matches!(workers.run_for(FindRpcWaiters, SEARCH_TIMEOUT).await, Ok(true))
    {
        filesystems.into_iter().for_each(|dev| statfs.check_in_background(dev));
    }
}
