//! Predicts mount propagation: where else the kernel repeats a mount or an unmount because the
//! parent mount is shared.

use foldhash::HashSet;

use super::{Mount, Table, path};
use crate::event::Text;

/// A path to which a mount or an unmount propagates.
pub struct PropagatedPath<'a> {
    /// The peer or slave that receives the propagation, and that contains `path`.
    pub receiver: &'a Mount,
    pub path: Text,
}

impl Table {
    /// The paths in this namespace to which a mount or an unmount on `path` propagates. `parent` is
    /// the mount that contains `path`.
    pub fn propagated_paths(&self, parent: &Mount, path: &[u8]) -> Vec<PropagatedPath<'_>> {
        let Some((rest, group)) = path::below(path, &parent.target).zip(parent.peer_group()) else {
            return Vec::new();
        };
        let place = path::join(&parent.directory(), path::components(rest));
        let receivers =
            self.receivers_from(group).into_iter().filter(|receiver| receiver.uid != parent.uid);
        receivers
            .filter_map(|receiver| {
                // A receiver that is a bind of some other directory does not show this one, so it
                // gets no copy.
                let rest = path::below(&place, &receiver.directory())?;
                Some(PropagatedPath {
                    receiver,
                    path: path::join(&receiver.target, path::components(rest)),
                })
            })
            .collect()
    }

    /// Every mount that receives propagation from a peer group: its members, their slaves, the
    /// peers and slaves of those, and so on.
    fn receivers_from(&self, group: u32) -> Vec<&Mount> {
        let mut pending = vec![group];
        let mut groups = HashSet::from_iter([group]);
        let mut receivers = Vec::new();
        let mut seen = HashSet::default();
        while let Some(group) = pending.pop() {
            let members = self.peers_in(group).chain(self.followers_of(group));
            for mount in members.filter(|uid| seen.insert(*uid)).filter_map(|uid| self.get(uid)) {
                pending.extend(mount.peer_group().filter(|own| groups.insert(*own)));
                receivers.push(mount);
            }
        }
        receivers
    }

    /// The propagated copies of `mount`, which the kernel unmounts along with it.
    pub fn copies_of(&self, mount: &Mount) -> Vec<&Mount> {
        let places =
            self.parent_of(mount).map(|parent| self.propagated_paths(parent, &mount.target));
        let mount_on = |place: PropagatedPath<'_>| {
            self.get(self.children_at(place.receiver.id, &place.path).next()?)
        };
        places.into_iter().flatten().filter_map(mount_on).collect()
    }
}
