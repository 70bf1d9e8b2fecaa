//! Compares a mount's propagation with a request's.

use crate::{
    options::Propagation,
    table::{Mount, Table},
    worker::spec::{MountSpec, Mountable},
};

/// How a mount's propagation compares with what a request asks for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Spread {
    Right,
    /// The mount still has the propagation that it got when it was attached. A worker that is
    /// killed before it can make the mount private or unbindable leaves it so, and the executor can
    /// finish that.
    Unfinished,
    Wrong,
}

pub fn spread(mount: &Mount, spec: &MountSpec, table: &Table) -> Spread {
    let group = mount.peer_group();
    let origin = spec.bind_source().and_then(|source| table.containing(source));
    let source_group =
        origin.filter(|it| it.mount.uid != mount.uid).and_then(|it| it.mount.peer_group());
    let is_peer_of_source = group.is_some() && group == source_group;
    // An rbind's propagation covers the mounts that it brought along.
    let is_rbind = matches!(spec.what, Mountable::Bind { recursive: true, .. });
    let tree = if is_rbind { table.subtree(mount.uid) } else { vec![mount.uid] };
    let mut tree = tree.into_iter().filter_map(|uid| table.get(uid));
    let is_right = match spec.propagation {
        None => true,
        // If the source is not shared, it has no group for the mount to follow or to join.
        Some(Propagation::Slave) => {
            source_group.is_none_or(|master| mount.followed_groups().any(|it| it == master))
        }
        Some(Propagation::Shared) => {
            group.is_some() && (source_group.is_none() || is_peer_of_source)
        }
        Some(Propagation::Private) => tree.all(|it| it.propagation.is_empty()),
        Some(Propagation::Unbindable) => tree.all(|it| *it.propagation == *b"unbindable"),
    };
    let is_as_attached =
        if table.parent_of(mount).is_some_and(|parent| parent.peer_group().is_some()) {
            group.is_some() && !is_peer_of_source && mount.followed_groups().next().is_none()
        } else {
            mount.propagation.is_empty()
        };
    if is_right {
        Spread::Right
    } else if is_as_attached
        && matches!(spec.propagation, Some(Propagation::Private | Propagation::Unbindable))
    {
        Spread::Unfinished
    } else {
        Spread::Wrong
    }
}
