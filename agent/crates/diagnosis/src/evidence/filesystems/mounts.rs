//! Goes through the mounts that one filesystem has in all namespaces. No I/O happens here.

use std::{collections::BTreeMap, sync::Arc};

use mountscope_model::table::{Dev, Entry, Mount, Table};

use crate::{
    evidence::containers::{Container, Containers},
    health::{FilesystemToCheck, Part, Projects},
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

impl<'a> AllMounts<'a> {
    /// Those of the home namespace come first.
    pub fn of(self, dev: Dev) -> impl Iterator<Item = Located<'a>> {
        let in_containers = self
            .containers
            .mounts_of(dev)
            .map(|(container, mount)| Located::InContainer(container, mount));
        self.home.entries_of_dev(dev).map(Located::AtHome).chain(in_containers)
    }

    /// Each part of a filesystem that needs a verdict of its own, with the mount by which it is easiest to reach.
    pub fn parts_of(self, dev: Dev, projects: Option<&Projects>) -> Vec<FilesystemToCheck> {
        let mut parts = BTreeMap::<Part, FilesystemToCheck>::new();
        for located in self.of(dev) {
            let part = Part::of(located.mount(), projects);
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
                && projects.is_none()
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
    use super::{AllMounts, FilesystemToCheck, Projects};
    use crate::fixtures::{containers, dev, table};

    const DISK: &str = "2 1 0:50 / /data rw - ext4 /dev/sdb rw";
    const NFS: &str = "2 1 0:50 / /data rw - nfs4 server:/a rw";

    fn parts(
        host: &[&str],
        in_container: &[&str],
        projects: Option<&Projects>,
    ) -> Vec<FilesystemToCheck> {
        AllMounts { home: &table(host), containers: &containers(in_container) }
            .parts_of(dev("0:50"), projects)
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
    fn each_project_is_a_part() {
        let bind = |id: u32| format!("{id} 1 0:50 /{id} /volume{id} rw - ext4 /dev/sdb rw");
        let projects = Projects::from_iter([(3, 7), (4, 7), (5, 8)]);
        assert_eq!(
            paths(&parts(&[DISK, &bind(3), &bind(4), &bind(5)], &[], Some(&projects))),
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
