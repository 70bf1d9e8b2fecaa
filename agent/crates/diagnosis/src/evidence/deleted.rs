//! Notices that the source of a bind has been deleted, which makes no event. The kernel's memory shows it, and the
//! tables that have that mount are then read again.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use mountscope_engine::{
    Handle,
    sources::{Throttle, cpu_time},
};
use mountscope_model::{
    fstype::Class,
    table::{Dev, Mount},
};

use super::containers::Containers;

/// The looks take one part in this many of a core, unless that would put them more than 50 s apart.
const SHARE: u32 = 10_000;
const MAX_COUNTED_COST: Duration = Duration::from_millis(5);

pub struct DeletedSources {
    /// The ids of the mounts that the previous look has found.
    known: HashSet<u32>,
    throttle: Throttle,
}

/// Where a look has found a deleted source outside the home namespace.
#[derive(Default)]
pub struct Elsewhere {
    pub namespaces: Vec<u32>,
    pub has_unknown_namespace: bool,
}

impl DeletedSources {
    pub fn new() -> Self {
        Self { known: HashSet::default(), throttle: Throttle::new(SHARE, Duration::from_secs(1)) }
    }

    pub fn look_if_due(&mut self, engine: &Handle, containers: &Containers) -> Elsewhere {
        let mut elsewhere = Elsewhere::default();
        let Some(kernel) = engine.kernel().filter(|_| self.throttle.is_due()) else {
            return elsewhere;
        };
        let kernel = kernel.as_of(Instant::now());
        let (found, cost) = cpu_time(|| {
            let of_filesystem =
                |dev| kernel.mounts_of_deleted(dev).into_iter().flatten().map(move |id| (dev, id));
            candidates(engine, containers)
                .into_iter()
                .flat_map(of_filesystem)
                .collect::<Vec<(Dev, u32)>>()
        });
        self.throttle.spend(cost.min(MAX_COUNTED_COST));
        let before = std::mem::replace(&mut self.known, found.iter().map(|(_, id)| *id).collect());
        for (dev, id) in found.into_iter().filter(|(_, id)| !before.contains(id)) {
            let at_home = engine.last_table(|table| table.by_id(id).map(|mount| mount.uid));
            let in_container =
                containers.mounts_of(dev).find(|(_, filesystem)| filesystem.mount.id == id);
            match (at_home, in_container) {
                (Some(uid), _) => engine.look_again(vec![uid]),
                (None, Some((container, _))) => elsewhere.namespaces.push(container.view.mnt_ns),
                (None, None) => elsewhere.has_unknown_namespace = true,
            }
        }
        elsewhere
    }
}

/// The filesystems of which some mount shows only a part.
fn candidates(engine: &Handle, containers: &Containers) -> HashSet<Dev> {
    // NFS prints no root, and a view of the kernel loses its directories all the time.
    let can_show = |mount: &Mount| !mount.is_virtual() && !mount.is_nfs();
    engine.last_table(|table| {
        let mut candidates: HashSet<Dev> = table.partly_shown_filesystems().collect();
        candidates.retain(|dev| {
            table.entries_of_dev(*dev).next().is_some_and(|entry| can_show(&entry.mount))
        });
        // Each container binds parts of its own /dev, which nobody else can delete.
        let is_shared = |mount: &Mount| {
            mount.fs_type().class != Class::Memory || table.of_dev(mount.dev).next().is_some()
        };
        let binds = containers
            .visible()
            .map(|(_, mount)| mount)
            .filter(|mount| mount.root.as_deref() != Some(b"/"));
        candidates.extend(
            binds.filter(|mount| can_show(mount) && is_shared(mount)).map(|mount| mount.dev),
        );
        candidates
    })
}
