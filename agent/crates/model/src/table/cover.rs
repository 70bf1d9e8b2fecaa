//! Keeps each mount's `covered` flag up to date as the mounts around it come and go.
//!
//! A mount is *covered* if its target path does not lead to it. That happens in two ways. Another
//! mount may be stacked on its root. Or it is *shadowed*: a path walk never gets as far as its
//! mount point, because a sibling is mounted on a directory above it, or because its parent is
//! shadowed.

use super::{Cause, Change, Entry, Mount, Table, Uid, path};
use crate::event::Text;

impl Table {
    /// Works out `(shadowed, covered)` for `mount`. Its parent's flags must be up to date.
    pub(super) fn cover_of(&self, mount: &Mount) -> (bool, bool) {
        let parent = self.parent_entry(mount);
        // A path walk starts at the process's root, so it never sees a mount that is stacked on
        // `/`.
        if *mount.target == *b"/" {
            return (parent.is_some(), parent.is_some());
        }
        let shortest = parent.map_or(0, |parent| parent.mount.target.len()).max(2);
        let mut above =
            path::ancestors(&mount.target).skip(1).take_while(|above| above.len() >= shortest);
        let shadowed = parent.is_some_and(|parent| parent.shadowed)
            || above.any(|above| self.has_child_at(mount.parent, above));
        (shadowed, shadowed || self.has_child_at(mount.id, &mount.target))
    }

    fn has_child_at(&self, parent: u32, target: &[u8]) -> bool {
        self.by_target.count(target) > 0
            && self.children_at(parent, &Text::copy(target)).next().is_some()
    }

    /// The mounts that `mount` can cover: its siblings below its target, and the mount that it is
    /// stacked on. Its children depend on it too, but are not included.
    pub(super) fn neighbours(&self, mount: &Mount) -> Vec<Uid> {
        // Joining an empty name appends a slash, so that `/a` does not match `/ab`.
        let under = path::join(&mount.target, [&b""[..]]);
        let siblings = self.children.range((mount.parent, under.clone(), Uid(0))..);
        let siblings = siblings.take_while(|(parent, target, _)| {
            *parent == mount.parent && target.starts_with(&under)
        });
        let beneath = self.parent_of(mount).filter(|parent| parent.target == mount.target);
        siblings.map(|(_, _, uid)| *uid).chain(beneath.map(|parent| parent.uid)).collect()
    }

    /// Recomputes the flags of the `affected` mounts, and of their descendants where needed. Each
    /// change of `covered` goes into the journal.
    pub(super) fn update_cover(&mut self, mut affected: Vec<Uid>, cause: &Cause) {
        while let Some(uid) = affected.pop() {
            let Some((previous, now)) = self.recompute_cover(uid) else { continue };
            if now.shadowed != previous.shadowed {
                affected.extend(self.children_of(now.mount.id));
            }
            if now.covered != previous.covered {
                self.journal.push_back((Change::Changed { now, previous }, cause.clone()));
            }
        }
    }

    /// Computes the flags of every mount, parents first.
    pub(super) fn cover_all(&mut self) {
        let tops = self.entries.values().filter(|entry| self.parent_entry(&entry.mount).is_none());
        let mut pending: Vec<Uid> = tops.map(|entry| entry.mount.uid).collect();
        // Each mount is visited through one parent only, even if ids repeat.
        while let Some(uid) = pending.pop() {
            self.recompute_cover(uid);
            if let Some(mount) = self
                .get(uid)
                .filter(|mount| self.by_id(mount.id).is_some_and(|owner| owner.uid == uid))
            {
                pending.extend(self.children_of(mount.id));
            }
        }
    }

    /// Recomputes the flags of one mount. If they changed, returns its entry from before and after.
    fn recompute_cover(&mut self, uid: Uid) -> Option<(Entry, Entry)> {
        let (shadowed, covered) = self.cover_of(self.get(uid)?);
        let entry = self
            .entries
            .get_mut(&uid)
            .filter(|entry| (entry.shadowed, entry.covered) != (shadowed, covered))?;
        let previous = entry.clone();
        (entry.shadowed, entry.covered) = (shadowed, covered);
        self.by_target.remove(&entry.mount.target, (previous.covered, uid));
        self.by_target.insert(entry.mount.target.clone(), (covered, uid));
        Some((previous, entry.clone()))
    }
}
