//! The executor's work for kubelet: it *publishes* an NFS volume by mounting it in a pod's directory, and
//! *unpublishes* it again.
//!
//! These requests have an allowed directory of their own. They also answer their caller early: kubelet
//! cannot delete a pod while it waits for a call, and it repeats a call whose outcome it does not know.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    Action, Denial, Executor, Failure, FailureKind, MountBody, Request, Roots, Timing,
    request::UnmountSpec,
};
use crate::{
    event::{OperationKind, OperationState, Process, Text},
    options::Options,
    table::split_option,
    worker::spec::{Publication, Surroundings, UnmountMode},
};

/// An operation goes on for this long after the latest call for it, so a slow server gets its time.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(110);
const UNPUBLISH_TIMEOUT: Duration = Duration::from_secs(600);
const MOST_ID_BYTES: usize = 4096;

/// Where kubelet's volumes are mounted.
pub struct KubeletSetup {
    /// kubelet's root directory.
    pub root: Text,
    pub surroundings: Surroundings,
}

/// A request to publish an NFS volume.
pub struct Publish {
    pub volume: Text,
    pub target: Text,
    /// The server and its directory, as `HOST:/PATH`.
    pub source: Text,
    pub options: Vec<Text>,
    /// Whether only one pod may have the volume at a time.
    pub is_exclusive: bool,
    /// The mode that the volume's root is to have.
    pub permissions: Option<u32>,
}

impl Publish {
    fn check(self, roots: &Roots, surroundings: &Surroundings) -> Result<Request, Failure> {
        let Self { volume, target, source, options, is_exclusive, permissions } = self;
        refuse_other_work(&options)?;
        let body = MountBody {
            source: Some(source),
            target: target_in(roots, &target)?,
            fstype: Some("nfs".to_owned()),
            options: Some(options),
            ..MountBody::default()
        };
        let (mut request, _) = body.check(roots)?;
        request.volume = Some(checked_id(volume.clone())?);
        if let Action::Mount(spec) = &mut request.action {
            let surroundings = surroundings.clone();
            spec.publication =
                Some(Publication { volume, is_exclusive, permissions, surroundings }.into());
        }
        Ok(request)
    }
}

/// Whoever may create a volume chooses its options. They must not turn the request into anything but a
/// new mount of the export that it names.
fn refuse_other_work(list: &[Text]) -> Result<(), Failure> {
    let options = Options::parse(list).map_err(|error| Failure::malformed(error.for_volume()))?;
    let names_a_source = options.for_filesystem.iter().any(|it| split_option(it).0 == b"source");
    let refused = [
        (options.bind.is_some(), "bind or rbind"),
        (options.remount, "remount"),
        (options.through_loop, "loop"),
        (options.propagation.is_some(), "a propagation, such as shared"),
        (options.directory_mode.is_some(), "X-mount.mkdir"),
        (options.subdirectory.is_some(), "X-mount.subdir"),
        (names_a_source, "source"),
    ];
    refused.iter().find(|(is_given, _)| *is_given).map_or(Ok(()), |(_, what)| {
        Err(Failure::malformed(format!("the mount options of a volume cannot have {what}")))
    })
}

fn target_in(roots: &Roots, target: &Text) -> Result<Text, Failure> {
    let target = roots.confine(target)?;
    if roots.real.contains(&target) {
        return Err(Failure::malformed(format!("the target must be below {target}")));
    }
    Ok(target)
}

fn checked_id(volume: Text) -> Result<Text, Failure> {
    if !(1..=MOST_ID_BYTES).contains(&volume.len()) {
        let message = format!("the volume's id must have from 1 to {MOST_ID_BYTES} bytes");
        return Err(Failure::malformed(message));
    }
    Ok(volume)
}

impl Executor {
    /// The allowed directory of kubelet's requests.
    pub fn pod_roots(&self) -> &Roots {
        &self.0.pod_roots
    }

    /// Publishes a volume, and answers within `patience`.
    pub async fn publish(
        &self,
        publish: Publish,
        requester: Arc<Process>,
        patience: Duration,
    ) -> Result<(), Failure> {
        let request = publish.check(self.pod_roots(), &self.0.surroundings)?;
        let target = request.target.clone();
        let answer = timeout(patience, self.ask(request, PUBLISH_TIMEOUT, requester)).await;
        let is_mounted = || self.0.engine.recent_table(|table| table.count_at(&target) > 0);
        match answer {
            // The target has a mount that could not be examined, so nobody may take it to have none.
            Ok(Err(failure)) if failure.kind == FailureKind::Refused && is_mounted() => {
                Err(Failure { kind: FailureKind::Deadline, ..failure })
            }
            Ok(answer) => answer,
            Err(_) => Err(self.still_at_work(&target, "the server has not completed the mount")),
        }
    }

    /// Takes away whatever is mounted on `target`, and then its directory. It answers within `patience`.
    pub async fn unpublish(
        &self,
        volume: Text,
        target: &Text,
        requester: Arc<Process>,
        patience: Duration,
    ) -> Result<(), Failure> {
        // It is scheduled as a lazy unmount, which it becomes if the server turns out to be dead.
        let how = UnmountMode { lazy: true, force: false };
        let spec = UnmountSpec { how, remove: true, is_unpublish: true, ..UnmountSpec::default() };
        let target = target_in(self.pod_roots(), target)?;
        let request = Request {
            target: target.clone(),
            volume: Some(checked_id(volume)?),
            action: Action::Unmount(spec),
        };
        let answer = timeout(patience, self.ask(request, UNPUBLISH_TIMEOUT, requester)).await;
        answer.unwrap_or_else(|_| Err(self.still_at_work(&target, "it is still being flushed")))
    }

    /// Whether a mount on this target is unfinished, and so may still land.
    pub fn is_mounting(&self, target: &Text) -> bool {
        let Ok(target) = self.pod_roots().confine(target) else { return false };
        let state = self.lock();
        let mut unfinished = state.scheduler.unfinished();
        unfinished.any(|it| it.target == target && it.request.kind() == OperationKind::Mount)
    }

    /// Waits out the backoff of an earlier failure, which is short for kubelet. Every answer is then of a
    /// new attempt, and a volume is not refused for a fault that has been mended.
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
        let operation = state.scheduler.unfinished().find(|it| it.target == *target);
        let reason = match operation.map(|it| it.state) {
            Some(OperationState::Running) => if_running,
            Some(OperationState::Stuck) => "an earlier attempt is stuck in the kernel",
            _ => "it waits for its turn, behind slow work on this server or on others",
        };
        let message =
            format!("{reason}. The work goes on, and `mountscope ops` on the node shows it");
        Failure::new(FailureKind::Deadline, message)
    }
}
