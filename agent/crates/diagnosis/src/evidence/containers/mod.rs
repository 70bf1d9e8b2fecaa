//! The mounts of every other mount namespace that has a process. Such a namespace is called a container here,
//! whatever has made it.

mod reader;

use std::sync::Arc;

use foldhash::HashMap;
use mountscope_bpf::kernel::NamespaceState;
use mountscope_engine::{detect::pileup::MIN_STACK_HEIGHT, findings::AffectedContainer};
use mountscope_model::{
    answers::Unchecked,
    event::Text,
    fstype::Class,
    table::{Dev, Mount, Table, path},
};
use mountscope_sys::clock::Monotonic;
use mountscope_worker::findings::{Bind, NamespaceView, place_of};
pub use reader::{ContainerReader, Hints};
use tokio::time::Instant;

use crate::health::FilesystemToCheck;

/// One namespace, as one of its threads sees it.
pub struct Container {
    pub view: NamespaceView,
    /// What its runtime was told to bind into it. This is `None` if that could not be read in time.
    pub binds: Option<Arc<[Bind]>>,
    /// Whether its root directory is the host's.
    pub has_root_of_host: bool,
    /// The mounts that it may depend on. Views of the kernel are left out.
    pub mounts: Vec<MountInContainer>,
    /// Its mounts of autofs that nothing propagates to.
    pub private_automounts: Vec<Arc<Mount>>,
    /// How many mounts it has in all.
    pub size: usize,
    /// The top mount of each tall stack, with the stack's height.
    pub stacks: Vec<(Arc<Mount>, usize)>,
    /// What the kernel's memory said of it just before it was read.
    pub state: Option<NamespaceState>,
    pub read_at: Instant,
}

pub struct MountInContainer {
    pub filesystem: FilesystemToCheck,
    /// For a filesystem in memory, the directory that it is mounted on, as a filesystem and a path in that.
    pub mount_point: Option<(Dev, Text)>,
}

#[derive(Default)]
pub struct Containers {
    pub all: Vec<Arc<Container>>,
    /// The index of each container and of its mount, by the mount's filesystem.
    by_dev: HashMap<Dev, Vec<(u32, u32)>>,
    pub unchecked: Vec<Unchecked>,
    /// The filesystems for whose answer a worker of any process is waiting, and since when.
    pub unanswered_checks: Vec<(Dev, Monotonic)>,
}

impl Container {
    /// Keeps those of the table's mounts that it `depends_on`.
    pub fn new(view: NamespaceView, table: &Table, depends_on: impl Fn(&Mount) -> bool) -> Self {
        let mut mounts = Vec::new();
        let mut stacks = Vec::new();
        for entry in table.select(|mount| !mount.is_virtual()) {
            let mount = &entry.mount;
            if let height @ MIN_STACK_HEIGHT.. = table.count_at(&mount.target) {
                if entry.covered {
                    continue;
                }
                stacks.push((mount.clone(), height));
            }
            if depends_on(mount) {
                let parent =
                    table.parent_of(mount).filter(|_| mount.fs_type().class == Class::Memory);
                mounts.push(MountInContainer {
                    filesystem: FilesystemToCheck::new(&entry, table, Some(view.thread)),
                    mount_point: parent
                        .and_then(|parent| Some((parent.dev, place_of(mount, parent)?))),
                });
            }
        }
        mounts.shrink_to_fit();
        let is_private_trigger = |mount: &Mount| {
            mount.fs_type().class == Class::Automount && mount.propagation.is_empty()
        };
        let private_automounts =
            table.select(is_private_trigger).into_iter().filter(|entry| !entry.covered);
        Self {
            private_automounts: private_automounts.map(|entry| entry.mount).collect(),
            view,
            binds: None,
            has_root_of_host: false,
            mounts,
            size: table.len(),
            stacks,
            state: None,
            read_at: Instant::now(),
        }
    }

    /// The mounts that its paths lead to.
    pub fn visible(&self) -> impl Iterator<Item = &MountInContainer> + Clone {
        self.mounts.iter().filter(|mount| !mount.filesystem.is_covered)
    }

    /// Until its runtime changes its root, it is a copy of the host that is about to be thrown away, and its paths are
    /// not yet those of its bundle.
    pub fn is_being_set_up(&self) -> bool {
        self.has_root_of_host && self.binds.as_ref().is_some_and(|binds| !binds.is_empty())
    }

    /// The host's path that its runtime was told to bind on this target.
    pub fn source_of(&self, target: &Text) -> Option<Text> {
        let binds = self.binds.as_ref().filter(|_| !self.is_being_set_up())?;
        let is_on_target =
            |bind: &&Bind| path::normalize(&bind.target).is_ok_and(|written| written == *target);
        path::normalize(&binds.iter().rfind(is_on_target)?.source).ok()
    }

    /// Its mount on `target`, as a finding lists it.
    pub fn affected(&self, target: &Text) -> AffectedContainer {
        let NamespaceView { mnt_ns, pid, name, cgroup, .. } = self.view.clone();
        AffectedContainer {
            mnt_ns,
            pid,
            name,
            cgroup,
            target: target.clone(),
            source: self.source_of(target),
        }
    }
}

impl Containers {
    pub fn new(all: Vec<Arc<Container>>) -> Self {
        let mut by_dev = HashMap::<Dev, Vec<(u32, u32)>>::default();
        for (container, mounts) in (0..).zip(all.iter().map(|container| &container.mounts)) {
            for (index, mount) in (0..).zip(mounts) {
                by_dev.entry(mount.filesystem.mount.dev).or_default().push((container, index));
            }
        }
        Self { all, by_dev, ..Self::default() }
    }

    pub fn filesystems(&self) -> impl Iterator<Item = Dev> {
        self.by_dev.keys().copied()
    }

    pub fn has(&self, dev: Dev) -> bool {
        self.by_dev.contains_key(&dev)
    }

    /// Each mount of a filesystem, with its container.
    pub fn mounts_of(&self, dev: Dev) -> impl Iterator<Item = (&Container, &FilesystemToCheck)> {
        self.by_dev.get(&dev).into_iter().flatten().map(|(container, index)| {
            let container = &*self.all[*container as usize];
            (container, &container.mounts[*index as usize].filesystem)
        })
    }

    /// Each mount that a path leads to, with its container.
    pub fn visible(&self) -> impl Iterator<Item = (&Container, &Mount)> {
        let containers = self.all.iter().map(|container| &**container);
        containers.flat_map(|container| {
            container.visible().map(move |mount| (container, &*mount.filesystem.mount))
        })
    }

    /// The filesystems of the containers that only one of the two has, or that were read again in between.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Dev> {
        let only_in = |these: &'a Self, those: &'a Self| {
            let shared: foldhash::HashSet<*const Container> =
                those.all.iter().map(Arc::as_ptr).collect();
            these.all.iter().filter(move |container| !shared.contains(&Arc::as_ptr(container)))
        };
        let changed = only_in(self, other).chain(only_in(other, self));
        changed.flat_map(|container| &container.mounts).map(|mount| mount.filesystem.mount.dev)
    }
}
