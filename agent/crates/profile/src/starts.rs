//! Adds up the steps in which volumes are set up, and keeps those of each pod's start.

use std::cmp::Reverse;

use mountscope_model::event::{Named, Pod, StepKind, Syscall, Text, Time};

use super::{
    Action, Kind, Record, RecordedStep,
    bounded::{Groups, NAME_BYTES, Recent, add, clip},
    latency::{Latency, Outcome},
    report::{OTHERS, Start, StartStep, StepRow},
};

const MAX_PODS: usize = 1024;
const MAX_STEPS: usize = 32;
const MAX_SLOWEST: usize = 5;
/// What begins this many nanoseconds after all of a pod's steps have ended is no part of its start.
const MAX_PAUSE_NS: i64 = 120_000_000_000;
/// How many staging mounts can wait for their pods at once.
const MAX_STAGED: usize = 256;

#[derive(Default)]
pub struct Starts {
    kinds: Groups<String, Latency, 16>,
    /// By the pod's uid, in the order in which they were first seen.
    pods: Vec<Start>,
    slowest: Vec<Start>,
    /// The mounts of volumes that name no pod, each with [`Record::origin`]. They wait for the bind that does.
    staged: Vec<(u64, Action)>,
    /// The target of each filesystem's latest mount that names no pod.
    staged_on: Recent<(u64, Text), Option<Text>, MAX_STAGED>,
}

impl Starts {
    pub fn add_step(&mut self, record: &Record, step: &RecordedStep) {
        self.kinds.entry(step.kind.to_string()).record(step.duration_ns, Outcome::Done);
        let on = step.device.as_ref().or(step.target.as_ref());
        if let Some(pod) = &record.pod {
            self.add_to_pod(pod, step.kind.clone(), record.time, step.duration_ns, on, step.files);
        }
    }

    /// Notes an action of a pod, or of nobody. Gives it back, unless it is a staging mount, which has to wait for its
    /// pod.
    pub fn add_action(&mut self, record: &Record, action: Action) -> Option<Action> {
        let is_mount =
            matches!(action.operation, Kind::Mount | Kind::Bind) && record.volume.is_some();
        match &action.pod {
            None if is_mount && action.error.is_none() && self.staged.len() < MAX_STAGED => {
                self.staged.push((record.origin(), action));
                return None;
            }
            Some(pod) if is_mount => self.add_mount(pod, &action),
            Some(pod) if action.syscall == Syscall::PivotRoot => {
                self.add_to_pod(pod, StepKind::Container.into(), action.time, 0, None, None);
            }
            _ => {}
        }
        Some(action)
    }

    fn add_mount(&mut self, pod: &Pod, action: &Action) {
        let on = action
            .source
            .as_ref()
            .filter(|_| action.operation == Kind::Mount)
            .or(action.target.as_ref());
        self.add_to_pod(pod, StepKind::Mount.into(), action.time, action.duration_ns, on, None);
    }

    /// Takes in a `mount.added` event. If that binds a staging mount for a pod, gives the action which had made that.
    pub fn note_mounted(&mut self, record: &Record) -> Option<Action> {
        let mount = record.mount.as_ref().filter(|_| record.volume.is_some())?;
        let filesystem = (record.origin(), clip(mount.dev.as_ref()?, NAME_BYTES));
        let Some(pod) = &record.pod else {
            self.staged_on.entry(filesystem).clone_from(&mount.target);
            return None;
        };
        let target = self.staged_on.take(&filesystem)?;
        let is_its_own = |(origin, action): &(u64, Action)| {
            *origin == filesystem.0 && action.target.as_ref() == Some(&target)
        };
        let (_, action) = self.staged.remove(self.staged.iter().rposition(is_its_own)?);
        self.add_mount(pod, &action);
        Some(Action { pod: Some(pod.clone()), ..action })
    }

    /// The staging mounts that no pod has been seen to use.
    pub fn take_unused(&mut self) -> Vec<Action> {
        self.staged.drain(..).map(|(_, action)| action).collect()
    }

    fn add_to_pod(
        &mut self,
        pod: &Pod,
        kind: Named<StepKind>,
        end: Time,
        duration_ns: u64,
        on: Option<&Text>,
        files: Option<u64>,
    ) {
        let index =
            self.pods.iter().rposition(|start| start.pod.uid == pod.uid).unwrap_or_else(|| {
                if self.pods.len() == MAX_PODS {
                    let oldest = self.pods.remove(0);
                    self.rank(oldest);
                }
                self.pods.push(Start { pod: pod.clone(), total_ns: 0, steps: Vec::new() });
                self.pods.len() - 1
            });
        let start = &mut self.pods[index];
        if pod.name.is_some() {
            start.pod.clone_from(pod);
        }
        if start.steps.len() < MAX_STEPS {
            let on = on.map(|on| clip(on, NAME_BYTES));
            start.steps.push(StartStep {
                kind,
                start: Time(end.0.saturating_sub_unsigned(duration_ns)),
                duration_ns,
                on,
                files,
            });
        }
    }

    fn rank(&mut self, mut start: Start) {
        start.steps.sort_by_key(|step| step.start);
        let mut busy_until = start.steps.first().map_or(0, |step| step.start.0);
        let is_part = |step: &&StartStep| {
            let follows = step.start.0.saturating_sub(busy_until) < MAX_PAUSE_NS;
            busy_until = busy_until.max(step.start.0.saturating_add_unsigned(step.duration_ns));
            follows
        };
        start.steps.truncate(start.steps.iter().take_while(is_part).count());
        // Of its containers, only the first one after the last step is kept.
        let last =
            start.steps.iter().rposition(|step| step.kind != StepKind::Container).unwrap_or(0);
        let mut index = 0..;
        start
            .steps
            .retain(|step| index.next() == Some(last + 1) || step.kind != StepKind::Container);
        // A start that has only mounts shows among the slowest actions.
        if start
            .steps
            .iter()
            .any(|step| step.kind != StepKind::Mount && step.kind != StepKind::Container)
        {
            start.steps.iter().for_each(|step| add(&mut start.total_ns, step.duration_ns));
            self.slowest.push(start);
            self.slowest.sort_by_key(|start| Reverse(start.total_ns));
            self.slowest.truncate(MAX_SLOWEST);
        }
    }

    /// The rows for the kinds of step, with the greatest total first, and the slowest starts.
    pub fn finish(mut self) -> (Vec<StepRow>, Vec<Start>) {
        std::mem::take(&mut self.pods).into_iter().for_each(|start| self.rank(start));
        let row = |(kind, latency): (Option<String>, Latency)| StepRow {
            kind: kind.unwrap_or(OTHERS.to_owned()),
            latency: latency.summary(),
        };
        let mut rows: Vec<StepRow> = self.kinds.into_rows().map(row).collect();
        rows.sort_by_key(|row| Reverse(row.latency.total_ns));
        (rows, self.slowest)
    }
}
