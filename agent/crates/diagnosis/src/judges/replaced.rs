//! `replaced`: a container has kept a mount, while the host has mounted something else on its source.
//!
//! The kernel does not record where a bind came from. So the source is worked out, from the first of five
//! kinds of evidence that there is. A container may well have mounted something by itself, so each is evidence that
//! the host once had the very filesystem.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use mountscope_engine::{
    Handle,
    findings::{Affected, AffectedContainer, Draft},
};
use mountscope_model::{
    event::{FindingKind, Text},
    remedy::Remedy,
    secrets,
    table::{Dev, Mount, Table, path},
};
use mountscope_sys::clock::{self, Now};
use mountscope_worker::findings::NamespaceView;

use super::{Evidence, unbacked};
use crate::{
    evidence::containers::{Container, MountInContainer},
    health::Fault,
};

/// procfs rounds the start of a process down to a multiple of this.
const START_TIME_RESOLUTION: Duration = Duration::from_millis(10);
/// The times of files come from a clock that is up to this far behind.
const FILE_TIME_LAG: Duration = Duration::from_millis(20);

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let host = HostMounts::new(evidence.engine);
    // What does not work is reported by its health alone. A full filesystem works, and may still be the wrong one.
    let is_dead = |dev: Dev| {
        let unwell =
            evidence.filesystems.details(dev).into_iter().flat_map(|details| &details.unwell);
        !unwell
            .flat_map(|unwell| &unwell.verdict.faults)
            .all(|fault| matches!(fault, Fault::Full(_) | Fault::OverQuota(_)))
    };
    // By the old filesystem, and the host's path that has something else now.
    let mut replaced = BTreeMap::<(Dev, Text), Vec<AffectedContainer>>::new();
    for container in &evidence.containers.all {
        for (old, source) in host.replaced_in(container) {
            if !is_dead(old.dev) && unbacked::bare_staging_directory(old).is_none() {
                let affected = AffectedContainer {
                    source: Some(source.clone()),
                    ..container.affected(&old.target)
                };
                replaced.entry((old.dev, source)).or_default().push(affected);
            }
        }
    }
    let problem = "the host has mounted something else on it, and these containers still have what was there \
                   before, so they and the host no longer see the same files";
    let finding = |(subject, containers): ((Dev, Text), Vec<AffectedContainer>)| {
        let affected =
            Affected { targets: vec![subject.1.clone()], containers, ..Affected::default() };
        Draft {
            remedies: vec![Remedy::RestartContainers],
            ..Draft::new(FindingKind::Replaced, subject, problem).headed_by(affected, None)
        }
    };
    replaced.into_iter().map(finding).collect()
}

/// What is known of the host's mounts, now and in the past. The engine provides it, and tests make it up.
trait Host {
    fn with_table<T>(&self, read: impl FnOnce(&Table) -> T) -> T;

    /// The host's last mount of a filesystem, if it was seen to go after this container had started.
    fn unmounted_since_start(&self, dev: Dev, container: &NamespaceView) -> Option<Arc<Mount>>;

    /// Whether the host is known not to have had a filesystem at any time since this container started.
    fn has_lacked_since_start(&self, dev: Dev, container: &NamespaceView) -> bool;

    /// The position of each filesystem in the order in which they were mounted, as far as that is known.
    fn mount_order(&self) -> HashMap<Dev, usize>;

    /// Whether a tmpfs is known to have been there before the container's first process.
    fn is_older_than(&self, dev: Dev, container: &Container) -> bool;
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

    fn is_older_than(&self, dev: Dev, container: &Container) -> bool {
        let born: Option<SystemTime> = self.kernel().and_then(|kernel| kernel.tmpfs_birth(dev));
        born.zip(container.state).is_some_and(|(born, state)| {
            born + FILE_TIME_LAG < Now::read().wall_time_of(state.started)
        })
    }
}

/// Compares each container with what the host has now.
struct HostMounts<'a, H> {
    host: &'a H,
    /// The order in which the filesystems were mounted, once that has been needed.
    ranks: OnceCell<HashMap<Dev, usize>>,
}

/// The host's mount on a directory, which is given as a filesystem and a path in it.
fn mounted_on(dev: Dev, directory: &Text, table: &Table) -> Option<Arc<Mount>> {
    let mut places = table.paths_to(dev, directory);
    let (_, path) =
        places.find(|(parent, path)| table.children_at(parent.id, path).next().is_some())?;
    Some(table.visible_at(&path)?.mount.clone()).filter(|mount| !mount.is_virtual())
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
    fn new(host: &'a H) -> Self {
        Self { host, ranks: OnceCell::new() }
    }

    /// Those of a container's mounts that the host has replaced, each with the host's path for it.
    fn replaced_in<'c>(&self, container: &'c Container) -> Vec<(&'c Mount, Text)> {
        if container.view.is_like_init || container.is_being_set_up() {
            return Vec::new();
        }
        let mut by_mount = HashMap::default();
        let mut by_filesystem = HashMap::default();
        for kept in container.visible() {
            let old = &kept.filesystem.mount;
            let Some(new) = self.replacement_of(kept, container) else { continue };
            // If the host no longer has the filesystem, every mount of it here is left behind.
            if self.is_gone(old) {
                by_filesystem.insert(old.dev, new.target.clone());
            }
            by_mount.insert(old.id, new.target.clone());
        }
        let source_of =
            |old: &Mount| by_mount.get(&old.id).or(by_filesystem.get(&old.dev)).cloned();
        container
            .visible()
            .map(|kept| &*kept.filesystem.mount)
            .filter_map(|old| Some((old, source_of(old)?)))
            .collect()
    }

    /// The host's mount that has taken the place of the source of a container's mount.
    fn replacement_of(&self, kept: &MountInContainer, container: &Container) -> Option<Arc<Mount>> {
        let old = &kept.filesystem.mount;
        if let Some(source) = container.source_of(&old.target) {
            return self.on_configured_source(old, &source);
        }
        if !self.is_gone(old) {
            return self.on_top_of(old);
        }
        // Only a daemon that is older than the container can tell that it has mounted something by itself.
        let may_be_the_hosts = || !self.host.has_lacked_since_start(old.dev, &container.view);
        self.on_remembered_target(old, container).or_else(|| {
            self.on_same_mount_point(kept, container)
                .or_else(|| self.with_same_source(old))
                .filter(|_| may_be_the_hosts())
        })
    }

    /// The container's runtime was told to bind `source`, and that is now something else.
    fn on_configured_source(&self, old: &Mount, source: &Text) -> Option<Arc<Mount>> {
        let new = self.host.with_table(|table| Some(table.containing(source)?.mount.clone()))?;
        let root = old.root.as_ref()?;
        let is_replaced = if new.target == *source {
            new.root.is_some() && !show_same_data(&new, old) && old.deleted_root().is_none()
        } else {
            // The source was a directory inside a volume.
            new.dev != old.dev
                && *new.target != *b"/"
                && path::join(&new.target, path::components(root)) == *source
        };
        Some(new).filter(|new| is_replaced && !new.is_virtual()).or_else(|| self.on_top_of(old))
    }

    /// The host has mounted something on the very directory that the container has.
    fn on_top_of(&self, old: &Mount) -> Option<Arc<Mount>> {
        let root = old.root.as_ref().filter(|_| *old.target != *b"/")?;
        self.host
            .with_table(|table| mounted_on(old.dev, root, table))
            .filter(|new| !show_same_data(new, old))
    }

    /// The daemon has seen the filesystem leave a path of the host, which now has another.
    fn on_remembered_target(&self, old: &Mount, container: &Container) -> Option<Arc<Mount>> {
        // The kernel reuses device numbers, so a younger container has this one for something else.
        let gone = self.host.unmounted_since_start(old.dev, &container.view)?;
        let is_the_same = gone.fstype == old.fstype
            && gone.source.as_ref().is_none_or(|source| Some(source) == old.source.as_ref());
        self.host
            .with_table(|table| Some(table.visible_at(&gone.target)?.mount.clone()))
            .filter(|_| is_the_same)
    }

    /// The namespace began as a copy of the host's, with a tmpfs that is older than itself. The host has one just
    /// like it in that place now.
    fn on_same_mount_point(
        &self,
        kept: &MountInContainer,
        container: &Container,
    ) -> Option<Arc<Mount>> {
        let old = &kept.filesystem.mount;
        let (dev, directory) = kept.mount_point.as_ref()?;
        let new = self.host.with_table(|table| mounted_on(*dev, directory, table))?;
        let is_alike = (&new.source, &new.super_options) == (&old.source, &old.super_options);
        (is_alike && self.host.is_older_than(old.dev, container)).then_some(new)
    }

    /// The host has mounted the same share again.
    fn with_same_source(&self, old: &Mount) -> Option<Arc<Mount>> {
        let share = identity(old)?;
        let new = self.host.with_table(|table| {
            let same = table.remote().filter(|mount| identity(mount).as_ref() == Some(&share));
            table.entries_of(same.map(|mount| mount.uid)).pop()
        })?;
        self.is_older(old, &new.mount).then_some(new.mount)
    }

    fn is_gone(&self, old: &Mount) -> bool {
        self.host.with_table(|table| table.of_dev(old.dev).next().is_none())
    }

    fn is_older(&self, old: &Mount, new: &Mount) -> bool {
        let ranks = self.ranks.get_or_init(|| self.host.mount_order());
        ranks.get(&old.dev).zip(ranks.get(&new.dev)).is_some_and(|(old, new)| old < new)
    }
}

#[cfg(test)]
mod tests {
    use mountscope_worker::findings::Bind;

    use super::{Arc, Container, Dev, HashMap, Host, HostMounts, Mount, NamespaceView, Table};
    use crate::fixtures::{container, entry, table};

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

        /// The container has started after the filesystem 0:50 was made, and before 0:55.
        fn is_older_than(&self, dev: Dev, _: &Container) -> bool {
            dev.minor <= 50
        }

        fn mount_order(&self) -> HashMap<Dev, usize> {
            (0..100).map(|minor| (Dev { major: 0, minor }, minor as usize)).collect()
        }
    }

    impl Node<'_> {
        /// Each of the container's replaced mounts, with its source on the host.
        fn replaced(&self) -> String {
            let bind = |source: &str| Bind {
                source: source.into(),
                target: "/app".into(),
                ..Bind::default()
            };
            let mut container = container(self.container);
            container.binds = Some(Vec::from_iter(self.configured_source.map(bind)).into());
            container.view.is_like_init = self.is_like_init;
            let replaced = HostMounts::new(self).replaced_in(&container);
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
            // A sandbox has mounted one for itself, before or after the host did.
            (&["2 1 0:55 / /data rw - tmpfs tmpfs rw"], false, ""),
            (&["2 1 0:50 / /data rw - tmpfs own rw"], false, ""),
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
