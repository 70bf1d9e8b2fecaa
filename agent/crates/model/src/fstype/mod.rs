//! What is known of each type of filesystem. Code that treats types differently asks [`FsType`], and
//! compares no names itself.

mod source;

pub use source::{server_in, split_nfs_source};

/// Where a filesystem keeps its data, which decides how it can fail.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Class {
    /// A view of the kernel, or something else that cannot fail or run out of space.
    Virtual,
    /// Files in memory, with a limit on their size.
    Memory,
    /// Files on this machine's disks, or in its other filesystems.
    Local,
    /// A local image that cannot be written to, however it is mounted.
    Image,
    /// A trigger for an automounter. It has no data, but a lookup in it waits for that process.
    Automount,
    /// Files that a server or a process provides.
    Remote,
    /// A type that is not in the table. It may hang, so it is treated as a remote one.
    Unknown,
}

/// The types that have code of their own, such as a reader of their error state. Each stands for all the
/// names of one driver, such as `nfs` and `nfs4`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Driver {
    Btrfs,
    Ext4,
    Fuse,
    Fusectl,
    Nfs,
    Nsfs,
    Overlay,
    Proc,
    Smb,
    Tmpfs,
    Xfs,
    Other,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct FsType {
    pub class: Class,
    pub driver: Driver,
}

impl FsType {
    /// Looks a type up by its name in mountinfo or in a request, such as `ext4` or `fuse.sshfs`.
    pub fn named(name: impl AsRef<[u8]>) -> Self {
        let (class, driver) = table_row(name.as_ref());
        Self { class, driver }
    }

    /// Whether it depends on a server or a process, which can stop answering. So may an unknown type.
    pub fn is_remote(self) -> bool {
        matches!(self.class, Class::Remote | Class::Automount | Class::Unknown)
    }

    /// Whether it has no data of its own that could be lost, and no space that could run out.
    pub fn is_virtual(self) -> bool {
        matches!(self.class, Class::Virtual | Class::Automount)
    }

    /// Whether it can shut itself down after an error while its mount still looks as before. Only the
    /// kernel's memory then shows that. Other filesystems make their superblock read-only.
    pub fn can_fail_unseen(self) -> bool {
        matches!(self.driver, Driver::Btrfs | Driver::Ext4 | Driver::Xfs)
    }

    /// Whether it is mounted by syscall even if a helper is installed. These types have no device.
    pub fn needs_no_helper(self) -> bool {
        matches!(self.driver, Driver::Nfs | Driver::Overlay | Driver::Tmpfs)
    }
}

/// The table of types. To add one, add its name to the row that fits.
#[rustfmt::skip]
fn table_row(name: &[u8]) -> (Class, Driver) {
    match name {
        b"tmpfs" => (Class::Memory, Driver::Tmpfs),
        b"devtmpfs" | b"rootfs" => (Class::Memory, Driver::Other),

        b"btrfs" => (Class::Local, Driver::Btrfs),
        b"ext2" | b"ext3" | b"ext4" => (Class::Local, Driver::Ext4),
        b"overlay" => (Class::Local, Driver::Overlay),
        b"xfs" => (Class::Local, Driver::Xfs),
        b"adfs" | b"affs" | b"aufs" | b"bcachefs" | b"befs" | b"bfs" | b"ecryptfs" | b"efs" | b"exfat"
        | b"f2fs" | b"hfs" | b"hfsplus" | b"hpfs" | b"jffs2" | b"jfs" | b"minix" | b"msdos" | b"nilfs2"
        | b"ntfs" | b"ntfs3" | b"omfs" | b"qnx4" | b"qnx6" | b"reiserfs" | b"shiftfs" | b"sysv" | b"ubifs"
        | b"udf" | b"ufs" | b"vfat" | b"zfs" | b"zonefs" => (Class::Local, Driver::Other),

        b"cramfs" | b"erofs" | b"iso9660" | b"romfs" | b"squashfs" => (Class::Image, Driver::Other),

        b"nfs" | b"nfs4" => (Class::Remote, Driver::Nfs),
        b"cifs" | b"smb3" => (Class::Remote, Driver::Smb),
        b"fuse" | b"fuseblk" => (Class::Remote, Driver::Fuse),
        _ if name.starts_with(b"fuse.") || name.starts_with(b"fuseblk.") => (Class::Remote, Driver::Fuse),
        b"9p" | b"afs" | b"beegfs" | b"ceph" | b"gpfs" | b"lustre" | b"virtiofs" => (Class::Remote, Driver::Other),

        b"autofs" => (Class::Automount, Driver::Other),

        b"fusectl" => (Class::Virtual, Driver::Fusectl),
        b"nsfs" => (Class::Virtual, Driver::Nsfs),
        b"proc" => (Class::Virtual, Driver::Proc),
        // hugetlbfs is here because a pool of huge pages is used up by design.
        b"binder" | b"binfmt_misc" | b"bpf" | b"cgroup" | b"cgroup2" | b"configfs" | b"cpuset" | b"debugfs"
        | b"devpts" | b"efivarfs" | b"hugetlbfs" | b"mqueue" | b"nfsd" | b"pidfs" | b"pstore"
        | b"ramfs" | b"resctrl" | b"rpc_pipefs" | b"securityfs" | b"selinuxfs" | b"smackfs" | b"sysfs"
        | b"tracefs" | b"xenfs" => (Class::Virtual, Driver::Other),

        _ => (Class::Unknown, Driver::Other),
    }
}

/// Whether the source of this type, or of this FUSE program, is a server and one of its directories.
pub fn has_exports(name: &str) -> bool {
    FsType::named(name).driver == Driver::Nfs
        || matches!(name, "ceph" | "glusterfs" | "lustre" | "sshfs")
}

#[cfg(test)]
mod tests {
    use super::{Class, Driver, FsType};

    #[test]
    fn only_a_type_that_is_known_to_be_local_cannot_hang() {
        for name in ["wekafs", "gfs2", "ocfs2", "orangefs", "nfs4", "smb3", "fuse.s3fs", "autofs"] {
            assert!(FsType::named(name).is_remote(), "{name}");
        }
        for name in ["ext4", "zfs", "overlay", "squashfs", "tmpfs", "proc", "fusectl", "nfsd"] {
            assert!(!FsType::named(name).is_remote(), "{name}");
        }
    }

    #[test]
    fn a_name_is_matched_whole_except_for_the_subtype_of_fuse() {
        let cases = [
            ("fuse", Class::Remote, Driver::Fuse),
            ("fuse.nfs", Class::Remote, Driver::Fuse),
            ("fuseblk.ntfs", Class::Remote, Driver::Fuse),
            ("fusectl", Class::Virtual, Driver::Fusectl),
            ("nfs.mine", Class::Unknown, Driver::Other),
            ("ext3", Class::Local, Driver::Ext4),
        ];
        for (name, class, driver) in cases {
            assert_eq!(FsType::named(name), FsType { class, driver }, "{name}");
        }
    }
}
