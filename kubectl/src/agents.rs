//! Finds the nodes to ask, and the agent of each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, bail, ensure};

use crate::{
    cluster::Cluster,
    kubectl::{AGENT, Container, KubectlError, Namespaces},
    objects::{self, DaemonSet, List, Pod},
};

/// A node to ask.
pub struct Node {
    pub name: String,
    pub is_not_ready: bool,
    /// Its agent, or why it has none that runs.
    pub agent: Result<Container, String>,
}

#[derive(clap::Args)]
pub struct NodeFlags {
    /// Only this node; it may be given several times
    #[arg(long = "node", value_name = "NODE", value_parser = objects::name)]
    pub names: Vec<String>,
    /// Only the nodes with these labels, such as topology.kubernetes.io/zone=b
    #[arg(long, short = 'l')]
    pub selector: Option<String>,
}

/// The Linux nodes that the flags select.
pub fn of_nodes(cluster: &Cluster, flags: &NodeFlags) -> Result<Vec<Node>> {
    let mut arguments = vec!["nodes"];
    arguments.extend(flags.selector.iter().flat_map(|selector| ["-l", selector]));
    let listed = cluster.kubectl.get(Namespaces::Default, &arguments);
    let List::<objects::Node> { items: mut nodes } =
        listed.map_err(|error| cannot_list("nodes", error))?;
    let with_labels = flags.selector.as_ref().map(|labels| format!(" with the labels {labels}"));
    let with_labels = with_labels.unwrap_or_default();
    for name in &flags.names {
        match nodes.iter().find(|node| node.metadata.name == *name) {
            None => {
                bail!("the cluster has no node {name}{with_labels}: `kubectl get nodes` lists them")
            }
            Some(node) => ensure!(
                node.is_linux(),
                "the node {name} does not run Linux, so it can have no agent"
            ),
        }
    }
    nodes.retain(|node| {
        node.is_linux() && (flags.names.is_empty() || flags.names.contains(&node.metadata.name))
    });
    ensure!(
        !nodes.is_empty(),
        "no Linux node{with_labels} is selected: `kubectl get nodes --show-labels` lists them"
    );
    let mut found = with_agents(
        cluster,
        nodes.iter().map(|node| node.metadata.name.clone()),
        "it has no agent",
    )?;
    for (found, node) in found.iter_mut().zip(&nodes) {
        found.is_not_ready = node.is_not_ready();
    }
    Ok(found)
}

/// The nodes with these names, in that order. It needs no permission to list nodes.
pub fn of_names(cluster: &Cluster, names: impl IntoIterator<Item = String>) -> Result<Vec<Node>> {
    with_agents(cluster, names, "it has no agent, or there is no such node")
}

fn with_agents(
    cluster: &Cluster,
    names: impl IntoIterator<Item = String>,
    if_none: &str,
) -> Result<Vec<Node>> {
    let pods = pods_by_node(cluster)?;
    let node = |name: String| {
        let agent = pods.get(&name).ok_or_else(|| if_none.to_owned()).and_then(container);
        Node { name, is_not_ready: false, agent }
    };
    Ok(names.into_iter().map(node).collect())
}

fn container(pod: &Pod) -> Result<Container, String> {
    let objects::Metadata { name, namespace, .. } = &pod.metadata;
    match pod.why_not_running(AGENT) {
        Some(reason) => {
            Err(format!("its agent, in the namespace {namespace}, is not running ({reason})"))
        }
        None => Ok(Container {
            namespace: namespace.clone(),
            pod: name.clone(),

            warnings: Default::default(),
        }),
    }
}

fn pods_by_node(cluster: &Cluster) -> Result<BTreeMap<String, Pod>> {
    let namespaces = cluster.agent_namespace.as_deref().map_or(Namespaces::All, Namespaces::One);
    let mut pods = Vec::new();
    let sets = daemon_sets(cluster, namespaces);
    // The chart makes this label of the release's name.
    let applications =
        sets.iter().filter_map(|set| set.spec.template.metadata.labels.application.as_deref());
    for application in BTreeSet::from_iter(applications.chain([AGENT])) {
        let selector = format!("app.kubernetes.io/name={application}");
        let listed = match cluster.kubectl.get(namespaces, &["pods", "-l", &selector]) {
            Err(KubectlError::Forbidden(words)) if cluster.agent_namespace.is_none() => bail!(
                "you may not look for the agents in all namespaces, so name theirs, as in \
                 `--agent-namespace mountscope` ({words})"
            ),
            listed => listed.map_err(|error| cannot_list("the agents' pods", error))?,
        };
        let List::<Pod> { items } = listed;
        pods.extend(items.into_iter().filter(|pod| pod.spec.has_container(AGENT)));
    }
    if pods.is_empty() {
        return Err(no_agents(cluster, sets.first()));
    }
    // The last pod of a node wins. Anyone can give a pod our label, but only a trusted one sees the node's processes.
    pods.sort_by_key(|pod| {
        let runs = pod.why_not_running(AGENT).is_none();
        (pod.spec.host_pid, runs, pod.metadata.deletion_timestamp.is_none())
    });
    Ok(pods.into_iter().filter_map(|pod| Some((pod.spec.node_name.clone()?, pod))).collect())
}

/// Those of the agent. Someone who may not list them finds only the agents that have the usual label.
fn daemon_sets(cluster: &Cluster, namespaces: Namespaces<'_>) -> Vec<DaemonSet> {
    let listed = cluster.kubectl.get::<List<DaemonSet>>(namespaces, &["daemonsets"]);
    let all = listed.into_iter().flat_map(|list| list.items);
    all.filter(|set| set.spec.template.spec.has_container(AGENT)).collect()
}

fn no_agents(cluster: &Cluster, set: Option<&DaemonSet>) -> anyhow::Error {
    match (set.map(|set| &set.metadata), &cluster.agent_namespace) {
        (Some(objects::Metadata { namespace, name, .. }), _) => anyhow!(
            "the agent is installed but has no pods, perhaps because its namespace allows no privileged ones: \
             `kubectl -n {namespace} describe daemonset {name}` says why"
        ),
        (None, Some(namespace)) => {
            anyhow!(
                "the namespace {namespace} has no mountscope agent, so correct --agent-namespace or leave it out"
            )
        }
        (None, None) => anyhow!(
            "this cluster has no mountscope agent: install it with `helm install mountscope deploy/helm/mountscope \
             --namespace mountscope --create-namespace --set image.repository=REGISTRY/mountscope`"
        ),
    }
}

/// Says what to do about a `get` that has failed.
pub fn cannot_list(what: &str, error: KubectlError) -> anyhow::Error {
    match error {
        KubectlError::Missing(_) | KubectlError::CannotRun(_) => error.into(),
        KubectlError::Forbidden(words) => {
            anyhow!(
                "you may not read {what}, so ask an administrator for that permission ({words})"
            )
        }
        KubectlError::Failed(words) if words.contains("(BadRequest)") => {
            anyhow!("cannot get {what}: {words}")
        }
        _ => anyhow!("kubectl cannot get {what}, so check its context and its login ({error})"),
    }
}
