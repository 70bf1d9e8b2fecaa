//! `kubectl mountscope volumes` and `blocked`: one table of all the nodes, the worst first.

use std::{cmp::Reverse, process::ExitCode, time::Duration};

use anyhow::Result;
use mountscope_model::{
    answers::{
        self,
        symptoms::{Blocked, BlockedTask, DEFAULT_LONGER, VolumeUse, Volumes},
    },
    units,
};
use mountscope_terminal::{blocked, output, volumes};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    agents::{self, NodeFlags},
    asking::{Answer, Answers, OnNode, Silent, ask_all, nodes_by_reason},
    cluster::Cluster,
    namespace::NamespaceFilter,
    workload::{Name, Workload},
};

#[derive(clap::Args)]
struct Subject {
    /// Only this pod or claim
    #[arg(value_name = "pod/NAME|pvc/NAME", num_args = 1..=2)]
    name: Vec<String>,
    #[command(flatten)]
    nodes: NodeFlags,
}

#[derive(clap::Args)]
pub struct VolumesArguments {
    #[command(flatten)]
    subject: Subject,
    /// Measure for this long [default: 1s]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_timeout)]
    period: Option<Duration>,
    /// Also show the kernel's own filesystems, container roots, and tokens and secrets
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
pub struct BlockedArguments {
    #[command(flatten)]
    subject: Subject,
    /// Only waits that have lasted this long [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    longer: Option<Duration>,
}

#[derive(Serialize)]
struct ClusterVolumes<'a> {
    volumes: Vec<OnNode<'a, VolumeUse>>,
    silent: &'a [Silent],
}

#[derive(Serialize)]
struct ClusterBlocked<'a> {
    complete: bool,
    tasks: Vec<OnNode<'a, BlockedTask>>,
    unchecked: Vec<OnNode<'a, answers::Unchecked>>,
    silent: &'a [Silent],
}

pub fn volumes(arguments: VolumesArguments, cluster: &Cluster) -> Result<ExitCode> {
    let mut command = vec!["volumes".to_owned(), "--json".to_owned()];
    command.extend(arguments.period.map(|period| format!("--for={}ms", period.as_millis())));
    command.extend(arguments.all.then(|| "--all".to_owned()));
    let time = cluster.timeout() + arguments.period.unwrap_or_default();
    let narrow = |answer: &mut Volumes, namespace: &NamespaceFilter| {
        answer.volumes.retain_mut(|volume| namespace.narrow(&mut volume.pods, &mut volume.claims));
    };
    let answers = ask(cluster, &arguments.subject, &command, time, narrow)?;
    let mut volumes = answers.rows(|answer| &answer.volumes);
    volumes.sort_by_cached_key(|volume| volume.row.rank());
    output::print(if cluster.json() {
        answers::json(&ClusterVolumes { volumes, silent: &answers.silent })
    } else {
        let (nodes, volumes) = apart(&volumes);
        (volumes::render(Some(&nodes), &volumes) + &answers.silent_nodes()).into()
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn blocked(arguments: BlockedArguments, cluster: &Cluster) -> Result<ExitCode> {
    let mut command = vec!["blocked".to_owned(), "--json".to_owned()];
    command.extend(arguments.longer.map(|longer| format!("--longer={}us", longer.as_micros())));
    let narrow = |answer: &mut Blocked, namespace: &NamespaceFilter| {
        answer.tasks.retain(|task| namespace.is_concerned_by(task));
    };
    let answers = ask(cluster, &arguments.subject, &command, cluster.timeout(), narrow)?;
    let mut tasks = answers.rows(|answer| &answer.tasks);
    tasks.sort_by_key(|task| Reverse(task.row.age_ns));
    let unchecked = answers.rows(|answer| &answer.unchecked);
    let is_whole = |answer: &Answer<Blocked>| answer.report.complete;
    let complete = answers.silent.is_empty() && answers.nodes.iter().all(is_whole);
    output::print(if cluster.json() {
        answers::json(&ClusterBlocked { complete, tasks, unchecked, silent: &answers.silent })
    } else {
        let (nodes, tasks) = apart(&tasks);
        let longer = arguments.longer.unwrap_or(DEFAULT_LONGER);
        let reasons = unchecked.iter().map(|unchecked| (unchecked.node, &*unchecked.row.reason));
        let text = match &tasks[..] {
            [] => blocked::none(complete, longer),
            tasks => blocked::table(Some(&nodes), tasks),
        };
        (text + &nodes_by_reason("Not checked", reasons) + &answers.silent_nodes()).into()
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Asks the nodes of the named pod or claim, or else all that are selected. `narrow` applies `-n` to an answer.
fn ask<T: DeserializeOwned + Send + 'static>(
    cluster: &Cluster,
    subject: &Subject,
    command: &[String],
    time: Duration,
    narrow: impl Fn(&mut T, &NamespaceFilter) + Sync,
) -> Result<Answers<T>> {
    if !subject.name.is_empty() {
        let workload = Workload::find(cluster, &Name::parse(&subject.name)?, &subject.nodes)?;
        return ask_all(cluster, &workload.nodes, |node, agent| {
            workload.ask(cluster, (node, agent), command, time)
        })?
        .require_one();
    }
    let nodes = agents::of_nodes(cluster, &subject.nodes)?;
    let namespace = NamespaceFilter::of(cluster)?;
    ask_all(cluster, &nodes, |_, agent| {
        let mut answer = cluster.kubectl.exec_json(agent, command, time)?;
        namespace.iter().for_each(|namespace| narrow(&mut answer, namespace));
        Ok(answer)
    })?
    .require_one()
}

fn apart<'a, Row: Clone>(rows: &[OnNode<'a, Row>]) -> (Vec<&'a str>, Vec<Row>) {
    rows.iter().map(|OnNode { node, row }| (*node, (*row).clone())).unzip()
}
