//! `fuse_unresponsive`: requests wait for a FUSE server, and it does not answer our own probe either.
//!
//! The number of waiting requests cannot tell a busy server from a hung one. So a connection that is
//! busy at two checks in a row gets a health probe, and the alert is raised if that goes unanswered.

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Context, Detector, MOST_NAMED, Observation},
};
use crate::{
    event::{AlertKind, Facts, Level, Text},
    table::{Dev, Mount, Table},
    units,
};

pub struct HungConnections {
    alerts: Alerts<Dev>,
    /// The connections that had requests waiting at the last check. Each is probed if it still has
    /// some after the time that is kept here.
    probe_after: HashMap<Dev, u64>,
}

impl HungConnections {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::FuseUnresponsive, Level::Error);
        Self { alerts, probe_after: HashMap::default() }
    }
}

impl Detector for HungConnections {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let Observation::FuseConnections(connections) = seen else { return };
        let (now, stuck_after) = (context.now.monotonic, context.settings.stuck_after);
        let find = |dev: &Dev| connections.iter().find(|connection| connection.dev == *dev);
        self.alerts.clear_if(now, board, "it is no longer mounted", |dev, _| find(dev).is_none());
        self.alerts.clear_if(now, board, "its server has answered or exited", |dev, _| {
            find(dev).is_some_and(|connection| connection.probing_since.is_none())
        });
        self.probe_after.retain(|dev, _| find(dev).is_some_and(|it| it.waiting > 0));

        for connection in connections.iter().filter(|connection| connection.waiting > 0) {
            let probe_after = self.probe_after.entry(connection.dev).or_insert(now);
            match connection.probing_since {
                Some(sent) if now.saturating_sub(sent) >= stuck_after => {
                    // One of the waiting requests is our probe.
                    let waiting = connection.waiting - 1;
                    self.alerts.raise(connection.dev, now, board, || {
                        describe(connection.dev, context.table, waiting, now - sent)
                    })
                }
                None if now > *probe_after => {
                    // A server that is only busy will answer, and is then left alone for a while.
                    *probe_after = now + stuck_after;
                    board.wishes.health_probes.push(connection.dev);
                }
                _ => {}
            }
        }
    }

    fn finds_unresponsive(&self, mount: &Mount) -> bool {
        self.alerts.is_open(&mount.dev)
    }
}

fn describe(dev: Dev, table: &Table, waiting: u32, age: u64) -> Finding {
    let mounts = table.entries_of(table.of_dev(dev));
    let targets: Vec<Text> =
        mounts.iter().take(MOST_NAMED).map(|entry| entry.mount.target.clone()).collect();
    let place = targets.first().cloned().unwrap_or_default();
    Finding {
        message: format!(
            "the FUSE server of {place} has not answered for {}, so whatever touches it will hang: \
             restart that server, or get rid of the mount with `mountscope umount --lazy`",
            units::duration(age)
        ),
        facts: Facts {
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiting: Some(waiting),
            age_ns: Some(age),
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Dev, HungConnections, Observation};
    use crate::detect::{FuseConnection, Settings, trial::Trial};

    /// Shows one state of a connection at each tick, and gives the ticks at which a probe was asked for.
    fn watch(ticks: &[(u32, Option<u64>)]) -> (Vec<u64>, Trial<HungConnections>) {
        let settings = Settings { stuck_after: 3, ..Settings::default() };
        let (mut trial, mut probed) = (Trial::new(HungConnections::new(), settings), Vec::new());
        for (now, &(waiting, probing_since)) in (0..).zip(ticks) {
            let connection = FuseConnection { dev: Dev::default(), waiting, probing_since };
            trial.show(now, Observation::FuseConnections(&[connection]));
            probed.extend(trial.board.wishes.health_probes.drain(..).map(|_| now));
        }
        (probed, trial)
    }

    #[test]
    fn a_busy_server_is_probed_now_and_then_and_raises_nothing() {
        let (probed, mut trial) = watch(&[(9, None); 10]);
        assert_eq!(probed, [1, 5, 9]);
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn an_unanswered_probe_raises_one_alert_until_it_is_answered() {
        let hung = (3, Some(1));
        let (probed, mut trial) = watch(&[(2, None), (2, None), hung, hung, hung, hung, (0, None)]);
        assert_eq!(probed, [1]);
        let waiting: Vec<_> =
            trial.take_alerts().into_iter().map(|(name, facts)| (name, facts.waiting)).collect();
        assert_eq!(waiting, [("alert", Some(2)), ("alert.cleared", Some(2))]);
    }
}
