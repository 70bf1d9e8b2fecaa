//! Finds what would make the unmount of one mount fail.

use std::{collections::BTreeSet, time::Duration};

use mountscope_bpf::kernel::Kernel;
use mountscope_model::{
    answers::holders::{Holder, HolderKind},
    table::{Mount, Table},
};
use mountscope_worker::findings::{HolderQuery, MAX_FOUND, MountQuery, SharedMountPoint};
use tokio::time::sleep;

use super::{
    namespace::MountNamespace,
    search::{Search, SearchResults},
};

/// A lookup that passes through a mount holds it for a moment. So a mount counts as busy only if it is
/// so in this many samples, with pauses between them.
const BUSY_SAMPLES: usize = 5;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(4);

const HOLDER_NOT_FOUND: &str = "the kernel counts a reference to it whose owner was not found. That can be a call \
    that is in progress on it, a descriptor on its way through a Unix socket, a user inside the kernel \
    such as the NFS server, or a process in a pid namespace that is hidden from here";
const COUNT_UNREADABLE: &str = "the kernel's own count of references could not be read, so something that procfs \
    does not show may hold it. That count needs root, BTF and Linux 5.19";

/// The mounts in other namespaces that show the same data as this one.
pub fn same_data(mount: &Mount, table: &Table) -> MountQuery {
    let mount_point = table.parent_of(mount).and_then(|parent| SharedMountPoint::of(mount, parent));
    MountQuery::Data(mount.dev, mount.root.clone().unwrap_or_else(|| "/".into()), mount_point)
}

fn child_mounts(mount: &Mount, table: &Table) -> Vec<Holder> {
    let children = table.entries_of(table.children_of(mount.id).take(MAX_FOUND));
    children
        .iter()
        .map(|child| Holder::without_process(HolderKind::ChildMount, &child.mount.target))
        .collect()
}

/// The mount, and those in the same namespace that its unmount would take along.
fn with_propagated_copies(mount: &Mount, table: &Table) -> HolderQuery {
    let wanted = same_data(mount, table);
    let others = table.of_dev(mount.dev).filter_map(|uid| table.get(uid));
    let copies = others.filter(|other| wanted.is_propagated(other, table.parent_of(other)));
    let (ids, targets) =
        copies.chain([mount]).map(|mount| (mount.id, mount.target.clone())).unzip();
    HolderQuery { ids, targets, filesystems: vec![mount.dev], devices: Vec::new() }
}

/// Adds the holders of `mount` to `found`, which must have its copies already. Those of the copies that
/// its unmount would take along count too.
pub async fn find_holders(
    mount: &Mount,
    namespace: &MountNamespace,
    kernel: Option<&Kernel>,
    search: &Search<'_>,
    found: &mut SearchResults,
) {
    let mut query = namespace.with_table(|table| {
        found.holders.extend(child_mounts(mount, table));
        with_propagated_copies(mount, table)
    });
    query.ids.extend(found.copies.iter().filter(|copy| copy.propagated).map(|copy| copy.id));
    // The kernel also knows the copies that are reached through a chain of slaves.
    if let Some(affected) = kernel.and_then(|kernel| kernel.unmount_would_meet(mount.dev, mount.id))
    {
        query.ids = affected.into_iter().map(|(id, _)| id).collect::<BTreeSet<u32>>();
        found.copies.iter_mut().for_each(|copy| copy.propagated |= query.ids.contains(&copy.id));
    }
    let copies = found.copies.iter().filter(|copy| query.ids.contains(&copy.id));
    query.targets.extend(copies.map(|copy| copy.target.clone()));
    search.holders(query, found).await;
    let is_inside = |holder: &Holder| {
        namespace.with_table(|table| {
            table.containing(&holder.path).is_some_and(|entry| entry.mount.uid == mount.uid)
        })
    };
    let inside: Vec<Holder> = found.loops_and_swaps.drain(..).filter(is_inside).collect();
    // Their paths are those of our own namespace, and mean nothing in another.
    found.holders.extend(inside.into_iter().filter(|_| namespace.thread().is_none()));
}

/// Asks the kernel whether the mount is busy, and notes it if that is not what the search suggests. Call
/// this once our own workers have let go of the mount.
pub async fn confirm(
    mount: &Mount,
    kernel: Option<&Kernel>,
    found: &mut SearchResults,
) -> Option<bool> {
    if found.holders.iter().any(|holder| holder.kind == HolderKind::ChildMount) {
        return Some(true);
    }
    let mut busy = None;
    for _ in 0..BUSY_SAMPLES {
        let affected = kernel.and_then(|kernel| kernel.unmount_would_meet(mount.dev, mount.id));
        busy = affected.map(|affected| affected.iter().any(|(_, is_used)| *is_used)).or(busy);
        if kernel.is_none() || busy == Some(false) || busy.is_some() && !found.holders.is_empty() {
            break;
        }
        sleep(SAMPLE_INTERVAL).await;
    }
    compare_with_count(busy, found);
    busy
}

/// Compares the holders that were `found` with whether the kernel says that the mount is `busy`.
fn compare_with_count(busy: Option<bool>, found: &mut SearchResults) {
    match busy {
        // These are known by their paths, which can name a file that is now under another mount.
        Some(false) => found.holders.retain(|holder| {
            !matches!(
                holder.kind,
                HolderKind::Loop | HolderKind::Swap | HolderKind::Socket | HolderKind::IoUring
            )
        }),
        _ if !found.holders.is_empty() => {}
        Some(true) => drop(found.unchecked.insert(HOLDER_NOT_FOUND.to_owned())),
        None => drop(found.unchecked.insert(COUNT_UNREADABLE.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Holder, HolderKind, SearchResults, child_mounts, compare_with_count, same_data,
        with_propagated_copies,
    };
    use crate::fixtures::{assert_says, entry, table};

    #[test]
    fn a_mount_elsewhere_counts_if_it_shows_the_same_directory_or_a_part_of_it() {
        let home = table(&["2 1 8:16 /volume /data rw - ext4 /dev/sdb rw"]);
        let wanted = same_data(&entry(&home, 2).mount, &home);
        #[rustfmt::skip]
        let cases = [
            ("8:16 /volume", true),
            ("8:16 /volume/sub", true),
            ("8:16 /volume2", false),
            ("8:16 /", false),
            ("8:32 /volume", false),
        ];
        for (data, expected) in cases {
            let other = table(&[format!("2 1 {data} /app rw - ext4 /dev/sdb rw")]);
            assert_eq!(wanted.matches(&entry(&other, 2).mount), expected, "{data}");
        }
    }

    #[test]
    fn an_unmount_takes_along_the_copies_under_the_peers_and_slaves_of_its_parent() {
        // Each case has the propagation of the mount's parent and of another mount of that filesystem. Then
        // come the root of that other mount, and the target of a mount in it.
        #[rustfmt::skip]
        let cases = [
            ("shared:1", "shared:1", "/", "/b/dir/volume", true),
            ("shared:1", "master:1", "/", "/b/dir/volume", true),
            ("shared:1", "shared:1", "/dir", "/b/volume", true),
            ("shared:1", "shared:1", "/", "/b/volume", false),
            ("shared:1", "shared:2", "/", "/b/dir/volume", false),
            ("master:1", "shared:1", "/", "/b/dir/volume", false),
        ];
        for (parent, other, root, target, is_taken) in cases {
            let table = table(&[
                format!("2 1 8:16 / /a rw {parent} - ext4 /dev/sdb rw"),
                format!("3 1 8:16 {root} /b rw {other} - ext4 /dev/sdb rw"),
                "4 2 0:50 / /a/dir/volume rw - tmpfs tmpfs rw".to_owned(),
                format!("5 3 0:50 / {target} rw - tmpfs tmpfs rw"),
            ]);
            let ids = with_propagated_copies(&entry(&table, 4).mount, &table).ids;
            assert!(ids.contains(&4));
            assert_eq!(ids.contains(&5), is_taken, "{parent} to {other}, on {target}");
        }
    }

    #[test]
    fn only_the_mounts_directly_on_a_mount_hold_it() {
        let table = table(&[
            "2 1 8:16 / /data rw - ext4 /dev/sdb rw",
            "3 2 0:50 / /data/child rw - tmpfs tmpfs rw",
            "4 3 0:51 / /data/child/grandchild rw - tmpfs tmpfs rw",
        ]);
        let child = Holder::without_process(HolderKind::ChildMount, &"/data/child".into());
        assert_eq!(child_mounts(&entry(&table, 2).mount, &table), [child]);
    }

    #[test]
    fn nothing_holds_a_mount_only_if_the_kernel_says_so() {
        use HolderKind::{Fd, IoUring, Loop, Socket, Swap};
        type Kinds = &'static [HolderKind];
        // Each case has the kernel's word, the holders that were found and that remain, and what is unchecked.
        #[rustfmt::skip]
        let cases: &[(Option<bool>, Kinds, Kinds, &str)] = &[
            (Some(false), &[], &[], ""),
            (Some(true), &[], &[], "whose owner was not found"),
            (None, &[], &[], "could not be read"),
            (Some(true), &[Fd, Loop], &[Fd, Loop], ""),
            (None, &[Loop], &[Loop], ""),
            (Some(false), &[Fd, Loop, Swap, Socket, IoUring], &[Fd], ""),
        ];
        for (busy, kinds, remaining, unchecked) in cases {
            let mut found = SearchResults::default();
            found
                .holders
                .extend(kinds.iter().map(|kind| Holder::without_process(*kind, &"/data".into())));
            compare_with_count(*busy, &mut found);
            assert_eq!(Vec::from_iter(found.holders.iter().map(|holder| holder.kind)), *remaining);
            assert_eq!(found.unchecked.is_empty(), unchecked.is_empty(), "{busy:?} with {kinds:?}");
            found.unchecked.iter().for_each(|reason| assert_says(reason, unchecked));
        }
    }
}
