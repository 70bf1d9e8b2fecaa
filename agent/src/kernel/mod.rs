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
mod signs;
mod superblocks;

use std::sync::Arc;

use foldhash::HashMap;
pub use mounts::{KernelMount, Whereabouts};
use parking_lot::Mutex;
pub use signs::{Fault, Signs, Waiter};

use self::{devices::Claim, layout::Layouts, reading::Reading, superblocks::Superblocks};
use crate::{
    probes::{KernelMemory, ProbeError},
    sys::btf::Btf,
    table::Dev,
};

/// Beyond this many filesystems, the addresses that were last read for each are forgotten.
const MOST_REMEMBERED: usize = 4096;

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
        let (superblocks, addresses) = Default::default();
        Ok(Self(Arc::new(Mutex::new(State {
            memory,
            layouts,
            superblocks,
            addresses,
            cpu_offsets,
        }))))
    }

    /// The signs of health of the filesystem with this device number.
    pub fn signs(&self, dev: Dev) -> Option<Signs> {
        let State { memory, layouts, superblocks, addresses, .. } = &mut *self.0.lock();
        if addresses.len() >= MOST_REMEMBERED {
            addresses.clear();
        }
        let mut reading = Reading::expecting(memory, addresses.remove(&dev).unwrap_or_default());
        let superblock = superblocks.find(dev, &layouts.core, &mut reading)?;
        let signs = signs::read(superblock, layouts, &mut reading);
        addresses.insert(dev, reading.finish()?);
        signs
    }

    /// Whether this tmpfs certainly has room for more data and more files.
    pub fn tmpfs_has_room(&self, dev: Dev) -> bool {
        let has_room = self.look(|layouts, superblocks, reading, _| {
            let superblock = superblocks.find(dev, &layouts.core, reading)?;
            signs::tmpfs_has_room(superblock, layouts, reading)
        });
        has_room == Some(true)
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
            Stacked::Btrfs => signs::BTRFS,
            Stacked::Overlay => signs::OVERLAY,
        };
        let candidates = self.look(|layouts, superblocks, reading, _| {
            superblocks.with_magic(magic, &layouts.core, reading)
        })?;
        let is_on = |signs: Signs| {
            signs
                .devices
                .iter()
                .chain(&signs.lower_layers)
                .chain(&signs.upper_layer)
                .any(|it| *it == dev)
        };
        Some(candidates.into_iter().filter(|it| self.signs(*it).is_some_and(is_on)).collect())
    }

    /// How a block device is held.
    pub fn claim_on(&self, device: Dev) -> Option<Claim> {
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
