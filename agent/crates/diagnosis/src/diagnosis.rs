//! Holds the evidence, and has the judges hand their findings to the engine. `monitor` and `doctor` are the two
//! ways of keeping that evidence fresh.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use mountscope_engine::{
    Handle, SymptomProbes,
    findings::{Draft, Shown},
};
use mountscope_model::{
    answers::Unchecked,
    event::{Claim, Health},
    table::{Dev, Mount},
};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
};
use mountscope_worker::Pool;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::yield_now};

use crate::{
    evidence::{
        calls::{CallReader, SleepingCalls},
        containers::{ContainerReader, Containers, Hints},
        devices::{DeviceReader, Devices, WantedDevices},
        filesystems::Filesystems,
        fuse_servers::FuseServers,
        gatherer::Gatherer,
        pods::{PodReader, Pods},
        symptoms::{Charger, Meters, Symptoms},
    },
    health::HealthChecker,
    judges::{self, Evidence},
};

/// Whatever gives no sign of a change is looked at this often, so that its fault is a finding within 70 s.
pub const SWEEP_PERIOD: Duration = Duration::from_secs(55);
/// How long a worker gets for reading the files of kubelet or of a container runtime, and for reading procfs.
pub const FILE_TIMEOUT: Duration = Duration::from_millis(750);
pub const WORKER_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CONCURRENT_EXAMINATIONS: usize = 2;
/// The inode of the initial pid namespace, which is the same on every machine.
const INITIAL_PID_NS: u32 = 0xefff_fffc;

/// Which faults are looked for, and reported, unasked. `doctor` always examines the whole node.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Reach {
    Node,
    /// Those of the filesystems that the home namespace has or has had.
    Home,
}

pub struct Diagnosis {
    pub(crate) engine: Handle,
    pub(crate) workers: Pool,
    pub(crate) procfs: Procfs,
    pub checker: HealthChecker,
    pub(crate) reach: Reach,
    pub(crate) filesystems: Mutex<Filesystems>,
    /// Whoever needs both must lock the filesystems first.
    pub(crate) symptoms: Mutex<Symptoms>,
    /// This is `None` while the feature `errors` is off.
    pub(crate) charger: Option<tokio::sync::Mutex<Charger>>,
    /// When the probes began to count errors.
    pub(crate) started: Monotonic,
    /// When the filesystems last took in the changes.
    changes_taken: Mutex<Monotonic>,
    pub(crate) containers: Arc<Gatherer<Containers>>,
    pub(crate) hints: Arc<Mutex<Hints>>,
    pub(crate) devices: Arc<Gatherer<Devices>>,
    pub(crate) wanted_devices: Arc<Mutex<WantedDevices>>,
    /// This is locked after the filesystems and the symptoms.
    pub(crate) fuse_servers: Mutex<FuseServers>,
    pub(crate) pods: Arc<Gatherer<Pods>>,
    pub(crate) sleeping_calls: Arc<Gatherer<SleepingCalls>>,
    /// The leaks that `doctor` has seen grow, where no daemon watches for them.
    pub(crate) watched_leaks: Mutex<Vec<Draft>>,
    /// Whether the monitor runs, so that the evidence is current and the detectors have seen the past.
    pub(crate) is_monitored: AtomicBool,
    pub(crate) examinations: Semaphore,
    pub(crate) sees_all_processes: bool,
}

impl Diagnosis {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs, reach: Reach) -> Arc<Self> {
        let checker = HealthChecker::new(engine.clone(), workers.clone(), procfs.clone());
        let hints = Arc::<Mutex<Hints>>::default();
        let sees_all_processes =
            procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
        let containers = ContainerReader::new(
            engine.clone(),
            workers.clone(),
            hints.clone(),
            reach,
            sees_all_processes,
        );
        let pods = PodReader {
            engine: engine.clone(),
            workers: workers.clone(),
            checker: checker.clone(),
            reach,
            has_failed: false,
        };
        let SymptomProbes { waits, errors, fuse, fuse_servers, delays } =
            engine.take_symptom_probes();
        let wanted_devices = Arc::<Mutex<WantedDevices>>::default();
        let devices = DeviceReader {
            kernel: engine.kernel().cloned(),
            workers: workers.clone(),
            wanted: wanted_devices.clone(),
            status_paused_until: Monotonic::ZERO,
        };
        let meters =
            Meters::new(engine.kernel().cloned(), checker.clone(), fuse, delays.slow_after);
        Arc::new(Self {
            symptoms: Mutex::new(Symptoms::new(waits, meters, checker.progress.clone(), delays)),
            charger: errors.map(|counter| Charger::new(counter).into()),
            started: clock::monotonic(),
            filesystems: Mutex::new(Filesystems::new(engine.clone(), checker.clone(), reach)),
            changes_taken: Mutex::default(),
            containers: Gatherer::start(containers),
            hints,
            devices: Gatherer::start(devices),
            wanted_devices,
            fuse_servers: Mutex::new(FuseServers::new(fuse_servers)),
            pods: Gatherer::start(pods),
            sleeping_calls: Gatherer::start(CallReader::new(workers.clone())),
            watched_leaks: Mutex::default(),
            is_monitored: AtomicBool::new(false),
            examinations: Semaphore::new(MAX_CONCURRENT_EXAMINATIONS),
            sees_all_processes,
            engine,
            workers,
            procfs,
            checker,
            reach,
        })
    }

    /// Has a filesystem checked now, since somebody wants evidence that it is well.
    pub fn check_soon(&self, dev: Dev) {
        self.filesystems.lock().hurry(dev);
    }

    /// The health of each claim: the worst of its findings, in whichever container. `mounted` are the claims that
    /// the home namespace has, which are `ok` only on evidence.
    pub fn health_of_claims(&self, mounted: &[(Claim, Arc<Mount>)]) -> Vec<(Claim, Health)> {
        let mut worst = BTreeMap::<Claim, Health>::new();
        // A claim that was deleted and made again is one series, so its uid must not tell them apart.
        let mut add = |claim: &Claim, health: Health| {
            let known = worst.entry(Claim { uid: None, ..claim.clone() }).or_insert(health);
            *known = health.min(*known);
        };
        for (claim, mount) in mounted {
            add(
                claim,
                if self.filesystems.lock().is_known(mount) { Health::Ok } else { Health::Unknown },
            );
        }
        for report in self.engine.findings().list(Shown::Open) {
            let Some(health) = Health::of(report.finding.kind) else { continue };
            let owners = report.owners.iter().filter(|owner| !owner.is_gone);
            owners.filter_map(|owner| owner.claim.as_ref()).for_each(|claim| add(claim, health));
        }
        Vec::from_iter(worst)
    }

    /// Brings the records of the filesystems up to date with all that is known to have changed.
    pub(crate) async fn look_at_changes(&self) {
        let since = std::mem::replace(&mut *self.changes_taken.lock(), clock::monotonic());
        self.filesystems.lock().take_in_changes(self.containers.latest(), since);
        self.look_at_outdated().await;
        let filesystems = &mut *self.filesystems.lock();
        let gone = std::mem::take(&mut filesystems.gone);
        self.symptoms.lock().forget(&gone);
        self.follow_causes(&gone, filesystems);
    }

    pub(crate) async fn look_at_outdated(&self) {
        while self.filesystems.lock().look_at_some() {
            yield_now().await;
        }
    }

    pub(crate) fn with_evidence<T>(&self, look: impl FnOnce(&Evidence<'_>) -> T) -> T {
        let filesystems = self.filesystems.lock();
        look(&Evidence {
            symptoms: &self.symptoms.lock(),
            fuse_servers: &self.fuse_servers.lock(),
            engine: &self.engine,
            checker: &self.checker,
            procfs: &self.procfs,
            filesystems: &filesystems,
            containers: &filesystems.containers,
            devices: &self.devices.latest(),
            pods: &self.pods.latest(),
            cluster: &self.engine.names().cluster(),
            sleeping_calls: &self.sleeping_calls.latest(),
            is_home_only: self.reach == Reach::Home,
        })
    }

    /// Hands the findings to the engine, and gives how many it had no room for.
    pub(crate) fn judge(&self) -> usize {
        let mut drafts = self.with_evidence(judges::judge);
        let filesystems = self.filesystems.lock();
        drafts.extend(self.watched_leaks.lock().iter().cloned());
        let blind_spots = filesystems
            .unknown()
            .filter(|(dev, unwell)| unwell.is_blind_spot && filesystems.is_in_scope(*dev));
        let mut unchecked = Unchecked::grouped(
            blind_spots
                .filter_map(|(_, unwell)| unwell.verdict.unknown.clone().zip(unwell.path.clone())),
        );
        if self.reach == Reach::Node {
            unchecked.extend(self.failures());
        }
        self.engine.findings().replace_judged(drafts, unchecked)
    }

    /// What the latest runs of the gatherers could not read.
    pub(crate) fn failures(&self) -> Vec<Unchecked> {
        let others = [
            self.devices.latest().failure.clone(),
            self.pods.latest().failure.clone(),
            self.sleeping_calls.latest().failure.clone(),
        ];
        self.containers
            .latest()
            .unchecked
            .iter()
            .cloned()
            .chain(others.into_iter().flatten().map(Unchecked::because))
            .collect()
    }
}
