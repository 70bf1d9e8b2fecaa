//! Facts that the kernel shows nowhere but in its own structs: whether a filesystem is frozen or has
//! shut down, how many references a mount has, and whether a device is claimed.
//!
//! They are read from the kernel's memory. That opens no mount and takes no lock, so it is safe on a
//! sick node and on the event loop. An answer is `None` if this kernel's structs are not as expected,
//! or if they changed while they were being read. Nobody may take that for good news.

mod ceph;
mod devices;
mod layout;
mod mounts;
mod namespaces;
mod projects;
mod reading;
mod space;
mod superblock_state;
mod superblocks;
mod traffic;
mod waits;
mod writes;

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub use ceph::CephState;
pub use devices::LoopFile;
use foldhash::{HashMap, HashSet};
pub use mounts::{KernelMount, Whereabouts};
use mountscope_model::{fstype::Class, space::Space, table::Dev};
use mountscope_sys::btf::Btf;
pub use namespaces::NamespaceState;
use parking_lot::{Mutex, MutexGuard};
pub use reading::Watch;
pub use superblock_state::{SuperblockFault, SuperblockState, Waiter};
pub use traffic::Counts;
pub use waits::{Activity, Basis, Place, Scan, Wait, WaitFinder};
pub use writes::{NfsTransport, Writes};

use self::{
    devices::DeviceClaim, layout::Layouts, reading::Reading, space::Precision,
    superblocks::Superblocks,
};
use crate::probes::{ProbeError, memory::KernelMemory};

/// Beyond this many filesystems, the addresses that were last read for each are forgotten.
const MAX_REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Kernel {
    state: Arc<Mutex<State>>,
    /// See [`Self::as_of`].
    were_there_at: Option<Instant>,
}

struct State {
    memory: KernelMemory,
    layouts: Layouts,
    superblocks: Superblocks,
    /// The addresses that the latest look at each filesystem has read. The next look fetches them all
    /// with one syscall.
    addresses: HashMap<Dev, Vec<u64>>,
    /// Empty if the kernel will not tell them.
    cpu_offsets: Vec<u64>,
}

impl Kernel {
    pub fn new(mut memory: KernelMemory, btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let layouts = Layouts::new(btf)?;
        let cpu_offsets = memory.cpu_offsets(layouts.core.array_pointers).unwrap_or_default();
        let superblocks = Superblocks::default();
        let addresses = HashMap::default();
        let state = State { memory, layouts, superblocks, addresses, cpu_offsets };
        Ok(Self { state: Arc::new(Mutex::new(state)), were_there_at: None })
    }

    /// A reader for asking about many filesystems that were all mounted by this time. It searches the kernel's list
    /// of superblocks once at most, however many of them have gone.
    pub fn as_of(&self, time: Instant) -> Self {
        Self { state: self.state.clone(), were_there_at: Some(time) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.superblocks.were_there_at = self.were_there_at;
        state
    }

    /// The state of the superblock of the filesystem with this device number.
    pub fn superblock_state(&self, dev: Dev) -> Option<SuperblockState> {
        let State { memory, layouts, superblocks, addresses, cpu_offsets } = &mut *self.lock();
        if addresses.len() >= MAX_REMEMBERED {
            addresses.clear();
        }
        let mut reading = Reading::expecting(memory, addresses.remove(&dev).unwrap_or_default());
        let superblock = superblocks.find(dev, &layouts.core, &mut reading)?;
        let state = superblock_state::read(
            superblock,
            layouts,
            cpu_offsets,
            Precision::CommonSum,
            &mut reading,
        );
        let used = reading.finish()?;
        // There can be thousands in memory, and few of them are ever looked at again.
        if state.as_ref()?.fs_type.is_none_or(|fs_type| fs_type.class != Class::Memory) {
            addresses.insert(dev, used);
        }
        state
    }

    /// What `statfs` would say of a local filesystem. The figures in its state are exact only once little is left.
    pub fn space(&self, dev: Dev) -> Option<Space> {
        self.look(|layouts, superblocks, reading, cpu_offsets| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            superblock_state::read(superblock, layouts, cpu_offsets, Precision::EveryCpu, reading)?
                .space
        })
    }

    /// Whether anything has changed under each of these watches.
    pub fn have_changed(&self, watches: &[&Watch]) -> Vec<bool> {
        let addresses: Vec<u64> =
            watches.iter().flat_map(|watch| &watch.0).map(|(address, _)| *address).collect();
        let mut words = self.lock().memory.read(&addresses).unwrap_or_default().into_iter();
        let has_changed = |watch: &&Watch| {
            watch.0.iter().filter(|(_, word)| words.next() != Some(*word)).count() > 0
        };
        watches.iter().map(has_changed).collect()
    }

    /// When this filesystem was made, if it is a tmpfs.
    pub fn tmpfs_birth(&self, dev: Dev) -> Option<SystemTime> {
        self.look(|layouts, superblocks, reading, _| {
            superblock_state::tmpfs_birth(
                superblocks.find(dev, &layouts.core, reading)?,
                layouts,
                reading,
            )
        })
    }

    /// The mount namespaces that have a process, by their inodes.
    pub fn mount_namespaces(&self) -> Option<HashMap<u32, NamespaceState>> {
        self.look(|layouts, _, reading, _| namespaces::of_processes(layouts, reading))
    }

    /// The project of each mount of a filesystem that has one, by the mount's id.
    pub fn projects(&self, dev: Dev) -> Option<HashMap<u32, u32>> {
        self.look(|layouts, superblocks, reading, _| {
            projects::of_mounts(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
        })
    }

    /// The address of the root of each mount of a filesystem, by the mount's id.
    pub fn roots(&self, dev: Dev) -> Option<HashMap<u32, u64>> {
        self.look(|layouts, superblocks, reading, _| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            let (ids, roots) = mounts::ids_and_roots(superblock, layouts, reading)?;
            Some(ids.into_iter().zip(roots.into_iter().map(|root| root.0)).collect())
        })
    }

    /// The ids of those mounts of a filesystem, in any namespace, whose source has been deleted.
    pub fn mounts_of_deleted(&self, dev: Dev) -> Option<Vec<u32>> {
        self.look(|layouts, superblocks, reading, _| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            let (ids, roots) = mounts::ids_and_roots(superblock, layouts, reading)?;
            let are_deleted = mounts::are_deleted(&roots, &layouts.core, reading);
            Some(
                ids.into_iter()
                    .zip(are_deleted)
                    .filter_map(|(id, is_deleted)| is_deleted.then_some(id))
                    .collect(),
            )
        })
    }

    /// Whether the mount `id` of a filesystem is idle, and will go by itself if it stays so.
    pub fn is_expiring(&self, dev: Dev, id: u32, is_under_automounter: bool) -> Option<bool> {
        self.look(|layouts, superblocks, reading, cpu_offsets| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            mounts::is_expiring(superblock, id, is_under_automounter, cpu_offsets, layouts, reading)
        })
    }

    /// The writes that a filesystem with a server has not got rid of yet.
    pub fn writes(&self, dev: Dev) -> Option<Writes> {
        let read = || {
            self.look(|layouts, superblocks, reading, _| {
                writes::read(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
            })
        };
        // An inode that moves between two of the kernel's lists can escape one look.
        read().and_then(|first| if first.are_unflushed() { Some(first) } else { read() })
    }

    /// This is `None` also for a filesystem that is not NFS, or has gone.
    pub fn nfs_transport(&self, dev: Dev) -> Option<NfsTransport> {
        self.look(|layouts, superblocks, reading, _| {
            writes::nfs_transport(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
        })
    }

    /// What an NFS filesystem's requests have added up to, as in /proc/self/mountstats. `before` saves reading
    /// the rest if no request has ended since.
    pub fn nfs_counts(&self, dev: Dev, before: Option<Counts>) -> Option<Counts> {
        self.look(|layouts, superblocks, reading, _| {
            traffic::of_nfs(
                superblocks.find(dev, &layouts.core, reading)?,
                before,
                layouts,
                reading,
            )
        })
    }

    /// A number that changes whenever an NFS or an SMB filesystem's server has sent something.
    pub fn latest_reply(&self, dev: Dev) -> Option<u64> {
        let of_smb = || {
            let connection = self.superblock_state(dev)?.connection?;
            connection.is_up.then_some(connection.last_reply)
        };
        self.nfs_transport(dev).map(|transport| transport.replies).or_else(of_smb)
    }

    /// The offsets that the probes on FUSE requests need, in the order of their slots.
    pub(crate) fn fuse_request_offsets(&self) -> Option<[u64; 5]> {
        let state = self.lock();
        let layout = state.layouts.fuse_request.get()?;
        Some([
            layout.owner,
            layout.owner_connection,
            layout.connection_dev,
            layout.header,
            layout.reply_header,
        ])
    }

    /// The same for the probes on FUSE servers.
    pub(crate) fn fuse_device_offsets(&self) -> Option<[u64; 3]> {
        let state = self.lock();
        let layout = state.layouts.fuse_device.get()?;
        Some([layout.owner, layout.owner_connection.unwrap_or(u64::MAX), layout.connection_dev])
    }

    /// The inodes of the network namespaces that have a process.
    pub fn networks_in_use(&self) -> Option<HashSet<u32>> {
        self.look(|layouts, _, reading, _| namespaces::networks_in_use(layouts, reading))
    }

    /// The inode of the network namespace in which an NFS or an SMB filesystem was mounted.
    pub fn network_of(&self, dev: Dev) -> Option<u32> {
        self.look(|layouts, superblocks, reading, _| {
            namespaces::network_of(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
        })
    }

    /// This is `None` also for a filesystem that is not CephFS.
    pub fn ceph_of_filesystem(&self, dev: Dev) -> Option<CephState> {
        self.look(|layouts, superblocks, reading, _| {
            ceph::of_filesystem(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
        })
    }

    /// `device` must be a whole RBD image.
    pub fn ceph_of_image(&self, device: Dev) -> Option<CephState> {
        self.look(|layouts, superblocks, reading, _| {
            ceph::of_image(devices::find(device, superblocks, layouts, reading)?, layouts, reading)
        })
    }

    /// `device` must be a whole loop device.
    pub fn loop_file(&self, device: Dev) -> Option<LoopFile> {
        self.look(|layouts, superblocks, reading, _| {
            devices::loop_file(
                devices::find(device, superblocks, layouts, reading)?,
                layouts,
                reading,
            )
        })
    }

    /// The time on the clock that stamps the kernel's log, which drifts away from all the clocks that we can ask for.
    pub fn log_clock(&self) -> Option<Duration> {
        self.look(|layouts, _, reading, _| waits::clock::now(layouts, reading))
            .map(Duration::from_nanos)
    }

    /// Every NFS filesystem that is alive, with or without a mount.
    pub fn nfs_filesystems(&self) -> Option<Vec<Dev>> {
        self.look(|layouts, superblocks, reading, _| {
            superblocks.with_magic(writes::NFS, &layouts.core, reading)
        })
    }

    /// Numbers all filesystems in the order in which they were mounted.
    pub fn ranks(&self) -> Option<HashMap<Dev, usize>> {
        self.look(|layouts, superblocks, reading, _| superblocks.ranks(&layouts.core, reading))
    }

    /// Every mount of a filesystem, in any namespace or in none.
    pub fn mounts_of(&self, dev: Dev) -> Option<Vec<KernelMount>> {
        self.look(|layouts, superblocks, reading, _| {
            mounts::of(superblocks.find(dev, &layouts.core, reading)?, layouts, reading)
        })
    }

    /// The id of the mount `id` of a filesystem, and those of the copies that its unmount would take
    /// along by propagation. Each comes with whether something is using it at this instant.
    pub fn unmount_would_meet(&self, dev: Dev, id: u32) -> Option<Vec<(u32, bool)>> {
        self.look(|layouts, superblocks, reading, cpu_offsets| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            mounts::met_by_unmount(superblock, id, cpu_offsets, layouts, reading)
        })
    }

    /// The filesystems that keep something on this one or on this device: an overlay that has a layer
    /// there, or a btrfs that has the device as a member.
    pub fn filesystems_on(&self, dev: Dev, kind: Stacked) -> Option<Vec<Dev>> {
        let magic = match kind {
            Stacked::Btrfs => superblock_state::BTRFS,
            Stacked::Overlay => superblock_state::OVERLAY,
        };
        let candidates = self.look(|layouts, superblocks, reading, _| {
            superblocks.with_magic(magic, &layouts.core, reading)
        })?;
        let is_on = |superblock_state: SuperblockState| {
            superblock_state
                .devices
                .iter()
                .chain(&superblock_state.lower_layers)
                .chain(&superblock_state.upper_layer)
                .any(|other| *other == dev)
        };
        Some(
            candidates
                .into_iter()
                .filter(|candidate| self.superblock_state(*candidate).is_some_and(is_on))
                .collect(),
        )
    }

    /// How a block device is held.
    pub fn claim_on(&self, device: Dev) -> Option<DeviceClaim> {
        self.look(|layouts, superblocks, reading, _| {
            devices::claim(devices::find(device, superblocks, layouts, reading)?, layouts, reading)
        })
    }

    /// The first request that a suspended device of the device mapper is holding back, if there is any.
    pub fn deferred_request(&self, device: Dev) -> Option<Waiter> {
        self.look(|layouts, superblocks, reading, _| {
            let device = devices::find(device, superblocks, layouts, reading)?;
            devices::deferred_request(device, layouts, reading)
        })
    }

    fn look<T>(
        &self,
        at: impl FnOnce(&Layouts, &mut Superblocks, &mut Reading<'_>, &[u64]) -> Option<T>,
    ) -> Option<T> {
        let State { memory, layouts, superblocks, cpu_offsets, .. } = &mut *self.lock();
        let mut reading = Reading::expecting(memory, Vec::new());
        let found = at(layouts, superblocks, &mut reading, cpu_offsets);
        reading.finish().and(found)
    }
}

/// A kind of filesystem whose own device number does not say where it keeps its data.
#[derive(Clone, Copy)]
pub enum Stacked {
    Btrfs,
    Overlay,
}
