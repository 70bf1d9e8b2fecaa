//! `why --pod`: each volume of one pod, and what `doctor` finds in its containers.

use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::Services;
use crate::{
    answers::Unchecked,
    doctor::Finding,
    engine::{Fields, View},
    event::{Pod, Text},
    inspect::{Question, Why, WhyError},
    table::path,
};

const MOST_VOLUMES: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct PodWhy {
    pub pod: Pod,
    pub volumes: Vec<Why>,
    /// The findings of `doctor` that concern this pod.
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
    pub complete: bool,
}

impl Services {
    /// `name` is `NAMESPACE/NAME`, or the pod's uid.
    pub async fn why_pod(
        &self,
        name: &Text,
        may_probe: bool,
        timeout: Duration,
    ) -> Result<PodWhy, WhyError> {
        self.engine.await_pod_names().await;
        let written = name.to_string();
        let named = written.split_once('/');
        let uids = named.map_or_else(
            || vec![written.clone()],
            |(space, name)| self.engine.pods_named(space, name),
        );
        let is_of_pod = |target: &Text| {
            path::components(target).any(|it| uids.iter().any(|uid| uid.as_bytes() == it))
        };
        let select = |view: &View<'_>| view.table.select(|mount| is_of_pod(&mount.target));
        let mut volumes = self.engine.current_table(Fields::Known, select).await;
        volumes.retain(|it| {
            !it.covered && self.engine.workload_of(&it.mount.target, None).pod.is_some()
        });
        let known =
            volumes.last().and_then(|entry| self.engine.workload_of(&entry.mount.target, None).pod);
        let by_name = named.zip(uids.first()).map(|((namespace, name), uid)| Pod {
            uid: uid.clone(),
            name: Some(name.to_owned()),
            namespace: Some(namespace.to_owned()),
        });
        let pod = known.or(by_name).ok_or_else(|| WhyError::NoPod(name.clone()))?;

        let question = |path: &Text| Question { path: path.clone(), pid: None, may_probe, timeout };
        let answers =
            volumes.iter().take(MOST_VOLUMES).map(|it| self.why(question(&it.mount.target)));
        // The host's mount can be healthy while the pod's containers still have a dead one.
        let examination = async { if may_probe { Some(self.doctor(timeout).await) } else { None } };
        let (answers, report) = tokio::join!(try_join_all(answers), examination);
        let (answers, mut report) = (answers?, report.unwrap_or_default());
        report.findings.retain(|finding| finding.pods.iter().any(|it| uids.contains(&it.uid)));
        // What went unchecked of other pods' mounts, or of the host's, does not concern this one.
        let is_foreign = |target: &Text| target.starts_with(b"/proc/") || is_of_pod(target);
        report.unchecked.retain(|it| it.targets.is_empty() || it.targets.iter().any(is_foreign));
        let complete = may_probe
            && report.unchecked.is_empty()
            && volumes.len() <= MOST_VOLUMES
            && answers.iter().all(|why| why.complete);
        Ok(PodWhy {
            pod,
            volumes: answers,
            findings: report.findings,
            unchecked: report.unchecked,
            complete,
        })
    }
}
