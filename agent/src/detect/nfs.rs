//! `nfs_unresponsive`: a server has been sent requests for some time, and has replied to none of them.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;
use mountscope_abi::ServerState;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Context, Detector, MOST_NAMED, Observation, SECOND},
};
use crate::{
    event::{AlertKind, Facts, Level, Process, Text},
    probes::NfsServer,
    table::{Mount, Table, split_option, split_options},
    units,
};

/// A dead server is no longer our concern once it has no mount and has been sent nothing for this long.
const ABANDONED_AFTER: u64 = 5 * SECOND;
/// The event that raises an alert should name its mounts. So the alert waits this long, at most, for the
/// table to learn which server each NFS mount uses.
const WAIT_FOR_TARGETS: u64 = SECOND;
/// How often the lists of mounts and of waiters in an open alert are made afresh.
const REFRESH_PERIOD: u64 = 2 * SECOND;

pub struct SilentServers {
    alerts: Alerts<NfsServer>,
    /// The servers whose alert was put off at the previous look, to wait for the table.
    put_off: HashSet<NfsServer>,
    next_refresh: u64,
}

impl Detector for SilentServers {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let Observation::NfsServers { states, waiters_of } = seen else { return };
        let Context { table, settings, .. } = context;
        let now = context.now.monotonic;
        self.clear_recovered(states, table, now, board);
        if now >= self.next_refresh {
            self.next_refresh = now + REFRESH_PERIOD;
            for server in self.alerts.subjects() {
                board.wishes.complete_table |= lacks_servers(table);
                self.alerts.amend(server, board, |facts| {
                    facts.targets = Some(targets_of(server.address, table));
                    facts.waiters =
                        Some(waiters_of(*server).into_iter().take(MOST_NAMED).collect());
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
                board.wishes.complete_table = true;
                self.put_off.insert(*server);
                continue;
            }
            let targets = targets_of(server.address, table);
            if !settings.home_only || !targets.is_empty() {
                self.alerts.raise(*server, now, board, || {
                    let waiters = waiters_of(*server).into_iter().take(MOST_NAMED).collect();
                    describe(server.address, silence, targets, waiters)
                });
            }
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts.id_of(self.alerts.subjects().find(|server| is_mount_of(mount, server.address))?)
    }
}

impl SilentServers {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::NfsUnresponsive, Level::Error);
        Self { alerts, put_off: HashSet::default(), next_refresh: 0 }
    }

    /// Clears the alerts of the servers that have replied since, or that nothing uses any more.
    fn clear_recovered(
        &mut self,
        states: &[(NfsServer, ServerState)],
        table: &Table,
        now: u64,
        board: &mut Board,
    ) {
        let states_of = |server: NfsServer| {
            states.iter().filter(move |(other, _)| *other == server).map(|(_, state)| state)
        };
        self.alerts.clear_if(now, board, "the server has replied", |server, open_for| {
            states_of(*server).any(|state| state.last_reply > now - open_for)
        });
        let is_idle = |state: &ServerState| {
            state.pending == 0 && now.saturating_sub(state.last_end) >= ABANDONED_AFTER
        };
        let why = "the server is no longer mounted here or asked";
        self.alerts.clear_if(now, board, why, |server, _| {
            states_of(*server).all(is_idle)
                && !table.served().any(|mount| is_mount_of(mount, server.address))
        });
    }
}

/// For how long a server has left requests unanswered, if that is `stuck_after` or more.
fn silence(state: &ServerState, stuck_after: u64, now: u64) -> Option<u64> {
    // While no RPC is pending, the server is known to have been silent only until the last one failed.
    let evidence_until = if state.pending > 0 { now } else { state.last_end };
    let is_current = now.saturating_sub(evidence_until) < ABANDONED_AFTER;
    (is_current && evidence_until.saturating_sub(state.silent_since) >= stuck_after)
        .then(|| now.saturating_sub(state.silent_since))
}

/// A mount's server is among the options that only the filesystem can print.
fn lacks_servers(table: &Table) -> bool {
    table.served().any(|mount| mount.is_nfs() && !mount.is_complete())
}

fn targets_of(server: SocketAddr, table: &Table) -> Vec<Text> {
    let mounts = table.served().filter(|mount| is_mount_of(mount, server));
    mounts.take(MOST_NAMED).map(|mount| mount.target.clone()).collect()
}

fn is_mount_of(mount: &Mount, server: SocketAddr) -> bool {
    let option = |wanted: &[u8]| {
        let (_, value) = split_options(mount.super_options.as_deref()?)
            .map(split_option)
            .find(|(key, _)| *key == wanted)?;
        str::from_utf8(value?).ok()
    };
    let address = || option(b"addr")?.split('%').next()?.parse::<IpAddr>().ok();
    // If the options name no port, NFS version 4 uses 2049, and version 3 asks the server for one.
    let port = || {
        option(b"port")
            .and_then(|port| port.parse().ok())
            .filter(|port| *port != 0)
            .or((*mount.fstype == *b"nfs4").then_some(2049))
    };
    mount.is_nfs()
        && address() == Some(server.ip())
        && port().is_none_or(|port| port == server.port())
}

fn describe(
    server: SocketAddr,
    silence: u64,
    targets: Vec<Text>,
    waiters: Vec<Process>,
) -> Finding {
    let hung = match &targets[..] {
        [] => "its mounts".to_owned(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} and {} more mounts", rest.len()),
    };
    Finding {
        message: format!(
            "the NFS server {server} has answered nothing for {}, so whatever touches {hung} will hang: \
             check the server and the network, or get rid of a mount with `umount --lazy --no-canonicalize`",
            units::duration(silence)
        ),
        facts: Facts {
            server: Some(server.ip().to_string()),
            port: Some(server.port()),
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiters: Some(waiters),
            age_ns: Some(silence),
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Mount, NfsServer, Observation, SECOND, ServerState, SilentServers, Table, is_mount_of,
        silence,
    };
    use crate::{
        detect::{Settings, trial::Trial},
        table::mountinfo,
    };

    fn state(pending: u64, silent_since: u64, last_reply: u64, last_end: u64) -> ServerState {
        ServerState {
            pending,
            silent_since: silent_since * SECOND,
            last_reply: last_reply * SECOND,
            last_end: last_end * SECOND,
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
    fn show(trial: &mut Trial<SilentServers>, now: u64, state: ServerState) -> Vec<&'static str> {
        let server = NfsServer { address: "127.0.0.1:20001".parse().unwrap(), net_ns: 1 };
        let states = &[(server, state)];
        trial.show(now * SECOND, Observation::NfsServers { states, waiters_of: &|_| Vec::new() });
        trial.take_types()
    }

    #[test]
    fn only_unanswered_asking_is_silence() {
        let at = |state: ServerState, now: u64| {
            silence(&state, 3 * SECOND, now * SECOND).map(|silence| silence / SECOND)
        };
        assert_eq!(at(state(1, 10, 5, 5), 13), Some(3), "a pending RPC");
        assert_eq!(at(state(0, 10, 5, 14), 15), Some(5), "a soft mount's failures");
        assert_eq!(at(state(50, 12, 12, 12), 14), None, "a backlog with replies");
        assert_eq!(at(state(0, 10, 10, 10), 14), None, "an idle mount");
        assert_eq!(at(state(0, 10, 5, 11), 14), None, "a caller that was killed");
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
        assert!(trial.board.wishes.complete_table);
    }

    #[test]
    fn tunnels_on_one_address_are_told_apart_by_port() {
        assert_eq!(
            ["127.0.0.1:20001", "127.0.0.1:20002", "10.0.0.9:20001"]
                .map(|server| is_mount_of(&mount(), server.parse().unwrap())),
            [true, false, false]
        );
    }
}
