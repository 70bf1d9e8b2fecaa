//! The judgement on one filesystem, in words for an operator.

use super::reply::Reply;
use crate::{
    event::{Health, Text},
    table::{Dev, Mount},
    vitals::Condition,
    worker::findings::Resource,
};

#[derive(Clone)]
pub struct Verdict {
    pub health: Health,
    /// What is wrong, or why that is not known, as a clause about "it". It may be empty for `ok`.
    pub detail: String,
    /// What mends it. This is empty unless something is wrong.
    pub remedy: String,
    /// The filesystem whose vitals show the trouble. For an overlay, that is one of its layers.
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

    /// The verdict that a condition gives by itself, if it shows trouble.
    pub(super) fn of_trouble(condition: &Condition, target: &Text) -> Option<Self> {
        let health = condition.trouble.as_ref()?.health();
        let (detail, remedy) = (condition.problem(), condition.remedy(target));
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

    /// The verdict on a filesystem whose condition shows no trouble, from its reply to a probe.
    pub(super) fn of_reply(
        reply: Reply,
        mount: &Mount,
        is_writable: bool,
        condition: &Condition,
    ) -> Self {
        let sick = |health, detail: &str, remedy: &str| Self {
            health,
            detail: detail.to_owned(),
            remedy: remedy.to_owned(),
            origin: None,
        };
        let remount = "unmount it and mount it again, and then restart the containers that use it";
        let is_unprivileged = condition.signs.as_ref().is_some_and(|signs| signs.is_unprivileged);
        match reply {
            Reply::Alive(space) => match space.out_of.filter(|_| is_writable) {
                Some(Resource::Blocks) => sick(
                    Health::Full,
                    "it has no space left",
                    "delete files from it, or enlarge it",
                ),
                Some(Resource::Files) => sick(
                    Health::Full,
                    "it has used up its inodes, so no file can be made",
                    "delete files from it, or give it more inodes",
                ),
                None if mount.is_fuse() && space.is_blank && is_unprivileged => Self::unknown(
                    "it was mounted in a user namespace, and its server cannot be asked from outside",
                ),
                None => Self::without_reply(condition),
            },
            Reply::Dead(_, error) if !mount.is_served() => Self::unknown(error),
            Reply::Silent if !mount.is_served() => {
                Self::unknown("it did not answer `statfs` in time, and shows no reason for that")
            }
            Reply::Dead(Health::Disconnected, _) => {
                sick(Health::Disconnected, "its server has exited", remount)
            }
            Reply::Dead(Health::Stale, _) => {
                sick(Health::Stale, "its server no longer has this directory", remount)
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

    /// The verdict on a filesystem whose condition shows no trouble, and that need not be asked more.
    pub(super) fn without_reply(condition: &Condition) -> Self {
        match (condition.doubt, &condition.signs) {
            (Some(doubt), _) => Self::unknown(doubt),
            (None, Some(signs)) if signs.has_errors => Self {
                detail:
                    "it works, but has met errors and was told to carry on: see `dmesg`, and plan \
                         an fsck"
                        .to_owned(),
                ..Self::ok()
            },
            (None, _) => Self::ok(),
        }
    }
}

pub(super) const SILENT: &str = "its server does not answer, so whatever touches it will hang";
