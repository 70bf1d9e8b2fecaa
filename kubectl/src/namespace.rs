//! Tells what belongs to the namespace of `-n`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use mountscope_model::{
    answers::symptoms::BlockedTask,
    event::{Claim, Pod},
    kubelet::ids::is_pod_uid,
    table::path,
};

use crate::{
    cluster::Cluster,
    kubectl::{KubectlError, Namespaces},
    objects::Object,
    workload::pods_in,
};

pub struct NamespaceFilter {
    name: String,
    /// An agent may know a pod only by its uid.
    uids: BTreeSet<String>,
    claims: BTreeSet<String>,
    /// Where its pods run.
    pub nodes: BTreeSet<String>,
}

impl NamespaceFilter {
    pub fn of(cluster: &Cluster) -> Result<Option<Self>> {
        let Some(name) = cluster.namespace() else { return Ok(None) };
        let pods = pods_in(cluster, name)?;
        if pods.is_empty()
            && let Err(KubectlError::NotFound(_)) =
                cluster.kubectl.get::<Object>(Namespaces::Default, &["namespace", name])
        {
            bail!("there is no namespace {name}: correct it, or leave out -n");
        }
        Ok(Some(Self {
            name: name.to_owned(),
            uids: pods.iter().map(|pod| pod.metadata.uid.clone()).collect(),
            claims: pods.iter().flat_map(|pod| pod.claims()).collect(),
            nodes: pods.into_iter().filter_map(|pod| pod.spec.node_name).collect(),
        }))
    }

    fn has(&self, pod: &Pod) -> bool {
        pod.namespace.as_ref() == Some(&self.name) || self.uids.contains(&pod.uid)
    }

    /// Whether a thread is in one of its pods, or waits for one of their volumes, as kubelet or a driver may.
    pub fn is_concerned_by(&self, task: &BlockedTask) -> bool {
        let mut names = task.target.iter().flat_map(|target| path::components(target));
        let waits_for_ours = match names.find(|name| is_pod_uid(name)) {
            Some(uid) => self.uids.contains(&*String::from_utf8_lossy(uid)),
            // A staging path names no pod, and a task's claim comes without its namespace.
            None => task
                .volume
                .iter()
                .flat_map(|volume| &volume.claim)
                .any(|claim| self.claims.contains(claim)),
        };
        waits_for_ours || task.pod.as_ref().is_some_and(|pod| self.has(pod))
    }

    /// Drops the pods and the claims of other namespaces, and says whether any are left.
    pub fn narrow(&self, pods: &mut Vec<Pod>, claims: &mut Vec<Claim>) -> bool {
        pods.retain(|pod| self.has(pod));
        claims.retain(|claim| claim.namespace == self.name);
        !pods.is_empty() || !claims.is_empty()
    }
}
