//! Every filesystem that any namespace has, with the verdict on each.
//!
//! A look at a filesystem is too costly to repeat for thousands. So each look leaves a [`Watch`] on the words of the
//! kernel's memory that its verdict rests on, and `polling` compares those in one batch. A filesystem is looked at
//! again only when they have changed, when its mounts have, or when it has answered a health check.

mod look;
mod mounts;
mod polling;
mod schedule;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashSet};
pub use mounts::{AllMounts, Located, UsedMount};
use mountscope_bpf::kernel::Watch;
use mountscope_engine::{Handle, detect::SilentServer};
use mountscope_model::{
    event::{Health, Text},
    fstype::Driver,
    table::{Dev, Mount},
};
use mountscope_sys::clock::Monotonic;
pub use polling::Pace;
use tokio::time::Instant;

use self::schedule::Schedule;
use super::containers::Containers;
use crate::{
    diagnosis::Reach,
    health::{
        Fault, FilesystemToCheck, HealthChecker, Part, Parts, Verdict, passive::UnknownReason,
    },
};

/// What is kept of one filesystem. A node can have thousands in memory, which need no details.
#[derive(Default)]
struct Record {
    watch: Option<Watch>,
    pace: Pace,
    /// Whether the home namespace has it, or has had it.
    was_at_home: bool,
    details: Option<Box<Details>>,
}

#[derive(Default)]
pub struct Details {
    disks: Vec<Dev>,
    /// The parts that are not known to be well.
    pub unwell: Vec<Unwell>,
    pub division: Option<Parts>,
    /// The mounts of it that have left the home namespace, the latest last.
    pub former_mounts: Vec<Arc<Mount>>,
    /// For one with a server, one of its mounts as of the latest look that found any.
    pub last_mount: Option<Arc<Mount>>,
    pub waiting_requests: u32,
    /// Whether its latest health check could not be sent.
    is_out_of_reach: bool,
    /// Only a filesystem that needs health checks has this.
    schedule: Option<Schedule>,
    /// Since when no namespace is known to have it.
    unmounted_since: Option<Instant>,
}

#[derive(PartialEq)]
pub struct Unwell {
    pub part: Part,
    pub verdict: Verdict,
    /// A path by which `why` can be asked about it, unless no path leads to it.
    pub path: Option<Text>,
    /// Whether the daemon has reason to look, and cannot. An idle filesystem that has not been asked yet is no news.
    pub is_blind_spot: bool,
}

#[derive(Clone, PartialEq)]
pub struct Layers {
    pub upper: Option<Dev>,
    pub lower: Vec<Dev>,
    pub has_lost_upper: bool,
    pub has_lost_lower: bool,
}

impl Layers {
    pub fn all(&self) -> impl Iterator<Item = Dev> {
        self.upper.iter().chain(&self.lower).copied()
    }

    pub fn has(&self, dev: Dev) -> bool {
        self.all().any(|layer| layer == dev)
    }
}

/// What does the work of a filesystem, which decides where its requests are counted.
#[derive(Clone, PartialEq)]
pub enum Backing {
    Disks(Vec<Dev>),
    Server(Driver),
}

/// What has happened since this was last taken.
#[derive(Default)]
pub struct News {
    /// A verdict has changed, or the mounts of a sick filesystem have.
    pub of_health: bool,
    pub of_mounts: bool,
    /// A container that is not known yet may be concerned, and what is known of the causes may be out of date.
    pub needs_containers: bool,
    pub has_pod_lost_mount: bool,
}

pub struct Filesystems {
    engine: Handle,
    checker: HealthChecker,
    reach: Reach,
    /// An instant at which none of the filesystems had been looked for yet.
    began: std::time::Instant,
    records: HashMap<Dev, Record>,
    pub overlays: HashMap<Dev, Layers>,
    /// Those that have a disk or a server.
    pub backings: HashMap<Dev, Backing>,
    /// Those that have gone since this was last taken. The kernel gives their numbers to the next.
    pub gone: Vec<Dev>,
    /// Those for which a thread has been waiting long, each with the start of the latest such wait.
    waited_for: HashMap<Dev, Monotonic>,
    /// The filesystems that have a fault.
    sick: BTreeSet<Dev>,
    /// Those that wait for a look.
    outdated: HashSet<Dev>,
    /// Those in memory that wait for a look, which they get in one batch.
    put_off: HashSet<Dev>,
    /// Those of which only time can tell, so that they are looked at after each of the engine's checks.
    undecided: HashSet<Dev>,
    /// The containers as the records know them.
    pub containers: Arc<Containers>,
    pub silent_servers: Vec<SilentServer>,
    news: News,
}

impl Filesystems {
    pub fn new(engine: Handle, checker: HealthChecker, reach: Reach) -> Self {
        Self {
            engine,
            checker,
            reach,
            began: std::time::Instant::now(),
            records: HashMap::default(),
            overlays: HashMap::default(),
            backings: HashMap::default(),
            gone: Vec::new(),
            waited_for: HashMap::default(),
            sick: BTreeSet::new(),
            outdated: HashSet::default(),
            put_off: HashSet::default(),
            undecided: HashSet::default(),
            containers: Arc::default(),
            silent_servers: Vec::new(),
            news: News::default(),
        }
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    pub fn details(&self, dev: Dev) -> Option<&Details> {
        self.records.get(&dev)?.details.as_deref()
    }

    /// The filesystems under this one, if it is an overlay.
    pub fn layers_of(&self, overlay: Option<Dev>) -> Vec<Dev> {
        overlay.and_then(|dev| self.overlays.get(&dev)).into_iter().flat_map(Layers::all).collect()
    }

    /// A filesystem, followed by those under it if it is an overlay.
    pub fn with_layers(&self, dev: Dev) -> impl Iterator<Item = Dev> {
        [dev].into_iter().chain(self.overlays.get(&dev).into_iter().flat_map(Layers::all))
    }

    /// One of the mounts that a filesystem has, or has had.
    pub fn any_mount_of(&self, dev: Dev) -> Option<Arc<Mount>> {
        let current = self.engine.last_table(|home| {
            AllMounts { home, containers: &self.containers }
                .of(dev)
                .next()
                .map(|located| located.mount().clone())
        });
        let details = self.details(dev);
        current.or_else(|| {
            details.and_then(|details| {
                details.former_mounts.last().or(details.last_mount.as_ref()).cloned()
            })
        })
    }

    pub fn is_layer(&self, dev: Dev) -> bool {
        self.overlays.values().any(|layers| layers.has(dev))
    }

    /// The faults of a filesystem, and of those under it.
    pub fn faults_of(&self, dev: Dev) -> impl Iterator<Item = &Fault> {
        let details = self.with_layers(dev).filter_map(|dev| self.details(dev));
        details.flat_map(|details| &details.unwell).flat_map(|unwell| &unwell.verdict.faults)
    }

    /// Why the health of one of an overlay's layers is not known. A disk is left to the overlay's own verdict.
    pub fn unknown_layer_of(&self, overlay: Option<Dev>) -> Option<String> {
        let layers = self.layers_of(overlay).into_iter().filter_map(|layer| self.details(layer));
        layers
            .filter(|details| details.disks.is_empty())
            .flat_map(|details| &details.unwell)
            .find_map(|unwell| unwell.verdict.unknown.clone())
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// The filesystems that have a fault.
    pub fn sick(&self) -> impl Iterator<Item = (Dev, &Details)> {
        self.sick.iter().filter_map(|dev| Some((*dev, self.details(*dev)?)))
    }

    /// The parts whose health is not known, and that some path leads to.
    pub fn unknown(&self) -> impl Iterator<Item = (Dev, &Unwell)> {
        let details =
            self.records.iter().filter_map(|(dev, record)| Some((*dev, record.details.as_ref()?)));
        let unwell = details
            .flat_map(|(dev, details)| details.unwell.iter().map(move |unwell| (dev, unwell)));
        unwell.filter(|(_, unwell)| {
            unwell.verdict.health() == Health::Unknown && unwell.path.is_some()
        })
    }

    /// Whether the daemon reports the faults of a filesystem unasked.
    pub fn is_in_scope(&self, dev: Dev) -> bool {
        let was_at_home =
            |dev: &Dev| self.records.get(dev).is_some_and(|record| record.was_at_home);
        self.reach == Reach::Node
            || was_at_home(&dev)
            || self.overlays.iter().any(|(overlay, layers)| was_at_home(overlay) && layers.has(dev))
    }

    /// Whether there is evidence on a mount's filesystem, so that having no finding means that it is well.
    pub fn is_known(&self, mount: &Mount) -> bool {
        let Some(record) = self.records.get(&mount.dev) else { return mount.is_virtual() };
        let is_unknown = |details: &Details| {
            let part = Part::of(mount, details.division.as_ref());
            let is_settling = |unwell: &Unwell| {
                unwell.verdict.unknown == Some(UnknownReason::Waiting.to_string())
            };
            details.unwell.iter().any(|unwell| {
                unwell.part == part
                    && unwell.verdict.health() == Health::Unknown
                    && !is_settling(unwell)
            })
        };
        !self.put_off.contains(&mount.dev) && !record.details.as_deref().is_some_and(is_unknown)
    }

    /// Has a filesystem looked at, and if need be asked, without waiting for its turn.
    pub fn hurry(&mut self, dev: Dev) {
        self.look_at(&[dev]);
        if let Some(schedule) = self.schedule_of(dev) {
            schedule.ask_now(Instant::now());
        }
    }

    /// Takes in which filesystems keep a thread waiting long. Each is asked whether its server is to blame.
    pub fn note_waits(&mut self, waited_for: HashMap<Dev, Monotonic>) {
        let new: Vec<Dev> =
            waited_for.keys().copied().filter(|dev| !self.waited_for.contains_key(dev)).collect();
        self.news.needs_containers |= new.iter().any(|dev| !self.records.contains_key(dev));
        self.outdated.extend(new);
        for (dev, since) in &waited_for {
            let is_open =
                !self.sick.contains(dev) && self.checker.statfs.answered(*dev) < Some(*since);
            if let Some(schedule) = self.schedule_of(*dev).filter(|_| is_open) {
                schedule.ask_soon(Instant::now());
            }
        }
        self.waited_for = waited_for;
    }

    /// Whether a server has yet to show whether it is silent, for a wait that began at this time.
    pub fn awaits_answer(&self, dev: Dev, since: Monotonic) -> bool {
        let can_be_asked = self.details(dev).is_some_and(|details| {
            details.schedule.is_some() && details.last_mount.is_some() && !details.is_out_of_reach
        });
        let HealthChecker { statfs, progress, .. } = &self.checker;
        can_be_asked
            && statfs.answered(dev) < Some(since)
            && !progress.has_completed_since(dev, since)
    }

    /// The filesystems whose health check is due.
    pub fn take_due(&mut self) -> Vec<Dev> {
        let now = Instant::now();
        let progress = &self.checker.progress;
        let is_due = |dev: Dev, details: &Details| {
            // The requests of one NFS filesystem say nothing of its other directories, which may be stale.
            let is_spared = || match details.last_mount.as_ref() {
                Some(mount) if mount.is_nfs() => progress.is_burdened(dev),
                mount => mount.is_some() && progress.is_completing(dev),
            };
            details.schedule.as_ref().is_some_and(|schedule| schedule.is_due(now, is_spared))
        };
        let details =
            self.records.iter().filter_map(|(dev, record)| Some((*dev, record.details.as_ref()?)));
        let mut due: Vec<Dev> =
            details.filter(|(dev, details)| is_due(*dev, details)).map(|(dev, _)| dev).collect();
        for dev in &due {
            if let Some(schedule) = self.schedule_of(*dev) {
                schedule.note_asked(now);
            }
        }
        due.retain(|dev| self.is_in_scope(*dev) && !self.checker.statfs.is_pending(*dev));
        due
    }

    /// Any use of an automount puts off its expiry, so one that nothing else uses is left alone.
    pub fn is_idle_automount(&self, part: &FilesystemToCheck) -> bool {
        let FilesystemToCheck { mount, is_under_automounter, .. } = part;
        let by_kernel = self
            .engine
            .kernel()
            .and_then(|kernel| kernel.is_expiring(mount.dev, mount.id, *is_under_automounter));
        by_kernel.unwrap_or(*is_under_automounter)
            && !self.has_waiting_requests(mount.dev)
            && !self.waited_for.contains_key(&mount.dev)
    }

    fn has_waiting_requests(&self, dev: Dev) -> bool {
        self.details(dev)
            .and_then(|details| details.schedule.as_ref())
            .is_some_and(Schedule::has_requests)
    }

    /// The filesystems of which a fresh verdict needs a health check, or a moment's watching.
    pub fn needing_examination(&self) -> Vec<Dev> {
        let is_asked = |record: &Record| {
            record.details.as_ref().is_some_and(|details| details.schedule.is_some())
        };
        let records = self
            .records
            .iter()
            .filter(|(dev, record)| is_asked(record) || self.undecided.contains(dev));
        records.map(|(dev, _)| *dev).collect()
    }

    /// Each part of these filesystems, followed by those that the paths to them lead through.
    pub fn to_check(
        &self,
        filesystems: &[Dev],
        is_wanted: impl Fn(&FilesystemToCheck) -> bool,
    ) -> Vec<FilesystemToCheck> {
        let parts_of = |dev: Dev| {
            let division = self.details(dev).and_then(|details| details.division.as_ref());
            self.engine.last_table(|home| {
                AllMounts { home, containers: &self.containers }.parts_of(dev, division)
            })
        };
        let mut parts: Vec<FilesystemToCheck> =
            filesystems.iter().flat_map(|dev| parts_of(*dev)).filter(is_wanted).collect();
        let mut known: HashSet<Dev> = parts.iter().map(|part| part.mount.dev).collect();
        let mut next = 0;
        while let Some(behind) = parts.get(next).map(|part| part.behind.clone()) {
            parts.extend(behind.into_iter().filter(|dev| known.insert(*dev)).flat_map(parts_of));
            next += 1;
        }
        parts
    }

    fn schedule_of(&mut self, dev: Dev) -> Option<&mut Schedule> {
        self.records.get_mut(&dev)?.details.as_mut()?.schedule.as_mut()
    }
}
