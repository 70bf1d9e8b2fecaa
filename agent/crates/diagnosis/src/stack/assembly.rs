//! Joins what is known of a filesystem, of its devices and of its server into one tree.

use std::cell::OnceCell;

use foldhash::{HashMap, HashSet};
use mountscope_engine::findings::Draft;
use mountscope_model::{
    event::{FindingKind, Health, LayerKind, Process},
    table::Dev,
};

use super::{Coupling, Effect, Node, devices::Support};
use crate::{
    evidence::filesystems::Backing,
    health::{Fault, Shortage},
    judges::Evidence,
};

/// No stack is followed further down than this, since a loop device's file could lead back to itself.
const MAX_DEPTH: u32 = 16;

pub struct Assembler<'a> {
    pub(super) evidence: &'a Evidence<'a>,
    /// What has been found of each filesystem by itself, the worst first.
    findings: HashMap<Dev, Vec<&'a Draft>>,
    pub(super) networks_in_use: OnceCell<Option<HashSet<u32>>>,
}

impl<'a> Assembler<'a> {
    pub fn new(evidence: &'a Evidence<'a>, drafts: impl IntoIterator<Item = &'a Draft>) -> Self {
        let mut findings = HashMap::<Dev, Vec<&Draft>>::default();
        for draft in drafts
            .into_iter()
            .filter(|draft| Health::of(draft.kind).is_some() && !draft.is_from_below)
        {
            draft
                .affected
                .filesystem
                .into_iter()
                .for_each(|dev| findings.entry(dev).or_default().push(draft));
        }
        findings.values_mut().for_each(|drafts| drafts.sort_by_key(|draft| draft.kind));
        Self { evidence, findings, networks_in_use: OnceCell::new() }
    }

    /// The stack of a filesystem. `faults` are the kinds of those of its findings that are of interest, the worst
    /// first.
    pub fn stack_of(&self, dev: Dev, faults: &[FindingKind]) -> Node {
        let mut top = self.filesystem(dev, faults, 0);
        top.set_depth(0);
        top
    }

    fn filesystem(&self, dev: Dev, faults: &[FindingKind], depth: u32) -> Node {
        let Evidence { engine, filesystems, .. } = self.evidence;
        let mount = engine
            .last_table(|home| {
                let own = home.entries_of_dev(dev).filter(|entry| !entry.covered).take(64);
                own.min_by_key(|entry| (entry.mount.root.as_deref() != Some(b"/"), entry.mount.uid))
                    .map(|entry| entry.mount.clone())
            })
            .or_else(|| filesystems.any_mount_of(dev));
        let name = mount
            .as_ref()
            .map_or_else(|| format!("the device {dev}"), |mount| mount.target.to_string());
        let mut node = Node { dev: Some(dev), ..Node::new(LayerKind::Filesystem, name, "ok") };
        if let Some(kind) = faults.first() {
            node = self.with_fault(node, dev, *kind);
        }
        if depth >= MAX_DEPTH {
            return node;
        }
        node.below = match (filesystems.backings.get(&dev), &mount) {
            (Some(Backing::Disks(disks)), _) => {
                // A btrfs on several devices shows by itself whether it can do without one.
                node.coupling =
                    if disks.len() > 1 { Coupling::Redundant } else { Coupling::Direct };
                disks.iter().flat_map(|disk| self.device(*disk, depth + 1)).collect()
            }
            (Some(Backing::Server(_)), Some(mount)) => self.servers(dev, mount, faults),
            _ => {
                let mut layers = filesystems.layers_of(Some(dev));
                layers.sort();
                layers.dedup();
                layers.into_iter().map(|layer| self.lower_filesystem(layer, depth + 1)).collect()
            }
        };
        node
    }

    /// A stale directory and a quota are faults of one part of a filesystem, which need not be the part that is used.
    fn lower_filesystem(&self, dev: Dev, depth: u32) -> Node {
        let has_quota_only = || {
            self.evidence.filesystems.faults_of(dev).all(|fault| !matches!(fault, Fault::Full(_)))
        };
        let is_of_whole = |draft: &&&Draft| {
            draft.kind != FindingKind::Stale
                && (draft.kind != FindingKind::Full || draft.is_symptom || !has_quota_only())
        };
        let drafts = self.findings.get(&dev).into_iter().flatten().filter(is_of_whole);
        self.filesystem(dev, &Vec::from_iter(drafts.map(|draft| draft.kind)), depth)
    }

    fn with_fault(&self, mut node: Node, dev: Dev, kind: FindingKind) -> Node {
        let Evidence { engine, filesystems, .. } = self.evidence;
        let fault = filesystems.faults_of(dev).find(|fault| fault.kind() == kind);
        let is_frozen = fault == Some(&Fault::Frozen);
        node.layer.state = if is_frozen { "frozen".to_owned() } else { kind.to_string() };
        node.stops_only_writes = fault.is_some_and(Fault::stops_only_writes);
        if let Some(freezer) = is_frozen.then(|| engine.calls().freezer_of(dev)).flatten() {
            node.layer.pod = engine.names().workload_in(freezer.cgroup.as_ref()).pod;
            node.layer.process = Some(Process::clone(&freezer));
        }
        let effect = match kind {
            FindingKind::Failed
            | FindingKind::ReadOnly
            | FindingKind::Disconnected
            | FindingKind::Denied => Some(Effect::Failed),
            FindingKind::Stalled | FindingKind::Unresponsive => Some(Effect::Stalled),
            FindingKind::Full if fault == Some(&Fault::Full(Shortage::Blocks)) => {
                Some(Effect::Full)
            }
            _ => None,
        };
        let draft = self
            .findings
            .get(&dev)
            .and_then(|drafts| drafts.iter().find(|draft| draft.kind == kind));
        let predicate = match kind {
            _ if is_frozen => "is frozen".to_owned(),
            FindingKind::Failed => "has failed".to_owned(),
            FindingKind::ReadOnly => "has become read-only".to_owned(),
            FindingKind::IoErrors => "has I/O errors".to_owned(),
            FindingKind::Denied => "is refused by its server".to_owned(),
            _ => format!("is {kind}"),
        };
        node.broken(
            effect,
            predicate,
            draft.map(|draft| draft.remedies.clone()).unwrap_or_default(),
        )
    }

    /// A device of an unknown kind, or a partition, is no layer, so this gives what is under it.
    fn device(&self, dev: Dev, depth: u32) -> Vec<Node> {
        let Some(reading) = self.evidence.devices.get(dev).filter(|_| depth < MAX_DEPTH) else {
            return Vec::new();
        };
        let below = reading.rests_on.iter().flat_map(|support| match *support {
            Support::Device(lower) => self.device(lower, depth + 1),
            Support::Filesystem(lower) => vec![self.lower_filesystem(lower, depth + 1)],
            Support::Ceph(image) => {
                let state =
                    self.evidence.engine.kernel().and_then(|kernel| kernel.ceph_of_image(image));
                Vec::from_iter(state.map(|state| self.ceph(&state, &[])))
            }
        });
        let Some(mut node) = reading.node.clone() else { return below.collect() };
        let known = node.below.len();
        node.below.extend(below);
        let hidden_paths = (known + reading.rests_on.len()).saturating_sub(node.below.len());
        vec![node.count_paths(hidden_paths)]
    }
}
