//! Gathers the mounts of all namespaces by their filesystems, and makes one finding of each faulty one.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use mountscope_bpf::kernel::SuperblockState;
use mountscope_model::{
    answers::{
        Unchecked,
        doctor::{ContainerMount, Finding, Kind, Report},
    },
    event::{Health, Text},
    table::{Dev, Entry, Mount, Table},
};

use super::affected::AffectedMounts;
use crate::health::{FilesystemToCheck, Verdict};

const RESTART_CONTAINERS: &str =
    "restart these containers, which keep the dead mount however often the host mounts it afresh";

/// What is checked on its own: a filesystem, and for NFS one directory of it. That directory can be
/// stale while the others are not.
type Key = (Dev, Option<Text>);

/// The mounts that share one verdict.
struct Group {
    /// The mount that is easiest to reach, followed by the filesystems that it is behind.
    filesystems: Vec<FilesystemToCheck>,
    is_writable: bool,
    affected_mounts: AffectedMounts,
}

/// An overlay is as healthy as its layers, so it gets no verdict of its own.
struct Overlay {
    upper: Option<Dev>,
    lower: Vec<Dev>,
    affected_mounts: AffectedMounts,
}

impl Overlay {
    /// A lower layer is never written to, so it does not matter if one is full or read-only.
    fn is_affected_by(&self, layer: Dev, kind: Kind) -> bool {
        let stops_only_writes = matches!(kind, Kind::Full | Kind::ReadOnly);
        self.upper == Some(layer) || self.lower.contains(&layer) && !stops_only_writes
    }
}

/// To use this, [`add`](Self::add) every mount and [set the overlays aside](Self::set_overlays_aside).
/// Then get verdicts on what is [`to_check`](Self::to_check), and [`report`](Self::report) them.
#[derive(Default)]
pub struct Filesystems {
    groups: BTreeMap<Key, Group>,
    overlays: Vec<Overlay>,
    /// The filesystems that are fine at a glance, which on a large node is nearly all. Their mounts are
    /// not kept.
    fine: HashSet<Dev>,
}

impl Filesystems {
    /// `container` is the namespace that `table` is of, with the thread that sees it, unless it is home.
    pub fn add(
        &mut self,
        entry: &Entry,
        table: &Table,
        container: Option<(&ContainerMount, u32)>,
        is_obviously_fine: impl Fn(&Mount) -> bool,
    ) {
        let mount = &entry.mount;
        let key = (mount.dev, mount.is_nfs().then(|| mount.directory()));
        if self.fine.contains(&mount.dev)
            || !self.groups.contains_key(&key) && is_obviously_fine(mount)
        {
            self.fine.insert(mount.dev);
            return;
        }
        let (container, thread) = container.unzip();
        let filesystems = FilesystemToCheck::with_those_above(entry, table, thread);
        let group = self.groups.entry(key).or_insert_with(|| Group {
            filesystems: filesystems.clone(),
            is_writable: false,
            affected_mounts: AffectedMounts::default(),
        });
        group.is_writable |= filesystems[0].is_writable;
        group.affected_mounts.add(&mount.target, container);
        if filesystems[0].difficulty() < group.filesystems[0].difficulty() {
            group.filesystems = filesystems;
        }
    }

    /// Every filesystem that has been added, unless it has been set aside.
    pub fn devices(&self) -> HashSet<Dev> {
        self.groups.keys().map(|(dev, _)| dev).chain(&self.fine).copied().collect()
    }

    /// Spares an overlay its own check if all of its layers are among the filesystems.
    pub fn set_overlays_aside(&mut self, state_of: impl Fn(Dev) -> Option<SuperblockState>) {
        let devices = self.devices();
        let has_known_layers = |state: &SuperblockState| {
            let mut layers = state.upper_layer.iter().chain(&state.lower_layers);
            state.is_understood && layers.all(|layer| devices.contains(layer))
        };
        let mut states: HashMap<Dev, SuperblockState> = self
            .groups
            .iter()
            .filter(|(_, group)| group.filesystems[0].mount.is_overlay())
            .filter_map(|((dev, _), _)| Some((*dev, state_of(*dev).filter(has_known_layers)?)))
            .collect();
        self.groups.retain(|(dev, _), group| {
            let Some(state) = states.remove(dev) else { return true };
            self.overlays.push(Overlay {
                upper: state.upper_layer,
                lower: state.lower_layers,
                affected_mounts: std::mem::take(&mut group.affected_mounts),
            });
            false
        });
    }

    /// One mount of each group, followed by any other filesystems that those are behind.
    pub fn to_check(&self) -> Vec<FilesystemToCheck> {
        let own = |group: &Group| FilesystemToCheck {
            is_writable: group.is_writable,
            ..group.filesystems[0].clone()
        };
        let mut filesystems: Vec<FilesystemToCheck> = self.groups.values().map(own).collect();
        let mut known: HashSet<Dev> = self.groups.keys().map(|(dev, _)| *dev).collect();
        let above = self.groups.values().flat_map(|group| &group.filesystems[1..]);
        filesystems.extend(above.filter(|filesystem| known.insert(filesystem.mount.dev)).cloned());
        filesystems
    }

    /// Adds the findings to `report`, and gives the filesystems that are faulty. The `verdicts` are in the
    /// order of [`Self::to_check`].
    pub fn report(self, verdicts: Vec<Verdict>, report: &mut Report) -> HashSet<Dev> {
        let mut faulty = BTreeMap::<(Dev, Kind), FaultyFilesystem>::new();
        let mut unknown = Vec::new();
        for (((dev, _), group), verdict) in self.groups.into_iter().zip(verdicts) {
            let filesystem = &group.filesystems[0];
            match Kind::of(verdict.health) {
                Some(kind) => {
                    let dev = verdict.origin.unwrap_or(dev);
                    let entry = faulty.entry((dev, kind)).or_insert_with(|| FaultyFilesystem {
                        filesystem: filesystem.clone(),
                        verdict,
                        affected_mounts: AffectedMounts::default(),
                    });
                    entry.affected_mounts.merge(group.affected_mounts);
                }
                None if verdict.health == Health::Ok => {}
                None => unknown.push((verdict.detail, name_in_procfs(filesystem))),
            }
        }
        for overlay in &self.overlays {
            for ((dev, kind), layer) in &mut faulty {
                if overlay.is_affected_by(*dev, *kind) {
                    layer.affected_mounts.merge(overlay.affected_mounts.clone());
                }
            }
        }
        report.unchecked.extend(Unchecked::grouped(unknown));
        let devices = faulty.keys().map(|(dev, _)| *dev).collect();
        report.findings.extend(faulty.into_iter().map(|((_, kind), faulty)| faulty.finding(kind)));
        devices
    }
}

/// A path by which a mount can be named to `why`, whichever namespace it is in.
fn name_in_procfs(FilesystemToCheck { mount, thread, .. }: &FilesystemToCheck) -> Text {
    let start = thread.map(|thread| format!("/proc/{thread}/root")).unwrap_or_default();
    [start.as_bytes(), &mount.target].concat().into()
}

struct FaultyFilesystem {
    filesystem: FilesystemToCheck,
    verdict: Verdict,
    affected_mounts: AffectedMounts,
}

impl FaultyFilesystem {
    fn finding(self, kind: Kind) -> Finding {
        let mount = &self.filesystem.mount;
        let Verdict { detail, mut remedy, .. } = self.verdict;
        let source =
            mount.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
        let mut message =
            format!("{} ({}{source}): {detail}", self.affected_mounts.first(), mount.fstype);
        if let Some(thread) =
            self.filesystem.thread.filter(|_| self.affected_mounts.targets.is_empty())
        {
            message.push_str(". The host does not have this mount, or has it no longer");
            remedy = match kind {
                Kind::Disconnected | Kind::Stale => RESTART_CONTAINERS.to_owned(),
                Kind::Failed | Kind::ReadOnly => remedy,
                _ => format!(
                    "in the namespace of process {thread} (`nsenter --mount --target {thread}`), {remedy}"
                ),
            };
        }
        if self.filesystem.is_covered {
            remedy =
                format!("unmount what covers it, which `mountscope why` lists, and then, {remedy}");
        }
        let filesystem = Some(mount.dev);
        self.affected_mounts
            .attach_to(Finding { filesystem, ..Finding::new(kind, message, remedy) })
    }
}

#[cfg(test)]
mod tests {
    use super::{Filesystems, Health, Mount, Report, SuperblockState, Verdict};
    use crate::fixtures::{assert_says, container, dev, summaries, table, verdict};

    const DISK: &str = "2 1 8:16 / /data rw - ext4 /dev/sdb rw";
    const NFS: &str = "2 1 0:50 / /data rw - nfs4 server:/a rw";

    /// The mounts of the host, and those of a container with the process 42 and its thread 43.
    fn gather(host: &[&str], in_container: &[&str]) -> Filesystems {
        let mut filesystems = Filesystems::default();
        let container = container(42);
        let is_fine = |mount: &Mount| mount.dev == dev("8:1");
        for (lines, container) in [(host, None), (in_container, Some((&container, 43)))] {
            let table = table(lines);
            for entry in table.select(|_| true) {
                filesystems.add(&entry, &table, container, is_fine);
            }
        }
        filesystems
    }

    fn report(filesystems: Filesystems, verdict_on: impl Fn(&Mount) -> Verdict) -> Report {
        let verdicts =
            filesystems.to_check().iter().map(|filesystem| verdict_on(&filesystem.mount)).collect();
        let mut report = Report::default();
        filesystems.report(verdicts, &mut report);
        report
    }

    #[test]
    fn each_filesystem_is_checked_once_through_the_mount_that_is_easiest_to_reach() {
        let bind = "3 1 0:50 / /bind rw - nfs4 server:/a rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str])] = &[
            (&[NFS, bind], &["/data"]),
            (&[NFS, "3 1 0:50 / /other rw - nfs4 server:/b rw"], &["/data", "/other"]),
            (&[DISK, "3 1 8:16 /sub /bind rw - ext4 /dev/sdb rw"], &["/data"]),
            (&[NFS, bind, "4 2 8:1 / /data rw - ext4 /dev/sda1 rw"], &["/bind"]),
            (&["2 1 0:50 / /data rw unbindable - nfs4 server:/a rw", bind], &["/bind"]),
            (&[NFS, "3 2 8:16 / /data/x rw - xfs sdb rw", "4 1 8:16 / /x rw - xfs sdb rw"], &["/data", "/x"]),
        ];
        for (mounts, expected) in cases {
            let to_check = gather(mounts, &[]).to_check();
            let targets: Vec<String> =
                to_check.iter().map(|filesystem| filesystem.mount.target.to_string()).collect();
            assert_eq!(targets, *expected, "{mounts:?}");
        }
    }

    #[test]
    fn a_filesystem_can_be_full_if_any_of_its_mounts_is_writable() {
        let read_only = "2 1 8:16 / /data ro - ext4 /dev/sdb rw";
        #[rustfmt::skip]
        let cases = [(read_only, DISK, true), (DISK, read_only, true), (read_only, read_only, false)];
        for (host, in_container, is_writable) in cases {
            assert_eq!(gather(&[host], &[in_container]).to_check()[0].is_writable, is_writable);
        }
    }

    #[test]
    fn a_faulty_filesystem_is_one_finding_with_its_mounts_in_all_namespaces() {
        use Health::{Disconnected, Failed, Full, ReadOnly, Stale, Stalled, Unresponsive};
        let host = [DISK, "3 1 8:16 /sub /bind rw - ext4 /dev/sdb rw"];
        let in_container = ["2 1 8:16 /sub /app rw - ext4 /dev/sdb rw"];
        for health in [Failed, ReadOnly, Stalled, Full, Disconnected, Unresponsive, Stale] {
            let report = report(gather(&host, &in_container), |_| verdict(health));
            assert_eq!(summaries(&report.findings), [format!("{health} /data /bind 42:/app")]);
            assert_eq!(report.findings[0].message, "/data (ext4 from /dev/sdb): DETAIL");
            assert_eq!(report.findings[0].remedy, "REMEDY");
        }
    }

    #[test]
    fn a_stale_nfs_directory_does_not_take_the_others_along() {
        let filesystems = gather(&[NFS, "3 1 0:50 / /other rw - nfs4 server:/b rw"], &[]);
        let report = report(filesystems, |mount| {
            verdict(if mount.id == 3 { Health::Stale } else { Health::Ok })
        });
        assert_eq!(summaries(&report.findings), ["stale /other"]);
        assert!(report.unchecked.is_empty());
    }

    #[test]
    fn an_unknown_health_is_listed_as_unchecked_under_a_path_that_why_accepts() {
        let filesystems = gather(&[DISK], &["2 1 0:50 / /app rw - nfs4 server:/a rw"]);
        let report = report(filesystems, |_| verdict(Health::Unknown));
        assert!(report.findings.is_empty());
        assert_eq!(report.unchecked.len(), 1);
        assert_eq!(report.unchecked[0].targets, ["/data".into(), "/proc/43/root/app".into()]);
    }

    #[test]
    fn a_remedy_allows_for_a_mount_that_is_covered_or_that_only_a_container_has() {
        let covered = [NFS, "4 2 8:1 / /data rw - ext4 /dev/sda1 rw"];
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str], Health, &str)] = &[
            (&[], &[NFS], Health::Stale, "restart these containers"),
            (&[], &[NFS], Health::Disconnected, "restart these containers"),
            (&[], &[NFS], Health::Unresponsive, "in the namespace of process 43 (`nsenter --mount --target 43`)"),
            (&[], &[DISK], Health::Failed, "REMEDY"),
            (&[], &[DISK], Health::ReadOnly, "REMEDY"),
            (&covered, &[], Health::Unresponsive, "unmount what covers it"),
            (&covered, &[NFS], Health::Stale, "REMEDY"),
        ];
        for (host, in_container, health, start) in cases {
            let finding =
                report(gather(host, in_container), |_| verdict(*health)).findings.remove(0);
            assert!(finding.remedy.starts_with(start), "{health}: {}", finding.remedy);
            assert_eq!(
                finding.message.contains("The host does not have this mount"),
                host.is_empty()
            );
            if host.is_empty() {
                assert_says(&finding.message, "/data in the namespace of process 42");
            }
        }
    }

    #[test]
    fn an_overlay_shares_the_faults_of_its_layers() {
        let host =
            ["2 1 8:16 / /upper rw - ext4 /dev/sdb rw", "3 1 8:32 / /lower rw - ext4 /dev/sdc rw"];
        let in_container = ["2 1 0:70 / /app rw - overlay overlay rw"];
        // Each case has the overlay's lower layer, the faulty filesystem and its health.
        #[rustfmt::skip]
        let cases = [
            ("8:32", "8:16", Health::Full, "full /upper 42:/app"),
            ("8:32", "8:32", Health::Failed, "failed /lower 42:/app"),
            ("8:32", "8:32", Health::Full, "full /lower"),
            ("8:32", "8:32", Health::ReadOnly, "read_only /lower"),
            ("8:1", "8:32", Health::Failed, "failed /lower"),
            // No namespace has this lower layer, so the overlay is checked itself.
            ("8:48", "0:70", Health::Failed, "failed 42:/app"),
        ];
        for (lower, faulty, health, expected) in cases {
            let mut filesystems = gather(&host, &in_container);
            let state = SuperblockState {
                is_understood: true,
                upper_layer: Some(dev("8:16")),
                lower_layers: vec![dev(lower)],
                ..SuperblockState::default()
            };
            filesystems.set_overlays_aside(|_| Some(state.clone()));
            let report = report(filesystems, |mount| {
                verdict(if mount.dev == dev(faulty) { health } else { Health::Ok })
            });
            assert_eq!(summaries(&report.findings), [expected]);
        }
    }

    #[test]
    fn verdicts_that_blame_the_same_filesystem_make_one_finding() {
        let filesystems = gather(&[DISK, "3 1 0:70 / /merged rw - overlay overlay rw"], &[]);
        let report = report(filesystems, |_| Verdict {
            origin: Some(dev("8:16")),
            ..verdict(Health::Failed)
        });
        assert_eq!(summaries(&report.findings), ["failed /merged /data"]);
    }
}
