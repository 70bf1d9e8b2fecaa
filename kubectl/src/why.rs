//! `kubectl mountscope why`: finds the nodes of a pod or a claim, and asks there.

use std::process::ExitCode;

use anyhow::Result;
use mountscope_model::{
    answers::{self, Unchecked, why::WorkloadWhy},
    event::Claim,
};
use mountscope_terminal::{output, why};

use crate::{
    agents::NodeFlags,
    asking::ask_all,
    cluster::Cluster,
    kubectl::{Container, KubectlError},
    suggestions::suggest_fix,
    workload::{Kind, Name, Workload},
};

/// An agent that knows no claims is asked about this many of a claim's pods on its node.
const MAX_PODS: usize = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The pod or the claim
    #[arg(value_name = "pod/NAME|pvc/NAME", required = true, num_args = 1..=2)]
    name: Vec<String>,
    #[command(flatten)]
    nodes: NodeFlags,
}

pub fn run(arguments: Arguments, cluster: &Cluster) -> Result<ExitCode> {
    let workload = Workload::find(cluster, &Name::parse(&arguments.name)?, &arguments.nodes)?;
    let command = [vec!["why".to_owned(), "--json".to_owned()], cluster.agent_timeout()].concat();
    let ask = |node: &str, agent: &Container| match workload.ask(
        cluster,
        (node, agent),
        &command,
        cluster.timeout(),
    ) {
        Err(error @ (KubectlError::OldAgent | KubectlError::Agent(_)))
            if workload.kind == Kind::Claim =>
        {
            through_pods(cluster, &workload, (node, agent), &command)?.ok_or(error)
        }
        answer => answer,
    };
    let mut answers = ask_all(cluster, &workload.nodes, ask)?.require_one()?;
    // The worst node comes first.
    answers.nodes.sort_by_key(|answer| {
        let worst = answer.report.findings.iter().map(|finding| finding.kind).min();
        (worst.is_none(), worst)
    });
    if cluster.json() {
        output::print(answers::json(&answers))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut text = answers.by_node(why::of_workload);
    let mut findings = answers
        .nodes
        .iter()
        .flat_map(|answer| answer.report.findings.iter().map(|finding| (&answer.node, finding)))
        .peekable();
    if findings.peek().is_none() {
        text += &workload.other_nodes(cluster, &arguments.nodes);
    }
    if let Some(repair) = findings.find_map(|(node, finding)| suggest_fix(finding, node, cluster)) {
        text += &format!("\nTo plan a repair from here, run `{repair}`.\n");
    }
    output::print(text)?;
    Ok(ExitCode::SUCCESS)
}

/// An agent of an earlier release has no `--pvc`, and one without `--kubernetes` knows no claims. Both know the pods,
/// and the name of each mount's PersistentVolume.
fn through_pods(
    cluster: &Cluster,
    claim: &Workload,
    (node, agent): (&str, &Container),
    command: &[String],
) -> Result<Option<WorkloadWhy>, KubectlError> {
    let Some(pods) = claim.pods.get(node) else { return Ok(None) };
    let mut joined = WorkloadWhy {
        claim: Some(Claim {
            namespace: claim.namespace.clone(),
            name: claim.name.clone(),
            uid: None,
        }),
        complete: pods.len() <= MAX_PODS,
        ..WorkloadWhy::default()
    };
    for pod in pods.iter().take(MAX_PODS) {
        let mut answer: WorkloadWhy =
            Workload::of_pod(node, pod).ask(cluster, (node, agent), command, cluster.timeout())?;
        let (volumes, others): (Vec<_>, Vec<_>) = answer.volumes.into_iter().partition(|why| {
            why.workload.volume.as_ref().is_some_and(|volume| volume.name == claim.volume)
        });
        // Whatever is not plainly about another volume of the pod may be about this one.
        answer.findings.retain(|finding| {
            let is_about = |why: &answers::why::Why| finding.targets.contains(&why.path);
            let is_known = joined.findings.iter().any(|known| known.message == finding.message);
            !is_known && (volumes.iter().any(is_about) || !others.iter().any(is_about))
        });
        joined.pods.extend(answer.pod);
        joined.volumes.extend(volumes);
        joined.findings.extend(answer.findings);
        joined.failed_mounts.extend(answer.failed_mounts);
        joined.unchecked.extend(answer.unchecked);
        joined.complete &= answer.complete;
    }
    if pods.len() > MAX_PODS {
        joined.unchecked.push(Unchecked::because(format_args!(
            "this agent does not know claims, so only {MAX_PODS} of the claim's {} pods here were looked at",
            pods.len()
        )));
    }
    Ok(Some(joined))
}
