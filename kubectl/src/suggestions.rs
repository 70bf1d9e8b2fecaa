//! The commands that follow up a finding, for a person to paste.

use mountscope_model::{answers::Finding, event::FindingKind};

use crate::cluster::Cluster;

/// A command about one of the finding's pods. It names the node, since a pod of that name may be on another by now.
pub fn suggest(command: &str, finding: &Finding, node: &str, cluster: &Cluster) -> Option<String> {
    let pod = finding.pods.iter().min_by_key(ToString::to_string)?;
    // A pod that has gone may have a namesake on the same node too.
    let named = pod
        .name
        .as_ref()
        .zip(pod.namespace.as_ref())
        .filter(|_| finding.kind != FindingKind::Orphaned);
    let subject = format!("pod/{}", named.map_or(&pod.uid, |(name, _)| name));
    let namespace = named.into_iter().flat_map(|(_, namespace)| ["-n", namespace]);
    let words = command.split(' ').chain([&*subject]).chain(namespace).chain(["--node", node]);
    Some(cluster.suggest(&Vec::from_iter(words)))
}

/// The command that prints the plan of a repair, if `fix` has one.
pub fn suggest_fix(finding: &Finding, node: &str, cluster: &Cluster) -> Option<String> {
    suggest(
        if finding.fix.as_ref()?.needs_force { "fix --force" } else { "fix" },
        finding,
        node,
        cluster,
    )
}
