//! Lookups in the table. Paths must be normalized, and are compared as text, so symlinks are not
//! followed.

use super::{Dev, Entry, Mount, Table, Uid, path};
use crate::{event::Text, fstype::Class};

impl Table {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn uids(&self) -> impl Iterator<Item = Uid> {
        self.entries.keys().copied()
    }

    pub fn get(&self, uid: Uid) -> Option<&Mount> {
        self.entries.get(&uid).map(|entry| &*entry.mount)
    }

    pub fn by_id(&self, id: u32) -> Option<&Mount> {
        self.get(self.by_id.get(&id).next_back()?)
    }

    pub(super) fn parent_entry(&self, mount: &Mount) -> Option<&Entry> {
        let parent =
            self.by_id.get(&mount.parent).next_back().filter(|_| mount.parent != mount.id)?;
        self.entries.get(&parent)
    }

    pub fn parent_of(&self, mount: &Mount) -> Option<&Mount> {
        self.parent_entry(mount).map(|entry| &*entry.mount)
    }

    pub fn descends_from(&self, mount: &Mount, ancestor: u32) -> bool {
        let above = std::iter::successors(self.parent_of(mount), |mount| self.parent_of(mount));
        // The walk is bounded because parent ids that were read at different moments can form a
        // cycle.
        above.take(self.len()).any(|mount| mount.id == ancestor)
    }

    pub fn children_of(&self, id: u32) -> impl Iterator<Item = Uid> {
        let children = self.children.range((id, Text::default(), Uid(0))..);
        children.take_while(move |(parent, _, _)| *parent == id).map(|(_, _, uid)| *uid)
    }

    pub fn children_at(&self, id: u32, target: &Text) -> impl Iterator<Item = Uid> {
        let range = (id, target.clone(), Uid(0))..=(id, target.clone(), Uid(u64::MAX));
        self.children.range(range).map(|(_, _, uid)| *uid)
    }

    /// Every mount on `target`, covered or not.
    pub fn all_at(&self, target: &[u8]) -> impl Iterator<Item = Uid> {
        self.by_target.get(target).map(|(_, uid)| uid)
    }

    pub fn count_at(&self, target: &[u8]) -> usize {
        self.by_target.count(target)
    }

    /// The mount on `target` that is not covered, and that opening `target` therefore reaches.
    pub fn visible_at(&self, target: &[u8]) -> Option<&Entry> {
        let (covered, uid) = self.by_target.get(target).next()?;
        self.entries.get(&uid).filter(|_| !covered)
    }

    /// The visible mount that contains `path`. If `path` is a mount point, that is the mount on it.
    pub fn containing(&self, path: &[u8]) -> Option<&Entry> {
        path::ancestors(path).find_map(|above| self.visible_at(above))
    }

    pub fn of_dev(&self, dev: Dev) -> impl Iterator<Item = Uid> {
        self.by_dev.get(&dev)
    }

    /// The mounts that depend on a server or a process.
    pub fn remote(&self) -> impl Iterator<Item = &Mount> {
        self.remote.iter().filter_map(|uid| self.get(*uid))
    }

    /// Every filesystem that has a mount.
    pub fn filesystems(&self) -> impl Iterator<Item = Dev> {
        self.by_dev.keys().copied()
    }

    /// The filesystems of which some mount shows only a part, as most binds do.
    pub fn partly_shown_filesystems(&self) -> impl Iterator<Item = Dev> {
        let is_part = |root: &Option<Text>| root.as_ref().is_some_and(|root| **root != *b"/");
        self.by_data.keys().filter(move |(_, root)| is_part(root)).map(|(dev, _)| *dev)
    }

    /// Every mount, in no particular order.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The mounts of a filesystem, the oldest first.
    pub fn entries_of_dev(&self, dev: Dev) -> impl Iterator<Item = &Entry> {
        self.of_dev(dev).filter_map(|uid| self.entries.get(&uid))
    }

    /// Each mount that shows the path `inside` of a filesystem, with the path at which it does.
    pub fn paths_to<'a>(
        &'a self,
        dev: Dev,
        inside: &'a [u8],
    ) -> impl Iterator<Item = (&'a Mount, Text)> {
        path::ancestors(inside).flat_map(move |root| {
            let below = path::below(inside, root).unwrap_or_default();
            let uids: Vec<Uid> = self.by_data.get(&(dev, Some(Text::copy(root)))).collect();
            let mounts = uids.into_iter().filter_map(|uid| self.get(uid));
            mounts.map(move |mount| (mount, path::join(&mount.target, path::components(below))))
        })
    }

    /// Whether an automounter has made this mount, or one that it lies in.
    pub fn is_under_automounter(&self, mount: &Mount) -> bool {
        let places = path::ancestors(&mount.target).filter(|_| !self.remote.is_empty());
        let mut mounts =
            places.flat_map(|place| self.all_at(place).take(2)).filter_map(|uid| self.get(uid));
        mounts.any(|mount| mount.fs_type().class == Class::Automount)
    }

    /// The other filesystems with servers that a walk to this mount has to cross.
    pub fn remote_above<'a>(&'a self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        let directories =
            path::ancestors(&mount.target).skip(1).filter(|_| !self.remote.is_empty());
        let above = directories
            .filter_map(|directory| self.visible_at(directory))
            .map(|entry| &*entry.mount);
        above.filter(|above| above.is_remote() && above.dev != mount.dev && !above.is_virtual())
    }

    pub fn has_peers_in(&self, group: u32) -> bool {
        self.peers.count(&group) > 0
    }

    pub fn peers_in(&self, group: u32) -> impl Iterator<Item = Uid> {
        self.peers.get(&group)
    }

    /// The mounts that name `group` as their master, or as where they propagate from.
    pub fn followers_of(&self, group: u32) -> impl Iterator<Item = Uid> {
        self.followers.get(&group)
    }

    /// Identifies the file or directory at `path` by the device and the root that a bind mount of
    /// it would show in mountinfo.
    pub fn data_at(&self, path: &[u8]) -> Option<(Dev, Text)> {
        let mount = &self.containing(path)?.mount;
        let rest = path::below(path, &mount.target)?;
        Some((mount.dev, path::join(mount.root.as_ref()?, path::components(rest))))
    }

    /// The other mounts that show the same file or directory as `path`, such as binds of it.
    pub fn refs(&self, path: &[u8]) -> Vec<Entry> {
        let Some((dev, root)) = self.data_at(path) else { return Vec::new() };
        let own = self.visible_at(path).map(|entry| entry.mount.uid);
        self.entries_of(self.by_data.get(&(dev, Some(root))).filter(|uid| Some(*uid) != own))
    }

    pub fn under(&self, top: &[u8]) -> Vec<Entry> {
        self.select(|mount| path::is_at_or_under(&mount.target, top))
    }

    /// The mounts that are `wanted`, in mountinfo's order.
    pub fn select(&self, wanted: impl Fn(&Mount) -> bool) -> Vec<Entry> {
        in_order(self.entries.values().filter(|entry| wanted(&entry.mount)))
    }

    pub fn entries_of(&self, uids: impl Iterator<Item = Uid>) -> Vec<Entry> {
        in_order(uids.filter_map(|uid| self.entries.get(&uid)))
    }
}

fn in_order<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Entry> {
    let mut entries: Vec<Entry> = entries.cloned().collect();
    entries.sort_unstable_by_key(|entry| entry.rank);
    entries
}
