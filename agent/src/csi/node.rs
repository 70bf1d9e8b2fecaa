//! The three methods that concern a volume, and the status code of each way in which they can fail.
//!
//! kubelet takes DEADLINE_EXCEEDED, ABORTED and UNAVAILABLE to mean that the outcome is unknown, and
//! unpublishes later. After any other code it forgets the target, so a mount that landed then would leak.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::{
    Plugin,
    attributes::{Attributes, Source},
    messages::{
        BYTES, INODES, PublishRequest, SINGLE_WRITER, VolumeAtPath, VolumeStats, VolumeUsage,
    },
};
use crate::{
    errors::shortened,
    event::{Text, harmless},
    executor::{Failure, FailureKind, OLD_KERNEL, Publish},
    metrics::CsiMethod,
    services::{Peer, Services, UsageError},
    worker::findings::Usage,
};

/// kubelet cannot begin to delete a pod while it waits for a publish, so that gets an answer soon.
const PUBLISH_PATIENCE: Duration = Duration::from_secs(18);
/// kubelet itself gives up after 120 s.
const UNPUBLISH_PATIENCE: Duration = Duration::from_secs(100);
const STATS_PATIENCE: Duration = Duration::from_secs(4);
/// A message ends up in a Kubernetes Event, which has room for 1,024 bytes with kubelet's own words.
const MOST_MESSAGE_BYTES: usize = 800;

/// One call by kubelet.
pub struct Call<'a> {
    pub plugin: &'a Plugin,
    pub peer: &'a Peer,
    pub caller_waits: Option<Duration>,
}

impl Call<'_> {
    pub fn is_ready(&self) -> Result<bool, Status> {
        match self.plugin.startup.services().now_or_never() {
            Some(it) if it.executor.pod_roots().is_kernel_too_old => {
                Err(Status::failed_precondition(OLD_KERNEL))
            }
            services => Ok(services.is_some()),
        }
    }

    pub async fn publish(&self, request: PublishRequest) -> Result<(), Status> {
        let target = Text::from(&*request.target_path);
        let work = async |services: &Services, patience| {
            require(&request.volume_id, "volume_id")?;
            require(&request.target_path, "target_path")?;
            let capability =
                request.volume_capability.ok_or_else(|| missing("volume_capability"))?;
            let mount = capability.mount.ok_or_else(|| {
                Status::invalid_argument(
                    "an NFS volume can only be mounted, and is no block device",
                )
            })?;
            let attributes = Attributes::read(&request.volume_context)?;
            let source = attributes.source()?;
            let publish = Publish {
                volume: request.volume_id.into(),
                target: target.clone(),
                source: format!("{}:{}", source.server, source.path).into(),
                options: attributes.options(&mount.mount_flags, request.readonly)?,
                is_exclusive: capability.access_mode.is_some_and(|it| it.value == SINGLE_WRITER),
                permissions: attributes.permissions()?,
            };
            services.engine.introduce(&target, attributes.introduction(&self.plugin.name));
            let requester = self.peer.process(&services.procfs);
            services.executor.publish(publish, requester, patience).await.map_err(|failure| {
                let Source { path, server } = source;
                let outcome = format!("the volume {path} on the NFS server {server} is not ready");
                status_of(failure, &outcome, Code::AlreadyExists)
            })
        };
        let never_final_too_soon = async |services: &Services, patience| {
            work(services, patience).await.map_err(|status: Status| {
                let is_open = services.executor.is_mounting(&target);
                if is_open { Status::deadline_exceeded(status.message()) } else { status }
            })
        };
        self.run(CsiMethod::Publish, &target, PUBLISH_PATIENCE, never_final_too_soon).await
    }

    pub async fn unpublish(&self, request: VolumeAtPath) -> Result<(), Status> {
        let target = Text::from(&*request.path);
        let work = async |services: &Services, patience| {
            require(&request.volume_id, "volume_id")?;
            require(&request.path, "target_path")?;
            let (volume, requester) =
                (request.volume_id.into(), self.peer.process(&services.procfs));
            let done = services.executor.unpublish(volume, &target, requester, patience).await;
            done.map_err(|failure| {
                status_of(failure, "the volume is not unpublished yet", Code::Internal)
            })
        };
        self.run(CsiMethod::Unpublish, &target, UNPUBLISH_PATIENCE, work).await
    }

    pub async fn stats(&self, request: VolumeAtPath) -> Result<VolumeStats, Status> {
        let path = Text::from(&*request.path);
        let work = async |services: &Services, patience| {
            require(&request.volume_id, "volume_id")?;
            require(&request.path, "volume_path")?;
            let space = services.volume_usage(&path, patience).await.map_err(|error| {
                let code = match error {
                    UsageError::NotMounted(_) => Code::NotFound,
                    UsageError::NoAnswer(_) => Code::DeadlineExceeded,
                    UsageError::Failed(..) => Code::Internal,
                };
                status(code, &error.to_string())
            })?;
            let signed = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
            let usage = |(unit, it): (i32, Usage)| VolumeUsage {
                available: signed(it.available),
                total: signed(it.total),
                used: signed(it.used),
                unit,
            };
            Ok(VolumeStats {
                usage: [(BYTES, space.bytes), (INODES, space.inodes)].map(usage).into(),
            })
        };
        self.run(CsiMethod::Stats, &path, STATS_PATIENCE, work).await
    }

    /// Waits for the daemon to have started, gives `work` the time that is left, and counts the outcome.
    async fn run<T>(
        &self,
        method: CsiMethod,
        target: &Text,
        patience: Duration,
        work: impl AsyncFnOnce(&Services, Duration) -> Result<T, Status>,
    ) -> Result<T, Status> {
        // An answer just before the caller's deadline can still say what is wrong.
        let patience = self.caller_waits.map_or(patience, |it| patience.min(it.mul_f64(0.9)));
        let deadline = Instant::now() + patience;
        let services = timeout_at(deadline, self.plugin.startup.services()).await;
        let services = services.map_err(|_| Status::unavailable("mountscope is still starting"))?;
        let result = work(&services, deadline.saturating_duration_since(Instant::now())).await;
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        services.count_csi_call(method, &format!("{code:?}"), target);
        result
    }
}

fn require(field: &str, name: &str) -> Result<(), Status> {
    if field.is_empty() { Err(missing(name)) } else { Ok(()) }
}

fn missing(name: &str) -> Status {
    Status::invalid_argument(format!("the request has no {name}"))
}

/// `if_occupied` is the code for a target that holds something which it should not.
fn status_of(failure: Failure, outcome: &str, if_occupied: Code) -> Status {
    let code = match failure.kind {
        FailureKind::Malformed | FailureKind::Outside => Code::InvalidArgument,
        FailureKind::Occupied => if_occupied,
        FailureKind::HeldElsewhere => Code::FailedPrecondition,
        FailureKind::Refused if failure.error.code == "ETIMEDOUT" => Code::DeadlineExceeded,
        FailureKind::Refused => Code::Internal,
        FailureKind::BackingOff | FailureKind::QueueFull => Code::Unavailable,
        FailureKind::Deadline => Code::DeadlineExceeded,
    };
    status(code, &format!("{outcome}: {}", failure.error.message))
}

fn status(code: Code, message: &str) -> Status {
    Status::new(code, shortened(&harmless(message), MOST_MESSAGE_BYTES))
}
