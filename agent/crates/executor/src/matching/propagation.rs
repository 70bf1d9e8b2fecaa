//! Compares a mount's propagation with a request's.

use mountscope_model::{
    options::Propagation,
    table::{Mount, Table},
};
use mountscope_worker::spec::MountSpec;

/// How a mount's propagation compares with what a request asks for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum PropagationMatch {
    Right,
    /// The mount still has the propagation that it got when it was attached. A worker that is
    /// killed before it can make the mount private or unbindable leaves it so, and the executor can
    /// finish that.
    Unfinished,
    Wrong,
}

pub fn compare_propagation(mount: &Mount, spec: &MountSpec, table: &Table) -> PropagationMatch {
    let group = mount.peer_group();
    let origin = spec.bind_source().and_then(|source| table.containing(source));
    let source_group = origin
        .filter(|entry| entry.mount.uid != mount.uid)
        .and_then(|entry| entry.mount.peer_group());
    let is_peer_of_source = group.is_some() && group == source_group;
    // An rbind's propagation covers the mounts that it brought along.
    let tree = if spec.is_rbind() { table.subtree(mount.uid) } else { vec![mount.uid] };
    let mut tree = tree.into_iter().filter_map(|uid| table.get(uid));
    let is_right = match spec.propagation {
        None => true,
        // If the source is not shared, it has no group for the mount to follow or to join.
        Some(Propagation::Slave) => {
            source_group.is_none_or(|master| mount.master_groups().any(|group| group == master))
        }
        Some(Propagation::Shared) => {
            group.is_some() && (source_group.is_none() || is_peer_of_source)
        }
        Some(Propagation::Private) => tree.all(|member| member.propagation.is_empty()),
        Some(Propagation::Unbindable) => tree.all(|member| *member.propagation == *b"unbindable"),
    };
    let is_as_attached =
        if table.parent_of(mount).is_some_and(|parent| parent.peer_group().is_some()) {
            group.is_some() && !is_peer_of_source && mount.master_groups().next().is_none()
        } else {
            mount.propagation.is_empty()
        };
    if is_right {
        PropagationMatch::Right
    } else if is_as_attached
        && matches!(spec.propagation, Some(Propagation::Private | Propagation::Unbindable))
    {
        PropagationMatch::Unfinished
    } else {
        PropagationMatch::Wrong
    }
}
