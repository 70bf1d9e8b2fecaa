//! Reads the mounts of one superblock, and the counts of references that decide whether an unmount
//! fails with EBUSY.

use super::{
    layout::{Core, Layouts, Mounts},
    reading::{Address, Reading},
};

/// `MNT_NS_INTERNAL`, which is `ERR_PTR(-EINVAL)`.
const INTERNAL: u64 = (-libc::EINVAL as i64).cast_unsigned();
/// A chain of slaves is followed this far up.
const MAX_MASTERS: usize = 64;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Whereabouts {
    /// In the mount namespace with this inode. A mount that was never attached has one to itself.
    Namespace(u32),
    /// It has been unmounted lazily, and something still uses it.
    Detached,
    /// The kernel has made it for itself, as for a layer of an overlay.
    Internal,
}

#[derive(Clone, Copy)]
pub struct KernelMount {
    pub id: u32,
    pub whereabouts: Whereabouts,
}

fn addresses(
    superblock: Address,
    layout: &Mounts,
    reading: &mut Reading<'_>,
) -> Option<Vec<Address>> {
    let head = superblock.plus(layout.super_mounts);
    match (layout.list_member, layout.next) {
        (Some(member), _) => reading.list(head, member),
        // The head is treated as the link of a mount that comes before the first.
        (None, Some(next)) => reading.chain(head.container(next), next),
        (None, None) => None,
    }
}

pub fn of(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Vec<KernelMount>> {
    let layout = layouts.mounts.get()?;
    let mounts = addresses(superblock, layout, reading)?;
    let ids = reading.each(&mounts, layout.id);
    let namespaces = reading.each(&mounts, layout.namespace);
    let inodes = reading.all(namespaces.iter().map(|ns| Address(*ns).plus(layout.namespace_inode)));
    let mount = |index: usize| KernelMount {
        id: ids[index] as u32,
        whereabouts: match namespaces[index] {
            0 => Whereabouts::Detached,
            INTERNAL => Whereabouts::Internal,
            _ => Whereabouts::Namespace(inodes[index] as u32),
        },
    };
    Some((0..mounts.len()).map(mount).collect())
}

/// The id of each mount of a superblock, and the dentry that is its root.
pub fn ids_and_roots(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<(Vec<u32>, Vec<Address>)> {
    let layout = layouts.mounts.get()?;
    let mounts = addresses(superblock, layout, reading)?;
    let ids = reading.each(&mounts, layout.id).into_iter().map(|id| id as u32).collect();
    Some((ids, reading.pointers(&mounts, layout.root)))
}

/// Whether each of these dentries has been deleted, by the test after which mountinfo prints `//deleted`.
pub fn are_deleted(dentries: &[Address], core: &Core, reading: &mut Reading<'_>) -> Vec<bool> {
    let links =
        reading.all_watched(dentries.iter().map(|dentry| dentry.plus(core.dentry_hash)).collect());
    // The root of a filesystem is never in the hash table, and is its own parent.
    let parents = reading.pointers(dentries, core.dentry_parent);
    let is_deleted = |index: usize| {
        links[index] == 0 && !parents[index].is_null() && parents[index] != dentries[index]
    };
    (0..dentries.len()).map(is_deleted).collect()
}

/// Whether a mount is one that goes away by itself when nobody has used it for a while, and nobody uses it now.
/// The kernel flags those that it has made itself. A program marks one by asking for it to expire.
pub fn is_expiring(
    superblock: Address,
    id: u32,
    is_under_automounter: bool,
    cpu_offsets: &[u64],
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<bool> {
    const MNT_SHRINKABLE: u32 = 0x100;

    let layout = layouts.mounts.get()?;
    let mounts = addresses(superblock, layout, reading)?;
    let ids = reading.each(&mounts, layout.id);
    let mount = mounts[ids.iter().position(|other| *other as u32 == id)?];
    let can_expire = is_under_automounter
        || reading.int(mount.plus(layout.flags)) & MNT_SHRINKABLE != 0
        || reading.int(mount.plus(layout.expiry_mark)) != 0;
    Some(can_expire && is_used(mount, cpu_offsets, layout, reading) != Some(true))
}

/// This follows the kernel's `propagate_mount_busy`.
pub fn met_by_unmount(
    superblock: Address,
    id: u32,
    cpu_offsets: &[u64],
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Vec<(u32, bool)>> {
    let layout = layouts.mounts.get().filter(|_| !cpu_offsets.is_empty())?;
    let mounts = addresses(superblock, layout, reading)?;
    let ids = reading.each(&mounts, layout.id);
    let points = reading.each(&mounts, layout.point);
    let own = ids.iter().position(|other| *other as u32 == id)?;
    let own_parent = reading.pointer(mounts[own].plus(layout.parent));
    let group = reading.int(own_parent.plus(layout.group));
    let mut met = vec![(id, is_used(mounts[own], cpu_offsets, layout, reading)?)];
    for index in (0..mounts.len())
        .filter(|index| *index != own && group != 0 && points[*index] == points[own])
    {
        let copy = mounts[index];
        let children = mounts[index].plus(layout.children);
        let parent = reading.pointer(copy.plus(layout.parent));
        // A copy that has mounts of its own inside it stays where it is, and so stops nothing.
        if receives_from(parent, group, layout, reading) && reading.pointer(children) == children {
            met.push((ids[index] as u32, is_used(copy, cpu_offsets, layout, reading)?));
        }
    }
    Some(met)
}

/// Whether a mount is in this peer group, or is a slave of it through any number of others.
fn receives_from(
    mut mount: Address,
    group: u32,
    layout: &Mounts,
    reading: &mut Reading<'_>,
) -> bool {
    for _ in 0..MAX_MASTERS {
        if mount.is_null() || reading.int(mount.plus(layout.group)) == group {
            return !mount.is_null();
        }
        mount = reading.pointer(mount.plus(layout.master));
    }
    false
}

/// Whether a mount has any reference besides the one that it has for being mounted.
fn is_used(
    mount: Address,
    cpu_offsets: &[u64],
    layout: &Mounts,
    reading: &mut Reading<'_>,
) -> Option<bool> {
    let counters = reading.pointer(mount.plus(layout.counters));
    let mut sum = |member: u64| {
        let counts = reading.all(cpu_offsets.iter().map(|cpu| counters.plus(*cpu).plus(member)));
        counts.into_iter().fold(0u32, |sum, count| sum.wrapping_add(count as u32))
    };
    // A reference that comes and goes between the two sums must not hide one that stays.
    let puts = layout.puts.map_or(0, &mut sum);
    let references = sum(layout.gets).wrapping_sub(puts).cast_signed();
    (references >= 1).then_some(references > 1)
}
