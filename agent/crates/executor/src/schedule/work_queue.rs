//! Sorts operations into *work queues*, by what they would hang on if they hung.
//!
//! A work queue is for one kind of work on one filesystem or server. Each gets only a few workers, and each
//! kind of work has workers of its own. So a dead server ties up only the workers of its own work queues,
//! and other work goes on.

use mountscope_model::{
    event::Text,
    fstype::{Driver, FsType, server_in},
    table::{Dev, Mount, Table, path},
};
use mountscope_worker::spec::{Filesystem, Mountable};

use crate::{Action, Request, removed_mounts, request::UnmountSpec};

pub const MAX_WORKERS_OF_A_KIND: usize = 256;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct WorkQueue {
    pub work: Work,
    pub on: Resource,
}

/// The kind of work that an operation does. A remote filesystem is one that depends on a server
/// or a process, as NFS and FUSE do.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Work {
    /// Work that touches only filesystems that need no server. It can still hang on a frozen one.
    Local,
    /// Work on a path through a remote filesystem, or a new mount from a server, a device or a
    /// helper.
    Remote,
    /// A plain unmount of a remote filesystem. It waits for the teardown, which can take minutes if
    /// the server is dead.
    Unmount,
    /// A forced unmount of a remote filesystem. It frees the workers that hang in that filesystem,
    /// so it must not have to wait for one of them.
    ForcedUnmount,
    /// A lazy unmount of a remote filesystem. It keeps its worker for about a second at most.
    LazyUnmount,
}

/// The thing that an operation would hang on.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Resource {
    Filesystem(Dev),
    /// An NFS server, or the server, the device or the helper of a new mount.
    Source(Text),
    /// A local filesystem, for its lazy and forced unmounts. They have a work queue of their own so that
    /// they do not queue behind the work that hangs in it.
    RemovalOf(Dev),
    /// The teardown after an unmount of this target that someone else began.
    TeardownAt(Text),
}

impl Work {
    /// Whether an operation in a work queue that has `in_work_queue` running may start beside `running` of its kind.
    /// The first of each work queue may go beyond the workers that they share, since dead servers can hold all
    /// of those.
    pub fn has_room(self, running: usize, in_work_queue: usize) -> bool {
        running < if in_work_queue == 0 { MAX_WORKERS_OF_A_KIND } else { self.workers() }
    }

    /// How many workers the work queues of this kind share.
    pub fn workers(self) -> usize {
        match self {
            Self::Local | Self::LazyUnmount => 64,
            Self::Remote => 48,
            Self::Unmount | Self::ForcedUnmount => 32,
        }
    }
}

impl Resource {
    /// The resource behind an existing mount. For NFS that is the server: its exports all hang
    /// together, although each has its own device number.
    fn of_mount(mount: &Mount) -> Self {
        match &mount.source {
            Some(source) if mount.is_nfs() => Self::of_source("nfs", source),
            _ => Self::Filesystem(mount.dev),
        }
    }

    fn of_source(fstype: &str, source: &[u8]) -> Self {
        let family = if FsType::named(fstype).driver == Driver::Nfs { "nfs" } else { fstype };
        Self::Source([family.as_bytes(), b" ", server_in(source).unwrap_or(source)].concat().into())
    }
}

impl WorkQueue {
    /// How many operations may run in it at once.
    pub fn max_running(&self) -> usize {
        if matches!(self.work, Work::Local | Work::LazyUnmount) { 8 } else { 4 }
    }

    fn inside(mount: &Mount) -> Self {
        let work = if mount.is_remote() { Work::Remote } else { Work::Local };
        Self { work, on: Resource::of_mount(mount) }
    }

    /// Chooses the work queue of a request. `target` and `sources` are the request's paths, with the
    /// symlinks resolved that are known so far.
    pub fn of(request: &Request, target: &[u8], sources: &[Text], table: &Table) -> Self {
        let on_the_way = |path: &[u8]| {
            let mut mounts = path::ancestors(path).filter_map(|step| table.visible_at(step));
            mounts.find(|entry| entry.mount.is_remote()).map(|entry| Self::inside(&entry.mount))
        };
        let parent = path::parent(target).unwrap_or(b"/");
        let own = || match &request.action {
            Action::Mount(spec) => {
                sources.iter().find_map(|source| on_the_way(source)).or(match &spec.what {
                    Mountable::Filesystem(what) => Self::of_new(what),
                    Mountable::Bind { .. } => None,
                })
            }
            Action::Remount(_) | Action::Fix(_) => {
                table.visible_at(target).map(|entry| Self::inside(&entry.mount))
            }
            Action::Unmount(spec) => Self::of_unmount(*spec, target, table),
        };
        let local = || {
            let dev = table.containing(parent).map(|entry| entry.mount.dev).unwrap_or_default();
            Self { work: Work::Local, on: Resource::Filesystem(dev) }
        };
        on_the_way(parent).or_else(own).unwrap_or_else(local)
    }

    /// The work queue for mounting this filesystem, or `None` if that needs no server, device or helper.
    fn of_new(what: &Filesystem) -> Option<Self> {
        let is_remote = what.is_nfs() || !what.fs_type().needs_no_helper();
        is_remote.then(|| Self {
            work: Work::Remote,
            on: Resource::of_source(&what.fstype, &what.source),
        })
    }

    fn of_unmount(spec: UnmountSpec, target: &[u8], table: &Table) -> Option<Self> {
        let going = removed_mounts::removed_by(spec, target, table);
        let Some(remote) = going.iter().find(|mount| mount.is_remote()) else {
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
        Some(Self { work, on: Resource::of_mount(remote) })
    }
}
