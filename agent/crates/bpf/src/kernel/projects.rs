//! Project quotas, by which ext4 and XFS limit the size of one directory. Some drivers give each volume such a
//! directory of one large filesystem.

use foldhash::HashMap;

use super::{
    layout::Layouts,
    mounts,
    reading::{Address, Reading},
    superblock_state::{EXT4, XFS},
};

pub fn are_enforced(
    superblock: Address,
    magic: u64,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> bool {
    /// `DQUOT_LIMITS_ENABLED`, for the third type of quota.
    const PROJECT_LIMITS_ENABLED: u64 = 1 << 5;
    const XFS_PQUOTA_ENFD: u64 = 1 << 9;

    let core = &layouts.core;
    match magic {
        EXT4 => core.super_quota_flags.is_some_and(|flags| {
            reading.watched(superblock.plus(flags)) & PROJECT_LIMITS_ENABLED != 0
        }),
        XFS => layouts.xfs_space.get().is_some_and(|layout| {
            let mount = reading.pointer(superblock.plus(core.super_private));
            reading.watched(mount.plus(layout.quota_flags)) & XFS_PQUOTA_ENFD != 0
        }),
        _ => false,
    }
}

/// The project to which new files in each mount's root belong, by the mount's id. Mounts that have none are left out.
pub fn of_mounts(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<HashMap<u32, u32>> {
    const EXT4_PROJINHERIT_FL: u64 = 1 << 29;
    const XFS_DIFLAG_PROJINHERIT: u64 = 1 << 9;

    let (wrapped_inode, flags, project, inherits) =
        match reading.long(superblock.plus(layouts.core.super_magic)) {
            EXT4 => layouts.ext4_space.get().map(|layout| {
                (layout.wrapped_inode, layout.inode_flags, layout.project, EXT4_PROJINHERIT_FL)
            })?,
            XFS => layouts.xfs_space.get().map(|layout| {
                (layout.wrapped_inode, layout.inode_flags, layout.project, XFS_DIFLAG_PROJINHERIT)
            })?,
            _ => return None,
        };
    let (ids, roots) = mounts::ids_and_roots(superblock, layouts, reading)?;
    let inodes = reading.pointers(&roots, layouts.core.dentry_inode);
    let inodes: Vec<Address> =
        inodes.into_iter().map(|inode| inode.container(wrapped_inode)).collect();
    let flags = reading.each(&inodes, flags);
    let projects = reading.each(&inodes, project);
    let has_project = |index: &usize| flags[*index] & inherits != 0 && projects[*index] as u32 != 0;
    Some(
        (0..ids.len())
            .filter(has_project)
            .map(|index| (ids[index], projects[index] as u32))
            .collect(),
    )
}
