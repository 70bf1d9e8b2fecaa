//! The source for Linux 6.15 and later, which is built on fanotify's mount events and statmount.
//!
//! A *notification* from fanotify says which mount was attached or detached, and statmount says how that
//! mount looks at present. A *sighting* is a probe's record of the same change. It says how the
//! mount looked at that moment and who changed it, which is all that can be known of a mount that
//! has already gone.
//!
//! With sightings, the table follows them, and the notifications only check that none is missing. Without
//! them, as when the kernel lacks their tracepoint, the table follows the notifications. A probe then
//! describes the namespace's newest mount at the end of each call that attaches one.

mod listing;
mod pairing;

use std::{
    collections::BTreeMap,
    mem,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use mountscope_abi::RecordKind;
use mountscope_bpf::probes::{MountState, Probes, Record};
use mountscope_model::table::{Cause, Dev, Mount, Table, Uid};
use mountscope_sys::{
    clock::{self, Monotonic},
    fanotify::{MountWatch, Notification},
    procfs::Procfs,
    statmount,
};
use nix::errno::Errno;

use self::pairing::Pairing;
use super::{
    contract::{EventSource, Freshness, Progress, REFRESH_TIME},
    error::SourceError,
    mountinfo_fields,
    reconciliation::Reconciliation,
    throttle::{cpu_time, finishes_within},
    touched::{MIN_STACK_HEIGHT, Touched},
};

/// Without sightings, a mount's notification and its description from a call arrive separately. This is
/// how long the first of them is kept while it waits for the other.
const JOIN_TIME: Duration = Duration::from_secs(1);

/// The result of asking statmount about one mount.
enum Lookup {
    Found(Box<Mount>),
    /// The mount is in the namespace but not below our root directory, so mountinfo leaves it out.
    Unreachable,
    /// The mount has been detached. The report of that is still to be handled.
    Gone,
}

pub struct Fanotify {
    watch: MountWatch,
    /// Checks the sightings against the notifications. It is `None` if there are no sightings.
    pairing: Option<Pairing>,
    /// How far the probes had written into the ring buffer when the pairing last closed an iteration.
    ring_end: usize,
    buffer: Vec<u8>,
    /// The mounts that the current batch of records or notifications detaches. They have already left the
    /// namespace, so calling statmount on them would be wasted.
    detached: HashSet<Uid>,
    /// The mounts to ask the kernel about at the end of the batch. They are ordered by uid, which
    /// puts most parents before their children.
    dirty: BTreeMap<Uid, Cause>,
    /// The slaves among the `dirty` mounts, which are read a second time after all the others. If a
    /// master's peer group ended between the read of its slave and its own, the change to the slave
    /// would otherwise go unnoticed.
    dirty_slaves: BTreeMap<Uid, Cause>,
    /// Peer groups that may have gained their first member or lost their last. Either changes the
    /// propagation fields of their slaves.
    dirty_groups: HashMap<u32, Cause>,
    /// Descriptions from calls that are waiting for their mount's notification, and since when.
    described: HashMap<Uid, (Instant, MountState)>,
    /// Mounts that had gone before statmount could describe them, and since when each has been
    /// waiting for a description from a call.
    undescribed: HashMap<Uid, Instant>,
    /// When the latest resync began to ask about mounts. What it found is
    /// newer than any sighting from before this time, and takes precedence.
    listed_at: Monotonic,
    reconciliation: Reconciliation,
    progress: Progress,
    failure: Option<SourceError>,
}

impl Fanotify {
    pub fn new(procfs: &Procfs) -> Result<Self, SourceError> {
        Ok(Self {
            watch: MountWatch::new(procfs.file("self/ns/mnt")?.as_fd())
                .map_err(SourceError::Fanotify)?,
            pairing: None,
            ring_end: 0,
            buffer: Vec::new(),
            detached: HashSet::default(),
            dirty: BTreeMap::new(),
            dirty_slaves: BTreeMap::new(),
            dirty_groups: HashMap::default(),
            described: HashMap::default(),
            undescribed: HashMap::default(),
            listed_at: Monotonic::ZERO,
            reconciliation: Reconciliation::new(),
            progress: Progress::default(),
            failure: None,
        })
    }

    pub fn expect_sightings(&mut self) {
        self.pairing = Some(Pairing::default());
    }

    pub(super) fn has_sightings(&self) -> bool {
        self.pairing.is_some()
    }

    fn look_up(&mut self, uid: Uid) -> Lookup {
        if self.detached.contains(&uid) {
            return Lookup::Gone;
        }
        match statmount::status(uid.0, &mut self.buffer) {
            Ok(status) if status.target.is_empty() => Lookup::Unreachable,
            Ok(status) => Lookup::Found(mountinfo_fields::from_statmount(uid, &status).into()),
            Err(Errno::ENOENT) => Lookup::Gone,
            Err(errno) => {
                self.failure = Some(SourceError::Statmount(errno));
                Lookup::Gone
            }
        }
    }

    fn read_notifications(&mut self) -> Vec<Notification> {
        let notifications = self.watch.read().unwrap_or_else(|errno| {
            self.failure = Some(SourceError::Fanotify(errno));
            Vec::new()
        });
        if notifications.contains(&Notification::Overflow) {
            self.progress.resync = Some("fanotify's queue overflowed");
            // With sightings, the probes have counted whatever was really lost.
            self.progress.overflowed = self.pairing.is_none();
        }
        notifications
    }

    /// Builds the mount as a probe saw it. Its path comes from its parent, which must be in the
    /// table.
    fn as_seen(state: &MountState, table: &Table) -> Option<Mount> {
        let parent = table.get(Uid(state.fields.parent_unique_id))?;
        let mut mount = mountinfo_fields::from_probe(
            Uid(state.fields.unique_id),
            state,
            &parent.target,
            table,
        )?;
        // Another mount of the same superblock may have its options already.
        mount.super_options = mountinfo_fields::options_of_twin(&mount, table);
        Some(mount)
    }

    fn attach(&mut self, uid: Uid, seen: Option<&MountState>, table: &mut Table) {
        let cause = seen.map(|state| state.cause.clone()).unwrap_or_default();
        let known = table.get(uid).cloned();
        // `then` is the mount as the probe saw it. That sighting is overtaken if a resync has come since.
        let then = seen.and_then(|state| Self::as_seen(state, table));
        let is_overtaken = seen.is_some_and(|state| state.time < self.listed_at);
        if let Some(known) = &known {
            if is_overtaken {
                return;
            }
            let stays = then.as_ref().is_none_or(|then| then.target == known.target);
            if stays && table.count_at(&known.target) >= MIN_STACK_HEIGHT {
                return self.reconciliation.request();
            }
        }
        if let Some(mount) = &then
            && known.is_none()
            && !is_overtaken
            && mount.is_complete()
            && table.count_at(&mount.target) >= MIN_STACK_HEIGHT
        {
            return Self::add_to_stack(mount.clone(), &cause, table);
        }
        let mount = match (then, self.look_up(uid)) {
            (Some(mut then), Lookup::Found(now)) => {
                // The options were a guess from another mount, and statmount has the real ones.
                then.super_options = None;
                mountinfo_fields::complete(&mut then, &now);
                if then != *now {
                    self.dirty.insert(uid, Cause::default());
                }
                then
            }
            // The mount had gone by the time of the resync, and the sighting of its detach may have
            // been lost. In the table it could stay for ever, so it is only reported as having come
            // and gone.
            (Some(then), Lookup::Gone) if is_overtaken && !self.detached.contains(&uid) => {
                return table.note_transient(then, &cause);
            }
            (Some(mut then), Lookup::Gone) => {
                known.iter().for_each(|known| mountinfo_fields::complete(&mut then, known));
                then
            }
            (None, Lookup::Found(now)) => *now,
            (None, Lookup::Gone) => {
                if known.is_none() {
                    self.undescribed.insert(uid, Instant::now());
                }
                return;
            }
            (_, Lookup::Unreachable) => return self.mark(table.subtree(uid), &cause),
        };
        // The kernel may have put this mount beneath one that was on the same path already. That
        // one then has a new parent, and must be read again.
        let displaced =
            table.children_at(mount.parent, &mount.target).filter(|other| *other != uid);
        self.mark(displaced, &cause);
        if known.is_some() {
            self.mark(table.subtree(uid), &cause);
        }
        if let Some(group) = mount.peer_group().filter(|group| !table.has_peers_in(*group)) {
            self.dirty_groups.insert(group, cause.clone());
        }
        table.put(mount, &cause);
    }

    /// Adds a mount to a tall stack from its sighting alone. statmount is avoided here because it walks
    /// every mount beneath the one that it describes.
    fn add_to_stack(mount: Mount, cause: &Cause, table: &mut Table) {
        let displaced: Vec<Mount> = table
            .children_at(mount.parent, &mount.target)
            .filter_map(|other| Some(Mount { parent: mount.id, ..table.get(other)?.clone() }))
            .collect();
        table.put(mount, cause);
        displaced.into_iter().for_each(|other| table.put(other, cause));
    }

    fn detach(&mut self, uid: Uid, cause: &Cause, table: &mut Table) {
        let Some(mount) = table.get(uid) else { return };
        // A propagated unmount can remove a mount from under another on the same path. The upper
        // one then gets this one's parent, and must be read again.
        self.mark(table.children_at(mount.id, &mount.target), cause);
        self.dirty_groups.extend(mount.peer_group().map(|group| (group, cause.clone())));
        table.remove(uid, cause);
    }

    fn mark(&mut self, mounts: impl IntoIterator<Item = Uid>, cause: &Cause) {
        self.dirty.extend(mounts.into_iter().map(|uid| (uid, cause.clone())));
    }

    fn refresh(&mut self, uid: Uid, cause: &Cause, table: &mut Table) {
        if table.get(uid).is_some() {
            match self.look_up(uid) {
                Lookup::Found(mount) => table.put(*mount, cause),
                Lookup::Unreachable => table.remove(uid, cause),
                Lookup::Gone => {}
            }
        }
    }

    /// Asks the kernel about the mounts that are marked dirty. Returns false if the iteration's time ran
    /// out before all of them were read.
    fn refresh_dirty(&mut self, table: &mut Table) -> bool {
        for (group, cause) in mem::take(&mut self.dirty_groups) {
            self.mark(table.followers_of(group), &cause);
        }
        finishes_within(REFRESH_TIME, || {
            if let Some((uid, cause)) = self.dirty.pop_first() {
                self.refresh(uid, &cause, table);
                if table.get(uid).is_some_and(|mount| mount.master_groups().next().is_some()) {
                    self.dirty_slaves.insert(uid, cause);
                }
            } else if let Some((uid, cause)) = self.dirty_slaves.pop_first() {
                self.refresh(uid, &cause, table);
            } else {
                return false;
            }
            true
        })
    }

    /// Changes the table according to fanotify's notifications, each joined with its description from a
    /// call if there is one. This is used only when there are no sightings.
    fn apply_notifications(&mut self, table: &mut Table) {
        let notifications = self.read_notifications();
        self.detached.extend(notifications.iter().filter_map(|notification| {
            if let Notification::Detached(id) = notification { Some(Uid(*id)) } else { None }
        }));
        for notification in notifications {
            match notification {
                Notification::Attached(id) => {
                    let described =
                        self.described.remove(&Uid(id)).filter(|_| table.get(Uid(id)).is_none());
                    self.attach(Uid(id), described.as_ref().map(|(_, state)| state), table);
                }
                Notification::Detached(id) => self.detach(Uid(id), &Cause::default(), table),
                Notification::Overflow => {}
            }
        }
    }
}

impl EventSource for Fanotify {
    fn resync(&mut self, table: &mut Table, probes: &mut Probes) -> Result<(), SourceError> {
        // The notifications that have queued up are not applied, since the listing will cover them.
        let queued = self.watch.read().map_err(SourceError::Fanotify)?;
        if let Some(pairing) = &mut self.pairing {
            pairing.resync(queued);
        }
        self.detached.clear();
        let listed_at = clock::monotonic();
        let look_up = |uid| match self.look_up(uid) {
            Lookup::Found(mount) => Some(*mount),
            Lookup::Unreachable | Lookup::Gone => None,
        };
        let (mounts, cost) = cpu_time(|| listing::read(probes, look_up));
        self.reconciliation.postpone(cost);
        self.failure.take().map_or(Ok(()), Err)?;
        table.replace(mounts.map_err(SourceError::Statmount)?);
        self.listed_at = listed_at;
        self.dirty.clear();
        self.dirty_slaves.clear();
        Ok(())
    }

    fn preview(&mut self, batch: &[Record], table: &mut Table) {
        for record in batch {
            let Record::Mount(state) = record else { continue };
            let uid = Uid(state.fields.unique_id);
            match state.kind {
                RecordKind::Detached => drop(self.detached.insert(uid)),
                RecordKind::Described if self.undescribed.contains_key(&uid) => {
                    if let Some(mount) = Self::as_seen(state, table) {
                        self.undescribed.remove(&uid);
                        table.note_transient(mount, &Cause::default());
                    }
                }
                RecordKind::Described if table.get(uid).is_none() => {
                    // The probe described the namespace's newest mount, which another call may have
                    // made. So this call is not recorded as the mount's cause.
                    self.described
                        .entry(uid)
                        .or_insert_with(|| (Instant::now(), state.without_cause()));
                }
                _ => {}
            }
        }
        if self.pairing.is_none() {
            self.apply_notifications(table);
        }
    }

    fn apply(&mut self, state: &MountState, table: &mut Table) {
        if state.kind == RecordKind::Reconfigured {
            return self.mark(table.of_dev(Dev::from_kernel(state.fields.dev)), &state.cause);
        }
        let Some(pairing) = &mut self.pairing else { return };
        let id = state.fields.unique_id;
        if state.kind == RecordKind::Attached {
            pairing.sighted(Notification::Attached(id));
            self.attach(Uid(id), Some(state), table);
        } else {
            pairing.sighted(Notification::Detached(id));
            self.detach(Uid(id), &state.cause, table);
        }
    }

    fn touch(&mut self, touched: Touched, cause: &Cause, table: &Table) {
        let mounts = match touched {
            Touched::Mounts(mounts) => mounts,
            Touched::Unknown | Touched::SomeSuperblock => return self.reconciliation.request(),
            // fanotify reports the move too, so the pairing will find out if the probes missed it.
            Touched::UnreportedMove => return,
        };
        let groups = mounts.iter().filter_map(|uid| table.get(*uid)?.peer_group());
        self.dirty_groups.extend(groups.map(|group| (group, cause.clone())));
        self.mark(mounts, cause);
    }

    fn settle(
        &mut self,
        table: &mut Table,
        probes: &mut Probes,
        freshness: Option<Freshness>,
    ) -> Result<Progress, SourceError> {
        let is_refreshed = self.refresh_dirty(table);
        self.detached.clear();
        if let Some(slice) = self.reconciliation.next_slice(table, freshness) {
            let slice = slice.run(|uid| self.refresh(uid, &Cause::default(), table));
            self.reconciliation.resume(slice);
        }
        self.reconciliation.report(freshness, &mut self.progress);
        if !is_refreshed {
            self.progress.mark_unfinished();
        }

        // Here the notifications serve only to check the sightings, so this is skipped while a query
        // waits.
        if self.pairing.is_some() && freshness.is_none() {
            let notifications = self.read_notifications();
            let pairing = self.pairing.get_or_insert_default();
            notifications.into_iter().for_each(|notification| pairing.notified(notification));
            // A record that another CPU has not finished writing holds up the sightings behind it
            // in the ring. So the pairing ends an iteration only once all that was written by its previous
            // one has been read.
            let mut was_missed = false;
            if probes.has_read(self.ring_end) {
                self.ring_end = probes.written();
                was_missed = pairing.end_iteration();
            }
            if was_missed {
                self.progress
                    .resync
                    .get_or_insert("fanotify reported a change that the probes missed");
            } else if pairing.awaits_sightings() {
                self.progress.next_iteration = Some(Instant::now());
            }
        }
        self.described.retain(|_, (since, _)| since.elapsed() < JOIN_TIME);
        self.progress.lost +=
            self.undescribed.extract_if(|_, since| since.elapsed() >= JOIN_TIME).count() as u64;
        self.progress.undescribed = self.undescribed.len() as u64;
        self.failure.take().map_or_else(|| Ok(mem::take(&mut self.progress)), Err)
    }
}
