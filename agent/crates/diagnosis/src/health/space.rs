//! Whether the counts of `statfs` mean that a filesystem is full.
//!
//! Some filesystems refuse writes before they have counted down to zero, and some servers make their
//! counts up.

use mountscope_model::{
    fstype::{Class, Driver, FsType},
    space::Space,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// ext4 and XFS reserve room for a whole folio, and so refuse a write of 1 MiB with a little more than that
/// left. An overlay or a server passes their counts on.
const USUAL_UNUSABLE_BYTES: u64 = 1536 * KIB;
/// A filesystem with more than a tenth of its size available is merely small.
const MAX_UNUSABLE_SHARE: u64 = 10;
/// No filesystem keeps an inode in fewer bytes.
const MIN_INODE_BYTES: u64 = 32;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Shortage {
    Blocks,
    Inodes,
}

impl Shortage {
    pub fn of(space: &Space, fs_type: FsType) -> Option<Self> {
        let blocks = lacks_blocks(space, fs_type).then_some(Self::Blocks);
        blocks.or(lacks_inodes(space, fs_type).then_some(Self::Inodes))
    }
}

fn lacks_blocks(space: &Space, fs_type: FsType) -> bool {
    let bytes = space.bytes;
    // A server that has nothing in use and nothing available has left that count unset.
    let is_made_up = fs_type.is_remote() && bytes.used == 0;
    let unusable = unusable_bytes(space, fs_type).min(bytes.total / MAX_UNUSABLE_SHARE);
    bytes.total != 0 && !is_made_up && (bytes.available == 0 || bytes.available < unusable)
}

/// How much a filesystem can still report as available when it refuses writes.
fn unusable_bytes(space: &Space, fs_type: FsType) -> u64 {
    let FsType { class, driver } = fs_type;
    match driver {
        _ if class == Class::Memory => 0,
        // A new file reserves up to 48 blocks.
        Driver::Xfs => USUAL_UNUSABLE_BYTES.max(space.block_bytes.saturating_mul(64)),
        // With mixed block groups, the reservations for metadata count as available.
        Driver::Btrfs => 2 * MIB,
        _ => USUAL_UNUSABLE_BYTES,
    }
}

fn lacks_inodes(space: &Space, fs_type: FsType) -> bool {
    // Most FUSE servers have no inodes to count, and what they invent can look like any real count.
    let is_made_up = fs_type.driver == Driver::Fuse
        || fs_type.is_remote() && space.inodes.total > space.bytes.total / MIN_INODE_BYTES;
    space.inodes.total != 0 && space.inodes.available == 0 && !is_made_up
}

#[cfg(test)]
mod tests {
    use super::{FsType, KIB, MIB, Shortage, Space};
    use mountscope_model::space::Usage;

    fn usage(total: u64, available: u64) -> Usage {
        Usage { total, used: total - available, available }
    }

    fn shortage(fstype: &str, block_bytes: u64, bytes: Usage, inodes: Usage) -> Option<Shortage> {
        let space = Space { block_bytes, bytes, inodes, is_blank: false };
        Shortage::of(&space, FsType::named(fstype))
    }

    #[test]
    fn what_a_full_filesystem_still_reports_depends_on_its_type() {
        for (fstype, block_bytes, total, available, is_full) in [
            ("xfs", 64 * KIB, 960 * MIB, 1600 * KIB, true),
            ("xfs", 4 * KIB, 960 * MIB, 1600 * KIB, false),
            ("btrfs", 4 * KIB, 32 * MIB, 1728 * KIB, true),
            ("ext4", 4 * KIB, 4000 * MIB, 4 * KIB, true),
            ("ext4", 4 * KIB, 4000 * MIB, 2 * MIB, false),
            ("tmpfs", 4 * KIB, 64 * MIB, 4 * KIB, false),
            ("nfs4", MIB, 960 * MIB, 3 * MIB, false),
            ("vfat", 512, 1440 * KIB, 700 * KIB, false),
        ] {
            let found = shortage(fstype, block_bytes, usage(total, available), Usage::default());
            assert_eq!(found.is_some(), is_full, "{fstype} with {available} of {total} bytes");
        }
    }

    #[test]
    fn an_nfs_servers_inodes_count_unless_they_could_not_fit() {
        let without_free =
            |inodes| shortage("nfs", MIB, usage(960 * MIB, MIB * 500), usage(inodes, 0));
        assert_eq!(without_free(65_536), Some(Shortage::Inodes));
        assert_eq!(without_free(1_000_000_000), None);
    }
}
