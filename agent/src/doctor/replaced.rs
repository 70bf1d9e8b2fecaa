//! Finds the mounts that a container has kept, while the host has mounted something else on their source.
//!
//! The kernel does not record where a bind came from. So the source is worked out, from the first of five
//! kinds of evidence that there is.

use std::{cell::OnceCell, sync::Arc};

use foldhash::HashMap;

use crate::{
    engine::Handle,
    event::Text,
    sys::clock,
    table::{Dev, Entry, Mount, Table, path},
    worker::findings::{Bind, Viewpoint, place_of},
};

/// procfs rounds the start of a process down to a multiple of this many nanoseconds.
const TICK: u64 = 10_000_000;

/// What the host has now, indexed for the comparison with each container.
pub struct Host<'a> {
    engine: &'a Handle,
    /// The mounts by the directory that each is mounted on, as a filesystem and a path in it.
    by_mount_point: HashMap<(Dev, Text), Arc<Mount>>,
    /// The mounts with servers, by their type and their source.
    by_source: HashMap<(Text, Text), Arc<Mount>>,
    /// The order in which the filesystems were mounted, once that has been needed.
    ranks: OnceCell<HashMap<Dev, usize>>,
}

/// One container's namespace.
pub struct Guest<'a> {
    pub viewpoint: &'a Viewpoint,
    pub table: &'a Table,
    pub binds: &'a [Bind],
}

fn mount_point(mount: &Mount, table: &Table) -> Option<(Dev, Text)> {
    let parent = table.parent_of(mount)?;
    Some((parent.dev, place_of(mount, parent)?))
}

/// The type and the source of a mount, if together they say which data it has.
fn identity(mount: &Mount) -> Option<(Text, Text)> {
    let source = mount.source.clone().filter(|_| mount.is_served())?;
    let is_generic = matches!(&*source, b"none" | b"/dev/fuse") || mount.fstype.ends_with(&source);
    (!is_generic).then(|| (mount.fstype.clone(), source))
}

fn show_same_data(first: &Mount, second: &Mount) -> bool {
    first.dev == second.dev && first.root == second.root
}

impl<'a> Host<'a> {
    pub fn new(engine: &'a Handle) -> Self {
        let (by_mount_point, by_source, ranks) = Default::default();
        Self { engine, by_mount_point, by_source, ranks }
    }

    pub fn add(&mut self, entry: &Entry, table: &Table) {
        if !entry.mount.is_virtual() {
            self.by_mount_point
                .extend(mount_point(&entry.mount, table).map(|it| (it, entry.mount.clone())));
            self.by_source.extend(identity(&entry.mount).map(|it| (it, entry.mount.clone())));
        }
    }

    /// The host's mount that has taken the place of the source of `old`, which is a mount of `guest`.
    pub fn replacement_of(&self, old: &Mount, guest: &Guest<'_>) -> Option<Arc<Mount>> {
        if let Some(bind) = guest.binds.iter().rfind(|bind| bind.target == old.target) {
            return self.on_configured_source(old, &bind.source);
        }
        self.on_top_of(old)
            .or_else(|| self.on_remembered_target(old, guest))
            .or_else(|| self.on_same_mount_point(old, guest))
            .or_else(|| self.with_same_source(old))
    }

    /// The container's runtime was told to bind `source`, and that is now something else.
    fn on_configured_source(&self, old: &Mount, source: &Text) -> Option<Arc<Mount>> {
        let source = path::normalize(source).ok()?;
        let new = self.engine.last_table(|table| Some(table.containing(&source)?.mount.clone()))?;
        let root = old.root.as_ref()?;
        let is_replaced = if new.target == source {
            !show_same_data(&new, old)
        } else {
            // The source was a directory inside a volume.
            new.dev != old.dev
                && *new.target != *b"/"
                && path::join(&new.target, path::components(root)) == source
        };
        Some(new).filter(|new| is_replaced && !new.is_virtual()).or_else(|| self.on_top_of(old))
    }

    /// The host has mounted something on the very directory that the container has.
    fn on_top_of(&self, old: &Mount) -> Option<Arc<Mount>> {
        let new = self.by_mount_point.get(&(old.dev, old.root.clone()?))?;
        (!show_same_data(new, old) && *old.target != *b"/").then(|| new.clone())
    }

    /// The daemon has seen the filesystem leave a path of the host, which now has another.
    fn on_remembered_target(&self, old: &Mount, guest: &Guest<'_>) -> Option<Arc<Mount>> {
        let (gone, when) = self.engine.departure_of(old.dev).filter(|_| self.is_gone(old))?;
        // The kernel reuses device numbers, so a younger container has this one for something else.
        let is_the_same = gone.fstype == old.fstype
            && gone.source.as_ref().is_none_or(|source| Some(source) == old.source.as_ref())
            && guest.viewpoint.started.is_some_and(|started| clock::from_boot_time(started) < when);
        self.engine
            .last_table(|table| Some(table.visible_at(&gone.target)?.mount.clone()))
            .filter(|_| is_the_same)
    }

    /// The namespace began as a copy of the host's, and has an older filesystem in the same place.
    fn on_same_mount_point(&self, old: &Mount, guest: &Guest<'_>) -> Option<Arc<Mount>> {
        let new = self.by_mount_point.get(&mount_point(old, guest.table)?)?;
        // A container may have mounted its own there. Only a daemon that is older than it can tell.
        let latest_start = guest.viewpoint.started.map(|time| clock::from_boot_time(time) + TICK);
        let is_its_own = latest_start.is_some_and(|time| self.engine.has_never_had(old.dev, time));
        (new.dev != old.dev && !is_its_own && self.is_older(old, new)).then(|| new.clone())
    }

    /// The host has mounted the same share again.
    fn with_same_source(&self, old: &Mount) -> Option<Arc<Mount>> {
        let new = self.by_source.get(&identity(old)?)?;
        (self.is_gone(old) && self.is_older(old, new)).then(|| new.clone())
    }

    pub fn is_gone(&self, old: &Mount) -> bool {
        self.engine.last_table(|table| table.of_dev(old.dev).next().is_none())
    }

    /// A sandbox often has a tmpfs of its own in the place of one of the host's, but then a newer one.
    fn is_older(&self, old: &Mount, new: &Mount) -> bool {
        let read = || self.engine.kernel.as_ref().and_then(|it| it.ranks()).unwrap_or_default();
        let ranks = self.ranks.get_or_init(read);
        ranks.get(&old.dev).zip(ranks.get(&new.dev)).is_some_and(|(old, new)| old < new)
    }
}
