//! Keeps the findings current while a daemon runs. It acts after each of the engine's regular checks, and so needs
//! no wake-ups of its own.
//!
//! Events and the kernel's memory say where to look again, which finds a fault within 5 s. A slow sweep asks about the
//! rest, which finds any other within 70 s. The judges run only when some evidence has changed or a delay has passed.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use mountscope_engine::{
    Fields,
    sources::{Throttle, cpu_time},
    workload::Cluster,
};
use mountscope_model::{
    event::{CallSource, FindingKind},
    table::Dev,
};
use mountscope_sys::clock;
use tokio::time::Instant;

use crate::{
    Diagnosis, Reach,
    diagnosis::SWEEP_PERIOD,
    evidence::{
        calls::SleepingCalls, deleted::DeletedSources, devices::Devices, filesystems::Pace,
        gatherer::Depth, pods::Pods, symptoms::CONFIRM_FROM,
    },
    health::{CheckOptions, LostWrites, WaitingWrites},
};

/// The periods of the polls, counted in the engine's checks, of which there are at least two in a second.
const OFTEN: u32 = 2;
const SELDOM: u32 = 4;
const DEVICES: u32 = 7;
/// With this many filesystems, those in memory take most of an idle daemon's time, and are polled half as often.
const MANY_FILESYSTEMS: usize = 1000;
/// A new finding waits this long at most for the containers that it concerns, so that its alert can name them.
const CONTAINER_WAIT: Duration = Duration::from_millis(400);
/// How often evidence that gives no sign of a change is gathered again while it shows a fault.
const FOLLOW_UP_PERIOD: Duration = Duration::from_secs(4);
/// The least time between two looks at the pods or at the sleeping calls.
const MIN_GATHER_PAUSE: Duration = Duration::from_millis(900);

/// The threads are scanned this often while none waits, and twice as often while some do. With many thousands the
/// pause is longer, so that scanning takes at most one part in `SCAN_SHARE` of the time.
const IDLE_SCAN_PERIOD: Duration = Duration::from_millis(1900);
const MAX_SCAN_PERIOD: Duration = Duration::from_secs(4);
const SCAN_SHARE: u32 = 200;
/// While only a scan can tell a slow server from a silent one, it may take this larger part.
const URGENT_SCAN_SHARE: u32 = 20;

/// The evidence that the judges saw last, apart from that on the filesystems.
#[derive(Default)]
struct Judged {
    pods: Arc<Pods>,
    cluster: Arc<Cluster>,
    sleeping_calls: Arc<SleepingCalls>,
    writes: (Vec<WaitingWrites>, Vec<LostWrites>),
    symptoms: u64,
    devices: Arc<Devices>,
    /// The versions of the FUSE servers, and of the mounts that keep failing.
    causes: [u64; 2],
}

struct Monitor {
    diagnosis: Arc<Diagnosis>,
    checks: u32,
    next_sweep: Instant,
    next_scan: Instant,
    next_urgent_scan: Instant,
    deleted_sources: DeletedSources,
    judged: Judged,
    judged_at: Instant,
    /// Limits the judging of changes to the table that touch no fault.
    throttle: Throttle,
    have_mounts_changed: bool,
    are_pods_wanted: bool,
    /// Whether every device is to be read afresh, since a table of the device mapper can change without a sign.
    are_devices_due: bool,
    pods_requested: Instant,
    calls_requested: Instant,
}

impl Diagnosis {
    /// Starts looking for faults unasked. That needs the engine's loop to be running.
    pub fn start_monitoring(self: &Arc<Self>) {
        self.is_monitored.store(true, Ordering::Relaxed);
        tokio::spawn(self.checker.writes.clone().keep_watching());
        tokio::spawn(self.clone().keep_charging_errors());
        tokio::spawn(self.clone().keep_following_failures());
        self.symptoms.lock().meters.trust_history();
        if self.reach == Reach::Node {
            self.containers.request(Depth::Everything);
            self.pods.request(Depth::Routine);
            self.sleeping_calls.request(Depth::Urgent);
        }
        let now = Instant::now();
        let mut monitor = Monitor {
            diagnosis: self.clone(),
            checks: 0,
            next_sweep: now + SWEEP_PERIOD,
            next_scan: now,
            next_urgent_scan: now,
            deleted_sources: DeletedSources::new(),
            judged: Judged::default(),
            judged_at: now,
            throttle: Throttle::new(400, Duration::ZERO),
            have_mounts_changed: false,
            are_pods_wanted: false,
            are_devices_due: false,
            pods_requested: now,
            calls_requested: now,
        };
        let mut checks = self.engine.findings().regular_checks();
        tokio::spawn(async move {
            while checks.changed().await.is_ok() {
                monitor.step().await;
            }
        });
    }

    /// This has a task of its own, since following a path takes a worker.
    async fn keep_charging_errors(self: Arc<Self>) {
        let mut checks = self.engine.findings().regular_checks();
        while self.charger.is_some() && checks.changed().await.is_ok() {
            self.charge_errors().await;
        }
    }

    /// So has this, since a worker looks for a pod's directory.
    async fn keep_following_failures(self: Arc<Self>) {
        let mut checks = self.engine.findings().regular_checks();
        for count in (0..SELDOM).cycle() {
            if checks.changed().await.is_err() {
                return;
            } else if count == 0 {
                self.forget_failures_of_gone_pods().await;
            }
        }
    }

    /// Makes sure that the table has what only these filesystems can print, such as their options and their servers.
    pub(crate) async fn complete_mounts_of(&self, filesystems: &[Dev]) {
        let lacks_fields = self.engine.last_table(|table| {
            !table.is_complete()
                && filesystems
                    .iter()
                    .flat_map(|dev| table.entries_of_dev(*dev))
                    .any(|entry| !entry.mount.is_complete())
        });
        if lacks_fields {
            self.engine.current_table(Fields::Complete, |_| ()).await;
        }
    }

    /// Sends health checks whose replies nobody waits for. They come back as news of their filesystems.
    async fn ask(self: Arc<Self>, due: Vec<Dev>) {
        self.complete_mounts_of(&due).await;
        let parts = {
            let filesystems = self.filesystems.lock();
            filesystems.to_check(&due, |part| !filesystems.is_idle_automount(part))
        };
        let silence = self.engine.stuck_after();
        let options = CheckOptions {
            deadline: Instant::now() + silence + SWEEP_PERIOD,
            may_ask: true,
            silence,
            is_for_a_person: false,
        };
        self.checker.examine(&parts, options).await;
    }
}

impl Monitor {
    async fn step(&mut self) {
        let diagnosis = self.diagnosis.clone();
        self.poll();
        diagnosis.look_at_changes().await;
        self.scan_if_due();
        let mut news = diagnosis.filesystems.lock().take_news();
        let have_symptoms_changed = self.symptoms_fingerprint() != self.judged.symptoms;
        if news.of_health || have_symptoms_changed {
            let mut sick: Vec<Dev> =
                diagnosis.filesystems.lock().sick().map(|(dev, _)| dev).collect();
            sick.extend(diagnosis.symptoms.lock().suffering(diagnosis.engine.stuck_after()));
            let is_new = |dev: &Dev| !diagnosis.hints.lock().sick.contains(dev);
            if have_symptoms_changed && sick.iter().any(is_new) {
                news.needs_containers = true;
                news.of_health = true;
            }
            diagnosis.complete_mounts_of(&sick).await;
            diagnosis.hints.lock().sick = sick.into_iter().collect();
        }
        if news.needs_containers && news.of_health {
            // An alert is written once, so it must have its containers and its cause by then.
            let deadline = Instant::now() + CONTAINER_WAIT;
            let sick = diagnosis.hints.lock().sick.clone();
            tokio::join!(
                diagnosis.containers.refresh(Depth::Urgent, deadline),
                diagnosis.refresh_causes(Depth::Routine, sick, deadline)
            );
            diagnosis.look_at_changes().await;
        } else if news.needs_containers {
            diagnosis.containers.request(Depth::Urgent);
        }
        let due = diagnosis.filesystems.lock().take_due();
        if !due.is_empty() {
            tokio::spawn(diagnosis.clone().ask(due));
        }
        self.have_mounts_changed |= news.of_mounts;
        self.are_pods_wanted |= news.has_pod_lost_mount;
        let is_due =
            diagnosis.engine.findings().next_due().is_some_and(|due| due <= clock::monotonic());
        self.follow_up(is_due);
        self.poll_devices(is_due);
        news.of_health |= self.has_other_evidence_changed();
        // Some words, such as the number of unflushed files, follow no watch.
        let is_old = self.judged_at.elapsed() >= SWEEP_PERIOD
            && diagnosis.filesystems.lock().sick().next().is_some();
        if news.of_health || is_due || is_old || self.have_mounts_changed && self.throttle.is_due()
        {
            let (_, cost) = cpu_time(|| diagnosis.judge());
            self.throttle.spend(cost.min(Duration::from_millis(5)));
            self.judged_at = Instant::now();
            self.have_mounts_changed = false;
        }
    }

    fn scan_if_due(&mut self) {
        let now = Instant::now();
        if now < self.next_scan && (now < self.next_urgent_scan || !self.is_a_server_in_doubt()) {
            return;
        }
        let (is_complete, cost) = self.diagnosis.scan_once(CONFIRM_FROM);
        let is_idle = self.diagnosis.symptoms.lock().waits.all.is_empty();
        let period = if is_idle { IDLE_SCAN_PERIOD } else { IDLE_SCAN_PERIOD / 2 };
        if is_complete {
            self.next_scan = Instant::now() + (cost * SCAN_SHARE).clamp(period, MAX_SCAN_PERIOD);
            self.next_urgent_scan =
                Instant::now() + (cost * URGENT_SCAN_SHARE).max(IDLE_SCAN_PERIOD / 4);
        }
    }

    /// Whether a health check waits for a server that has no counters, and whose users have not waited long yet.
    fn is_a_server_in_doubt(&self) -> bool {
        let Diagnosis { engine, checker, symptoms, .. } = &*self.diagnosis;
        let symptoms = symptoms.lock();
        let newest_first = symptoms.waits.all.iter().rev();
        newest_first
            .take_while(|waiting| symptoms.waits.age_of(waiting) < 3 * engine.stuck_after())
            .map(|waiting| waiting.place.dev)
            .any(|dev| {
                symptoms.meters.get(dev).is_some_and(|meter| !meter.is_counted())
                    && checker.statfs.is_pending(dev)
            })
    }

    fn symptoms_fingerprint(&self) -> u64 {
        let Diagnosis { engine, filesystems, symptoms, .. } = &*self.diagnosis;
        let filesystems = filesystems.lock();
        symptoms.lock().fingerprint(&filesystems, engine.stuck_after())
    }

    fn poll(&mut self) {
        let Diagnosis { engine, filesystems, containers, procfs, .. } = &*self.diagnosis;
        self.checks = self.checks.wrapping_add(1);
        if self.checks.is_multiple_of(OFTEN) {
            self.diagnosis.read_counters();
            filesystems.lock().poll(Pace::Often, procfs);
        }
        if self.checks.is_multiple_of(SELDOM) {
            if self.checks.is_multiple_of(2 * SELDOM)
                || filesystems.lock().count() < MANY_FILESYSTEMS
            {
                filesystems.lock().poll(Pace::Seldom, procfs);
            }
            let deleted = self.deleted_sources.look_if_due(engine, &containers.latest());
            self.diagnosis.hints.lock().outdated.extend(deleted.namespaces);
            containers.request(if deleted.has_unknown_namespace {
                Depth::Urgent
            } else {
                Depth::Routine
            });
        }
        if Instant::now() >= self.next_sweep {
            self.next_sweep = Instant::now() + SWEEP_PERIOD;
            filesystems.lock().sweep();
            self.are_pods_wanted = true;
            self.are_devices_due = true;
            let is_first = self.diagnosis.sleeping_calls.latest().seen == clock::Monotonic::ZERO;
            if is_first || engine.coverage().call_source == CallSource::None {
                self.diagnosis.sleeping_calls.request(Depth::Urgent);
            }
        }
    }

    /// `is_due` says that some fault must be seen once more, to become a finding or an alert.
    fn poll_devices(&mut self, is_due: bool) {
        let diagnosis = &self.diagnosis;
        let has_defect = || diagnosis.devices.latest().has_defect();
        if !(self.checks == 1 || self.checks.is_multiple_of(DEVICES) || is_due && has_defect()) {
            return;
        }
        let sick = diagnosis.hints.lock().sick.clone();
        if diagnosis.choose_devices(sick) {
            let is_sweep = std::mem::take(&mut self.are_devices_due);
            diagnosis.devices.request(if is_sweep { Depth::Everything } else { Depth::Routine });
        }
    }

    /// Gathers again what shows a fault and gives no sign of a change. `is_due` says that some fault must be seen
    /// once more, to become a finding or an alert.
    fn follow_up(&mut self, is_due: bool) {
        let Diagnosis { engine, pods, sleeping_calls, .. } = &*self.diagnosis;
        let pause = if is_due { MIN_GATHER_PAUSE } else { FOLLOW_UP_PERIOD };
        let rests_on_pods =
            |kind: FindingKind| matches!(kind, FindingKind::Unbacked | FindingKind::Orphaned);
        let shows_fault = || {
            pods.latest().root.is_some() && engine.findings().any(|draft| rests_on_pods(draft.kind))
        };
        let since_request = self.pods_requested.elapsed();
        if self.are_pods_wanted && since_request >= MIN_GATHER_PAUSE
            || since_request >= pause && shows_fault()
        {
            self.are_pods_wanted = false;
            self.pods_requested = Instant::now();
            pods.request(Depth::Routine);
        }
        if self.calls_requested.elapsed() >= pause && !sleeping_calls.latest().calls.is_empty() {
            self.calls_requested = Instant::now();
            sleeping_calls.request(Depth::Routine);
        }
    }

    fn has_other_evidence_changed(&mut self) -> bool {
        let Diagnosis { engine, checker, pods, sleeping_calls, .. } = &*self.diagnosis;
        let now = Judged {
            pods: pods.latest(),
            cluster: engine.names().cluster(),
            sleeping_calls: sleeping_calls.latest(),
            writes: (checker.writes.waiting(), checker.writes.lately_lost()),
            symptoms: self.symptoms_fingerprint(),
            devices: self.diagnosis.devices.latest(),
            causes: [
                self.diagnosis.fuse_servers.lock().version,
                engine.calls().set_ups(|set_ups, _| set_ups.failures.version),
            ],
        };
        let before = std::mem::replace(&mut self.judged, now);
        let now = &self.judged;
        !Arc::ptr_eq(&before.pods, &now.pods)
            && (now.pods.root.is_some() || now.pods.failure != before.pods.failure)
            || !Arc::ptr_eq(&before.cluster, &now.cluster)
            || !Arc::ptr_eq(&before.sleeping_calls, &now.sleeping_calls)
            || !Arc::ptr_eq(&before.devices, &now.devices)
            || before.causes != now.causes
            || before.writes != now.writes
            || before.symptoms != now.symptoms
    }
}
