//! What the CSI plugin asks for besides the executor's work: the usage of a volume, and its own metrics.

use std::{sync::Arc, time::Duration};

use mountscope_diagnosis::health::Reply;
use mountscope_engine::{Fields, View, metrics::CsiMethod};
use mountscope_model::{event::Text, space::Space, table::Mount};
use tokio::time::{Instant, timeout_at};

use super::Services;

/// Once a server has left one question unanswered for this long, later callers are told so at once.
const SERVER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error("no volume is mounted on {0}")]
    NotMounted(Text),
    #[error("{0} has not answered in time, so check its server and the network")]
    NoAnswer(Text),
    #[error("{0} does not work: {1}")]
    Failed(Text, String),
}

impl Services {
    /// Asks the filesystem of a pod's volume how full it is. However many ask, it gets one question at a
    /// time.
    pub async fn volume_usage(&self, path: &Text, timeout: Duration) -> Result<Space, UsageError> {
        let not_mounted = || UsageError::NotMounted(path.clone());
        let target = self.executor.pod_roots().confine(path).map_err(|_| not_mounted())?;
        let deadline = Instant::now() + timeout;
        let ask = async {
            let mount = self.mount_on(&target, Fields::Known).await.ok_or_else(not_mounted)?;
            let reply = self.diagnosis.checker.ask_for(&mount, SERVER_TIMEOUT).await;
            // After an unmount, the answer could be that of the node's own disk.
            let now = self.mount_on(&target, Fields::Known).await;
            now.is_some_and(|now| now.uid == mount.uid).then_some(reply).ok_or_else(not_mounted)
        };
        let cause = match timeout_at(deadline, ask).await.unwrap_or(Ok(Reply::TooLate))? {
            Reply::Alive(space) => return Ok(space),
            Reply::Silent | Reply::TooLate => None,
            Reply::WorkerDied => Some("the process that asked it died".to_owned()),
            Reply::Dead(_, cause) | Reply::Inconclusive(cause) | Reply::NoWorker(cause) => {
                Some(cause)
            }
        };
        // The name of the server can cost a read of mountinfo, so only a failure asks for it.
        let mount = timeout_at(deadline, self.mount_on(&target, Fields::Complete)).await;
        let source = mount
            .ok()
            .flatten()
            .filter(|mount| mount.is_nfs())
            .and_then(|mount| mount.source.clone());
        let name = source.unwrap_or(target);
        Err(match cause {
            Some(cause) => UsageError::Failed(name, cause),
            None => UsageError::NoAnswer(name),
        })
    }

    async fn mount_on(&self, target: &Text, fields: Fields) -> Option<Arc<Mount>> {
        let top = |view: &View<'_>| Some(view.table.visible_at(target)?.mount.clone());
        self.engine.current_table(fields, top).await
    }

    /// Counts a call of the CSI plugin that has ended with this status code.
    pub fn count_csi_call(&self, method: CsiMethod, code: &str, target: &Text) {
        self.csi_metrics.count(method, code, &self.engine.names().workload_of(target, None));
    }

    pub(super) fn render_csi_metrics(&self) -> prometheus::Result<String> {
        let unfinished = self.executor.unfinished_for_kubelet().into_iter();
        self.csi_metrics.render(
            unfinished.map(|operation| {
                (self.engine.names().workload_of(&operation.target, None), operation)
            }),
        )
    }
}
