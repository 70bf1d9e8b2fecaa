//! The judgement on one filesystem, from its passive check and from what it has answered. No I/O happens here.

use mountscope_model::{
    event::{Health, Text},
    fstype::Driver,
    table::{Dev, Mount, split_options},
};
use mountscope_sys::clock::Monotonic;

use super::{
    Fault, FilesystemToCheck, Part, Reply, Shortage,
    passive::{Condition, Room, UnknownReason},
    reply::NO_ROOT,
    statfs::Answers,
};

const HAS_OLD_ERRORS: &str = "it works, but had errors before it was mounted, so plan an fsck";

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// The gravest comes first.
    pub faults: Vec<Fault>,
    /// Why it cannot be called healthy, although it may show no fault.
    pub unknown: Option<String>,
    pub has_old_errors: bool,
    /// The filesystem that has the faults. For an overlay, that can be one of its layers.
    pub origin: Dev,
    pub driver: Driver,
    /// The path of its block device.
    pub device: Option<String>,
    /// For a failure or for damage, a path that still leads to its disk once it has been unmounted.
    pub lasting_path: Option<Text>,
    /// What the kernel has logged of a failure or of damage.
    pub logged: Option<String>,
    /// Since when something has been waiting for its device or its server.
    pub waiting_since: Option<Monotonic>,
}

/// Whether a health check could tell anything that the passive check has not. Of a local filesystem it can
/// only learn whether there is room, which does not matter if it is read-only or if no path leads to it.
pub fn needs_asking(filesystem: &FilesystemToCheck, condition: &Condition) -> bool {
    let may_be_full = match condition.room {
        // The path of one that has been unmounted may lead to another, which the check would keep busy.
        Room::Unknown => condition.unknown_reason != Some(UnknownReason::NotFound),
        Room::Enough => filesystem.part != Part::Whole,
        Room::Lacking(_) => false,
    };
    condition.fault.is_none()
        && condition.unknown_reason != Some(UnknownReason::Waiting)
        && (filesystem.mount.is_remote()
            || filesystem.is_writable && !filesystem.is_covered && may_be_full)
}

/// Whether a server that refuses root's health check refuses the whole node. With Kerberos each user has credentials of
/// their own, and a FUSE server may answer each user differently.
fn speaks_for_all_users(mount: &Mount) -> bool {
    let is_by_user = |option: &[u8]| option.starts_with(b"sec=krb5") || option == b"multiuser";
    (mount.is_nfs() || mount.is_smb())
        && mount
            .super_options
            .as_ref()
            .is_some_and(|options| !split_options(options).any(is_by_user))
}

impl Verdict {
    pub fn ok() -> Self {
        Self {
            faults: Vec::new(),
            unknown: None,
            has_old_errors: false,
            origin: Dev::default(),
            driver: Driver::Other,
            device: None,
            lasting_path: None,
            logged: None,
            waiting_since: None,
        }
    }

    pub fn unknown(reason: impl ToString) -> Self {
        Self { unknown: Some(reason.to_string()), ..Self::ok() }
    }

    pub fn health(&self) -> Health {
        match (self.faults.first(), &self.unknown) {
            (Some(fault), _) => Health::Faulty(fault.kind()),
            (None, Some(_)) => Health::Unknown,
            (None, None) => Health::Ok,
        }
    }

    /// What is wrong, or why that is not known, as a clause about "it".
    pub fn detail(&self) -> Option<String> {
        let problem = self.faults.first().map(|fault| fault.problem(self, "its server"));
        problem.or(self.unknown.clone()).or(self.has_old_errors.then(|| HAS_OLD_ERRORS.to_owned()))
    }

    /// Whether a path can be looked up in the filesystem without a risk of hanging.
    pub fn is_safe_to_enter(&self) -> bool {
        self.faults.first().map_or(self.unknown.is_none(), Fault::allows_lookups)
    }

    /// The verdict of the passive check alone.
    pub fn of_condition(condition: &Condition, is_writable: bool) -> Self {
        let mut faults = Vec::from_iter(condition.fault.clone());
        if let Room::Lacking(shortage) = condition.room
            && is_writable
            && !faults.iter().any(Fault::is_failure)
        {
            faults.push(Fault::Full(shortage));
        }
        faults.extend(condition.is_damaged.then_some(Fault::Damaged));
        Self {
            faults,
            unknown: condition.unknown_reason.map(|reason| reason.to_string()),
            has_old_errors: condition
                .superblock_state
                .as_ref()
                .is_some_and(|state| state.has_errors),
            origin: condition.dev,
            driver: condition.fs_type.map_or(Driver::Other, |fs_type| fs_type.driver),
            device: condition.device.clone(),
            lasting_path: condition.lasting_path.clone(),
            logged: condition.logged.clone(),
            waiting_since: condition.waiting_since,
        }
    }

    /// The verdict on a filesystem that [needs asking](needs_asking), from what it has answered so far.
    pub fn of_answers(
        filesystem: &FilesystemToCheck,
        condition: &Condition,
        answers: Answers,
    ) -> Self {
        let mount = &*filesystem.mount;
        let mut verdict = Self::of_condition(condition, filesystem.is_writable);
        let is_unprivileged =
            condition.superblock_state.as_ref().is_some_and(|state| state.is_unprivileged);
        let unknown = |reason: &str| Err(reason.to_owned());
        let found = match answers.reply {
            _ if answers.silent_since.is_some() && mount.is_remote() => Ok(Some(Fault::Silent)),
            Some(Reply::Alive(space)) if mount.is_fuse() && space.is_blank && is_unprivileged => {
                unknown(
                    "it was mounted in a user namespace, and its server cannot be asked from outside",
                )
            }
            Some(Reply::Alive(space)) => {
                let is_quota = matches!(filesystem.part, Part::Project(_));
                let shortage =
                    Shortage::of(&space, mount.fs_type()).filter(|_| filesystem.is_writable);
                Ok(shortage.map(if is_quota { Fault::OverQuota } else { Fault::Full }))
            }
            Some(Reply::Dead(_, error)) if !mount.is_remote() => Err(error),
            Some(Reply::Dead(Fault::Refused, error)) if !speaks_for_all_users(mount) => Err(
                format!("its server has answered root with \"{error}\", and may admit other users"),
            ),
            Some(Reply::Dead(Fault::Stale, error)) if error == NO_ROOT && !mount.is_smb() => {
                Err(format!("its server has answered with \"{error}\""))
            }
            Some(Reply::Dead(Fault::ServerError(error), _)) if mount.is_fuse() => {
                Ok(Some(Fault::AnswersWithError(error)))
            }
            Some(Reply::Dead(fault, _)) => Ok(Some(fault)),
            _ => unknown("it has not been asked yet"),
        };
        // A fault lasts until the filesystem has answered well. Good news lasts only until a check fails.
        match found {
            Ok(Some(fault)) => {
                verdict.faults.insert(0, fault);
                verdict.waiting_since = answers.silent_since;
            }
            Ok(None) => verdict.unknown = answers.obstacle.or(verdict.unknown),
            Err(reason) => verdict.unknown = answers.obstacle.or(Some(reason)),
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use mountscope_bpf::kernel::SuperblockState;
    use mountscope_model::space::{Space, Usage};

    use super::{
        Answers, Condition, Fault, Monotonic, Reply, Room, Shortage, UnknownReason, Verdict,
    };
    use crate::fixtures::{assert_says, filesystem};

    const DISK: &str = "2 1 8:16 / /data rw - ext4 /dev/sdb rw";
    const READ_ONLY_DISK: &str = "2 1 8:16 / /data ro - ext4 /dev/sdb rw";
    const NFS: &str = "2 1 0:50 / /data rw - nfs4 server:/export rw";
    const FUSE: &str = "2 1 0:51 / /data rw - fuse.sshfs server:/ rw";
    const UNKNOWN_TYPE: &str = "2 1 0:52 / /data rw - wekafs default rw";

    fn replied(reply: Reply) -> Answers {
        Answers { reply: Some(reply), ..Answers::default() }
    }

    /// The answer of a filesystem of 1 GiB and 1,000 inodes, which has this much left.
    fn alive(bytes: u64, inodes: u64) -> Answers {
        let usage = |total, available| Usage::of(1, total, available, available);
        let bytes = usage(1 << 30, bytes);
        replied(Reply::Alive(Space {
            block_bytes: 4096,
            is_blank: false,
            bytes,
            inodes: usage(1000, inodes),
        }))
    }

    fn dead(fault: Fault) -> Answers {
        replied(Reply::Dead(fault, "ERROR".to_owned()))
    }

    fn silent() -> Answers {
        Answers { silent_since: Some(Monotonic::ZERO), ..alive(1 << 29, 500) }
    }

    fn then_failed(answers: Answers) -> Answers {
        Answers { obstacle: Some("REASON".to_owned()), ..answers }
    }

    fn with_state(state: SuperblockState) -> Condition {
        Condition { superblock_state: Some(state), ..Condition::default() }
    }

    #[test]
    fn the_answers_give_a_health() {
        #[rustfmt::skip]
        let cases = [
            ("room", DISK, alive(1 << 29, 500), "ok"),
            ("no blocks", DISK, alive(0, 500), "full"),
            ("no inodes", DISK, alive(1 << 29, 0), "full"),
            ("full and read-only", READ_ONLY_DISK, alive(0, 0), "ok"),
            ("FUSE makes its inodes up", FUSE, alive(1 << 29, 0), "ok"),
            ("a server has left its counts unset", NFS, replied(Reply::Alive(Space::default())), "ok"),
            ("a disk has no server to be silent", DISK, then_failed(silent()), "unknown"),
            ("a disk has no server to be dead", DISK, dead(Fault::Stale), "unknown"),
            ("silent NFS", NFS, silent(), "unresponsive"),
            ("an unknown type may hang", UNKNOWN_TYPE, silent(), "unresponsive"),
            ("a soft timeout", NFS, dead(Fault::ServerError(String::new())), "unresponsive"),
            ("a FUSE server has answered", FUSE, dead(Fault::ServerError(String::new())), "io_errors"),
            ("a removed export", NFS, dead(Fault::Stale), "stale"),
            ("an exited server", FUSE, dead(Fault::Disconnected), "disconnected"),
            ("never asked", NFS, Answers::default(), "unknown"),
            ("good news is out of date", NFS, then_failed(alive(1 << 29, 500)), "unknown"),
            ("bad news is not", NFS, then_failed(dead(Fault::Stale)), "stale"),
        ];
        for (name, mount, answers, health) in cases {
            let verdict =
                Verdict::of_answers(&filesystem(&[mount]), &Condition::default(), answers);
            assert_eq!(verdict.health().as_str(), health, "{name}");
            assert_eq!(verdict.detail().is_none(), health == "ok", "{name}");
        }
    }

    #[test]
    fn a_good_reply_does_not_overrule_what_the_passive_check_left_open() {
        let blank = || replied(Reply::Alive(Space { is_blank: true, ..Space::default() }));
        let unprivileged =
            || with_state(SuperblockState { is_unprivileged: true, ..Default::default() });
        let with_errors = with_state(SuperblockState { has_errors: true, ..Default::default() });
        let no_probes =
            Condition { unknown_reason: Some(UnknownReason::NoProbes), ..Default::default() };
        #[rustfmt::skip]
        let cases = [
            (DISK, alive(1 << 29, 500), no_probes, "unknown", "need root"),
            (DISK, alive(1 << 29, 500), with_errors, "ok", "plan an fsck"),
            (FUSE, blank(), unprivileged(), "unknown", "user namespace"),
            (FUSE, blank(), Condition::default(), "ok", ""),
            (FUSE, alive(1 << 29, 500), unprivileged(), "ok", ""),
        ];
        for (mount, answers, condition, health, detail) in cases {
            let verdict = Verdict::of_answers(&filesystem(&[mount]), &condition, answers);
            assert_eq!(verdict.health().as_str(), health, "{mount} with {condition:?}");
            assert_says(&verdict.detail().unwrap_or_default(), detail);
        }
    }

    #[test]
    fn a_filesystem_can_have_several_faults_unless_it_has_failed() {
        let full = Fault::Full(Shortage::Blocks);
        #[rustfmt::skip]
        let cases = [
            (None, true, true, vec![full.clone(), Fault::Damaged]),
            (None, true, false, vec![Fault::Damaged]),
            (Some(Fault::Frozen), false, true, vec![Fault::Frozen, full]),
            (Some(Fault::ShutDown), false, true, vec![Fault::ShutDown]),
        ];
        for (fault, is_damaged, is_writable, expected) in cases {
            let condition = Condition {
                fault,
                is_damaged,
                room: Room::Lacking(Shortage::Blocks),
                ..Condition::default()
            };
            assert_eq!(Verdict::of_condition(&condition, is_writable).faults, expected);
        }
    }
}
