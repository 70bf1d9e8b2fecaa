//! The executor's work for kubelet: it *publishes* an NFS volume by mounting it in a pod's directory, and
//! *unpublishes* it again.
//!
//! These requests have an allowed directory of their own. They also answer their caller early: kubelet
//! cannot delete a pod while it waits for a call, and it repeats a call whose outcome it does not know.

use std::{sync::Arc, time::Duration};

use mountscope_model::event::{OperationKind, OperationState, Process, Text};
use mountscope_worker::spec::{HostNamespaces, UnmountMode};
use tokio::time::{sleep, timeout};

use crate::{
    Action, Denial, Executor, Failure, FailureKind, Request, Roots, Timing,
    request::{
        UnmountSpec,
        publish::{Publish, checked_id, target_in},
    },
};

/// An operation goes on for this long after the latest call for it, so a slow server gets its time.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(110);
const UNPUBLISH_TIMEOUT: Duration = Duration::from_secs(600);

/// Where kubelet's volumes are mounted.
pub struct KubeletSetup {
    /// kubelet's root directory.
    pub root: Text,
    pub namespaces: HostNamespaces,
}

impl Executor {
    /// The allowed directory of kubelet's requests.
    pub fn pod_roots(&self) -> &Roots {
        &self.shared.pod_roots
    }

    /// Publishes a volume, and answers within `answer_timeout`.
    pub async fn publish(
        &self,
        publish: Publish,
        requester: Arc<Process>,
        answer_timeout: Duration,
    ) -> Result<(), Failure> {
        let request = publish.check(self.pod_roots(), &self.shared.namespaces)?;
        let target = request.target.clone();
        let answer = timeout(answer_timeout, self.ask(request, PUBLISH_TIMEOUT, requester)).await;
        let is_mounted = || self.shared.engine.recent_table(|table| table.count_at(&target) > 0);
        match answer {
            // The target has a mount that could not be examined, so nobody may take it to have none.
            Ok(Err(failure)) if failure.kind == FailureKind::Refused && is_mounted() => {
                Err(Failure { kind: FailureKind::Deadline, ..failure })
            }
            Ok(answer) => answer,
            Err(_) => Err(self.still_at_work(&target, "the server has not completed the mount")),
        }
    }

    /// Takes away whatever is mounted on `target`, and then its directory. It answers within `answer_timeout`.
    pub async fn unpublish(
        &self,
        volume: Text,
        target: &Text,
        requester: Arc<Process>,
        answer_timeout: Duration,
    ) -> Result<(), Failure> {
        // It is scheduled as a lazy unmount, which it becomes if the server turns out to be dead.
        let how = UnmountMode::LAZY;
        let spec = UnmountSpec { how, remove: true, is_unpublish: true, ..UnmountSpec::default() };
        let target = target_in(self.pod_roots(), target)?;
        let request = Request {
            target: target.clone(),
            volume: Some(checked_id(volume)?),
            action: Action::Unmount(spec),
        };
        let answer = timeout(answer_timeout, self.ask(request, UNPUBLISH_TIMEOUT, requester)).await;
        answer.unwrap_or_else(|_| Err(self.still_at_work(&target, "it is still being flushed")))
    }

    /// Whether a mount on this target is unfinished, and so may still land.
    pub fn is_mounting(&self, target: &Text) -> bool {
        let Ok(target) = self.pod_roots().confine(target) else { return false };
        let state = self.lock();
        let mut unfinished = state.scheduler.unfinished();
        unfinished.any(|operation| {
            operation.target == target && operation.request.kind() == OperationKind::Mount
        })
    }

    /// Waits out the backoff of an earlier failure, which is short for kubelet. Every answer is then of a
    /// new attempt, and a volume is not refused for a fault that has been fixed.
    async fn ask(
        &self,
        request: Request,
        timeout: Duration,
        requester: Arc<Process>,
    ) -> Result<(), Failure> {
        let timing = Timing { timeout, retry_for: Duration::ZERO };
        loop {
            match self.perform(request.clone(), timing, requester.clone()).await {
                Err(Denial { failure, retry_after: Some(wait), .. })
                    if failure.kind == FailureKind::BackingOff =>
                {
                    sleep(wait).await;
                }
                answer => return answer.map(drop).map_err(|denial| denial.failure),
            }
        }
    }

    /// Says what the work on a target waits for. `if_running` is the reason if it has begun.
    fn still_at_work(&self, target: &Text, if_running: &str) -> Failure {
        let state = self.lock();
        let operation = state.scheduler.unfinished().find(|operation| operation.target == *target);
        let reason = match operation.map(|operation| operation.state) {
            Some(OperationState::Running) => if_running,
            Some(OperationState::Stuck) => "an earlier attempt is stuck in the kernel",
            _ => "it waits for its turn, behind slow work on this server or on others",
        };
        let message =
            format!("{reason}. The work goes on, and `mountscope ops` on the node shows it");
        Failure::new(FailureKind::Deadline, message)
    }
}
