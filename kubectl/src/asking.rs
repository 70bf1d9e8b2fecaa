//! Puts a question to many nodes at once, and keeps account of those that do not answer.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use mountscope_model::units::{count, counted};
use mountscope_terminal::output::{self, Ink, Paint, harmless};
use serde::Serialize;

use crate::{
    agents::Node,
    cluster::Cluster,
    kubectl::{Container, KubectlError},
};

/// After this many refusals and nothing else, the other nodes are not asked. That spares the cluster's audit log.
const MAX_REFUSALS: usize = 20;
const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

/// Both lists are in the order of the nodes' names.
#[derive(Serialize)]
pub struct Answers<T> {
    pub nodes: Vec<Answer<T>>,
    pub silent: Vec<Silent>,
}

#[derive(Serialize)]
pub struct Answer<T> {
    pub node: String,
    pub report: T,
}

#[derive(Serialize)]
pub struct Silent {
    pub node: String,
    pub reason: String,
    /// Whether its agent has run, and has given an error.
    #[serde(skip)]
    pub has_answered: bool,
}

/// A row of a node's answer, with its node.
#[derive(Serialize)]
pub struct OnNode<'a, T> {
    pub node: &'a str,
    #[serde(flatten)]
    pub row: &'a T,
}

/// Calls `ask` with each node's name and agent. It fails only if every `exec` is refused.
pub fn ask_all<T: Send>(
    cluster: &Cluster,
    nodes: &[Node],
    ask: impl Fn(&str, &Container) -> Result<T, KubectlError> + Sync,
) -> Result<Answers<T>> {
    let mut answers = Answers { nodes: Vec::new(), silent: Vec::new() };
    let mut agents = Vec::new();
    for node in nodes {
        match &node.agent {
            Ok(agent) => agents.push((node, agent)),
            Err(reason) => answers.silent.push(Silent::new(node, reason)),
        }
    }
    // Those that are likely to take all their time begin first, so that the others are asked meanwhile.
    agents.sort_by_key(|(node, _)| !node.is_not_ready);

    let next = AtomicUsize::new(0);
    let mut refusals = Vec::new();
    let mut progress = Progress::new(agents.len());
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for _ in 0..cluster.parallel.get().min(agents.len()) {
            let sender = sender.clone();
            let (next, agents, ask) = (&next, &agents, &ask);
            thread::Builder::new().spawn_scoped(scope, move || {
                while let Some((node, agent)) = agents.get(next.fetch_add(1, Relaxed)) {
                    let _ = sender.send((*node, *agent, ask(&node.name, agent)));
                }
            })?;
        }
        drop(sender);
        loop {
            progress.show();
            let (node, agent, result) = match results.recv_timeout(PROGRESS_PERIOD) {
                Ok(received) => received,
                Err(mpsc::RecvTimeoutError::Timeout) => continue,
                Err(mpsc::RecvTimeoutError::Disconnected) => return io::Result::Ok(()),
            };
            progress.done += 1;
            match result {
                Ok(report) => answers.nodes.push(Answer { node: node.name.clone(), report }),
                Err(error) => {
                    let has_answered =
                        matches!(error, KubectlError::Agent(_) | KubectlError::OldAgent);
                    answers.silent.push(Silent {
                        has_answered,
                        ..Silent::new(node, &reason(&error, node, agent))
                    });
                    if let KubectlError::Forbidden(words) = error {
                        refusals.push((agent, words));
                    }
                }
            }
            let is_one_permission =
                || agents.iter().all(|(_, other)| other.namespace == agent.namespace);
            if refusals.len() == MAX_REFUSALS
                && progress.done == MAX_REFUSALS
                && is_one_permission()
            {
                next.store(agents.len(), Relaxed);
            }
        }
    })?;
    if let Some((agent, words)) = refusals.first()
        && (refusals.len() == progress.done || progress.done < agents.len())
    {
        bail!(
            "you may not run commands in the agents' pods, so ask an administrator for `create` on pods/exec in the \
             namespace {} ({words})",
            agent.namespace
        );
    }
    let warnings = agents.iter().flat_map(|(node, agent)| {
        let all =
            agent.warnings.lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
        all.into_iter().map(|warning| (node.name.clone(), warning))
    });
    let warnings = Vec::from_iter(warnings);
    drop(progress);
    for line in lines_by_reason(warnings.iter().map(|(node, warning)| (&**node, &**warning))) {
        output::warn(format_args!("on {line}"));
    }
    answers.nodes.sort_by(|one, other| one.node.cmp(&other.node));
    answers.silent.sort_by(|one, other| one.node.cmp(&other.node));
    Ok(answers)
}

fn reason(error: &KubectlError, node: &Node, agent: &Container) -> String {
    let reason = match error {
        KubectlError::Forbidden(_) => {
            format!("you may not exec into its agent, in the namespace {}", agent.namespace)
        }
        _ => error.to_string(),
    };
    if node.is_not_ready { format!("it is NotReady, and {reason}") } else { reason }
}

impl Silent {
    fn new(node: &Node, reason: &str) -> Self {
        Self { node: node.name.clone(), reason: reason.to_owned(), has_answered: false }
    }
}

impl<T> Answers<T> {
    /// For a command whose exit code would otherwise say that all is well.
    pub fn require_one(self) -> Result<Self> {
        match (&self.nodes[..], &self.silent[..]) {
            ([], [only]) => {
                bail!("there is no result from the node {}: {}", only.node, only.reason)
            }
            ([], [first, ..]) => bail!(
                "there is no result from any of the {}. The first is {}: {}",
                counted(self.silent.len() as u64, "node"),
                first.node,
                first.reason
            ),
            _ => Ok(self),
        }
    }

    /// One list of every answer, joined.
    pub fn rows<'a, Row>(&'a self, of: impl Fn(&'a T) -> &'a Vec<Row>) -> Vec<OnNode<'a, Row>> {
        let of_node = |Answer { node, report }: &'a Answer<T>| {
            of(report).iter().map(|row| OnNode { node, row })
        };
        self.nodes.iter().flat_map(of_node).collect()
    }

    /// Each node's answer under its name, and then the silent nodes.
    pub fn by_node(&self, render: impl Fn(&T) -> String) -> String {
        let section = |Answer { node, report }: &Answer<T>| {
            let heading =
                Paint::for_stdout().with(Ink::Bold, format_args!("Node {}", harmless(node)));
            format!("{heading}\n{}", render(report))
        };
        let text = Vec::from_iter(self.nodes.iter().map(section)).join("\n") + &self.silent_nodes();
        text.trim_start().to_owned()
    }

    /// A section that starts with a blank line and names every silent node, or nothing if all have answered.
    pub fn silent_nodes(&self) -> String {
        let reasons = self.silent.iter().map(|silent| (&*silent.node, &*silent.reason));
        nodes_by_reason(
            &format!("No answer from {}", counted(self.silent.len() as u64, "node")),
            reasons,
        )
    }
}

/// A section with a line for each reason, which names the nodes that have it. With no reason, it is empty.
pub fn nodes_by_reason<'a>(heading: &str, all: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let lines = String::from_iter(lines_by_reason(all).map(|line| format!("- {line}\n")));
    if lines.is_empty() { lines } else { format!("\n{heading}\n{lines}") }
}

/// A long list of nodes comes after its reason, which would be lost at the end of it.
fn lines_by_reason<'a>(
    all: impl Iterator<Item = (&'a str, &'a str)>,
) -> impl Iterator<Item = String> {
    let mut groups = BTreeMap::<&str, Vec<&str>>::new();
    for (node, reason) in all {
        groups.entry(reason).or_default().push(node);
    }
    groups.into_iter().map(|(reason, nodes)| {
        let names = nodes.join(", ");
        harmless(&match nodes.len() {
            ..=3 => format!("{names}: {reason}"),
            many => format!("each of {}: {reason}. They are {names}", counted(many as u64, "node")),
        })
    })
}

/// A line on a terminal, which is wiped at the end. It uses no escape sequence, which an old console would print.
struct Progress {
    total: usize,
    done: usize,
    began: Instant,
    width: usize,
}

impl Progress {
    fn new(total: usize) -> Self {
        Self { total, done: 0, began: Instant::now(), width: 0 }
    }

    fn show(&mut self) {
        if self.began.elapsed() >= PROGRESS_PERIOD && io::stderr().is_terminal() {
            let line = format!(
                "Asked {} of {}: {:.1}s",
                count(self.done as u64),
                counted(self.total as u64, "node"),
                self.began.elapsed().as_secs_f32()
            );
            self.width = line.len();
            let _ = io::stderr().write_all(format!("\r{line}").as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.width > 0 {
            let _ = write!(io::stderr(), "\r{}\r", " ".repeat(self.width));
        }
    }
}
