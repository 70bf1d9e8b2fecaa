//! The condition of a filesystem, as far as it shows without opening a mount or asking a server.
//!
//! The evidence comes from the kernel's memory, from sysfs and from the kernel's log. Nothing here can
//! block, so the alerts take it twice a second, and the prober starts every verdict from it.

mod cause;
mod condition;
mod disk;

use std::sync::Arc;

pub use condition::{Condition, Doubt, Trouble};
use foldhash::HashMap;
use parking_lot::Mutex;

use self::disk::{Disk, Progress};
use crate::{
    kernel::{Fault, Kernel, Signs, Waiter},
    sys::clock,
    table::{Dev, Mount},
};

/// What is remembered of a filesystem or a disk is dropped once nobody has asked for this long.
const FORGET_AFTER: u64 = 10_000_000_000;
/// For how long after a failure the kernel's log is searched for its cause, and how often.
const CAUSE_COMES_WITHIN: u64 = 2_000_000_000;
const LOG_READ_PAUSE: u64 = 200_000_000;

#[derive(Clone)]
pub struct Vitals {
    kernel: Option<Kernel>,
    /// The value of `--stuck-after`, in nanoseconds.
    stuck_after: u64,
    memory: Arc<Mutex<Memory>>,
}

/// What earlier looks have found. A stall can only be told by comparing two.
#[derive(Default)]
struct Memory {
    disks: HashMap<Dev, Disk>,
    episodes: HashMap<Dev, Episode>,
    next_clean_up: u64,
}

/// One filesystem's spell of one kind of trouble.
struct Episode {
    trouble: Trouble,
    began: u64,
    /// What the kernel's log says of it.
    cause: Option<String>,
    next_log_read: u64,
    /// The wait that was last seen, and when it was first seen.
    wait: Option<(Waiter, u64)>,
    seen: u64,
}

/// What one look has found, before it is compared with earlier ones.
#[derive(Default)]
struct Finding {
    trouble: Option<Trouble>,
    waiter: Option<Waiter>,
    stuck_for: Option<u64>,
    doubt: Option<Doubt>,
}

impl Vitals {
    pub fn new(kernel: Option<Kernel>, stuck_after: u64) -> Self {
        Self { kernel, stuck_after, memory: Arc::default() }
    }

    pub fn stuck_after(&self) -> std::time::Duration {
        std::time::Duration::from_nanos(self.stuck_after)
    }

    pub fn condition(&self, mount: &Mount) -> Condition {
        let signs = self.kernel.as_ref().and_then(|kernel| kernel.signs(mount.dev));
        let is_local = mount.is_on_disk() || *mount.fstype == *b"overlay";
        let own = self.judge(mount.dev, signs, is_local.then_some(mount));
        // An overlay has no faults of its own, but shares those of its layers.
        let layers = own.signs.iter().flat_map(|it| it.upper_layer.iter().chain(&it.lower_layers));
        let layers = layers.map(|dev| self.condition_of(*dev));
        let worst = layers
            .filter(|it| it.trouble.is_some() || it.doubt.is_some())
            .min_by_key(|layer| (layer.trouble.is_none(), layer.trouble.clone()));
        match worst {
            Some(layer) => Condition { signs: own.signs, ..layer },
            None => own,
        }
    }

    /// For a filesystem of which no mount is at hand.
    pub fn condition_of(&self, dev: Dev) -> Condition {
        self.judge(dev, self.kernel.as_ref().and_then(|kernel| kernel.signs(dev)), None)
    }

    /// `local` is a mount of the filesystem, if one is at hand and it is on a disk or is an overlay.
    fn judge(&self, dev: Dev, signs: Option<Signs>, local: Option<&Mount>) -> Condition {
        if signs.is_none() && self.kernel.is_some() {
            // Its device may have been detached after its unmount, which is no fault.
            return Condition { dev, doubt: Some(Doubt::NotFound), ..Condition::default() };
        }
        let (now, memory) = (clock::monotonic(), &mut *self.memory.lock());
        memory.clean_up(now);
        let members = signs.as_ref().map(|signs| signs.devices.clone()).unwrap_or_default();
        let devices = if dev.major == 0 { members } else { vec![dev] };
        let mut found = self.look_at_disks(&devices, now, memory);
        let fault = signs.as_ref().map_or_else(|| local.and_then(fault_in_options), |it| it.fault);
        let own_trouble = fault.map(|fault| match fault {
            Fault::ShutDown => Trouble::ShutDown,
            Fault::ReadOnly => Trouble::ReadOnly,
            Fault::Disconnected => Trouble::Disconnected,
        });
        let frozen = signs.as_ref().filter(|signs| signs.is_frozen);
        found.waiter = found.waiter.or(frozen.and_then(|signs| signs.waiter));
        let troubles = [found.trouble.take(), own_trouble, frozen.map(|_| Trouble::Frozen)];
        // The gravest trouble sorts first.
        found.trouble = troubles.into_iter().flatten().min();
        found.doubt = found.doubt.or_else(|| doubt_about(signs.as_ref(), local?));

        let names: Vec<&str> =
            devices.iter().filter_map(|it| Some(&*memory.disks.get(it)?.name)).collect();
        let (device, in_log) = (names.first().map(|name| format!("/dev/{name}")), names.join(" "));
        let (waited, cause) = memory.follow_episode(dev, &found, &in_log, now);
        Condition { dev, device, trouble: found.trouble, waited, cause, doubt: found.doubt, signs }
    }

    fn look_at_disks(&self, devices: &[Dev], now: u64, memory: &mut Memory) -> Finding {
        let (mut found, mut gone) = (Finding::default(), 0);
        for device in devices {
            let disk = memory.disks.entry(*device).or_insert_with(|| Disk::new(*device));
            match disk.look(now) {
                // Of several devices, a suspended one is reported before one that is merely stuck.
                Progress::Suspended(_) | Progress::NoneFor(_)
                    if matches!(found.trouble, Some(Trouble::Suspended(_))) => {}
                Progress::Fine => {}
                Progress::Gone => gone += 1,
                Progress::Unknown => found.doubt = Some(Doubt::NoSysfs),
                Progress::Suspended(name) => {
                    found.trouble = Some(Trouble::Suspended(name));
                    found.waiter = self.kernel.as_ref().and_then(|it| it.deferred_request(*device));
                    found.stuck_for = disk.stuck_for(now);
                }
                Progress::NoneFor(time) if time >= self.stuck_after => {
                    (found.trouble, found.stuck_for) = (Some(Trouble::NoProgress), Some(time));
                }
                Progress::NoneFor(_) => found.doubt = Some(Doubt::Waiting),
            }
        }
        // A btrfs on several devices can outlive one of them, and shows by itself if it does not.
        if gone > 0 && gone == devices.len() {
            found.trouble = Some(Trouble::DeviceGone);
        }
        found
    }
}

fn doubt_about(signs: Option<&Signs>, mount: &Mount) -> Option<Doubt> {
    let Some(signs) = signs else { return Some(Doubt::NoProbes) };
    // Other filesystems show an error only by making their superblock read-only.
    let may_have_failed = matches!(&*mount.fstype, b"ext2" | b"ext3" | b"ext4" | b"xfs" | b"btrfs")
        || signs.is_read_only && mount.has_option(b"rw") && !mount.is_read_only_by_design();
    (!signs.is_understood && may_have_failed).then_some(Doubt::NotUnderstood)
}

impl Memory {
    fn clean_up(&mut self, now: u64) {
        if now >= self.next_clean_up {
            self.disks.retain(|_, disk| now.saturating_sub(disk.seen) < FORGET_AFTER);
            self.episodes.retain(|_, episode| now.saturating_sub(episode.seen) < FORGET_AFTER);
            self.next_clean_up = now + FORGET_AFTER;
        }
    }

    /// Gives for how long something has been waiting, and what the kernel's log says of the trouble.
    /// `names` are those of the filesystem's devices, separated by spaces.
    fn follow_episode(
        &mut self,
        dev: Dev,
        found: &Finding,
        names: &str,
        now: u64,
    ) -> (Option<u64>, Option<String>) {
        let earlier = self.episodes.remove(&dev);
        let Some(trouble) = found.trouble.clone() else { return (None, None) };
        let mut episode = earlier.filter(|episode| episode.trouble == trouble).unwrap_or(Episode {
            trouble,
            began: now,
            seen: now,
            cause: None,
            next_log_read: now,
            wait: None,
        });
        // The kernel logs a failure a moment after it shows, so at first the log is read again and again.
        let is_log_due = (episode.next_log_read..episode.began + CAUSE_COMES_WITHIN).contains(&now);
        if episode.trouble.is_failure() && episode.cause.is_none() && is_log_due {
            (episode.cause, episode.next_log_read) =
                (cause::in_kernel_log(names), now + LOG_READ_PAUSE);
        }
        let same_wait = episode.wait.filter(|(waiter, _)| Some(*waiter) == found.waiter);
        (episode.wait, episode.seen) =
            (same_wait.or(found.waiter.map(|waiter| (waiter, now))), now);
        let waited = found.stuck_for.max(episode.wait.map(|(_, since)| now - since));
        (waited, self.episodes.entry(dev).or_insert(episode).cause.clone())
    }
}

/// From Linux 6.15, ext4 names its faults among its options. That helps where the probes are off.
fn fault_in_options(mount: &Mount) -> Option<Fault> {
    let has = |option: &[u8]| mount.has_super_option(option) == Some(true);
    has(b"shutdown").then_some(Fault::ShutDown).or(has(b"emergency_ro").then_some(Fault::ReadOnly))
}
