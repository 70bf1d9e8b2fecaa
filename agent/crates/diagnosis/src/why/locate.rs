//! Finds where a path leads, for `check` and `list`, without a risk of hanging.
//!
//! The table leads to the last mount point on the path, once the kernel has confirmed that the mount is
//! still there. A worker looks at the names below that, if there are any. Unlike `why`, this sends no
//! health check first, and where the kernel cannot be asked the table's answer stands.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_engine::findings::Draft;
use mountscope_engine::{Fields, Handle};
use mountscope_model::event::FindingKind;
use mountscope_model::{
    answers::{Check, Position},
    event::Text,
    fstype::{Class, Driver, FsType},
    table::{Dev, Entry, Mount, Table, Uid},
};
use mountscope_worker::{
    Pool, WorkerError,
    findings::{Place, WalkEnd},
    protocol::Locate,
};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::links::{Symlink, Walk, names_below};

/// How long the lookups for one path may take.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);
/// A filesystem that has let a lookup time out is asked nothing for this long.
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(3);
const MAX_CONCURRENT_LOOKUPS: usize = 16;
/// Of those, how many may be in one filesystem, so that a hung one leaves room for the others.
const MAX_LOOKUPS_PER_FILESYSTEM: usize = 2;
/// How often one path is tried again because the kernel and the table disagree.
const MAX_DISAGREEMENTS: usize = 4;

/// The table in which paths are located.
#[derive(Clone)]
pub enum Tables {
    Kept(Handle),
    /// One that has just been read from the kernel, with the thread whose it is unless it is ours.
    JustRead(Arc<Table>, Option<u32>),
}

/// Where a path leads.
pub struct Located {
    pub path: Text,
    /// The mount that is visible there.
    pub mount: Option<Entry>,
    pub position: Position,
    /// Why some of the path was only compared with the table.
    pub unchecked: Option<Obstacle>,
}

impl Located {
    /// The answer of `check` for the path that was looked up.
    pub fn into_check(self, path: Text) -> Check {
        let mount = self.mount.as_ref().map(Entry::to_event);
        let unchecked = self.unchecked.map(|obstacle| obstacle.to_string());
        Check { path, mounted: mount.is_some(), mount, unchecked, position: self.position }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("the filesystem on {0} does not answer")]
    Silent(Text),
    #[error("a lookup in the {1} on {0} could mount something, or lead into another process")]
    Special(Text, Text),
    #[error("the mounts on the path keep changing")]
    Changing,
    #[error("too many other paths are being looked up")]
    Busy,
    #[error(transparent)]
    Worker(WorkerError),
}

#[derive(Clone)]
pub struct Locator {
    tables: Tables,
    workers: Pool,
    slots: Arc<Semaphore>,
    queues: Arc<Mutex<HashMap<Dev, Arc<Queue>>>>,
}

/// The lookups that may have to wait for one filesystem.
struct Queue {
    slots: Semaphore,
    paused_until: Mutex<Instant>,
}

/// Whether a walk looks at the names inside a mount.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Entering {
    Yes,
    OnlyForCachedSymlink,
    No,
}

/// What the table says of a path.
struct Plan {
    /// The last mount on the path.
    entry: Entry,
    /// The filesystem that a lookup below that mount is most likely to wait for, with its target.
    waits_for: (Dev, Text),
    has_no_children: bool,
}

impl Plan {
    fn of(path: &Text, table: &Table) -> Option<Self> {
        let entry = table.containing(path)?;
        let mount = &*entry.mount;
        let slowest = table.remote_above(mount).last().unwrap_or(mount);
        Some(Self {
            entry: entry.clone(),
            waits_for: (slowest.dev, slowest.target.clone()),
            has_no_children: table.children_of(mount.id).next().is_none(),
        })
    }
}

/// The mounts that a rename may have moved to or from `path` without a worker noticing, with their targets.
fn at_risk_of_rename(path: &Text, table: &Table) -> Vec<(Uid, Text)> {
    let Some(Entry { mount, .. }) = table.containing(path) else { return Vec::new() };
    // A remote filesystem is walked in a clone, which lacks the mounts inside it.
    let is_cloned = mount.is_remote() && mount.target != *path;
    let children = table.children_of(mount.id).take_while(|_| is_cloned);
    let mounts = children.filter_map(|uid| table.get(uid)).chain([&**mount]);
    mounts.map(|mount| (mount.uid, mount.target.clone())).collect()
}

/// Whether no name may be looked up in a mount: autofs would mount something, and procfs has links whose
/// text does not say where they lead.
fn is_special(mount: &Mount) -> bool {
    let FsType { class, driver } = mount.fs_type();
    class == Class::Automount || driver == Driver::Proc
}

impl Locator {
    pub fn new(tables: Tables, workers: Pool) -> Self {
        let slots = Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS));
        Self { tables, workers, slots, queues: Arc::default() }
    }

    pub async fn locate(&self, written: &Text, timeout: Duration) -> Located {
        self.walk(Walk::along(written), written, timeout, |_| Entering::Yes).await
    }

    /// Follows a path, which may have `..` in it, until it enters a filesystem with a server. That is asked nothing.
    pub async fn as_far_as_is_local(&self, written: &Text, timeout: Duration) -> Text {
        let entering = |mount: &Mount| if mount.is_remote() { Entering::No } else { Entering::Yes };
        self.as_far_as_allowed(written, timeout, entering).await
    }

    /// The same, but `entering` decides for each mount.
    pub(crate) async fn as_far_as_allowed(
        &self,
        written: &Text,
        timeout: Duration,
        entering: impl Fn(&Mount) -> Entering,
    ) -> Text {
        let walk = Walk::along_any(written);
        let start = walk.path.clone();
        let entering =
            |mount: &Mount| if timeout.is_zero() { Entering::No } else { entering(mount) };
        self.walk(walk, &start, timeout, entering).await.path
    }

    async fn walk(
        &self,
        mut walk: Walk,
        written: &Text,
        timeout: Duration,
        entering: impl Fn(&Mount) -> Entering,
    ) -> Located {
        let mut time_left = timeout;
        let mut disagreements = 0;
        loop {
            let (plan, position) = self.plan(&walk.path).await;
            let end_at = |path: &Text, mount, unchecked| Located {
                path: path.clone(),
                mount,
                position,
                unchecked,
            };
            let Some(plan) = plan else { return end_at(written, None, None) };
            let top = &plan.entry.mount.target;
            let names = names_below(&walk.path, top);
            if names.is_empty() && walk.is_at_end() {
                return end_at(&walk.path, Some(plan.entry), None);
            }
            let entering = entering(&plan.entry.mount);
            if entering == Entering::No {
                return end_at(&walk.path, None, None);
            }
            // Waiting for the table has a limit of its own, and must not be blamed on a filesystem.
            let began = Instant::now();
            let found = self.look_up(&plan, &names, entering, time_left).await;
            time_left = time_left.saturating_sub(began.elapsed());
            let obstacle = match found {
                Ok(WalkEnd::Exists) if !walk.is_at_end() => {
                    walk.step_up();
                    continue;
                }
                Ok(WalkEnd::Symlink { index, link }) => {
                    match walk.follow(Symlink::among(top, &names, index, link)) {
                        Ok(()) => continue,
                        Err(_) => return end_at(written, None, None),
                    }
                }
                Ok(WalkEnd::Exists | WalkEnd::NoDirectory) => None,
                Ok(WalkEnd::OtherMount) => match &self.tables {
                    Tables::Kept(_) if disagreements == MAX_DISAGREEMENTS => {
                        Some(Obstacle::Changing)
                    }
                    Tables::Kept(engine) => {
                        // Most often something has just been mounted, which the table knows by now.
                        if disagreements > 0 {
                            engine.reconcile();
                        }
                        disagreements += 1;
                        continue;
                    }
                    // The table was right a moment ago, when the question had been asked already.
                    Tables::JustRead(..) => None,
                },
                Ok(WalkEnd::NotCached) if is_special(&plan.entry.mount) => {
                    Some(Obstacle::Special(top.clone(), plan.entry.mount.fstype.clone()))
                }
                Ok(WalkEnd::NotCached) => Some(Obstacle::Silent(plan.waits_for.1)),
                Err(obstacle) => Some(obstacle),
            };
            return end_at(if walk.is_at_end() { &walk.path } else { written }, None, obstacle);
        }
    }

    /// The kernel sends no notification when a directory above a mount is renamed, so it is asked again about
    /// the mounts that the plan rests on.
    async fn plan(&self, path: &Text) -> (Option<Plan>, Position) {
        let engine = match &self.tables {
            Tables::Kept(engine) => engine,
            Tables::JustRead(table, _) => return (Plan::of(path, table), Position::default()),
        };
        let at_risk = engine.last_table(|table| at_risk_of_rename(path, table));
        engine.look_again(at_risk.iter().map(|(uid, _)| *uid).collect());
        // A mount that the table did not have a moment ago can have been renamed since, too.
        let if_confirmed = engine.current_table(Fields::Known, |view| {
            let is_confirmed =
                at_risk_of_rename(path, view.table) == at_risk || view.position.stale;
            is_confirmed.then(|| (Plan::of(path, view.table), view.position))
        });
        if let Some(planned) = if_confirmed.await {
            return planned;
        }
        let has_moved = |table: &Table| {
            let has_left = |(uid, target): &(Uid, Text)| {
                table.get(*uid).is_some_and(|mount| mount.target != *target)
            };
            at_risk.iter().any(has_left)
        };
        // A rename that has moved one mount will have moved its neighbours too.
        if engine.last_table(has_moved) {
            engine.reconcile();
        } else {
            let at_risk = engine.last_table(|table| at_risk_of_rename(path, table));
            engine.look_again(at_risk.into_iter().map(|(uid, _)| uid).collect());
        }
        engine
            .current_table(Fields::Known, |view| (Plan::of(path, view.table), view.position))
            .await
    }

    async fn look_up(
        &self,
        plan: &Plan,
        names: &[Text],
        entering: Entering,
        timeout: Duration,
    ) -> Result<WalkEnd, Obstacle> {
        if names.is_empty() {
            return Ok(WalkEnd::Exists);
        }
        let mount = &plan.entry.mount;
        let (dev, slowest) = &plan.waits_for;
        let deadline = Instant::now() + timeout;
        let queue = self.queue_for(*dev);
        let slots = async { (queue.slots.acquire().await, self.slots.acquire().await) };
        let _slots = timeout_at(deadline, slots).await.map_err(|_| Obstacle::Busy)?;
        let is_paused = Instant::now() < *queue.paused_until.lock();
        let (thread, is_unresponsive) = match &self.tables {
            Tables::Kept(engine) => {
                let is_silent = |draft: &Draft| {
                    draft.kind == FindingKind::Unresponsive
                        && draft.affected.filesystem == Some(mount.dev)
                };
                (None, mount.is_remote() && engine.findings().any(is_silent))
            }
            Tables::JustRead(_, thread) => (*thread, false),
        };
        let job = Locate {
            place: Place::of(mount, thread),
            names: names.to_vec(),
            has_no_children: plan.has_no_children,
            is_remote: mount.is_remote(),
            is_spared: entering == Entering::OnlyForCachedSymlink,
            may_ask: (!is_paused && !is_unresponsive && !is_special(mount)).then_some(*dev),
        };
        self.workers.run_until(job, deadline).await.map_err(|error| match error {
            WorkerError::Stopped => {
                *queue.paused_until.lock() = Instant::now() + PAUSE_AFTER_SILENCE;
                Obstacle::Silent(slowest.clone())
            }
            error => Obstacle::Worker(error),
        })
    }

    fn queue_for(&self, dev: Dev) -> Arc<Queue> {
        let now = Instant::now();
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| Arc::strong_count(queue) > 1 || now < *queue.paused_until.lock());
        let new = || {
            let slots = Semaphore::new(MAX_LOOKUPS_PER_FILESYSTEM);
            Arc::new(Queue { slots, paused_until: Mutex::new(now) })
        };
        queues.entry(dev).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::{Plan, Table, at_risk_of_rename, is_special};
    use crate::fixtures::table;

    fn node() -> Table {
        table(&[
            "2 1 0:50 / /nfs rw - nfs4 server:/export rw",
            "3 2 8:16 / /nfs/disk rw - ext4 /dev/sdb rw",
            "4 1 0:51 / /auto rw - autofs systemd-1 rw",
            "5 1 0:52 / /proc rw - proc proc rw",
        ])
    }

    #[test]
    fn a_lookup_starts_at_the_last_mount_and_a_wait_is_blamed_on_the_server_above() {
        // Each case has a path, its mount, what a lookup waits for, and whether a lookup is forbidden there.
        #[rustfmt::skip]
        let cases = [
            ("/etc/hosts", "/", "/", false),
            ("/nfs/file", "/nfs", "/nfs", false),
            ("/nfs/disk/file", "/nfs/disk", "/nfs", false),
            ("/auto/home", "/auto", "/auto", true),
            ("/proc/1/root", "/proc", "/proc", true),
        ];
        for (path, target, waits_for, is_forbidden) in cases {
            let plan = Plan::of(&path.into(), &node()).unwrap();
            assert_eq!(plan.entry.mount.target, target.into(), "{path}");
            assert_eq!(plan.waits_for.1, waits_for.into(), "{path}");
            assert_eq!(is_special(&plan.entry.mount), is_forbidden, "{path}");
        }
    }

    #[test]
    fn the_mounts_inside_a_remote_one_are_confirmed_before_a_lookup_in_it() {
        #[rustfmt::skip]
        let cases: &[(&str, &[&str])] = &[
            ("/etc/hosts", &["/"]),
            ("/nfs", &["/nfs"]),
            ("/nfs/file", &["/nfs/disk", "/nfs"]),
        ];
        for (path, expected) in cases {
            let at_risk = at_risk_of_rename(&(*path).into(), &node());
            assert_eq!(
                Vec::from_iter(at_risk.iter().map(|(_, target)| target.to_string())),
                *expected
            );
        }
    }
}
