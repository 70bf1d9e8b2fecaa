//! `kubectl mountscope fix`: runs `mountscope fix` on each node of a pod or a claim.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use mountscope_model::{
    answers::{self, Finding, Unchecked, fix::FixReport},
    event::FixAction,
};
use mountscope_terminal::{
    fix::{SOMETHING_IS_LEFT, render},
    output::{self, Paint},
};
use serde::Serialize;

use crate::{
    agents::NodeFlags,
    asking::{OnNode, Silent, ask_all},
    cluster::Cluster,
    kubectl::{Container, KubectlError},
    workload::{Name, Workload},
};

/// What a node gets for carrying a plan out, beside the time for making it.
const REPAIR_TIME: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(
    after_help = "It changes nothing without --yes. It exits with 0 if nothing is left to fix, and with 32 otherwise."
)]
pub struct Arguments {
    /// The pod or the claim
    #[arg(value_name = "pod/NAME|pvc/NAME", required = true, num_args = 1..=2)]
    name: Vec<String>,
    /// Carry the plan out
    #[arg(long, short = 'y')]
    yes: bool,
    /// Also do what can lose data
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    nodes: NodeFlags,
}

#[derive(Serialize)]
struct ClusterFix<'a> {
    actions: Vec<OnNode<'a, FixAction>>,
    left: Vec<OnNode<'a, Finding>>,
    unchecked: Vec<OnNode<'a, Unchecked>>,
    silent: &'a [Silent],
}

pub fn run(arguments: Arguments, cluster: &Cluster) -> Result<ExitCode> {
    let workload = Workload::find(cluster, &Name::parse(&arguments.name)?, &arguments.nodes)?;
    let mut command = vec!["fix".to_owned(), "--json".to_owned()];
    command.extend(arguments.yes.then(|| "--yes".to_owned()));
    command.extend(arguments.force.then(|| "--force".to_owned()));
    command.extend(cluster.agent_timeout());
    let time = cluster.timeout() + if arguments.yes { REPAIR_TIME } else { Duration::ZERO };
    let ask = |node: &str, agent: &Container| {
        workload.ask::<FixReport>(cluster, (node, agent), &command, time).map_err(|error| {
            match error {
                // A command goes on in the pod when its connection breaks.
                KubectlError::TimedOut(_)
                | KubectlError::Failed(_)
                | KubectlError::Unreadable(_)
                    if arguments.yes =>
                {
                    KubectlError::Failed(format!(
                        "{error}. The repair may have been made, so run this again without --yes"
                    ))
                }
                other => other,
            }
        })
    };
    let mut answers = ask_all(cluster, &workload.nodes, ask)?;
    if answers.silent.iter().all(|silent| silent.has_answered) {
        answers = answers.require_one()?;
    }
    output::print_if_read(if cluster.json() {
        answers::json(&ClusterFix {
            actions: answers.rows(|report| &report.actions),
            left: answers.rows(|report| &report.left),
            unchecked: answers.rows(|report| &report.unchecked),
            silent: &answers.silent,
        })
    } else {
        let mut text = answers.by_node(|report| render(report, Paint::for_stdout()));
        if answers
            .nodes
            .iter()
            .all(|answer| answer.report.actions.is_empty() && answer.report.left.is_empty())
        {
            text += &workload.other_nodes(cluster, &arguments.nodes);
        }
        text.into()
    })?;
    let is_done = answers.silent.is_empty()
        && answers.nodes.iter().all(|answer| answer.report.leaves_nothing_to_fix());
    Ok(if is_done { ExitCode::SUCCESS } else { SOMETHING_IS_LEFT.into() })
}
