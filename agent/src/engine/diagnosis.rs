//! Feeds the detectors from the probes and the table, and publishes what they find.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{Engine, Scope, one_line};
use crate::{
    detect::{
        self, Board, Helpers, Pileups, Storms, Subject, Timeouts,
        fuse::{Connections, Sample},
    },
    event::{Event, NfsTimeout, Payload, Process, Syscall, Text, TimeoutStage},
    probes::{NfsServer, Record, TracedCall, Waiter},
    sources::Demand,
    sys::clock::{self, Now},
    table::{Cause, Dev, Entry, Mount},
};

/// The most mounts and processes that one alert lists.
const MOST_NAMED: usize = 100;
/// Attaching to a module that is still being loaded can fail.
const NFS_ATTEMPTS: u32 = 5;
/// An alert is never updated, so it waits this long for a busy source to say whose mounts are whose.
const WAIT_FOR_TARGETS_NS: u64 = 1_000_000_000;
const LIMIT_LASTS: Duration = Duration::from_secs(10);
const INITIAL_PID_NS: u32 = 0xEFFF_FFFC;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum NfsProbes {
    #[default]
    Off,
    /// For sunrpc, after this many failures.
    Waiting(u32),
    Attached,
}

#[derive(Default)]
pub struct Detectors {
    pub board: Board,
    pub helpers: Helpers,
    pub storms: Storms,
    pub pileups: Pileups,
    pub timeouts: Timeouts,
    pub nfs: NfsProbes,
    /// The target and the caller of the latest mount at home.
    pub last_mounter: Option<(Option<Text>, Arc<Process>)>,
    pub next_check: Option<Instant>,
    /// Told of each look for what is stuck.
    pub checked: Arc<Notify>,
    /// When fs.mount-max was.
    pub limit_read: Option<Instant>,
}

impl Engine {
    pub fn stuck_after(&self) -> u64 {
        self.options.stuck_after.as_nanos() as u64
    }

    /// Oldest first.
    pub fn open_alerts(&self) -> Vec<Event> {
        self.detectors.board.open_alerts(clock::monotonic())
    }

    /// Whether an open alert says that the mount's server does not answer.
    pub fn is_unresponsive(&self, mount: &Mount) -> bool {
        self.detectors.board.subjects().any(|subject| match subject {
            Subject::Fuse(dev) => *dev == mount.dev,
            Subject::Nfs(server) => detect::nfs::is_mount_of(mount, server.address),
            _ => false,
        })
    }

    pub(super) fn show_detectors(&mut self, record: Record, now: Now) {
        let Detectors { board, helpers, timeouts, .. } = &mut self.detectors;
        match record {
            Record::HelperExited(exit) => helpers.exited(*exit),
            Record::HelperReaped(wait) => helpers.reaped(wait, now.monotonic, board),
            Record::HelperMissed(wait) => helpers.missed(wait, now.monotonic, board),
            Record::NfsTimeout(timeout) => timeouts
                .observe(timeout, now.monotonic)
                .into_iter()
                .for_each(|timeout| self.publish_timeout(timeout)),
            Record::Call(_) | Record::Return(_) | Record::Mount(_) => {}
        }
        self.publish_findings(now);
    }

    pub(super) fn show_detectors_call(&mut self, traced: &TracedCall, now: Now) {
        let (Detectors { board, storms, pileups, last_mounter, .. }, call) =
            (&mut self.detectors, &traced.call);
        storms.observe(call, &traced.process, now.monotonic, board);
        pileups.counted(
            call.mnt_ns,
            traced.mounts,
            Some((call.place(), &traced.process)),
            now.monotonic,
            board,
        );
        if call.mnt_ns == self.home_ns
            && call.error.is_none()
            && matches!(call.syscall, Syscall::Mount | Syscall::MoveMount)
        {
            *last_mounter = Some((call.target.clone(), traced.process.clone()));
        }
    }

    pub(super) fn note_added(&mut self, entry: &Entry, cause: &Cause, now: Now) {
        let Detectors { board, pileups, last_mounter, .. } = &mut self.detectors;
        // A source that does not say who made a mount still has the call that named its target.
        let named_it = last_mounter
            .as_ref()
            .filter(|(target, _)| target.as_ref() == Some(&entry.mount.target));
        let process = cause.process.as_ref().or(named_it.map(|(_, process)| process));
        pileups.mounted(&entry.mount, process, &self.table, now.monotonic, board);
        self.origins.insert(
            entry.mount.uid,
            Cause {
                time: cause.time.or(Some(now.wall.into())),
                call: cause.call,
                process: process.cloned(),
            },
        );
    }

    pub(super) fn look_for_old_piles(&mut self) {
        let Detectors { board, pileups, .. } = &mut self.detectors;
        self.table
            .uids()
            .filter_map(|uid| self.table.get(uid))
            .for_each(|mount| pileups.mounted(mount, None, &self.table, clock::monotonic(), board));
    }

    /// Gives the connections to probe.
    pub fn check_fuse(
        &mut self,
        connections: &mut Connections,
        samples: &[Sample],
        now: Now,
    ) -> Vec<Dev> {
        let (table, stuck_after) = (&self.table, self.stuck_after());
        let targets_of = |dev| {
            table
                .entries_of(table.of_dev(dev))
                .iter()
                .take(MOST_NAMED)
                .map(|entry| entry.mount.target.clone())
                .collect()
        };
        let to_probe = connections.check(
            samples,
            targets_of,
            stuck_after,
            now.monotonic,
            &mut self.detectors.board,
        );
        self.publish_findings(now);
        self.wake_for_news();
        to_probe
    }

    /// Looks for what no record announces. Gives the time of the next look.
    pub(super) fn diagnose(&mut self, now: Now) -> Instant {
        let began = Instant::now();
        if let Some(next) = self.detectors.next_check.filter(|next| began < *next) {
            return next;
        }
        let (calls, stuck_after, time) =
            (self.calls_in_flight(), self.stuck_after(), now.monotonic);
        let Detectors { board, helpers, storms, pileups, timeouts, limit_read, .. } =
            &mut self.detectors;
        detect::check_calls(&calls, stuck_after, time, board);
        helpers.tick(time, board);
        storms.tick(time, board);
        if limit_read.is_none_or(|read| read.elapsed() >= LIMIT_LASTS) {
            let limit = self.mountinfo.procfs.line("sys/fs/mount-max");
            pileups.mount_max = limit.ok().and_then(|limit| limit.parse().ok()).unwrap_or(0);
            *limit_read = Some(Instant::now());
        }
        pileups.tick(self.home_ns, &self.table, time, board);
        for timeout in timeouts.tick(time) {
            self.publish_timeout(timeout);
        }
        self.attach_nfs();
        self.check_nfs(now);
        self.detectors.checked.notify_one();
        let period = (self.options.stuck_after / 4).clamp(Duration::from_millis(20), super::TICK);
        *self.detectors.next_check.insert(began + period)
    }

    pub(super) fn attach_nfs(&mut self) {
        let (NfsProbes::Waiting(failures), Some(probes)) = (self.detectors.nfs, &mut self.probes)
        else {
            return;
        };
        match probes.attach_nfs() {
            Ok(false) => {}
            Ok(true) => {
                self.detectors.nfs = NfsProbes::Attached;
                self.features.on("nfs");
            }
            Err(_) if failures < NFS_ATTEMPTS => {
                self.detectors.nfs = NfsProbes::Waiting(failures + 1)
            }
            Err(error) => {
                self.detectors.nfs = NfsProbes::Off;
                self.features.off("nfs", one_line(&error), error.remedy());
            }
        }
    }

    fn check_nfs(&mut self, now: Now) {
        let Some(probes) =
            self.probes.as_ref().filter(|_| self.detectors.nfs == NfsProbes::Attached)
        else {
            return;
        };
        let (states, time) = (probes.nfs_servers(), now.monotonic);
        let is_mounted =
            |server| self.table.served().any(|mount| detect::nfs::is_mount_of(mount, server));
        detect::nfs::clear_recovered(&states, is_mounted, time, &mut self.detectors.board);
        for (server, state) in states {
            let Some(silence) = detect::nfs::silence(&state, self.stuck_after(), time) else {
                continue;
            };
            if self.detectors.board.is_open(&Subject::Nfs(server)) {
                continue;
            }
            // A mount's server is among the options that only the filesystem can print.
            if self.table.served().any(|mount| mount.is_nfs() && !mount.is_complete()) {
                let mut turn = super::Turn { next: Instant::now(), not_before: None };
                self.settle(Some(Demand { asked: Instant::now(), complete: true }), &mut turn);
                if turn.not_before.is_some() && silence < self.stuck_after() + WAIT_FOR_TARGETS_NS {
                    continue;
                }
            }
            let mounts = self.table.select(|mount| detect::nfs::is_mount_of(mount, server.address));
            let targets: Vec<Text> =
                mounts.iter().take(MOST_NAMED).map(|entry| entry.mount.target.clone()).collect();
            if self.options.scope == Scope::Host || !targets.is_empty() {
                let waiters = self.nfs_waiters(server);
                self.detectors.board.raise(Subject::Nfs(server), time, || {
                    detect::nfs::describe(server.address, silence, targets, waiters)
                });
            }
        }
    }

    fn nfs_waiters(&mut self, server: NfsServer) -> Vec<Process> {
        let procfs = &self.mountinfo.procfs;
        let shares_pids = procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
        let describe = |waiter| match waiter {
            Waiter::Known(process) => Some(Process::clone(&process)),
            Waiter::Owner(pid) => Some(Process {
                pid: Some(pid),
                comm: Some(
                    procfs.line(&format!("{pid}/comm")).ok().filter(|_| shares_pids)?.into(),
                ),
                ..Process::default()
            }),
        };
        let waiters =
            self.probes.as_mut().map(|probes| probes.nfs_waiters(server)).unwrap_or_default();
        let distinct: BTreeMap<_, Process> = waiters
            .into_iter()
            .filter_map(describe)
            .map(|process| ((process.pid, process.comm.clone()), process))
            .collect();
        distinct.into_values().take(MOST_NAMED).collect()
    }

    pub(super) fn publish_timeout(&mut self, nfs: NfsTimeout) {
        let outcome = match nfs.stage {
            TimeoutStage::Minor => "timed out",
            TimeoutStage::Major => "timed out after all retries",
            TimeoutStage::GaveUp => "was given up, so an application got an I/O error",
        };
        let times = if nfs.count > 1 { format!(" ({} times)", nfs.count) } else { String::new() };
        let message = format!(
            "{} to the NFS server {} {outcome}{times}: check the server and the network",
            nfs.procedure, nfs.server
        );
        self.publish(Event::now(Payload::NfsTimeout { nfs }).warning(message));
    }

    /// Publishes what the detectors have found since the last call.
    pub(super) fn publish_findings(&mut self, now: Now) {
        for (helper, parent, exited) in self.detectors.helpers.take_ended() {
            let needs =
                self.filter_needed(helper.exit_code != Some(0), helper.duration_ns, helper.mnt_ns);
            self.publish_for(
                needs,
                &mut Event::new(now.wall_time_of(exited).into(), Payload::Helper { helper })
                    .by(Some(parent)),
            );
        }
        for event in self.detectors.board.take_events() {
            self.publish(event);
        }
    }
}
