//! The event loop's work: from the probes' records to the table and the stream.
//!
//! The daemon and the commands that observe without one share it.

mod calls;
mod diagnosis;
mod features;
mod handle;
mod pace;
mod publish;
mod readings;
mod setup;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use features::{Feature, Features, one_line};
use foldhash::HashMap;
pub use handle::Handle;
use serde::{Deserialize, Serialize};
pub use setup::{Descendants, Options, ProbeFamily, Scope, SetupError};
use tokio::sync::Notify;

use self::{
    calls::{Calls, TEARDOWN_CHECK},
    diagnosis::Detectors,
    pace::Pace,
};
use crate::{
    event::{CallSource, DurationBound, Event, Flag, Payload, Resync, TableSource, Text},
    metrics::Metrics,
    probes::{CallInFlight, Losses, Probes, Record, TracedCall},
    sinks::Hub,
    sources::{Budget, Demand, Mountinfo, Rescan, Source, SourceError, Touched, cpu_time},
    sys::{clock::Now, procfs::Procfs},
    table::{Cause, Table, Uid},
    workload::Workloads,
};

/// The longest that the loop sleeps.
const TICK: Duration = Duration::from_millis(500);
/// How soon to look again for a record that another CPU is still writing.
const RECORD_WAIT: Duration = Duration::from_millis(1);
/// In a row, before the source is given up. Heavy churn alone can disturb many.
const MOST_FAILED_RESYNCS: u32 = 3;
const MOST_DISTURBED_RESYNCS: u32 = 100;

pub struct Engine {
    pub hub: Hub,
    pub features: Features,
    pub mountinfo: Mountinfo,
    pub call_source: CallSource,
    pub home_ns: u32,
    pub workloads: Workloads,
    metrics: Metrics,
    /// When the event loop last turned by itself.
    turned_at: Instant,
    options: Options,
    table: Table,
    source: Box<dyn Source>,
    probes: Option<Probes>,
    calls: Calls,
    detectors: Detectors,
    /// What made each mount that came after the start.
    origins: HashMap<Uid, Cause>,
    /// Whether the probes mark the processes that descend from this one.
    follows_descendants: bool,
    wake: Arc<Notify>,
    pace: Pace,
    /// Why the table is due to be read afresh.
    stale: Option<String>,
    /// While a query is answered that could not wait for the source any longer.
    is_behind: bool,
    resyncs: Budget,
    failed_resyncs: u32,
    teardowns_checked: Instant,
    lost_in_kernel: u64,
}

/// Where in the stream an answer from the table belongs. Both are unset without a daemon.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    /// A resync is due, so the answer may be wrong.
    pub stale: bool,
}

struct Turn {
    next: Instant,
    /// A waiting query must ask again then.
    not_before: Option<Instant>,
}

impl Engine {
    /// Attaches the probes and loads the table.
    pub fn start(options: Options, procfs: Procfs, hub: Hub) -> Result<Self, SetupError> {
        let (mountinfo, wake) = (Mountinfo::new(procfs), Arc::new(Notify::new()));
        let setup::Parts {
            probes,
            call_source,
            source,
            table,
            features,
            home_ns,
            nfs,
            follows_descendants,
        } = setup::assemble(&options, &mountinfo, &wake)?;
        let mut engine = Self {
            hub,
            workloads: Workloads::start(options.pod_logs.clone()),
            metrics: Metrics::new()?,
            turned_at: Instant::now(),
            features,
            mountinfo,
            call_source,
            home_ns,
            options,
            table,
            source,
            probes,
            calls: Calls::default(),
            follows_descendants,
            wake,
            pace: Pace::default(),
            stale: None,
            is_behind: false,
            resyncs: Budget::new(4, Duration::from_millis(50)),
            failed_resyncs: 0,
            teardowns_checked: Instant::now(),
            lost_in_kernel: 0,
            detectors: Detectors { nfs, ..Detectors::default() },
            origins: HashMap::default(),
        };
        engine.attach_nfs();
        engine.look_for_old_piles();
        crate::sys::release_free_memory();
        Ok(engine)
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn probes(&mut self) -> Option<&mut Probes> {
        self.probes.as_mut()
    }

    pub fn origin_of(&self, mount: Uid) -> Option<&Cause> {
        self.origins.get(&mount)
    }

    pub fn table_source(&self) -> TableSource {
        self.source.kind()
    }

    /// Has the next turn ask the kernel about these mounts. It sends no notice when a directory above
    /// one is renamed, or when a filesystem makes itself read-only.
    pub fn look_again(&mut self, mounts: Vec<Uid>) {
        if !mounts.is_empty() {
            self.source.touch(Touched::Mounts(mounts), &Cause::default(), &self.table);
        }
    }

    /// Has the kernel asked about every mount in the table. Queries wait for that.
    pub fn heal(&mut self) {
        self.source.touch(Touched::Unknown, &Cause::default(), &self.table);
    }

    /// Has the table read afresh, which also finds the mounts that it lacks.
    pub fn resync(&mut self, reason: &str) {
        self.stale.get_or_insert_with(|| reason.to_owned());
    }

    /// Whether a mount was made by a process that descends from the daemon, if a probe saw who made it.
    pub fn is_made_by_descendant(&self, mount: Uid) -> Option<bool> {
        let origin = self.origin_of(mount).filter(|_| self.follows_descendants)?;
        // Without a call, the process is a guess from the latest call that named this target. Only
        // `rescan` reads every call before it finds that call's mount.
        let is_certain = origin.call.is_some() || self.table_source() == TableSource::Rescan;
        Some(origin.process.as_ref().filter(|_| is_certain)?.followed)
    }

    pub fn is_stale(&self) -> bool {
        self.stale.is_some() || self.is_behind
    }

    pub fn position(&self) -> Position {
        Position { seq: self.hub.seq(), stale: self.is_stale() }
    }

    /// Events dropped since the start, by the kernel and by the sinks.
    pub fn lost(&self) -> u64 {
        self.lost_in_kernel + self.hub.lost()
    }

    pub fn calls_in_flight(&mut self) -> Vec<CallInFlight> {
        let mut calls = self.probes.as_mut().map(Probes::calls_in_flight).unwrap_or_default();
        calls.retain(|call| self.is_in_scope(call.mnt_ns));
        calls.sort_unstable_by_key(|call| call.id);
        for call in &mut calls {
            call.target = self.calls.place_of(call.id).or(call.target.take());
        }
        calls
    }

    /// Whether a call that detached a mount from `target` has yet to return.
    pub fn is_tearing_down(&self, target: &Text) -> bool {
        self.calls.in_teardown().any(|call| {
            call.resolved_target.as_ref() == Some(target) && !call.has_flag(Flag::MNT_DETACH)
        })
    }

    /// Reports what is left, and ends every stream.
    pub fn finish(&mut self) {
        self.turn(Some(Demand { asked: Instant::now(), complete: false }));
        if let count @ 1.. = self.source.undescribed() {
            self.publish_loss(Some(count), 0);
        }
        let now = Now::read();
        for finished in self.calls.take_all() {
            self.publish_call(finished, now);
        }
        self.detectors.helpers.report_until(u64::MAX);
        for timeout in self.detectors.timeouts.tick(u64::MAX) {
            self.publish_timeout(timeout);
        }
        self.publish_findings(now);
        self.hub.close();
    }

    fn is_in_scope(&self, mnt_ns: u32) -> bool {
        self.options.scope == Scope::Host || mnt_ns == self.home_ns
    }

    /// Takes in everything that has happened so far.
    fn turn(&mut self, demand: Option<Demand>) -> Turn {
        let now = Now::read();
        let written = self.probes.as_ref().map(Probes::written);
        let records =
            self.probes.as_mut().map(|probes| probes.take_records(now)).unwrap_or_default();
        let behind = self
            .probes
            .as_ref()
            .zip(written)
            .is_some_and(|(probes, written)| !probes.has_read(written));
        let mut turn = Turn {
            next: Instant::now() + TICK,
            not_before: behind.then(|| Instant::now() + RECORD_WAIT),
        };

        self.source.preview(&records, &mut self.table);
        self.publish_changes(now, false);
        for record in records {
            self.take_in(record, now);
        }
        self.check_losses();
        self.settle(demand, &mut turn);
        self.publish_changes(now, false);
        self.resync_if_due(now, &mut turn);
        self.check_teardowns(now, &mut turn);
        turn.next = turn.next.min(self.diagnose(now));
        self.publish_findings(now);
        if demand.is_some() {
            self.wake_for_news();
        }
        turn
    }

    fn take_in(&mut self, record: Record, now: Now) {
        let finished = match record {
            Record::Mount(state) => {
                self.source.apply(&state, &mut self.table);
                return self.publish_changes(now, true);
            }
            Record::HelperExited(_)
            | Record::HelperReaped(_)
            | Record::HelperMissed(_)
            | Record::NfsTimeout(_) => return self.show_detectors(record, now),
            Record::Call(traced) => self.take_in_call(*traced, now),
            Record::Return(returned) => {
                let exact = self.call_source == CallSource::Fentry;
                self.calls.returned(
                    &returned,
                    if exact { DurationBound::Exact } else { DurationBound::Upper },
                )
            }
        };
        if let Some(finished) = finished {
            self.publish_call(finished, now);
        }
    }

    fn take_in_call(&mut self, traced: TracedCall, now: Now) -> Option<calls::Finished> {
        let call = &traced.call;
        let at_home = call.mnt_ns == self.home_ns;
        let in_step = self.source.is_in_step();
        let touched = Touched::by(&traced, at_home, &self.table, in_step).or_else(|| {
            (at_home && in_step && self.calls.is_unreported_move(call))
                .then_some(Touched::UnreportedMove)
        });
        if let Some(touched) = touched {
            let time = now.wall_time_of(call.id.started + call.duration_ns).into();
            let cause = Cause {
                time: Some(time),
                call: Some(call.id),
                process: Some(traced.process.clone()),
            };
            self.source.touch(touched, &cause, &self.table);
        }
        if !self.is_in_scope(call.mnt_ns) {
            return None;
        }
        self.show_detectors_call(&traced, now);
        self.calls.exited(traced, at_home.then_some(&self.table), in_step)
    }

    fn check_losses(&mut self) {
        let losses = self.probes.as_mut().map(Probes::take_losses).unwrap_or_default();
        if losses != Losses::default() {
            self.publish_loss(Some(losses.calls + losses.changes + losses.others), losses.calls);
        }
        if losses.calls + losses.changes > 0 {
            self.calls.forget_effects();
            // Even a lost call may have been the only sign of a change.
            self.stale.get_or_insert_with(|| "the probes' records were lost".to_owned());
        }
    }

    fn settle(&mut self, demand: Option<Demand>, turn: &mut Turn) {
        match self.source.settle(&mut self.table, self.probes.as_mut(), demand) {
            Ok(progress) => {
                if progress.overflowed || progress.lost > 0 {
                    self.publish_loss((!progress.overflowed).then_some(progress.lost), 0);
                }
                self.stale = self.stale.take().or(progress.resync.map(str::to_owned));
                turn.not_before = turn.not_before.max(progress.not_before);
                turn.next = turn.next.min(progress.next_turn.unwrap_or(turn.next));
            }
            Err(error) => drop(self.stale.get_or_insert_with(|| one_line(&error))),
        }
    }

    fn resync_if_due(&mut self, now: Now, turn: &mut Turn) {
        if let Some(reason) = self.stale.take_if(|_| self.resyncs.is_due()) {
            let (result, cost) =
                cpu_time(|| self.source.resync(&mut self.table, self.probes.as_mut()));
            self.resyncs.spend(cost);
            match result {
                Ok(()) => {
                    self.failed_resyncs = 0;
                    // What the source held back meanwhile is taken in before anyone is answered.
                    turn.not_before = turn.not_before.max(Some(Instant::now()));
                    turn.next = Instant::now();
                    self.publish(Event::now(Payload::Resync { resync: Resync { reason } }));
                    self.publish_changes(now, false);
                }
                Err(error @ SourceError::Disturbed) => {
                    self.stale = Some(reason);
                    self.fall_back(&error, MOST_DISTURBED_RESYNCS);
                }
                Err(error) => {
                    tracing::error!("cannot resync the table: {}", one_line(&error));
                    self.resyncs.spend(TICK / 4);
                    self.stale = Some(reason);
                    self.fall_back(&error, MOST_FAILED_RESYNCS);
                }
            }
        }
        if self.is_stale() {
            turn.not_before = turn.not_before.max(Some(self.resyncs.next()));
            turn.next = turn.next.min(self.resyncs.next());
        }
    }

    /// A source that keeps failing gives way to `rescan`, even if it was asked for by name.
    fn fall_back(&mut self, error: &SourceError, after: u32) {
        self.failed_resyncs += 1;
        let failing = self.source.kind();
        if self.failed_resyncs >= after
            && failing != TableSource::Rescan
            && let Ok(rescan) = Rescan::new(self.mountinfo.clone(), self.wake.clone())
        {
            self.features.off(
                &failing.to_string(),
                one_line(error),
                "restart the daemon once the cause has gone",
            );
            self.source = Box::new(rescan);
        }
    }

    /// Looks after calls whose end the probes may never report by themselves.
    fn check_teardowns(&mut self, now: Now, turn: &mut Turn) {
        let Some(probes) =
            self.probes.as_mut().filter(|_| self.calls.in_teardown().next().is_some())
        else {
            return;
        };
        let newest = self.calls.in_teardown().map(|call| call.id.started).max().unwrap_or_default();
        // A teardown that has lasted long is checked on less often.
        let pause = (Duration::from_nanos(now.monotonic.saturating_sub(newest)) / 4)
            .clamp(TEARDOWN_CHECK, TICK);
        turn.next = turn.next.min(Instant::now() + pause);
        if self.teardowns_checked.elapsed() < pause {
            return;
        }
        self.teardowns_checked = Instant::now();
        if self.call_source == CallSource::Tracepoint {
            for call in self.calls.in_teardown() {
                if let Err(error) = probes.finish_if_computing(call.id.thread) {
                    tracing::debug!("{}", one_line(&error));
                }
            }
        }
        for finished in self.calls.take_vanished(probes) {
            self.publish_call(finished, now);
        }
    }
}
