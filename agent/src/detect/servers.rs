//! `fuse_unresponsive` and `smb_unresponsive`: requests wait for a server, and it does not answer our
//! own probe either.
//!
//! The number of waiting requests cannot tell a busy server from a hung one. So a connection that is
//! busy at two checks in a row gets a health probe, and the alert is raised if that goes unanswered.

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Connection, Context, Detector, MOST_NAMED, Observation, ProbeState, Protocol},
};
use crate::{
    event::{AlertKind, Facts, Level},
    table::{Dev, Mount, Table},
    units,
};

pub struct HungServers {
    protocol: Protocol,
    alerts: Alerts<Dev>,
    /// The connections that were in doubt at the last check. Each is probed if it still is after the
    /// time that is kept here.
    probe_after: HashMap<Dev, u64>,
    /// For each connection whose probes go unanswered or fail, since when they do.
    silent_since: HashMap<Dev, u64>,
}

impl HungServers {
    pub fn new(protocol: Protocol) -> Self {
        let kind = match protocol {
            Protocol::Fuse => AlertKind::FuseUnresponsive,
            Protocol::Smb => AlertKind::SmbUnresponsive,
        };
        let (probe_after, silent_since) = Default::default();
        Self { protocol, alerts: Alerts::new(kind, Level::Error), probe_after, silent_since }
    }
}

/// The SMB client gives up on a silent server by itself, and then fails each request. An error from a
/// FUSE server is an answer.
fn has_failed(connection: &Connection) -> bool {
    connection.probe == ProbeState::Failed && connection.protocol == Protocol::Smb
}

fn has_answered(connection: &Connection) -> bool {
    matches!(connection.probe, ProbeState::Idle | ProbeState::Failed) && !has_failed(connection)
}

impl Detector for HungServers {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let Observation::Connections(connections) = seen else { return };
        let (now, stuck_after) = (context.now.monotonic, context.settings.stuck_after);
        let connections = || connections.iter().filter(|it| it.protocol == self.protocol);
        let find = |dev: &Dev| connections().find(|connection| connection.dev == *dev);
        let is_in_doubt =
            |connection: &Connection| connection.waiting > 0 || has_failed(connection);
        self.alerts.clear_if(now, board, "it is no longer mounted", |dev, _| find(dev).is_none());
        let why = "its server has answered or exited";
        self.alerts.clear_if(now, board, why, |dev, _| find(dev).is_some_and(has_answered));
        self.probe_after.retain(|dev, _| find(dev).is_some_and(is_in_doubt));
        self.silent_since.retain(|dev, _| find(dev).is_some_and(|it| !has_answered(it)));

        for connection in connections().filter(|connection| is_in_doubt(connection)) {
            let (dev, probe_after) =
                (connection.dev, self.probe_after.entry(connection.dev).or_insert(now));
            let (since, others) = match connection.probe {
                ProbeState::Starting => continue,
                // One of the waiting requests is our probe.
                ProbeState::Waiting { since } => {
                    (Some(since), connection.waiting.saturating_sub(1))
                }
                ProbeState::Idle | ProbeState::Failed => {
                    if now > *probe_after {
                        // A server that is only busy will answer, and is then left alone for a while.
                        *probe_after = now + stuck_after;
                        board.wishes.health_probes.push(dev);
                    }
                    (has_failed(connection).then_some(now), connection.waiting)
                }
            };
            let Some(since) = since else { continue };
            let age = now.saturating_sub(*self.silent_since.entry(dev).or_insert(since));
            if age >= stuck_after {
                self.alerts
                    .raise(dev, now, board, || describe(connection, context.table, others, age));
                let targets = context.table.targets_of(dev, MOST_NAMED);
                self.alerts.amend(&dev, board, |it| {
                    (it.targets, it.waiting) = (Some(targets), Some(others))
                });
            }
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts.id_of(&mount.dev)
    }
}

fn describe(connection: &Connection, table: &Table, waiting: u32, age: u64) -> Finding {
    let targets = table.targets_of(connection.dev, MOST_NAMED);
    let place = targets.first().cloned().unwrap_or_default();
    // The source of an SMB mount is `//SERVER/SHARE`.
    let source = table.of_dev(connection.dev).find_map(|uid| table.get(uid)?.source.as_ref());
    let server = source.and_then(|source| source.to_string().split('/').nth(2).map(str::to_owned));
    let (name, server, advice) = match connection.protocol {
        Protocol::Fuse => ("FUSE", None, "restart that server"),
        Protocol::Smb => ("SMB", server, "check the server and the network"),
    };
    Finding {
        message: format!(
            "the {name} server of {place} has not answered for {}, so whatever touches it will hang: \
             {advice}, or get rid of the mount with `umount --lazy --no-canonicalize`",
            units::duration(age)
        ),
        facts: Facts {
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiting: Some(waiting),
            age_ns: Some(age),
            server,
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Connection, Dev, HungServers, Observation, ProbeState, Protocol};
    use crate::detect::{Settings, trial::Trial};

    /// Shows one state of a connection at each tick, and gives the ticks at which a probe was asked for.
    fn watch(protocol: Protocol, ticks: &[(u32, ProbeState)]) -> (Vec<u64>, Trial<HungServers>) {
        let settings = Settings { stuck_after: 3, ..Settings::default() };
        let (mut trial, mut probed) =
            (Trial::new(HungServers::new(protocol), settings), Vec::new());
        for (now, &(waiting, probe)) in (0..).zip(ticks) {
            let connection = Connection { dev: Dev::default(), protocol, waiting, probe };
            trial.show(now, Observation::Connections(&[connection]));
            probed.extend(trial.board.wishes.health_probes.drain(..).map(|_| now));
        }
        (probed, trial)
    }

    const BUSY: (u32, ProbeState) = (2, ProbeState::Idle);
    const HUNG: (u32, ProbeState) = (3, ProbeState::Waiting { since: 1 });
    const IDLE: (u32, ProbeState) = (0, ProbeState::Idle);

    #[test]
    fn a_busy_server_is_probed_now_and_then_and_raises_nothing() {
        let (probed, mut trial) = watch(Protocol::Fuse, &[BUSY; 10]);
        assert_eq!(probed, [1, 5, 9]);
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn an_unanswered_probe_raises_one_alert_until_it_is_answered() {
        let (probed, mut trial) =
            watch(Protocol::Fuse, &[BUSY, BUSY, HUNG, HUNG, HUNG, HUNG, IDLE]);
        assert_eq!(probed, [1]);
        let waiting: Vec<_> =
            trial.take_alerts().into_iter().map(|(name, facts)| (name, facts.waiting)).collect();
        assert_eq!(waiting, [("alert", Some(2)), ("alert.cleared", Some(2))]);
    }

    #[test]
    fn a_probe_that_waits_for_a_cpu_is_not_blamed_on_the_server() {
        let (_, mut trial) = watch(Protocol::Fuse, &[(3, ProbeState::Starting); 10]);
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn an_smb_alert_outlasts_the_clients_own_timeout_and_goes_on_probing() {
        let failed = (0, ProbeState::Failed);
        let ticks = [BUSY, BUSY, HUNG, HUNG, HUNG, failed, failed, failed];
        let (probed, mut trial) = watch(Protocol::Smb, &ticks);
        assert_eq!((probed, trial.take_types()), (vec![1, 5], vec!["alert"]));
    }
}
