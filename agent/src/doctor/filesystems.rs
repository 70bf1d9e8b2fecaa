//! Gathers the mounts of all namespaces by their filesystems, and makes one finding of each sick one.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::report::{ContainerMount, Finding, Kind, Report, Sufferers};
use crate::{
    answers::Unchecked,
    event::{Health, Text},
    health::{Patient, Prober, Terms, Verdict},
    kernel::Kernel,
    table::{Dev, Entry, Table},
};

/// What is probed on its own: a filesystem, and for NFS one directory of it. That directory can be
/// stale while the others are not.
type Key = (Dev, Option<Text>);

struct Group {
    /// The mount that is easiest to reach, followed by the filesystems that it is behind.
    patients: Vec<Patient>,
    is_writable: bool,
    sufferers: Sufferers,
}

pub struct Filesystems<'a> {
    prober: &'a Prober,
    groups: BTreeMap<Key, Group>,
    /// The filesystems that are fine at a glance, which on a large node is nearly all. Their mounts are
    /// not kept.
    fine: HashSet<Dev>,
}

impl<'a> Filesystems<'a> {
    pub fn new(prober: &'a Prober) -> Self {
        Self { prober, groups: BTreeMap::new(), fine: HashSet::default() }
    }

    /// `container` is the namespace that `table` is of, with the thread that sees it, unless it is home.
    pub fn add(&mut self, entry: &Entry, table: &Table, container: Option<(&ContainerMount, u32)>) {
        let mount = &entry.mount;
        let key = (mount.dev, mount.is_nfs().then(|| mount.directory()));
        // A read-only mount is fine in itself, but says nothing of its filesystem's other mounts.
        let is_fine =
            || self.prober.is_obviously_fine(mount, mount.has_super_option(b"ro") != Some(true));
        if self.fine.contains(&mount.dev) || !self.groups.contains_key(&key) && is_fine() {
            self.fine.insert(mount.dev);
            return;
        }
        let patients = Patient::with_those_above(entry, table, container.map(|(_, thread)| thread));
        let new = || Group {
            patients: patients.clone(),
            is_writable: false,
            sufferers: Sufferers::default(),
        };
        let group = self.groups.entry(key).or_insert_with(new);
        group.is_writable |= patients[0].is_writable;
        group.sufferers.add(&mount.target, container.map(|(container, _)| container));
        if patients[0].difficulty() < group.patients[0].difficulty() {
            group.patients = patients;
        }
    }

    /// Adds the findings to `report`, and gives the filesystems that are sick.
    pub async fn examine(
        mut self,
        kernel: Option<&Kernel>,
        terms: Terms,
        report: &mut Report,
    ) -> HashSet<Dev> {
        let devs: HashSet<Dev> =
            self.groups.keys().map(|(dev, _)| *dev).chain(self.fine.clone()).collect();
        report.checked.filesystems = devs.len();
        // An overlay is as healthy as its layers, and its mounts are among the sufferers of a sick one.
        let layers_of = |dev: Dev, group: &Group| {
            let signs =
                kernel.filter(|_| *group.patients[0].mount.fstype == *b"overlay")?.signs(dev)?;
            let are_known =
                signs.upper_layer.iter().chain(&signs.lower_layers).all(|it| devs.contains(it));
            (signs.is_understood && are_known).then_some((signs.upper_layer, signs.lower_layers))
        };
        let layers: HashMap<Dev, _> = self
            .groups
            .iter()
            .filter_map(|((dev, _), it)| Some((*dev, layers_of(*dev, it)?)))
            .collect();
        let overlays: Vec<(Key, Group)> =
            self.groups.extract_if(.., |(dev, _), _| layers.contains_key(dev)).collect();

        let own =
            |group: &Group| Patient { is_writable: group.is_writable, ..group.patients[0].clone() };
        let mut patients: Vec<Patient> = self.groups.values().map(own).collect();
        let mut known: HashSet<Dev> = patients.iter().map(|patient| patient.mount.dev).collect();
        let above = self.groups.values().flat_map(|group| &group.patients[1..]);
        patients.extend(above.filter(|patient| known.insert(patient.mount.dev)).cloned());
        let verdicts = self.prober.examine(&patients, terms).await;

        let (mut sick, mut unknown) = (BTreeMap::<(Dev, Kind), Sick>::new(), Vec::new());
        for (((dev, _), group), verdict) in self.groups.into_iter().zip(verdicts) {
            let Group { patients, sufferers, .. } = group;
            match Kind::of(verdict.health) {
                Some(kind) => {
                    let dev = verdict.origin.unwrap_or(dev);
                    let new = || Sick {
                        patient: patients[0].clone(),
                        verdict,
                        sufferers: Sufferers::default(),
                    };
                    sick.entry((dev, kind)).or_insert_with(new).sufferers.merge(sufferers);
                }
                None if verdict.health == Health::Ok => {}
                None => unknown.push((verdict.detail, name_in_procfs(&patients[0]))),
            }
        }
        for ((dev, _), group) in overlays {
            let (upper, lower) = &layers[&dev];
            let affects = |(dev, kind): &(Dev, Kind)| {
                Some(*dev) == *upper
                    || lower.contains(dev) && !matches!(kind, Kind::Full | Kind::ReadOnly)
            };
            let layers = sick.iter_mut().filter(|(key, _)| affects(key));
            layers.for_each(|(_, layer)| layer.sufferers.merge(group.sufferers.clone()));
        }
        report.unchecked.extend(Unchecked::grouped(unknown));
        let devs = sick.keys().map(|(dev, _)| *dev).collect();
        report.findings.extend(sick.into_iter().map(|((_, kind), sick)| sick.finding(kind)));
        devs
    }
}

/// A path by which a mount can be named to `why`, whichever namespace it is in.
fn name_in_procfs(Patient { mount, thread, .. }: &Patient) -> Text {
    let start = thread.map(|thread| format!("/proc/{thread}/root")).unwrap_or_default();
    [start.as_bytes(), &mount.target].concat().into()
}

struct Sick {
    patient: Patient,
    verdict: Verdict,
    sufferers: Sufferers,
}

impl Sick {
    fn finding(self, kind: Kind) -> Finding {
        let (mount, Verdict { detail, mut remedy, .. }) = (&self.patient.mount, self.verdict);
        let source =
            mount.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
        let mut message =
            format!("{} ({}{source}): {detail}", self.sufferers.first(), mount.fstype);
        if let Some(thread) = self.patient.thread.filter(|_| self.sufferers.targets.is_empty()) {
            message.push_str(". The host does not have this mount, or has it no longer");
            remedy = match kind {
                Kind::Disconnected | Kind::Stale => {
                    "restart these containers, which keep the dead mount \
                                                     however often the host mounts it afresh"
                        .to_owned()
                }
                Kind::Failed | Kind::ReadOnly => remedy,
                _ => format!(
                    "in the namespace of process {thread} (`nsenter --mount --target {thread}`), {remedy}"
                ),
            };
        }
        if self.patient.is_covered {
            remedy =
                format!("unmount what covers it, which `mountscope why` lists, and then, {remedy}");
        }
        self.sufferers.of(Finding::new(kind, message, remedy))
    }
}
