//! Finds the nodes to ask, and the agent of each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, bail, ensure};

use crate::{
    cluster::Cluster,
    kubectl::{Container, KubectlError, Namespaces},
    objects::{self, DaemonSet, List, Pod},
};

/// The name of the agent's container in every release, and of its application unless a Helm release has another.
const AGENT: &str = "mountscope";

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
        ensure!(
            nodes.iter().any(|node| node.metadata.name == *name),
            "the cluster has no node {name}{with_labels}: `kubectl get nodes` lists them"
        );
    }
    nodes.retain(|node| {
        node.is_linux() && (flags.names.is_empty() || flags.names.contains(&node.metadata.name))
    });
    ensure!(
        !nodes.is_empty(),
        "no Linux node{with_labels} is selected: `kubectl get nodes --show-labels` lists them"
    );
    let mut found = of_names(cluster, nodes.iter().map(|node| node.metadata.name.clone()))?;
    for (found, node) in found.iter_mut().zip(&nodes) {
        found.is_not_ready = node.is_not_ready();
    }
    Ok(found)
}

/// The nodes with these names, in that order. It needs no permission to list nodes.
pub fn of_names(cluster: &Cluster, names: impl IntoIterator<Item = String>) -> Result<Vec<Node>> {
    let pods = pods_by_node(cluster)?;
    let node = |name: String| {
        let agent = pods.get(&name).ok_or_else(|| "it has no agent".to_owned()).and_then(container);
        Node { name, is_not_ready: false, agent }
    };
    Ok(names.into_iter().map(node).collect())
}

fn container(pod: &Pod) -> Result<Container, String> {
    let objects::Metadata { name, namespace, .. } = &pod.metadata;
    match pod.why_not_running(AGENT) {
        Some(reason) => Err(format!("its agent {namespace}/{name} is not running ({reason})")),
        None => Ok(Container { namespace: namespace.clone(), pod: name.clone(), name: AGENT }),
    }
}

fn pods_by_node(cluster: &Cluster) -> Result<BTreeMap<String, Pod>> {
    let namespaces = cluster.agent_namespace.as_deref().map_or(Namespaces::All, Namespaces::One);
    let mut pods = Vec::new();
    for application in applications(cluster, namespaces) {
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
        let place = cluster.agent_namespace.as_ref().map(|name| format!("the namespace {name}"));
        bail!(
            "{} has no mountscope agent: install it with `helm install mountscope deploy/helm/mountscope --namespace \
             mountscope --create-namespace --set image.repository=REGISTRY/mountscope`",
            place.as_deref().unwrap_or("this cluster")
        );
    }
    // The last pod of a node wins. Anyone can give a pod our label, but only a trusted one sees the node's processes.
    pods.sort_by_key(|pod| {
        let runs = pod.why_not_running(AGENT).is_none();
        (pod.spec.host_pid, runs, pod.metadata.deletion_timestamp.is_none())
    });
    Ok(pods.into_iter().filter_map(|pod| Some((pod.spec.node_name.clone()?, pod))).collect())
}

/// The values that the agents have for the label `app.kubernetes.io/name`. The chart makes it of the release's name.
/// For someone who may not list DaemonSets, it is only the usual one.
fn applications(cluster: &Cluster, namespaces: Namespaces<'_>) -> BTreeSet<String> {
    let listed = cluster.kubectl.get::<List<DaemonSet>>(namespaces, &["daemonsets"]);
    let templates = listed.into_iter().flat_map(|list| list.items).map(|set| set.spec.template);
    let ours = templates.filter(|template| template.spec.has_container(AGENT));
    ours.filter_map(|template| template.metadata.labels.application)
        .chain([AGENT.to_owned()])
        .collect()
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
        _ => anyhow!("kubectl cannot get {what}, so check its context and its login ({error})"),
    }
}
