//! `unbacked`: a pod's volume is a bare directory on the node's own disk. Either nothing is mounted on it, or the
//! driver has published its staging directory while nothing was mounted on that.

use std::{collections::BTreeMap, time::Duration};

use mountscope_engine::{
    findings::{Affected, Draft},
    workload::{Cluster, KnownVolume, Life, kubelet_root_of},
};
use mountscope_model::{
    event::{FindingKind, Text},
    remedy::Remedy,
    table::{Dev, Mount, path},
};
use mountscope_worker::findings::PodDirectory;

use super::Evidence;
use crate::evidence::{
    filesystems::AllMounts,
    pods::{Pods, uid_of},
};

/// For a pod without a process only the API server says that it runs, and it hears of a pod's end a while later.
const API_SERVER_LAG: Duration = Duration::from_secs(10);

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    evidence.engine.last_table(|home| {
        let mounts = AllMounts { home, containers: evidence.containers };
        let mut drafts = unmounted(evidence.pods, evidence.cluster, mounts);
        drafts.extend(bound_to_bare_staging(mounts));
        drafts
    })
}

fn finding(subject: (Option<Dev>, &Text), problem: &str, affected: Affected) -> Draft {
    let save =
        Remedy::advice("save what has been written to that directory, which the volume would hide");
    Draft {
        remedies: vec![save, Remedy::DeletePods],
        ..Draft::new(FindingKind::Unbacked, subject, problem).headed_by(affected, None)
    }
}

pub(super) fn unmounted(pods: &Pods, cluster: &Cluster, mounts: AllMounts<'_>) -> Vec<Draft> {
    let problem = "nothing is mounted on it although its pod runs, so a container that starts now \
                   writes to the node's own disk";
    let mut drafts = Vec::new();
    for pod in &pods.directories {
        let life = Pods::life_of(pod, cluster);
        if !pods.has_process(pod) && life != Some(Life::Running) {
            continue;
        }
        for volume in expected_mounts(pod, life, cluster)
            .into_iter()
            .filter(|volume| mounts.home.visible_at(volume).is_none())
        {
            let mut affected = Affected::at_home(vec![volume.clone()]);
            if let Some((dev, directory)) = mounts.home.data_at(&volume) {
                add_containers(&mut affected, dev, &directory, mounts);
            }
            let mut draft =
                Draft { seen: Some(pods.seen), ..finding((None, &volume), problem, affected) };
            if !pods.has_process(pod) {
                draft.alerts[0].after = Some(API_SERVER_LAG);
            }
            drafts.push(draft);
        }
    }
    drafts
}

/// The paths on which a running pod must have something mounted.
fn expected_mounts(pod: &PodDirectory, life: Option<Life>, cluster: &Cluster) -> Vec<Text> {
    // The pod's spec also shows a volume whose directory has been removed.
    let spec = cluster.pods.get(&*uid_of(pod).encode()).filter(|_| life == Some(Life::Running));
    let in_spec =
        spec.iter().flat_map(|spec| &spec.volumes).filter_map(KnownVolume::remote_mount_point);
    let mut all: Vec<Text> =
        in_spec.map(|below| path::join(&pod.path, path::components(below.as_bytes()))).collect();
    all.extend(pod.volumes.iter().cloned());
    all.sort();
    all.dedup();
    all
}

fn bound_to_bare_staging(mounts: AllMounts<'_>) -> Vec<Draft> {
    let problem = "it is a bind of its staging directory, on which nothing was mounted, so its pods \
                   write to the node's own disk";
    let mut volumes = BTreeMap::<(Dev, Text), Affected>::new();
    for mount in mounts.home.entries().filter(|entry| !entry.covered).map(|entry| &entry.mount) {
        if let Some(staging) =
            bare_staging_directory(mount).filter(|_| kubelet_root_of(&mount.target).is_some())
        {
            volumes.entry((mount.dev, staging)).or_default().targets.push(mount.target.clone());
        }
    }
    let finding = |((dev, staging), mut affected): ((Dev, Text), Affected)| {
        affected.targets.sort();
        add_containers(&mut affected, dev, &staging, mounts);
        finding((Some(dev), &staging), problem, affected)
    };
    volumes.into_iter().map(finding).collect()
}

/// If a mount shows a CSI staging directory itself, and not a filesystem that was mounted on it, that directory.
pub(super) fn bare_staging_directory(mount: &Mount) -> Option<Text> {
    let root =
        mount.root.as_ref().filter(|root| root.len() > "/plugins/kubernetes.io/csi/".len())?;
    let names: Vec<&[u8]> = path::components(root).collect();
    let start = names.windows(6).position(|names| {
        matches!(names, [b"plugins", b"kubernetes.io", b"csi", _, _, b"globalmount"])
    })?;
    Some(path::join(b"/", names[..start + 6].iter().copied()))
}

/// Adds the containers that were given this directory of the node's disk.
fn add_containers(affected: &mut Affected, dev: Dev, directory: &Text, mounts: AllMounts<'_>) {
    for (container, filesystem) in
        mounts.containers.mounts_of(dev).filter(|(_, filesystem)| !filesystem.is_covered)
    {
        if filesystem.mount.root.as_ref().is_some_and(|root| path::is_at_or_under(root, directory))
        {
            affected.containers.push(container.affected(&filesystem.mount.target));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{AllMounts, bound_to_bare_staging, unmounted};
    use crate::fixtures::{
        containers,
        pods::{
            API_ENDING, API_RUNNING, API_STARTING, API_UNREACHABLE, Fact, HAS_PROCESS, HAS_RUN,
            LOST_DIRECTORY, Node, VOLUME, table_with,
        },
        summaries, table,
    };

    #[test]
    fn a_running_pod_must_have_its_volumes_mounted() {
        #[rustfmt::skip]
        let cases: &[(&str, &[Fact], bool)] = &[
            ("it has a process", &[HAS_PROCESS], true),
            ("the API server says so", &[API_RUNNING], true),
            ("only its spec has the volume", &[API_RUNNING, LOST_DIRECTORY], true),
            ("it is being deleted", &[HAS_PROCESS, API_ENDING, LOST_DIRECTORY], false),
            ("it is new", &[], false),
            ("it is starting", &[API_STARTING], false),
            ("it has ended", &[HAS_RUN], false),
            ("the API server's word is old", &[API_RUNNING, API_UNREACHABLE], false),
        ];
        for (name, facts, is_unbacked) in cases {
            let node = Node::with(facts);
            let judge = |targets| {
                summaries(&unmounted(
                    &node.pods,
                    &node.cluster,
                    AllMounts { home: &table_with(targets), containers: &Default::default() },
                ))
            };
            assert_eq!(
                judge(&[]),
                if *is_unbacked { format!("unbacked {VOLUME}") } else { String::new() },
                "{name}"
            );
            assert_eq!(judge(&[VOLUME]), "", "{name}");
        }
    }

    #[test]
    fn a_volume_that_shows_its_staging_directory_itself_is_unbacked() {
        let volume =
            "/k/pods/0f3a1b2c-1111-2222-3333-444455556666/volumes/kubernetes.io~csi/pv/mount";
        let staging = "/k/plugins/kubernetes.io/csi/disk.example/0123/globalmount";
        let line =
            |root: &str, target: &str| format!("2 1 8:1 {root} {target} rw - ext4 /dev/sda1 rw");
        #[rustfmt::skip]
        let cases = [
            (staging, volume, format!("unbacked {volume} 42:/data")),
            ("/", volume, String::new()),
            ("/var/lib/csi-hostpath-data/0123", volume, String::new()),
            (staging, "/backup", String::new()),
        ];
        for (root, target, expected) in cases {
            let mounts = AllMounts {
                home: &table(&[line(root, target)]),
                containers: &containers(&[line(root, "/data")]),
            };
            assert_eq!(summaries(&bound_to_bare_staging(mounts)), expected, "{root} on {target}");
        }
    }
}
