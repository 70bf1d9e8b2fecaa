//! Finds what keeps a block device in use. The device is never opened.

use std::collections::BTreeSet;

use mountscope_bpf::kernel::{Kernel, KernelMount, Stacked, Whereabouts};
use mountscope_model::{
    answers::holders::{Holder, HolderKind},
    event::Text,
    table::{Dev, Entry, Table, path},
};
use mountscope_sys::sysfs;
use mountscope_worker::findings::{HolderQuery, MountQuery};

use super::search::{Search, SearchResults};

const HOLDER_NOT_FOUND: &str = "the kernel still has it claimed or open, and by what was not found. That can be an \
    unmount that is still flushing, a freeze, a descriptor on its way through a Unix socket, a driver, or a \
    process in a pid namespace that is hidden from here";
const CLAIM_UNREADABLE: &str = "the kernel could not be asked whether it is claimed, so it may be in use in a way \
    that procfs does not show. Asking needs root and BTF";

/// Where the file of a loop device or a swap area is, as far as its path tells.
#[derive(Debug, PartialEq)]
enum FileIs {
    OnIt,
    /// The path leads through the device into another mount, which may have been made over the file.
    PerhapsCovered,
    Elsewhere,
}

pub struct Device {
    number: Dev,
    /// The device and its partitions, each with the kernel's name for it.
    parts: Vec<(Dev, String)>,
    /// The numbers that mountinfo shows for the filesystems on those.
    filesystems: Vec<Dev>,
    path: Text,
    pub wanted: MountQuery,
}

impl Device {
    pub fn new(number: Dev, path: &Text, table: &Table, kernel: Option<&Kernel>) -> Self {
        let directory = format!("dev/block/{number}");
        let partition = |name: String| {
            sysfs::file(&format!("{directory}/{name}/partition")).ok()?;
            Some((Dev::parse(&sysfs::line(&format!("{directory}/{name}/dev")).ok()?)?, name))
        };
        let own = (number, sysfs::link_name(&directory).unwrap_or_default());
        let partitions = sysfs::names(&directory).into_iter().filter_map(partition);
        let parts: Vec<(Dev, String)> = [own].into_iter().chain(partitions).collect();
        let btrfs = |dev: Dev| {
            kernel.and_then(|kernel| kernel.filesystems_on(dev, Stacked::Btrfs)).unwrap_or_default()
        };
        let filesystems: Vec<Dev> =
            parts.iter().flat_map(|(dev, _)| btrfs(*dev).into_iter().chain([*dev])).collect();
        let mut device = Self {
            number,
            parts,
            filesystems,
            path: path.clone(),
            wanted: MountQuery::Target(path.clone()),
        };
        let nodes = device.nodes().filter_map(|node| table.data_at(&node)).collect();
        device.wanted = MountQuery::Device {
            filesystems: device.filesystems.clone(),
            path: path.clone(),
            nodes,
        };
        device
    }

    /// The paths of the nodes of the device and its partitions.
    fn nodes(&self) -> impl Iterator<Item = Text> {
        let names = self.parts.iter().filter(|(_, name)| !name.is_empty());
        names
            .map(|(_, name)| format!("/dev/{}", name.replace('!', "/")).into())
            .chain([self.path.clone()])
    }

    pub fn exists(&self) -> bool {
        !self.parts[0].1.is_empty()
    }

    /// The mounts of its filesystems, and the binds of its nodes.
    pub fn mounts_in(&self, table: &Table) -> (Vec<Entry>, Vec<Entry>) {
        let all = table.select(|mount| self.wanted.matches(mount)).into_iter();
        all.partition(|entry| !self.wanted.is_bind_of_node(&entry.mount))
    }

    fn kernel_mounts(&self, kernel: Option<&Kernel>) -> Vec<KernelMount> {
        self.filesystems.iter().filter_map(|dev| kernel?.mounts_of(*dev)).flatten().collect()
    }

    /// Adds the processes and the devices that hold it to `found`, which must have its copies already.
    pub async fn find_holders(
        &self,
        mounts: &[Entry],
        kernel: Option<&Kernel>,
        search: &Search<'_>,
        found: &mut SearchResults,
    ) {
        let known = mounts.iter().map(|entry| (entry.mount.id, entry.mount.target.clone()));
        let (mut ids, targets): (BTreeSet<u32>, _) =
            known.chain(found.copies.iter().map(|copy| (copy.id, copy.target.clone()))).unzip();
        ids.extend(self.kernel_mounts(kernel).iter().map(|mount| mount.id));
        let devices = self.parts.iter().map(|(dev, _)| *dev).collect();
        search
            .holders(
                HolderQuery { ids, targets, filesystems: self.filesystems.clone(), devices },
                found,
            )
            .await;
        let stacked = self
            .parts
            .iter()
            .flat_map(|(dev, _)| sysfs::names(&format!("dev/block/{dev}/holders")));
        found.holders.extend(stacked.map(|name| {
            Holder::without_process(HolderKind::Device, &format!("/dev/{name}").into())
        }));
    }

    /// Adds the loop devices and the swap areas that are on it, from among all that were `found`.
    pub fn add_loops_and_swaps(&self, mounts: &[Entry], table: &Table, found: &mut SearchResults) {
        for holder in found.loops_and_swaps.drain(..) {
            match self.whereabouts_of(&holder.path, mounts, table) {
                FileIs::Elsewhere => continue,
                FileIs::OnIt => {}
                FileIs::PerhapsCovered => drop(found.unchecked.insert(format!(
                    "the path {} leads into another mount, so that file may be on another device",
                    holder.path
                ))),
            }
            found.holders.push(holder);
        }
    }

    /// Tells from its path whether `file` is one of the device's nodes, or is in one of its `mounts`.
    fn whereabouts_of(&self, file: &Text, mounts: &[Entry], table: &Table) -> FileIs {
        let containing = table.containing(file).map(|entry| entry.mount.uid);
        let is_containing = |entry: &Entry| containing == Some(entry.mount.uid);
        // Every path is under the root, so that says nothing.
        let is_above = |Entry { mount, .. }: &Entry| {
            *mount.target != *b"/" && path::is_at_or_under(file, &mount.target)
        };
        if self.nodes().any(|node| node == *file) || mounts.iter().any(is_containing) {
            FileIs::OnIt
        } else if mounts.iter().any(is_above) {
            FileIs::PerhapsCovered
        } else {
            FileIs::Elsewhere
        }
    }

    /// Adds the mounts of it that no process shows. Call this once our own workers have let go of it.
    pub fn find_hidden_mounts(
        &self,
        kernel: &Kernel,
        home_ns: u32,
        table: &Table,
        found: &mut SearchResults,
    ) {
        found.holders.extend(self.hidden_among(&self.kernel_mounts(Some(kernel)), home_ns, found));
        let overlays =
            self.filesystems.iter().filter_map(|dev| kernel.filesystems_on(*dev, Stacked::Overlay));
        for overlay in overlays.flatten() {
            let target = table
                .entries_of_dev(overlay)
                .next()
                .map_or(&self.path, |entry| &entry.mount.target)
                .clone();
            found.holders.push(Holder::without_process(HolderKind::Overlay, &target));
        }
    }

    /// Those of its `mounts` that are detached, or are in a namespace that the search did not come across.
    fn hidden_among(
        &self,
        mounts: &[KernelMount],
        home_ns: u32,
        found: &SearchResults,
    ) -> Vec<Holder> {
        let is_unseen = |ns| {
            ns != home_ns
                && found.namespaces.as_ref().is_some_and(|searched| !searched.contains(&ns))
        };
        let hidden: BTreeSet<(HolderKind, Option<u32>)> = mounts
            .iter()
            .filter_map(|mount| match mount.whereabouts {
                Whereabouts::Detached => Some((HolderKind::Detached, None)),
                Whereabouts::Namespace(ns) if is_unseen(ns) => {
                    Some((HolderKind::Namespace, Some(ns)))
                }
                Whereabouts::Namespace(_) | Whereabouts::Internal => None,
            })
            .collect();
        let holder = |(kind, ns): (HolderKind, Option<u32>)| Holder {
            name: ns.map(|ns| format!("mnt:[{ns}]").into()),
            ..Holder::without_process(kind, &self.path)
        };
        hidden.into_iter().map(holder).collect()
    }

    /// Says whether it is in use, and notes it if what was `found` does not explain that.
    pub fn confirm(
        &self,
        is_mounted: bool,
        kernel: Option<&Kernel>,
        found: &mut SearchResults,
    ) -> Option<bool> {
        if is_mounted || !found.holders.is_empty() || !found.copies.is_empty() {
            return Some(true);
        }
        let claim = kernel.and_then(|kernel| kernel.claim_on(self.number));
        let in_use = claim.map(|claim| claim.is_claimed || claim.is_open);
        match in_use {
            Some(true) => drop(found.unchecked.insert(HOLDER_NOT_FOUND.to_owned())),
            None if self.exists() => drop(found.unchecked.insert(CLAIM_UNREADABLE.to_owned())),
            _ => {}
        }
        in_use
    }
}

#[cfg(test)]
mod tests {
    use super::{
        BTreeSet, Device, Entry, FileIs, Holder, HolderKind, KernelMount, MountQuery,
        SearchResults, Whereabouts,
    };
    use crate::fixtures::{dev, table};

    /// The disk sdb with one partition, on a node whose /dev is the filesystem 0:5.
    fn disk() -> Device {
        let filesystems = vec![dev("8:16"), dev("8:17")];
        let nodes = vec![(dev("0:5"), "/sdb".into()), (dev("0:5"), "/sdb1".into())];
        Device {
            number: dev("8:16"),
            parts: vec![(dev("8:16"), "sdb".to_owned()), (dev("8:17"), "sdb1".to_owned())],
            filesystems: filesystems.clone(),
            path: "/dev/sdb".into(),
            wanted: MountQuery::Device { filesystems, path: "/dev/sdb".into(), nodes },
        }
    }

    #[test]
    fn a_disk_is_used_by_mounts_of_its_partitions_and_by_binds_of_its_nodes() {
        let table = table(&[
            "2 1 0:5 / /dev rw - devtmpfs udev rw",
            "3 1 8:17 / /partition rw - ext4 /dev/sdb1 rw",
            "4 1 0:50 / /btrfs rw - btrfs /dev/sdb rw",
            "5 1 0:51 / /namesake rw - tmpfs /dev/sdb rw",
            "6 1 0:5 /sdb1 /raw rw - devtmpfs udev rw",
            "7 1 0:5 /sdc /other rw - devtmpfs udev rw",
        ]);
        let ids = |entries: Vec<Entry>| Vec::from_iter(entries.iter().map(|entry| entry.mount.id));
        let (mounts, binds) = disk().mounts_in(&table);
        assert_eq!(ids(mounts), [3, 4]);
        assert_eq!(ids(binds), [6]);
    }

    #[test]
    fn a_loop_device_or_a_swap_area_holds_the_disk_that_its_file_is_on() {
        let table = table(&[
            "2 1 8:17 / /data rw - ext4 /dev/sdb1 rw",
            "3 2 8:32 / /data/nested rw - ext4 /dev/sdc rw",
            "4 1 8:17 / /covered rw - ext4 /dev/sdb1 rw",
            "5 4 0:50 / /covered rw - tmpfs tmpfs rw",
        ]);
        let (mounts, _) = disk().mounts_in(&table);
        #[rustfmt::skip]
        let cases = [
            ("/dev/sdb", FileIs::OnIt),
            ("/dev/sdb1", FileIs::OnIt),
            ("/dev/sdc", FileIs::Elsewhere),
            ("/data/image", FileIs::OnIt),
            ("/database/image", FileIs::Elsewhere),
            ("/data/nested/image", FileIs::PerhapsCovered),
            ("/covered/image", FileIs::PerhapsCovered),
        ];
        for (file, expected) in cases {
            assert_eq!(disk().whereabouts_of(&file.into(), &mounts, &table), expected, "{file}");
        }
    }

    #[test]
    fn a_swap_file_holds_the_disk_that_is_mounted_on_the_root() {
        let table = table(&[
            "1 0 8:17 / / rw - ext4 /dev/sdb1 rw",
            "2 1 8:32 / /data rw - ext4 /dev/sdc rw",
        ]);
        let (mounts, _) = disk().mounts_in(&table);
        assert_eq!(disk().whereabouts_of(&"/swapfile".into(), &mounts, &table), FileIs::OnIt);
        assert_eq!(
            disk().whereabouts_of(&"/data/swapfile".into(), &mounts, &table),
            FileIs::Elsewhere
        );
    }

    #[test]
    fn a_mount_is_hidden_if_it_is_detached_or_no_process_has_its_namespace() {
        let home_ns = 1;
        let searched = || Some(BTreeSet::from([2]));
        #[rustfmt::skip]
        let cases = [
            (Whereabouts::Namespace(home_ns), searched(), None),
            (Whereabouts::Namespace(2), searched(), None),
            (Whereabouts::Namespace(3), searched(), Some((HolderKind::Namespace, Some("mnt:[3]".into())))),
            // The search was cut short, so a process may have it after all.
            (Whereabouts::Namespace(3), None, None),
            (Whereabouts::Detached, None, Some((HolderKind::Detached, None))),
            (Whereabouts::Internal, searched(), None),
        ];
        for (whereabouts, namespaces, expected) in cases {
            let mut found = SearchResults::default();
            found.namespaces = namespaces;
            let mounts = [8, 9].map(|id| KernelMount { id, whereabouts });
            let holders = disk().hidden_among(&mounts, home_ns, &found);
            let holders: Vec<_> =
                holders.into_iter().map(|holder| (holder.kind, holder.name)).collect();
            assert_eq!(holders, Vec::from_iter(expected), "{whereabouts:?}");
        }
    }

    #[test]
    fn without_the_kernels_word_a_disk_is_never_called_free() {
        #[rustfmt::skip]
        let cases = [(true, None, Some(true)), (false, Some(HolderKind::Swap), Some(true)), (false, None, None)];
        for (is_mounted, holder, in_use) in cases {
            let mut found = SearchResults::default();
            found
                .holders
                .extend(holder.map(|kind| Holder::without_process(kind, &"/dev/sdb".into())));
            assert_eq!(disk().confirm(is_mounted, None, &mut found), in_use);
            assert_eq!(found.unchecked.is_empty(), in_use.is_some());
        }
    }
}
