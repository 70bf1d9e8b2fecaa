//! The judgement on one filesystem, in words for an operator.

use mountscope_engine::passive_checks::Condition;
use mountscope_model::{
    event::{Health, Text},
    table::{Dev, Mount},
};

use super::{filesystem::FilesystemToCheck, reply::Reply, space::Shortage};

pub(super) const SILENT: &str = "its server does not answer, so whatever touches it will hang";
const CARRIES_ON: &str =
    "it works, but has met errors and was told to carry on: see `dmesg`, and plan an fsck";

#[derive(Clone)]
pub struct Verdict {
    pub health: Health,
    /// What is wrong, or why that is not known, as a clause about "it". It may be empty for `ok`.
    pub detail: String,
    /// What fixes it. This is empty unless something is wrong.
    pub remedy: String,
    /// The filesystem whose passive check shows the fault. For an overlay, that is one of its layers.
    pub origin: Option<Dev>,
}

impl Verdict {
    pub(super) fn ok() -> Self {
        Self { health: Health::Ok, detail: String::new(), remedy: String::new(), origin: None }
    }

    pub fn unknown(reason: impl ToString) -> Self {
        Self { health: Health::Unknown, detail: reason.to_string(), ..Self::ok() }
    }

    /// Whether a path can be looked up in the filesystem without a risk of hanging.
    pub fn is_safe_to_enter(&self) -> bool {
        matches!(self.health, Health::Ok | Health::Full | Health::ReadOnly)
    }

    /// The verdict that a condition gives by itself, if it shows a fault.
    pub(super) fn of_fault(condition: &Condition, target: &Text) -> Option<Self> {
        let health = condition.fault.as_ref()?.health();
        let detail = condition.problem();
        let remedy = condition.remedy(target);
        Some(Self { health, detail, remedy, origin: Some(condition.dev) })
    }

    pub(super) fn unresponsive(detail: &str, mount: &Mount) -> Self {
        let first =
            if mount.is_fuse() { "restart its server" } else { "check the server and the network" };
        let remedy = format!(
            "{first}, or get rid of the mount with `umount --lazy \
             --no-canonicalize {}`",
            mount.target.for_shell()
        );
        Self { health: Health::Unresponsive, detail: detail.to_owned(), remedy, origin: None }
    }

    /// The verdict on a filesystem whose condition shows no fault, from its reply to a check.
    pub(super) fn of_reply(
        reply: Reply,
        filesystem: &FilesystemToCheck,
        condition: &Condition,
    ) -> Self {
        let mount = &*filesystem.mount;
        let faulty = |health, detail: &str, remedy: &str| Self {
            health,
            detail: detail.to_owned(),
            remedy: remedy.to_owned(),
            origin: None,
        };
        let remount = "unmount it and mount it again, and then restart the containers that use it";
        let is_unprivileged =
            condition.superblock_state.as_ref().is_some_and(|state| state.is_unprivileged);
        match reply {
            Reply::Alive(space) => {
                match Shortage::of(&space, mount).filter(|_| filesystem.is_writable) {
                    Some(Shortage::Blocks) => faulty(
                        Health::Full,
                        "it has no space left",
                        "delete files from it, or enlarge it",
                    ),
                    Some(Shortage::Inodes) => faulty(
                        Health::Full,
                        "it has used up its inodes, so no file can be made",
                        "delete files from it, or give it more inodes",
                    ),
                    None if mount.is_fuse() && space.is_blank && is_unprivileged => Self::unknown(
                        "it was mounted in a user namespace, and its server cannot be asked from outside",
                    ),
                    None => Self::without_reply(condition),
                }
            }
            Reply::Dead(_, error) if !mount.is_remote() => Self::unknown(error),
            Reply::Silent if !mount.is_remote() => {
                Self::unknown("it did not answer `statfs` in time, and shows no reason for that")
            }
            Reply::Dead(Health::Disconnected, _) => {
                faulty(Health::Disconnected, "its server has exited", remount)
            }
            Reply::Dead(Health::Stale, _) => {
                faulty(Health::Stale, "its server no longer has this directory", remount)
            }
            Reply::Dead(_, error) => {
                Self::unresponsive(&format!("its server does not work ({error})"), mount)
            }
            Reply::Silent => Self::unresponsive(SILENT, mount),
            Reply::Inconclusive(reason) | Reply::NoWorker(reason) => Self::unknown(reason),
            Reply::TooLate => {
                Self::unknown("the time ran out before it could be asked or had answered")
            }
            Reply::WorkerDied => Self::unknown("the process that was to ask it died"),
        }
    }

    /// The verdict on a filesystem whose condition shows no fault, and that need not be asked more.
    pub(super) fn without_reply(condition: &Condition) -> Self {
        match (condition.unknown_reason, &condition.superblock_state) {
            (Some(reason), _) => Self::unknown(reason),
            (None, Some(state)) if state.has_errors => {
                Self { detail: CARRIES_ON.to_owned(), ..Self::ok() }
            }
            (None, _) => Self::ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use mountscope_bpf::kernel::SuperblockState;
    use mountscope_engine::passive_checks::{Fault, UnknownReason};
    use mountscope_worker::findings::{Space, Usage};

    use super::{Condition, Health, Reply, Verdict};
    use crate::fixtures::{assert_says, dev, filesystem};

    const DISK: &str = "2 1 8:16 / /data rw - ext4 /dev/sdb rw";
    const READ_ONLY_DISK: &str = "2 1 8:16 / /data ro - ext4 /dev/sdb rw";
    const NFS: &str = r"2 1 0:50 / /my\040data rw - nfs4 server:/export rw";
    const FUSE: &str = "2 1 0:51 / /data rw - fuse.sshfs server:/ rw";
    const UNKNOWN_TYPE: &str = "2 1 0:52 / /data rw - wekafs default rw";

    /// The reply of a filesystem of 1 GiB and 1,000 inodes, which has this much left.
    fn alive(bytes: u64, inodes: u64) -> Reply {
        let usage = |total, available| Usage { total, used: total - available, available };
        Reply::Alive(Space {
            block_bytes: 4096,
            is_blank: false,
            bytes: usage(1 << 30, bytes),
            inodes: usage(1000, inodes),
        })
    }

    fn dead(health: Health) -> Reply {
        Reply::Dead(health, "ERROR".to_owned())
    }

    fn with_state(state: SuperblockState) -> Condition {
        Condition { superblock_state: Some(state), ..Condition::default() }
    }

    #[test]
    fn a_reply_gives_a_health_and_a_remedy() {
        use Health::{Disconnected, Full, Ok, Stale, Unknown, Unresponsive};
        #[rustfmt::skip]
        let cases = [
            ("room", DISK, alive(1 << 29, 500), Ok, ""),
            ("no blocks", DISK, alive(0, 500), Full, "enlarge it"),
            ("no inodes", DISK, alive(1 << 29, 0), Full, "more inodes"),
            ("neither", DISK, alive(0, 0), Full, "enlarge it"),
            ("full and read-only", READ_ONLY_DISK, alive(0, 0), Ok, ""),
            ("FUSE makes its inodes up", FUSE, alive(1 << 29, 0), Ok, ""),
            ("a server has left its counts unset", NFS, Reply::Alive(Space::default()), Ok, ""),
            ("a disk has no server to be silent", DISK, Reply::Silent, Unknown, ""),
            ("a disk has no server to be dead", DISK, dead(Unresponsive), Unknown, ""),
            ("silent NFS", NFS, Reply::Silent, Unresponsive, "check the server and the network"),
            ("a path is quoted", NFS, Reply::Silent, Unresponsive, "--lazy --no-canonicalize '/my data'"),
            ("silent FUSE", FUSE, Reply::Silent, Unresponsive, "restart its server"),
            ("an unknown type may hang", UNKNOWN_TYPE, Reply::Silent, Unresponsive, "check the server"),
            ("a soft timeout", NFS, dead(Unresponsive), Unresponsive, "check the server"),
            ("a removed export", NFS, dead(Stale), Stale, "mount it again"),
            ("an exited server", FUSE, dead(Disconnected), Disconnected, "restart the containers"),
            ("our deadline", NFS, Reply::TooLate, Unknown, ""),
            ("our worker died", NFS, Reply::WorkerDied, Unknown, ""),
            ("no worker", NFS, Reply::NoWorker("REASON".to_owned()), Unknown, ""),
            ("inconclusive", NFS, Reply::Inconclusive("REASON".to_owned()), Unknown, ""),
        ];
        for (name, mount, reply, health, remedy) in cases {
            let verdict = Verdict::of_reply(reply, &filesystem(&[mount]), &Condition::default());
            assert_eq!(verdict.health, health, "{name}");
            assert_says(&verdict.remedy, remedy);
            assert_eq!(verdict.remedy.is_empty(), remedy.is_empty(), "{name}");
            assert_eq!(verdict.detail.is_empty(), health == Ok, "{name}");
        }
    }

    #[test]
    fn a_good_reply_does_not_overrule_what_the_passive_check_left_open() {
        let blank = || Reply::Alive(Space { is_blank: true, ..Space::default() });
        let unprivileged =
            || with_state(SuperblockState { is_unprivileged: true, ..Default::default() });
        let with_errors = with_state(SuperblockState { has_errors: true, ..Default::default() });
        let no_probes =
            Condition { unknown_reason: Some(UnknownReason::NoProbes), ..Default::default() };
        #[rustfmt::skip]
        let cases = [
            (DISK, alive(1 << 29, 500), no_probes, Health::Unknown, "need root"),
            (DISK, alive(1 << 29, 500), with_errors, Health::Ok, "plan an fsck"),
            (FUSE, blank(), unprivileged(), Health::Unknown, "user namespace"),
            (FUSE, blank(), Condition::default(), Health::Ok, ""),
            (FUSE, alive(1 << 29, 500), unprivileged(), Health::Ok, ""),
        ];
        for (mount, reply, condition, health, detail) in cases {
            let verdict = Verdict::of_reply(reply, &filesystem(&[mount]), &condition);
            assert_eq!(verdict.health, health, "{mount} with {condition:?}");
            assert_says(&verdict.detail, detail);
        }
    }

    #[test]
    fn a_fault_gives_a_verdict_that_names_its_filesystem() {
        #[rustfmt::skip]
        let cases = [
            (Fault::DeviceGone, Health::Failed, "attach the disk again"),
            (Fault::ShutDown, Health::Failed, "fsck"),
            (Fault::ReadOnly, Health::ReadOnly, "fsck"),
            (Fault::Suspended("pool".to_owned()), Health::Stalled, "dmsetup resume pool"),
            (Fault::NoProgress, Health::Stalled, "dmesg"),
            (Fault::Frozen, Health::Stalled, "fsfreeze --unfreeze /data"),
            (Fault::Disconnected, Health::Disconnected, "mount it again"),
        ];
        for (fault, health, remedy) in cases {
            let condition =
                Condition { dev: dev("8:16"), fault: Some(fault), ..Condition::default() };
            let verdict = Verdict::of_fault(&condition, &"/data".into()).unwrap();
            assert_eq!((verdict.health, verdict.origin), (health, Some(dev("8:16"))));
            assert_says(&verdict.remedy, remedy);
        }
        assert!(Verdict::of_fault(&Condition::default(), &"/data".into()).is_none());
    }
}
