//! Loads the whole table for the `hooks` source, even while mounts are changing.
//!
//! During one read of mountinfo, a hook describes each mount that the kernel prints. Those records
//! go through the same ring buffer as the records of changes, so applying them all in order gives
//! the state at the end of the read.

use std::io::Read;

use foldhash::{HashMap, HashSet};
use mountscope_abi::RecordKind;
use mountscope_bpf::probes::{MountState, Probes, Record};
use mountscope_model::{
    event::Text,
    table::{Dev, Mount, Table, Uid},
};
use mountscope_sys::clock::Now;

use super::{
    compare::compare,
    known::{Known, is_same_mount, remove_master},
};
use crate::sources::{
    error::SourceError,
    mountinfo_fields,
    snapshot::{self, Mountinfo},
    uids::Uids,
};

pub struct Snapshot {
    pub known: Known,
    pub mounts: Vec<Mount>,
    /// How many events were lost: two for each mount that came and went during the read.
    pub lost: u64,
    /// Whether a dentry was renamed or deleted during the read, so that paths must be checked
    /// again.
    pub needs_reconciliation: bool,
}

/// A mount's position in mountinfo before Linux 6.8. The mounts that the read printed come first,
/// and those that were attached during the read follow.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Order {
    Printed(usize),
    Attached(usize),
}

#[derive(Default)]
struct Collector {
    states: HashMap<u64, (Option<Order>, Box<MountState>)>,
    count: usize,
    changed: bool,
    /// Whether there was a change that no record describes, such as a `pivot_root`.
    is_spoilt: bool,
    renamed: bool,
    reconfigured: HashSet<Dev>,
    lost: u64,
}

impl Collector {
    fn take_in(&mut self, state: Box<MountState>) {
        let fields = state.fields;
        self.count += 1;
        self.changed |= state.kind != RecordKind::Described;
        let earlier = self.states.get(&fields.address).and_then(|(order, _)| *order);
        let order = match state.kind {
            RecordKind::Attached => Some(Order::Attached(self.count)),
            RecordKind::Described => earlier.or(Some(Order::Printed(self.count))),
            RecordKind::Changed | RecordKind::Reparented => earlier,
            RecordKind::Detached => {
                if let Some((Some(Order::Attached(_)), _)) = self.states.remove(&fields.address) {
                    self.lost += 2;
                }
                return;
            }
            RecordKind::GroupEnded => {
                for (_, state) in self.states.values_mut() {
                    remove_master(&mut state.fields.masters, fields.group);
                }
                return;
            }
            RecordKind::Reconfigured => {
                self.reconfigured.insert(Dev::from_kernel(fields.dev));
                return;
            }
            RecordKind::DentryChanged => {
                self.renamed = true;
                return;
            }
            _ => {
                self.is_spoilt = true;
                return;
            }
        };
        self.states.insert(fields.address, (order, state));
    }

    /// Takes in every record that the probes have written so far. Those that are not about mounts
    /// are set aside in `others`, to be put back for the engine.
    fn drain(&mut self, probes: &mut Probes, others: &mut Vec<Record>) {
        let end = probes.written();
        loop {
            for record in probes.take_records(Now::read()) {
                match record {
                    Record::Mount(state) => self.take_in(state),
                    other => others.push(other),
                }
            }
            if probes.has_read(end) {
                return;
            }
            std::thread::yield_now();
        }
    }
}

/// Takes a snapshot of all mounts. `before` and `table` hold what was known until then, so that the
/// mounts that are still there keep their uids.
pub fn take(
    mountinfo: &Mountinfo,
    probes: &mut Probes,
    before: &Known,
    table: &Table,
    uids: &mut Uids,
) -> Result<Snapshot, SourceError> {
    let mut collector = Collector::default();
    let mut others = Vec::new();
    let mut text = Vec::new();
    // The records that are already in the ring are discarded. If some were lost, the rest could
    // describe mounts whose unmount was never reported.
    let lost_before = probes.losses().changes;
    collector.drain(probes, &mut others);
    collector = Collector { lost: collector.lost, ..Collector::default() };
    probes.begin_snapshot()?;
    let read = mountinfo.open().and_then(|mut file| {
        // A mount's record is several times the size of its line. So the file is read in chunks
        // that are small enough for their records to fit in the ring.
        let mut chunk = vec![0; (probes.ring_bytes() / 32).min(64 * 1024)];
        while let length @ 1.. = file.read(&mut chunk)? {
            text.extend_from_slice(&chunk[..length]);
            collector.drain(probes, &mut others);
        }
        Ok(())
    });
    probes.end_snapshot()?;
    collector.drain(probes, &mut others);
    probes.put_back(others);
    read?;
    if probes.losses().changes != lost_before || collector.is_spoilt {
        return Err(SourceError::Disturbed);
    }
    build(collector, &snapshot::parse(&text)?, before, table, uids)
}

fn build(
    collector: Collector,
    lines: &[Mount],
    before: &Known,
    table: &Table,
    uids: &mut Uids,
) -> Result<Snapshot, SourceError> {
    let line_by_id: HashMap<u32, &Mount> = lines.iter().map(|line| (line.id, line)).collect();
    let mut states: Vec<(Order, &MountState)> = collector
        .states
        .values()
        .filter_map(|(order, state)| Some(((*order)?, &**state)))
        .collect();
    states.sort_unstable_by_key(|(order, state)| (state.fields.unique_id, *order));
    let mut placed = place(&states, &line_by_id, table)?;

    let mut known = Known::default();
    let mut mounts = Vec::<Mount>::new();
    for (order, state) in states {
        let Some(mut mount) = placed.remove(&state.fields.address) else { continue };
        // The kernel reuses addresses and ids, so a match does not prove that this is the old
        // mount. But a new mount is never listed before an old one, so the uids must also keep
        // rising.
        let survivor = before.uid_at(state.fields.address).and_then(|uid| table.get(uid));
        let survivor = survivor.filter(|old| {
            is_same_mount(old, &state.fields) && mounts.last().is_none_or(|last| last.uid < old.uid)
        });
        mount.uid =
            survivor.map_or_else(|| uids.unless_given(state.fields.unique_id), |old| old.uid);
        if let Some(line) = line_by_id.get(&mount.id).filter(|_| {
            matches!(order, Order::Printed(_)) && !collector.reconfigured.contains(&mount.dev)
        }) {
            mountinfo_fields::complete(&mut mount, line);
        }
        known.note(mount.uid, state);
        mounts.push(mount);
    }
    // A new mount's path is derived from its parent's, so the mount on `/` must be known. In a
    // chroot whose root is not a mount point, mountinfo does not show that mount.
    if !mounts.iter().any(|mount| *mount.target == *b"/") {
        return Err(SourceError::NoRoot);
    }
    let groups: HashSet<u32> = mounts.iter().filter_map(Mount::peer_group).collect();
    for mount in &mut mounts {
        mount.propagation =
            known.propagation(mount.uid, |group| groups.contains(&group)).unwrap_or_default();
    }
    if !collector.changed {
        // No change was reported during the read, so the result must equal mountinfo. The flags are
        // left out of the comparison, because a remount can change them in the middle of the read.
        let bare = |mount: &Mount| Mount { options: Text::default(), ..mount.clone() };
        compare(mounts.iter().map(bare), lines.iter().map(bare))?;
    }
    Ok(Snapshot { known, mounts, lost: collector.lost, needs_reconciliation: collector.renamed })
}

/// Whose target is known when a mount is to be placed.
#[derive(Eq, PartialEq)]
enum PathOf {
    Mount,
    Parent,
}

/// Builds the mounts, keyed by their kernel addresses. A mount whose parent mountinfo does not show
/// takes its target from its own line. Every other target is derived from the parent's.
fn place(
    states: &[(Order, &MountState)],
    line_by_id: &HashMap<u32, &Mount>,
    table: &Table,
) -> Result<HashMap<u64, Mount>, SourceError> {
    let addresses: HashSet<u64> = states.iter().map(|(_, state)| state.fields.address).collect();
    let mut children: HashMap<u64, Vec<&MountState>> = HashMap::default();
    let mut pending: Vec<(&MountState, Text, PathOf)> = Vec::new();
    for (_, state) in states {
        let fields = &state.fields;
        if fields.parent_address != fields.address && addresses.contains(&fields.parent_address) {
            children.entry(fields.parent_address).or_default().push(state);
        } else if let Some(line) =
            line_by_id.get(&fields.id).filter(|line| line.parent == fields.parent)
        {
            pending.push((state, line.target.clone(), PathOf::Mount));
        }
    }
    let mut placed = HashMap::default();
    while let Some((state, base, path_of)) = pending.pop() {
        let mut mount = mountinfo_fields::from_probe(Uid::default(), state, &base, table)
            .ok_or(SourceError::Undescribable(state.fields.id))?;
        if path_of == PathOf::Mount {
            mount.target = base;
        }
        pending.extend(
            children
                .remove(&state.fields.address)
                .into_iter()
                .flatten()
                .map(|child| (child, mount.target.clone(), PathOf::Parent)),
        );
        placed.insert(state.fields.address, mount);
    }
    Ok(placed)
}
