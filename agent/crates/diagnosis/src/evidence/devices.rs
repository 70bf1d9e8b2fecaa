//! The block devices under every filesystem that has any, down to the lowest.
//!
//! A device is read once, and again only when a file of sysfs that says its state has changed. A worker fetches the
//! status of the device mapper, which can block, and only of the few kinds of device whose status can change.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_bpf::kernel::Kernel;
use mountscope_model::table::Dev;
use mountscope_sys::clock::{self, Monotonic};
use mountscope_worker::{
    Pool,
    protocol::{MapperTarget, ReadMapperStatus},
};
use parking_lot::Mutex;
use tokio::task::yield_now;

use super::gatherer::{Depth, Gather};
use crate::{
    diagnosis::SWEEP_PERIOD,
    stack::{
        Node,
        devices::{self, Reading, Support},
    },
};

const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// The event loop gets to run after this many devices.
const BATCH: usize = 64;

#[derive(Default)]
pub struct Devices {
    readings: HashMap<Dev, Arc<Reading>>,
    pub seen: Monotonic,
    pub failure: Option<String>,
}

impl Devices {
    pub fn get(&self, dev: Dev) -> Option<&Reading> {
        self.readings.get(&dev).map(|reading| &**reading)
    }

    /// Whether any device, or anything under one, is not `ok`.
    pub fn has_defect(&self) -> bool {
        let is_broken = |reading: &Arc<Reading>| {
            reading
                .node
                .as_ref()
                .is_some_and(|node: &Node| node.is_broken_anywhere(reading.rests_on.len()))
        };
        self.readings.values().any(is_broken)
    }

    /// The filesystems that hold the files of loop devices.
    pub fn under_loops(&self) -> impl Iterator<Item = Dev> {
        self.readings.values().flat_map(|reading| &reading.rests_on).filter_map(|support| {
            match support {
                Support::Filesystem(dev) => Some(*dev),
                _ => None,
            }
        })
    }
}

/// What the next run is to read.
#[derive(Default)]
pub struct WantedDevices {
    /// Those that the filesystems are on.
    pub tops: Vec<Dev>,
    /// Those that are to be read afresh with all under them, since they are sick, are asked about or may be new.
    pub suspects: HashSet<Dev>,
}

pub struct DeviceReader {
    pub kernel: Option<Kernel>,
    pub workers: Pool,
    pub wanted: Arc<Mutex<WantedDevices>>,
    /// A worker that has failed to fetch a status may be stuck, so the next is not sent before this time.
    pub status_paused_until: Monotonic,
}

impl Gather for DeviceReader {
    type Evidence = Devices;

    async fn gather(&mut self, depth: Depth, previous: &Devices) -> Option<Devices> {
        let (tops, mut suspects) = {
            let wanted = &mut *self.wanted.lock();
            (wanted.tops.clone(), std::mem::take(&mut wanted.suspects))
        };
        let mut devices = Devices { seen: clock::monotonic(), ..Devices::default() };
        let mut has_changed = false;
        let mut level = tops;
        while !level.is_empty() {
            level.sort();
            level.dedup();
            level.retain(|dev| !devices.readings.contains_key(dev));
            let known = |dev: &Dev| {
                previous
                    .readings
                    .get(dev)
                    .filter(|_| depth < Depth::Everything && !suspects.contains(dev))
            };
            let needs_status = |dev: &Dev| {
                known(dev).map_or_else(|| devices::is_mapped(*dev), |known| known.needs_status)
            };
            let mapped: Vec<Dev> = level.iter().copied().filter(needs_status).collect();
            let mut statuses = self.statuses(mapped, previous, &mut devices).await;
            let mut next = Vec::new();
            let mut new_suspects = Vec::new();
            for (index, dev) in level.into_iter().enumerate() {
                let status = statuses.remove(&dev);
                let is_current = |known: &&Arc<Reading>| {
                    status.as_ref().is_none_or(|status| *status == known.targets)
                        && !known.is_outdated()
                };
                let reading = known(&dev).filter(is_current).cloned().unwrap_or_else(|| {
                    let earlier = previous.get(dev);
                    let targets =
                        status.or_else(|| Some(earlier?.targets.clone())).unwrap_or_default();
                    let reading = devices::read(dev, targets, self.kernel.as_ref());
                    has_changed |= earlier.is_none_or(|earlier| {
                        (&earlier.node, &earlier.rests_on) != (&reading.node, &reading.rests_on)
                    });
                    Arc::new(reading)
                });
                next.extend(reading.devices_below());
                new_suspects.extend(reading.devices_below().filter(|_| suspects.contains(&dev)));
                devices.readings.insert(dev, reading);
                if index % BATCH == BATCH - 1 {
                    yield_now().await;
                }
            }
            suspects.extend(new_suspects);
            level = next;
        }
        // Only a later reading shows that a defect has lasted.
        let is_news = has_changed
            || devices.readings.len() != previous.readings.len()
            || devices.failure != previous.failure
            || devices.has_defect();
        is_news.then_some(devices)
    }

    fn has_failed(&self) -> bool {
        false
    }
}

impl DeviceReader {
    async fn statuses(
        &mut self,
        mapped: Vec<Dev>,
        previous: &Devices,
        devices: &mut Devices,
    ) -> HashMap<Dev, Vec<MapperTarget>> {
        if mapped.is_empty() {
            return HashMap::default();
        }
        if clock::monotonic() < self.status_paused_until {
            devices.failure = devices.failure.take().or(previous.failure.clone());
            return HashMap::default();
        }
        match self.workers.run_for(ReadMapperStatus(mapped.clone()), STATUS_TIMEOUT).await {
            Ok(statuses) => mapped.into_iter().zip(statuses).collect(),
            Err(error) => {
                self.status_paused_until = clock::monotonic() + SWEEP_PERIOD;
                devices.failure = Some(format!(
                    "thin pools, multipath devices and mirrors were not checked: {}",
                    error.reason()
                ));
                HashMap::default()
            }
        }
    }
}
