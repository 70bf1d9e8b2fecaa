//! Finds what keeps a block device in use. The device is never opened.

use super::search::{Findings, Search};
use crate::{
    event::Text,
    kernel::{Kernel, KernelMount, Stacked, Whereabouts},
    sys::sysfs,
    table::{Dev, Entry, Table},
    worker::findings::{Holder, HolderKind, Sought, Wanted},
};

const UNSEEN: &str = "the kernel still has it claimed or open, and by what was not found. That can be an \
    unmount that is still flushing, a freeze, a descriptor on its way through a Unix socket, a driver, or a \
    process in a pid namespace that is hidden from here";
const NO_ANSWER: &str = "the kernel could not be asked whether it is claimed, so it may be in use in a way \
    that procfs does not show. Asking needs root and BTF";

pub struct Device {
    number: Dev,
    /// The device and its partitions, each with the kernel's name for it.
    parts: Vec<(Dev, String)>,
    /// The numbers that mountinfo shows for the filesystems on those.
    filesystems: Vec<Dev>,
    path: Text,
    pub wanted: Wanted,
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
            kernel.and_then(|it| it.filesystems_on(dev, Stacked::Btrfs)).unwrap_or_default()
        };
        let filesystems: Vec<Dev> =
            parts.iter().flat_map(|(dev, _)| btrfs(*dev).into_iter().chain([*dev])).collect();
        let mut device = Self {
            number,
            parts,
            filesystems,
            path: path.clone(),
            wanted: Wanted::Target(path.clone()),
        };
        let nodes = device.nodes().filter_map(|node| table.data_at(&node)).collect();
        device.wanted =
            Wanted::Device { filesystems: device.filesystems.clone(), path: path.clone(), nodes };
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
        found: &mut Findings,
    ) {
        let known = mounts.iter().map(|entry| (entry.mount.id, entry.mount.target.clone()));
        let (mut ids, targets): (std::collections::BTreeSet<u32>, _) =
            known.chain(found.copies.iter().map(|copy| (copy.id, copy.target.clone()))).unzip();
        ids.extend(self.kernel_mounts(kernel).iter().map(|mount| mount.id));
        let devices = self.parts.iter().map(|(dev, _)| *dev).collect();
        search
            .holders(Sought { ids, targets, filesystems: self.filesystems.clone(), devices }, found)
            .await;
        let is_on_it = |holder: &Holder| {
            self.nodes().any(|node| node == holder.path)
                || mounts.iter().any(|it| {
                    *it.mount.target != *b"/"
                        && crate::table::path::is_at_or_under(&holder.path, &it.mount.target)
                })
        };
        found.holders.extend(found.loops_and_swaps.drain(..).filter(is_on_it));
        let stacked = self
            .parts
            .iter()
            .flat_map(|(dev, _)| sysfs::names(&format!("dev/block/{dev}/holders")));
        found.holders.extend(
            stacked.map(|name| Holder::thing(HolderKind::Device, &format!("/dev/{name}").into())),
        );
    }

    /// Adds the mounts of it that no process shows. Call this once our own workers have let go of it.
    pub fn find_hidden_mounts(&self, kernel: &Kernel, home: (u32, &Table), found: &mut Findings) {
        let (home_ns, table) = home;
        let mut hidden = std::collections::BTreeSet::new();
        for mount in self.kernel_mounts(Some(kernel)) {
            let is_unseen =
                |ns| ns != home_ns && found.namespaces.as_ref().is_some_and(|it| !it.contains(&ns));
            match mount.whereabouts {
                Whereabouts::Detached => drop(hidden.insert((HolderKind::Detached, None))),
                Whereabouts::Namespace(ns) if is_unseen(ns) => {
                    hidden.insert((HolderKind::Namespace, Some(ns)));
                }
                Whereabouts::Namespace(_) | Whereabouts::Internal => {}
            }
        }
        found.holders.extend(hidden.into_iter().map(|(kind, ns)| Holder {
            name: ns.map(|ns| format!("mnt:[{ns}]").into()),
            ..Holder::thing(kind, &self.path)
        }));
        let overlays =
            self.filesystems.iter().filter_map(|dev| kernel.filesystems_on(*dev, Stacked::Overlay));
        for overlay in overlays.flatten() {
            let target = table.targets_of(overlay, 1).pop().unwrap_or_else(|| self.path.clone());
            found.holders.push(Holder::thing(HolderKind::Overlay, &target));
        }
    }

    /// Says whether it is in use, and notes it if what was `found` does not explain that.
    pub fn confirm(
        &self,
        is_mounted: bool,
        kernel: Option<&Kernel>,
        found: &mut Findings,
    ) -> Option<bool> {
        if is_mounted || !found.holders.is_empty() || !found.copies.is_empty() {
            return Some(true);
        }
        let claim = kernel.and_then(|kernel| kernel.claim_on(self.number));
        let in_use = claim.map(|claim| claim.is_claimed || claim.is_open);
        match in_use {
            Some(true) => drop(found.gaps.insert(UNSEEN.to_owned())),
            None if self.exists() => drop(found.gaps.insert(NO_ANSWER.to_owned())),
            _ => {}
        }
        in_use
    }
}
