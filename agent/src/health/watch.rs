//! Takes the vitals of every disk, FUSE and SMB filesystem after each of the engine's regular checks, and
//! shows them to the detectors. It opens no mount, unless a detector suspects a server and asks for that.

use std::{io, time::Duration};

use foldhash::{HashMap, HashSet};

use super::{asker::Asker, prober::Prober};
use crate::{
    answers::Unchecked,
    detect::{Connection, Observation, ProbeState, Protocol},
    engine::Handle,
    errors::one_line,
    sys::fusectl::FuseControl,
    table::{Dev, Mount, Table},
    vitals::{Condition, Doubt},
    worker::{Pool, protocol::FindRpcWaiters},
};

const SEARCH_PATIENCE: Duration = Duration::from_secs(10);

pub fn start_watching(engine: &Handle, prober: &Prober, workers: &Pool) {
    let asker = prober.asker.clone();
    tokio::spawn(expose_old_nfs_outages(engine.clone(), asker.clone(), workers.clone()));
    let mut watch =
        Watch { engine: engine.clone(), asker, fuse: None, smb_replies: HashMap::default() };
    tokio::spawn(async move {
        loop {
            watch.engine.next_check().await;
            watch.look();
        }
    });
}

struct Watch {
    engine: Handle,
    asker: Asker,
    /// Opening fusectl could load the FUSE module, so it is not tried until there is a FUSE mount.
    fuse: Option<Option<FuseControl>>,
    /// The mark of each SMB server's latest reply, as of the previous look.
    smb_replies: HashMap<Dev, u64>,
}

impl Watch {
    fn look(&mut self) {
        let mounts: Vec<_> =
            self.engine.last_table(|table| table.watched().map(|it| it.mount.clone()).collect());
        let (mut conditions, mut connections, mut unchecked) = (Vec::new(), Vec::new(), Vec::new());
        for mount in &mounts {
            let condition = self.engine.vitals.condition(mount);
            let connection = self.connection(mount, &condition);
            let is_in_doubt = connection
                .as_ref()
                .is_some_and(|it| it.waiting > 0 && it.probe == ProbeState::Idle);
            let obstacle = is_in_doubt.then(|| self.asker.obstacle(mount.dev)).flatten();
            let obstacle =
                obstacle.map(|reason| format!("requests wait for its server, but {reason}"));
            let doubt =
                condition.doubt.filter(|it| matches!(it, Doubt::NotUnderstood | Doubt::NoSysfs));
            let reason = obstacle.or(doubt.map(|doubt| doubt.to_string()));
            unchecked.extend(reason.map(|reason| (reason, mount.target.clone())));
            connections.extend(connection);
            conditions.push(condition);
        }
        let is_connected = |dev: &Dev| connections.iter().any(|it: &Connection| it.dev == *dev);
        self.smb_replies.retain(|dev, _| is_connected(dev));
        self.asker.forget_unmounted(is_connected);
        self.engine.report_unchecked(Unchecked::grouped(unchecked));
        self.engine.observe(&Observation::Filesystems(&conditions));
        for dev in self.engine.observe(&Observation::Connections(&connections)) {
            self.asker.nudge(dev);
        }
    }

    fn connection(&mut self, mount: &Mount, condition: &Condition) -> Option<Connection> {
        let dev = mount.dev;
        if mount.is_fuse() {
            let waiting = self.fuse_control()?.waiting(dev.major, dev.minor)?;
            return Some(Connection {
                dev,
                protocol: Protocol::Fuse,
                waiting,
                probe: self.asker.probe_state(dev),
            });
        }
        let (smb, probe) = (condition.signs.as_ref()?.connection?, self.asker.probe_state(dev));
        // A server that has just sent something is alive, however many requests it still owes.
        let has_replied =
            self.smb_replies.insert(dev, smb.last_reply).is_some_and(|it| it != smb.last_reply);
        let waiting =
            if smb.is_up && has_replied { 0 } else { smb.in_flight.max((!smb.is_up).into()) };
        Some(Connection { dev, protocol: Protocol::Smb, waiting, probe })
    }

    fn fuse_control(&mut self) -> Option<&FuseControl> {
        let report = |error: &io::Error| {
            let reason = format!("cannot open fusectl: {}", one_line(error));
            self.engine.report_feature_off("fuse", reason, remedy_for(error));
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
async fn expose_old_nfs_outages(engine: Handle, asker: Asker, workers: Pool) {
    let nfs = |table: &Table| table.served().filter(|it| it.is_nfs()).map(|it| it.dev).collect();
    let filesystems: HashSet<Dev> = engine.last_table(nfs);
    if !filesystems.is_empty()
        && matches!(workers.run_for(FindRpcWaiters, SEARCH_PATIENCE).await, Ok(true))
    {
        filesystems.into_iter().for_each(|dev| asker.nudge(dev));
    }
}
