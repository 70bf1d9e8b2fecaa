//! Goes through the mounts that one filesystem has in all namespaces. No I/O happens here.

use std::{collections::BTreeMap, sync::Arc};

use mountscope_model::{
    event::{Pod, Text},
    table::{Dev, Entry, Mount, Table, path},
};

use crate::{
    evidence::containers::{Container, Containers},
    health::{FilesystemToCheck, Part, Parts},
};

/// The mounts of the whole node.
#[derive(Clone, Copy)]
pub struct AllMounts<'a> {
    pub home: &'a Table,
    pub containers: &'a Containers,
}

/// One mount, with where it is.
#[derive(Clone, Copy)]
pub enum Located<'a> {
    AtHome(&'a Entry),
    InContainer(&'a Container, &'a FilesystemToCheck),
}

impl<'a> Located<'a> {
    pub fn mount(self) -> &'a Arc<Mount> {
        match self {
            Self::AtHome(entry) => &entry.mount,
            Self::InContainer(_, filesystem) => &filesystem.mount,
        }
    }

    pub fn is_covered(self) -> bool {
        match self {
            Self::AtHome(entry) => entry.covered,
            Self::InContainer(_, filesystem) => filesystem.is_covered,
        }
    }

    pub fn to_check(self, home: &Table) -> FilesystemToCheck {
        match self {
            Self::AtHome(entry) => FilesystemToCheck::new(entry, home, None),
            Self::InContainer(_, filesystem) => filesystem.clone(),
        }
    }
}

/// The mount that a process has used, as far as it is known.
#[derive(Clone, Default)]
pub struct UsedMount {
    /// The mount itself, in whichever namespace it is.
    pub own: Option<Arc<Mount>>,
    /// The path in the home namespace that shows the same files.
    pub target: Option<Text>,
    /// The directory of its filesystem that it shows.
    pub directory: Option<Text>,
}

impl UsedMount {
    /// Whether another mount of the filesystem may show some of the same files.
    pub fn overlaps(&self, other: &Mount) -> bool {
        self.directory.as_ref().is_none_or(|directory| path::overlap(directory, &other.directory()))
    }
}

impl<'a> AllMounts<'a> {
    /// Finds the mount with this id, which a process of this pod has used.
    pub fn identify(self, dev: Dev, id: Option<u32>, pod: Option<&Pod>) -> UsedMount {
        let at_home = id.and_then(|id| self.home.by_id(id)).filter(|mount| mount.dev == dev);
        if let Some(entry) = self.home.entries_of(at_home.map(|mount| mount.uid).into_iter()).pop()
        {
            let target = Some(entry.mount.target.clone());
            return UsedMount {
                target,
                directory: Some(entry.mount.directory()),
                own: Some(entry.mount),
            };
        }
        let in_container =
            self.containers.mounts_of(dev).find(|(_, other)| Some(other.mount.id) == id);
        let source =
            in_container.and_then(|(container, own)| container.source_of(&own.mount.target));
        self.at_home(dev, in_container.map(|(_, own)| own.mount.clone()), source.as_ref(), pod)
    }

    /// Finds the home namespace's counterpart of a mount that is elsewhere, and was bound from `source`. Pods can
    /// have mounts of one directory, and volumes can be directories of one filesystem, so no likeness is enough.
    pub fn at_home(
        self,
        dev: Dev,
        own: Option<Arc<Mount>>,
        source: Option<&Text>,
        pod: Option<&Pod>,
    ) -> UsedMount {
        let directory = own.as_ref().map(|own| own.directory());
        let candidates =
            self.home.entries_of_dev(dev).filter(|entry| !entry.covered).map(|entry| &entry.mount);
        let candidates: Vec<(&Arc<Mount>, Text)> =
            candidates.map(|mount| (mount, mount.directory())).collect();
        let is_of_pod = |mount: &Mount| {
            pod.is_some_and(|pod| {
                path::components(&mount.target).any(|name| name == pod.uid.as_bytes())
            })
        };
        let by_source =
            source.and_then(|source| self.home.containing(source)).map(|entry| &entry.mount);
        let by_directory = || {
            let has_it = |(_, top): &&(&Arc<Mount>, Text)| match &directory {
                Some(directory) => path::is_at_or_under(directory, top),
                None => candidates.iter().all(|(_, other)| path::is_at_or_under(other, top)),
            };
            let best = candidates
                .iter()
                .rev()
                .filter(has_it)
                .max_by_key(|(mount, top)| (is_of_pod(mount), top.len()));
            best.map(|(mount, _)| *mount)
        };
        let by_pod = || {
            let mut its_own =
                candidates.iter().filter(|(mount, _)| directory.is_none() && is_of_pod(mount));
            its_own.next().filter(|_| its_own.next().is_none()).map(|(mount, _)| *mount)
        };
        let found =
            by_source.filter(|mount| mount.dev == dev).or_else(by_pod).or_else(by_directory);
        UsedMount {
            target: found.map(|mount| mount.target.clone()),
            directory: directory.or(found.map(|mount| mount.directory())),
            own,
        }
    }

    /// Those of the home namespace come first.
    pub fn of(self, dev: Dev) -> impl Iterator<Item = Located<'a>> {
        let in_containers = self
            .containers
            .mounts_of(dev)
            .map(|(container, mount)| Located::InContainer(container, mount));
        self.home.entries_of_dev(dev).map(Located::AtHome).chain(in_containers)
    }

    /// Each part of a filesystem that needs a verdict of its own, with the mount by which it is easiest to reach.
    pub fn parts_of(self, dev: Dev, division: Option<&Parts>) -> Vec<FilesystemToCheck> {
        let mut parts = BTreeMap::<Part, FilesystemToCheck>::new();
        for located in self.of(dev) {
            let part = Part::of(located.mount(), division);
            let is_writable = !located.is_covered() && located.mount().is_writable();
            let chosen = parts.entry(part.clone()).or_insert_with(|| FilesystemToCheck {
                part: part.clone(),
                is_writable,
                ..located.to_check(self.home)
            });
            chosen.is_writable |= is_writable;
            if chosen.difficulty() != Default::default() && !located.is_covered() {
                let other = located.to_check(self.home);
                if other.difficulty() < chosen.difficulty() {
                    *chosen = FilesystemToCheck {
                        part: part.clone(),
                        is_writable: chosen.is_writable,
                        ..other
                    };
                }
            }
            // A disk can have thousands of binds, which would all say the same.
            if part == Part::Whole
                && division.is_none()
                && chosen.is_writable
                && chosen.difficulty() == Default::default()
            {
                break;
            }
        }
        parts.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{AllMounts, FilesystemToCheck, Parts};
    use crate::fixtures::{containers, dev, table};

    const DISK: &str = "2 1 0:50 / /data rw - ext4 /dev/sdb rw";
    const NFS: &str = "2 1 0:50 / /data rw - nfs4 server:/a rw";

    fn parts(
        host: &[&str],
        in_container: &[&str],
        division: Option<&Parts>,
    ) -> Vec<FilesystemToCheck> {
        AllMounts { home: &table(host), containers: &containers(in_container) }
            .parts_of(dev("0:50"), division)
    }

    fn paths(parts: &[FilesystemToCheck]) -> String {
        Vec::from_iter(parts.iter().map(|part| part.path_from_host().to_string())).join(" ")
    }

    #[test]
    fn each_part_is_checked_once_through_the_mount_that_is_easiest_to_reach() {
        let bind = "3 1 0:50 / /bind rw - nfs4 server:/a rw";
        let cover = "4 2 8:1 / /data rw - ext4 /dev/sda1 rw";
        let automounted =
            ["2 1 0:60 / /net rw - autofs map rw", "3 2 0:50 / /net/a rw - nfs4 server:/a rw"];
        let behind = [
            "5 1 0:60 / /nfs rw - nfs4 x:/ rw",
            "3 5 0:50 / /nfs/x rw - ext4 sdb rw",
            "6 1 0:50 / /x rw - ext4 sdb rw",
        ];
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str], &str)] = &[
            (&[NFS, bind], &[NFS], "/data"),
            (&[NFS, "3 1 0:50 / /other rw - nfs4 server:/b rw"], &[], "/data /other"),
            (&[DISK, "3 1 0:50 /sub /bind rw - ext4 /dev/sdb rw"], &[], "/data"),
            (&[NFS, bind, cover], &[], "/bind"),
            (&[NFS, cover], &[NFS], "/proc/43/root/data"),
            (&["2 1 0:50 / /data rw unbindable - nfs4 server:/a rw", bind], &[], "/bind"),
            (&behind, &[], "/x"),
            (&automounted, &[NFS], "/proc/43/root/data"),
        ];
        for (host, in_container, expected) in cases {
            assert_eq!(paths(&parts(host, in_container, None)), *expected, "{host:?}");
        }
    }

    #[test]
    fn a_containers_mount_is_traced_to_the_hosts_mount_of_the_same_files() {
        let host = table(&[
            "2 1 0:50 / /staging rw - ext4 /dev/sdb rw",
            "3 1 0:50 /a /pods/one/a rw - ext4 /dev/sdb rw",
            "4 1 0:50 /a /pods/two/a rw - ext4 /dev/sdb rw",
            "5 1 0:51 / /x rw - nfs4 server:/x rw",
            "6 1 0:51 / /y rw - nfs4 server:/y rw",
        ]);
        let containers = containers(&[
            "12 1 0:50 /a/sub /data rw - ext4 /dev/sdb rw",
            "13 1 0:50 /b /other rw - ext4 /dev/sdb rw",
            "14 1 0:51 / /nfs rw - nfs4 server:/y rw",
            "15 1 0:52 / /own rw - fuse app rw",
        ]);
        #[rustfmt::skip]
        let cases = [
            ("0:50", 3, "two", Some("/pods/one/a")),
            ("0:50", 12, "two", Some("/pods/two/a")),
            ("0:50", 13, "two", Some("/staging")),
            ("0:50", 99, "one", Some("/pods/one/a")),
            ("0:50", 99, "none", Some("/staging")),
            ("0:51", 14, "none", Some("/y")),
            ("0:51", 99, "none", None),
            ("0:52", 15, "one", None),
        ];
        for (number, id, pod, target) in cases {
            let pod = super::Pod::unnamed(pod.to_owned());
            let used = AllMounts { home: &host, containers: &containers }.identify(
                dev(number),
                Some(id),
                Some(&pod),
            );
            assert_eq!(used.target, target.map(Into::into), "mount {id} of {number}");
        }
    }

    #[test]
    fn each_project_is_a_part() {
        let bind = |id: u32| format!("{id} 1 0:50 /{id} /volume{id} rw - ext4 /dev/sdb rw");
        let division = Parts::Projects([(3, 7), (4, 7), (5, 8)].into_iter().collect());
        assert_eq!(
            paths(&parts(&[DISK, &bind(3), &bind(4), &bind(5)], &[], Some(&division))),
            "/data /volume3 /volume5"
        );
    }

    #[test]
    fn a_filesystem_can_be_full_if_any_of_its_mounts_is_writable() {
        let read_only = "2 1 0:50 / /data ro - ext4 /dev/sdb rw";
        for (host, in_container, is_writable) in
            [(read_only, DISK, true), (DISK, read_only, true), (read_only, read_only, false)]
        {
            assert_eq!(parts(&[host], &[in_container], None)[0].is_writable, is_writable);
        }
    }
}
