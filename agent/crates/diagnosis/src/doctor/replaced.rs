//! Finds the mounts that a container has kept, while the host has mounted something else on their source.
//!
//! The kernel does not record where a bind came from. So the source is worked out, from the first of five
//! kinds of evidence that there is.

use std::{cell::OnceCell, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_engine::Handle;
use mountscope_model::{
    event::Text,
    secrets,
    table::{Dev, Entry, Mount, Table, path},
};
use mountscope_sys::clock;
use mountscope_worker::findings::{Bind, NamespaceView, place_of};

/// procfs rounds the start of a process down to a multiple of this.
const START_TIME_RESOLUTION: Duration = Duration::from_millis(10);

/// What is known of the host's mounts, now and in the past. The engine provides it, and tests make it up.
pub trait Host {
    fn with_table<T>(&self, read: impl FnOnce(&Table) -> T) -> T;

    /// The host's last mount of a filesystem, if it was seen to go after this container had started.
    fn unmounted_since_start(&self, dev: Dev, container: &NamespaceView) -> Option<Arc<Mount>>;

    /// Whether the host is known not to have had a filesystem at any time since this container started.
    fn has_lacked_since_start(&self, dev: Dev, container: &NamespaceView) -> bool;

    /// The position of each filesystem in the order in which they were mounted, as far as that is known.
    fn mount_order(&self) -> HashMap<Dev, usize>;
}

impl Host for Handle {
    fn with_table<T>(&self, read: impl FnOnce(&Table) -> T) -> T {
        self.last_table(read)
    }

    fn unmounted_since_start(&self, dev: Dev, container: &NamespaceView) -> Option<Arc<Mount>> {
        let (mount, unmounted) = self.departure_of(dev)?;
        let started = Duration::from_nanos(container.started?);
        (clock::from_boot_time(started) < unmounted).then_some(mount)
    }

    fn has_lacked_since_start(&self, dev: Dev, container: &NamespaceView) -> bool {
        let Some(started) = container.started.map(Duration::from_nanos) else { return false };
        self.has_never_had(dev, clock::from_boot_time(started) + START_TIME_RESOLUTION)
    }

    fn mount_order(&self) -> HashMap<Dev, usize> {
        self.kernel().and_then(|kernel| kernel.ranks()).unwrap_or_default()
    }
}

/// What the host has now, indexed for the comparison with each container.
pub struct HostMounts<'a, H> {
    host: &'a H,
    /// The mounts by the directory that each is mounted on, as a filesystem and a path in it.
    by_mount_point: HashMap<(Dev, Text), Arc<Mount>>,
    /// The remote mounts, by their type and their source.
    by_source: HashMap<(Text, Text), Arc<Mount>>,
    /// The order in which the filesystems were mounted, once that has been needed.
    ranks: OnceCell<HashMap<Dev, usize>>,
}

/// One container's namespace.
pub struct ContainerNamespace<'a> {
    pub view: &'a NamespaceView,
    pub table: &'a Table,
    pub binds: &'a [Bind],
}

fn mount_point(mount: &Mount, table: &Table) -> Option<(Dev, Text)> {
    let parent = table.parent_of(mount)?;
    Some((parent.dev, place_of(mount, parent)?))
}

/// The type and the source of a mount, if together they say which data it has.
fn identity(mount: &Mount) -> Option<(Text, Text)> {
    let source = mount.source.clone().filter(|_| mount.is_remote())?;
    let is_generic = matches!(&*source, b"none" | b"/dev/fuse") || mount.fstype.ends_with(&source);
    (!is_generic && !secrets::is_masked(&source)).then(|| (mount.fstype.clone(), source))
}

fn show_same_data(first: &Mount, second: &Mount) -> bool {
    first.dev == second.dev && first.root == second.root
}

impl<'a, H: Host> HostMounts<'a, H> {
    pub fn new(host: &'a H) -> Self {
        Self {
            host,
            by_mount_point: HashMap::default(),
            by_source: HashMap::default(),
            ranks: OnceCell::new(),
        }
    }

    pub fn add(&mut self, entry: &Entry, table: &Table) {
        let mount = &entry.mount;
        if mount.is_virtual() {
            return;
        }
        if let Some(place) = mount_point(mount, table) {
            self.by_mount_point.insert(place, mount.clone());
        }
        if let Some(share) = identity(mount) {
            self.by_source.insert(share, mount.clone());
        }
    }

    /// Those of a container's `entries` that the host has replaced, each with the host's path for it.
    pub fn replaced_among<'e>(
        &self,
        entries: &'e [Entry],
        container: &ContainerNamespace<'_>,
    ) -> Vec<(&'e Mount, Text)> {
        if container.view.is_like_init {
            return Vec::new();
        }
        let visible = entries.iter().filter(|entry| !entry.covered && !entry.mount.is_virtual());
        let visible = visible.map(|entry| &*entry.mount);
        let mut by_mount = HashMap::default();
        let mut by_filesystem = HashMap::default();
        for old in visible.clone() {
            let Some(new) = self.replacement_of(old, container) else { continue };
            // If the host no longer has the filesystem, every mount of it here is left behind.
            if self.is_gone(old) {
                by_filesystem.insert(old.dev, new.target.clone());
            }
            by_mount.insert(old.id, new.target.clone());
        }
        let source_of =
            |old: &Mount| by_mount.get(&old.id).or(by_filesystem.get(&old.dev)).cloned();
        visible.filter_map(|old| Some((old, source_of(old)?))).collect()
    }

    /// The host's mount that has taken the place of the source of `old`, which is a mount of `container`.
    fn replacement_of(
        &self,
        old: &Mount,
        container: &ContainerNamespace<'_>,
    ) -> Option<Arc<Mount>> {
        if let Some(bind) = container.binds.iter().rfind(|bind| bind.target == old.target) {
            return self.on_configured_source(old, &bind.source);
        }
        self.on_top_of(old)
            .or_else(|| self.on_remembered_target(old, container))
            .or_else(|| self.on_same_mount_point(old, container))
            .or_else(|| self.with_same_source(old))
    }

    /// The container's runtime was told to bind `source`, and that is now something else.
    fn on_configured_source(&self, old: &Mount, source: &Text) -> Option<Arc<Mount>> {
        let source = path::normalize(source).ok()?;
        let new = self.host.with_table(|table| Some(table.containing(&source)?.mount.clone()))?;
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
    fn on_remembered_target(
        &self,
        old: &Mount,
        container: &ContainerNamespace<'_>,
    ) -> Option<Arc<Mount>> {
        // The kernel reuses device numbers, so a younger container has this one for something else.
        let gone = self
            .host
            .unmounted_since_start(old.dev, container.view)
            .filter(|_| self.is_gone(old))?;
        let is_the_same = gone.fstype == old.fstype
            && gone.source.as_ref().is_none_or(|source| Some(source) == old.source.as_ref());
        self.host
            .with_table(|table| Some(table.visible_at(&gone.target)?.mount.clone()))
            .filter(|_| is_the_same)
    }

    /// The namespace began as a copy of the host's, and has an older filesystem in the same place.
    fn on_same_mount_point(
        &self,
        old: &Mount,
        container: &ContainerNamespace<'_>,
    ) -> Option<Arc<Mount>> {
        let new = self.by_mount_point.get(&mount_point(old, container.table)?)?;
        // A container may have mounted its own there. Only a daemon that is older than it can tell.
        let is_its_own = self.host.has_lacked_since_start(old.dev, container.view);
        (new.dev != old.dev && !is_its_own && self.is_older(old, new)).then(|| new.clone())
    }

    /// The host has mounted the same share again.
    fn with_same_source(&self, old: &Mount) -> Option<Arc<Mount>> {
        let new = self.by_source.get(&identity(old)?)?;
        (self.is_gone(old) && self.is_older(old, new)).then(|| new.clone())
    }

    fn is_gone(&self, old: &Mount) -> bool {
        self.host.with_table(|table| table.of_dev(old.dev).next().is_none())
    }

    /// A sandbox often has a tmpfs of its own in the place of one of the host's, but then a newer one.
    fn is_older(&self, old: &Mount, new: &Mount) -> bool {
        let ranks = self.ranks.get_or_init(|| self.host.mount_order());
        ranks.get(&old.dev).zip(ranks.get(&new.dev)).is_some_and(|(old, new)| old < new)
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Arc, Bind, ContainerNamespace, Dev, HashMap, Host, HostMounts, Mount, NamespaceView, Table,
    };
    use crate::fixtures::{entry, table};

    /// A host and one container, as lines of mountinfo. A filesystem with a lower minor number is older.
    #[derive(Default)]
    struct Node<'a> {
        host: &'a [&'a str],
        container: &'a [&'a str],
        /// The source of the bind on `/app`, in the bundle of the container's runtime.
        configured_source: Option<&'a str>,
        /// A mount with the id 2 that the host has unmounted since the container started.
        unmounted: Option<&'a str>,
        /// Whether the host has had none of the container's filesystems since that started.
        has_own_filesystems: bool,
        is_like_init: bool,
    }

    impl Host for Node<'_> {
        fn with_table<T>(&self, read: impl FnOnce(&Table) -> T) -> T {
            read(&table(self.host))
        }

        fn unmounted_since_start(&self, dev: Dev, _: &NamespaceView) -> Option<Arc<Mount>> {
            Some(entry(&table(&[self.unmounted?]), 2).mount).filter(|mount| mount.dev == dev)
        }

        fn has_lacked_since_start(&self, _: Dev, _: &NamespaceView) -> bool {
            self.has_own_filesystems
        }

        fn mount_order(&self) -> HashMap<Dev, usize> {
            (0..100).map(|minor| (Dev { major: 0, minor }, minor as usize)).collect()
        }
    }

    impl Node<'_> {
        /// Each of the container's replaced mounts, with its source on the host.
        fn replaced(&self) -> String {
            let home = table(self.host);
            let mut host = HostMounts::new(self);
            home.select(|_| true).iter().for_each(|entry| host.add(entry, &home));
            let view = NamespaceView {
                mnt_ns: 42,
                pid: 42,
                thread: 42,
                root: "/".into(),
                name: None,
                cgroup: None,
                started: None,
                is_like_init: self.is_like_init,
            };
            let bind = |source: &str| Bind { source: source.into(), target: "/app".into() };
            let binds = Vec::from_iter(self.configured_source.map(bind));
            let table = table(self.container);
            let entries = table.select(|_| true);
            let container = ContainerNamespace { view: &view, table: &table, binds: &binds };
            let replaced = host.replaced_among(&entries, &container);
            let described: Vec<String> = replaced
                .iter()
                .map(|(old, source)| format!("{} from {source}", old.target))
                .collect();
            described.join(", ")
        }
    }

    const OLD_ON_HOST: &str = "2 1 0:50 / /data rw - tmpfs tmpfs rw";
    const NEW_ON_HOST: &str = "3 1 0:60 / /data rw - tmpfs tmpfs rw";
    const OLD_IN_CONTAINER: &str = "2 1 0:50 / /app rw - tmpfs tmpfs rw";

    #[test]
    fn a_bind_is_compared_with_the_source_that_its_runtime_was_given() {
        let subdirectory = "2 1 0:50 /sub /app rw - tmpfs tmpfs rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &str, &str, &str)] = &[
            (&[OLD_ON_HOST], OLD_IN_CONTAINER, "/data", ""),
            (&[NEW_ON_HOST], OLD_IN_CONTAINER, "/data", "/app from /data"),
            (&[NEW_ON_HOST], OLD_IN_CONTAINER, "/data/", "/app from /data"),
            (&[OLD_ON_HOST], subdirectory, "/data", "/app from /data"),
            (&[OLD_ON_HOST], subdirectory, "/data/sub", ""),
            (&[NEW_ON_HOST], subdirectory, "/data/sub", "/app from /data"),
            // The host has only unmounted it.
            (&[], OLD_IN_CONTAINER, "/data", ""),
            (&["3 1 0:60 / /data rw - proc proc rw"], OLD_IN_CONTAINER, "/data", ""),
        ];
        for (host, mount, source, expected) in cases {
            let node = Node {
                host,
                container: &[mount],
                configured_source: Some(source),
                ..Node::default()
            };
            assert_eq!(node.replaced(), *expected, "{mount} from {source}, on {host:?}");
        }
    }

    #[test]
    fn a_container_may_have_the_directory_under_a_mount_of_the_host() {
        let under = "2 1 8:1 /data /app rw - ext4 /dev/sda1 rw";
        #[rustfmt::skip]
        let cases = [
            (NEW_ON_HOST, under, false, "/app from /data"),
            (NEW_ON_HOST, under, true, ""),
            ("3 1 8:1 /data /data rw - ext4 /dev/sda1 rw", under, false, ""),
            (NEW_ON_HOST, "2 1 8:1 /other /app rw - ext4 /dev/sda1 rw", false, ""),
            (NEW_ON_HOST, "1 0 8:1 /data / rw - ext4 /dev/sda1 rw", false, ""),
        ];
        for (host, mount, is_like_init, expected) in cases {
            let node = Node { host: &[host], container: &[mount], is_like_init, ..Node::default() };
            assert_eq!(node.replaced(), expected, "{mount} on {host}");
        }
    }

    #[test]
    fn a_filesystem_that_was_seen_to_leave_a_path_is_replaced_by_what_is_there_now() {
        #[rustfmt::skip]
        let cases: &[(&[&str], Option<&str>, &str)] = &[
            (&[NEW_ON_HOST], Some(OLD_ON_HOST), "/app from /data"),
            (&[NEW_ON_HOST], None, ""),
            (&[], Some(OLD_ON_HOST), ""),
            (&[NEW_ON_HOST, "4 1 0:50 / /moved rw - tmpfs tmpfs rw"], Some(OLD_ON_HOST), ""),
            // The device number has been reused.
            (&[NEW_ON_HOST], Some("2 1 0:50 / /data rw - nfs4 tmpfs rw"), ""),
            (&[NEW_ON_HOST], Some("2 1 0:50 / /data rw - tmpfs other rw"), ""),
        ];
        for (host, unmounted, expected) in cases {
            let node = Node {
                host,
                container: &[OLD_IN_CONTAINER],
                unmounted: *unmounted,
                ..Node::default()
            };
            assert_eq!(node.replaced(), *expected, "{unmounted:?} on {host:?}");
        }
    }

    #[test]
    fn a_copy_of_the_hosts_namespace_may_have_an_older_filesystem_in_the_same_place() {
        #[rustfmt::skip]
        let cases: &[(&[&str], bool, &str)] = &[
            (&[OLD_ON_HOST], false, "/data from /data"),
            (&[OLD_ON_HOST, "4 1 0:50 /sub /bind rw - tmpfs tmpfs rw"], false, "/data from /data, /bind from /data"),
            (&[OLD_ON_HOST], true, ""),
            (&[NEW_ON_HOST], false, ""),
            // A sandbox has mounted a newer one for itself.
            (&["2 1 0:70 / /data rw - tmpfs tmpfs rw"], false, ""),
        ];
        for (container, has_own_filesystems, expected) in cases {
            let node = Node {
                host: &[NEW_ON_HOST],
                container,
                has_own_filesystems: *has_own_filesystems,
                ..Node::default()
            };
            assert_eq!(node.replaced(), *expected, "{container:?}");
        }
    }

    #[test]
    fn a_share_that_the_host_has_mounted_again_is_known_by_its_source() {
        #[rustfmt::skip]
        let cases = [
            ("0:50", "nfs4 server:/a", "nfs4 server:/a", "/app from /data"),
            ("0:70", "nfs4 server:/a", "nfs4 server:/a", ""),
            ("0:50", "nfs4 server:/a", "nfs4 server:/b", ""),
            // These sources do not say which data a mount has.
            ("0:50", "fuse /dev/fuse", "fuse /dev/fuse", ""),
            ("0:50", "fuse.s3fs s3fs", "fuse.s3fs s3fs", ""),
            ("0:50", "tmpfs scratch", "tmpfs scratch", ""),
        ];
        for (number, old, new, expected) in cases {
            let old = format!("2 1 {number} / /app rw - {old} rw");
            let new = format!("3 1 0:60 / /data rw - {new} rw");
            let node = Node { host: &[&new], container: &[&old], ..Node::default() };
            assert_eq!(node.replaced(), expected, "{old}");
        }
    }
}
