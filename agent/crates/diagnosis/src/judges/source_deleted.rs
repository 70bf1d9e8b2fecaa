//! `source_deleted`: the source of a bind, or a layer of an overlay, has been deleted.

use std::collections::BTreeMap;

use mountscope_engine::findings::{Affected, Draft};
use mountscope_model::{
    event::{FindingKind, Text},
    fstype::Class,
    remedy::{Remedy, Unmounts},
    table::{Dev, Mount, path},
};

use super::Evidence;
use crate::{
    evidence::filesystems::{AllMounts, Layers, Located},
    health::Fault,
};

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let mut found = evidence.engine.last_table(|home| {
        let mounts = AllMounts { home, containers: evidence.containers };
        let overlays = evidence
            .filesystems
            .overlays
            .iter()
            .filter_map(|(dev, layers)| Some((*dev, of_overlay(*dev, layers, mounts)?)));
        overlays.chain(of_binds(mounts)).collect::<Vec<(Dev, Draft)>>()
    });
    // The kernel takes a directory for deleted once a dead server has failed to look it up.
    found.retain(|(dev, _)| {
        evidence.filesystems.faults_of(*dev).all(|fault| *fault != Fault::Disconnected)
    });
    for (dev, draft) in &mut found {
        draft.is_in_scope = evidence.filesystems.is_in_scope(*dev);
        let affected = &draft.affected;
        let is_volume =
            |target: &Text| evidence.engine.names().workload_of(target, None).volume.is_some();
        if affected.targets.iter().any(is_volume) {
            draft.remedies.push(Remedy::DeletePods);
            continue;
        }
        if !affected.targets.is_empty() {
            draft.remedies.extend([
                Remedy::Detach(
                    evidence.engine.last_table(|home| Unmounts::of(&affected.targets, home)),
                ),
                Remedy::advice("mount it again"),
            ]);
        }
        draft
            .remedies
            .extend((!affected.containers.is_empty()).then_some(Remedy::RestartContainers));
    }
    found.into_iter().map(|(_, draft)| draft).collect()
}

fn of_binds(AllMounts { home, containers }: AllMounts<'_>) -> Vec<(Dev, Draft)> {
    let deleted_root = |mount: &Mount| {
        // A sandbox binds files of its own memory and then deletes them, so that nothing else can change them.
        let is_private =
            mount.fs_type().class == Class::Memory && home.of_dev(mount.dev).next().is_none();
        let root = mount
            .deleted_root()
            .filter(|root| !mount.is_virtual() && !is_private && !is_old_version(root))?;
        Some((mount.dev, Text::copy(root)))
    };
    let mut deleted = BTreeMap::<(Dev, Text), Affected>::new();
    for mount in home.entries().filter(|entry| !entry.covered).map(|entry| &entry.mount) {
        if let Some(source) = deleted_root(mount) {
            deleted.entry(source).or_default().targets.push(mount.target.clone());
        }
    }
    for (container, mount) in containers.visible() {
        if let Some(source) = deleted_root(mount) {
            deleted.entry(source).or_default().containers.push(container.affected(&mount.target));
        }
    }
    let finding = |((dev, root), mut affected): ((Dev, Text), Affected)| {
        affected.targets.sort();
        let on_host = home.paths_to(dev, &root).next().map(|(_, path)| path.to_string());
        let problem = format!(
            "it is a mount of {}, which has since been deleted or replaced, so it shows only what is left of \
             the old one",
            on_host.unwrap_or_else(|| format!("{root} in its filesystem"))
        );
        let remedies =
            vec![Remedy::advice("copy out what you need of that, which goes with its last mount")];
        (
            dev,
            Draft {
                remedies,
                ..Draft::new(FindingKind::SourceDeleted, (dev, &root), problem)
                    .headed_by(affected, None)
            },
        )
    };
    deleted.into_iter().map(finding).collect()
}

/// Whether a path is in one version of a ConfigMap, a Secret or the like. kubelet writes each version into a directory
/// such as `..2026_01_31_23_59_07.123`, and deletes the one before. A subPath keeps its version by design.
fn is_old_version(root: &[u8]) -> bool {
    let is_version = |name: &[u8]| match name {
        [b'.', b'.', rest @ ..] => {
            rest.get(4) == Some(&b'_') && rest[..4].iter().all(u8::is_ascii_digit)
        }
        _ => false,
    };
    path::components(root).any(is_version)
}

fn of_overlay(dev: Dev, layers: &Layers, mounts: AllMounts<'_>) -> Option<Draft> {
    let problem = match (layers.has_lost_upper, layers.has_lost_lower) {
        (true, _) => {
            "the upper or the work directory of this overlay has been deleted, so changes to it fail"
        }
        (_, true) => {
            "a lower directory of this overlay has been deleted, so the files of that layer are missing"
        }
        _ => return None,
    };
    let mut affected = Affected::default();
    for located in mounts.of(dev).filter(|located| !located.is_covered()) {
        match located {
            Located::AtHome(entry) => affected.targets.push(entry.mount.target.clone()),
            Located::InContainer(container, filesystem) => {
                affected.containers.push(container.affected(&filesystem.mount.target))
            }
        }
    }
    let remedies = vec![Remedy::advice(
        "restore that directory, or pull the image again if it is a container's root",
    )];
    let is_used = !affected.is_empty();
    is_used.then(|| Draft {
        remedies,
        ..Draft::new(FindingKind::SourceDeleted, dev, problem).headed_by(affected, None)
    })
}

#[cfg(test)]
mod tests {
    use super::{AllMounts, of_binds};
    use crate::fixtures::{assert_says, containers, summaries, table};

    #[test]
    fn a_bind_of_a_deleted_source_is_named_by_its_path_on_the_host() {
        let disk = "2 1 8:16 /volume /data rw - ext4 /dev/sdb rw";
        let bind = "3 1 8:16 /volume/config//deleted /bind rw - ext4 /dev/sdb rw";
        let config_map =
            "3 1 8:1 /x/..2026_01_31_23_59_07.123/app.conf//deleted /bind rw - ext4 /dev/sda1 rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str], &str, &str)] = &[
            (&[disk, bind], &[], "source_deleted /bind", "a mount of /data/config,"),
            (&[disk, bind], &[bind], "source_deleted /bind 42:/bind", "a mount of /data/config,"),
            (&[], &[bind], "source_deleted 42:/bind", "a mount of /volume/config in its filesystem,"),
            (&[bind, "4 3 0:60 / /bind rw - tmpfs tmpfs rw"], &[], "", ""),
            (&["3 1 8:16 /volume/deleted /bind rw - ext4 /dev/sdb rw"], &[], "", ""),
            (&[config_map], &[config_map], "", ""),
            (&[], &["3 1 0:60 /bindfile//deleted /etc/passwd rw - tmpfs tmpfs rw"], "", ""),
        ];
        for (host, in_container, expected, words) in cases {
            let found =
                of_binds(AllMounts { home: &table(host), containers: &containers(in_container) });
            let drafts = Vec::from_iter(found.into_iter().map(|(_, draft)| draft));
            assert_eq!(summaries(&drafts), *expected, "{host:?}");
            drafts.iter().for_each(|draft| assert_says(&draft.problem, words));
        }
    }
}
