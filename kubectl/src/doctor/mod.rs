//! `kubectl mountscope doctor`: examines every node, and prints one table for the cluster.

mod bundle;
mod problems;
mod text;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use mountscope_model::answers::{self, doctor::Report};
use mountscope_terminal::{
    doctor::exit_code,
    output::{self, Paint},
};

use self::bundle::Bundle;
use crate::{
    agents::{self, NodeFlags},
    asking::{Answers, ask_all},
    cluster::Cluster,
    namespace::NamespaceFilter,
};

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 if it checked everything and found nothing, with 32 if it has findings, and \
                        with 33 if it has none but a node was silent or could not check everything."
)]
pub struct Arguments {
    #[command(flatten)]
    nodes: NodeFlags,
    /// Also write a .tar.gz to attach to a ticket, with the findings, and the tables and events of the sick nodes
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub fn run(arguments: Arguments, cluster: &Cluster) -> Result<ExitCode> {
    let bundle = arguments.bundle.map(Bundle::create).transpose()?;
    let nodes = agents::of_nodes(cluster, &arguments.nodes)?;
    let namespace = NamespaceFilter::of(cluster)?;
    let command =
        [vec!["doctor".to_owned(), "--json".to_owned()], cluster.agent_timeout()].concat();
    let answers = ask_all(cluster, &nodes, |node, agent| {
        let mut report: Report = cluster.kubectl.exec_json(agent, &command, cluster.timeout())?;
        if let Some(namespace) = &namespace {
            for finding in report.findings.iter().filter(|_| namespace.nodes.contains(node)) {
                if finding.pods.is_empty() && finding.claims.is_empty() {
                    agent.warn(format_args!(
                        "the node itself has a finding ({}), which -n leaves out",
                        finding.kind
                    ));
                }
            }
            report
                .findings
                .retain_mut(|finding| namespace.narrow(&mut finding.pods, &mut finding.claims));
        }
        Ok(report)
    })?;
    output::print_if_read(if cluster.json() {
        answers::json(&answers)
    } else {
        text::render(&answers, cluster, Paint::for_stdout()).into()
    })?;
    if let Some(bundle) = bundle {
        bundle.write(cluster, nodes, &answers)?;
    }
    let findings = answers.nodes.iter().map(|answer| answer.report.findings.len()).sum();
    Ok(exit_code(findings, is_complete(&answers)))
}

fn is_complete(answers: &Answers<Report>) -> bool {
    answers.silent.is_empty() && answers.nodes.iter().all(|answer| answer.report.complete)
}
