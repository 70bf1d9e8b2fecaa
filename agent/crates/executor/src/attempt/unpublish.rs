//! Takes one of kubelet's volumes away from a pod.
//!
//! Once this has succeeded, the pod's successor may start on another node. Writes that this node sent
//! after that would overwrite the successor's. So the volume is flushed first, while it is still mounted,
//! and a daemon that is killed meanwhile leaves that to be done again. An unmount would not do, since it
//! flushes nothing while another pod shares the superblock.
//!
//! If the server is dead, the volume goes only if the kernel shows that it has nothing to write. It is
//! then detached, and never forced, which would abort the other pods' requests too.

use std::{sync::Arc, time::Duration};

use mountscope_model::table::{Dev, Mount, Table};
use mountscope_worker::{
    WorkerError,
    protocol::{ExpectedTarget, Flush, IsSendingTo, JobError, Remove},
    spec::UnmountMode,
};
use rustix::io::Errno;
use tokio::time::timeout;

use super::{Attempt, Detail, Halt};
use crate::{Failure, FailureKind, request::UnmountSpec};

/// A server that gives no sign of life for this long is taken to be dead.
pub(super) const SERVER_TIMEOUT: Duration = Duration::from_secs(8);

/// Why a volume was not flushed.
enum Obstacle {
    /// The server is silent, or the flush could not be made. The kernel keeps the writes.
    NoFlush(String),
    /// The server has refused the writes, or no longer has the volume.
    Refusal(String),
}

impl Attempt {
    pub(super) async fn unpublish(&mut self, spec: UnmountSpec) -> Result<(), Halt> {
        // Each pass takes one mount, since another driver may have left several on the target.
        while self.effect.remaining != Some(0) {
            let look = |table: &Table| {
                let top = table.visible_at(&self.target).map(|entry| entry.mount.uid);
                let tree = top.map(|top| table.entries_of(table.subtree(top).into_iter()));
                let tree = Vec::from_iter(tree.into_iter().flatten().map(|entry| entry.mount));
                (top, tree, ExpectedTarget::in_table(table, &self.target))
            };
            let to_reread = |table: &Table| self.mounts_to_reread(spec, table);
            let (top, tree, expected) = self.plan(Detail::Place, to_reread, look).await?;
            let Some(top) = top else {
                self.effect.remaining = Some(0);
                if let Err(halt) = self.confirm_absence(expected).await {
                    self.effect.remaining = None;
                    return Err(halt);
                }
                self.await_teardown_briefly().await?;
                self.refuse_if_detached_unflushed()?;
                break;
            };
            if let Some(other) = tree.iter().find(|mount| !mount.is_nfs()) {
                let message = format!(
                    "{} holds a mount of the type {}, and this plugin unmounts only NFS",
                    other.target, other.fstype
                );
                return self.refuse(expected, Failure::occupied(message)).await;
            }
            let how = self.make_safe_to_remove(&tree).await?;
            self.remove(top, UnmountSpec { how, ..spec }).await?;
            self.effect.detached = Some(self.effect.changed);
        }
        self.report_on_disks(spec).await;
        let directory = Remove { path: self.target.clone(), takes_file: false };
        self.effect.changed |= self.send(directory).await?;
        Ok(())
    }

    /// Flushes a volume and the further exports that the kernel has mounted inside it, and says how it is
    /// then to be unmounted. This fails if one of them could still write to its server later.
    async fn make_safe_to_remove(&mut self, tree: &[Arc<Mount>]) -> Result<UnmountMode, Halt> {
        let writes = self.checker().writes.clone();
        let mut how = UnmountMode::PLAIN;
        let mut lost = Vec::new();
        for mount in tree {
            let Some(obstacle) = self.flush(mount).await? else {
                writes.report_flushed(mount.dev);
                continue;
            };
            how.lazy = true;
            let is_read_only = mount.has_option(b"ro");
            match (obstacle, writes.writes_of(mount.dev)) {
                (Obstacle::Refusal(_), _) | (_, None) if is_read_only => {}
                (Obstacle::Refusal(cause), _) => {
                    let name = self.name_of(mount).await?;
                    lost.push(format!("writes to {name} may be lost: {cause}"));
                }
                (Obstacle::NoFlush(cause), Some(left)) if !left.are_unflushed() => {
                    let name = self.name_of(mount).await?;
                    if left.has_lost_some {
                        self.refuse_while_in_socket(mount.dev, &name).await?;
                        lost.push(format!(
                            "some writes to {name} have failed and are lost: {cause}"
                        ));
                    } else {
                        self.warn(format!(
                            "{name} had nothing to write, and was detached: {cause}"
                        ));
                    }
                }
                (Obstacle::NoFlush(cause), left) => {
                    let state = match left {
                        Some(_) => "has unflushed writes",
                        None => {
                            "may have unflushed writes, which only the daemon's probes could rule out"
                        }
                    };
                    let name = self.name_of(mount).await?;
                    return Err(self.hold_back(mount.dev, &format!("{name} {state}, and {cause}")));
                }
            }
        }
        for warning in lost {
            self.warn_of_loss(warning);
        }
        Ok(how)
    }

    /// Flushes a mount for as long as its server shows that it is alive.
    async fn flush(&self, mount: &Mount) -> Result<Option<Obstacle>, Halt> {
        let skips_sync = mount.has_option(b"ro") && !self.checker().writes.has_unflushed(mount.dev);
        let job = Flush { target: ExpectedTarget::of(mount), skips_sync, roots: self.roots() };
        let flushed = tokio::select! {
            biased;
            () = self.checker().await_silence(mount, SERVER_TIMEOUT) => {
                let cause = format!("its server has not answered for {SERVER_TIMEOUT:?}");
                return Ok(Some(Obstacle::NoFlush(cause)));
            }
            flushed = self.workers.run(job, self.stopped()) => flushed,
        };
        let obstacle = match flushed {
            Ok(None) => return Ok(None),
            Ok(Some(refusal)) => Obstacle::Refusal(format!("the daemon {refusal}")),
            Err(error) if error.errno() == Some(Errno::STALE) => {
                Obstacle::Refusal(format!("the daemon {error}"))
            }
            Err(WorkerError::Job(JobError::Refused { message, .. })) => {
                Obstacle::NoFlush(format!("the daemon {message}"))
            }
            Err(error) => return Err(self.halt(error)),
        };
        Ok(Some(obstacle))
    }

    /// The writes that a soft mount has given up are lost only once TCP has given them up too.
    async fn refuse_while_in_socket(&self, dev: Dev, name: &str) -> Result<(), Halt> {
        let Some(server) = self.checker().writes.server_of(dev) else { return Ok(()) };
        let namespaces = self.executor.shared.namespaces.clone();
        if !self.send(IsSendingTo { server, namespaces }).await? {
            return Ok(());
        }
        let message = format!(
            "some writes to {name} have failed, but TCP is still trying to deliver them. The pod must stay \
             until that ends, which takes a few minutes at most"
        );
        Err(Failure::new(FailureKind::Deadline, message).into())
    }

    /// Somebody may have detached the volume by hand, which leaves its writes in the kernel.
    fn refuse_if_detached_unflushed(&self) -> Result<(), Halt> {
        let writes = &self.checker().writes;
        let Some(dev) = self.detached_with_writes() else { return Ok(()) };
        let server = writes.server_of(dev).map(|at| format!(" {}", at.ip())).unwrap_or_default();
        let reason =
            format!("it was detached, and still has unflushed writes for its server{server}");
        Err(self.hold_back(dev, &reason))
    }

    /// Raises the alert, and gives the failure after which kubelet keeps the pod and asks again.
    fn hold_back(&self, dev: Dev, reason: &str) -> Halt {
        self.checker().writes.report_unflushed(dev, &self.target);
        let message = format!(
            "{reason}. The pod must stay until those are written, or they would overwrite the data of \
             its successor. Bring the server back, and do not restart this node before that"
        );
        Failure::new(FailureKind::Deadline, message).into()
    }

    /// The server and the export of a mount. That can cost a read of mountinfo.
    async fn name_of(&self, mount: &Mount) -> Result<String, Halt> {
        let source = |table: &Table| table.get(mount.uid)?.source.clone();
        let source = self.reread_and_look(Detail::Data, |_| vec![mount.uid], source).await?;
        Ok(source.as_ref().unwrap_or(&mount.target).to_string())
    }

    fn warn_of_loss(&mut self, warning: String) {
        self.checker().writes.report_lost(&self.target, &warning);
        self.warn(warning);
    }

    /// Another program's unmount may be waiting for a dead server. It has no writes to wait for, since
    /// those would have kept the filesystem from its teardown.
    pub(super) async fn await_teardown_briefly(&mut self) -> Result<(), Halt> {
        timeout(SERVER_TIMEOUT, self.await_teardown()).await.unwrap_or_else(|_| {
            self.warn(format!("an earlier unmount has not ended in {SERVER_TIMEOUT:?}"));
            Ok(())
        })
    }
}
