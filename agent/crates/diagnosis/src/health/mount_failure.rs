//! Says why a mount has failed, and what to do next. The finding `mount_failing`, `why` and the executor all use this.

use mountscope_model::{
    event::{Errno, Syscall, Text, error_hint},
    fstype::{Driver, FsType},
    remedy::Remedy,
    secrets,
    table::Dev,
};
use mountscope_sys::{block, clock::Monotonic, sysfs};

use super::{HealthChecker, fault::fsck_of};

/// What the kernel's words or its error say of damage, and of a device that has no such filesystem.
const DAMAGE: [&str; 9] = [
    "orrupt",
    "CRC error",
    "checksum",
    "xfs_repair",
    "fsck",
    "bad geometry",
    "open_ctree failed",
    "log mount",
    "error loading journal",
];
const NO_FILESYSTEM: [&str; 3] = ["Can't find", "Invalid superblock magic", "no valid"];

/// One attempt that has failed.
pub struct MountFailure<'a> {
    pub source: Option<&'a Text>,
    pub fstype: Option<&'a Text>,
    pub errno: Option<Errno>,
    pub started: Monotonic,
    pub ended: Monotonic,
}

#[derive(Default)]
pub struct Explanation {
    /// What the kernel has logged meanwhile.
    pub logged: Option<String>,
    /// What has the device, if that is busy, in a sentence.
    pub holder: Option<String>,
    /// This is empty if nothing particular is known.
    pub remedies: Vec<Remedy>,
}

impl Explanation {
    /// Sentences that can follow the error.
    pub fn in_words(&self) -> String {
        let logged = self.logged.iter().map(|logged| format!(". The kernel logged \"{logged}\""));
        self.holder.iter().map(|holder| format!(". {holder}")).chain(logged).collect()
    }
}

impl HealthChecker {
    /// This touches neither the device nor the target.
    pub fn explain_failure(&self, failure: &MountFailure<'_>) -> Explanation {
        let node = failure.source.and_then(|source| block::device_at(source)).map(Dev::from);
        let name = node.and_then(|dev| sysfs::link_name(&format!("dev/block/{dev}")).ok());
        let fstype = failure.fstype.map(ToString::to_string);
        let mut lines = self.passive.logged_between(
            failure.started,
            failure.ended,
            name.as_deref(),
            fstype.as_deref(),
        );
        // A device's lines can be of the attempt just before, or of each type that a helper has guessed.
        let is_of_type = |line: &String| {
            fstype.as_ref().is_some_and(|fstype| line.to_lowercase().starts_with(fstype))
        };
        if lines.iter().any(is_of_type) || fstype.is_none() && failure.errno == Some(Errno::EINVAL)
        {
            lines.retain(is_of_type);
        }
        let source = failure.source.cloned().unwrap_or_default();
        let logged = lines.first().map(|line| secrets::scrub(line.as_bytes(), &source, &[]));
        let holder = node
            .filter(|_| failure.errno == Some(Errno::EBUSY))
            .map(|dev| self.holder_of(dev, &source));
        let (holder, release) = holder.unzip();
        let remedies =
            Vec::from_iter(release.or_else(|| next_step(failure, node.is_some(), &lines)));
        Explanation { logged, holder, remedies }
    }

    /// A sentence on what has claimed a device, and how to have it let go.
    fn holder_of(&self, dev: Dev, source: &Text) -> (String, Remedy) {
        let directory = format!("dev/block/{dev}");
        // A map on the whole disk claims its partitions too.
        let is_partition = sysfs::file(&format!("{directory}/partition")).is_ok();
        let of_disk = if is_partition {
            sysfs::names(&format!("{directory}/../holders"))
        } else {
            Vec::new()
        };
        let Some(holder) =
            sysfs::names(&format!("{directory}/holders")).into_iter().chain(of_disk).min()
        else {
            let target = self
                .engine
                .last_table(|table| Some(table.entries_of_dev(dev).next()?.mount.target.clone()));
            let sentence = match target {
                Some(target) => format!("{source} is mounted on {target} already"),
                None => format!(
                    "{source} is in use, as by a tool such as fsck or by a mount in another namespace"
                ),
            };
            return (
                sentence,
                Remedy::command(
                    "see what holds the device",
                    format!("mountscope why {}", source.for_shell()),
                ),
            );
        };
        let line = |file: &str| sysfs::line(&format!("class/block/{holder}/dm/{file}")).ok();
        match (line("name"), line("uuid")) {
            (Some(map), Some(uuid)) if uuid.starts_with("mpath-") => (
                format!("multipathd has built the map {map} ({holder}) on {source}"),
                Remedy::command(
                    "add the disk to the blacklist in /etc/multipath.conf, restart multipathd, and if the map is \
                     still there, remove it",
                    format!("multipath -f {}", Text::from(map).for_shell()),
                ),
            ),
            (Some(map), _) => (
                format!("The device mapper's map {map} ({holder}) holds {source}"),
                Remedy::command(
                    "mount that map instead, or if it was made by mistake, as multipathd can, remove it",
                    format!("dmsetup remove {}", Text::from(map).for_shell()),
                ),
            ),
            (None, _) => (
                format!("/dev/{holder} holds {source}"),
                Remedy::advice(
                    "mount that device instead, or stop it if it was assembled by mistake",
                ),
            ),
        }
    }
}

fn next_step(failure: &MountFailure<'_>, is_of_device: bool, logged: &[String]) -> Option<Remedy> {
    let says =
        |words: &[&str]| logged.iter().any(|line| words.iter().any(|word| line.contains(word)));
    let fs_type = failure.fstype.map(|fstype| FsType::named(&**fstype));
    let device = failure.source.filter(|_| is_of_device);
    Some(match (failure.errno?, device) {
        (_, Some(_)) if says(&["duplicate UUID"]) => Remedy::advice(
            "add the mount option nouuid, since a copy of this filesystem is mounted already",
        ),
        (errno, Some(device))
            if matches!(errno, Errno::EUCLEAN | Errno::EBADMSG) || says(&DAMAGE) =>
        {
            let advice = "take a snapshot of the disk, since a repair can drop what is damaged, and run its fsck";
            match fsck_of(fs_type.map_or(Driver::Other, |fs_type| fs_type.driver), device) {
                Some(command) => Remedy::command(advice, command),
                None => Remedy::advice(advice),
            }
        }
        (errno, Some(device))
            if says(&NO_FILESYSTEM) || errno == Errno::EINVAL && logged.is_empty() =>
        {
            Remedy::command(
                "check the options, and whether the device has a filesystem of that type, and do not format it \
                 before you know",
                format!("blkid -p {}", device.for_shell()),
            )
        }
        (Errno::EIO, Some(_)) => {
            Remedy::command("check the disk, the path to it, and the kernel's log", "dmesg")
        }
        (Errno::EROFS | Errno::EACCES, Some(_)) => {
            Remedy::advice("attach the disk as writable, or mount it read-only")
        }
        (Errno::ENOENT | Errno::ENXIO, None)
            if failure.source.is_some_and(|source| source.starts_with(b"/dev/")) =>
        {
            Remedy::advice("check that the disk is attached to this node")
        }
        (errno, None) if fs_type.is_some_and(|fs_type| fs_type.is_remote()) => {
            Remedy::advice(match errno {
                Errno::EACCES | Errno::EPERM | Errno::EKEYREJECTED => {
                    "check the credentials, and that the server admits this node"
                }
                Errno::ENOENT => "check that the directory exists on the server, and is exported",
                Errno::EINVAL | Errno::EPROTONOSUPPORT | Errno::EOPNOTSUPP => {
                    "check the options, and the versions that the server has"
                }
                Errno::ENODEV => return None,
                _ => "check the server and the network",
            })
        }
        _ => return None,
    })
}

/// What to do if nothing particular is known.
pub fn general_advice(errno: Option<Errno>) -> Remedy {
    match errno.and_then(|errno| error_hint(Syscall::Mount, errno)) {
        Some(hint) => Remedy::advice(format!("remove the cause of that error: {hint}")),
        None => Remedy::advice(
            "see the log of whatever makes this mount, such as its CSI driver, and the kernel's log",
        ),
    }
}

#[cfg(test)]
mod tests {
    use mountscope_model::remedy::in_a_sentence;

    use super::{Errno, Monotonic, MountFailure, next_step};
    use crate::fixtures::assert_says;

    #[test]
    fn the_next_step_follows_from_the_error_and_the_kernels_words() {
        #[rustfmt::skip]
        let cases = [
            ("xfs", "/dev/sdb", Errno::EUCLEAN, "", "`xfs_repair /dev/sdb`"),
            ("ext4", "/dev/sdb", Errno::EINVAL, "EXT4-fs (sdb): bad geometry: block count", "`e2fsck -f /dev/sdb`"),
            ("ext4", "/dev/sdb", Errno::EINVAL, "EXT4-fs (sdb): VFS: Can't find ext4 filesystem", "do not format it"),
            ("xfs", "/dev/sdb", Errno::EINVAL, "XFS (sdb): Filesystem has duplicate UUID 1 - can't mount", "nouuid"),
            ("nfs4", "server:/a", Errno::EACCES, "", "admits this node"),
            ("nfs4", "server:/a", Errno::ETIMEDOUT, "", "the server and the network"),
        ];
        for (fstype, source, errno, logged, expected) in cases {
            let [fstype, source] = [fstype, source].map(Into::into);
            let time = Monotonic::ZERO;
            let failure = MountFailure {
                source: Some(&source),
                fstype: Some(&fstype),
                errno: Some(errno),
                started: time,
                ended: time,
            };
            let step = next_step(&failure, source.starts_with(b"/dev/"), &[logged.to_owned()]);
            assert_says(&in_a_sentence(&Vec::from_iter(step)), expected);
        }
    }
}
