//! `nfs_unresponsive`: a server has been sent requests for some time, and has replied to none of them.

use std::{net::SocketAddr, time::Duration};

use foldhash::HashSet;
use mountscope_sys::clock::Monotonic;

use mountscope_bpf::probes::{
    Measurement,
    nfs::{NfsServer, NfsServers, ServerState},
};
use mountscope_model::{
    event::{AlertKind, Facts, Level, Process, Text},
    table::{Mount, Table},
    units,
};

use super::{
    detector::{Context, Detector, MAX_NAMED, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

/// A dead server is no longer our concern once it has no mount and has been sent nothing for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// The event that raises an alert should name its mounts. So the alert waits this long, at most, for the
/// table to learn which server each NFS mount uses.
const WAIT_FOR_TARGETS: Duration = Duration::from_secs(1);
/// How often the lists of mounts and of waiters in an open alert are made afresh.
const REFRESH_PERIOD: Duration = Duration::from_secs(2);

pub struct SilentServers {
    alerts: Alerts<NfsServer>,
    /// The servers whose alert was put off at the previous look, to wait for the table.
    put_off: HashSet<NfsServer>,
    next_refresh: Monotonic,
}

impl Detector for SilentServers {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let Observation::Measured(Measurement::NfsServers(servers)) = seen else { return };
        let NfsServers { states, waiters_of } = servers;
        let Context { table, settings, .. } = context;
        let now = context.now.monotonic;
        self.clear_recovered(states, table, now, open_alerts);
        if now >= self.next_refresh {
            self.next_refresh = now + REFRESH_PERIOD;
            for server in self.alerts.subjects() {
                open_alerts.requests.complete_table |= lacks_servers(table);
                self.alerts.amend(server, open_alerts, |facts| {
                    facts.targets = Some(targets_of(server.address, table));
                    facts.waiters = Some(waiters_of(*server).into_iter().take(MAX_NAMED).collect());
                });
            }
        }
        let put_off_before = std::mem::take(&mut self.put_off);
        for (server, state) in *states {
            let silence = silence(state, settings.stuck_after, now);
            let Some(silence) = silence.filter(|_| !self.alerts.is_open(server)) else { continue };
            let has_waited_enough = put_off_before.contains(server)
                && silence >= settings.stuck_after + WAIT_FOR_TARGETS;
            if lacks_servers(table) && !has_waited_enough {
                open_alerts.requests.complete_table = true;
                self.put_off.insert(*server);
                continue;
            }
            let targets = targets_of(server.address, table);
            if !settings.home_only || !targets.is_empty() {
                self.alerts.raise(*server, now, open_alerts, || {
                    let waiters = waiters_of(*server).into_iter().take(MAX_NAMED).collect();
                    describe(server.address, silence, targets, waiters)
                });
            }
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts
            .id_of(self.alerts.subjects().find(|server| mount.is_of_nfs_server(server.address))?)
    }
}

impl SilentServers {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::NfsUnresponsive, Level::Error);
        Self { alerts, put_off: HashSet::default(), next_refresh: Monotonic::ZERO }
    }

    /// Clears the alerts of the servers that have replied since, or that nothing uses any more.
    fn clear_recovered(
        &mut self,
        states: &[(NfsServer, ServerState)],
        table: &Table,
        now: Monotonic,
        open_alerts: &mut OpenAlerts,
    ) {
        let states_of = |server: NfsServer| {
            states.iter().filter(move |(other, _)| *other == server).map(|(_, state)| state)
        };
        self.alerts.clear_if(now, open_alerts, "the server has replied", |server, open_for| {
            states_of(*server).any(|state| state.last_reply > now - open_for)
        });
        let is_idle =
            |state: &ServerState| state.pending == 0 && now - state.last_end >= ABANDONED_AFTER;
        let why = "the server is no longer mounted here or asked";
        self.alerts.clear_if(now, open_alerts, why, |server, _| {
            states_of(*server).all(is_idle)
                && !table.remote().any(|mount| mount.is_of_nfs_server(server.address))
        });
    }
}

/// For how long a server has left requests unanswered, if that is `stuck_after` or more.
fn silence(state: &ServerState, stuck_after: Duration, now: Monotonic) -> Option<Duration> {
    // While no RPC is pending, the server is known to have been silent only until the last one failed.
    let evidence_until = if state.pending > 0 { now } else { state.last_end };
    let is_current = now - evidence_until < ABANDONED_AFTER;
    (is_current && evidence_until - state.silent_since >= stuck_after)
        .then(|| now - state.silent_since)
}

/// A mount's server is among the options that only the filesystem can print.
fn lacks_servers(table: &Table) -> bool {
    table.remote().any(|mount| mount.is_nfs() && !mount.is_complete())
}

fn targets_of(server: SocketAddr, table: &Table) -> Vec<Text> {
    let mounts = table.remote().filter(|mount| mount.is_of_nfs_server(server));
    mounts.take(MAX_NAMED).map(|mount| mount.target.clone()).collect()
}

fn describe(
    server: SocketAddr,
    silence: Duration,
    targets: Vec<Text>,
    waiters: Vec<Process>,
) -> NewAlert {
    let hung = match &targets[..] {
        [] => "its mounts".to_owned(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} and {} more mounts", rest.len()),
    };
    NewAlert {
        message: format!(
            "the NFS server {server} has answered nothing for {}, so whatever touches {hung} will hang: \
             check the server and the network, or get rid of a mount with `umount --lazy --no-canonicalize`",
            units::elapsed(silence)
        ),
        facts: Facts {
            server: Some(server.ip().to_string()),
            port: Some(server.port()),
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiters: Some(waiters),
            age_ns: Some(units::nanoseconds(silence)),
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Measurement, Mount, NfsServer, NfsServers, Observation, ServerState, SilentServers, Table,
        silence,
    };
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial, at},
    };
    use mountscope_model::table::mountinfo;

    fn state(pending: u64, silent_since: u32, last_reply: u32, last_end: u32) -> ServerState {
        ServerState {
            pending,
            silent_since: at(silent_since * SECOND),
            last_reply: at(last_reply * SECOND),
            last_end: at(last_end * SECOND),
        }
    }

    fn mount() -> Mount {
        let line = b"9 1 0:9 / /m rw - nfs4 x:/ rw,port=20001,clientaddr=10.0.0.9,addr=127.0.0.1";
        mountinfo::parse_line(line).unwrap()
    }

    fn trial(mounts: Vec<Mount>) -> Trial<SilentServers> {
        let settings = Settings { stuck_after: 3 * SECOND, ..Settings::default() };
        Trial { table: Table::from_mounts(mounts), ..Trial::new(SilentServers::new(), settings) }
    }

    /// Shows the state of the server of [`mount`], and gives the types of the events that follow.
    fn show(trial: &mut Trial<SilentServers>, now: u32, state: ServerState) -> Vec<&'static str> {
        let server = NfsServer { address: "127.0.0.1:20001".parse().unwrap(), net_ns: 1 };
        let states = &[(server, state)];
        let servers = NfsServers { states, waiters_of: &|_| Vec::new() };
        trial.show(now * SECOND, Observation::Measured(&Measurement::NfsServers(servers)));
        trial.take_types()
    }

    #[test]
    fn only_unanswered_asking_is_silence() {
        let silence_at = |state: ServerState, now: u32| {
            silence(&state, 3 * SECOND, at(now * SECOND)).map(|silence| silence.as_secs())
        };
        assert_eq!(silence_at(state(1, 10, 5, 5), 13), Some(3), "a pending RPC");
        assert_eq!(silence_at(state(0, 10, 5, 14), 15), Some(5), "a soft mount's failures");
        assert_eq!(silence_at(state(50, 12, 12, 12), 14), None, "a backlog with replies");
        assert_eq!(silence_at(state(0, 10, 10, 10), 14), None, "an idle mount");
        assert_eq!(silence_at(state(0, 10, 5, 11), 14), None, "a caller that was killed");
    }

    #[test]
    fn an_alert_outlasts_its_waiters_until_a_reply_or_the_unmount() {
        for (later, is_mounted, is_cleared) in [
            (state(0, 10, 5, 14), true, false),
            (state(1, 10, 5, 14), false, false),
            (state(0, 10, 5, 14), false, true),
            (state(0, 20, 20, 20), true, true),
        ] {
            let mut trial = trial(is_mounted.then(mount).into_iter().collect());
            assert_eq!(show(&mut trial, 13, state(1, 10, 5, 5)), ["alert"]);
            let expected = if is_cleared { &["alert.cleared"][..] } else { &[] };
            assert_eq!(show(&mut trial, 60, later), expected, "{later:?}");
        }
    }

    #[test]
    fn an_alert_waits_a_moment_for_the_table_to_learn_whose_mounts_are_whose() {
        let mut trial = trial(vec![Mount { super_options: None, ..mount() }]);
        let seen = [13, 13, 14].map(|now| show(&mut trial, now, state(1, 10, 5, 5)));
        assert_eq!(seen, [vec![], vec![], vec!["alert"]]);
        assert!(trial.open_alerts.requests.complete_table);
    }

    #[test]
    fn tunnels_on_one_address_are_told_apart_by_port() {
        assert_eq!(
            ["127.0.0.1:20001", "127.0.0.1:20002", "10.0.0.9:20001"]
                .map(|server| mount().is_of_nfs_server(server.parse().unwrap())),
            [true, false, false]
        );
    }
}
