//! Gives the verdict on filesystems. It starts from their vitals, which touch nothing, and sends a
//! health probe only for what those cannot show: whether a server answers, and whether there is room.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::{
    sync::Semaphore,
    task::yield_now,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    asker::{Asker, why_not_to_ask},
    reply::Reply,
    verdict::{SILENT, Verdict},
};
use crate::{
    engine::Handle,
    event::Health,
    sys::procfs::Procfs,
    table::{Dev, Entry, Mount, Table},
    vitals::{Condition, Doubt},
    worker::{
        Pool,
        findings::Place,
        protocol::{Measure, Probe},
    },
};

/// A server that has left a probe unanswered for this long is called `unresponsive`.
const PATIENCE: Duration = Duration::from_millis(1400);
/// The pause between two probes of a server that is watched for falling silent.
const BETWEEN_PROBES: Duration = Duration::from_millis(250);
/// How often a busy device is looked at, until it finishes something or has been stuck long enough.
const PROGRESS_CHECK_PERIOD: Duration = Duration::from_millis(10);
/// How many probes one examination has under way, not counting those that are slow. Healthy filesystems
/// then share a few workers, and a hung one holds up the others only briefly.
const PROBES_AT_ONCE: usize = 6;
const SLOW: Duration = Duration::from_millis(100);
/// The event loop gets a turn after this many filesystems.
const BATCH: usize = 256;

/// A filesystem to examine, with one of its mounts.
#[derive(Clone)]
pub struct Patient {
    pub mount: Arc<Mount>,
    /// The thread that sees the mount at its target, unless it is in our own namespace.
    pub thread: Option<u32>,
    pub is_covered: bool,
    /// Whether it can be written to, through this mount or through another.
    pub is_writable: bool,
    /// The filesystems with servers that the path to the mount leads through.
    pub behind: Vec<Dev>,
}

impl Patient {
    pub fn new(entry: &Entry, table: &Table, thread: Option<u32>) -> Self {
        Self {
            mount: entry.mount.clone(),
            thread,
            is_covered: entry.covered,
            is_writable: entry.mount.is_writable(),
            behind: table.served_above(&entry.mount).map(|above| above.dev).collect(),
        }
    }

    /// The patient, followed by the filesystems that it is behind.
    pub fn with_those_above(entry: &Entry, table: &Table, thread: Option<u32>) -> Vec<Self> {
        let above = table.entries_of(table.served_above(&entry.mount).map(|mount| mount.uid));
        [entry].into_iter().chain(&above).map(|entry| Self::new(entry, table, thread)).collect()
    }

    /// Patients that are easier to reach sort first.
    pub fn difficulty(&self) -> impl Ord + use<> {
        (self.is_covered, why_not_to_ask(&self.mount, false).is_some(), self.behind.len())
    }
}

fn is_in_memory(mount: &Mount) -> bool {
    matches!(&*mount.fstype, b"tmpfs" | b"devtmpfs" | b"rootfs")
}

fn probe_of(mount: &Mount, thread: Option<u32>) -> Probe {
    // `statfs` on a local filesystem with good vitals returns at once, so it may hold the mount.
    Probe { place: Place::of(mount, thread), dev: mount.dev, may_hold: !mount.is_served() }
}

/// How far an examination may go.
#[derive(Clone, Copy)]
pub struct Terms {
    pub deadline: Instant,
    /// Whether a mount may be opened, to ask its filesystem something.
    pub may_probe: bool,
}

#[derive(Clone)]
pub struct Prober {
    engine: Handle,
    workers: Pool,
    pub(super) asker: Asker,
}

impl Prober {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs) -> Self {
        Self { asker: Asker::new(engine.clone(), workers.clone(), procfs), engine, workers }
    }

    /// The verdict on a mount, if its vitals show trouble. This takes microseconds and touches nothing.
    pub fn known_trouble(&self, mount: &Mount) -> Option<Verdict> {
        let can_show_trouble =
            mount.is_on_disk() || mount.is_fuse() || *mount.fstype == *b"overlay";
        Verdict::of_trouble(
            &can_show_trouble.then(|| self.engine.vitals.condition(mount))?,
            &mount.target,
        )
    }

    /// The verdict on a filesystem that is alive on this device without a mount, if its vitals show trouble.
    pub fn known_trouble_on(&self, device: Dev) -> Option<Verdict> {
        let verdict =
            Verdict::of_trouble(&self.engine.vitals.condition_of(device), &"DIRECTORY".into())?;
        let is_frozen = self.engine.kernel.as_ref()?.signs(device)?.is_frozen;
        let first = if is_frozen { "mount it on a DIRECTORY again, and then, " } else { "" };
        Some(Verdict { remedy: format!("{first}{}", verdict.remedy), ..verdict })
    }

    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.asker.ask_until(mount, deadline).await
    }

    /// Waits this long at most for a reply from a mount's filesystem. An earlier probe that has waited as
    /// long ends the wait at once.
    pub async fn ask_for(&self, mount: &Mount, patience: Duration) -> Reply {
        let deadline = Instant::now() + patience + BETWEEN_PROBES;
        self.asker.ask(probe_of(mount, None), patience, deadline).await
    }

    /// Resolves once a mount's server has given no sign of life for this long. It is not asked anything
    /// in the first moment, so work that ends quickly can be raced against this for free.
    pub async fn await_silence(&self, mount: &Mount, long: Duration) {
        let mut last_sign = Instant::now();
        while self.asker.waiting_since(mount.dev, long).is_none() && last_sign.elapsed() < long {
            sleep(BETWEEN_PROBES).await;
            if let Reply::Alive(_) | Reply::Dead(Health::Stale, _) = self.ask_for(mount, long).await
            {
                last_sign = Instant::now();
            }
        }
    }

    /// Whether a filesystem is one in memory that can be seen at once to have nothing wrong.
    pub fn is_obviously_fine(&self, mount: &Mount, is_writable: bool) -> bool {
        let has_room =
            || self.engine.kernel.as_ref().is_some_and(|kernel| kernel.tmpfs_has_room(mount.dev));
        mount.is_virtual() || is_in_memory(mount) && (!is_writable || has_room())
    }

    /// Gives a verdict on each patient, in their order, by the deadline.
    ///
    /// A walk through a hung filesystem hangs too. So a patient waits for the verdicts on those that it
    /// is behind, and is not opened unless they are among the patients and are healthy.
    pub async fn examine(&self, patients: &[Patient], terms: Terms) -> Vec<Verdict> {
        let mut verdicts = Vec::with_capacity(patients.len());
        for batch in patients.chunks(BATCH) {
            verdicts.extend(
                batch
                    .iter()
                    .map(|it| self.is_obviously_fine(&it.mount, it.is_writable).then(Verdict::ok)),
            );
            yield_now().await;
        }
        let (slots, mut can_cross) = (Semaphore::new(PROBES_AT_ONCE), HashMap::default());
        loop {
            let waiting: Vec<usize> =
                (0..patients.len()).filter(|it| verdicts[*it].is_none()).collect();
            let is_ready =
                |index: &usize| patients[*index].behind.iter().all(|it| can_cross.contains_key(it));
            let mut round: Vec<usize> = waiting.iter().copied().filter(is_ready).collect();
            // Those that are left are behind something that is no patient, and will not be opened.
            if round.is_empty() {
                round = waiting;
            }
            if round.is_empty() {
                return verdicts.into_iter().flatten().collect();
            }
            let is_reachable = |patient: &Patient| {
                patient.behind.iter().all(|it| can_cross.get(it) == Some(&true))
            };
            let (in_memory, others): (Vec<usize>, Vec<usize>) =
                round.into_iter().partition(|index| {
                    let patient = &patients[*index];
                    is_in_memory(&patient.mount)
                        && terms.may_probe
                        && !patient.is_covered
                        && is_reachable(patient)
                });
            let one_by_one = others.iter().map(|it| &patients[*it]);
            let (measured, examined) = tokio::join!(
                self.measure(in_memory.iter().map(|it| &patients[*it]).collect(), terms),
                join_all(one_by_one.map(|it| self.examine_one(
                    it,
                    is_reachable(it),
                    terms,
                    &slots
                ))),
            );
            for (index, verdict) in
                in_memory.into_iter().zip(measured).chain(others.into_iter().zip(examined))
            {
                *can_cross.entry(patients[index].mount.dev).or_insert(true) &=
                    verdict.is_safe_to_enter();
                verdicts[index] = Some(verdict);
            }
        }
    }

    /// Has one worker ask many filesystems that cannot hang.
    async fn measure(&self, patients: Vec<&Patient>, terms: Terms) -> Vec<Verdict> {
        if patients.is_empty() {
            return Vec::new();
        }
        let job = Measure(patients.iter().map(|it| Place::of(&it.mount, it.thread)).collect());
        let replies = match self.workers.run_until(job, terms.deadline).await {
            Ok(spaces) => {
                spaces.into_iter().map(|space| Reply::of(space.map_err(Into::into))).collect()
            }
            Err(error) => vec![Reply::of(Err(error)); patients.len()],
        };
        let judge = |(patient, reply): (&Patient, Reply)| {
            Verdict::of_reply(reply, &patient.mount, patient.is_writable, &Condition::default())
        };
        patients.into_iter().zip(replies).map(judge).collect()
    }

    async fn examine_one(
        &self,
        patient: &Patient,
        is_reachable: bool,
        terms: Terms,
        slots: &Semaphore,
    ) -> Verdict {
        let mount = &patient.mount;
        let condition = self.settled_condition(mount, terms.deadline).await;
        if let Some(verdict) = Verdict::of_trouble(&condition, &mount.target) {
            return verdict;
        }
        // Of a local filesystem, a probe can only learn whether it is full. That does not matter if it
        // is read-only, or if no path leads to it.
        let needs_probe = mount.is_served() || patient.is_writable && !patient.is_covered;
        if !needs_probe || condition.doubt == Some(Doubt::Waiting) {
            return Verdict::without_reply(&condition);
        }
        let obstacle = match () {
            () if !terms.may_probe => Some("it was not asked, as requested"),
            () if patient.is_covered => Some("other mounts cover it, so it cannot be asked"),
            () if !is_reachable => Some("the path to it leads through a filesystem that may hang"),
            () => why_not_to_ask(mount, !mount.is_served()),
        };
        let verdict = match obstacle {
            Some(reason) => Verdict::unknown(reason),
            None => {
                let reply = self.ask_in_turn(patient, terms.deadline, slots).await;
                Verdict::of_reply(reply, mount, patient.is_writable, &condition)
            }
        };
        if verdict.health == Health::Unknown && self.engine.is_unresponsive(mount) {
            return Verdict::unresponsive(SILENT, mount);
        }
        verdict
    }

    /// A device that is busy may be working or stuck, and only time tells which.
    async fn settled_condition(&self, mount: &Mount, deadline: Instant) -> Condition {
        loop {
            let condition = self.engine.vitals.condition(mount);
            let is_undecided =
                condition.trouble.is_none() && condition.doubt == Some(Doubt::Waiting);
            if !is_undecided || Instant::now() + PROGRESS_CHECK_PERIOD >= deadline {
                return condition;
            }
            sleep(PROGRESS_CHECK_PERIOD).await;
        }
    }

    async fn ask_in_turn(&self, patient: &Patient, deadline: Instant, slots: &Semaphore) -> Reply {
        let Ok(slot) = timeout_at(deadline, slots.acquire()).await else { return Reply::TooLate };
        let probe = probe_of(&patient.mount, patient.thread);
        let mut reply = std::pin::pin!(self.asker.ask(probe, PATIENCE, deadline));
        if let Ok(reply) = timeout(SLOW, &mut reply).await {
            return reply;
        }
        drop(slot);
        reply.await
    }
}
