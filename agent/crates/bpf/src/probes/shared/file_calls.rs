//! The native syscalls that work on files, with how each names its file.
//!
//! Those that wait for a lock, and `ioctl`, are left out, since they may take any time on a healthy filesystem.

use mountscope_abi::{
    FileCall::{
        self, Close, Copy, Descriptor, Flush, Incidental, Path, PathAt, SecondPath, SecondPathAt,
        Send,
    },
    SYSCALL_NUMBERS,
};

/// Stands for the number of a syscall that an architecture does not have.
const NONE: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct FileSyscall {
    pub name: &'static str,
    pub kind: FileCall,
}

/// Each has its number on x86-64, and then that on arm64.
const TABLE: &[(&str, FileCall, [u16; 2])] = &[
    ("read", Descriptor, [0, 63]),
    ("write", Descriptor, [1, 64]),
    ("pread64", Descriptor, [17, 67]),
    ("pwrite64", Descriptor, [18, 68]),
    ("readv", Descriptor, [19, 65]),
    ("writev", Descriptor, [20, 66]),
    ("preadv", Descriptor, [295, 69]),
    ("pwritev", Descriptor, [296, 70]),
    ("preadv2", Descriptor, [327, 286]),
    ("pwritev2", Descriptor, [328, 287]),
    ("lseek", Descriptor, [8, 62]),
    ("fsync", Descriptor, [74, 82]),
    ("fdatasync", Descriptor, [75, 83]),
    ("syncfs", Descriptor, [306, 267]),
    ("sync_file_range", Descriptor, [277, 84]),
    ("getdents", Descriptor, [78, NONE]),
    ("getdents64", Descriptor, [217, 61]),
    ("fallocate", Descriptor, [285, 47]),
    ("ftruncate", Descriptor, [77, 46]),
    ("fstat", Descriptor, [5, 80]),
    ("fstatfs", Descriptor, [138, 44]),
    ("fchmod", Descriptor, [91, 52]),
    ("fchown", Descriptor, [93, 55]),
    ("fchdir", Descriptor, [81, 50]),
    ("fgetxattr", Descriptor, [193, 10]),
    ("fsetxattr", Descriptor, [190, 7]),
    ("close", Close, [3, 57]),
    ("open", Path, [2, NONE]),
    ("creat", Path, [85, NONE]),
    ("stat", Path, [4, NONE]),
    ("lstat", Path, [6, NONE]),
    ("statfs", Path, [137, 43]),
    ("access", Path, [21, NONE]),
    ("mkdir", Path, [83, NONE]),
    ("rmdir", Path, [84, NONE]),
    ("unlink", Path, [87, NONE]),
    ("rename", Path, [82, NONE]),
    ("link", Path, [86, NONE]),
    ("readlink", Path, [89, NONE]),
    ("chmod", Path, [90, NONE]),
    ("chown", Path, [92, NONE]),
    ("lchown", Path, [94, NONE]),
    ("truncate", Path, [76, 45]),
    ("chdir", Path, [80, 49]),
    ("execve", Path, [59, 221]),
    ("getxattr", Path, [191, 8]),
    ("lgetxattr", Path, [192, 9]),
    ("setxattr", Path, [188, 5]),
    ("lsetxattr", Path, [189, 6]),
    ("listxattr", Path, [194, 11]),
    ("llistxattr", Path, [195, 12]),
    ("openat", PathAt, [257, 56]),
    ("openat2", PathAt, [437, 437]),
    ("newfstatat", PathAt, [262, 79]),
    ("statx", PathAt, [332, 291]),
    ("faccessat", PathAt, [269, 48]),
    ("faccessat2", PathAt, [439, 439]),
    ("mkdirat", PathAt, [258, 34]),
    ("mknodat", PathAt, [259, 33]),
    ("unlinkat", PathAt, [263, 35]),
    ("renameat", PathAt, [264, 38]),
    ("renameat2", PathAt, [316, 276]),
    ("linkat", PathAt, [265, 37]),
    ("readlinkat", PathAt, [267, 78]),
    ("fchmodat", PathAt, [268, 53]),
    ("fchownat", PathAt, [260, 54]),
    ("utimensat", PathAt, [280, 88]),
    ("execveat", PathAt, [322, 281]),
    ("symlink", SecondPath, [88, NONE]),
    ("symlinkat", SecondPathAt, [266, 36]),
    ("sendfile", Send, [40, 71]),
    ("splice", Copy, [275, 76]),
    ("copy_file_range", Copy, [326, 285]),
    ("sync", Flush, [162, 81]),
    ("msync", Flush, [26, 227]),
    ("mmap", Incidental, [9, 222]),
    ("munmap", Incidental, [11, 215]),
    ("madvise", Incidental, [28, 233]),
    ("readahead", Incidental, [187, 213]),
    ("fadvise64", Incidental, [221, 223]),
    ("io_submit", Incidental, [209, 2]),
    ("dup3", Incidental, [292, 24]),
    ("close_range", Incidental, [436, 436]),
    ("chroot", Incidental, [161, 51]),
    ("inotify_add_watch", Incidental, [254, 27]),
    ("name_to_handle_at", Incidental, [303, 264]),
    ("open_by_handle_at", Incidental, [304, 265]),
    ("bind", Incidental, [49, 200]),
    ("mount", Incidental, [165, 40]),
    ("umount2", Incidental, [166, 39]),
    ("open_tree", Incidental, [428, 428]),
    ("move_mount", Incidental, [429, 429]),
    ("fsconfig", Incidental, [431, 431]),
];

/// Those of this architecture, with their numbers.
pub fn all() -> impl Iterator<Item = (u16, FileSyscall)> {
    let column = usize::from(cfg!(target_arch = "aarch64"));
    let rows = TABLE.iter().filter(move |(_, _, numbers)| numbers[column] != NONE);
    rows.map(move |(name, kind, numbers)| (numbers[column], FileSyscall { name, kind: *kind }))
}

/// The table as the probes take it.
pub fn codes() -> [u8; SYSCALL_NUMBERS] {
    let mut codes = [0; SYSCALL_NUMBERS];
    all().for_each(|(number, syscall)| codes[usize::from(number)] = syscall.kind as u8);
    codes
}

impl FileSyscall {
    pub fn numbered(number: u32) -> Option<Self> {
        all().find(|(own, _)| u32::from(*own) == number).map(|(_, syscall)| syscall)
    }

    /// Whether its arguments say which file it has failed on.
    pub fn names_a_file(self) -> bool {
        !matches!(self.kind, Flush | Incidental)
    }

    /// The name of its function in the kernel, without the architecture's prefix.
    pub fn function(self) -> &'static str {
        match self.name {
            "stat" => "newstat",
            "lstat" => "newlstat",
            "fstat" => "newfstat",
            "sendfile" => "sendfile64",
            name => name,
        }
    }
}
