//! Follows which NFS servers have been sent requests for some time, and have replied to none of them. That is
//! evidence for the judges, who know which filesystems each server has.

use std::{net::SocketAddr, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::nfs::{NfsServer, NfsServers, ServerState};
use mountscope_model::event::Process;
use mountscope_sys::clock::Monotonic;

use super::detector::MAX_NAMED;

/// A server is no longer being asked once it has been sent nothing for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// The daemon itself asks a mounted server more often than this, so one that is left alone for so long has no mount.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// How often the list of waiters is made afresh.
const REFRESH_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq)]
pub struct SilentServer {
    pub address: SocketAddr,
    pub since: Monotonic,
    /// Whether the kernel still has requests for it.
    pub is_asked: bool,
    pub waiters: Vec<Process>,
}

#[derive(Default)]
pub struct SilentServers {
    /// Each with the time at which it was found to be silent.
    servers: HashMap<NfsServer, (SilentServer, Monotonic)>,
    next_refresh: Monotonic,
}

impl SilentServers {
    pub fn list(&self) -> Vec<SilentServer> {
        self.servers.values().map(|(server, _)| server.clone()).collect()
    }

    /// A server stays silent until it replies, also when nobody is waiting for it any more.
    pub fn follow(
        &mut self,
        NfsServers { states, waiters_of }: &NfsServers<'_>,
        stuck_after: Duration,
        now: Monotonic,
    ) {
        let waiters = |server: NfsServer| waiters_of(server).into_iter().take(MAX_NAMED).collect();
        let is_refresh_due = now >= self.next_refresh;
        if is_refresh_due {
            self.next_refresh = now + REFRESH_PERIOD;
        }
        self.servers.retain(|key, (server, found)| {
            let Some((_, state)) = states.iter().find(|(other, _)| other == key) else {
                return false;
            };
            let idle_for = if state.pending > 0 { Duration::ZERO } else { now - state.last_end };
            server.is_asked = idle_for < ABANDONED_AFTER;
            if is_refresh_due {
                server.waiters = waiters(*key);
            }
            state.last_reply <= *found && idle_for < FORGET_AFTER
        });
        for (key, state) in *states {
            if !self.servers.contains_key(key) && is_silent(state, stuck_after, now) {
                let server = SilentServer {
                    address: key.address,
                    since: state.silent_since,
                    is_asked: true,
                    waiters: waiters(*key),
                };
                self.servers.insert(*key, (server, now));
            }
        }
    }
}

/// Whether a server has left requests unanswered for `stuck_after`.
fn is_silent(state: &ServerState, stuck_after: Duration, now: Monotonic) -> bool {
    // While no RPC is pending, the server is known to have been silent only until the last one failed.
    let evidence_until = if state.pending > 0 { now } else { state.last_end };
    now - evidence_until < ABANDONED_AFTER && evidence_until - state.silent_since >= stuck_after
}

#[cfg(test)]
mod tests {
    use super::{NfsServer, NfsServers, ServerState, SilentServers, is_silent};
    use crate::detect::test_harness::{SECOND, at};

    fn state(pending: u64, silent_since: u32, last_reply: u32, last_end: u32) -> ServerState {
        ServerState {
            pending,
            silent_since: at(silent_since * SECOND),
            last_reply: at(last_reply * SECOND),
            last_end: at(last_end * SECOND),
        }
    }

    /// Shows the state of one server, and gives whether it is still asked, if it is silent.
    fn show(servers: &mut SilentServers, now: u32, state: ServerState) -> Option<bool> {
        let states =
            &[(NfsServer { address: "127.0.0.1:20001".parse().unwrap(), net_ns: 1 }, state)];
        servers.follow(
            &NfsServers { states, waiters_of: &|_| Vec::new() },
            3 * SECOND,
            at(now * SECOND),
        );
        servers.list().pop().map(|server| server.is_asked)
    }

    #[test]
    fn only_unanswered_asking_is_silence() {
        let is_silent_at =
            |state: ServerState, now: u32| is_silent(&state, 3 * SECOND, at(now * SECOND));
        assert!(is_silent_at(state(1, 10, 5, 5), 13), "a pending RPC");
        assert!(is_silent_at(state(0, 10, 5, 14), 15), "a soft mount's failures");
        assert!(!is_silent_at(state(50, 12, 12, 12), 14), "a backlog with replies");
        assert!(!is_silent_at(state(0, 10, 10, 10), 14), "an idle mount");
        assert!(!is_silent_at(state(0, 10, 5, 11), 14), "a caller that was killed");
    }

    #[test]
    fn silence_outlasts_its_waiters_until_a_reply() {
        for (now, later, expected) in [
            (60, state(0, 10, 5, 14), Some(false)),
            (60, state(1, 10, 5, 14), Some(true)),
            (60, state(0, 20, 20, 20), None),
            (400, state(0, 10, 5, 14), None),
        ] {
            let mut servers = SilentServers::default();
            assert_eq!(show(&mut servers, 13, state(1, 10, 5, 5)), Some(true));
            assert_eq!(show(&mut servers, now, later), expected, "{later:?}");
        }
    }
}
