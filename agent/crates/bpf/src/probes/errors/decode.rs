//! Decodes the description of a file call or of a writeback that has failed.

use std::sync::Arc;

use mountscope_abi::{ErrorKey, ErrorRecord, WRITEBACK};
use mountscope_model::{
    event::{Process, Text},
    table::{Dev, path},
};
use mountscope_sys::clock::Monotonic;
use nix::errno::Errno;

use crate::probes::{
    FileSyscall,
    shared::{bytes::Reader, tasks::Processes},
};

pub struct FailedCall {
    pub errno: Errno,
    /// A writeback has neither of these.
    pub syscall: Option<FileSyscall>,
    pub process: Option<Arc<Process>>,
    pub mnt_ns: u32,
    /// The file, as its caller sees it. It may have `..` and symlinks in it if the caller has written it.
    pub path: Option<Text>,
    pub on: FailedOn,
}

/// What is known of the mount on which a call has failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FailedOn {
    /// The call has named a descriptor, so there is no doubt. A writeback has a filesystem and no mount.
    Known { dev: Dev, mount: Option<u32> },
    /// Its path has to be followed, from the root of the mount with this id.
    Path { root: u32 },
    /// Its caller is in a chroot, and has written an absolute path.
    Unknown,
}

pub fn decode(
    bytes: &[u8],
    tasks: &mut impl Processes,
) -> Option<(ErrorKey, Monotonic, FailedCall)> {
    let mut reader = Reader(bytes);
    let record: ErrorRecord = reader.take()?;
    let key = record.key;
    let dev = Dev::from_kernel(record.dev);
    let mut call = FailedCall {
        errno: Errno::from_raw(key.errno.cast_signed()),
        syscall: FileSyscall::numbered(key.syscall),
        process: None,
        mnt_ns: record.mount_ns,
        path: None,
        on: FailedOn::Known { dev, mount: None },
    };
    if key.syscall != WRITEBACK {
        let written = reader.string()?;
        let names: Vec<&[u8]> = std::iter::from_fn(|| reader.string()).collect();
        let is_absolute = written.starts_with(b"/");
        let base = names.into_iter().rev().filter(|_| !is_absolute);
        let names = base.chain(path::components(written)).filter(|name| *name != b".");
        let can_be_followed =
            record.root_mount_id != 0 && (is_absolute || record.is_below_root != 0);
        call.process = Some(tasks.process(&record.task));
        call.path = Some(path::join(b"/", names));
        call.on = if !written.is_empty() && can_be_followed {
            FailedOn::Path { root: record.root_mount_id }
        } else if is_absolute {
            FailedOn::Unknown
        } else {
            FailedOn::Known { dev, mount: Some(record.mount_id) }
        };
    }
    Some((key, Monotonic::from_nanos(record.time), call))
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable, bytes_of};

    use super::{Dev, ErrorRecord, FailedOn, decode};
    use crate::probes::shared::tasks::Anonymous;

    #[test]
    fn a_path_is_followed_only_if_its_start_is_known() {
        let base = FailedOn::Known { dev: Dev { major: 0, minor: 50 }, mount: Some(7) };
        let followed = FailedOn::Path { root: 1 };
        // Each case has the strings, the root's mount, and whether the base lies below that root.
        #[rustfmt::skip]
        let cases = [
            ("\0file\0data\0", 1, true, "/data/file", base),
            ("/etc/x\0data\0", 1, true, "/etc/x", followed),
            ("./a/b\0data\0", 1, true, "/data/a/b", followed),
            ("a\0dir\0", 1, false, "/dir/a", base),
            ("a\0dir\0", 0, true, "/dir/a", base),
            ("/a\0dir\0", 0, true, "/a", FailedOn::Unknown),
        ];
        for (strings, root_mount_id, is_below_root, path, on) in cases {
            let is_below_root = u64::from(is_below_root);
            let record = ErrorRecord {
                dev: 50,
                mount_id: 7,
                root_mount_id,
                is_below_root,
                ..Zeroable::zeroed()
            };
            let bytes = [bytes_of(&record), strings.as_bytes()].concat();
            let (.., call) = decode(&bytes, &mut Anonymous).unwrap();
            assert_eq!((call.path, call.on), (Some(path.into()), on), "{strings:?}");
        }
    }
}
