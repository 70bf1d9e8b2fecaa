//! What the CSI plugin asks for besides the executor's work: the usage of a volume, and its own metrics.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::Services;
use crate::{
    engine::{Fields, View},
    event::Text,
    health::Reply,
    metrics::CsiMethod,
    table::Mount,
    worker::findings::Space,
};

/// Once a server has left one question unanswered for this long, later callers are told so at once.
const SERVER_PATIENCE: Duration = Duration::from_secs(3);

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
    pub async fn volume_usage(&self, path: &Text, patience: Duration) -> Result<Space, UsageError> {
        let not_mounted = || UsageError::NotMounted(path.clone());
        let target = self.executor.pod_roots().confine(path).map_err(|_| not_mounted())?;
        let mut name = path.clone();
        let ask = async {
            let mount = self.mount_on(&target).await.ok_or_else(not_mounted)?;
            name = mount.source.clone().filter(|_| mount.is_nfs()).unwrap_or(path.clone());
            let reply = self.prober.ask_for(&mount, SERVER_PATIENCE).await;
            // After an unmount, the answer could be that of the node's own disk.
            let is_there = self.mount_on(&target).await.is_some_and(|now| now.uid == mount.uid);
            is_there.then_some(reply).ok_or_else(not_mounted)
        };
        match timeout(patience, ask).await.unwrap_or(Ok(Reply::TooLate))? {
            Reply::Alive(space) => Ok(space),
            Reply::Silent | Reply::TooLate => Err(UsageError::NoAnswer(name)),
            Reply::WorkerDied => {
                Err(UsageError::Failed(name, "the process that asked it died".into()))
            }
            Reply::Dead(_, cause) | Reply::Inconclusive(cause) | Reply::NoWorker(cause) => {
                Err(UsageError::Failed(name, cause))
            }
        }
    }

    async fn mount_on(&self, target: &Text) -> Option<Arc<Mount>> {
        let top = |view: &View<'_>| Some(view.table.visible_at(target)?.mount.clone());
        self.engine.current_table(Fields::Known, top).await
    }

    /// Counts a call of the CSI plugin that has ended with this status code.
    pub fn count_csi_call(&self, method: CsiMethod, code: &str, target: &Text) {
        self.csi_metrics.count(method, code, &self.engine.workload_of(target, None));
    }

    pub(super) fn render_csi_metrics(&self) -> prometheus::Result<String> {
        let unfinished = self.executor.unfinished_for_kubelet().into_iter();
        self.csi_metrics
            .render(unfinished.map(|it| (self.engine.workload_of(&it.target, None), it)))
    }
}
