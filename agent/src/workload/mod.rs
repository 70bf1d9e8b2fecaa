//! Says which pod, container and volume an event concerns. It reads that from paths, cgroups and
//! the names of kubelet's log files, and so needs no Kubernetes API server.

mod clues;
mod directory;

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use self::directory::{Names, SharedNames};
use crate::event::{Event, Payload, Process, Text, Workload};

pub const DEFAULT_POD_LOGS: &str = "/var/log/pods";

pub struct Workloads {
    names: Arc<SharedNames>,
    latest: Option<Annotation>,
}

/// An event's workload, with all that it was worked out from. A call and its changes share one.
struct Annotation {
    target: Option<Text>,
    cgroup: Option<Text>,
    names: Arc<Names>,
    workload: Arc<Workload>,
}

impl Workloads {
    pub fn start(pod_logs: PathBuf) -> Self {
        let names = Arc::default();
        if let Err(error) = directory::watch(pod_logs, Arc::downgrade(&names)) {
            tracing::warn!(
                "events will show pods' uids but not their names: cannot start a thread: {error}"
            );
        }
        Self { names, latest: None }
    }

    pub fn are_loaded(&self) -> bool {
        self.names.lock().are_loaded
    }

    pub fn pods_named(&self, namespace: &str, name: &str) -> Vec<String> {
        let names = self.names.lock().clone();
        let pods = names.pods.iter().filter(|(_, it)| it.0 == namespace && it.1 == name);
        pods.map(|(uid, _)| uid.clone()).collect()
    }

    pub fn annotate(&mut self, event: &mut Event) {
        let target = match &mut event.body.payload {
            Payload::Alert { alert } | Payload::AlertCleared { alert } => {
                let pods = |targets: &Vec<Text>| {
                    targets
                        .iter()
                        .filter_map(|target| self.of(Some(target), None).pod)
                        .collect::<BTreeSet<_>>()
                };
                alert.facts.pods =
                    alert.facts.targets.as_ref().map(|targets| pods(targets).into_iter().collect());
                alert.facts.target.as_ref()
            }
            other => other.target(),
        };
        let process = event.body.process.as_deref();
        let cgroup = process.and_then(|process| process.cgroup.as_ref());
        let names = self.names.lock().clone();
        let still_holds = |latest: &Annotation| {
            (latest.target.as_ref(), latest.cgroup.as_ref()) == (target, cgroup)
                && Arc::ptr_eq(&latest.names, &names)
        };
        let latest = self.latest.take().filter(still_holds).unwrap_or_else(|| Annotation {
            workload: self.of(target, process).into(),
            target: target.cloned(),
            cgroup: cgroup.cloned(),
            names,
        });
        event.body.workload = self.latest.insert(latest).workload.clone();
    }

    /// The workload that a mount on `target` by `process` belongs to. If the two name different
    /// pods, the target wins, because kubelet and CSI drivers mount on behalf of other pods.
    pub fn of(&self, target: Option<&Text>, process: Option<&Process>) -> Workload {
        let read = |path: Option<&Text>, clues_in: fn(&[u8]) -> Workload| {
            path.filter(|path| clues::may_hold_id(path)).map(|path| self.named(clues_in(path)))
        };
        let cgroup = process.and_then(|process| process.cgroup.as_ref());
        let mut found = read(target, clues::in_target).unwrap_or_default();
        let Some(caller) = read(cgroup, clues::in_cgroup) else { return found };
        let id = |workload: &Workload| {
            workload.container.as_ref().and_then(|container| container.id.clone())
        };
        if found.pod.is_none() && (found.container.is_none() || id(&found) == id(&caller))
            || found.pod == caller.pod
        {
            found.pod = caller.pod;
            found.container = found.container.or(caller.container);
        }
        found
    }

    /// Adds the names that are known for the ids in `found`.
    fn named(&self, mut found: Workload) -> Workload {
        if found.pod.is_none() && found.container.is_none() {
            return found;
        }
        let names = self.names.lock().clone();
        if let Some(container) = &mut found.container
            && let Some((name, uid)) = container.id.as_ref().and_then(|id| names.containers.get(id))
        {
            container.name = Some(name.clone());
            found.pod = found.pod.or_else(|| {
                uid.clone().map(|uid| crate::event::Pod { uid, name: None, namespace: None })
            });
        }
        if let Some(pod) = &mut found.pod {
            (pod.namespace, pod.name) = names.pods.get(&pod.uid).cloned().unzip();
        }
        found
    }
}
