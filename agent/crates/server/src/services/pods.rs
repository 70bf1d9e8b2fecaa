//! `why --pod`: each volume of one pod, and what `doctor` finds in its containers.

use std::time::Duration;

use futures_util::future::try_join_all;
use mountscope_diagnosis::why::WhyError;
use mountscope_engine::{Fields, View};
use mountscope_model::{
    answers::why::{PodWhy, Question},
    event::{Pod, Text},
    table::path,
};

use super::Services;

const MAX_VOLUMES: usize = 100;

impl Services {
    /// `name` is `NAMESPACE/NAME`, or the pod's uid.
    pub async fn why_pod(
        &self,
        name: &Text,
        may_ask: bool,
        timeout: Duration,
    ) -> Result<PodWhy, WhyError> {
        self.engine.names().await_pod_names().await;
        let written = name.to_string();
        let named = written.split_once('/');
        let uids = match named {
            Some((namespace, name)) => self.engine.names().pods_named(namespace, name),
            None => vec![written.clone()],
        };
        let is_of_pod = |target: &Text| {
            path::components(target)
                .any(|component| uids.iter().any(|uid| uid.as_bytes() == component))
        };
        let select = |view: &View<'_>| view.table.select(|mount| is_of_pod(&mount.target));
        let mut volumes = self.engine.current_table(Fields::Known, select).await;
        volumes.retain(|entry| {
            !entry.covered
                && self.engine.names().workload_of(&entry.mount.target, None).pod.is_some()
        });
        let known = volumes
            .last()
            .and_then(|entry| self.engine.names().workload_of(&entry.mount.target, None).pod);
        let by_name = named.zip(uids.first()).map(|((namespace, name), uid)| Pod {
            uid: uid.clone(),
            name: Some(name.to_owned()),
            namespace: Some(namespace.to_owned()),
        });
        let pod = known.or(by_name).ok_or_else(|| WhyError::NoPod(name.clone()))?;

        let question = |path: &Text| Question { path: path.clone(), pid: None, may_ask, timeout };
        let answers =
            volumes.iter().take(MAX_VOLUMES).map(|entry| self.why(question(&entry.mount.target)));
        // The host's mount can be healthy while the pod's containers still have a dead one.
        let examination = async { if may_ask { Some(self.doctor(timeout).await) } else { None } };
        let (answers, report) = tokio::join!(try_join_all(answers), examination);
        let answers = answers?;
        let mut report = report.unwrap_or_default();
        report.findings.retain(|finding| finding.pods.iter().any(|pod| uids.contains(&pod.uid)));
        // What went unchecked of other pods' mounts, or of the host's, does not concern this one.
        let may_concern_pod = |target: &Text| target.starts_with(b"/proc/") || is_of_pod(target);
        report.unchecked.retain(|unchecked| {
            unchecked.targets.is_empty() || unchecked.targets.iter().any(may_concern_pod)
        });
        let complete = may_ask
            && report.unchecked.is_empty()
            && volumes.len() <= MAX_VOLUMES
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
