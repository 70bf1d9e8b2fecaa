//! Adds up the requests of each filesystem: from the kernel's counters where it has them, and from samples elsewhere.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::{
    kernel::{Counts, Kernel},
    probes::fuse::FuseCounter,
};
use mountscope_model::{fstype::Driver, table::Dev};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
};

use super::slowness::{Episode, Slowness};
use crate::{
    evidence::filesystems::Backing,
    health::{HealthChecker, passive::in_diskstats},
};

/// With this many operations behind them, the counters say what is usual from the start.
const MIN_HISTORY: u64 = 100;

#[derive(Default)]
pub struct Meter {
    /// The kernel's counters when they were last read. A filesystem without them is sampled.
    counters: Option<Counts>,
    /// What the samples have added since the previous reading.
    sampled: Counts,
    /// Everything since the daemon has known it.
    pub total: Counts,
    /// When it last moved data.
    pub moved: Option<Monotonic>,
    pub slowness: Slowness,
}

impl Meter {
    pub fn is_counted(&self) -> bool {
        self.counters.is_some()
    }
}

pub struct Meters {
    kernel: Option<Kernel>,
    checker: HealthChecker,
    /// This is `None` while the feature `latency` is off.
    fuse: Option<FuseCounter>,
    slow_after: Duration,
    /// Whether the past before the start may say what is usual. A brief look could take a burst for a change.
    trusts_history: bool,
    meters: HashMap<Dev, Meter>,
    /// The text of /proc/diskstats at the previous reading. On an idle node it stays the same.
    diskstats: std::sync::Arc<str>,
}

impl Meters {
    pub fn new(
        kernel: Option<Kernel>,
        checker: HealthChecker,
        fuse: Option<FuseCounter>,
        slow_after: Duration,
    ) -> Self {
        let meters = HashMap::default();
        Self {
            kernel,
            checker,
            fuse,
            slow_after,
            trusts_history: false,
            meters,
            diskstats: "".into(),
        }
    }

    pub fn trust_history(&mut self) {
        self.trusts_history = true;
    }

    pub fn sees_latency(&self) -> bool {
        self.fuse.is_some()
    }

    pub fn get(&self, dev: Dev) -> Option<&Meter> {
        self.meters.get(&dev)
    }

    pub fn all(&self) -> impl Iterator<Item = (Dev, &Meter)> {
        self.meters.iter().map(|(dev, meter)| (*dev, meter))
    }

    /// The filesystems whose latest requests were slow, be that a finding yet or not.
    pub fn slow(&self) -> impl Iterator<Item = (Dev, &Episode)> {
        self.all().filter_map(|(dev, meter)| Some((dev, meter.slowness.episode.as_ref()?)))
    }

    pub fn forget(&mut self, dev: Dev) {
        self.meters.remove(&dev);
    }

    pub fn take_samples(
        &mut self,
        samples: HashMap<Dev, Counts>,
        backings: &HashMap<Dev, Backing>,
    ) {
        for (dev, counts) in samples.into_iter().filter(|(dev, _)| backings.contains_key(dev)) {
            let meter = self.meters.entry(dev).or_default();
            meter.sampled = meter.sampled + counts;
        }
    }

    /// Reads the counters of every filesystem that has a disk or a server.
    pub fn read(&mut self, backings: &HashMap<Dev, Backing>, procfs: &Procfs) {
        let now = clock::monotonic();
        let progress = &self.checker.progress;
        let text = self.checker.passive.diskstats(procfs, Duration::ZERO).unwrap_or_default();
        let is_disk_news = text != std::mem::replace(&mut self.diskstats, text.clone());
        let disks = std::cell::LazyCell::new(|| {
            HashMap::from_iter(in_diskstats(&text).map(|disk| (disk.dev, disk)))
        });
        let is_fuse_news = self.fuse.as_mut().is_some_and(FuseCounter::take_news);
        let sees_latency = self.fuse.is_some();
        for (dev, backing) in backings {
            let meter = self.meters.entry(*dev).or_default();
            let unless = |is_news: bool| meter.counters.filter(|_| !is_news);
            let counters = match backing {
                Backing::Disks(members) => unless(is_disk_news)
                    .or_else(|| members.iter().map(|member| disks.get(member)?.counts()).sum()),
                Backing::Server(Driver::Fuse) => unless(is_fuse_news).or_else(|| {
                    let (fuse, kernel) = self.fuse.as_mut().zip(self.kernel.as_ref())?;
                    fuse.attach(kernel).then(|| fuse.counts(*dev))
                }),
                Backing::Server(driver @ (Driver::Nfs | Driver::Smb)) => {
                    progress.look_at_replies(*dev);
                    let kernel = self.kernel.as_ref().filter(|_| *driver == Driver::Nfs);
                    kernel.and_then(|kernel| kernel.nfs_counts(*dev, meter.counters))
                }
                Backing::Server(_) => None,
            };
            let mut sampled = std::mem::take(&mut meter.sampled);
            // An SMB client wakes its threads when it reconnects, so only the server's replies show that it works.
            if *backing == Backing::Server(Driver::Smb) {
                sampled.completed = 0;
            }
            let new = match (counters, meter.counters) {
                (Some(counters), Some(before)) => counters.since(before),
                (Some(history), None) => {
                    // The counters of FUSE may be those of an earlier filesystem with the same number.
                    let is_telling = self.trusts_history
                        && history.operations >= MIN_HISTORY
                        && *backing != Backing::Server(Driver::Fuse);
                    history
                        .latency()
                        .filter(|_| is_telling)
                        .into_iter()
                        .for_each(|usual| meter.slowness.learn(usual));
                    Counts::default()
                }
                (None, _) => sampled,
            };
            meter.counters = counters.or(meter.counters);
            meter.total = meter.total + new;
            if new.completed > 0 {
                progress.note_completion(*dev);
            }
            if new.bytes > 0 {
                meter.moved = Some(now);
            }
            if sees_latency {
                meter.slowness.follow(new, now, self.slow_after);
                let latency =
                    meter.slowness.episode.as_ref().map(Episode::latency).or(new.latency());
                latency.into_iter().for_each(|latency| progress.note_latency(*dev, latency));
            }
        }
    }
}
