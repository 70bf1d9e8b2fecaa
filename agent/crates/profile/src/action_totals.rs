//! Adds up actions for a report: by operation, by caller and over time. It also keeps the slowest
//! actions, and counts the failures by cause.

use std::cmp::Reverse;

use mountscope_model::event::{CallError, Pod, Syscall, Text, error_hint};

use super::{
    Action, By, Kind, Record,
    bounded::{Groups, Recent},
    latency::{Heat, Latency, Outcome},
    report::{FailureRow, GroupRow, OTHERS, OperationRow},
};

const MAX_SLOWEST: usize = 10;

type Cause = (Kind, Syscall, Option<Text>, CallError);

#[derive(Default)]
pub struct Actions {
    pub by: Option<By>,
    pub total: Latency,
    pub abandoned: u64,
    pub heat: Heat,
    pub slowest: Vec<Action>,
    operations: Groups<(Kind, Option<Text>), Latency, 256>,
    groups: Groups<Option<Text>, (Latency, Option<Pod>), 2000>,
    failures: Groups<Cause, (u64, Option<Action>), 256>,
    named_pods: Recent<String, Option<Pod>, 2048>,
}

impl Actions {
    pub fn new(by: Option<By>) -> Self {
        Self { by, ..Self::default() }
    }

    /// Remembers a pod's name, and fills it in on the pod's group and on the slowest actions. A
    /// pod's first events have only its uid, so those may have been counted without a name.
    pub fn learn_name(&mut self, pod: &Pod) {
        if pod.name.is_none()
            || self.named_pods.entry(pod.uid.clone()).replace(pod.clone()).is_some()
        {
            return;
        }
        let group = self.groups.existing(Some(pod.uid.clone().into())).map(|(_, pod)| pod);
        for known in self.slowest.iter_mut().map(|action| &mut action.pod).chain(group).flatten() {
            if known.uid == pod.uid {
                known.clone_from(pod);
            }
        }
    }

    /// Fills in a pod's name, if some event has given it.
    pub fn name(&self, pod: &mut Pod) {
        if let Some(Some(named)) = self.named_pods.get(&pod.uid).filter(|_| pod.name.is_none()) {
            pod.clone_from(named);
        }
    }

    /// A step of a volume's set-up is no action, but it counts for its pod, its program and its node.
    pub fn charge_step(&mut self, record: &Record, duration_ns: u64) {
        let mut pod = record.pod.clone();
        pod.iter_mut().for_each(|pod| self.name(pod));
        let comm = record.process.as_ref().and_then(|process| process.comm.as_ref());
        if let Some(group) = self.group(comm, pod.as_ref(), &record.node) {
            group.record(duration_ns, Outcome::Done);
        }
    }

    /// The sums of the group that `--by` gives a caller, or `None` without that flag.
    fn group(
        &mut self,
        comm: Option<&Text>,
        pod: Option<&Pod>,
        node: &str,
    ) -> Option<&mut Latency> {
        let by = self.by?;
        let (latency, known) = self.groups.entry(match by {
            By::Process => comm.cloned(),
            By::Pod => pod.map(|pod| pod.uid.clone().into()),
            By::Node => Some(node.into()),
        });
        if by == By::Pod && known.as_ref().is_none_or(|known| known.name.is_none()) {
            *known = pod.cloned();
        }
        Some(latency)
    }

    pub fn add(&mut self, mut action: Action) {
        action.pod.iter_mut().for_each(|pod| self.name(pod));
        let duration = action.duration_ns;
        let outcome = action.outcome();
        self.total.record_action(&action);
        self.abandoned += u64::from(action.abandoned);
        self.heat.record(action.time, duration);
        self.operations.entry((action.operation, action.fstype.clone())).record_action(&action);
        if let Some(group) = self.group(action.comm(), action.pod.as_ref(), &action.node) {
            group.record_action(&action);
        }
        if let Some(error) = action.error.as_ref().filter(|_| outcome == Outcome::Failure) {
            let cause = (action.operation, action.syscall, action.fstype.clone(), error.clone());
            let (count, first) = self.failures.entry(cause);
            *count += 1;
            first.get_or_insert_with(|| action.clone());
        }
        let rank = self.slowest.partition_point(|other| other.duration_ns >= duration);
        if rank < MAX_SLOWEST {
            self.slowest.insert(rank, action);
            self.slowest.truncate(MAX_SLOWEST);
        }
    }

    pub fn overflowed(&self) -> bool {
        self.operations.overflowed() || self.groups.overflowed() || self.failures.overflowed()
    }

    /// Takes the rows for the operations, with the greatest total time first.
    pub fn take_operations(&mut self) -> Vec<OperationRow> {
        let rows = std::mem::take(&mut self.operations).into_rows().map(|(key, latency)| {
            let (operation, fstype) = key.unzip();
            OperationRow { operation, fstype: fstype.flatten(), latency: latency.summary() }
        });
        sorted(rows, |row| row.latency.total_ns)
    }

    pub fn take_groups(&mut self) -> Vec<GroupRow> {
        let nameless = if self.by == Some(By::Pod) { "(no pod)" } else { "(unknown)" };
        let rows = std::mem::take(&mut self.groups).into_rows().map(|(key, (latency, pod))| {
            let (name, pod_uid) = match (key, pod) {
                (None, _) => (OTHERS.into(), None),
                (Some(uid), Some(pod)) => (pod.to_string().into(), uid),
                (Some(name), None) => (name.unwrap_or(nameless.into()), None),
            };
            GroupRow { name, pod_uid, latency: latency.summary() }
        });
        sorted(rows, |row| row.latency.total_ns)
    }

    pub fn take_failures(&mut self) -> Vec<FailureRow> {
        let row = |(cause, (count, first)): (Option<Cause>, (u64, Option<Action>))| FailureRow {
            operation: cause.as_ref().map(|cause| cause.0),
            syscall: cause.as_ref().map(|cause| cause.1),
            fstype: cause.as_ref().and_then(|cause| cause.2.clone()),
            hint: cause
                .as_ref()
                .and_then(|(_, syscall, _, error)| error_hint(*syscall, error.known()?)),
            error: cause.map_or(OTHERS.to_owned(), |cause| cause.3.to_string()),
            count,
            first,
        };
        sorted(std::mem::take(&mut self.failures).into_rows().map(row), |row| row.count)
    }
}

fn sorted<T>(rows: impl Iterator<Item = T>, weight: impl Fn(&T) -> u64) -> Vec<T> {
    let mut rows: Vec<T> = rows.collect();
    rows.sort_by_key(|row| Reverse(weight(row)));
    rows
}
