//! Works out what `statfs` would say of a tmpfs, an ext4, an XFS or a btrfs, from the filesystem's own counters.
//!
//! The syscall needs a mount to be held. An unmount at that moment would fail, or would return while the
//! disk is still claimed. Each function here follows its filesystem's `statfs` in the kernel.

use mountscope_model::space::{Space, Usage};

use super::{
    layout::Layouts,
    reading::{Address, Reading},
    superblock_state::{BTRFS, EXT4, TMPFS, XFS},
};

const MIB: u64 = 1 << 20;
/// The counts of a disk are made exact while it may have fewer blocks left than this.
const FEW_BLOCKS: u64 = 4096;

/// A `percpu_counter` has a common sum, and each CPU keeps up to one batch of changes to itself.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Precision {
    CommonSum,
    EveryCpu,
}

pub struct Counters<'a, 'b> {
    pub layouts: &'a Layouts,
    pub cpu_offsets: &'a [u64],
    pub reading: &'a mut Reading<'b>,
    pub block_bytes: u64,
    /// What is wanted even while there is plenty of room.
    pub precision: Precision,
}

impl Counters<'_, '_> {
    /// `info` is the filesystem's private struct, and `members` are the devices of a btrfs.
    pub fn space(&mut self, magic: u64, info: Address, members: &[Address]) -> Option<Space> {
        let cpus = mountscope_sys::cpus_online();
        let usual_error = cpus * (2 * cpus).max(32);
        type Read<T> = fn(&mut T, Address, Precision) -> Option<Space>;
        let (read, few_blocks, few_inodes): (Read<Self>, u64, u64) = match magic {
            _ if info.is_null() => return None,
            TMPFS => (Self::tmpfs, usual_error, 0),
            EXT4 => (Self::ext4, FEW_BLOCKS + 2 * usual_error, usual_error),
            XFS => (Self::xfs, FEW_BLOCKS + cpus * 1024, cpus * 128 + usual_error),
            BTRFS => return self.btrfs(info, members),
            _ => return None,
        };
        let rough = read(self, info, Precision::CommonSum)?;
        let is_near = |usage: Usage, few: u64| usage.total != 0 && usage.available <= few;
        let is_wanted_exact = self.precision == Precision::EveryCpu && !self.cpu_offsets.is_empty();
        if is_wanted_exact
            || is_near(rough.bytes, few_blocks * self.block_bytes)
            || is_near(rough.inodes, few_inodes)
        {
            return read(self, info, Precision::EveryCpu);
        }
        Some(rough)
    }

    fn counter(&mut self, counter: Address, precision: Precision) -> Option<u64> {
        let core = &self.layouts.core;
        let mut sum = self.reading.watched(counter.plus(core.counter_sum)).cast_signed();
        // A kernel for one CPU has no parts.
        if let Some(parts) = core.counter_parts.filter(|_| precision == Precision::EveryCpu) {
            if self.cpu_offsets.is_empty() {
                return None;
            }
            let parts = self.reading.pointer(counter.plus(parts));
            for cpu in self.cpu_offsets {
                sum = sum.wrapping_add((self.reading.watched(parts.plus(*cpu)) as i32).into());
            }
        }
        Some(sum.max(0).cast_unsigned())
    }

    fn of(&self, bytes: Usage, inodes: Usage) -> Option<Space> {
        Some(Space { block_bytes: self.block_bytes, is_blank: false, bytes, inodes })
    }

    fn tmpfs(&mut self, info: Address, precision: Precision) -> Option<Space> {
        /// What one file takes of `free_ispace`. Older kernels count it as one.
        const INODE_BYTES: u64 = 1024;

        let layout = self.layouts.tmpfs.get()?;
        let blocks = self.reading.watched(info.plus(layout.max_blocks));
        let free = blocks.saturating_sub(self.counter(info.plus(layout.used_blocks), precision)?);
        let inodes = self.reading.long(info.plus(layout.max_inodes));
        let unit = if layout.free_inode_bytes.is_some() { INODE_BYTES } else { 1 };
        let free_inodes = (self.reading.watched(info.plus(layout.free_inodes)) / unit).min(inodes);
        self.of(
            Usage::of(self.block_bytes, blocks, free, free),
            Usage::of(1, inodes, free_inodes, free_inodes),
        )
    }

    fn ext4(&mut self, info: Address, precision: Precision) -> Option<Space> {
        let layout = self.layouts.ext4_space.get()?;
        let free_clusters = self.counter(info.plus(layout.free_clusters), precision)?;
        let dirty_clusters = self.counter(info.plus(layout.dirty_clusters), precision)?;
        let free_inodes = self.counter(info.plus(layout.free_inodes), precision)?;
        let reading = &mut *self.reading;
        let on_disk = reading.pointer(info.plus(layout.on_disk));
        let mut halves = |low: u64, high: u64| {
            u64::from(reading.watched(on_disk.plus(low)) as u32)
                | u64::from(reading.int(on_disk.plus(high))) << 32
        };
        let blocks = halves(layout.blocks, layout.blocks_high);
        let for_root = halves(layout.root_blocks, layout.root_blocks_high);
        let cluster_bits = reading.int(info.plus(layout.cluster_bits));
        let overhead = reading.long(info.plus(layout.overhead)).checked_shl(cluster_bits)?;
        let for_itself = reading.long(info.plus(layout.reserved_clusters)) << cluster_bits;
        let inodes = reading.int(on_disk.plus(layout.inodes)).into();
        let free = free_clusters.saturating_sub(dirty_clusters) << cluster_bits;
        let available = free.saturating_sub(for_root).saturating_sub(for_itself);
        self.of(
            Usage::of(self.block_bytes, blocks.saturating_sub(overhead), free, available),
            Usage::of(1, inodes, free_inodes, free_inodes),
        )
    }

    fn xfs(&mut self, mount: Address, precision: Precision) -> Option<Space> {
        let layout = self.layouts.xfs_space.get()?;
        let free = self.counter(mount.plus(layout.free_blocks), precision)?;
        let made_inodes = self.counter(mount.plus(layout.inodes), precision)?;
        let used_inodes =
            made_inodes.saturating_sub(self.counter(mount.plus(layout.free_inodes), precision)?);
        let reading = &mut *self.reading;
        let has_log = reading.long(mount.plus(layout.log_start)) != 0;
        let log = if has_log { reading.int(mount.plus(layout.log_blocks)) } else { 0 };
        let blocks = reading.watched(mount.plus(layout.blocks)).saturating_sub(log.into());
        let free = free
            .saturating_sub(reading.int(mount.plus(layout.set_aside)).into())
            .saturating_sub(reading.long(mount.plus(layout.tree_blocks)));
        // XFS makes inodes out of free blocks as it needs them, up to a limit.
        let possible =
            free.saturating_mul(reading.short(mount.plus(layout.inodes_in_block)).into());
        let limit =
            Some(reading.watched(mount.plus(layout.max_inodes))).filter(|limit| *limit != 0);
        let inodes =
            made_inodes.saturating_add(possible).min(limit.unwrap_or(u64::MAX)).max(made_inodes);
        let free_inodes = inodes - used_inodes;
        self.of(
            Usage::of(self.block_bytes, blocks, free, free),
            Usage::of(1, inodes, free_inodes, free_inodes),
        )
    }

    /// What several devices can still take depends on their profile and on how they are filled, so only a btrfs
    /// on one device is read.
    fn btrfs(&mut self, info: Address, members: &[Address]) -> Option<Space> {
        const DATA: u64 = 1;
        const METADATA: u64 = 4;

        let [device] = members else { return None };
        let layout = self.layouts.btrfs_space.get()?;
        let reading = &mut *self.reading;
        let size = reading.watched(device.plus(layout.device_total));
        // The first MiB of a device is never used, and neither is a rest of less than that.
        let allocated = reading.watched(device.plus(layout.device_used));
        let unallocated = size.saturating_sub(allocated).saturating_sub(MIB) / MIB * MIB;
        let reserve = reading.long(info.plus(layout.reserve));
        let mut copies = 1;
        let mut available = 0;
        let mut used_on_disk = 0u64;
        let mut lacks_metadata = false;
        for space in reading.list(info.plus(layout.spaces), layout.link)? {
            let flags = reading.long(space.plus(layout.flags));
            let [total, used, read_only, disk_total, disk_used] =
                [layout.total, layout.used, layout.read_only, layout.disk_total, layout.disk_used]
                    .map(|member| reading.watched(space.plus(member)));
            used_on_disk = used_on_disk.saturating_add(disk_used);
            let free = total.saturating_sub(used).saturating_sub(read_only);
            if flags & DATA != 0 {
                copies = disk_total.checked_div(total).unwrap_or(1).max(1);
                available = free.saturating_add(unallocated / copies);
            } else if flags & METADATA != 0 {
                lacks_metadata = unallocated < 2 * MIB && free < reserve.saturating_add(2 * MIB);
            }
        }
        let available = if lacks_metadata { 0 } else { available };
        self.of(
            Usage {
                total: size / copies,
                used: (used_on_disk / copies).saturating_add(reserve),
                available,
            },
            Usage::default(),
        )
    }
}
