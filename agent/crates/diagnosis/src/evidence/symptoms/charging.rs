//! Traces each failed call to its mount, and leaves out the failures that say nothing of storage.
//!
//! A descriptor names its mount. A path is followed through its caller's mount table, and a worker looks for
//! symlinks on it. That happens a moment after the call, so an error is left out if its mount has changed meanwhile.

use std::{collections::hash_map::Entry, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::errors::{Counted, ErrorCounter, FailedCall, FailedOn, NewErrors};
use mountscope_model::{
    event::{Errno, Event, FindingKind, IoError, Payload, Pod, Text},
    fstype::{Class, Driver, FsType},
    table::{Dev, Mount, Table, path},
};
use mountscope_sys::clock::{self, Monotonic};
use tokio::time::Instant;

use super::{errors::Charge, is_our_worker};
use crate::{
    Diagnosis,
    evidence::filesystems::{AllMounts, UsedMount},
    health::Fault,
    why::{
        MountNamespace,
        locate::{Entering, Locator, Tables},
    },
};

/// How long the lookups for one batch of errors may take. The rest of its paths are then taken by their text.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);
/// For this long, a path is taken to lead where it did.
const LOOKUP_LASTS: Duration = Duration::from_secs(3);
/// The least time between two health checks that errors bring about.
const LOOK_PAUSE: Duration = Duration::from_secs(10);
/// A filesystem that has moved data this lately works for somebody.
const WORKED_LATELY: Duration = Duration::from_secs(60);

/// The calls that make links and special files.
const OFTEN_UNSUPPORTED: [&str; 5] = ["link", "linkat", "symlink", "symlinkat", "mknodat"];

pub struct Charger {
    counter: ErrorCounter,
    /// What the lookups have found since `looked_up`: the table of each root, and where each path below one leads.
    tables: HashMap<u32, Option<Tables>>,
    paths: HashMap<(u32, Text), Text>,
    looked_up: Monotonic,
    /// When each filesystem was last asked because of its errors.
    asked: HashMap<Dev, Instant>,
}

/// What an error says of the filesystem that has given it.
#[derive(Debug, Eq, PartialEq)]
enum Meaning {
    /// Nothing: it is part of normal work.
    Ordinary,
    /// It is reported, but only the filesystem's own state can make a finding of it.
    WorthALook,
    Evidence(FindingKind),
}

/// `is_writable` is whether the caller's mount is known to say so.
fn meaning(errno: Errno, syscall: Option<&str>, fs_type: FsType, is_writable: bool) -> Meaning {
    let syscall = syscall.unwrap_or_default();
    match errno {
        _ if fs_type.is_virtual() => Meaning::Ordinary,
        // An inode has little room for attributes, and anybody can ask for more space than there is.
        Errno::ENOSPC if syscall.ends_with("setxattr") => Meaning::Ordinary,
        Errno::ENOSPC | Errno::EDQUOT if syscall == "fallocate" => Meaning::WorthALook,
        Errno::ENOSPC | Errno::EDQUOT => Meaning::Evidence(FindingKind::Full),
        // A filesystem in memory has any other error from a device or a socket in it.
        _ if fs_type.class == Class::Memory => Meaning::Ordinary,
        Errno::EROFS if is_writable => Meaning::Evidence(FindingKind::ReadOnly),
        Errno::EROFS => Meaning::Ordinary,
        Errno::ESTALE | Errno::ENOTCONN | Errno::ECONNABORTED => Meaning::WorthALook,
        // Some servers, such as rclone, refuse in this way what they do not support.
        Errno::EIO if fs_type.driver == Driver::Fuse && OFTEN_UNSUPPORTED.contains(&syscall) => {
            Meaning::WorthALook
        }
        _ => Meaning::Evidence(FindingKind::IoErrors),
    }
}

impl Charger {
    pub fn new(counter: ErrorCounter) -> Self {
        let looked_up = clock::monotonic();
        Self {
            counter,
            tables: HashMap::default(),
            paths: HashMap::default(),
            looked_up,
            asked: HashMap::default(),
        }
    }

    /// Takes the new errors, and gives each to the evidence and to the stream.
    pub async fn charge_new(&mut self, diagnosis: &Diagnosis) {
        let NewErrors { mut counted, lost } = self.counter.take();
        counted.retain(|Counted { call, .. }| !call.process.as_deref().is_some_and(is_our_worker));
        if counted.is_empty() && lost == 0 {
            return;
        }
        // A filesystem can fail a call as soon as it is mounted.
        diagnosis.engine.recent_table(|_| ());
        diagnosis.look_at_changes().await;
        let now = clock::monotonic();
        if now - self.looked_up >= LOOKUP_LASTS
            || !diagnosis.engine.mounted_or_unmounted_since(self.looked_up).is_empty()
        {
            self.tables.clear();
            self.paths.clear();
            self.asked.retain(|_, asked| asked.elapsed() < LOOK_PAUSE);
            self.looked_up = now;
        }
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
        let mut events = Vec::new();
        for Counted { call, count, since } in counted {
            let pod = diagnosis
                .engine
                .names()
                .workload_in(call.process.as_ref().and_then(|process| process.cgroup.as_ref()))
                .pod;
            if let Some((dev, used)) =
                self.find_mount(&call, since, pod.as_ref(), diagnosis, deadline).await
            {
                events.extend(self.charge(call, count, dev, used, pod.as_ref(), diagnosis));
            }
        }
        diagnosis.engine.stream().report_errors(&events, lost);
    }

    async fn find_mount(
        &mut self,
        call: &FailedCall,
        since: Monotonic,
        pod: Option<&Pod>,
        diagnosis: &Diagnosis,
        deadline: Instant,
    ) -> Option<(Dev, UsedMount)> {
        let (dev, id, own) = match call.on {
            FailedOn::Known { dev, mount } => (dev, mount, None),
            FailedOn::Path { root } => {
                let own = self.follow(call, root, since, diagnosis, deadline).await?;
                (own.dev, Some(own.id), Some(own))
            }
            FailedOn::Unknown => return None,
        };
        let containers = diagnosis.containers.latest();
        if !containers.has(dev) && is_mounted_afresh(dev, since, diagnosis) {
            return None;
        }
        let used = diagnosis.engine.last_table(|home| {
            let mounts = AllMounts { home, containers: &containers };
            let used = mounts.identify(dev, id, pod);
            if used.own.is_none() && own.is_some() {
                mounts.at_home(dev, own, None, pod)
            } else {
                used
            }
        });
        Some((dev, used))
    }

    /// The mount that a failed call's path has led to, from the root of the mount `root`.
    async fn follow(
        &mut self,
        call: &FailedCall,
        root: u32,
        since: Monotonic,
        diagnosis: &Diagnosis,
        deadline: Instant,
    ) -> Option<Arc<Mount>> {
        let written = call.path.as_ref()?;
        // Every container with a read-only root has these, so they must not cost a worker.
        if call.errno == Errno::EROFS && !may_be_writable(call, written, diagnosis) {
            return None;
        }
        let tables = match self.tables.entry(root) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(tables_of(call, root, diagnosis, deadline).await),
        };
        let tables = tables.as_ref()?;
        let path = match self.paths.entry((root, written.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let locator = Locator::new(tables.clone(), diagnosis.workers.clone());
                let timeout = deadline.saturating_duration_since(Instant::now());
                let entering = |mount: &Mount| entering(mount, call.errno, diagnosis);
                new.insert(locator.as_far_as_allowed(written, timeout, entering).await)
            }
        };
        let containing = |table: &Table| table.containing(path).map(|entry| entry.mount.clone());
        let mount = match tables {
            Tables::Kept(engine) => engine.last_table(containing),
            Tables::JustRead(table, _) => containing(table),
        };
        mount.filter(|_| !has_changed_under(path, tables, since, diagnosis))
    }

    fn charge(
        &mut self,
        call: Arc<FailedCall>,
        count: u64,
        dev: Dev,
        used: UsedMount,
        pod: Option<&Pod>,
        diagnosis: &Diagnosis,
    ) -> Option<Event> {
        let engine = &diagnosis.engine;
        let filesystems = &mut *diagnosis.filesystems.lock();
        let any_mount = used.own.clone().or_else(|| filesystems.any_mount_of(dev));
        // The container of a process that we can see may not have been read yet.
        let is_visible = call.process.as_ref().is_some_and(|process| process.pid.is_some());
        let by_kernel = || engine.kernel().filter(|_| is_visible)?.superblock_state(dev)?.fs_type;
        let fs_type = any_mount.map(|mount| mount.fs_type()).or_else(by_kernel)?;
        let syscall = call.syscall.map(|syscall| syscall.name);
        let is_writable = used.own.as_ref().is_some_and(|mount| mount.is_writable());
        let kind = match meaning(call.errno, syscall, fs_type, is_writable) {
            Meaning::Ordinary => return None,
            Meaning::WorthALook => None,
            Meaning::Evidence(kind) => Some(kind),
        };
        if !filesystems.is_in_scope(dev) {
            return None;
        }
        if kind != Some(FindingKind::IoErrors) && !self.asked.contains_key(&dev) {
            self.asked.insert(dev, Instant::now());
            filesystems.hurry(dev);
        }
        let symptoms = &mut *diagnosis.symptoms.lock();
        let now = clock::monotonic();
        let works_for_others = symptoms
            .meters
            .get(dev)
            .and_then(|meter| meter.moved)
            .is_some_and(|moved| now - moved < WORKED_LATELY);
        let is_own_volume = pod.is_some()
            && used
                .target
                .as_ref()
                .is_some_and(|target| engine.names().workload_of(target, None).pod.as_ref() == pod);
        let is_telling = call.process.as_ref().is_none_or(|process| process.uid == Some(0))
            || is_own_volume
            || kind == Some(FindingKind::IoErrors) && !works_for_others;
        let io_error = IoError {
            error: call.errno.into(),
            syscall: syscall.map(str::to_owned),
            target: used.target,
            path: call.path.clone(),
            dev: dev.to_string(),
            count,
        };
        let event =
            Event::now(Payload::IoError { io_error: io_error.into() }).by(call.process.clone());
        symptoms
            .errors
            .add(Charge { call, count, dev, directory: used.directory, kind, is_telling }, now);
        Some(event)
    }
}

/// How far a worker may go into a mount, to find the symlinks on the path of a call that has failed with `errno`.
///
/// A lookup in a sick filesystem is slow, and would fail the unmount with which its repair begins. It is not needed
/// either, since the call has left any symlink that it followed in the kernel's cache. A server can have names dropped
/// from there at once. So it is asked if the error is a refusal, which shows that it answers, until one proves its own.
fn entering(mount: &Mount, errno: Errno, diagnosis: &Diagnosis) -> Entering {
    let is_grave = |fault: &Fault| fault.is_failure() || !fault.allows_lookups();
    let verdict = diagnosis.checker.known_fault(mount);
    let is_sick = verdict.is_some_and(|verdict| verdict.faults.iter().any(is_grave));
    let may_be_asked = || {
        let errors = &diagnosis.symptoms.lock().errors.filesystems;
        matches!(errno, Errno::EROFS | Errno::ENOSPC | Errno::EDQUOT)
            && errors.get(&mount.dev).is_none_or(|errors| errors.programs.is_empty())
    };
    match (mount.is_remote(), is_sick) {
        (true, true) => Entering::No,
        (false, false) => Entering::Yes,
        (true, false) if may_be_asked() => Entering::Yes,
        _ => Entering::OnlyForCachedSymlink,
    }
}

/// Whether a mount on a path has come or gone after this time, in the home namespace or by propagation from there.
fn has_changed_under(
    path: &Text,
    tables: &Tables,
    since: Monotonic,
    diagnosis: &Diagnosis,
) -> bool {
    let changed = diagnosis.engine.mounted_or_unmounted_since(since);
    let is_on_path = |target: &Text| path::is_at_or_under(path, target);
    changed.iter().any(|mount| match tables {
        Tables::Kept(_) => is_on_path(&mount.target),
        Tables::JustRead(table, _) => diagnosis.engine.last_table(|home| {
            let copies =
                home.parent_of(mount).map(|parent| table.propagated_paths(parent, &mount.target));
            copies.into_iter().flatten().any(|copy| is_on_path(&copy.path))
        }),
    })
}

/// Whether a filesystem is in the home namespace only by mounts that were made after this time. It is then a new
/// one on the same device, which has nothing to do with earlier errors.
fn is_mounted_afresh(dev: Dev, since: Monotonic, diagnosis: &Diagnosis) -> bool {
    let mut changed = diagnosis.engine.mounted_or_unmounted_since(since);
    changed.retain(|mount| mount.dev == dev);
    let is_new = |uid| changed.iter().any(|mount| mount.uid == uid);
    diagnosis
        .engine
        .last_table(|home| home.of_dev(dev).next().is_some() && home.of_dev(dev).all(is_new))
}

/// Whether the mount that a path lies in, by its text alone, is known to say `rw`.
fn may_be_writable(call: &FailedCall, written: &Text, diagnosis: &Diagnosis) -> bool {
    let engine = &diagnosis.engine;
    if call.mnt_ns == engine.coverage().home_ns {
        return engine.last_table(|table| {
            table.containing(written).is_some_and(|entry| entry.mount.is_writable())
        });
    }
    let containers = diagnosis.containers.latest();
    let its_own = containers.all.iter().filter(|container| container.view.mnt_ns == call.mnt_ns);
    let mounts =
        its_own.flat_map(|container| container.visible()).map(|mount| &mount.filesystem.mount);
    let above = mounts.filter(|mount| path::is_at_or_under(written, &mount.target));
    above.max_by_key(|mount| mount.target.len()).is_some_and(|mount| mount.is_writable())
}

/// The mount table as the caller has seen it. That may have exited, so any process with the same root will do.
async fn tables_of(
    call: &FailedCall,
    root: u32,
    diagnosis: &Diagnosis,
    deadline: Instant,
) -> Option<Tables> {
    let Diagnosis { engine, workers, procfs, .. } = diagnosis;
    let has_root = |table: &Table| table.by_id(root).is_some_and(|mount| *mount.target == *b"/");
    if engine.last_table(has_root) {
        return Some(Tables::Kept(engine.clone()));
    }
    let process = call.process.as_ref()?;
    let containers = diagnosis.containers.latest();
    let views = containers.all.iter().map(|container| &container.view);
    let others = views.filter(|view| view.mnt_ns == call.mnt_ns).map(|view| view.thread);
    let parent = process.parent.as_ref().and_then(|parent| parent.pid);
    for thread in process.tid.into_iter().chain(parent).chain(others) {
        if procfs.namespace(thread, "mnt").ok() == Some(call.mnt_ns)
            && let Ok(MountNamespace::Process(_, table)) =
                MountNamespace::of(thread, engine, workers, procfs, deadline).await
            && has_root(&table)
        {
            return Some(Tables::JustRead(table.into(), Some(thread)));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::{Errno, FindingKind, FsType, Meaning, meaning};

    #[test]
    fn only_what_storage_can_cause_is_evidence() {
        use Meaning::{Evidence, Ordinary, WorthALook};
        #[rustfmt::skip]
        let cases = [
            (Errno::EIO, "read", "fuse", true, Evidence(FindingKind::IoErrors)),
            (Errno::EIO, "symlinkat", "fuse.rclone", true, WorthALook),
            (Errno::EIO, "symlinkat", "xfs", true, Evidence(FindingKind::IoErrors)),
            (Errno::EUCLEAN, "openat", "xfs", false, Evidence(FindingKind::IoErrors)),
            (Errno::EIO, "read", "proc", true, Ordinary),
            (Errno::EIO, "openat", "devtmpfs", true, Ordinary),
            (Errno::ENOSPC, "write", "tmpfs", true, Evidence(FindingKind::Full)),
            (Errno::ENOSPC, "write", "cgroup", true, Ordinary),
            (Errno::ENOSPC, "fsetxattr", "ext4", true, Ordinary),
            (Errno::ENOSPC, "fallocate", "ext4", true, WorthALook),
            (Errno::EDQUOT, "close", "nfs4", true, Evidence(FindingKind::Full)),
            (Errno::EROFS, "mkdir", "nfs4", true, Evidence(FindingKind::ReadOnly)),
            (Errno::EROFS, "mkdir", "nfs4", false, Ordinary),
            (Errno::ESTALE, "read", "nfs4", true, WorthALook),
        ];
        for (errno, syscall, fstype, is_writable, expected) in cases {
            assert_eq!(
                meaning(errno, Some(syscall), FsType::named(fstype), is_writable),
                expected,
                "{errno} on {fstype}"
            );
        }
    }
}
