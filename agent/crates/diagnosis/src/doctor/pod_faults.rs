//! Finds the pods that run without one of their volumes, and those that have ended and still have mounts.
//! It judges what `pods` has gathered, and does no I/O.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashSet;
use mountscope_engine::workload::{Cluster, KnownVolume, Life};
use mountscope_model::{
    answers::doctor::{Finding, Kind, MAX_LISTED},
    event::Text,
    table::{Table, path},
    units,
};
use mountscope_worker::findings::PodDirectory;

/// kubelet mounts a new pod's volumes before it has any process, and may take this long over that.
const STARTING_TIME: Duration = Duration::from_secs(120);

/// The findings, each by its kind and the path that it is about.
pub type Faults = BTreeMap<(Kind, Text), Finding>;

/// What is known of the node's pods.
pub struct PodEvidence {
    pub directories: Vec<PodDirectory>,
    /// The uids of the pods that have processes.
    pub running: HashSet<Text>,
    /// The uids of the pods that have a cgroup. This may be left empty unless [`Self::needs_cgroups`].
    pub with_cgroup: HashSet<Text>,
    pub cluster: Arc<Cluster>,
}

impl PodEvidence {
    /// Whether there is a pod of which only its cgroup can tell whether it is over.
    pub fn needs_cgroups(&self) -> bool {
        self.directories.iter().any(|pod| {
            let uid = uid_of(pod);
            !self.running.contains(&uid)
                && life_of(&uid.encode(), &self.cluster).is_none()
                && !is_ending(pod)
        })
    }

    pub fn faults(&self, table: &Table) -> Faults {
        let mut faults = Faults::new();
        // Each pod that is over, by its directory, with what the API server says of it and with its mounts.
        let mut ended = BTreeMap::<&[u8], (Option<Life>, Vec<Text>)>::new();
        for pod in &self.directories {
            let uid = uid_of(pod);
            let life = life_of(&uid.encode(), &self.cluster);
            if self.running.contains(&uid) || life == Some(Life::Running) {
                for volume in self.expected_mounts(pod, life) {
                    if table.visible_at(&volume).is_none() {
                        faults.insert((Kind::Unbacked, volume.clone()), unbacked(volume));
                    }
                }
                continue;
            }
            let is_over = match life {
                Some(life) => life != Life::Starting,
                None => self.seems_over(pod),
            };
            if is_over {
                ended.insert(&pod.path, (life, Vec::new()));
            }
        }
        for entry in table.select(|_| !ended.is_empty()) {
            let target = &entry.mount.target;
            let directory = path::ancestors(target).find(|above| ended.contains_key(above));
            if let Some((_, targets)) =
                directory.and_then(|directory| ended.get_mut::<[u8]>(directory))
            {
                targets.push(target.clone());
            }
        }
        for (directory, (life, targets)) in ended {
            if !targets.is_empty() {
                let directory = Text::copy(directory);
                let finding = orphaned(&directory, life, targets);
                faults.insert((Kind::Orphaned, directory), finding);
            }
        }
        faults
    }

    /// The paths on which a running pod must have something mounted.
    fn expected_mounts(&self, pod: &PodDirectory, life: Option<Life>) -> Vec<Text> {
        // The pod's spec also shows a volume whose directory has been removed.
        let spec =
            self.cluster.pods.get(&*uid_of(pod).encode()).filter(|_| life == Some(Life::Running));
        spec.iter()
            .flat_map(|spec| &spec.volumes)
            .filter_map(KnownVolume::remote_mount_point)
            .map(|below| path::join(&pod.path, path::components(below.as_bytes())))
            .chain(pod.volumes.iter().cloned())
            .collect()
    }

    /// Whether a pod that has no process is over, as far as the node alone can tell.
    ///
    /// Under CRI-O a pod has no process while its containers wait to be restarted, so its cgroup is a sign of
    /// life. But kubelet removes that only after the last volume, so a pod whose unmount fails keeps it too.
    fn seems_over(&self, pod: &PodDirectory) -> bool {
        let has_cgroup = self.with_cgroup.contains(&uid_of(pod));
        is_ending(pod) || (!has_cgroup && (pod.has_run || pod.age >= STARTING_TIME))
    }
}

/// What the API server says of the pod with this uid, unless its word cannot be relied on.
fn life_of(uid: &str, cluster: &Cluster) -> Option<Life> {
    // A static pod, whose uid has no dashes, runs without the API server. And a node without any pod is
    // more likely one that the API server knows by another name.
    let is_reliable = cluster.is_current && uid.contains('-') && !cluster.pods.is_empty();
    let unknown = Life::Gone(std::time::Instant::now());
    is_reliable.then(|| cluster.pods.get(uid).map_or(unknown, |pod| pod.life))
}

fn uid_of(pod: &PodDirectory) -> Text {
    Text::copy(path::components(&pod.path).next_back().unwrap_or_default())
}

/// Whether kubelet has begun to take the pod's volumes away. Before a pod's first container has run, an
/// empty directory may instead be from a volume that could not be set up.
fn is_ending(pod: &PodDirectory) -> bool {
    pod.has_run && pod.has_lost_local_volumes
}

fn unbacked(volume: Text) -> Finding {
    let message = format!(
        "nothing is mounted on {volume}, although its pod runs, so a container that starts now writes to \
         the node's own disk"
    );
    let remedy = "save what has been written to that directory, and delete the pod so that its volume is \
                  mounted afresh";
    Finding::new(Kind::Unbacked, message, remedy).on(vec![volume], Vec::new())
}

fn orphaned(directory: &Text, life: Option<Life>, mut targets: Vec<Text>) -> Finding {
    let count = units::counted(targets.len() as u64, "mount");
    targets.truncate(MAX_LISTED);
    let (state, caution) = match life {
        Some(Life::Gone(_)) => ("is not in the API server", ""),
        Some(_) => ("has ended or is being deleted", ""),
        None => ("has no process", "if `kubectl get pods` does not show it as starting, "),
    };
    let message =
        format!("the pod of {directory} {state}, and still has {count} under that directory");
    let remedy = format!(
        "{caution}read kubelet's log for why it does not clean up, and unmount these paths; do not \
         delete anything that is still mounted"
    );
    Finding::new(Kind::Orphaned, message, remedy).on(targets, Vec::new())
}

#[cfg(test)]
mod tests {
    use mountscope_engine::workload::{Backing, KnownPod};

    use super::{
        Arc, Cluster, Duration, Finding, HashSet, KnownVolume, Life, PodDirectory, PodEvidence,
    };
    use crate::fixtures::{assert_says, summaries, table};

    const VOLUME: &str = "/pods/a-1/volumes/kubernetes.io~csi/pv/mount";

    /// Changes one thing about the pod of [`evidence`].
    type Fact = fn(&mut PodEvidence);

    const HAS_PROCESS: Fact = |node| node.running.extend(["a-1".into()]);
    const HAS_CGROUP: Fact = |node| node.with_cgroup.extend(["a-1".into()]);
    const HAS_RUN: Fact = |node| node.directories[0].has_run = true;
    const LOST_TOKEN: Fact = |node| node.directories[0].has_lost_local_volumes = true;
    const IS_OLD: Fact = |node| node.directories[0].age = Duration::from_secs(120);
    const LOST_DIRECTORY: Fact = |node| node.directories[0].volumes.clear();
    const API_STARTING: Fact = |node| tell_api_server(node, "a-1", Life::Starting);
    const API_RUNNING: Fact = |node| tell_api_server(node, "a-1", Life::Running);
    const API_ENDING: Fact = |node| tell_api_server(node, "a-1", Life::Ending);
    const API_HAS_ONLY_OTHERS: Fact = |node| tell_api_server(node, "b-2", Life::Running);
    const API_HAS_NONE: Fact = |node| Arc::make_mut(&mut node.cluster).is_current = true;
    const API_UNREACHABLE: Fact = |node| Arc::make_mut(&mut node.cluster).is_current = false;

    fn tell_api_server(node: &mut PodEvidence, uid: &str, life: Life) {
        let backing = Backing::Csi { driver: "driver".to_owned(), digest: None };
        let volume = KnownVolume {
            name: Some("pv".to_owned()),
            claim: None,
            is_mounted: true,
            backing: Some(backing),
        };
        let pod = KnownPod {
            namespace: "shop".to_owned(),
            name: "web".to_owned(),
            life,
            volumes: vec![volume],
            local_volumes: Vec::new(),
        };
        let cluster = Arc::make_mut(&mut node.cluster);
        cluster.is_current = true;
        cluster.pods.insert(uid.to_owned(), Arc::new(pod));
    }

    /// A node without an API server, and with a new pod that has one volume and has not run yet.
    fn evidence(facts: &[Fact]) -> PodEvidence {
        let pod = PodDirectory {
            path: "/pods/a-1".into(),
            volumes: vec![VOLUME.into()],
            has_run: false,
            has_lost_local_volumes: false,
            age: Duration::from_secs(119),
        };
        let mut node = PodEvidence {
            directories: vec![pod],
            running: HashSet::default(),
            with_cgroup: HashSet::default(),
            cluster: Arc::new(Cluster::default()),
        };
        facts.iter().for_each(|fact| fact(&mut node));
        node
    }

    fn findings(node: &PodEvidence, targets: &[&str]) -> Vec<Finding> {
        let line = |(id, target)| format!("{id} 1 0:50 / {target} rw - nfs4 server:/export rw");
        let lines: Vec<String> = (2..).zip(targets).map(line).collect();
        node.faults(&table(&lines)).into_values().collect()
    }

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
            let node = evidence(facts);
            let expected = Vec::from_iter(is_unbacked.then(|| format!("unbacked {VOLUME}")));
            assert_eq!(summaries(&findings(&node, &[])), expected, "{name}");
            if *is_unbacked {
                assert!(findings(&node, &[VOLUME]).is_empty(), "{name}");
            }
        }
    }

    #[test]
    fn only_a_pod_that_is_over_has_orphaned_mounts() {
        #[rustfmt::skip]
        let cases: &[(&str, &[Fact], Option<&str>)] = &[
            ("new", &[], None),
            ("never started", &[IS_OLD], Some("has no process")),
            ("slow to start", &[IS_OLD, HAS_CGROUP], None),
            ("ended", &[HAS_RUN], Some("has no process")),
            ("running", &[HAS_RUN, HAS_PROCESS], None),
            ("restarting under CRI-O", &[HAS_RUN, HAS_CGROUP], None),
            ("its unmount fails", &[HAS_RUN, HAS_CGROUP, LOST_TOKEN], Some("has no process")),
            ("its token could not be set up", &[HAS_CGROUP, LOST_TOKEN], None),
            ("starting, by the API server", &[HAS_RUN, IS_OLD, API_STARTING], None),
            ("running, by the API server", &[HAS_RUN, API_RUNNING], None),
            ("ending, by the API server", &[HAS_CGROUP, API_ENDING], Some("has ended or is being deleted")),
            ("deleted", &[HAS_CGROUP, API_HAS_ONLY_OTHERS], Some("is not in the API server")),
            ("deleted, and still running", &[HAS_PROCESS, API_HAS_ONLY_OTHERS], None),
            ("the node may have another name", &[API_HAS_NONE], None),
            ("the API server's word is old", &[API_HAS_ONLY_OTHERS, API_UNREACHABLE], None),
        ];
        for (name, facts, state) in cases {
            let findings = findings(&evidence(facts), &[VOLUME]);
            let expected = Vec::from_iter(state.map(|_| format!("orphaned {VOLUME}")));
            assert_eq!(summaries(&findings), expected, "{name}");
            if let Some(state) = state {
                assert_says(&findings[0].message, state);
                assert_says(&findings[0].remedy, "do not delete anything that is still mounted");
                let is_a_guess = *state == "has no process";
                assert_eq!(findings[0].remedy.contains("kubectl get pods"), is_a_guess, "{name}");
            }
        }
    }

    #[test]
    fn a_static_pod_is_not_orphaned_by_the_api_server_not_having_it() {
        let mut node = evidence(&[API_HAS_ONLY_OTHERS]);
        node.directories[0].path = "/pods/0123abcd".into();
        assert!(findings(&node, &["/pods/0123abcd/volume"]).is_empty());
    }

    #[test]
    fn an_orphaned_pod_lists_only_the_mounts_under_its_own_directory() {
        let findings =
            findings(&evidence(&[HAS_RUN]), &["/pods/a-1/x", "/pods/a-10/x", "/pods/a-1/y/z"]);
        assert_eq!(summaries(&findings), ["orphaned /pods/a-1/x /pods/a-1/y/z"]);
        assert_says(&findings[0].message, "still has 2 mounts");
    }

    #[test]
    fn cgroups_are_searched_only_if_nothing_else_tells() {
        #[rustfmt::skip]
        let cases: &[(&[Fact], bool)] = &[
            (&[HAS_RUN], true),
            (&[HAS_PROCESS], false),
            (&[API_STARTING], false),
            (&[HAS_RUN, LOST_TOKEN], false),
        ];
        for (index, (facts, expected)) in cases.iter().enumerate() {
            assert_eq!(evidence(facts).needs_cgroups(), *expected, "case {index}");
        }
    }
}
