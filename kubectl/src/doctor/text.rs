//! Prints the problems of a cluster for people: a table, and then what the first rows mean.

use mountscope_model::{answers::doctor::Report, event::LayerKind, units::counted};
use mountscope_terminal::{
    findings::{self, labelled, pod_name},
    output::{Paint, and_more, columns, harmless, or_dash},
};

use super::{
    is_complete,
    problems::{self, Problem},
};
use crate::{
    asking::{Answers, nodes_by_reason},
    cluster::Cluster,
    suggestions::{suggest, suggest_fix},
};

/// How many problems are explained below the table, unless they are all on one node.
const MAX_EXPLAINED: usize = 10;

pub fn render(answers: &Answers<Report>, cluster: &Cluster, paint: Paint) -> String {
    let problems = problems::fold(&answers.nodes);
    let mut text = String::new();
    if !problems.is_empty() {
        text += &columns(["NODE", "POD", "CLAIM", "PROBLEM", "SINCE"], problems.iter().map(row));
        let explained = if answers.nodes.len() == 1 { problems.len() } else { MAX_EXPLAINED };
        text.extend(
            problems.iter().take(explained).map(|problem| explain(problem, cluster, paint)),
        );
        if let Some(next) = problems.get(explained) {
            let command = cluster.suggest(&["doctor", "--node", next.node]);
            text +=
                &format!("\nTo have the other rows explained, name a node, as in `{command}`.\n");
        }
        text += "\n";
    }
    let place =
        cluster.namespace().map(|name| format!(" in the namespace {name}")).unwrap_or_default();
    text += &match problems.len() {
        0 if answers.nodes.is_empty() => "No node has answered.".to_owned(),
        0 if is_complete(answers) => format!("Nothing is wrong{place}."),
        0 => format!("Nothing was found{place}, but not everything could be checked."),
        count => format!("{}{place}.", counted(count as u64, "problem")),
    };
    let mounts = answers
        .nodes
        .iter()
        .map(|answer| answer.report.checked.mounts as u64)
        .fold(0, u64::saturating_add);
    text += &format!(
        " Looked at {} on {}.\n",
        counted(mounts, "mount"),
        counted(answers.nodes.len() as u64, "node")
    );
    let unchecked = answers.nodes.iter().flat_map(|answer| {
        answer.report.unchecked.iter().map(|unchecked| (&*answer.node, &*unchecked.reason))
    });
    text + &nodes_by_reason("Not checked", unchecked) + &answers.silent_nodes()
}

fn row(problem: &Problem<'_>) -> [String; 5] {
    [
        or_dash(and_more(problem.nodes.iter().map(|node| harmless(node)))),
        or_dash(and_more(problem.pods.iter().map(pod_name))),
        or_dash(and_more(problem.claims.iter().map(|claim| harmless(&claim.to_string())))),
        summary(problem),
        or_dash(problem.since.map(|(since, is_latest)| {
            format!("{}{}", if is_latest { "before " } else { "" }, since.to_the_second())
        })),
    ]
}

/// Such as `unresponsive: NFS server 10.0.0.5: 212 pods on 40 nodes`.
fn summary(Problem { finding, nodes, pods, .. }: &Problem<'_>) -> String {
    let cause = finding.cause.as_ref().filter(|cause| cause.kind != LayerKind::Filesystem);
    let cause = cause.map(|cause| harmless(cause.in_words().trim_start_matches("the ")));
    // The path of a pod's volume is long, and says no more than the pod and the claim do.
    let path = finding.targets.first().filter(|_| pods.is_empty()).map(ToString::to_string);
    let on_nodes = counted(nodes.len() as u64, "node");
    let reach = match (pods.len(), nodes.len()) {
        (_, 1) => None,
        (0, _) => Some(on_nodes),
        (count, _) => Some(format!("{} on {on_nodes}", counted(count as u64, "pod"))),
    };
    let parts = [Some(finding.kind.to_string()), cause.or(path), reach];
    Vec::from_iter(parts.into_iter().flatten()).join(": ")
}

fn explain(problem: &Problem<'_>, cluster: &Cluster, paint: Paint) -> String {
    let Problem { finding, node, nodes, .. } = problem;

    let example = if nodes.len() > 1 { ", for example" } else { "" };
    let mut text = format!(
        "\n{} on {}{example}: {}\n{}",
        findings::kind(finding, paint),
        harmless(node),
        harmless(&finding.message),
        labelled("To fix", [harmless(&finding.remedy)].into_iter())
    );
    if let Some(repair) = suggest_fix(finding, node, cluster) {
        text += &labelled("From here", [repair].into_iter());
    }
    text + &labelled("More", suggest("why", finding, node, cluster).into_iter())
}
