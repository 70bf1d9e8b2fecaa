//! Finds the pod or the claim that a person has named, and the nodes that have it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use mountscope_model::kubelet;
use serde::de::DeserializeOwned;

use crate::{
    agents::{self, Node, NodeFlags, cannot_list},
    cluster::Cluster,
    kubectl::{Container, KubectlError, Namespaces},
    objects::{self, Claim, List, Metadata, Object, Pod},
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Kind {
    Pod,
    Claim,
}

impl Kind {
    /// What kubectl calls it.
    fn resource(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Claim => "pvc",
        }
    }
}

/// A pod or a claim, as it was typed.
#[derive(Clone)]
pub struct Name {
    kind: Kind,
    namespace: Option<String>,
    name: String,
}

impl Name {
    /// Reads `pod/NAME` or `pvc/NAME`, also with `NAMESPACE/NAME` as the tables print it.
    pub fn parse(words: &[String]) -> Result<Self> {
        let written = words.join("/");
        let advice = || anyhow!("{written} names no pod and no claim: write pod/NAME or pvc/NAME");
        let (kind, rest) = written.split_once('/').ok_or_else(advice)?;
        let kind = match &*kind.to_lowercase() {
            "pod" | "pods" | "po" => Kind::Pod,
            "pvc" | "pvcs" | "persistentvolumeclaim" | "persistentvolumeclaims" => Kind::Claim,
            _ => return Err(advice()),
        };
        let checked =
            |name| objects::name(name).map_err(|rule| anyhow!("{written} is no name: {rule}"));
        Ok(match rest.split_once('/') {
            Some((namespace, name)) => {
                Self { kind, namespace: Some(checked(namespace)?), name: checked(name)? }
            }
            None => Self { kind, namespace: None, name: checked(rest)? },
        })
    }
}

/// A pod or a claim that has been found.
pub struct Workload {
    pub kind: Kind,
    /// This is empty for a pod that has gone, and was named by its uid.
    pub namespace: String,
    pub name: String,
    /// The PersistentVolume of a claim.
    pub volume: Option<String>,
    pub nodes: Vec<Node>,
    /// The pod itself, or those that use the claim, by their nodes.
    pub pods: BTreeMap<String, Vec<Metadata>>,
}

impl Workload {
    pub fn find(cluster: &Cluster, name: &Name, flags: &NodeFlags) -> Result<Self> {
        if let Some((written, flag)) = name.namespace.as_deref().zip(cluster.namespace()) {
            ensure!(
                written == flag,
                "the name has the namespace {written} and -n has {flag}, so give only one"
            );
        }
        let (Metadata { namespace, name: found, .. }, volume, mut pods) = match name.kind {
            Kind::Pod => match look_up::<Pod>(cluster, name)? {
                Some(pod) => (pod.metadata.clone(), None, vec![pod]),
                None => return Self::gone(cluster, name, flags),
            },
            Kind::Claim => {
                let claim =
                    look_up::<Claim>(cluster, name)?.ok_or_else(|| not_found(cluster, name, ""))?;
                let users = users_of(cluster, &claim)?;
                (claim.metadata, claim.spec.volume_name, users)
            }
        };
        if let Some(pod) =
            pods.first().filter(|_| pods.iter().all(|pod| pod.spec.node_name.is_none()))
            && flags.names.is_empty()
        {
            let why = pod.why_not_scheduled().unwrap_or("`kubectl describe` may say why");
            bail!(
                "the pod {namespace}/{} has no node yet ({why}). If an earlier pod has left a mount on a node, name \
                 that with --node",
                pod.metadata.name
            );
        }
        // kubelet has unmounted the volumes of a pod that has ended, unless something is wrong.
        if pods.iter().any(|pod| !pod.has_ended() && pod.spec.node_name.is_some()) {
            pods.retain(|pod| !pod.has_ended());
        }
        let mut by_node = BTreeMap::<String, Vec<Metadata>>::new();
        for Pod { metadata, spec, .. } in pods {
            if let Some(node) = spec.node_name {
                by_node.entry(node).or_default().push(metadata);
            }
        }
        ensure!(
            !by_node.is_empty() || !flags.names.is_empty(),
            "no pod uses the claim {namespace}/{found}: if a node still has it mounted, name that with --node"
        );
        let nodes = nodes(cluster, flags, by_node.keys().cloned().collect())?;
        Ok(Self { kind: name.kind, namespace, name: found, volume, nodes, pods: by_node })
    }

    /// A pod that has gone can have left mounts on a node. A bare name could mean another namespace's pod there.
    fn gone(cluster: &Cluster, name: &Name, flags: &NodeFlags) -> Result<Self> {
        let is_uid = kubelet::ids::is_pod_uid(name.name.as_bytes());
        let namespace =
            if is_uid { Some("") } else { name.namespace.as_deref().or(cluster.namespace()) };
        let Some(namespace) = namespace.filter(|_| !flags.names.is_empty()) else {
            return Err(not_found(
                cluster,
                name,
                ". If it has gone and left mounts behind, give both -n and --node",
            ));
        };
        Ok(Self {
            kind: Kind::Pod,
            namespace: namespace.to_owned(),
            name: name.name.clone(),
            volume: None,
            nodes: nodes(cluster, flags, BTreeSet::new())?,
            pods: BTreeMap::new(),
        })
    }

    /// Runs a command of the agent about this. An agent without `--kubernetes` learns a pod's name only once it has a
    /// sandbox, so one that does not know the name is given the uid.
    pub fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        cluster: &Cluster,
        (node, agent): (&str, &Container),
        command: &[String],
        time: Duration,
    ) -> Result<T, KubectlError> {
        let ask = |name: String| {
            let subject = [format!("--{}", self.kind.resource()), name];
            cluster.kubectl.exec_json(agent, &[command, &subject].concat(), time)
        };
        let full = if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        };
        match (ask(full), self.kind, self.pods.get(node).and_then(|pods| pods.first())) {
            (Err(KubectlError::Agent(words)), Kind::Pod, Some(pod))
                if words.starts_with("no pod ") =>
            {
                ask(pod.uid.clone()).map_err(|error| match error {
                    KubectlError::Agent(_) => KubectlError::Agent(words),
                    other => other,
                })
            }
            (answer, ..) => answer,
        }
    }

    /// One of the pods of a claim.
    pub fn of_pod(node: &str, pod: &Metadata) -> Self {
        Self {
            kind: Kind::Pod,
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            volume: None,
            nodes: Vec::new(),
            pods: BTreeMap::from([(node.to_owned(), vec![pod.clone()])]),
        }
    }

    /// The advice for when all looks well, since an earlier pod may have run on a node that was not asked.
    pub fn other_nodes(&self, cluster: &Cluster, flags: &NodeFlags) -> String {
        if !flags.names.is_empty() {
            return String::new();
        }
        format!(
            "\nOnly the nodes that have its pods now were asked. `{}` shows what an earlier pod has left on another.\n",
            cluster.suggest(&["doctor", "-n", &self.namespace])
        )
    }
}

fn nodes(cluster: &Cluster, flags: &NodeFlags, its_own: BTreeSet<String>) -> Result<Vec<Node>> {
    match (&flags.names[..], &flags.selector) {
        ([], None) => agents::of_names(cluster, its_own),
        (names, None) => agents::of_names(cluster, BTreeSet::from_iter(names.iter().cloned())),
        (names, Some(labels)) => {
            let mut nodes = agents::of_nodes(cluster, flags)?;
            nodes.retain(|node| !names.is_empty() || its_own.contains(&node.name));
            ensure!(!nodes.is_empty(), "it is on no node with the labels {labels}");
            Ok(nodes)
        }
    }
}

fn look_up<T: DeserializeOwned + Send + 'static>(
    cluster: &Cluster,
    name: &Name,
) -> Result<Option<T>> {
    let resource = name.kind.resource();
    let failed = |error| cannot_list(&format!("the {resource} {}", name.name), error);
    let mut namespace = name.namespace.as_deref().or(cluster.namespace()).map(str::to_owned);
    if namespace.is_none() && cluster.all_namespaces {
        let by_name = format!("metadata.name={}", name.name);
        let listed =
            cluster.kubectl.get(Namespaces::All, &[resource, "--field-selector", &by_name]);
        let List::<Object> { items } = listed.map_err(failed)?;
        let named = items.into_iter().filter(|object| object.metadata.name == name.name);
        match &Vec::from_iter(named.map(|object| object.metadata.namespace))[..] {
            [] => return Ok(None),
            [only] => namespace = Some(only.clone()),
            several => bail!(
                "{} is in several namespaces, so give -n with one of {}",
                name.name,
                several.join(", ")
            ),
        }
    }
    let namespaces = namespace.as_deref().map_or(Namespaces::Default, Namespaces::One);
    match cluster.kubectl.get(namespaces, &[resource, &name.name]) {
        Err(KubectlError::NotFound(_)) => Ok(None),
        found => found.map(Some).map_err(failed),
    }
}

fn not_found(cluster: &Cluster, name: &Name, more: &str) -> anyhow::Error {
    let place = match name.namespace.as_deref().or(cluster.namespace()) {
        Some(namespace) => format!("the namespace {namespace}"),
        None if cluster.all_namespaces => "any namespace".to_owned(),
        None => "the context's namespace, so try -n or -A".to_owned(),
    };
    anyhow!("there is no {} {} in {place}{more}", name.kind.resource(), name.name)
}

pub fn pods_in(cluster: &Cluster, namespace: &str) -> Result<Vec<Pod>> {
    let listed = cluster.kubectl.get::<List<Pod>>(Namespaces::One(namespace), &["pods"]);
    Ok(listed.map_err(|error| cannot_list(&format!("the pods of {namespace}"), error))?.items)
}

fn users_of(cluster: &Cluster, claim: &Claim) -> Result<Vec<Pod>> {
    let mut pods = pods_in(cluster, &claim.metadata.namespace)?;
    pods.retain(|pod| pod.claims().any(|name| name == claim.metadata.name));
    Ok(pods)
}
