//! Finds a filesystem's `struct super_block` by its device number.
//!
//! The kernel has all superblocks on one list, oldest first. Walking it takes milliseconds on a node
//! with thousands, so their addresses are remembered, and checked before each use.

use std::time::Instant;

use foldhash::HashMap;
use mountscope_model::table::Dev;

use super::{
    layout::Core,
    reading::{Address, Reading},
};

/// The first filesystem that the kernel makes has this number, and lives for ever.
const OLDEST: Dev = Dev { major: 0, minor: 1 };

#[derive(Clone, Copy)]
struct Known {
    address: Address,
    magic: u64,
    /// Its place on the list.
    rank: usize,
}

#[derive(Default)]
pub struct Superblocks {
    known: HashMap<Dev, Known>,
    /// When the latest walk began.
    walked: Option<Instant>,
    /// Every filesystem that is now being looked for was there at this time. One that a later walk has not
    /// found has therefore gone, and needs no further walk.
    pub were_there_at: Option<Instant>,
}

impl Superblocks {
    pub fn find(&mut self, dev: Dev, core: &Core, reading: &mut Reading<'_>) -> Option<Address> {
        // A superblock that has been shut down has no root, and its memory may belong to another.
        let is_still_there = |known: &&Known| {
            reading.dev(known.address.plus(core.super_dev)) == dev
                && reading.follow(known.address, &[core.super_root, core.dentry_super])
                    == known.address
        };
        if let Some(known) = self.known.get(&dev).filter(is_still_there) {
            return Some(known.address);
        }
        if self.were_there_at.zip(self.walked).is_some_and(|(there, walked)| there <= walked) {
            return None;
        }
        self.walk(core, reading)?;
        self.known.get(&dev).map(|known| known.address)
    }

    pub fn with_magic(
        &mut self,
        magic: u64,
        core: &Core,
        reading: &mut Reading<'_>,
    ) -> Option<Vec<Dev>> {
        self.walk(core, reading)?;
        Some(
            self.known
                .iter()
                .filter(|(_, known)| known.magic == magic)
                .map(|(dev, _)| *dev)
                .collect(),
        )
    }

    /// Finds a filesystem of which the kernel has only one, and which it never unmounts.
    pub fn permanent(
        &mut self,
        magic: u64,
        core: &Core,
        reading: &mut Reading<'_>,
    ) -> Option<Address> {
        if self.known.is_empty() {
            self.walk(core, reading)?;
        }
        self.known.values().find(|known| known.magic == magic).map(|known| known.address)
    }

    pub fn ranks(&mut self, core: &Core, reading: &mut Reading<'_>) -> Option<HashMap<Dev, usize>> {
        // A new superblock can have the number and the address of an old one, so no rank is reused.
        self.walk(core, reading)?;
        Some(self.known.iter().map(|(dev, known)| (*dev, known.rank)).collect())
    }

    fn walk(&mut self, core: &Core, reading: &mut Reading<'_>) -> Option<()> {
        let began = Instant::now();
        // The list's head has no name here, so the walk goes round from our own root filesystem.
        let task = reading.own_task()?;
        let start = reading.follow(task, &[core.task_fs, core.fs_root, core.vfsmount_super]);
        let mut nodes = reading.list(start.plus(core.super_list), core.super_list)?;
        let is_whole = nodes.last().is_some_and(|last| {
            reading.pointer(last.plus(core.super_list)) == start.plus(core.super_list)
        });
        nodes.push(start);
        let roots: Vec<Address> =
            reading.each(&nodes, core.super_root).into_iter().map(Address).collect();
        // This leaves out the head, and the superblocks that are being set up or shut down.
        let mut owners = reading.each(&roots, core.dentry_super).into_iter();
        nodes.retain(|node| owners.next() == Some(node.0));
        let devs = reading.each(&nodes, core.super_dev);
        let devs: Vec<Dev> = devs.into_iter().map(|dev| Dev::from_kernel(dev as u32)).collect();
        let magics = reading.each(&nodes, core.super_magic);
        let oldest = devs.iter().position(|dev| *dev == OLDEST).unwrap_or(0);
        let known = |index: usize| Known {
            address: nodes[index],
            magic: magics[index],
            rank: (index + nodes.len() - oldest) % nodes.len(),
        };
        self.known = (0..nodes.len()).map(|index| (devs[index], known(index))).collect();
        // A walk that has lost its way, because a superblock was freed under it, proves nothing.
        self.walked = Some(began).filter(|_| is_whole);
        Some(())
    }
}
