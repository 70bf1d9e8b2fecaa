//! Follows how volumes come up: the steps that they take, and the mounts that keep failing. No I/O happens here.
//!
//! It is shown the same observations as the detectors. Unlike those it can be asked, since `why` shows all that it
//! knows, and the diagnosis has to explain a failure before that becomes a finding.

mod failures;
mod sequences;
#[cfg(test)]
mod tests;
mod timelines;
mod walks;

use mountscope_bpf::probes::{Measurement, Report, calls::TracedCall, steps::Tool};
use mountscope_model::{
    event::{Event, StepKind},
    table::Table,
};
use mountscope_sys::clock::{Monotonic, Now};

pub use self::{
    failures::{Attempt, Failures, MIN_FAILURES, Streak},
    timelines::Step,
};
use self::{sequences::Sequences, timelines::Timelines, walks::Walks};
use crate::detect::Observation;

#[derive(Default)]
pub struct SetUps {
    sequences: Sequences,
    pub failures: Failures,
    timelines: Timelines,
    walks: Walks,
    /// The tools that were running at the latest check.
    running: Vec<Tool>,
    /// The mounts that are shown before the first check are older than the daemon.
    has_started: bool,
}

impl SetUps {
    /// Gives the `volume.step` events that are ready.
    pub(crate) fn observe(
        &mut self,
        seen: &Observation<'_>,
        table: &Table,
        home_ns: u32,
        now: Now,
    ) -> Vec<Event> {
        match *seen {
            Observation::Call(traced) => self.take_in_call(traced, home_ns),
            Observation::Operation(event) => self.failures.take_in_operation(event, now.monotonic),
            Observation::Mounted(mount, cause) => {
                self.failures.note_success(&mount.target, mount.source.as_ref(), now.monotonic);
                if self.has_started {
                    self.timelines.note_mounted(
                        mount,
                        cause.and_then(|cause| cause.process.clone()),
                        now.monotonic,
                    );
                }
            }
            Observation::Unmounted(mount) => {
                self.walks
                    .take_those_on(&mount.target)
                    .for_each(|step| self.timelines.add(step, table));
                return self.timelines.note_unmounted(mount, table, now);
            }
            Observation::Reported(Report::Tool(exit)) => {
                let Some(tool) = &exit.tool else { return Vec::new() };
                self.running.retain(|other| other.started != tool.started);
                match tool.kind {
                    StepKind::Mount if exit.has_failed => {
                        self.failures.take_in_failed_helper(tool, exit.exited, home_ns)
                    }
                    _ => self.timelines.add(Step::of_tool(tool, exit.exited), table),
                }
            }
            Observation::Measured(Measurement::Work(work)) => {
                self.running.clone_from(&work.tools);
                work.changes.iter().for_each(|changes| self.walks.add(changes, table, home_ns));
                self.walks
                    .take_ended(now.monotonic)
                    .for_each(|step| self.timelines.add(step, table));
                return self.timelines.take_events(&self.running, table, now);
            }
            Observation::Check(_) => {
                self.has_started = true;
                self.failures.let_time_pass(&self.running, now.monotonic);
            }
            Observation::End => return self.take_all_events(table, now),
            _ => {}
        }
        Vec::new()
    }

    /// Ends every walk, and gives the events that are still held back.
    pub(crate) fn take_all_events(&mut self, table: &Table, now: Now) -> Vec<Event> {
        self.walks.take_ended(Monotonic::MAX).for_each(|step| self.timelines.add(step, table));
        self.timelines.take_all_events(table, now)
    }

    fn take_in_call(&mut self, traced: &TracedCall, home_ns: u32) {
        let Some(mounting) = self.sequences.follow(traced) else { return };
        match &traced.call.error {
            Some(_) => self.failures.take_in_failed_call(mounting, traced, home_ns),
            None => {
                let Some(target) = mounting.target else { return };
                self.failures.note_success(&target, mounting.source.as_ref(), traced.call.ended());
                self.timelines.note_mount_time(&target, mounting.started, traced.call.ended());
            }
        }
    }

    /// The steps of the mount on `target`, and of the staging mount that it is a bind of. They are in no order.
    pub fn steps_of(&self, target: &[u8], table: &Table, now: Monotonic) -> Vec<Step> {
        let targets = self.timelines.related_to(target, table);
        let is_its_own = |step: &Step| {
            step.target.as_ref().is_some_and(|own| targets.contains(own))
                || step.number.is_some()
                    && step.number == table.visible_at(target).map(|entry| entry.mount.dev)
        };
        let mut steps = self.timelines.steps_on(&targets);
        steps.extend(self.under_way(now).filter(is_its_own));
        steps
    }

    /// The tools that are running, and the walks that have not been over for long.
    pub fn under_way(&self, now: Monotonic) -> impl Iterator<Item = Step> {
        let tools = self
            .running
            .iter()
            .map(move |tool| Step { is_running: true, ..Step::of_tool(tool, now) });
        tools.chain(self.walks.steps(now))
    }

    /// The steps that have ended on devices which are not mounted.
    pub fn of_unmounted_devices(&self) -> impl Iterator<Item = &Step> {
        self.timelines.of_unmounted_devices()
    }
}
