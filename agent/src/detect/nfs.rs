//! `nfs_unresponsive`: a server has been asked for some time, and has replied to nothing at all.

use std::net::{IpAddr, SocketAddr};

use mountscope_abi::ServerState;

use super::{Board, Finding, SECOND, Subject};
use crate::{
    event::{Facts, Process, Text},
    probes::NfsServer,
    table::{Mount, split_option, split_options},
    units,
};

/// With nothing mounted and nothing asked for this long, a dead server is no longer our concern.
const ABANDONED_AFTER: u64 = 5 * SECOND;

/// For how long it has not answered, if that is `stuck_after` or more.
pub fn silence(state: &ServerState, stuck_after: u64, now: u64) -> Option<u64> {
    // With nothing pending, only the RPCs that have failed are evidence.
    let evidence_until = if state.pending > 0 { now } else { state.last_end };
    let is_current = now.saturating_sub(evidence_until) < ABANDONED_AFTER;
    (is_current && evidence_until.saturating_sub(state.silent_since) >= stuck_after)
        .then(|| now.saturating_sub(state.silent_since))
}

/// Clears the alerts of servers that have replied since, or that nothing uses any more.
pub fn clear_recovered(
    states: &[(NfsServer, ServerState)],
    is_mounted: impl Fn(SocketAddr) -> bool,
    now: u64,
    board: &mut Board,
) {
    let states_of = |server: NfsServer| {
        states.iter().filter(move |(other, _)| *other == server).map(|(_, state)| state)
    };
    board.clear_if(now, "the server has replied", |subject, open_for| matches!(subject, Subject::Nfs(server) if states_of(*server).any(|state| state.last_reply > now - open_for)));
    let is_idle = |state: &ServerState| {
        state.pending == 0 && now.saturating_sub(state.last_end) >= ABANDONED_AFTER
    };
    board.clear_if(now, "the server is no longer mounted here or asked", |subject, _| matches!(subject, Subject::Nfs(server) if states_of(*server).all(is_idle) && !is_mounted(server.address)));
}

pub fn is_mount_of(mount: &Mount, server: SocketAddr) -> bool {
    let option = |wanted: &[u8]| {
        let (_, value) = split_options(mount.super_options.as_deref()?)
            .map(split_option)
            .find(|(key, _)| *key == wanted)?;
        str::from_utf8(value?).ok()
    };
    let address = || option(b"addr")?.split('%').next()?.parse::<IpAddr>().ok();
    // With no port named, version 3 asks the server which to use, and version 4 takes 2049.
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

pub fn describe(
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
            "the NFS server {server} has answered nothing for {}, so whatever touches {hung} will hang: check the server and the network, or get rid of a mount with `mountscope umount --lazy`",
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
        Board, NfsServer, SECOND, ServerState, Subject, clear_recovered, describe, is_mount_of,
        silence,
    };
    use crate::table::mountinfo;

    fn state(pending: u64, silent_since: u64, last_reply: u64, last_end: u64) -> ServerState {
        ServerState {
            pending,
            silent_since: silent_since * SECOND,
            last_reply: last_reply * SECOND,
            last_end: last_end * SECOND,
        }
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
        let server = NfsServer { address: "10.0.0.1:2049".parse().unwrap(), net_ns: 1 };
        for (later, is_mounted, is_open) in [
            (state(0, 10, 5, 14), true, true),
            (state(1, 10, 5, 14), false, true),
            (state(0, 10, 5, 14), false, false),
            (state(0, 20, 20, 20), true, false),
        ] {
            let mut board = Board::default();
            board.raise(Subject::Nfs(server), 13 * SECOND, || {
                describe(server.address, 3, Vec::new(), Vec::new())
            });
            clear_recovered(&[(server, later)], |_| is_mounted, 60 * SECOND, &mut board);
            assert_eq!(board.is_open(&Subject::Nfs(server)), is_open, "{later:?}");
        }
    }

    #[test]
    fn tunnels_on_one_address_are_told_apart_by_port() {
        let mount = mountinfo::parse_line(
            b"9 1 0:9 / /m rw - nfs4 x:/ rw,port=20001,clientaddr=10.0.0.9,addr=127.0.0.1",
        )
        .unwrap();
        assert_eq!(
            ["127.0.0.1:20001", "127.0.0.1:20002", "10.0.0.9:20001"]
                .map(|server| is_mount_of(&mount, server.parse().unwrap())),
            [true, false, false]
        );
    }
}
