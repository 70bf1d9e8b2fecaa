//! Which mounts an unmount takes away, according to the table.

use foldhash::HashSet;
use mountscope_model::table::{Mount, Table, path};

use super::request::UnmountSpec;

/// The mounts that the unmount removes, each before the mount that it is on. Their copies on
/// shared parents are not among them.
pub fn removed_by<'a>(spec: UnmountSpec, target: &[u8], table: &'a Table) -> Vec<&'a Mount> {
    let top = table.visible_at(target).map(|entry| &*entry.mount);
    if spec.recursive && spec.only.is_none() {
        let base = beneath(target, table).into_iter().flat_map(|base| children(base, table));
        leaves_first(
            base.filter(|child| path::is_at_or_under(&child.target, target)).collect(),
            table,
        )
    } else if spec.recursive || spec.how.lazy {
        leaves_first(top.into_iter().collect(), table)
    } else {
        top.into_iter().collect()
    }
}

/// The mount that contains the mount point `target`, beneath any mounts that are stacked on it.
pub fn beneath<'a>(target: &[u8], table: &'a Table) -> Option<&'a Mount> {
    Some(&table.containing(path::parent(target)?)?.mount)
}

pub fn children<'a>(mount: &Mount, table: &'a Table) -> impl Iterator<Item = &'a Mount> + use<'a> {
    table.children_of(mount.id).filter_map(|uid| table.get(uid))
}

/// Lists the `pending` mounts and all their descendants, each before its parent.
///
/// Siblings come in the order of their targets. So one that hides another, by being on a directory
/// above it, goes first, and each mount can be reached by its path when its turn comes.
fn leaves_first<'a>(mut pending: Vec<&'a Mount>, table: &'a Table) -> Vec<&'a Mount> {
    // Parent ids that were read at different moments can form a cycle.
    let mut order = Vec::new();
    let mut seen = HashSet::default();
    while let Some(mount) = pending.pop() {
        if seen.insert(mount.uid) {
            order.push(mount);
            pending.extend(children(mount, table));
        }
    }
    order.reverse();
    order
}
