//! Compares a mount's propagation with a request's.

use crate::{
    options::Propagation,
    table::{Mount, Table},
    worker::spec::{MountSpec, Mountable},
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Spread {
    Right,
    /// As a worker leaves it that is killed between attaching a mount and narrowing it.
    Unfinished,
    Wrong,
}

pub fn spread(mount: &Mount, spec: &MountSpec, table: &Table) -> Spread {
    let group = mount.peer_group();
    let is_right = match spec.propagation {
        // What these come to depends on the source and the parent.
        None | Some(Propagation::Slave) => true,
        Some(Propagation::Shared) => group.is_some(),
        Some(Propagation::Private) => mount.propagation.is_empty(),
        Some(Propagation::Unbindable) => *mount.propagation == *b"unbindable",
    };
    let is_peer_of_source = matches!(&spec.what, Mountable::Bind { source, .. }
        if table.containing(source).is_some_and(|source| source.mount.uid != mount.uid && source.mount.peer_group() == group));
    let is_as_attached =
        if table.parent_of(mount).is_some_and(|parent| parent.peer_group().is_some()) {
            group.is_some() && !is_peer_of_source && mount.followed_groups().next().is_none()
        } else {
            mount.propagation.is_empty()
        };
    if is_right {
        Spread::Right
    } else if is_as_attached && spec.propagation != Some(Propagation::Shared) {
        Spread::Unfinished
    } else {
        Spread::Wrong
    }
}
