//! Goes through the mounts of every namespace once. It sorts them by filesystem, and finds the faults
//! that show in a table: replaced mounts, deleted sources, piles and namespaces that are nearly full.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use tokio::{task::yield_now, time::Instant};

use super::{
    filesystems::Filesystems,
    replaced::{Guest, Host},
    report::{ContainerMount, Finding, Kind, Report, Sufferers},
};
use crate::{
    answers::Unchecked,
    detect::{NEARLY_FULL, PILE},
    engine::Handle,
    event::{Text, Workload},
    sources,
    sys::procfs::Procfs,
    table::{Dev, Entry, Table, path},
    units,
    worker::{
        Pool,
        findings::{Bind, Namespaces, Viewpoint},
        protocol::{ReadBinds, ReadMountinfo},
    },
};

/// The event loop gets a turn after this many mounts.
const BATCH: usize = 500;
/// What the kernel appends to the root of a bind whose source has been deleted.
const DELETED: &[u8] = b"//deleted";

pub struct Survey<'a> {
    engine: &'a Handle,
    pub filesystems: Filesystems<'a>,
    host: Host<'a>,
    pub faults: Faults,
    mount_max: Option<u64>,
}

#[derive(Default)]
pub struct Faults {
    /// By the old filesystem, and the host's path that has something else now.
    replaced: BTreeMap<(Dev, Text), Sufferers>,
    /// By the filesystem, and the path in it that has been deleted.
    deleted: BTreeMap<(Dev, Text), Sufferers>,
    /// By the filesystem, since propagation repeats a pile. Each has the height of its tallest.
    piles: BTreeMap<Dev, (usize, Sufferers)>,
    crowded: Vec<Finding>,
}

impl<'a> Survey<'a> {
    pub fn new(engine: &'a Handle, filesystems: Filesystems<'a>, procfs: &Procfs) -> Self {
        Self {
            engine,
            filesystems,
            host: Host::new(engine),
            faults: Faults::default(),
            mount_max: procfs.line("sys/fs/mount-max").ok().and_then(|line| line.parse().ok()),
        }
    }

    pub async fn visit_home(&mut self, entries: &[Entry], report: &mut Report) {
        for batch in entries.chunks(BATCH) {
            self.engine.last_table(|table| {
                for entry in batch {
                    self.filesystems.add(entry, table, None);
                    self.host.add(entry, table);
                    self.faults.look_at(entry, table, None);
                }
            });
            yield_now().await;
        }
        self.count(entries.len(), None, report);
    }

    pub async fn visit_containers(
        &mut self,
        all: Namespaces,
        workers: &Pool,
        deadline: Instant,
        report: &mut Report,
    ) {
        let pids = all.viewpoints.iter().map(|viewpoint| viewpoint.pid).collect();
        // A bundle is a file, and its filesystem may hang. There is other evidence, so this gets little time.
        let binds = workers
            .run_until(ReadBinds(pids), deadline.min(Instant::now() + super::FILE_PATIENCE))
            .await;
        let (binds, mut seen, mut next) = (binds.unwrap_or_default(), HashSet::default(), 0);
        while next < all.viewpoints.len() {
            let threads = all.viewpoints[next..].iter().map(|viewpoint| viewpoint.thread).collect();
            let texts = match workers.run_until(ReadMountinfo(threads), deadline).await {
                Ok(texts) => texts,
                Err(error) => {
                    let left =
                        units::counted((all.viewpoints.len() - next) as u64, "mount namespace");
                    return report.unchecked.push(Unchecked::because(format!(
                        "{left} went unread: {}",
                        error.reason()
                    )));
                }
            };
            for text in texts {
                let (viewpoint, binds) =
                    (&all.viewpoints[next], binds.get(next).map_or(&[][..], Vec::as_slice));
                match text.and_then(|text| sources::table_from(&text).ok()) {
                    Some(table) => {
                        self.visit_container(viewpoint, &table, binds, &mut seen, report)
                    }
                    None => report.unchecked.push(Unchecked::because(format!(
                        "the mounts of process {} are too many to read, or cannot be read",
                        viewpoint.pid
                    ))),
                }
                next += 1;
                yield_now().await;
            }
        }
    }

    /// `seen` has the namespaces that were visited before, from another root.
    fn visit_container(
        &mut self,
        viewpoint: &Viewpoint,
        table: &Table,
        binds: &[Bind],
        seen: &mut HashSet<u32>,
        report: &mut Report,
    ) {
        let Workload { pod, container, .. } = self.engine.workload_in(viewpoint.cgroup.as_ref());
        let Viewpoint { mnt_ns, pid, thread, .. } = *viewpoint;
        let container = ContainerMount {
            mnt_ns,
            pid,
            name: viewpoint.name.clone(),
            target: "/".into(),
            pod,
            container,
        };
        let (entries, guest) = (table.select(|_| true), Guest { viewpoint, table, binds });
        let visible = || {
            entries.iter().filter(|it| !it.covered && !it.mount.is_virtual()).map(|it| &it.mount)
        };
        for entry in &entries {
            self.filesystems.add(entry, table, Some((&container, thread)));
            self.faults.look_at(entry, table, Some(&container));
        }
        let (mut by_mount, mut by_filesystem) = (HashMap::default(), HashMap::default());
        for old in visible().filter(|_| !viewpoint.is_inits) {
            if let Some(new) = self.host.replacement_of(old, &guest) {
                // If the host no longer has the filesystem, every mount of it here is left behind.
                by_filesystem.extend(self.host.is_gone(old).then(|| (old.dev, new.target.clone())));
                by_mount.insert(old.id, new.target.clone());
            }
        }
        for old in visible() {
            if let Some(source) = by_mount.get(&old.id).or(by_filesystem.get(&old.dev)) {
                let new = || Sufferers { targets: vec![source.clone()], containers: Vec::new() };
                let sufferers =
                    self.faults.replaced.entry((old.dev, source.clone())).or_insert_with(new);
                sufferers.add(&old.target, Some(&container));
            }
        }
        if !entries.is_empty() && seen.insert(mnt_ns) {
            self.count(entries.len(), Some(&container), report);
        }
    }

    fn count(&mut self, mounts: usize, container: Option<&ContainerMount>, report: &mut Report) {
        report.checked.mounts += mounts;
        report.checked.namespaces += 1;
        if let Some(limit) =
            self.mount_max.filter(|limit| mounts as u64 * 100 >= limit * NEARLY_FULL)
        {
            let whose = container.map_or("this".to_owned(), |it| format!("process {}'s", it.pid));
            let message = format!(
                "{whose} mount namespace has {} mounts, and at the limit fs.mount-max of {} every further mount fails",
                units::count(mounts as u64),
                units::count(limit)
            );
            let remedy = "find what leaks with `mountscope list`, or raise that limit";
            let containers = Vec::from_iter(container.cloned());
            self.faults
                .crowded
                .push(Finding::new(Kind::Pileup, message, remedy).on(Vec::new(), containers));
        }
    }
}

impl Faults {
    fn look_at(&mut self, entry: &Entry, table: &Table, container: Option<&ContainerMount>) {
        let mount = &entry.mount;
        if entry.covered {
            return;
        }
        if let Some(root) = mount.root.as_ref().and_then(|root| root.strip_suffix(DELETED)) {
            self.deleted
                .entry((mount.dev, Text::copy(root)))
                .or_default()
                .add(&mount.target, container);
        }
        if let height @ PILE.. = table.count_at(&mount.target) {
            let (tallest, sufferers) = self.piles.entry(mount.dev).or_default();
            *tallest = height.max(*tallest);
            sufferers.add(&mount.target, container);
        }
    }

    /// A filesystem that is `sick` is reported by its health alone, also if it has been replaced.
    pub fn findings(self, sick: &HashSet<Dev>, table: &Table) -> Vec<Finding> {
        let replaced = self.replaced.into_iter().filter(|((dev, _), _)| !sick.contains(dev));
        let replaced = replaced.map(|((_, source), sufferers)| {
            let message = format!(
                "the host has mounted something else on {source}, and these containers still have what was \
                 there before, so they and the host no longer see the same files"
            );
            sufferers.of(Finding::new(Kind::Replaced, message, "restart these containers"))
        });
        let deleted = self.deleted.into_iter().map(|((dev, root), sufferers)| {
            let root = on_host(dev, &root, table)
                .map_or_else(|| format!("{root} in its filesystem"), |it| it.to_string());
            let message = format!(
                "{} is a bind of {root}, which has since been deleted or replaced by a \
                 rename, so it shows old data that nobody else can reach",
                sufferers.first()
            );
            let remedy = "unmount it and bind it again, and restart the containers that have it";
            sufferers.of(Finding::new(Kind::SourceDeleted, message, remedy))
        });
        let piles = self.piles.into_values().map(|(height, sufferers)| {
            let message = format!("{} mounts are stacked on {}", units::count(height as u64), sufferers.first());
            let remedy = "stop what repeats this mount, which `mountscope trace` shows, and then unmount the \
                          path until one mount is left";
            sufferers.of(Finding::new(Kind::Pileup, message, remedy))
        });
        replaced.chain(deleted).chain(piles).chain(self.crowded).collect()
    }
}

/// The host's path for the path `inside` of a filesystem, if a mount shows it.
fn on_host(dev: Dev, inside: &Text, table: &Table) -> Option<Text> {
    table.of_dev(dev).filter_map(|uid| table.get(uid)).find_map(|mount| {
        Some(path::join(
            &mount.target,
            path::components(path::below(inside, mount.root.as_ref()?)?),
        ))
    })
}
