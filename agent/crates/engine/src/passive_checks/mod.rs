//! The condition of a filesystem, as far as it shows without opening a mount or asking a server.
//!
//! The evidence comes from the kernel's memory, from sysfs and from the kernel's log. Nothing here can
//! block, so the alerts take it twice a second, and the health checker starts every verdict from it.

mod cause;
mod condition;
mod disk;
mod episodes;
mod evidence;

use std::{sync::Arc, time::Duration};

pub use condition::{Condition, Fault, UnknownReason};
use foldhash::HashMap;
use mountscope_bpf::kernel::{Kernel, SuperblockState};
use mountscope_model::table::{Dev, Mount};
use mountscope_sys::clock::{self, Monotonic};
use parking_lot::Mutex;

use self::{
    disk::{Disk, Progress},
    episodes::Episodes,
    evidence::{DiskLook, Evidence},
};

/// What is remembered of a filesystem or a disk is dropped once nobody has asked for this long.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct PassiveChecks {
    kernel: Option<Kernel>,
    /// The value of `--stuck-after`.
    stuck_after: Duration,
    memory: Arc<Mutex<Memory>>,
}

/// What earlier looks have found. A stall can only be told by comparing two.
#[derive(Default)]
struct Memory {
    disks: HashMap<Dev, Disk>,
    episodes: Episodes,
    next_clean_up: Monotonic,
}

impl PassiveChecks {
    pub fn new(kernel: Option<Kernel>, stuck_after: Duration) -> Self {
        Self { kernel, stuck_after, memory: Arc::default() }
    }

    pub fn stuck_after(&self) -> Duration {
        self.stuck_after
    }

    pub fn condition(&self, mount: &Mount) -> Condition {
        let superblock_state =
            self.kernel.as_ref().and_then(|kernel| kernel.superblock_state(mount.dev));
        let is_local = mount.is_on_disk() || mount.is_overlay();
        let own = self.judge(mount.dev, superblock_state, is_local.then_some(mount));
        // An overlay has no faults of its own, but shares those of its layers.
        let layers = own
            .superblock_state
            .iter()
            .flat_map(|state| state.upper_layer.iter().chain(&state.lower_layers));
        let layers = layers.map(|dev| self.condition_of(*dev));
        match evidence::worst_of(layers) {
            Some(layer) => Condition { superblock_state: own.superblock_state, ..layer },
            None => own,
        }
    }

    /// For a filesystem of which no mount is at hand.
    pub fn condition_of(&self, dev: Dev) -> Condition {
        self.judge(dev, self.kernel.as_ref().and_then(|kernel| kernel.superblock_state(dev)), None)
    }

    /// `local` is a mount of the filesystem, if one is at hand and it is on a disk or is an overlay.
    fn judge(
        &self,
        dev: Dev,
        superblock_state: Option<SuperblockState>,
        local: Option<&Mount>,
    ) -> Condition {
        if superblock_state.is_none() && self.kernel.is_some() {
            // Its device may have been detached after its unmount, which is no fault.
            return Condition {
                dev,
                unknown_reason: Some(UnknownReason::NotFound),
                ..Condition::default()
            };
        }
        let now = clock::monotonic();
        let memory = &mut *self.memory.lock();
        memory.clean_up(now);
        let members =
            superblock_state.as_ref().map(|state| state.devices.clone()).unwrap_or_default();
        let devices = if dev.major == 0 { members } else { vec![dev] };
        let looks = devices.iter().map(|device| self.look_at_disk(*device, now, memory));
        let found = Evidence::of_disks(looks, self.stuck_after)
            .with_superblock(superblock_state.as_ref(), local);

        let names: Vec<&str> =
            devices.iter().filter_map(|device| Some(&*memory.disks.get(device)?.name)).collect();
        let device = names.first().map(|name| format!("/dev/{name}"));
        let read_log = || cause::in_kernel_log(&names.join(" "));
        let (waited, cause) = memory.episodes.follow(dev, &found, now, read_log);
        Condition {
            dev,
            device,
            fault: found.fault,
            waited,
            cause,
            unknown_reason: found.unknown_reason,
            superblock_state,
        }
    }

    fn look_at_disk(&self, device: Dev, now: Monotonic, memory: &mut Memory) -> DiskLook {
        let disk = memory.disks.entry(device).or_insert_with(|| Disk::new(device));
        let progress = disk.look(now);
        let kernel = self.kernel.as_ref().filter(|_| matches!(progress, Progress::Suspended(_)));
        DiskLook {
            progress,
            stuck_for: disk.stuck_for(now),
            deferred: kernel.and_then(|kernel| kernel.deferred_request(device)),
        }
    }
}

impl Memory {
    fn clean_up(&mut self, now: Monotonic) {
        if now >= self.next_clean_up {
            self.disks.retain(|_, disk| now - disk.seen < FORGET_AFTER);
            self.episodes.forget_unseen_for(FORGET_AFTER, now);
            self.next_clean_up = now + FORGET_AFTER;
        }
    }
}
