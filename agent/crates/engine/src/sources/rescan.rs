//! The source for any kernel and any user: re-reads mountinfo when it may have changed.

use std::{
    os::fd::AsFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mountscope_model::table::{Mount, Table};
use mountscope_sys::{procfs::Procfs, statmount};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::Notify;

use super::{
    contract::{Freshness, Progress},
    error::SourceError,
    snapshot::Mountinfo,
    throttle::{Throttle, cpu_time},
    uids::Uids,
};

const MIN_PAUSE: Duration = Duration::from_millis(20);
/// Up to this height, asking the kernel about each mount of a tall stack takes a few milliseconds.
const TALL_STACK: usize = 1024;

pub struct Rescan {
    mountinfo: Mountinfo,
    changed: Arc<AtomicBool>,
    /// When the latest read began.
    read_at: Instant,
    for_changes: Throttle,
    for_queries: Throttle,
    for_reconciliation: Throttle,
    /// The kernel's unique id for each id in mountinfo, on kernels that have unique ids. The ids in
    /// mountinfo are reused at once, so they cannot tell a new mount from an old one.
    unique_ids: HashMap<u32, u64>,
    uids: Uids,
}

impl Rescan {
    /// `wake` is notified when the kernel signals a change.
    pub fn new(mountinfo: Mountinfo, wake: Arc<Notify>) -> Result<Self, SourceError> {
        let changed = Arc::new(AtomicBool::new(false));
        let procfs = mountinfo.procfs.clone();
        let flag = Arc::downgrade(&changed);
        thread::Builder::new()
            .name("mountinfo-poll".to_owned())
            .spawn(move || watch(&procfs, &flag, &wake))?;
        Ok(Self {
            mountinfo,
            changed,
            read_at: Instant::now(),
            for_changes: Throttle::new(20, MIN_PAUSE),
            for_queries: Throttle::new(3, Duration::ZERO),
            for_reconciliation: Throttle::for_reconciliation(),
            unique_ids: HashMap::default(),
            uids: Uids::new(),
        })
    }

    fn scan(&mut self, table: &mut Table) -> Result<(), SourceError> {
        let mut mounts = self.mountinfo.read()?;
        let before = std::mem::take(&mut self.unique_ids);
        // Beside a tall stack, asking for the unique ids would take twice as long as the read itself.
        if !has_tall_stack(&mounts) {
            self.unique_ids = unique_ids(&before);
        }
        for mount in &mut mounts {
            let ids = before.get(&mount.id).zip(self.unique_ids.get(&mount.id));
            let known = table
                .by_id(mount.id)
                .filter(|known| is_same(known, mount, ids.map(|(before, now)| before == now)));
            mount.uid = known.map_or_else(|| self.uids.next(), |known| known.uid);
        }
        table.replace(mounts);
        Ok(())
    }
}

fn has_tall_stack(mounts: &[Mount]) -> bool {
    let mut heights = HashMap::<&[u8], usize>::default();
    mounts.iter().any(|mount| {
        let height = heights.entry(&mount.target).or_default();
        *height += 1;
        *height >= TALL_STACK
    })
}

/// Whether `known`, from the table, and `read`, which has the same id in mountinfo, are one mount.
/// Without unique ids, a mount that has moved cannot be told from a new mount that reuses its id,
/// so it is treated as new.
fn is_same(known: &Mount, read: &Mount, same_unique_id: Option<bool>) -> bool {
    let same_place = || {
        known.target == read.target
            && known.source == read.source
            && known.root.as_ref().zip(read.root.as_ref()).is_some_and(|(known, read)| {
                read.strip_suffix(b"//deleted").unwrap_or(read) == &**known || known == read
            })
    };
    known.dev == read.dev
        && known.fstype == read.fstype
        && same_unique_id.unwrap_or_else(same_place)
}

/// Maps each mount's id in mountinfo to its unique id. The kernel is not asked again about the
/// mounts in `known`. The map is empty before Linux 6.8, which added unique ids.
fn unique_ids(known: &HashMap<u32, u64>) -> HashMap<u32, u64> {
    let known: HashMap<u64, u32> = known.iter().map(|(id, unique)| (*unique, *id)).collect();
    let with_id = |unique| {
        Some((known.get(&unique).copied().or_else(|| statmount::old_id(unique).ok())?, unique))
    };
    statmount::list_all_after(0).unwrap_or_default().into_iter().filter_map(with_id).collect()
}

/// Sets `changed` and notifies `wake` whenever mountinfo signals a change. This needs a thread of
/// its own and plain `poll`, because epoll would consume the signal while checking for it.
fn watch(procfs: &Procfs, changed: &Weak<AtomicBool>, wake: &Notify) {
    while let Some(changed) = changed.upgrade() {
        // The file is opened before the flag is set, so that no change is missed. The scan that the
        // flag causes sees the changes made before the open, and `poll` reports the later ones.
        let file = procfs.file(Mountinfo::PATH);
        changed.store(true, Ordering::Release);
        drop(changed);
        wake.notify_one();
        if let Ok(file) = file {
            let _ = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLPRI)], PollTimeout::NONE);
        } else {
            thread::sleep(Duration::from_secs(1));
        }
        thread::sleep(MIN_PAUSE / 4);
    }
}

impl Rescan {
    /// Reads the whole table afresh.
    pub fn resync(&mut self, table: &mut Table) -> Result<(), SourceError> {
        self.changed.store(false, Ordering::Release);
        let began = Instant::now();
        let (result, cost) = cpu_time(|| self.scan(table));
        for throttle in [&mut self.for_changes, &mut self.for_queries, &mut self.for_reconciliation]
        {
            throttle.spend(cost);
        }
        result.map(|()| self.read_at = began)
    }

    /// Notes that a call has changed something that the kernel may not signal.
    pub(super) fn note_change(&self) {
        self.changed.store(true, Ordering::Release);
    }

    /// Reads the table afresh if a query is waiting, a change was signalled, or a routine check is
    /// due. Each of these reasons has its own throttle, which can put the read off.
    pub(super) fn settle(
        &mut self,
        table: &mut Table,
        freshness: Option<Freshness>,
    ) -> Result<Progress, SourceError> {
        // The kernel does not signal every change, so a query always waits for a read.
        let is_unmet =
            |source: &Self| freshness.is_some_and(|freshness| freshness.asked > source.read_at);
        let unasked = |source: &Self| {
            if source.changed.load(Ordering::Acquire) {
                source.for_changes
            } else {
                source.for_reconciliation
            }
        };
        if is_unmet(self) && self.for_queries.is_due() || unasked(self).is_due() {
            self.resync(table)?;
        }
        Ok(Progress {
            not_before: is_unmet(self).then(|| self.for_queries.next()),
            next_iteration: Some(unasked(self).next()),
            ..Progress::default()
        })
    }
}
