//! Reads the state of a block device without opening it. An exclusive open would also show whether it
//! is claimed, but could make another program's mount fail.

use mountscope_model::table::Dev;

use super::{
    layout::Layouts,
    reading::{Address, Reading},
    superblock_state::{BTRFS, Waiter},
    superblocks::Superblocks,
};

/// The `s_magic` of the kernel's own filesystem that has an inode for each block device.
const BDEVFS: u64 = 0x6264_6576;

#[derive(Clone, Copy)]
pub struct DeviceClaim {
    /// Whether something has it, or one of its partitions, exclusively, as a filesystem does.
    pub is_claimed: bool,
    pub is_open: bool,
}

/// The address of the device's `struct bdev_inode`.
pub fn find(
    device: Dev,
    superblocks: &mut Superblocks,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Address> {
    let layout = layouts.devices.get()?;
    let superblock = superblocks.permanent(BDEVFS, &layouts.core, reading)?;
    let inodes = reading.list(superblock.plus(layout.super_inodes), layout.inode_list)?;
    let numbers = reading.each(&inodes, layout.inode_device);
    let index = numbers.iter().position(|number| Dev::from_kernel(*number as u32) == device)?;
    Some(inodes[index].container(layout.wrapped_inode))
}

pub fn claim(device: Address, layouts: &Layouts, reading: &mut Reading<'_>) -> Option<DeviceClaim> {
    let layout = layouts.devices.get()?;
    Some(DeviceClaim {
        is_claimed: reading.int(device.plus(layout.holders)) != 0,
        is_open: reading.int(device.plus(layout.openers)) != 0,
    })
}

/// `device` must belong to the device mapper.
pub fn deferred_request(
    device: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Waiter> {
    let layout = layouts.devices.get()?;
    let mapper = layouts.device_mapper.get()?;
    let first = reading.follow(device, &[layout.disk, layout.disk_private, mapper.deferred]);
    (!first.is_null()).then_some(Waiter::new(first.0, 0))
}

/// Watches what can happen to a `struct block_device` without showing in its statistics: it can lose its size,
/// and the device mapper can suspend it.
pub fn watch(device: Address, layouts: &Layouts, reading: &mut Reading<'_>) {
    let Some(layout) = layouts.devices.get().filter(|_| !device.is_null()) else { return };
    if let Some(sectors) = layout.device_sectors {
        reading.watched(device.plus(sectors));
    }
    let disk = reading.pointer(device.plus(layout.device_disk));
    let is_mapped = reading.int(disk.plus(layout.disk_name)).to_le_bytes().starts_with(b"dm-");
    if is_mapped && let Some(mapper) = layouts.device_mapper.get() {
        let mapped = reading.pointer(disk.plus(layout.disk_private));
        reading.watched(mapped.plus(mapper.flags));
    }
}

/// The file behind a loop device.
#[derive(Clone, Copy)]
pub struct LoopFile {
    pub filesystem: Dev,
    /// Whether a write to it can need more space. btrfs needs that for every write.
    pub may_grow: bool,
}

/// `device` must be a loop device.
pub fn loop_file(
    device: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<LoopFile> {
    let devices = layouts.devices.get()?;
    let layout = layouts.loops.get()?;
    let inode = reading
        .follow(device, &[devices.disk, devices.disk_private, layout.file, layout.file_inode]);
    let superblock = reading.pointer(inode.plus(layout.inode_super));
    let is_sparse = reading.long(inode.plus(layout.sectors)).saturating_mul(512)
        < reading.long(inode.plus(layout.size));
    (!superblock.is_null()).then(|| LoopFile {
        filesystem: reading.dev(superblock.plus(layouts.core.super_dev)),
        may_grow: is_sparse || reading.long(superblock.plus(layouts.core.super_magic)) == BTRFS,
    })
}
