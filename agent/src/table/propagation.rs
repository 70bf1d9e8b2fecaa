//! Where else the kernel repeats a mount or an unmount, because the parent mount is shared.

use foldhash::HashSet;

use super::{Mount, Table, path};
use crate::event::Text;

/// A place that the work on another place is repeated on.
pub struct Echo<'a> {
    /// The mount that the place is in.
    pub receiver: &'a Mount,
    pub path: Text,
}

impl Table {
    /// The places in this namespace that receive whatever is mounted on `path`, or unmounted from it.
    /// `parent` is the mount that `path` is in.
    pub fn echoes_of(&self, parent: &Mount, path: &[u8]) -> Vec<Echo<'_>> {
        let Some((rest, group)) = path::below(path, &parent.target).zip(parent.peer_group()) else {
            return Vec::new();
        };
        let place = path::join(&parent.directory(), path::components(rest));
        let receivers = self.receivers_from(group).into_iter().filter(|it| it.uid != parent.uid);
        receivers
            .filter_map(|receiver| {
                // A bind of some other directory of the filesystem does not have this place in it.
                let rest = path::below(&place, &receiver.directory())?;
                Some(Echo { receiver, path: path::join(&receiver.target, path::components(rest)) })
            })
            .collect()
    }

    /// The members of a peer group, their slaves, the peers and slaves of those, and so on.
    fn receivers_from(&self, group: u32) -> Vec<&Mount> {
        let (mut pending, mut groups) = (vec![group], HashSet::from_iter([group]));
        let (mut receivers, mut seen) = (Vec::new(), HashSet::default());
        while let Some(group) = pending.pop() {
            let members = self.peers_in(group).chain(self.followers_of(group));
            for mount in members.filter(|uid| seen.insert(*uid)).filter_map(|uid| self.get(uid)) {
                pending.extend(mount.peer_group().filter(|own| groups.insert(*own)));
                receivers.push(mount);
            }
        }
        receivers
    }

    /// The mounts that go along when `mount` is unmounted.
    pub fn copies_of(&self, mount: &Mount) -> Vec<&Mount> {
        let echoes = self.parent_of(mount).map(|parent| self.echoes_of(parent, &mount.target));
        let on_echo =
            |echo: Echo<'_>| self.get(self.children_at(echo.receiver.id, &echo.path).next()?);
        echoes.into_iter().flatten().filter_map(on_echo).collect()
    }
}
