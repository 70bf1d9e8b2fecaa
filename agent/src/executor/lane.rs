//! What an operation would hang on, if it hung.
//!
//! A lane is a filesystem or a server, together with a kind of work. Each lane gets only a few
//! workers, and each kind of work has workers of its own. So what hangs holds up little else.

use super::{Action, Request, request::UnmountSpec, tree};
use crate::{
    event::Text,
    table::{Dev, Mount, Table, path, split_nfs_source},
    worker::spec::{Filesystem, Mountable},
};

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Lane {
    pub work: Work,
    pub on: Resource,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Work {
    /// It touches only filesystems that need no server. One of those can still be frozen.
    Local,
    /// It walks through a served filesystem, or mounts from a server, a device or a helper.
    Remote,
    /// It waits for the teardown of a served filesystem, which can take minutes if the server is dead.
    Unmount,
    /// A forced unmount frees the workers that hang in a filesystem, so it must not wait for one.
    ForcedUnmount,
    /// A lazy unmount of a served filesystem keeps its worker for about a second at most.
    LazyUnmount,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Resource {
    Filesystem(Dev),
    /// An NFS server, or the server, the device or the helper of a new mount.
    Source(Text),
    /// The unmounts of a local filesystem that must not queue behind the work that hangs in it.
    RemovalOf(Dev),
    /// A teardown that someone else began on this target.
    TeardownAt(Text),
}

impl Work {
    /// How many operations of this kind may run at once, in all lanes together.
    pub fn workers(self) -> usize {
        match self {
            Self::Local | Self::LazyUnmount => 64,
            Self::Remote => 48,
            Self::Unmount | Self::ForcedUnmount => 32,
        }
    }
}

impl Resource {
    /// All of an NFS server's exports hang together, though each has a device of its own.
    fn of_mount(mount: &Mount) -> Self {
        match &mount.source {
            Some(source) if mount.is_nfs() => Self::of_source("nfs", source),
            _ => Self::Filesystem(mount.dev),
        }
    }

    fn of_source(fstype: &str, source: &[u8]) -> Self {
        let family = if fstype == "nfs4" { "nfs" } else { fstype };
        Self::Source([family.as_bytes(), b" ", server(source)].concat().into())
    }
}

impl Lane {
    /// How many operations may run in it at once.
    pub fn width(&self) -> usize {
        if matches!(self.work, Work::Local | Work::LazyUnmount) { 8 } else { 4 }
    }

    fn inside(mount: &Mount) -> Self {
        let work = if mount.is_served() { Work::Remote } else { Work::Local };
        Self { work, on: Resource::of_mount(mount) }
    }

    /// `target` and `sources` are the request's, with the symlinks resolved that are known so far.
    pub fn of(request: &Request, target: &[u8], sources: &[Text], table: &Table) -> Self {
        let on_the_way = |path: &[u8]| {
            let mut mounts = path::ancestors(path).filter_map(|step| table.visible_at(step));
            mounts.find(|entry| entry.mount.is_served()).map(|entry| Self::inside(&entry.mount))
        };
        let parent = path::parent(target).unwrap_or(b"/");
        let own = || match &request.action {
            Action::Mount(spec) => {
                sources.iter().find_map(|it| on_the_way(it)).or(match &spec.what {
                    Mountable::Filesystem(what) => Self::of_new(what),
                    Mountable::Bind { .. } => None,
                })
            }
            Action::Remount(_) => table.visible_at(target).map(|entry| Self::inside(&entry.mount)),
            Action::Unmount(spec) => Self::of_unmount(*spec, target, table),
        };
        let local = || {
            let dev = table.containing(parent).map(|entry| entry.mount.dev).unwrap_or_default();
            Self { work: Work::Local, on: Resource::Filesystem(dev) }
        };
        on_the_way(parent).or_else(own).unwrap_or_else(local)
    }

    fn of_new(what: &Filesystem) -> Option<Self> {
        let is_remote = what.is_nfs() || !what.is_direct();
        is_remote.then(|| Self {
            work: Work::Remote,
            on: Resource::of_source(&what.fstype, &what.source),
        })
    }

    fn of_unmount(spec: UnmountSpec, target: &[u8], table: &Table) -> Option<Self> {
        let going = tree::removed_by(spec, target, table);
        let Some(served) = going.iter().find(|mount| mount.is_served()) else {
            let dev = going.last()?.dev;
            let on = if spec.may_overtake() {
                Resource::RemovalOf(dev)
            } else {
                Resource::Filesystem(dev)
            };
            return Some(Self { work: Work::Local, on });
        };
        let work = match (spec.how.lazy, spec.how.force) {
            (true, _) => Work::LazyUnmount,
            (false, true) => Work::ForcedUnmount,
            (false, false) => Work::Unmount,
        };
        Some(Self { work, on: Resource::of_mount(served) })
    }
}

/// The host of `host:/path` or `//host/share`, or else the whole source.
fn server(source: &[u8]) -> &[u8] {
    match source.strip_prefix(b"//") {
        Some(rest) => rest.split(|byte| *byte == b'/').next().unwrap_or(rest),
        None if source.starts_with(b"/") => source,
        None => split_nfs_source(source).map_or(source, |(host, _)| host),
    }
}
