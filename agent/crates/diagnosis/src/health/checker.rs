//! Gives the verdict on filesystems. It starts from passive checks, which touch nothing, and sends a
//! health check only for what those cannot show: whether a server answers, and whether there is room.

use std::time::Duration;

use futures_util::future::join_all;
use mountscope_engine::{
    Handle,
    passive_checks::{Condition, UnknownReason},
};
use mountscope_model::{
    event::Health,
    fstype::Class,
    table::{Dev, Mount},
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::{
    Pool,
    findings::Place,
    protocol::{HealthCheck, Measure},
};
use tokio::{
    sync::Semaphore,
    task::yield_now,
    time::{self, Instant, sleep, timeout_at},
};

use super::{
    filesystem::FilesystemToCheck,
    plan::{CheckPlan, NextStep},
    reply::Reply,
    statfs::StatfsCaller,
    unflushed::WriteWatch,
    verdict::{SILENT, Verdict},
};

/// A server that has left a check unanswered for this long is called `unresponsive`.
pub const SILENCE_TIMEOUT: Duration = Duration::from_millis(1400);
/// The pause between two checks of a server that is watched for falling silent.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often a busy device is looked at, until it finishes something or has been stuck long enough.
const PROGRESS_CHECK_PERIOD: Duration = Duration::from_millis(10);
/// How many checks one examination has under way, not counting those that are slow. Healthy filesystems
/// then share a few workers, and a hung one holds up the others only briefly.
const MAX_CONCURRENT_CHECKS: usize = 6;
const SLOW_CHECK: Duration = Duration::from_millis(100);
/// The event loop gets to run after this many filesystems.
const BATCH: usize = 256;

fn check_of(mount: &Mount, thread: Option<u32>) -> HealthCheck {
    // `statfs` on a local filesystem that has passed its passive check returns at once, so it may hold the mount.
    HealthCheck { place: Place::of(mount, thread), dev: mount.dev, may_hold: !mount.is_remote() }
}

/// How far an examination may go.
#[derive(Clone, Copy)]
pub struct CheckOptions {
    pub deadline: Instant,
    /// Whether a mount may be opened, to ask its filesystem something.
    pub may_ask: bool,
}

#[derive(Clone)]
pub struct HealthChecker {
    engine: Handle,
    workers: Pool,
    pub(super) statfs: StatfsCaller,
    pub writes: WriteWatch,
}

impl HealthChecker {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs) -> Self {
        let statfs = StatfsCaller::new(engine.clone(), workers.clone(), procfs);
        Self { statfs, writes: WriteWatch::new(engine.clone(), workers.clone()), engine, workers }
    }

    /// The verdict on a mount, if a passive check shows a fault. This takes microseconds and touches nothing.
    pub fn known_fault(&self, mount: &Mount) -> Option<Verdict> {
        let can_show_fault = mount.is_on_disk() || mount.is_fuse() || mount.is_overlay();
        Verdict::of_fault(
            &can_show_fault.then(|| self.engine.passive_checks().condition(mount))?,
            &mount.target,
        )
    }

    /// The verdict on a filesystem that is alive on this device without a mount, if a passive check shows a fault.
    pub fn known_fault_on(&self, device: Dev) -> Option<Verdict> {
        let verdict = Verdict::of_fault(
            &self.engine.passive_checks().condition_of(device),
            &"DIRECTORY".into(),
        )?;
        let is_frozen = self.engine.kernel()?.superblock_state(device)?.is_frozen;
        let first = if is_frozen { "mount it on a DIRECTORY again, and then, " } else { "" };
        Some(Verdict { remedy: format!("{first}{}", verdict.remedy), ..verdict })
    }

    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.statfs.ask_until(mount, deadline).await
    }

    /// Waits this long at most for a reply from a mount's filesystem. An earlier check that has waited as
    /// long ends the wait at once.
    pub async fn ask_for(&self, mount: &Mount, timeout: Duration) -> Reply {
        let deadline = Instant::now() + timeout + CHECK_INTERVAL;
        self.statfs.ask(check_of(mount, None), timeout, deadline).await
    }

    /// Resolves once a mount's server has given no sign of life for this long. It is not asked anything
    /// in the first moment, so work that ends quickly can be raced against this for free.
    pub async fn await_silence(&self, mount: &Mount, timeout: Duration) {
        let mut last_reply = Instant::now();
        while self.statfs.waiting_since(mount.dev, timeout).is_none()
            && last_reply.elapsed() < timeout
        {
            sleep(CHECK_INTERVAL).await;
            if let Reply::Alive(_) | Reply::Dead(Health::Stale, _) =
                self.ask_for(mount, timeout).await
            {
                last_reply = Instant::now();
            }
        }
    }

    /// Whether a filesystem is one in memory that can be seen at once to have nothing wrong.
    pub fn is_obviously_fine(&self, mount: &Mount, is_writable: bool) -> bool {
        let has_room =
            || self.engine.kernel().is_some_and(|kernel| kernel.tmpfs_has_room(mount.dev));
        mount.is_virtual() || mount.fs_type().class == Class::Memory && (!is_writable || has_room())
    }

    /// Gives a verdict on each filesystem, in their order, by the deadline.
    ///
    /// A walk through a hung filesystem hangs too. So a filesystem waits for the verdicts on those that it
    /// is behind, and is not opened unless they are among `filesystems` and are healthy.
    pub async fn examine(
        &self,
        filesystems: &[FilesystemToCheck],
        options: CheckOptions,
    ) -> Vec<Verdict> {
        let mut verdicts = Vec::with_capacity(filesystems.len());
        for batch in filesystems.chunks(BATCH) {
            for filesystem in batch {
                let is_fine = self.is_obviously_fine(&filesystem.mount, filesystem.is_writable);
                verdicts.push(is_fine.then(Verdict::ok));
            }
            yield_now().await;
        }
        let slots = Semaphore::new(MAX_CONCURRENT_CHECKS);
        let mut plan = CheckPlan::new(options);
        loop {
            let round = plan.next_round(filesystems, &verdicts);
            if round.is_empty() {
                return verdicts.into_iter().flatten().collect();
            }
            let (in_memory, others): (Vec<usize>, Vec<usize>) =
                round.into_iter().partition(|index| plan.can_share_worker(&filesystems[*index]));
            let together = in_memory.iter().map(|index| &filesystems[*index]).collect();
            let one_by_one =
                others.iter().map(|index| self.examine_one(&filesystems[*index], &plan, &slots));
            let (measured, examined) =
                tokio::join!(self.measure(together, options), join_all(one_by_one));
            let measured = in_memory.into_iter().zip(measured);
            let examined = others.into_iter().zip(examined);
            for (index, verdict) in measured.chain(examined) {
                plan.record(filesystems[index].mount.dev, &verdict);
                verdicts[index] = Some(verdict);
            }
        }
    }

    /// Has one worker ask many filesystems that cannot hang.
    async fn measure(
        &self,
        filesystems: Vec<&FilesystemToCheck>,
        options: CheckOptions,
    ) -> Vec<Verdict> {
        if filesystems.is_empty() {
            return Vec::new();
        }
        let place =
            |filesystem: &&FilesystemToCheck| Place::of(&filesystem.mount, filesystem.thread);
        let job = Measure(filesystems.iter().map(place).collect());
        let replies = match self.workers.run_until(job, options.deadline).await {
            Ok(spaces) => {
                spaces.into_iter().map(|space| Reply::of(space.map_err(Into::into))).collect()
            }
            Err(error) => vec![Reply::of(Err(error)); filesystems.len()],
        };
        let judge = |(filesystem, reply): (&FilesystemToCheck, Reply)| {
            Verdict::of_reply(reply, filesystem, &Condition::default())
        };
        filesystems.into_iter().zip(replies).map(judge).collect()
    }

    async fn examine_one(
        &self,
        filesystem: &FilesystemToCheck,
        plan: &CheckPlan,
        slots: &Semaphore,
    ) -> Verdict {
        let mount = &filesystem.mount;
        let deadline = plan.options.deadline;
        let condition = self.settled_condition(mount, deadline).await;
        let verdict = match plan.next_step(filesystem, &condition) {
            NextStep::Done(verdict) => return verdict,
            NextStep::CannotAsk(reason) => Verdict::unknown(reason),
            NextStep::Ask => {
                let replies = self.nfs_replies(mount);
                let reply = self.ask_with_slot(filesystem, deadline, slots).await;
                if matches!(reply, Reply::Silent) && self.nfs_replies(mount) != replies {
                    return Verdict::unknown(
                        "its server is completing other requests, and has not got to ours in time",
                    );
                }
                Verdict::of_reply(reply, filesystem, &condition)
            }
        };
        if verdict.health == Health::Unknown && self.engine.alerts().is_unresponsive(mount) {
            return Verdict::unresponsive(SILENT, mount);
        }
        verdict
    }

    /// How many replies have come on the connection of an NFS mount.
    fn nfs_replies(&self, mount: &Mount) -> Option<u64> {
        let kernel = self.engine.kernel().filter(|_| mount.is_nfs())?;
        Some(kernel.nfs_transport(mount.dev)?.replies)
    }

    /// A device that is busy may be working or stuck, and only time tells which.
    async fn settled_condition(&self, mount: &Mount, deadline: Instant) -> Condition {
        loop {
            let condition = self.engine.passive_checks().condition(mount);
            let is_undecided = condition.fault.is_none()
                && condition.unknown_reason == Some(UnknownReason::Waiting);
            if !is_undecided || Instant::now() + PROGRESS_CHECK_PERIOD >= deadline {
                return condition;
            }
            sleep(PROGRESS_CHECK_PERIOD).await;
        }
    }

    async fn ask_with_slot(
        &self,
        filesystem: &FilesystemToCheck,
        deadline: Instant,
        slots: &Semaphore,
    ) -> Reply {
        let Ok(slot) = timeout_at(deadline, slots.acquire()).await else { return Reply::TooLate };
        let check = check_of(&filesystem.mount, filesystem.thread);
        let mut reply = std::pin::pin!(self.statfs.ask(check, SILENCE_TIMEOUT, deadline));
        if let Ok(reply) = time::timeout(SLOW_CHECK, &mut reply).await {
            return reply;
        }
        drop(slot);
        reply.await
    }
}
