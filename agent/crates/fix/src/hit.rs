//! Finds everyone who is hit when a whole filesystem is ended. That can be more than its finding lists.

use std::collections::BTreeSet;

use mountscope_model::{
    answers::Finding,
    event::{ContainerMount, FixAction, FixKind, Text, Workload},
    table::Dev,
};
use mountscope_worker::{
    findings::{MountQuery, Place},
    protocol::{FindCopies, ProgressMessage},
};
use tokio::time::Instant;

use crate::{Fixer, plan::LOOK_TIMEOUT};

impl Fixer {
    /// A planned action on every mount of a filesystem, and one mount through which that can be reached.
    pub(crate) async fn on_every_mount(
        &self,
        kind: FixKind,
        finding: &Finding,
        dev: Dev,
        message: &str,
    ) -> (FixAction, Option<Place>) {
        let at_home =
            self.engine.last_table(|home| Vec::from_iter(home.entries_of_dev(dev).cloned()));
        let mut place =
            at_home.iter().find(|entry| !entry.covered).map(|entry| Place::of(&entry.mount, None));
        let query =
            MountQuery::Device { filesystems: vec![dev], path: Text::default(), nodes: Vec::new() };
        let mut found = Vec::new();
        let _ =
            self.workers.gather(FindCopies(query), Instant::now() + LOOK_TIMEOUT, &mut found).await;
        let mut containers = finding.containers.clone();
        for message in found {
            let ProgressMessage::Copy(copy) = message else { continue };
            place.get_or_insert_with(|| Place {
                thread: Some(copy.pid),
                target: copy.target.clone(),
                id: copy.id,
            });
            if !containers
                .iter()
                .any(|known| (known.mnt_ns, &known.target) == (copy.mnt_ns, &copy.target))
            {
                let Workload { pod, container, .. } =
                    self.engine.names().workload_in(copy.cgroup.as_ref());
                containers.push(ContainerMount {
                    mnt_ns: copy.mnt_ns,
                    pid: copy.pid,
                    name: copy.name,
                    target: copy.target,
                    pod,
                    container,
                });
            }
        }
        let targets = Vec::from_iter(BTreeSet::from_iter(
            at_home.iter().map(|entry| entry.mount.target.clone()),
        ));
        let mut action = self.describe(kind, finding, targets, containers, message.to_owned());
        action.pods.extend(Vec::from_iter(
            finding.pods.iter().filter(|pod| !action.pods.contains(pod)).cloned(),
        ));
        action.claims.extend(Vec::from_iter(
            finding.claims.iter().filter(|claim| !action.claims.contains(claim)).cloned(),
        ));
        (action, place)
    }
}
