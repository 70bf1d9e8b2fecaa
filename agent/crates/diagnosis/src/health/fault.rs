//! What can be wrong with a filesystem: the kind of finding that each fault is, its words, and its remedies.

use mountscope_model::{
    event::{FindingKind, Text},
    fstype::Driver,
    remedy::{Remedy, Unmounts},
    table::Dev,
};

use super::{Shortage, Verdict};

pub const CHECK_FUSE_SERVER: &str = "check its server and the storage behind that";

/// These are in the order of their gravity, the gravest first.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fault {
    DeviceGone,
    ShutDown,
    /// Somebody has shut an NFS mount down, as `fix` can.
    ClientShutDown,
    ReadOnly,
    /// The device mapper has suspended the device with this name.
    Suspended(String),
    /// Requests wait for the device, and it has finished none for `--stuck-after`.
    NoProgress,
    Frozen,
    /// Its server does not answer.
    Silent,
    /// A health check has failed with this error, as when a soft mount gives up.
    ServerError(String),
    Disconnected,
    Stale,
    /// Its server answers "Permission denied" to everything.
    Refused,
    /// Ceph has put this node's client on its blocklist.
    Evicted,
    Full(Shortage),
    /// A project has used up its quota.
    OverQuota(Shortage),
    /// Its FUSE server has answered a health check with this error.
    AnswersWithError(String),
    Damaged,
}

/// What a remedy has to allow for, besides the fault itself.
#[derive(Default)]
pub struct Situation {
    /// The paths of the home namespace that lead to the filesystem.
    pub unmounts: Unmounts,
    pub has_containers: bool,
    /// Whether those paths are pods' volumes, which only kubelet should unmount.
    pub is_volume: bool,
    /// A path by which root on the host reaches the filesystem itself, and not an overlay on it.
    pub own_path: Option<Text>,
    /// Whether that path is the root of the filesystem, and so is sure to be a directory.
    pub is_own_path_root: bool,
    /// Where fusectl is mounted, if it is.
    pub fusectl: Option<Text>,
    pub has_unflushed_writes: bool,
}

impl Fault {
    pub fn kind(&self) -> FindingKind {
        match self {
            Self::DeviceGone | Self::ShutDown | Self::ClientShutDown => FindingKind::Failed,
            Self::ReadOnly => FindingKind::ReadOnly,
            Self::Suspended(_) | Self::NoProgress | Self::Frozen => FindingKind::Stalled,
            Self::Silent | Self::ServerError(_) => FindingKind::Unresponsive,
            Self::Disconnected => FindingKind::Disconnected,
            Self::Stale => FindingKind::Stale,
            Self::Refused | Self::Evicted => FindingKind::Denied,
            Self::Full(_) | Self::OverQuota(_) => FindingKind::Full,
            Self::AnswersWithError(_) | Self::Damaged => FindingKind::IoErrors,
        }
    }

    /// Whether the filesystem stays like this until it is mounted afresh.
    pub fn is_failure(&self) -> bool {
        matches!(self.kind(), FindingKind::Failed | FindingKind::ReadOnly)
    }

    pub fn stops_only_writes(&self) -> bool {
        matches!(self, Self::ReadOnly | Self::Frozen | Self::Full(_) | Self::OverQuota(_))
    }

    /// Whether a path can be looked up in the filesystem without a risk of hanging.
    pub fn allows_lookups(&self) -> bool {
        matches!(self.kind(), FindingKind::ReadOnly | FindingKind::Full | FindingKind::IoErrors)
    }

    /// Says what is wrong, in a clause about "it". `server` is what to call its server.
    pub fn problem(&self, verdict: &Verdict, server: &str) -> String {
        let device = verdict.device.as_deref().unwrap_or("a device");
        let problem = match self {
            Self::DeviceGone => format!("its device {device} has gone"),
            Self::ShutDown => format!("the filesystem on {device} has shut down"),
            Self::ClientShutDown => {
                "it has been shut down by hand, so every access fails".to_owned()
            }
            Self::ReadOnly => {
                format!("the kernel has made the filesystem on {device} read-only after an error")
            }
            Self::Suspended(_) => format!("its device {device} is suspended"),
            Self::NoProgress => {
                format!("its device {device} has finished nothing while requests wait")
            }
            Self::Frozen => format!("the filesystem on {device} is frozen, so writers hang"),
            Self::Silent => format!("{server} does not answer, so whatever touches it will hang"),
            Self::ServerError(error) | Self::AnswersWithError(error) => {
                format!("{server} does not work ({error})")
            }
            Self::Disconnected => {
                format!(
                    "{server} has exited, so every access fails with \"Transport endpoint is not connected\""
                )
            }
            Self::Stale if verdict.driver == Driver::Smb => {
                format!("{server} no longer has this share or this directory")
            }
            Self::Refused => format!(
                "{server} refuses this node, so every access fails with \"Permission denied\""
            ),
            Self::Evicted => {
                "Ceph has evicted this node's client and put it on its blocklist, so every access \
                fails"
                    .to_owned()
            }
            Self::Stale => {
                format!(
                    "{server} no longer has this directory, so every access fails with \"Stale file handle\""
                )
            }
            Self::Full(Shortage::Blocks) => "it has no space left".to_owned(),
            Self::Full(Shortage::Inodes) => {
                "it has used up its inodes, so no file can be made".to_owned()
            }
            Self::OverQuota(Shortage::Blocks) => {
                "it has used up the space that its quota allows".to_owned()
            }
            Self::OverQuota(Shortage::Inodes) => {
                "it has as many files as its quota allows".to_owned()
            }
            Self::Damaged => {
                format!(
                    "the filesystem on {device} has met errors and carries on, so some of its files may not work"
                )
            }
        };
        match verdict.logged.as_ref().filter(|_| self.is_failure() || *self == Self::Damaged) {
            Some(line) => format!("{problem} (the kernel logged \"{line}\")"),
            None => problem,
        }
    }

    pub fn remedies(&self, verdict: &Verdict, situation: &Situation) -> Vec<Remedy> {
        let device = verdict.device.as_deref().unwrap_or("its device");
        match self {
            Self::DeviceGone => {
                let mut steps = take_out_of_use(situation);
                steps.push(Remedy::advice("attach the disk again, and mount it"));
                steps
            }
            Self::ShutDown | Self::ReadOnly | Self::Damaged => repair(verdict, situation),
            Self::Suspended(name) => {
                let command = format!("dmsetup resume {}", Text::from(&**name).for_shell());
                vec![Remedy::command(
                    "unless a resize or a snapshot is under way, resume the device",
                    command,
                )]
            }
            Self::NoProgress => vec![Remedy::command(
                format!("check {device}, the path to it, and the kernel's log"),
                "dmesg",
            )],
            Self::Frozen => {
                let command = match situation
                    .own_path
                    .as_ref()
                    .filter(|_| situation.is_own_path_root)
                {
                    Some(path) => format!("fsfreeze --unfreeze {}", path.for_shell()),
                    // fsfreeze needs a directory of a mounted filesystem.
                    None => format!(
                        r#"d=$(mktemp -d) && mount {device} "$d" && fsfreeze --unfreeze "$d" && umount "$d""#
                    ),
                };
                vec![Remedy::command("unless a snapshot is under way, thaw it", command)]
            }
            Self::Silent | Self::ServerError(_) => {
                revive_server(verdict.origin, verdict.driver, situation)
            }
            Self::AnswersWithError(_) => vec![Remedy::advice(CHECK_FUSE_SERVER)],
            Self::Disconnected | Self::ClientShutDown => mount_afresh(situation),
            Self::Stale if situation.unmounts.targets.is_empty() => mount_afresh(situation),
            Self::Stale => [
                vec![Remedy::advice("make sure that the directory exists and is exported")],
                mount_afresh(situation),
            ]
            .concat(),
            Self::Refused => vec![Remedy::advice(
                "have the server admit this node again, by its export or by the account's rights",
            )],
            Self::Evicted => [
                vec![Remedy::command(
                    "see why it was evicted, since writes that it had not flushed are lost",
                    "ceph osd blocklist ls",
                )],
                mount_afresh(situation),
            ]
            .concat(),
            Self::Full(Shortage::Blocks) => make_room("enlarge it", situation),
            Self::Full(Shortage::Inodes) => {
                vec![Remedy::advice("delete files from it, or give it more inodes")]
            }
            Self::OverQuota(Shortage::Blocks) => make_room("raise its quota", situation),
            Self::OverQuota(Shortage::Inodes) => {
                vec![Remedy::advice("delete files from it, or raise its quota")]
            }
        }
    }
}

/// Unmounting is not advised. It frees no process that waits, and leaves a pod's volume unbacked.
pub fn revive_server(dev: Dev, driver: Driver, situation: &Situation) -> Vec<Remedy> {
    match driver {
        Driver::Fuse => vec![
            Remedy::advice(CHECK_FUSE_SERVER),
            Remedy::AbortConnection { dev, fusectl: situation.fusectl.clone() },
        ],
        _ if situation.has_unflushed_writes => {
            vec![Remedy::advice(
                "bring the server back, and do not restart this node or force the deletion of a pod before that",
            )]
        }
        _ => vec![Remedy::advice("check the server and the network")],
    }
}

fn mount_afresh(situation: &Situation) -> Vec<Remedy> {
    let mut steps = match &situation.unmounts.targets[..] {
        [] if situation.has_containers => Vec::new(),
        [] => vec![Remedy::advice("unmount what covers it, unmount it, and mount it again")],
        _ if situation.is_volume => return vec![Remedy::DeletePods],
        _ => vec![Remedy::Detach(situation.unmounts.clone()), Remedy::advice("mount it again")],
    };
    steps.extend(situation.has_containers.then_some(Remedy::RestartContainers));
    steps
}

fn take_out_of_use(situation: &Situation) -> Vec<Remedy> {
    let users =
        if situation.has_containers { "the containers and the programs" } else { "the programs" };
    let stop = Remedy::advice(format!("stop {users} that use it"));
    match &situation.unmounts.targets[..] {
        _ if situation.is_volume => vec![Remedy::advice("stop the pods that use it")],
        [] => vec![
            stop,
            Remedy::advice(
                "unmount it wherever it is still mounted, after any mount that covers it",
            ),
        ],
        _ => vec![stop, Remedy::Unmount(situation.unmounts.clone())],
    }
}

fn repair(verdict: &Verdict, situation: &Situation) -> Vec<Remedy> {
    let device = verdict.device.as_deref().unwrap_or("its device");
    let mut steps = vec![Remedy::advice(format!("check {device} and the kernel's log"))];
    if situation.unmounts.targets.iter().any(|target| **target == *b"/") {
        steps.push(Remedy::advice(
            "drain the node, and restart it with an fsck of its root filesystem",
        ));
        return steps;
    }
    steps.extend(take_out_of_use(situation));
    let with_fsck = "repair it with its fsck";
    let disk = verdict.lasting_path.as_ref();
    steps.push(
        match (verdict.driver, disk.zip(disk.and_then(|disk| fsck_of(verdict.driver, disk)))) {
            // xfs_repair refuses a filesystem whose log has not been replayed, which only a mount does.
            (Driver::Xfs, Some((disk, fsck))) => Remedy::command(
                format!("mount it once, so that its log is replayed, and {with_fsck}"),
                format!(
                    r#"d=$(mktemp -d) && mount {} "$d" && umount "$d"; {fsck}"#,
                    disk.for_shell()
                ),
            ),
            (Driver::Btrfs, Some((_, fsck))) => {
                Remedy::command("have its fsck say what is damaged", fsck)
            }
            (_, Some((_, fsck))) => Remedy::command(with_fsck, fsck),
            (_, None) => Remedy::advice(with_fsck),
        },
    );
    steps.push(Remedy::advice(if situation.is_volume {
        "start the pods again"
    } else {
        "mount it again"
    }));
    steps
}

/// The command that checks a filesystem which is not mounted.
pub(super) fn fsck_of(driver: Driver, disk: &Text) -> Option<String> {
    let program = match driver {
        Driver::Ext4 => "e2fsck -f",
        Driver::Xfs => "xfs_repair",
        Driver::Btrfs => "btrfs check",
        _ => return None,
    };
    Some(format!("{program} {}", disk.for_shell()))
}

fn make_room(alternative: &str, situation: &Situation) -> Vec<Remedy> {
    let advice = format!("find what fills it, and delete some of that or {alternative}");
    vec![match &situation.own_path {
        Some(path) => Remedy::command(advice, format!("du -x -h -d 1 {}", path.for_shell())),
        None => Remedy::advice(advice),
    }]
}

#[cfg(test)]
mod tests {
    use mountscope_model::remedy::in_a_sentence;

    use super::{Driver, Fault, Shortage, Situation, Unmounts, Verdict};
    use crate::fixtures::assert_says;

    #[test]
    fn a_remedy_fits_the_fault_and_the_mounts_that_have_it() {
        let of = |target: &str| Unmounts { targets: vec![target.into()], inside: Vec::new() };
        let on_host = || Situation {
            unmounts: of("/my data"),
            is_own_path_root: true,
            own_path: Some("/my data".into()),
            ..Default::default()
        };
        let in_container = || Situation { has_containers: true, ..Default::default() };
        let volume = || Situation { is_volume: true, ..on_host() };
        let root = Situation { unmounts: of("/"), ..Default::default() };
        let bind = Situation { is_own_path_root: false, ..on_host() };
        let unflushed = Situation { has_unflushed_writes: true, ..on_host() };
        // Each case ends with words that the remedy must have, and with words that it must not have.
        #[rustfmt::skip]
        let cases = [
            (Fault::DeviceGone, Driver::Ext4, on_host(), "attach the disk again", "fsck"),
            (Fault::ShutDown, Driver::Xfs, on_host(), "xfs_repair /dev/sdb", "-l"),
            (Fault::ReadOnly, Driver::Ext4, volume(), "e2fsck -f /dev/sdb", "umount"),
            (Fault::Damaged, Driver::Ext4, root, "drain the node", "umount"),
            (Fault::Suspended("pool".to_owned()), Driver::Ext4, on_host(), "dmsetup resume pool", "umount"),
            (Fault::Frozen, Driver::Ext4, on_host(), "`fsfreeze --unfreeze '/my data'`", "mktemp"),
            (Fault::Frozen, Driver::Ext4, Situation::default(), "mount /dev/sdb", "/my data"),
            (Fault::Frozen, Driver::Ext4, bind, "mount /dev/sdb", "/my data"),
            (Fault::Silent, Driver::Nfs, on_host(), "check the server and the network", "umount"),
            (Fault::Silent, Driver::Nfs, unflushed, "do not restart this node", "umount"),
            (Fault::Silent, Driver::Fuse, on_host(), "/abort`", "umount"),
            (Fault::Disconnected, Driver::Fuse, on_host(), "`umount -c -l '/my data'`; mount it again", "containers"),
            (Fault::Disconnected, Driver::Fuse, volume(), "delete the pods", "umount"),
            (Fault::Stale, Driver::Nfs, in_container(), "restart these containers", "mount it"),
            (Fault::OverQuota(Shortage::Blocks), Driver::Xfs, on_host(), "raise its quota", "enlarge"),
        ];
        for (fault, driver, situation, words, wrong_words) in cases {
            let verdict = Verdict {
                driver,
                device: Some("/dev/sdb".to_owned()),
                lasting_path: Some("/dev/sdb".into()),
                ..Verdict::ok()
            };
            let sentence = in_a_sentence(&fault.remedies(&verdict, &situation));
            assert_says(&sentence, words);
            assert!(!sentence.contains(wrong_words), "{fault:?}: {sentence}");
        }
    }
}
