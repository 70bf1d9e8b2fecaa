//! Gives the verdict on filesystems. It starts from passive checks, which touch nothing, and sends a
//! health check only for what those cannot show, such as whether a server answers.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::{FutureExt, join_all};
use mountscope_engine::{Handle, detect::SilentServer};
use mountscope_model::{
    fstype::{Class, Driver},
    space::Space,
    table::{Dev, Mount},
};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
};
use mountscope_worker::{
    Pool,
    findings::Place,
    protocol::{Access, HealthCheck, Measure},
};
use tokio::{
    sync::Semaphore,
    task::yield_now,
    time::{self, Instant, sleep, timeout_at},
};

use super::{
    Fault,
    filesystem::{FilesystemToCheck, Holding, Part, Parts, obstacle_to_check},
    passive::{Condition, PassiveChecks, UnknownReason},
    plan::{CheckPlan, NextStep},
    progress::Progress,
    reply::Reply,
    statfs::{Question, StatfsCaller},
    unflushed::WriteWatch,
    verdict::{Verdict, needs_asking},
};

/// A person who asks is told that a server is `unresponsive` once it has left a check unanswered for this long.
pub const SILENCE_TIMEOUT: Duration = Duration::from_millis(1400);
/// A person who asks about a server for which others wait is not told so before they have waited this long. Until
/// then it may only be slow.
const SLOWEST_REQUEST: Duration = Duration::from_secs(8);
/// A completed request is as good as a first health check for this long.
const COMPLETION_LASTS: Duration = Duration::from_secs(70);
/// The pause between two checks of a server that is watched for falling silent.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often a busy device is looked at, until it finishes something or has been stuck long enough.
const PROGRESS_CHECK_PERIOD: Duration = Duration::from_millis(10);
/// How many checks one examination has under way, not counting those that are slow. Healthy filesystems
/// then share a few workers, and a hung one holds up the others only briefly.
const MAX_CONCURRENT_CHECKS: usize = 6;
const SLOW_CHECK: Duration = Duration::from_millis(50);
/// The event loop gets to run after this many filesystems.
const BATCH: usize = 256;

/// How far an examination may go.
#[derive(Clone, Copy)]
pub struct CheckOptions {
    pub deadline: Instant,
    /// Whether a mount may be opened, to ask its filesystem something.
    pub may_ask: bool,
    /// How long a server may take to answer.
    pub silence: Duration,
    /// The monitor chooses for itself whom to spare a check, and has time to see whether a silence lasts.
    pub is_for_a_person: bool,
}

impl CheckOptions {
    pub fn for_a_person(deadline: Instant, may_ask: bool) -> Self {
        Self { deadline, may_ask, silence: SILENCE_TIMEOUT, is_for_a_person: true }
    }
}

#[derive(Clone)]
pub struct HealthChecker {
    pub(super) engine: Handle,
    workers: Pool,
    pub(crate) passive: PassiveChecks,
    pub(crate) statfs: StatfsCaller,
    pub(crate) progress: Progress,
    pub writes: WriteWatch,
}

/// Verdicts from what is known already. These touch nothing, and never wait.
impl HealthChecker {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs) -> Self {
        let kernel = engine.kernel().cloned();
        let progress = Progress::new(kernel.clone());
        Self {
            passive: PassiveChecks::new(
                kernel,
                progress.clone(),
                engine.stuck_after(),
                engine.features().clone(),
            ),
            statfs: StatfsCaller::new(progress.clone(), workers.clone(), procfs),
            progress,
            writes: WriteWatch::new(engine.clone(), workers.clone()),
            engine,
            workers,
        }
    }

    /// The verdict on a filesystem in this condition, with whatever it has answered so far.
    pub(crate) fn verdict(&self, filesystem: &FilesystemToCheck, condition: &Condition) -> Verdict {
        if !needs_asking(filesystem, condition) {
            return Verdict::of_condition(condition, filesystem.is_writable);
        }
        let mount = &filesystem.mount;
        let mut answers = self.statfs.answers(mount.dev, &filesystem.part);
        answers.silent_since = self.silent_since(mount);
        if mount.is_remote() {
            answers.obstacle.take_if(|_| self.progress.is_completing(mount.dev));
            let has_worked = |completed| clock::monotonic() - completed < COMPLETION_LASTS;
            if answers.obstacle.is_none()
                && self.progress.completed(mount.dev).is_some_and(has_worked)
            {
                answers.reply.get_or_insert(Reply::Alive(Space::default()));
            }
        }
        Verdict::of_answers(filesystem, condition, answers)
    }

    /// The verdict on a mount, if it is known to have a fault. An earlier answer does not count here, since it may be
    /// that of another filesystem which had the same number a moment ago.
    pub fn known_fault(&self, mount: &Mount) -> Option<Verdict> {
        let can_show_fault = mount.is_on_disk() || mount.is_fuse() || mount.is_overlay();
        let condition =
            if can_show_fault { self.passive.condition(mount) } else { Condition::default() };
        let mut verdict = Verdict::of_condition(&condition, mount.is_writable());
        let is_asked = self.statfs.is_pending(mount.dev) || self.silent_server_of(mount).is_some();
        if verdict.faults.is_empty()
            && mount.is_remote()
            && is_asked
            && self.silent_since(mount).is_some()
        {
            verdict.faults.push(Fault::Silent);
        }
        (!verdict.faults.is_empty()).then_some(verdict)
    }

    /// The verdict on a filesystem that is alive on this device without a mount, if a passive check shows a fault.
    pub fn known_fault_on(&self, device: Dev) -> Option<Verdict> {
        self.engine.kernel()?;
        let verdict = Verdict::of_condition(&self.passive.own_condition(device, None), false);
        (!verdict.faults.is_empty()).then_some(verdict)
    }

    /// The server of an NFS mount. Its port is zero if that is not known.
    pub(crate) fn nfs_server_of(&self, mount: &Mount) -> Option<SocketAddr> {
        mount.is_nfs().then(|| self.writes.server_of(mount.dev).or_else(|| mount.nfs_server()))?
    }

    /// The NFS servers that the probes have seen to answer nothing, for longer than their slowness explains.
    pub(crate) fn silent_servers(&self) -> Vec<SilentServer> {
        let mut silent = self.engine.findings().silent_servers();
        if !silent.is_empty() {
            for (dev, timeout) in self.progress.longer_timeouts(self.engine.stuck_after()) {
                let own = self.writes.server_of(dev);
                silent.retain(|server| {
                    own != Some(server.address) || clock::monotonic() - server.since >= timeout
                });
            }
        }
        silent
    }

    /// The server of an NFS mount, if the probes have seen it answer nothing.
    pub(crate) fn silent_server_of(&self, mount: &Mount) -> Option<SilentServer> {
        let silent = mount.is_nfs().then(|| self.silent_servers()).filter(|all| !all.is_empty())?;
        let own = self.nfs_server_of(mount)?;
        // Another network namespace can have another server at the same address.
        let answered = self.statfs.answered(mount.dev);
        silent
            .into_iter()
            .find(|server| is_same_server(own, server.address) && answered < Some(server.since))
    }

    fn silent_since(&self, mount: &Mount) -> Option<Monotonic> {
        let by_checks = self.statfs.settle_silence(mount.dev, self.engine.stuck_after());
        by_checks.into_iter().chain(self.silent_server_of(mount).map(|server| server.since)).min()
    }

    /// How a filesystem is divided into parts, if the kernel's memory has to tell that.
    pub(crate) fn division(&self, dev: Dev, condition: &Condition) -> Option<Parts> {
        let kernel = self.engine.kernel()?;
        if condition.fs_type.is_some_and(|fs_type| fs_type.driver == Driver::Nfs) {
            return kernel.roots(dev).map(Parts::Roots);
        }
        condition.superblock_state.as_ref().filter(|state| state.has_project_quotas)?;
        kernel.projects(dev).map(Parts::Projects)
    }

    fn request_about(&self, mount: &Mount, access: Access) -> Question {
        let check = HealthCheck { place: Place::of(mount, None), dev: mount.dev, access };
        let roots = self
            .engine
            .kernel()
            .filter(|_| mount.is_nfs())
            .and_then(|kernel| kernel.roots(mount.dev));
        Question {
            check,
            part: Part::of(mount, roots.map(Parts::Roots).as_ref()),
            is_for_request: true,
        }
    }
}

/// `own` is a mount's idea of its server, whose port may be zero.
pub fn is_same_server(own: SocketAddr, other: SocketAddr) -> bool {
    own.ip() == other.ip() && [0, other.port()].contains(&own.port())
}

/// Health checks.
impl HealthChecker {
    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    ///
    /// A check normally waits on a clone of the mount, and an unbindable mount cannot be cloned. A check that
    /// this starts is killed at the deadline, so it can be allowed to hold such a mount itself.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(reason) = obstacle_to_check(mount, Holding::Allowed) {
            return Reply::Inconclusive(reason.to_owned());
        }
        let question = self.request_about(mount, Access::CloneOrMount);
        tokio::select! {
            biased;
            () = deadline() => Reply::TooLate,
            reply = self.statfs.await_reply(&question, || deadline().boxed()) => reply,
        }
    }

    /// Waits this long at most for a reply from a mount's filesystem. An earlier check that has waited as
    /// long ends the wait at once.
    pub async fn ask_for(&self, mount: &Mount, timeout: Duration) -> Reply {
        let deadline = Instant::now() + timeout + CHECK_INTERVAL;
        self.statfs.ask(&self.request_about(mount, usual_access(mount)), timeout, deadline).await
    }

    /// Resolves once a mount's server has given no sign of life for this long. It is not asked anything
    /// in the first moment, so work that ends quickly can be raced against this for free.
    pub async fn await_silence(&self, mount: &Mount, timeout: Duration) {
        let mut last_reply = Instant::now();
        while self.statfs.waiting_since(mount.dev, timeout).is_none()
            && last_reply.elapsed() < timeout
        {
            sleep(CHECK_INTERVAL).await;
            if let Reply::Alive(_) | Reply::Dead(Fault::Stale, _) =
                self.ask_for(mount, timeout).await
            {
                last_reply = Instant::now();
            }
        }
    }

    /// Gives a fresh verdict on each filesystem, in their order, by the deadline.
    ///
    /// A walk through a hung filesystem hangs too. So a filesystem waits for the verdicts on those that it
    /// is behind, and is not opened unless they are among `filesystems` and are healthy.
    pub async fn examine(
        &self,
        filesystems: &[FilesystemToCheck],
        options: CheckOptions,
    ) -> Vec<Verdict> {
        let passive = self.passive.as_of(std::time::Instant::now());
        let mut verdicts = Vec::with_capacity(filesystems.len());
        for batch in filesystems.chunks(BATCH) {
            verdicts
                .extend(batch.iter().map(|filesystem| verdict_at_a_glance(filesystem, &passive)));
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
            let one_by_one = others
                .iter()
                .map(|index| self.examine_one(&filesystems[*index], &passive, &plan, &slots));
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
            self.statfs.record(filesystem.mount.dev, &filesystem.part, &reply);
            self.verdict(filesystem, &Condition::default())
        };
        filesystems.into_iter().zip(replies).map(judge).collect()
    }

    async fn examine_one(
        &self,
        filesystem: &FilesystemToCheck,
        passive: &PassiveChecks,
        plan: &CheckPlan,
        slots: &Semaphore,
    ) -> Verdict {
        let mount = &filesystem.mount;
        let CheckOptions { deadline, may_ask, silence, is_for_a_person } = plan.options;
        let condition = settled_condition(mount, passive, deadline).await;
        let mut filesystem = filesystem.clone();
        if !matches!(filesystem.part, Part::Project(_)) {
            filesystem.part = Part::of(mount, self.division(mount.dev, &condition).as_ref());
        }
        let was_silent = self.statfs.answers(mount.dev, &Part::Whole).silent_since.is_some();
        let reply = match plan.next_step(&filesystem, &condition) {
            NextStep::Done(verdict) => return verdict,
            NextStep::CannotAsk(reason) if !may_ask => {
                let known = self.verdict(&filesystem, &condition);
                return if known.faults.is_empty() { Verdict::unknown(reason) } else { known };
            }
            NextStep::CannotAsk(reason) => Reply::Inconclusive(reason.to_owned()),
            // The requests of one NFS filesystem say nothing of its other directories, which may be stale.
            NextStep::Ask
                if is_for_a_person
                    && mount.is_remote()
                    && !mount.is_nfs()
                    && self.progress.is_burdened(mount.dev) =>
            {
                return self.verdict(&filesystem, &condition);
            }
            NextStep::Ask => self.ask_with_slot(&filesystem, &condition, plan.options, slots).await,
        };
        if matches!(reply, Reply::Silent) && is_for_a_person && mount.is_remote() && !was_silent {
            self.await_sign_of_life(mount, deadline).await;
            if !self.statfs.is_pending(mount.dev) {
                return self.verdict(&filesystem, &condition);
            }
        }
        self.statfs.record(mount.dev, &filesystem.part, &reply);
        self.statfs.settle_silence(mount.dev, silence);
        self.verdict(&filesystem, &condition)
    }

    /// Waits while a server that has left a check unanswered may only be slow, since others have not waited long.
    async fn await_sign_of_life(&self, mount: &Mount, deadline: Instant) {
        let dev = mount.dev;
        let mut oldest = None;
        let mut is_open = || {
            // A scan can fall between two requests of a thread, and the counters miss one that is older than we are.
            oldest = self.progress.oldest_wait(dev).or(oldest);
            oldest.is_some_and(|since| clock::monotonic() - since < SLOWEST_REQUEST)
                && !self.progress.is_completing(dev)
                && self.statfs.is_pending(dev)
                && self.silent_server_of(mount).is_none()
        };
        // Some time is left for the rest of the examination.
        while Instant::now() + 2 * CHECK_INTERVAL < deadline && is_open() {
            sleep(SLOW_CHECK).await;
        }
    }

    async fn ask_with_slot(
        &self,
        filesystem: &FilesystemToCheck,
        condition: &Condition,
        CheckOptions { deadline, silence, .. }: CheckOptions,
        slots: &Semaphore,
    ) -> Reply {
        let Ok(slot) = timeout_at(deadline, slots.acquire()).await else { return Reply::TooLate };
        let mount = &filesystem.mount;
        let access = match (&filesystem.part, &condition.device) {
            (Part::Project(project), Some(device)) => {
                Access::Quota { device: device.clone(), project: *project }
            }
            _ => usual_access(mount),
        };
        let check =
            HealthCheck { place: Place::of(mount, filesystem.thread), dev: mount.dev, access };
        let question = Question { check, part: filesystem.part.clone(), is_for_request: false };
        let mut reply = std::pin::pin!(self.statfs.ask(&question, silence, deadline));
        if let Ok(reply) = time::timeout(SLOW_CHECK, &mut reply).await {
            return reply;
        }
        drop(slot);
        reply.await
    }
}

/// `statfs` on a local filesystem that has passed its passive check returns at once, so it may hold the mount.
fn usual_access(mount: &Mount) -> Access {
    if mount.is_remote() { Access::Clone } else { Access::Mount }
}

/// The verdict on a view of the kernel, or on a filesystem in memory whose counters tell enough.
fn verdict_at_a_glance(filesystem: &FilesystemToCheck, passive: &PassiveChecks) -> Option<Verdict> {
    let mount = &filesystem.mount;
    if mount.is_virtual() {
        return Some(Verdict::ok());
    }
    let condition = (mount.fs_type().class == Class::Memory).then(|| passive.condition(mount))?;
    (!needs_asking(filesystem, &condition))
        .then(|| Verdict::of_condition(&condition, filesystem.is_writable))
}

/// A device that is busy may be working or stuck, and only time tells which.
async fn settled_condition(mount: &Mount, passive: &PassiveChecks, deadline: Instant) -> Condition {
    loop {
        let condition = passive.condition(mount);
        let is_undecided =
            condition.fault.is_none() && condition.unknown_reason == Some(UnknownReason::Waiting);
        if !is_undecided || Instant::now() + PROGRESS_CHECK_PERIOD >= deadline {
            return condition;
        }
        sleep(PROGRESS_CHECK_PERIOD).await;
    }
}
