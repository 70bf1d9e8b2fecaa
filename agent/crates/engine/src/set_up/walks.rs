//! Joins the changes that the probes count into walks, such as kubelet's recursive chown for `fsGroup`.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::probes::steps::{ChangedPlace, FileChanges};
use mountscope_model::{
    event::{Monotonic, StepKind, Text},
    table::{Table, path},
};

use super::Step;
use crate::workload::volume_path;

/// Changes of one kind on one volume that are less than this far apart are one walk.
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// A walk that has changed nothing for this long is no longer shown as under way.
const STILL_RUNNING: Duration = Duration::from_secs(1);
/// Fewer files than this are no walk.
const MIN_FILES: u64 = 10;
/// kubelet walks each ConfigMap and Secret again about once a minute, which is of interest only if it takes this long.
const NOTABLE_FOR_SETTINGS: Duration = Duration::from_secs(1);
const MAX_WALKS: usize = 256;
const MAX_PROCESSES: usize = 8;

struct Walk {
    /// What each process has done, in the order in which they began.
    parts: Vec<FileChanges>,
    last: Monotonic,
    device: Option<Text>,
    holds_settings: bool,
}

#[derive(Default)]
pub struct Walks {
    open: HashMap<(Text, StepKind), Walk>,
    /// Those that a later one on the same volume has put an end to.
    ended: Vec<Step>,
}

impl Walk {
    /// This leaves out the programs that make the files too, and is `None` if only a few stray changes are left.
    fn to_step(&self, target: &Text) -> Option<Step> {
        let only_changes =
            |part: &&FileChanges| part.after_writes * 4 < part.calls[0].max(part.calls[1]);
        let mut parts = self.parts.iter().filter(only_changes);
        let mut all = parts.next()?.clone();
        parts.for_each(|part| join(&mut all, part));
        let FileChanges { kind, process, first, last, calls: [owners, modes], .. } = all;
        let files = owners.max(modes);
        let is_walk =
            files >= MIN_FILES && (!self.holds_settings || last - first >= NOTABLE_FOR_SETTINGS);
        is_walk.then(|| Step {
            target: Some(target.clone()),
            device: self.device.clone(),
            files: Some(files),
            ..Step::new(kind, first, last, Some(process))
        })
    }
}

fn join(known: &mut FileChanges, more: &FileChanges) {
    known.first = known.first.min(more.first);
    known.last = known.last.max(more.last);
    known.calls = [0, 1].map(|index| known.calls[index] + more.calls[index]);
    known.after_writes += more.after_writes;
}

impl Walks {
    pub fn add(&mut self, changes: &FileChanges, table: &Table, home_ns: u32) {
        let Some(target) = volume_of(changes, table, home_ns) else { return };
        let key = (target, changes.kind);
        match self.open.get_mut(&key) {
            Some(Walk { parts, last, .. }) if changes.first - *last < MAX_PAUSE => {
                *last = changes.last.max(*last);
                let own = parts.iter().position(|part| part.process.pid == changes.process.pid);
                // `find -exec chown` has a process for each file.
                match own.or((parts.len() >= MAX_PROCESSES).then_some(MAX_PROCESSES - 1)) {
                    Some(index) => join(&mut parts[index], changes),
                    None => parts.push(changes.clone()),
                }
                return;
            }
            Some(earlier) => self.ended.extend(earlier.to_step(&key.0)),
            None => {}
        }
        let source = table.visible_at(&key.0).and_then(|entry| entry.mount.source.clone());
        let walk = Walk {
            parts: vec![changes.clone()],
            last: changes.last,
            device: source.filter(|source| source.starts_with(b"/dev/")),
            holds_settings: volume_path(&key.0).is_some_and(|volume| volume.holds_settings),
        };
        if self.open.len() < MAX_WALKS || self.open.contains_key(&key) {
            self.open.insert(key, walk);
        }
    }

    pub fn take_ended(&mut self, now: Monotonic) -> impl Iterator<Item = Step> {
        let over = self.open.extract_if(move |_, walk| now - walk.last >= MAX_PAUSE);
        self.ended.drain(..).chain(over.filter_map(|((target, _), walk)| walk.to_step(&target)))
    }

    pub fn take_those_on(&mut self, target: &Text) -> impl Iterator<Item = Step> {
        let its_own = self.open.extract_if(move |(other, _), _| other == target);
        its_own.filter_map(|((target, _), walk)| walk.to_step(&target))
    }

    pub fn steps(&self, now: Monotonic) -> impl Iterator<Item = Step> {
        let steps = self.open.iter().filter_map(|((target, _), walk)| walk.to_step(target));
        steps.map(move |step| Step { is_running: now - step.ended < STILL_RUNNING, ..step })
    }
}

/// The path of the volume in which the changes were made: one of kubelet's, or any other mount but the root.
fn volume_of(changes: &FileChanges, table: &Table, home_ns: u32) -> Option<Text> {
    let is_at_home = changes.mnt_ns == home_ns;
    let mount = match &changes.place {
        ChangedPlace::Path(written) => {
            let path = path::normalize(written).ok()?;
            if let Some(volume) = volume_path(&path) {
                return Some(volume.root);
            }
            &*table.containing(&path).filter(|_| is_at_home)?.mount
        }
        ChangedPlace::Mount { id, .. } if is_at_home => table.by_id(*id)?,
        // An init container changes its pod's volume through a mount of its own.
        ChangedPlace::Mount { dev, .. } => {
            let cgroup = changes.process.cgroup.as_ref()?;
            let uid = mountscope_model::kubelet::ids::in_cgroup(cgroup).pod?.uid;
            let mut own = table
                .entries_of_dev(*dev)
                .filter_map(|entry| volume_path(&entry.mount.target))
                .filter(|volume| volume.pod.as_ref() == Some(&uid));
            let first = own.next()?;
            return own.all(|other| other.root == first.root).then_some(first.root);
        }
    };
    (*mount.target != *b"/" && !mount.is_virtual()).then(|| mount.target.clone())
}
