//! Tells from a tool's name and arguments which step it carries out, and on what.
//!
//! The arguments of `mount` can hold passwords. Nothing of them is kept but a device and a target.

use std::sync::Arc;

use mountscope_abi::{RunningTool, ToolRecord};
use mountscope_model::{
    event::{Process, StepKind, Text},
    table::{Dev, path},
};
use mountscope_sys::{block, clock::Monotonic};

use crate::probes::{
    Report,
    shared::{
        bytes::{Reader, until_nul},
        tasks::Processes,
    },
};

#[derive(Clone)]
pub struct Tool {
    pub kind: StepKind,
    pub process: Arc<Process>,
    pub mnt_ns: u32,
    pub started: Monotonic,
    pub device: Option<Device>,
    /// The mount point that it was given.
    pub target: Option<Text>,
}

#[derive(Clone)]
pub struct Device {
    pub written: Text,
    /// This is `None` if our own /dev has no such node.
    pub number: Option<Dev>,
}

pub struct ToolExit {
    /// This is `None` if it was run for something that is no step, such as listing the mounts.
    pub tool: Option<Tool>,
    pub exited: Monotonic,
    pub has_failed: bool,
}

pub fn decode(mut reader: Reader<'_>, tasks: &mut impl Processes) -> Option<Report> {
    let record: ToolRecord = reader.take()?;
    let exit = ToolExit {
        tool: Tool::decode(&record.tool, tasks),
        exited: Monotonic::from_nanos(record.exited),
        has_failed: record.status != 0,
    };
    Some(Report::Tool(exit.into()))
}

impl Tool {
    pub(super) fn decode(running: &RunningTool, tasks: &mut impl Processes) -> Option<Self> {
        // The first is the program's own name, or has been cut.
        let arguments = running.arguments.split(|byte| *byte == 0).skip(1);
        let arguments: Vec<&[u8]> = arguments.filter(|argument| !argument.is_empty()).collect();
        let (kind, device, target) = understand(until_nul(&running.task.comm), &arguments)?;
        let device = device.map(|written| Device {
            written: Text::copy(written),
            number: block::device_at(written).map(Dev::from),
        });
        Some(Self {
            kind,
            process: tasks.process(&running.task),
            mnt_ns: running.mount_ns,
            started: Monotonic::from_nanos(running.started),
            device,
            target: target.and_then(|target| path::normalize(target).ok()),
        })
    }
}

type Argument<'a> = Option<&'a [u8]>;

/// Gives the kind of step, its device and its mount point.
fn understand<'a>(
    name: &[u8],
    arguments: &[&'a [u8]],
) -> Option<(StepKind, Argument<'a>, Argument<'a>)> {
    let has = |words: &[&[u8]]| arguments.iter().any(|argument| words.contains(argument));
    let kind = match name {
        b"blkid" | b"dumpe2fs" => StepKind::Probe,
        b"resize2fs" | b"xfs_growfs" => StepKind::Resize,
        b"btrfs" if has(&[b"resize"]) => StepKind::Resize,
        b"btrfs" if has(&[b"check"]) => StepKind::Fsck,
        b"btrfs" => return None,
        _ if name.starts_with(b"mk") => StepKind::Format,
        _ if name.starts_with(b"mount") => StepKind::Mount,
        _ => StepKind::Fsck,
    };
    let paths = || arguments.iter().copied().filter(|argument| argument.starts_with(b"/"));
    let device =
        paths().rfind(|path| path.starts_with(b"/dev/") && !path.starts_with(b"/dev/shm/"));
    let target = match kind {
        StepKind::Mount => {
            let changes_a_mount = arguments.iter().any(|argument| {
                argument.starts_with(b"--make-")
                    || argument.split(|byte| *byte == b',').any(|option| option == b"remount")
            });
            // An SMB share begins with two slashes, and can have a password in it.
            let is_target = |path: &&[u8]| Some(*path) != device && !path.starts_with(b"//");
            Some(paths().next_back().filter(is_target).filter(|_| !changes_a_mount)?)
        }
        StepKind::Resize if device.is_none() && name != b"resize2fs" => paths().next_back(),
        _ => None,
    };
    (device.is_some() || target.is_some()).then_some((kind, device, target))
}

#[cfg(test)]
mod tests {
    use super::understand;

    #[test]
    fn a_step_is_known_by_its_program_and_keeps_only_its_device_and_its_target() {
        #[rustfmt::skip]
        let cases = [
            ("blkid -p -s TYPE -o export /dev/sdb", "probe /dev/sdb -"),
            ("blkid", ""),
            ("mkfs.ext4 -F -m0 /dev/disk/by-id/x", "format /dev/disk/by-id/x -"),
            ("mkfs.ext4 /build/image", ""),
            ("fsck.xfs /sbin/fsck.xfs -a /dev/sdb", "fsck /dev/sdb -"),
            ("xfs_growfs -d /mnt/data", "resize - /mnt/data"),
            ("resize2fs /build/image", ""),
            ("btrfs filesystem resize max /mnt/data", "resize - /mnt/data"),
            ("btrfs filesystem show /dev/sdb", ""),
            ("mount -t ext4 -o defaults /dev/sdb /mnt/data", "mount /dev/sdb /mnt/data"),
            ("mount.cifs //me:secret@server/share /mnt/data -o password=secret", "mount - /mnt/data"),
            ("mount //me:secret@server/share data", ""),
            ("mount -o bind,remount,ro /a /b", ""),
            ("mount --make-rshared /", ""),
        ];
        for (command, expected) in cases {
            let words: Vec<&[u8]> = command.split(' ').map(str::as_bytes).collect();
            let shown =
                |path: Option<&[u8]>| String::from_utf8_lossy(path.unwrap_or(b"-")).into_owned();
            let found = understand(words[0], &words[1..]).map(|(kind, device, target)| {
                format!("{kind} {} {}", shown(device), shown(target))
            });
            assert_eq!(found.unwrap_or_default(), expected, "{command}");
        }
    }
}
