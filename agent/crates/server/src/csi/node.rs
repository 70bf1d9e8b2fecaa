//! The three methods that concern a volume, and the status code of each way in which they can fail.
//!
//! kubelet takes DEADLINE_EXCEEDED, ABORTED and UNAVAILABLE to mean that the outcome is unknown, and
//! unpublishes later. After any other code it forgets the target, so a mount that landed then would leak.

use std::time::Duration;

use futures_util::FutureExt;
use mountscope_engine::metrics::CsiMethod;
use mountscope_executor::{Failure, FailureKind, OLD_KERNEL, Publish};
use mountscope_model::space::Usage;
use mountscope_model::{
    errors::shortened,
    event::{CallError, Errno, Text, harmless},
};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::{
    Plugin,
    attributes::{Attributes, NfsSource},
    messages::{
        BYTES, INODES, PublishRequest, SINGLE_WRITER, VolumeAtPath, VolumeStats, VolumeUsage,
    },
};
use crate::services::{Peer, Services, UsageError};

/// kubelet cannot begin to delete a pod while it waits for a publish, so that gets an answer soon.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(18);
/// kubelet itself gives up after 120 s.
const UNPUBLISH_TIMEOUT: Duration = Duration::from_secs(100);
const STATS_TIMEOUT: Duration = Duration::from_secs(4);
/// A message ends up in a Kubernetes Event, which has room for 1,024 bytes with kubelet's own words.
const MAX_MESSAGE_BYTES: usize = 800;

/// One call by kubelet.
pub struct CsiCall<'a> {
    pub plugin: &'a Plugin,
    pub peer: &'a Peer,
    pub caller_timeout: Option<Duration>,
}

impl CsiCall<'_> {
    pub fn is_ready(&self) -> Result<bool, Status> {
        match self.plugin.startup.services().now_or_never() {
            Some(services) if services.executor.pod_roots().is_kernel_too_old => {
                Err(Status::failed_precondition(OLD_KERNEL))
            }
            services => Ok(services.is_some()),
        }
    }

    pub async fn publish(&self, request: PublishRequest) -> Result<(), Status> {
        let target = Text::from(&*request.target_path);
        let work = async |services: &Services, timeout| {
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
                volume: Text::from(&*request.volume_id),
                target: target.clone(),
                source: format!("{}:{}", source.server, source.path).into(),
                options: attributes.options(
                    &request.volume_id,
                    &mount.mount_flags,
                    request.readonly,
                )?,
                is_exclusive: capability
                    .access_mode
                    .is_some_and(|mode| mode.value == SINGLE_WRITER),
                permissions: attributes.permissions()?,
            };
            services
                .engine
                .names()
                .add_kubelet_names(&target, attributes.kubelet_names(&self.plugin.name));
            let requester = self.peer.process(&services.procfs);
            services.executor.publish(publish, requester, timeout).await.map_err(|failure| {
                let NfsSource { path, server } = source;
                let outcome = format!("the volume {path} on the NFS server {server} is not ready");
                status_of(failure, &outcome, Code::AlreadyExists)
            })
        };
        let not_final_while_mounting = async |services: &Services, timeout| {
            work(services, timeout).await.map_err(|status: Status| {
                let is_mounting = services.executor.is_mounting(&target);
                if is_mounting { Status::deadline_exceeded(status.message()) } else { status }
            })
        };
        self.run(CsiMethod::Publish, &target, PUBLISH_TIMEOUT, not_final_while_mounting).await
    }

    pub async fn unpublish(&self, request: VolumeAtPath) -> Result<(), Status> {
        let target = Text::from(&*request.path);
        let work = async |services: &Services, timeout| {
            require(&request.volume_id, "volume_id")?;
            require(&request.path, "target_path")?;
            let volume = request.volume_id.into();
            let requester = self.peer.process(&services.procfs);
            let done = services.executor.unpublish(volume, &target, requester, timeout).await;
            done.map_err(|failure| {
                status_of(failure, "the volume is not unpublished yet", Code::Internal)
            })
        };
        self.run(CsiMethod::Unpublish, &target, UNPUBLISH_TIMEOUT, work).await
    }

    pub async fn stats(&self, request: VolumeAtPath) -> Result<VolumeStats, Status> {
        let path = Text::from(&*request.path);
        let work = async |services: &Services, timeout| {
            require(&request.volume_id, "volume_id")?;
            require(&request.path, "volume_path")?;
            let space = services.volume_usage(&path, timeout).await.map_err(|error| {
                let code = match error {
                    UsageError::NotMounted(_) => Code::NotFound,
                    UsageError::NoAnswer(_) => Code::DeadlineExceeded,
                    UsageError::Failed(..) => Code::Internal,
                };
                status(code, &error.to_string())
            })?;
            let signed = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
            let usage = |(unit, usage): (i32, Usage)| VolumeUsage {
                available: signed(usage.available),
                total: signed(usage.total),
                used: signed(usage.used),
                unit,
            };
            Ok(VolumeStats {
                usage: [(BYTES, space.bytes), (INODES, space.inodes)].map(usage).into(),
            })
        };
        self.run(CsiMethod::Stats, &path, STATS_TIMEOUT, work).await
    }

    /// Waits for the daemon to have started, gives `work` the time that is left, and counts the outcome.
    async fn run<T>(
        &self,
        method: CsiMethod,
        target: &Text,
        timeout: Duration,
        work: impl AsyncFnOnce(&Services, Duration) -> Result<T, Status>,
    ) -> Result<T, Status> {
        // An answer just before the caller's deadline can still say what is wrong.
        let timeout = self.caller_timeout.map_or(timeout, |wait| timeout.min(wait.mul_f64(0.9)));
        let deadline = Instant::now() + timeout;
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
    let has_timed_out = CallError::from(failure.error.code.as_str()) == Errno::ETIMEDOUT;
    let code = match failure.kind {
        FailureKind::Malformed | FailureKind::Outside => Code::InvalidArgument,
        FailureKind::Occupied => if_occupied,
        FailureKind::HeldElsewhere => Code::FailedPrecondition,
        FailureKind::Refused if has_timed_out => Code::DeadlineExceeded,
        FailureKind::Refused => Code::Internal,
        FailureKind::BackingOff | FailureKind::QueueFull => Code::Unavailable,
        FailureKind::Deadline => Code::DeadlineExceeded,
    };
    status(code, &format!("{outcome}: {}", failure.error.message))
}

fn status(code: Code, message: &str) -> Status {
    Status::new(code, shortened(&harmless(message), MAX_MESSAGE_BYTES))
}
