//! Finds what would make the unmount of one mount fail.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep;

use super::{
    search::{Findings, Search},
    vantage::Vantage,
};
use crate::{
    kernel::Kernel,
    table::{Mount, Table},
    worker::findings::{Anchor, Holder, HolderKind, MOST_FOUND, Sought, Wanted},
};

/// A lookup that passes through a mount holds it for a moment. So a mount counts as busy only if it is
/// so at this many looks, with pauses between them.
const LOOKS: usize = 5;
const PAUSE: Duration = Duration::from_millis(4);

const UNSEEN: &str = "the kernel counts a reference to it whose owner was not found. That can be a call \
    that is in progress on it, a descriptor on its way through a Unix socket, a user inside the kernel \
    such as the NFS server, or a process in a pid namespace that is hidden from here";
const NO_COUNT: &str = "the kernel's own count of references could not be read, so something that procfs \
    does not show may hold it. That count needs root, BTF and Linux 5.19";

/// The mounts in other namespaces that show the same data as this one.
pub fn same_data(mount: &Mount, table: &Table) -> Wanted {
    let anchor = table.parent_of(mount).and_then(|parent| Anchor::of(mount, parent));
    Wanted::Data(mount.dev, mount.root.clone().unwrap_or_else(|| "/".into()), anchor)
}

/// Adds the holders of `mount` to `found`, which must have its copies already. Those of the copies that
/// its unmount would take along count too.
pub async fn find_holders(
    mount: &Mount,
    vantage: &Vantage,
    kernel: Option<&Kernel>,
    search: &Search<'_>,
    found: &mut Findings,
) {
    let mut sought = Sought { filesystems: vec![mount.dev], ..Sought::default() };
    vantage.look(|table| {
        let children = table.entries_of(table.children_of(mount.id).take(MOST_FOUND));
        found.holders.extend(
            children.iter().map(|it| Holder::thing(HolderKind::ChildMount, &it.mount.target)),
        );
        let wanted = same_data(mount, table);
        let peers = table.of_dev(mount.dev).filter_map(|uid| table.get(uid));
        let peers = peers.filter(|other| wanted.is_propagated(other, table.parent_of(other)));
        (sought.ids, sought.targets) =
            peers.chain([mount]).map(|it| (it.id, it.target.clone())).unzip();
    });
    sought.ids.extend(found.copies.iter().filter(|copy| copy.propagated).map(|copy| copy.id));
    // The kernel also knows the copies that are reached through a chain of slaves.
    if let Some(met) = kernel.and_then(|kernel| kernel.unmount_would_meet(mount.dev, mount.id)) {
        sought.ids = met.into_iter().map(|(id, _)| id).collect::<BTreeSet<u32>>();
        found.copies.iter_mut().for_each(|copy| copy.propagated |= sought.ids.contains(&copy.id));
    }
    let copies = found.copies.iter().filter(|copy| sought.ids.contains(&copy.id));
    sought.targets.extend(copies.map(|copy| copy.target.clone()));
    search.holders(sought, found).await;
    let is_inside = |holder: &Holder| {
        vantage.look(|table| {
            table.containing(&holder.path).is_some_and(|it| it.mount.uid == mount.uid)
        })
    };
    let inside: Vec<Holder> = found.loops_and_swaps.drain(..).filter(is_inside).collect();
    // Their paths are those of our own namespace, and mean nothing in another.
    found.holders.extend(inside.into_iter().filter(|_| vantage.thread().is_none()));
}

/// Asks the kernel whether the mount is busy, and notes it if that is not what the search suggests. Call
/// this once our own workers have let go of the mount.
pub async fn confirm(mount: &Mount, kernel: Option<&Kernel>, found: &mut Findings) -> Option<bool> {
    if found.holders.iter().any(|holder| holder.kind == HolderKind::ChildMount) {
        return Some(true);
    }
    let mut busy = None;
    for _ in 0..LOOKS {
        let met = kernel.and_then(|kernel| kernel.unmount_would_meet(mount.dev, mount.id));
        busy = met.map(|met| met.iter().any(|(_, is_used)| *is_used)).or(busy);
        if kernel.is_none() || busy == Some(false) || busy.is_some() && !found.holders.is_empty() {
            break;
        }
        sleep(PAUSE).await;
    }
    match busy {
        // These are known by their paths, which can name a file that is now under another mount.
        Some(false) => found.holders.retain(|it| {
            !matches!(
                it.kind,
                HolderKind::Loop | HolderKind::Swap | HolderKind::Socket | HolderKind::IoUring
            )
        }),
        _ if !found.holders.is_empty() => {}
        Some(true) => drop(found.gaps.insert(UNSEEN.to_owned())),
        None => drop(found.gaps.insert(NO_COUNT.to_owned())),
    }
    busy
}
