//! Reads the mounts of every namespace once, and shows each of them to the checks that need it.

use foldhash::HashSet;
use mountscope_engine::{Handle, sources};
use mountscope_model::{
    answers::{
        Unchecked,
        doctor::{ContainerMount, Report},
    },
    event::Workload,
    table::{Entry, Mount, Table},
    units,
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::{
    Pool,
    findings::{Bind, NamespaceView, Namespaces},
    protocol::{ReadBinds, ReadMountinfo},
};
use tokio::{task::yield_now, time::Instant};

use super::{
    filesystems::Filesystems,
    replaced::{ContainerNamespace, HostMounts},
    table_faults::TableFaults,
};
use crate::health::HealthChecker;

/// The event loop gets to run after this many mounts.
const BATCH: usize = 500;

pub struct NamespaceScan<'a> {
    engine: &'a Handle,
    checker: &'a HealthChecker,
    pub filesystems: Filesystems,
    host: HostMounts<'a, Handle>,
    pub faults: TableFaults,
    mount_max: Option<u64>,
}

impl<'a> NamespaceScan<'a> {
    pub fn new(engine: &'a Handle, checker: &'a HealthChecker, procfs: &Procfs) -> Self {
        Self {
            engine,
            checker,
            filesystems: Filesystems::default(),
            host: HostMounts::new(engine),
            faults: TableFaults::default(),
            mount_max: procfs.line("sys/fs/mount-max").ok().and_then(|line| line.parse().ok()),
        }
    }

    pub async fn visit_home(&mut self, entries: &[Entry], report: &mut Report) {
        for batch in entries.chunks(BATCH) {
            self.engine.last_table(|table| {
                for entry in batch {
                    self.add_to_filesystems(entry, table, None);
                    self.host.add(entry, table);
                    self.faults.add(entry, table, None);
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
        if all.views.is_empty() {
            return;
        }
        let pids = all.views.iter().map(|view| view.pid).collect();
        // A bundle is a file, and its filesystem may hang. The tables matter more, so this gets little time.
        let binds = workers
            .run_until(ReadBinds(pids), deadline.min(Instant::now() + super::FILE_TIMEOUT))
            .await;
        let binds = binds.unwrap_or_else(|error| {
            report.unchecked.push(Unchecked::because(format!(
                "the files of container runtimes went unread, so a replaced mount may be missed: {}",
                error.reason()
            )));
            Vec::new()
        });
        let mut seen = HashSet::default();
        let mut next = 0;
        while next < all.views.len() {
            let threads = all.views[next..].iter().map(|view| view.thread).collect();
            let texts = match workers.run_until(ReadMountinfo(threads), deadline).await {
                Ok(texts) => texts,
                Err(error) => {
                    let left = units::counted((all.views.len() - next) as u64, "mount namespace");
                    return report.unchecked.push(Unchecked::because(format!(
                        "{left} went unread: {}",
                        error.reason()
                    )));
                }
            };
            for text in texts {
                let view = &all.views[next];
                let binds = binds.get(next).map_or(&[][..], Vec::as_slice);
                match text.and_then(|text| sources::table_from(&text).ok()) {
                    Some(table) => self.visit_container(view, &table, binds, &mut seen, report),
                    None => report.unchecked.push(Unchecked::because(format!(
                        "the mounts of process {} are too many to read, or cannot be read",
                        view.pid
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
        view: &NamespaceView,
        table: &Table,
        binds: &[Bind],
        seen: &mut HashSet<u32>,
        report: &mut Report,
    ) {
        let Workload { pod, container, .. } = self.engine.names().workload_in(view.cgroup.as_ref());
        let NamespaceView { mnt_ns, pid, thread, .. } = *view;
        let container = ContainerMount {
            mnt_ns,
            pid,
            name: view.name.clone(),
            target: "/".into(),
            pod,
            container,
        };
        let entries = table.select(|_| true);
        let namespace = ContainerNamespace { view, table, binds };
        for entry in &entries {
            self.add_to_filesystems(entry, table, Some((&container, thread)));
            self.faults.add(entry, table, Some(&container));
        }
        for (old, source) in self.host.replaced_among(&entries, &namespace) {
            self.faults.add_replaced(old, source, &container);
        }
        if !entries.is_empty() && seen.insert(mnt_ns) {
            self.count(entries.len(), Some(&container), report);
        }
    }

    fn add_to_filesystems(
        &mut self,
        entry: &Entry,
        table: &Table,
        container: Option<(&ContainerMount, u32)>,
    ) {
        // A read-only mount is fine in itself, but says nothing of its filesystem's other mounts.
        let is_fine = |mount: &Mount| {
            let is_writable = mount.has_super_option(b"ro") != Some(true);
            self.checker.is_obviously_fine(mount, is_writable)
        };
        self.filesystems.add(entry, table, container, is_fine);
    }

    fn count(&mut self, mounts: usize, container: Option<&ContainerMount>, report: &mut Report) {
        report.checked.mounts += mounts;
        report.checked.namespaces += 1;
        if let Some(limit) = self.mount_max {
            self.faults.add_size(mounts as u64, limit, container);
        }
    }
}
