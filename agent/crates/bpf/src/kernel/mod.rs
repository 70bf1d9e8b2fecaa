//! Facts that the kernel shows nowhere but in its own structs: whether a filesystem is frozen or has
//! shut down, how many references a mount has, and whether a device is claimed.
//!
//! They are read from the kernel's memory. That opens no mount and takes no lock, so it is safe on a
//! sick node and on the event loop. An answer is `None` if this kernel's structs are not as expected,
//! or if they changed while they were being read. Nobody may take that for good news.

mod devices;
mod layout;
mod mounts;
mod reading;
mod superblock_state;
mod superblocks;
mod writes;

use std::sync::Arc;

use foldhash::HashMap;
pub use mounts::{KernelMount, Whereabouts};
use mountscope_model::table::Dev;
use mountscope_sys::btf::Btf;
use parking_lot::Mutex;
pub use superblock_state::{SuperblockFault, SuperblockState, Waiter};
pub use writes::{NfsTransport, Writes};

use self::{devices::DeviceClaim, layout::Layouts, reading::Reading, superblocks::Superblocks};
use crate::probes::{ProbeError, memory::KernelMemory};

/// Beyond this many filesystems, the addresses that were last read for each are forgotten.
const MAX_REMEMBERED: usize = 4096;

#[derive(Clone)]
pub struct Kernel(Arc<Mutex<State>>);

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
        Ok(Self(Arc::new(Mutex::new(State {
            memory,
            layouts,
            superblocks,
            addresses,
            cpu_offsets,
        }))))
    }

    /// The state of the superblock of the filesystem with this device number.
    pub fn superblock_state(&self, dev: Dev) -> Option<SuperblockState> {
        let State { memory, layouts, superblocks, addresses, .. } = &mut *self.0.lock();
        if addresses.len() >= MAX_REMEMBERED {
            addresses.clear();
        }
        let mut reading = Reading::expecting(memory, addresses.remove(&dev).unwrap_or_default());
        let superblock = superblocks.find(dev, &layouts.core, &mut reading)?;
        let superblock_state = superblock_state::read(superblock, layouts, &mut reading);
        addresses.insert(dev, reading.finish()?);
        superblock_state
    }

    /// Whether this tmpfs certainly has room for more data and more files.
    pub fn tmpfs_has_room(&self, dev: Dev) -> bool {
        let has_room = self.look(|layouts, superblocks, reading, _| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            superblock_state::tmpfs_has_room(superblock, layouts, reading)
        });
        has_room == Some(true)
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
        let State { memory, layouts, superblocks, cpu_offsets, .. } = &mut *self.0.lock();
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
