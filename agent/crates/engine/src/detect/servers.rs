//! `fuse_unresponsive` and `smb_unresponsive`: requests wait for a server, and it does not answer our
//! own health check either.
//!
//! The number of waiting requests cannot tell a busy server from a hung one. So a connection that is
//! busy at two checks in a row gets a health check, and the alert is raised if that goes unanswered.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_model::{
    event::{AlertKind, Facts, Level, Text},
    fstype::server_in,
    table::{Dev, Mount, Table},
    units,
};
use mountscope_sys::clock::Monotonic;

use super::{
    detector::{CheckState, Context, Detector, MAX_NAMED, Observation, Protocol, ServerConnection},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

pub struct HungServers {
    protocol: Protocol,
    alerts: Alerts<Dev>,
    /// The connections that were suspect at the last check. Each gets a health check if it still is after the
    /// time that is kept here.
    check_after: HashMap<Dev, Monotonic>,
    /// For each connection whose health checks go unanswered or fail, since when they do.
    silent_since: HashMap<Dev, Monotonic>,
}

impl HungServers {
    pub fn new(protocol: Protocol) -> Self {
        let kind = match protocol {
            Protocol::Fuse => AlertKind::FuseUnresponsive,
            Protocol::Smb => AlertKind::SmbUnresponsive,
        };

        Self {
            protocol,
            alerts: Alerts::new(kind, Level::Error),
            check_after: HashMap::default(),
            silent_since: HashMap::default(),
        }
    }
}

/// The SMB client gives up on a silent server by itself, and then fails each request. An error from a
/// FUSE server is an answer.
fn has_failed(connection: &ServerConnection) -> bool {
    connection.health_check == CheckState::Failed && connection.protocol == Protocol::Smb
}

fn has_answered(connection: &ServerConnection) -> bool {
    matches!(connection.health_check, CheckState::Idle | CheckState::Failed)
        && !has_failed(connection)
}

impl Detector for HungServers {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let Observation::Connections(connections) = seen else { return };
        let now = context.now.monotonic;
        let stuck_after = context.settings.stuck_after;
        let connections =
            || connections.iter().filter(|connection| connection.protocol == self.protocol);
        let find = |dev: &Dev| connections().find(|connection| connection.dev == *dev);
        let is_suspect =
            |connection: &ServerConnection| connection.waiting > 0 || has_failed(connection);
        self.alerts
            .clear_if(now, open_alerts, "it is no longer mounted", |dev, _| find(dev).is_none());
        let why = "its server has answered or exited";
        self.alerts.clear_if(now, open_alerts, why, |dev, _| find(dev).is_some_and(has_answered));
        self.check_after.retain(|dev, _| find(dev).is_some_and(is_suspect));
        self.silent_since
            .retain(|dev, _| find(dev).is_some_and(|connection| !has_answered(connection)));

        for connection in connections().filter(|connection| is_suspect(connection)) {
            let dev = connection.dev;
            let check_after = self.check_after.entry(connection.dev).or_insert(now);
            let (since, others) = match connection.health_check {
                CheckState::Starting => continue,
                // One of the waiting requests is our health check.
                CheckState::Waiting { since } => {
                    (Some(since), connection.waiting.saturating_sub(1))
                }
                CheckState::Idle | CheckState::Failed => {
                    if now > *check_after {
                        // A server that is only busy will answer, and is then left alone for a while.
                        *check_after = now + stuck_after;
                        open_alerts.requests.health_checks.push(dev);
                    }
                    (has_failed(connection).then_some(now), connection.waiting)
                }
            };
            let Some(since) = since else { continue };
            let age = now - *self.silent_since.entry(dev).or_insert(since);
            if age >= stuck_after {
                self.alerts.raise(dev, now, open_alerts, || {
                    describe(connection, context.table, others, age)
                });
                let targets = context.table.targets_of(dev, MAX_NAMED);
                self.alerts.amend(&dev, open_alerts, |facts| {
                    facts.targets = Some(targets);
                    facts.waiting = Some(others);
                });
            }
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts.id_of(&mount.dev)
    }
}

fn describe(connection: &ServerConnection, table: &Table, waiting: u32, age: Duration) -> NewAlert {
    let targets = table.targets_of(connection.dev, MAX_NAMED);
    let place = targets.first().cloned().unwrap_or_default();
    let source = table.of_dev(connection.dev).find_map(|uid| table.get(uid)?.source.as_ref());
    let server =
        source.and_then(|source| server_in(source)).map(|server| Text::copy(server).to_string());
    let (name, server, advice) = match connection.protocol {
        Protocol::Fuse => ("FUSE", None, "restart that server"),
        Protocol::Smb => ("SMB", server, "check the server and the network"),
    };
    NewAlert {
        message: format!(
            "the {name} server of {place} has not answered for {}, so whatever touches it will hang: \
             {advice}, or get rid of the mount with `umount --lazy --no-canonicalize`",
            units::elapsed(age)
        ),
        facts: Facts {
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiting: Some(waiting),
            age_ns: Some(units::nanoseconds(age)),
            server,
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{CheckState, Dev, HungServers, Monotonic, Observation, Protocol, ServerConnection};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };

    /// Shows one state of a connection at each tick, and gives the ticks at which a health check was asked for.
    fn watch(protocol: Protocol, ticks: &[(u32, CheckState)]) -> (Vec<u32>, Trial<HungServers>) {
        let settings = Settings { stuck_after: 3 * SECOND, ..Settings::default() };
        let mut trial = Trial::new(HungServers::new(protocol), settings);
        let mut checked = Vec::new();
        for (now, &(waiting, health_check)) in (0..).zip(ticks) {
            let connection =
                ServerConnection { dev: Dev::default(), protocol, waiting, health_check };
            trial.show(now * SECOND, Observation::Connections(&[connection]));
            checked.extend(trial.open_alerts.requests.health_checks.drain(..).map(|_| now));
        }
        (checked, trial)
    }

    const BUSY: (u32, CheckState) = (2, CheckState::Idle);
    const HUNG: (u32, CheckState) =
        (3, CheckState::Waiting { since: Monotonic::from_nanos(1_000_000_000) });
    const IDLE: (u32, CheckState) = (0, CheckState::Idle);

    #[test]
    fn a_busy_server_is_checked_now_and_then_and_raises_nothing() {
        let (checked, mut trial) = watch(Protocol::Fuse, &[BUSY; 10]);
        assert_eq!(checked, [1, 5, 9]);
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn an_unanswered_health_check_raises_one_alert_until_it_is_answered() {
        let (checked, mut trial) =
            watch(Protocol::Fuse, &[BUSY, BUSY, HUNG, HUNG, HUNG, HUNG, IDLE]);
        assert_eq!(checked, [1]);
        let waiting: Vec<_> =
            trial.take_alerts().into_iter().map(|(name, facts)| (name, facts.waiting)).collect();
        assert_eq!(waiting, [("alert", Some(2)), ("alert.cleared", Some(2))]);
    }

    #[test]
    fn a_health_check_that_waits_for_a_cpu_is_not_blamed_on_the_server() {
        let (_, mut trial) = watch(Protocol::Fuse, &[(3, CheckState::Starting); 10]);
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn an_smb_alert_outlasts_the_clients_own_timeout_and_the_checks_go_on() {
        let failed = (0, CheckState::Failed);
        let ticks = [BUSY, BUSY, HUNG, HUNG, HUNG, failed, failed, failed];
        let (checked, mut trial) = watch(Protocol::Smb, &ticks);
        assert_eq!((checked, trial.take_types()), (vec![1, 5], vec!["alert"]));
    }
}
