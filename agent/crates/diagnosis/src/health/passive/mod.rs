//! The condition of a filesystem, as far as it shows without opening a mount or asking a server.
//!
//! The signs come from the kernel's memory, from sysfs and from the kernel's log. Nothing here can block or
//! disturb another program, so every verdict starts from them.

mod condition;
mod disk;
mod diskstats;
mod episodes;
mod kernel_log;
mod signs;

use std::{
    io,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

pub use condition::{Condition, Room, UnknownReason};
pub use diskstats::{DiskStats, in_diskstats};
use foldhash::HashMap;
use mountscope_bpf::kernel::{Kernel, SuperblockState};
use mountscope_model::{
    errors::one_line,
    features::Features,
    fstype::Driver,
    table::{Dev, Mount},
};
use mountscope_sys::{
    clock::{self, Monotonic},
    fusectl::FuseControl,
    procfs::Procfs,
};
use parking_lot::Mutex;

use self::{
    disk::{Disk, Progress},
    episodes::Episodes,
    kernel_log::FilesystemLogs,
    signs::{DiskLook, Signs},
};
use super::{Fault, Shortage};

/// What is remembered of a filesystem or a disk is dropped once nobody has asked for this long.
const FORGET_AFTER: Duration = Duration::from_secs(10);
/// The monitor reads /proc/diskstats for its counters just before it polls the disks, and one read serves both.
const SHARED_FOR: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct PassiveChecks {
    kernel: Option<Kernel>,
    progress: super::Progress,
    /// The value of `--stuck-after`.
    stuck_after: Duration,
    memory: Arc<Mutex<Memory>>,
    /// Opening fusectl could load the FUSE module, so it is not tried until it is needed.
    fusectl: Arc<OnceLock<Option<FuseControl>>>,
    features: Features,
}

/// What earlier looks have found. A stall can only be told by comparing two.
#[derive(Default)]
struct Memory {
    disks: HashMap<Dev, Disk>,
    episodes: Episodes,
    logs: FilesystemLogs,
    diskstats: Option<(Instant, Arc<str>)>,
    next_clean_up: Monotonic,
}

impl PassiveChecks {
    pub fn new(
        kernel: Option<Kernel>,
        progress: super::Progress,
        stuck_after: Duration,
        features: Features,
    ) -> Self {
        Self {
            kernel,
            progress,
            stuck_after,
            memory: Arc::default(),
            fusectl: Arc::default(),
            features,
        }
    }

    /// The same, for many filesystems that were all mounted by this time. See [`Kernel::as_of`].
    pub fn as_of(&self, time: Instant) -> Self {
        Self { kernel: self.kernel.as_ref().map(|kernel| kernel.as_of(time)), ..self.clone() }
    }

    /// The condition of a mount's filesystem. An overlay has few faults of its own, but shares those of its layers.
    pub fn condition(&self, mount: &Mount) -> Condition {
        let own = self.own_condition(mount.dev, Some(mount));
        let Some(state) = own.superblock_state.as_ref().filter(|_| mount.is_overlay()) else {
            return own;
        };
        let upper = state.upper_layer.map(|dev| self.own_condition(dev, None));
        // A lower layer is never written to.
        let lower =
            state.lower_layers.iter().map(|dev| self.own_condition(*dev, None)).map(|mut layer| {
                layer.fault.take_if(|fault| fault.stops_only_writes());
                layer
            });
        let room = upper
            .as_ref()
            .filter(|_| own.room != Room::Unknown)
            .map_or(own.room, |upper| upper.room);
        match signs::worst_of(upper.into_iter().chain(lower)) {
            Some(layer) => Condition { superblock_state: own.superblock_state, room, ..layer },
            None => Condition { room, ..own },
        }
    }

    /// The condition of one filesystem, without that of its layers. `mount` is one of its mounts, if any is at hand.
    pub fn own_condition(&self, dev: Dev, mount: Option<&Mount>) -> Condition {
        let state = self.kernel.as_ref().and_then(|kernel| kernel.superblock_state(dev));
        if state.is_none() && self.kernel.is_some() {
            // Its device may have been detached after its unmount, which is no fault.
            return Condition {
                dev,
                unknown_reason: Some(UnknownReason::NotFound),
                ..Condition::default()
            };
        }
        let fs_type = mount.map(Mount::fs_type).or(state.as_ref().and_then(|state| state.fs_type));
        let driver = fs_type.map_or(Driver::Other, |fs_type| fs_type.driver);
        let now = clock::monotonic();
        let memory = &mut *self.memory.lock();
        memory.clean_up(now);
        let members = state.as_ref().map(|state| state.devices.clone()).unwrap_or_default();
        let disks = if dev.major == 0 { members } else { vec![dev] };
        let looks = disks.iter().map(|device| self.look_at_disk(*device, now, memory));
        let local = mount.filter(|mount| mount.is_on_disk() || mount.is_overlay());
        let timeout = self.progress.timeout_of_disk(dev, self.stuck_after);
        let found = Signs::of_disks(looks, timeout).with_superblock(state.as_ref(), local);

        let names: Vec<&str> =
            disks.iter().filter_map(|device| Some(&*memory.disks.get(device)?.name)).collect();
        let has_failed = found.fault.as_ref().is_some_and(Fault::is_failure);
        let has_new_errors = state.as_ref().is_some_and(|state| state.has_new_errors);
        let logs_damage = matches!(driver, Driver::Btrfs | Driver::Xfs);
        if has_failed || has_new_errors || logs_damage {
            memory.logs.catch_up();
        }
        let damage = names
            .iter()
            .find_map(|name| memory.logs.damage(name))
            .filter(|_| logs_damage && !has_failed);
        let cause = names
            .iter()
            .find_map(
                |name| if has_failed { memory.logs.cause(name) } else { memory.logs.error(name) },
            )
            .filter(|_| has_failed || has_new_errors);
        let waiting_requests = state.as_ref().and_then(|state| state.waiting_requests);
        // The superblock overrules the mount, whose device number may have gone to another filesystem by now.
        let current_type = state.as_ref().map_or(fs_type, |state| state.fs_type);
        let is_fuse = current_type.is_some_and(|fs_type| fs_type.driver == Driver::Fuse);
        Condition {
            dev,
            fs_type,
            device: names.first().map(|name| format!("/dev/{name}")),
            lasting_path: disks
                .first()
                .filter(|_| has_failed || has_new_errors || damage.is_some())
                .and_then(|device| memory.disks.get(device)?.lasting_path()),
            is_damaged: !has_failed && (has_new_errors || damage.is_some()),
            logged: damage.or(cause).cloned(),
            room: state.as_ref().map_or(Room::Unknown, |state| self.room(state)),
            waiting_since: memory.episodes.follow(dev, &found, now),
            waiting_requests: waiting_requests.or_else(|| is_fuse.then(|| self.in_fusectl(dev))?),
            fault: found.fault,
            unknown_reason: found.unknown_reason,
            superblock_state: state,
            disks,
        }
    }

    /// Every block device, each with whether it needs a look: it has requests in flight, or the kernel has logged
    /// something of it. One read serves all disks, where a look costs several for each.
    pub fn disk_activity(&self, procfs: &Procfs) -> Option<HashMap<Dev, bool>> {
        let have_news = self.memory.lock().logs.take_news();
        let text = self.diskstats(procfs, SHARED_FOR)?;
        let activity =
            |disk: DiskStats<'_>| (disk.dev, disk.is_busy() || have_news.contains(disk.name));
        Some(in_diskstats(&text).map(activity).collect())
    }

    /// What the kernel has logged of a device or of a type of filesystem while a mount was being tried.
    pub fn logged_between(
        &self,
        started: Monotonic,
        ended: Monotonic,
        device: Option<&str>,
        fstype: Option<&str>,
    ) -> Vec<String> {
        const SLACK: Duration = Duration::from_millis(50);
        let now = clock::monotonic();
        let log_now =
            self.kernel.as_ref().and_then(Kernel::log_clock).unwrap_or(now - Monotonic::ZERO);
        let period = log_now.saturating_sub(now - started + SLACK)
            ..=log_now.saturating_sub(now - ended) + SLACK;
        let logs = &mut self.memory.lock().logs;
        logs.catch_up();
        logs.between(period, device, fstype)
    }

    /// The text of /proc/diskstats, from a read that is no older than `max_age`.
    pub fn diskstats(&self, procfs: &Procfs, max_age: Duration) -> Option<Arc<str>> {
        let latest = &mut self.memory.lock().diskstats;
        if latest.as_ref().is_none_or(|(read, _)| read.elapsed() >= max_age) {
            *latest = Some((Instant::now(), procfs.line("diskstats").ok()?.into()));
        }
        latest.as_ref().map(|(_, text)| text.clone())
    }

    fn room(&self, state: &SuperblockState) -> Room {
        if let Some(upper) = state.upper_layer {
            // The upper layer answers for the overlay, unless a quota may apply to its directory alone.
            let upper = self.kernel.as_ref().and_then(|kernel| kernel.superblock_state(upper));
            let is_known =
                upper.is_some_and(|upper| upper.space.is_some() && !upper.has_project_quotas);
            return if is_known { Room::Enough } else { Room::Unknown };
        }
        match state.space.zip(state.fs_type) {
            Some((space, fs_type)) => {
                Shortage::of(&space, fs_type).map_or(Room::Enough, Room::Lacking)
            }
            None if state.is_read_only => Room::Enough,
            None => Room::Unknown,
        }
    }

    fn look_at_disk(&self, device: Dev, now: Monotonic, memory: &mut Memory) -> DiskLook {
        let disk = memory.disks.entry(device).or_insert_with(|| Disk::new(device));
        let progress = disk.look(now);
        let kernel = self.kernel.as_ref().filter(|_| matches!(progress, Progress::Suspended(_)));
        DiskLook {
            progress,
            stuck_since: disk.waiting_since(),
            deferred: kernel.and_then(|kernel| kernel.deferred_request(device)),
        }
    }

    /// How many requests wait for a FUSE server, for when the kernel's memory cannot be read.
    fn in_fusectl(&self, dev: Dev) -> Option<u32> {
        let report = |error: &io::Error| {
            self.features.off(
                "fuse",
                format!("cannot open fusectl: {}", one_line(error)),
                remedy_for(error),
            );
        };
        let open = || FuseControl::open().inspect_err(report).ok();
        self.fusectl.get_or_init(open).as_ref()?.waiting(dev.major, dev.minor)
    }
}

fn remedy_for(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied if rustix::process::geteuid().is_root() => {
            "give the daemon CAP_SYS_ADMIN, outside any user namespace, as a privileged container does"
        }
        io::ErrorKind::PermissionDenied => "run as root",
        _ => "use Linux 5.2 or later, with the filesystem type fusectl",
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
