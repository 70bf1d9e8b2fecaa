//! `orphaned`: a pod has ended or gone, and still has mounts.

use std::collections::BTreeMap;

use mountscope_engine::{
    findings::{Affected, Draft, Offer},
    workload::{Cluster, Life},
};
use mountscope_model::{
    event::{FindingKind, FixKind, Text},
    remedy::{Remedy, Unmounts},
    table::{Dev, Table, path},
    units,
};

use super::Evidence;
use crate::evidence::pods::Pods;

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let held_back =
        Vec::from_iter(evidence.checker.writes.waiting().into_iter().map(|writes| writes.dev));
    evidence.engine.last_table(|table| in_table(evidence.pods, evidence.cluster, table, &held_back))
}

/// The filesystems that are `held_back` stay mounted on purpose, until their servers have taken their writes.
fn in_table(pods: &Pods, cluster: &Cluster, table: &Table, held_back: &[Dev]) -> Vec<Draft> {
    // Each pod that is over, by its directory, with what the API server says of it and with its mounts.
    let over = pods.directories.iter().filter(|pod| pods.is_over(pod, cluster));
    let mut ended: BTreeMap<&[u8], (Option<Life>, Vec<Text>)> =
        over.map(|pod| (&*pod.path, (Pods::life_of(pod, cluster), Vec::new()))).collect();
    if ended.is_empty() {
        return Vec::new();
    }
    let mounts =
        table.entries().map(|entry| &entry.mount).filter(|mount| !held_back.contains(&mount.dev));
    for target in mounts.map(|mount| &mount.target) {
        let directory = path::ancestors(target).find(|above| ended.contains_key(above));
        if let Some((_, targets)) = directory.and_then(|directory| ended.get_mut::<[u8]>(directory))
        {
            targets.push(target.clone());
        }
    }
    let with_mounts = ended.into_iter().filter(|(_, (_, targets))| !targets.is_empty());
    with_mounts
        .map(|(directory, (life, targets))| Draft {
            seen: Some(pods.seen),
            ..finding(&Text::copy(directory), life, targets)
        })
        .collect()
}

fn finding(directory: &Text, life: Option<Life>, mut targets: Vec<Text>) -> Draft {
    targets.sort();
    let (state, caution) = match life {
        Some(Life::Gone(_)) => ("is not in the API server", ""),
        Some(_) => ("has ended or is being deleted", ""),
        None => {
            ("has no process", "make sure that kubectl does not show the pod as starting, and ")
        }
    };
    let count = units::counted(targets.len() as u64, "mount");
    let problem =
        format!("the pod of {directory} {state}, and still has {count} under that directory");
    let advice = format!(
        "{caution}read kubelet's log for why it does not clean up; do not delete anything that is still mounted"
    );
    Draft {
        remedies: vec![
            Remedy::advice(advice),
            Remedy::Unmount(Unmounts { targets: targets.clone(), inside: Vec::new() }),
        ],
        fix: Some(Offer {
            action: FixKind::Unmount,
            needs_force: !matches!(life, Some(Life::Gone(_))),
        }),
        affected: Affected::at_home(targets),
        ..Draft::new(FindingKind::Orphaned, directory, problem)
    }
}

#[cfg(test)]
mod tests {
    use mountscope_model::remedy::in_a_sentence;

    use super::{Draft, in_table};
    use crate::fixtures::{
        assert_says,
        pods::{
            API_ENDING, API_HAS_NONE, API_HAS_ONLY_OTHERS, API_RUNNING, API_STARTING,
            API_UNREACHABLE, Fact, HAS_CGROUP, HAS_PROCESS, HAS_RUN, IS_OLD, LOST_TOKEN, Node,
            VOLUME, table_with,
        },
        summaries,
    };

    fn findings(node: &Node, targets: &[&str]) -> Vec<Draft> {
        in_table(&node.pods, &node.cluster, &table_with(targets), &[])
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
            let findings = findings(&Node::with(facts), &[VOLUME]);
            assert_eq!(
                summaries(&findings),
                state.map(|_| format!("orphaned {VOLUME}")).unwrap_or_default(),
                "{name}"
            );
            if let Some(state) = state {
                let remedy = in_a_sentence(&findings[0].remedies);
                assert_says(&findings[0].problem, state);
                assert_says(&remedy, "do not delete anything that is still mounted");
                assert_eq!(remedy.contains("kubectl"), *state == "has no process", "{name}");
            }
        }
    }

    #[test]
    fn a_volume_that_is_held_back_for_its_writes_is_not_to_be_unmounted() {
        let node = Node::with(&[HAS_RUN]);
        let table = table_with(&[VOLUME]);
        let held_back = [table.visible_at(VOLUME.as_bytes()).unwrap().mount.dev];
        assert!(in_table(&node.pods, &node.cluster, &table, &held_back).is_empty());
    }

    #[test]
    fn a_static_pod_is_not_orphaned_by_the_api_server_not_having_it() {
        let mut node = Node::with(&[API_HAS_ONLY_OTHERS]);
        node.pods.directories[0].path = "/pods/0123abcd".into();
        assert!(findings(&node, &["/pods/0123abcd/volume"]).is_empty());
    }

    #[test]
    fn an_orphaned_pod_lists_only_the_mounts_under_its_own_directory() {
        let findings =
            findings(&Node::with(&[HAS_RUN]), &["/pods/a-1/x", "/pods/a-10/x", "/pods/a-1/y/z"]);
        assert_eq!(summaries(&findings), "orphaned /pods/a-1/x /pods/a-1/y/z");
        assert_says(&findings[0].problem, "still has 2 mounts");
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
            let node = Node::with(facts);
            assert_eq!(node.pods.needs_cgroups(&node.cluster), *expected, "case {index}");
        }
    }
}
