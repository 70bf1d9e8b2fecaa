//! The source for kernels before 6.15. *Hooks*, which are probes on the kernel's own mount
//! functions, report each change.
//!
//! A mount's flags change without the namespace lock, and no hook reports that. Instead, the call
//! that changed them marks the mount as dirty, and the agent then runs a probe that reads it. The
//! fields that only a filesystem can print are fetched from mountinfo when a query needs them.

mod compare;
mod known;
mod self_test;
mod snapshot;

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mountscope_abi::RecordKind;
use mountscope_bpf::probes::{MountState, Probes, hooks::AttachedHooks};
use mountscope_model::table::{Cause, Dev, Mount, Table, Uid};
use mountscope_sys::clock::Now;

use self::known::Known;
use super::{
    contract::{EventSource, Freshness, Progress, REFRESH_TIME},
    error::SourceError,
    mountinfo_fields,
    reconciliation::Reconciliation,
    snapshot::Mountinfo,
    throttle::{Throttle, cpu_time, finishes_within},
    touched::Touched,
    uids::Uids,
};

/// How often to look for signs that the hooks have missed a change. Such a sign can also come from
/// a change that is in progress, so it counts only if it is still there after this long.
const AUDIT_PERIOD: Duration = Duration::from_secs(1);

/// How long the fields that were fetched from mountinfo are trusted. A filesystem can change what
/// it prints without any event, as NFS does when its root is renamed.
const FETCHED_FIELDS_LAST: Duration = Duration::from_secs(60);

pub struct Hooks {
    attached: AttachedHooks,
    mountinfo: Mountinfo,
    known: Known,
    uids: Uids,
    /// The mounts to read again with a probe at the end of the batch.
    dirty: BTreeMap<Uid, Cause>,
    /// The mounts that a probe did not find where the table has them, and when it first did not.
    suspects: HashMap<Uid, Instant>,
    /// The addresses of the dentries that were renamed or deleted in this batch, and in the
    /// previous one. They are kept for two batches because the record of a mount that uses such a
    /// dentry can arrive after the record of the rename.
    renamed: [Vec<(u64, Cause)>; 2],
    fetched_at: Instant,
    fetches: Throttle,
    audited_at: Instant,
    was_miscounted: bool,
    misses: u64,
    reconciliation: Reconciliation,
    progress: Progress,
    failure: Option<SourceError>,
}

impl Hooks {
    pub fn new(attached: AttachedHooks, mountinfo: Mountinfo) -> Self {
        Self {
            misses: attached.misses(),
            attached,
            mountinfo,
            known: Known::default(),
            uids: Uids::new(),
            dirty: BTreeMap::new(),
            suspects: HashMap::default(),
            fetches: Throttle::new(3, Duration::ZERO),
            renamed: Default::default(),
            fetched_at: Instant::now(),
            audited_at: Instant::now(),
            was_miscounted: false,
            reconciliation: Reconciliation::new(),
            progress: Progress::default(),
            failure: None,
        }
    }

    fn mark(dirty: &mut BTreeMap<Uid, Cause>, mounts: impl Iterator<Item = Uid>, cause: &Cause) {
        dirty.extend(mounts.map(|uid| (uid, cause.clone())));
    }

    fn poll(&mut self, uid: Uid, cause: &Cause, table: &mut Table, probes: &mut Probes, now: Now) {
        let Some((mount, address)) = table.get(uid).zip(self.known.address_of(uid)) else { return };
        match probes.poll_mount(address, now) {
            Err(error) => self.failure = Some(error.into()),
            Ok(Some(state)) if self.known.recognises(mount, &state.fields) => {
                self.suspects.remove(&uid);
                self.progress.resync =
                    self.progress.resync.or(self.known.update(&state, cause, table).err());
            }
            // The mount is not where the table has it. Most likely the record of that change is
            // still in the ring, so it is given time to arrive.
            Ok(_)
                if self.suspects.entry(uid).or_insert_with(Instant::now).elapsed()
                    < AUDIT_PERIOD => {}
            Ok(_) => self.progress.resync = Some("a mount went or moved, and no hook reported it"),
        }
    }

    /// Looks for signs that the hooks have missed a change.
    fn audit(&mut self, table: &Table, probes: &mut Probes) -> Result<(), SourceError> {
        self.audited_at = Instant::now();
        self.suspects.retain(|uid, _| table.get(*uid).is_some());
        Self::mark(&mut self.dirty, self.suspects.keys().copied(), &Cause::default());
        let is_miscounted = probes.is_miscounted()?;
        if mem::replace(&mut self.was_miscounted, is_miscounted) && is_miscounted {
            self.progress.resync =
                Some("the kernel's count of mounts differs from what the hooks reported");
        }
        let misses = self.attached.misses();
        if mem::replace(&mut self.misses, misses) != misses {
            self.progress.resync = Some("the kernel skipped a hook");
        }
        Ok(())
    }

    /// Reads mountinfo, and copies into the table the fields that only a filesystem can print.
    fn fetch(&mut self, table: &mut Table) -> Result<(), SourceError> {
        let (lines, cost) = cpu_time(|| self.mountinfo.read());
        self.fetches.spend(cost);
        for line in lines? {
            // The id may have passed to another mount since the last record.
            let Some(known) = table
                .by_id(line.id)
                .filter(|mount| mount.dev == line.dev && mount.fstype == line.fstype)
            else {
                continue;
            };
            let mut mount = known.clone();
            if !known.is_complete() {
                mountinfo_fields::complete(&mut mount, &line);
                table.put_quietly(mount);
            } else if known.target == line.target {
                table.put(
                    Mount { source: line.source, super_options: line.super_options, ..mount },
                    &Cause::default(),
                );
            }
        }
        self.fetched_at = Instant::now();
        Ok(())
    }
}

impl EventSource for Hooks {
    fn resync(&mut self, table: &mut Table, probes: &mut Probes) -> Result<(), SourceError> {
        let snapshot = snapshot::take(&self.mountinfo, probes, &self.known, table, &mut self.uids)?;
        if snapshot.needs_reconciliation {
            self.reconciliation.request();
        }
        self.known = snapshot.known;
        self.was_miscounted = false;
        self.progress.lost += snapshot.lost;
        self.suspects.clear();
        table.replace(snapshot.mounts);
        Ok(())
    }

    fn apply(&mut self, state: &MountState, table: &mut Table) {
        let fields = &state.fields;
        let cause = &state.cause;
        let mut applied = Ok(());
        // The last audit may have counted the mounts in the middle of this change, so its finding
        // is dropped. The hooks on attach and detach check the count themselves.
        self.was_miscounted &= !matches!(state.kind, RecordKind::Attached | RecordKind::Detached);
        match state.kind {
            RecordKind::Attached => applied = self.known.attach(state, &mut self.uids, table),
            RecordKind::Detached => applied = self.known.detach(state, table),
            RecordKind::Changed | RecordKind::Reparented => {
                applied = self.known.update(state, cause, table);
                self.known.uid_at(fields.address).inspect(|uid| _ = self.suspects.remove(uid));
            }
            RecordKind::GroupEnded => self.known.end_group(fields.group, cause, table),
            RecordKind::DentryChanged => self.renamed[0].push((fields.address, cause.clone())),
            RecordKind::Reconfigured => {
                for entry in table.entries_of(table.of_dev(Dev::from_kernel(fields.dev))) {
                    table.outdate_super_options(entry.mount.uid, cause);
                }
            }
            RecordKind::Pivoted => applied = Err("pivot_root changed every path"),
            RecordKind::TreeTooLarge => {
                applied = Err("a tree of mounts was too large for the probes")
            }
            _ => {}
        }
        self.progress.resync = self.progress.resync.or(applied.err());
    }

    fn detach_probes(&mut self) {
        self.attached = AttachedHooks::default();
    }

    fn touch(&mut self, touched: Touched, cause: &Cause, _: &Table) {
        match touched {
            Touched::Mounts(mounts) => Self::mark(&mut self.dirty, mounts.into_iter(), cause),
            Touched::Unknown | Touched::UnreportedMove => self.reconciliation.request(),
            // A hook reports which superblock changed, in a `Reconfigured` record.
            Touched::SomeSuperblock => {}
        }
    }

    fn settle(
        &mut self,
        table: &mut Table,
        probes: &mut Probes,
        freshness: Option<Freshness>,
    ) -> Result<Progress, SourceError> {
        let now = Now::read();
        if self.audited_at.elapsed() >= AUDIT_PERIOD {
            self.audit(table, probes)?;
        }
        for (dentry, cause) in self.renamed.iter().flatten() {
            Self::mark(&mut self.dirty, self.known.using_dentry(*dentry), cause);
        }
        self.renamed = [Vec::new(), mem::take(&mut self.renamed[0])];
        let is_refreshed = finishes_within(REFRESH_TIME, || {
            let next = self.dirty.pop_first();
            next.map(|(uid, cause)| self.poll(uid, &cause, table, probes, now)).is_some()
        });
        if let Some(slice) = self.reconciliation.next_slice(table, freshness) {
            let slice = slice.run(|uid| self.poll(uid, &Cause::default(), table, probes, now));
            self.reconciliation.resume(slice);
        }
        self.failure.take().map_or(Ok(()), Err)?;
        if is_refreshed
            && freshness.is_some_and(|freshness| freshness.complete)
            && (!table.is_complete() || self.fetched_at.elapsed() > FETCHED_FIELDS_LAST)
        {
            if self.fetches.is_due() {
                self.fetch(table)?;
            } else {
                self.progress.not_before = Some(self.fetches.next());
            }
        }
        self.reconciliation.report(freshness, &mut self.progress);
        if !is_refreshed {
            self.progress.mark_unfinished();
        }
        Ok(mem::take(&mut self.progress))
    }
}
