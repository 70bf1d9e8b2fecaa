//! Keeps the steps of each volume that has come up, and turns them into events.
//!
//! A tool knows only its device. Whose volume that is shows when it is mounted, or bound into a pod's directory, so
//! the step's event is held back for a moment.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::steps::Tool;
use mountscope_model::{
    event::{Event, Payload, Process, StepKind, Text, VolumeStep},
    table::{Dev, Mount, Table},
    units,
};
use mountscope_sys::clock::{Monotonic, Now};

use crate::workload::volume_path;

/// An event waits this long, after the latest work on its device, for the pod that it belongs to.
const MAX_HOLD: Duration = Duration::from_secs(5);
/// The steps on a device that is not mounted are forgotten after this long.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// A mount's change to the table is at most this far from the end of its call.
const SAME_MOUNT: Duration = Duration::from_secs(2);
const MAX_TIMELINES: usize = 4096;
const MAX_STEPS: usize = 24;
const MAX_LOOSE_STEPS: usize = 512;

#[derive(Clone)]
pub struct Step {
    pub kind: StepKind,
    pub started: Monotonic,
    pub ended: Monotonic,
    pub is_running: bool,
    pub target: Option<Text>,
    /// The device as it was written, and its number if that is known.
    pub device: Option<Text>,
    pub number: Option<Dev>,
    pub files: Option<u64>,
    pub process: Option<Arc<Process>>,
}

impl Step {
    pub fn new(
        kind: StepKind,
        started: Monotonic,
        ended: Monotonic,
        process: Option<Arc<Process>>,
    ) -> Self {
        Self {
            kind,
            started,
            ended,
            is_running: false,
            target: None,
            device: None,
            number: None,
            files: None,
            process,
        }
    }

    pub(super) fn of_tool(tool: &Tool, ended: Monotonic) -> Self {
        Self {
            target: tool.target.clone(),
            device: tool.device.as_ref().map(|device| device.written.clone()),
            number: tool.device.as_ref().and_then(|device| device.number),
            ..Self::new(tool.kind, tool.started, ended, Some(tool.process.clone()))
        }
    }

    /// btrfs has a number of its own, so its device is known only by its name.
    fn is_on_device_of(&self, mount: &Mount) -> bool {
        self.number == Some(mount.dev) || self.device.is_some() && self.device == mount.source
    }

    fn has_device_of(&self, other: &Self) -> bool {
        self.number.is_some() && self.number == other.number
            || self.device.is_some() && self.device == other.device
    }
}

#[derive(Default)]
pub struct Timelines {
    /// By the target. Each lasts as long as its mount.
    by_target: HashMap<Text, Vec<Step>>,
    /// The steps on devices that are not mounted, oldest first.
    loose: Vec<Step>,
    /// Those whose events are still to be written.
    held: Vec<Step>,
    /// The latest call that has made a mount which the table does not have yet, with its start and its end.
    early_call: Option<(Text, Monotonic, Monotonic)>,
}

impl Timelines {
    pub fn add(&mut self, mut step: Step, table: &Table) {
        if step.kind == StepKind::Mount {
            return step
                .target
                .iter()
                .for_each(|target| self.note_mount_time(target, step.started, step.ended));
        }
        if step.target.is_none() {
            let by_number = step.number.into_iter().flat_map(|number| table.entries_of_dev(number));
            let first =
                by_number.min_by_key(|entry| entry.mount.uid).map(|entry| &entry.mount.target);
            let by_name = || {
                let is_its_mount =
                    |mount: &Step| mount.kind == StepKind::Mount && mount.has_device_of(&step);
                self.by_target
                    .values()
                    .flatten()
                    .filter(|mount| is_its_mount(mount))
                    .min_by_key(|mount| mount.started)?
                    .target
                    .as_ref()
            };
            step.target = first.or_else(by_name).cloned();
        }
        if self.held.len() < MAX_LOOSE_STEPS {
            self.held.push(step.clone());
        }
        match step.target.clone() {
            Some(target) => self.append(target, step),
            None => {
                self.loose.drain(..self.loose.len().saturating_sub(MAX_LOOSE_STEPS - 1));
                self.loose.push(step);
            }
        }
    }

    fn append(&mut self, target: Text, step: Step) {
        if self.by_target.len() >= MAX_TIMELINES && !self.by_target.contains_key(&target) {
            // A volume that is a plain directory has no unmount to end its timeline.
            let mut ends: Vec<Monotonic> =
                self.by_target.values().filter_map(|steps| Some(steps.last()?.ended)).collect();
            let middle = ends.len() / 2;
            let median = *ends.select_nth_unstable(middle).1;
            self.by_target.retain(|_, steps| steps.last().is_some_and(|step| step.ended > median));
        }
        let steps = self.by_target.entry(target).or_insert_with(|| Vec::with_capacity(1));
        // The first steps are the set-up. It is the later ones, such as regular probes, that make room.
        if steps.len() == MAX_STEPS {
            steps.remove(MAX_STEPS / 2);
        }
        steps.push(step);
    }

    pub fn note_mounted(&mut self, mount: &Mount, process: Option<Arc<Process>>, now: Monotonic) {
        let device = mount.source.clone().filter(|source| source.starts_with(b"/dev/"));
        let target = &mount.target;
        if device.is_none()
            && !mount.is_remote()
            && self.loose.is_empty()
            && volume_path(target).is_none()
        {
            return;
        }
        for step in
            self.held.iter_mut().filter(|step| step.target.is_none() && step.is_on_device_of(mount))
        {
            step.target = Some(target.clone());
        }
        for step in Vec::from_iter(self.loose.extract_if(.., |step| step.is_on_device_of(mount))) {
            self.append(target.clone(), Step { target: Some(target.clone()), ..step });
        }
        let early = self
            .early_call
            .take_if(|(other, _, ended)| other == target && now - *ended < SAME_MOUNT);
        let (started, ended) = early.map_or((now, now), |(_, started, ended)| (started, ended));
        let step = Step {
            target: Some(target.clone()),
            device,
            ..Step::new(StepKind::Mount, started, ended, process)
        };
        self.append(target.clone(), step);
    }

    /// Takes in for how long a call or a helper has worked on a mount that it has made.
    pub fn note_mount_time(&mut self, target: &Text, started: Monotonic, ended: Monotonic) {
        let is_its_own = |step: &&mut Step| step.kind == StepKind::Mount && step.ended >= started;
        match self.by_target.get_mut(target).and_then(|steps| steps.iter_mut().rfind(is_its_own)) {
            // The table may have learnt of it long after the call.
            Some(step) if step.started == step.ended => {
                (step.started, step.ended) = (started, ended)
            }
            Some(step) => {
                (step.started, step.ended) = (step.started.min(started), step.ended.max(ended))
            }
            None => self.early_call = Some((target.clone(), started, ended)),
        }
    }

    pub fn note_unmounted(&mut self, mount: &Mount, table: &Table, now: Now) -> Vec<Event> {
        if !self.by_target.is_empty() && table.visible_at(&mount.target).is_none() {
            self.by_target.remove(&mount.target);
        }
        let is_its_own = |step: &mut Step| {
            step.target.as_ref() == Some(&mount.target)
                || step.target.is_some() && step.is_on_device_of(mount)
        };
        let is_of_pod = || volume_path(&mount.target).is_some_and(|volume| volume.pod.is_some());
        let to_event = |step: Step| {
            let target = if step.files.is_none() && is_of_pod() {
                Some(mount.target.clone())
            } else {
                step.target.clone()
            };
            event_of(Step { target, ..step }, table, now)
        };
        self.held.extract_if(.., is_its_own).map(to_event).collect()
    }

    /// The events of the steps whose pod is known, or is not going to be.
    pub fn take_events(&mut self, running: &[Tool], table: &Table, now: Now) -> Vec<Event> {
        self.loose.retain(|step| now.monotonic - step.ended < FORGET_AFTER);
        let is_ready = |step: &Step| {
            if step
                .target
                .as_ref()
                .is_some_and(|target| !is_staging(target) || pods_path(target, table).is_some())
            {
                return true;
            }
            let own = step
                .target
                .as_ref()
                .and_then(|target| self.by_target.get(target))
                .unwrap_or(&self.loose);
            let latest = own
                .iter()
                .filter(|other| step.target.is_some() || other.has_device_of(step))
                .map(|other| other.ended)
                .max();
            let is_busy =
                running.iter().any(|tool| Step::of_tool(tool, now.monotonic).has_device_of(step));
            !is_busy && now.monotonic - latest.unwrap_or(step.ended) >= MAX_HOLD
                || now.monotonic - step.ended >= FORGET_AFTER
        };
        let (ready, held): (Vec<Step>, Vec<Step>) = self.held.iter().cloned().partition(is_ready);
        self.held = held;
        ready.into_iter().map(|step| event_of(step, table, now)).collect()
    }

    pub fn take_all_events(&mut self, table: &Table, now: Now) -> Vec<Event> {
        self.held.drain(..).map(|step| event_of(step, table, now)).collect()
    }

    /// `target`, and the earlier mounts of the same thing of which it may be a bind. Other pods' are left out.
    pub fn related_to(&self, target: &[u8], table: &Table) -> Vec<Text> {
        let mut targets = vec![Text::copy(target)];
        let Some(own) = table.visible_at(target).map(|entry| &entry.mount) else { return targets };
        let is_origin = |other: &Mount| {
            other.uid != own.uid
                && other.source == own.source
                && match volume_path(&other.target) {
                    Some(volume) => volume.pod.is_none(),
                    None => self
                        .by_target
                        .get(&other.target)
                        .is_some_and(|steps| steps.iter().any(|step| step.number == Some(own.dev))),
                }
        };
        let others = table.entries_of_dev(own.dev).map(|entry| &entry.mount);
        targets.extend(others.filter(|other| is_origin(other)).map(|other| other.target.clone()));
        targets
    }

    pub fn steps_on(&self, targets: &[Text]) -> Vec<Step> {
        targets.iter().filter_map(|target| self.by_target.get(target)).flatten().cloned().collect()
    }

    pub fn of_unmounted_devices(&self) -> impl Iterator<Item = &Step> {
        self.loose.iter()
    }
}

fn is_staging(target: &Text) -> bool {
    volume_path(target).is_some_and(|volume| volume.pod.is_none())
}

/// The first bind of a staging mount in a pod's directory.
fn pods_path(staging: &Text, table: &Table) -> Option<Text> {
    let staged = &table.visible_at(staging)?.mount;
    let is_published = |mount: &&Arc<Mount>| {
        mount.source == staged.source
            && volume_path(&mount.target).is_some_and(|volume| volume.pod.is_some())
    };
    let binds = table.entries_of_dev(staged.dev).map(|entry| &entry.mount).filter(is_published);
    binds.min_by_key(|mount| mount.uid).map(|mount| mount.target.clone())
}

fn event_of(step: Step, table: &Table, now: Now) -> Event {
    let Step { kind, started, ended, target, device, files, process, .. } = step;
    let target = target.map(|target| {
        is_staging(&target).then(|| pods_path(&target, table)).flatten().unwrap_or(target)
    });
    let step = VolumeStep {
        kind,
        target,
        device,
        duration_ns: units::nanoseconds(ended - started),
        files,
    };
    Event::new(now.wall_time_of(ended).into(), Payload::VolumeStep { step }).by(process)
}
