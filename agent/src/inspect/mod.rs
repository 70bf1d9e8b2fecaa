//! `why`: a mount's health, its holders and its copies, looked up on demand by workers.

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use crate::{
    answers::Position,
    engine::{Fields, Handle, View},
    event::{self, CallId, Process, Text, Time},
    health::{Health, Prober},
    table::{Dev, Entry, Table},
    worker::{
        Pool,
        findings::{Anchor, Holder, HolderKind, MountElsewhere, Wanted},
        protocol::{FindCopies, FindDevice, FindMappedFiles, FindOpenFiles, Job},
    },
};

/// How long the searches may take. With the lookup of a device, an answer comes within two seconds.
const SEARCH_PATIENCE: Duration = Duration::from_millis(1400);
const DEVICE_PATIENCE: Duration = Duration::from_millis(400);
const MOST_SEARCHES: usize = 6;
const MOST_HOLDERS: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Why {
    pub path: Text,
    /// The mount on the path, the one that contains it, or the first one of the device.
    pub mount: Option<event::Mount>,
    /// Who made the mount. This is null for a mount that is older than the daemon.
    pub mounted_by: Option<MountedBy>,
    pub health: Health,
    pub holders: Vec<Holder>,
    pub elsewhere: Vec<MountElsewhere>,
    /// Whether the lists are whole. This is false if a search ran out of time or hit a limit.
    pub complete: bool,
    #[serde(flatten)]
    pub position: Position,
    #[serde(flatten)]
    pub workload: event::Workload,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountedBy {
    pub time: Option<Time>,
    pub call_id: Option<CallId>,
    #[serde(flatten)]
    pub process: Process,
}

/// A path, and whether its server may be asked.
type Question = (Text, bool);
type Answer = Shared<BoxFuture<'static, Why>>;

#[derive(Clone)]
pub struct Inspector {
    engine: Handle,
    workers: Pool,
    prober: Prober,
    searches: Arc<Semaphore>,
    /// The questions that are being worked on. Callers who ask the same meanwhile share one answer.
    asked: Arc<Mutex<HashMap<Question, Answer>>>,
}

/// What the table says about the question.
struct Subject {
    /// The mount that the path is on, or all the mounts of the device.
    mounts: Vec<Entry>,
    /// The id and the target of each mount whose holders count: those above, and the ones in this
    /// namespace that an unmount would take along by propagation.
    held: Vec<(u32, Text)>,
    wanted: Wanted,
    children: Vec<Holder>,
    mounted_by: Option<MountedBy>,
}

impl Inspector {
    pub fn new(engine: Handle, workers: Pool, prober: Prober) -> Self {
        let searches = Arc::new(Semaphore::new(MOST_SEARCHES));
        Self { engine, workers, prober, searches, asked: Arc::default() }
    }

    pub async fn why(&self, path: Text, may_probe: bool) -> Why {
        let (question, inspector) = ((path.clone(), may_probe), self.clone());
        let start = || {
            // The search has a task of its own, so that it ends even if all who asked hang up.
            let task = tokio::spawn(async move {
                let answer = inspector.investigate(path.clone(), may_probe).await;
                inspector.asked.lock().remove(&(path, may_probe));
                answer
            });
            // A panic ends the process, so the task fails only when the runtime is shutting down.
            async { if let Ok(answer) = task.await { answer } else { pending().await } }
                .boxed()
                .shared()
        };
        let answer = self.asked.lock().entry(question).or_insert_with(start).clone();
        answer.await
    }

    async fn investigate(&self, path: Text, may_probe: bool) -> Why {
        let device = self.device(&path).await;
        let find = |view: &View<'_>| (Subject::find(view, &path, device), view.position);
        let (subject, position) = self.engine.current_table(Fields::Complete, find).await;
        let deadline = Instant::now() + SEARCH_PATIENCE;
        let health = async {
            match subject.mounts.first() {
                Some(entry) => self.prober.health(&entry.mount, may_probe).await,
                None => Health::Unknown,
            }
        };
        let elsewhere = async {
            let copies = self.search(FindCopies(subject.wanted.clone()), deadline).await;
            let propagated = copies.iter().flatten().filter(|copy| copy.propagated);
            let ids = propagated.map(|copy| (copy.id, copy.target.clone())).collect();
            (copies, self.holders(ids, deadline).await)
        };
        let (health, holders, (copies, holders_of_copies)) =
            tokio::join!(health, self.holders(subject.held.clone(), deadline), elsewhere);

        let mut why = Why {
            path,
            mount: subject.mounts.first().map(Entry::to_event),
            mounted_by: subject.mounted_by,
            health,
            holders: subject.children,
            complete: copies.is_some(),
            elsewhere: copies.unwrap_or_default(),
            position,
            workload: event::Workload::default(),
        };
        for found in holders.into_iter().chain(holders_of_copies) {
            why.complete &= found.is_some();
            why.holders.extend(found.into_iter().flatten());
        }
        let target = why.mount.as_ref().map_or(&why.path, |mount| &mount.target);
        why.workload =
            self.engine.workload_of(target, why.mounted_by.as_ref().map(|it| &it.process));
        let is_ours = |file: &Text| {
            let found = self.engine.last_table(|table| Some(table.containing(file)?.mount.uid));
            subject.mounts.iter().any(|entry| Some(entry.mount.uid) == found)
        };
        // The search of the copies finds the machine's loop devices and swap files a second time.
        let mut seen = HashSet::new();
        why.holders.retain(|holder| {
            !matches!(holder.kind, HolderKind::Loop | HolderKind::Swap)
                || is_ours(&holder.path) && seen.insert((holder.name.clone(), holder.path.clone()))
        });
        why.complete &= why.holders.len().max(why.elsewhere.len()) < MOST_HOLDERS;
        why.holders.truncate(MOST_HOLDERS);
        why
    }

    /// The block device that a path names, if any. `/dev/block/8:1` names one even where udev has made
    /// no such link.
    async fn device(&self, path: &Text) -> Option<Dev> {
        if let Some(number) = path
            .strip_prefix(b"/dev/block/")
            .and_then(|number| Dev::parse(str::from_utf8(number).ok()?))
        {
            return Some(number);
        }
        let is_local_file = |table: &Table| {
            table
                .containing(path)
                .is_some_and(|it| it.mount.target != *path && !it.mount.is_served())
        };
        let is_in_dev = path.starts_with(b"/dev/") && self.engine.recent_table(is_local_file);
        let job = is_in_dev.then(|| FindDevice(path.clone()))?;
        self.workers.run_for(job, DEVICE_PATIENCE).await.ok()?
    }

    /// Searches for open files and for mapped files. A search that did not finish gives `None`.
    async fn holders(
        &self,
        mounts: Vec<(u32, Text)>,
        deadline: Instant,
    ) -> Vec<Option<Vec<Holder>>> {
        if mounts.is_empty() {
            return Vec::new();
        }
        let (open, mapped) = tokio::join!(
            self.search(FindOpenFiles(mounts.clone()), deadline),
            self.search(FindMappedFiles(mounts), deadline)
        );
        vec![open, mapped]
    }

    async fn search<J: Job>(&self, job: J, deadline: Instant) -> Option<J::Answer> {
        let search = async {
            let _slot = self.searches.acquire().await.ok()?;
            self.workers.run(job, pending()).await.ok()
        };
        timeout_at(deadline, search).await.ok()?
    }
}

impl Subject {
    fn find(view: &View<'_>, path: &Text, device: Option<Dev>) -> Self {
        let table = view.table;
        let (mounts, wanted) = match (device, table.visible_at(path)) {
            (Some(dev), _) => {
                let wanted = Wanted::Device(dev, path.clone());
                (table.select(|mount| wanted.matches(mount)), wanted)
            }
            (None, Some(entry)) => (
                vec![entry.clone()],
                Wanted::Data(
                    entry.mount.dev,
                    entry.mount.root.clone().unwrap_or_else(|| "/".into()),
                    table
                        .parent_of(&entry.mount)
                        .and_then(|parent| Anchor::of(&entry.mount, parent)),
                ),
            ),
            (None, None) => (
                table.containing(path).cloned().into_iter().collect(),
                Wanted::Target(path.clone()),
            ),
        };
        let children = table.entries_of(
            mounts.iter().flat_map(|entry| table.children_of(entry.mount.id)).take(MOST_HOLDERS),
        );
        let first = mounts.first().map(|entry| &entry.mount);
        let peers = first
            .into_iter()
            .flat_map(|first| table.of_dev(first.dev).filter(|uid| *uid != first.uid))
            .filter_map(|uid| table.get(uid))
            .filter(|mount| wanted.is_propagated(mount, table.parent_of(mount)));
        let held = mounts.iter().map(|entry| &*entry.mount).chain(peers);
        Self {
            held: held.map(|mount| (mount.id, mount.target.clone())).collect(),
            children: children
                .into_iter()
                .map(|child| Holder {
                    kind: HolderKind::ChildMount,
                    pid: None,
                    name: None,
                    path: child.mount.target.clone(),
                })
                .collect(),
            mounted_by: first.and_then(|mount| view.origin_of(mount.uid)).map(|cause| MountedBy {
                time: cause.time,
                call_id: cause.call,
                process: cause.process.as_deref().cloned().unwrap_or_default(),
            }),
            mounts,
            wanted,
        }
    }
}
