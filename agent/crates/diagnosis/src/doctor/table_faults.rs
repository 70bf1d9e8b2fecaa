//! Finds the faults that show in a mount table alone: deleted sources, stacks of mounts, and namespaces that
//! are nearly full. It also words the findings about replaced mounts.

use std::collections::BTreeMap;

use foldhash::HashSet;
use mountscope_engine::detect::{MIN_STACK_HEIGHT, NEARLY_FULL};
use mountscope_model::{
    answers::doctor::{ContainerMount, Finding, Kind},
    event::Text,
    table::{Dev, Entry, Mount, Table, path},
    units,
};

use super::affected::AffectedMounts;

/// What the kernel appends to the root of a bind whose source has been deleted.
const DELETED: &[u8] = b"//deleted";

#[derive(Default)]
pub struct TableFaults {
    /// By the old filesystem, and the host's path that has something else now.
    replaced: BTreeMap<(Dev, Text), AffectedMounts>,
    /// By the filesystem, and the path in it that has been deleted.
    deleted: BTreeMap<(Dev, Text), AffectedMounts>,
    /// By the filesystem, since propagation repeats a stack. Each has the height of its tallest.
    stacks: BTreeMap<Dev, (usize, AffectedMounts)>,
    nearly_full: Vec<Finding>,
}

impl TableFaults {
    /// `container` is the namespace that `table` is of, unless it is home.
    pub fn add(&mut self, entry: &Entry, table: &Table, container: Option<&ContainerMount>) {
        let mount = &entry.mount;
        if entry.covered {
            return;
        }
        if let Some(root) = mount.root.as_ref().and_then(|root| root.strip_suffix(DELETED)) {
            let affected_mounts = self.deleted.entry((mount.dev, Text::copy(root))).or_default();
            affected_mounts.add(&mount.target, container);
        }
        if let height @ MIN_STACK_HEIGHT.. = table.count_at(&mount.target) {
            let (tallest, affected_mounts) = self.stacks.entry(mount.dev).or_default();
            *tallest = height.max(*tallest);
            affected_mounts.add(&mount.target, container);
        }
    }

    /// Notes that a container still has `old`, while the host has something else on `source`.
    pub fn add_replaced(&mut self, old: &Mount, source: Text, container: &ContainerMount) {
        let key = (old.dev, source.clone());
        let new = || AffectedMounts { targets: vec![source], containers: Vec::new() };
        self.replaced.entry(key).or_insert_with(new).add(&old.target, Some(container));
    }

    /// Compares the number of mounts in a namespace with `limit`, which is fs.mount-max.
    pub fn add_size(&mut self, mounts: u64, limit: u64, container: Option<&ContainerMount>) {
        if mounts * 100 < limit * NEARLY_FULL {
            return;
        }
        let whose = match container {
            Some(container) => format!("process {}'s", container.pid),
            None => "this".to_owned(),
        };
        let message = format!(
            "{whose} mount namespace has {} mounts, and at the limit fs.mount-max of {} every further mount fails",
            units::count(mounts),
            units::count(limit)
        );
        let remedy = "find what leaks with `mountscope list`, or raise that limit";
        let containers = Vec::from_iter(container.cloned());
        self.nearly_full
            .push(Finding::new(Kind::Pileup, message, remedy).on(Vec::new(), containers));
    }

    /// A filesystem that is `faulty` is reported by its health alone, also if it has been replaced.
    pub fn findings(self, faulty: &HashSet<Dev>, home: &Table) -> Vec<Finding> {
        let mut findings = Vec::new();
        for ((dev, source), affected_mounts) in self.replaced {
            if !faulty.contains(&dev) {
                findings.push(replaced(&source, affected_mounts));
            }
        }
        for ((dev, root), affected_mounts) in self.deleted {
            let source = match on_host(dev, &root, home) {
                Some(path) => path.to_string(),
                None => format!("{root} in its filesystem"),
            };
            findings.push(source_deleted(&source, affected_mounts));
        }
        for (height, affected_mounts) in self.stacks.into_values() {
            findings.push(stacked(height, affected_mounts));
        }
        findings.extend(self.nearly_full);
        findings
    }
}

fn replaced(source: &Text, affected_mounts: AffectedMounts) -> Finding {
    let message = format!(
        "the host has mounted something else on {source}, and these containers still have what was \
         there before, so they and the host no longer see the same files"
    );
    affected_mounts.attach_to(Finding::new(Kind::Replaced, message, "restart these containers"))
}

fn source_deleted(source: &str, affected_mounts: AffectedMounts) -> Finding {
    let message = format!(
        "{} is a bind of {source}, which has since been deleted or replaced by a rename, so it shows old \
         data that nobody else can reach",
        affected_mounts.first()
    );
    let remedy = "unmount it and bind it again, and restart the containers that have it";
    affected_mounts.attach_to(Finding::new(Kind::SourceDeleted, message, remedy))
}

fn stacked(height: usize, affected_mounts: AffectedMounts) -> Finding {
    let height = units::count(height as u64);
    let message = format!("{height} mounts are stacked on {}", affected_mounts.first());
    let remedy = "stop what repeats this mount, which `mountscope trace` shows, and then unmount the \
                  path until one mount is left";
    affected_mounts.attach_to(Finding::new(Kind::Pileup, message, remedy))
}

/// The host's path for the path `inside` of a filesystem, if a mount shows it.
fn on_host(dev: Dev, inside: &Text, home: &Table) -> Option<Text> {
    home.of_dev(dev).filter_map(|uid| home.get(uid)).find_map(|mount| {
        let below_root = path::below(inside, mount.root.as_ref()?)?;
        Some(path::join(&mount.target, path::components(below_root)))
    })
}

#[cfg(test)]
mod tests {
    use super::{Finding, HashSet, MIN_STACK_HEIGHT, TableFaults};
    use crate::fixtures::{assert_says, container, dev, entry, summaries, table};

    /// The findings about the mounts of the host, and those of a container with the process 42.
    fn findings<Line: AsRef<str>>(host: &[Line], in_container: &[Line]) -> Vec<Finding> {
        let mut faults = TableFaults::default();
        for (lines, container) in [(host, None), (in_container, Some(&container(42)))] {
            let table = table(lines);
            table.select(|_| true).iter().for_each(|entry| faults.add(entry, &table, container));
        }
        faults.findings(&HashSet::default(), &table(host))
    }

    #[test]
    fn a_bind_of_a_deleted_source_is_named_by_its_path_on_the_host() {
        let disk = "2 1 8:16 /volume /data rw - ext4 /dev/sdb rw";
        let bind = "3 1 8:16 /volume/config//deleted /bind rw - ext4 /dev/sdb rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str], &str, &str)] = &[
            (&[disk, bind], &[], "source_deleted /bind", "a bind of /data/config,"),
            (&[disk, bind], &[bind], "source_deleted /bind 42:/bind", "a bind of /data/config,"),
            (&[], &[bind], "source_deleted 42:/bind", "a bind of /volume/config in its filesystem,"),
            (&[bind, "4 3 0:60 / /bind rw - tmpfs tmpfs rw"], &[], "", ""),
            (&["3 1 8:16 /volume/deleted /bind rw - ext4 /dev/sdb rw"], &[], "", ""),
        ];
        for (host, in_container, expected, words) in cases {
            let findings = findings(host, in_container);
            assert_eq!(summaries(&findings).join(", "), *expected, "{host:?}");
            findings.iter().for_each(|finding| assert_says(&finding.message, words));
        }
    }

    #[test]
    fn a_stack_and_its_propagated_copies_are_one_finding() {
        let stack = |height: usize| -> Vec<String> {
            (1..=height)
                .map(|parent| format!("{} {parent} 8:16 / /data rw - ext4 /dev/sdb rw", parent + 1))
                .collect()
        };
        #[rustfmt::skip]
        let cases = [
            (MIN_STACK_HEIGHT - 1, 0, ""),
            (MIN_STACK_HEIGHT, 0, "pileup /data"),
            (0, MIN_STACK_HEIGHT, "pileup 42:/data"),
            (MIN_STACK_HEIGHT + 8, MIN_STACK_HEIGHT, "pileup /data 42:/data"),
        ];
        for (on_host, in_container, expected) in cases {
            let findings = findings(&stack(on_host), &stack(in_container));
            assert_eq!(summaries(&findings).join(", "), expected);
            let words = format!("{} mounts are stacked on /data", on_host.max(in_container));
            findings.iter().for_each(|finding| assert_says(&finding.message, &words));
        }
    }

    #[test]
    fn a_namespace_is_nearly_full_at_four_fifths_of_the_limit() {
        #[rustfmt::skip]
        let cases = [
            (79_999, None, None),
            (80_000, None, Some("this mount namespace has 80,000 mounts")),
            (100_000, Some(container(42)), Some("process 42's mount namespace has 100,000 mounts")),
        ];
        for (mounts, container, words) in cases {
            let mut faults = TableFaults::default();
            faults.add_size(mounts, 100_000, container.as_ref());
            let finding = faults.findings(&HashSet::default(), &Default::default()).pop();
            assert_eq!(finding.is_some(), words.is_some(), "{mounts}");
            if let Some((finding, words)) = finding.zip(words) {
                assert_says(&finding.message, words);
            }
        }
    }

    #[test]
    fn a_replaced_mount_is_left_out_if_its_health_is_a_finding_already() {
        let table = table(&["2 1 0:50 / /app rw - nfs4 server:/export rw"]);
        for (faulty, expected) in [("0:51", "replaced /data 42:/app 52:/app"), ("0:50", "")] {
            let mut faults = TableFaults::default();
            for pid in [42, 52] {
                faults.add_replaced(&entry(&table, 2).mount, "/data".into(), &container(pid));
            }
            let findings = faults.findings(&HashSet::from_iter([dev(faulty)]), &table);
            assert_eq!(summaries(&findings).join(", "), expected);
        }
    }
}
