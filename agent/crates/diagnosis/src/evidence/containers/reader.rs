//! Keeps the containers' mounts current, by reading the mountinfo of only those that have changed.
//!
//! The kernel's memory tells at little cost which namespaces there are, and which have changed. A slow search of
//! all threads finds what that misses, and is all there is where the probes cannot run.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_bpf::kernel::NamespaceState;
use mountscope_engine::{Handle, sources};
use mountscope_model::{
    answers::Unchecked,
    event::Workload,
    table::{Dev, Mount, Table},
    units,
};
use mountscope_worker::{
    Pool, WorkerError,
    findings::{Bind, NamespaceView},
    protocol::{FindNamespaces, ReadBinds, ReadMountinfo},
};
use parking_lot::Mutex;
use tokio::{task::yield_now, time::Instant};

use super::{Container, Containers};
use crate::{
    diagnosis::{FILE_TIMEOUT, Reach, SWEEP_PERIOD, WORKER_TIMEOUT},
    evidence::gatherer::{Depth, Gather},
};

/// The pause between two reads of a namespace, for each of its mounts. This keeps a large one that changes all the
/// time to 0.01% of a core, or to 2% while it has a sick filesystem.
const PAUSE_FOR_A_MOUNT: Duration = Duration::from_millis(50);
const PAUSE_FOR_A_MOUNT_IF_SICK: Duration = Duration::from_micros(250);
/// A namespace whose changes do not show is read this often while it has a sick filesystem.
const BLIND_PERIOD_IF_SICK: Duration = Duration::from_secs(3);
/// The rename of a directory above a mount changes no count, so every namespace is read again after this long.
const MAX_AGE: Duration = Duration::from_secs(1200);
/// Of a namespace with more mounts than this, those that merely follow the host's are not kept.
const LARGE: usize = 1000;
const MAX_KEPT_MOUNTS: usize = 50_000;

/// What others know of where a look is needed.
#[derive(Default)]
pub struct Hints {
    /// The filesystems that have a fault.
    pub sick: HashSet<Dev>,
    /// The namespaces that must be read again, although nothing has been mounted or unmounted there.
    pub outdated: HashSet<u32>,
}

pub struct ContainerReader {
    engine: Handle,
    workers: Pool,
    hints: Arc<Mutex<Hints>>,
    reach: Reach,
    /// Whether procfs numbers the processes as the kernel's memory does.
    is_in_initial_pid_namespace: bool,
    /// The namespaces as the previous run saw them. One is read only once it has stopped changing.
    previous_states: HashMap<u32, NamespaceState>,
    /// The namespaces in which no container was found, as those outside our pid namespace, with their first process.
    without_container: HashMap<u32, u32>,
    /// Whether an urgent request is still waiting for a search.
    is_urgent: bool,
    /// When the latest search of all threads ended, and how long it took.
    searched: (Instant, Duration),
    has_failed: bool,
}

/// What one run is to read.
#[derive(Default)]
struct Plan {
    /// The namespaces that are read again if they are still there.
    due: HashSet<u32>,
    /// The threads in which they are found, unless all threads are searched.
    among: Option<Vec<(u32, u32)>>,
}

impl Gather for ContainerReader {
    type Evidence = Containers;

    async fn gather(&mut self, depth: Depth, previous: &Containers) -> Option<Containers> {
        self.has_failed = false;
        let states =
            self.engine.kernel().and_then(|kernel| kernel.mount_namespaces()).unwrap_or_default();
        let plan = self.plan(depth, previous, &states);
        self.previous_states.clone_from(&states);
        let plan = plan?;
        self.hints.lock().outdated.retain(|mnt_ns| !plan.due.contains(mnt_ns));
        Some(self.read(&plan, previous, &states).await.unwrap_or_else(|error| {
            self.has_failed = true;
            let reason = format!("the containers' mounts could not be read: {}", error.reason());
            Containers {
                unchecked: vec![Unchecked::because(reason)],
                ..Containers::new(previous.all.clone())
            }
        }))
    }

    fn has_failed(&self) -> bool {
        self.has_failed
    }
}

impl ContainerReader {
    pub fn new(
        engine: Handle,
        workers: Pool,
        hints: Arc<Mutex<Hints>>,
        reach: Reach,
        is_in_initial_pid_namespace: bool,
    ) -> Self {
        Self {
            engine,
            workers,
            hints,
            reach,
            is_in_initial_pid_namespace,
            previous_states: HashMap::default(),
            without_container: HashMap::default(),
            is_urgent: false,
            searched: (Instant::now(), Duration::ZERO),
            has_failed: false,
        }
    }

    fn plan(
        &mut self,
        depth: Depth,
        previous: &Containers,
        states: &HashMap<u32, NamespaceState>,
    ) -> Option<Plan> {
        let known: HashSet<u32> =
            previous.all.iter().map(|container| container.view.mnt_ns).collect();
        if depth == Depth::Everything {
            return Some(Plan { due: known, among: None });
        }
        self.is_urgent |= depth == Depth::Urgent;
        self.without_container
            .retain(|mnt_ns, pid| states.get(mnt_ns).is_some_and(|state| state.pid == *pid));
        let hints = self.hints.lock();
        let sick = hints.sick.iter().flat_map(|dev| previous.mounts_of(*dev));
        let sick: HashSet<u32> = sick.map(|(container, _)| container.view.mnt_ns).collect();
        let is_due = |container: &&Arc<Container>| {
            let mnt_ns = container.view.mnt_ns;
            let is_outdated = hints.outdated.contains(&mnt_ns)
                || depth == Depth::Urgent && sick.contains(&mnt_ns);
            is_due(container, states.get(&mnt_ns), sick.contains(&mnt_ns), is_outdated)
        };
        let due: Vec<&Arc<Container>> = previous.all.iter().filter(is_due).collect();
        let is_new = |(mnt_ns, state): &(&u32, &NamespaceState)| {
            let is_wanted =
                self.reach == Reach::Node && self.previous_states.get(mnt_ns) == Some(state);
            (is_wanted || self.is_urgent)
                && **mnt_ns != self.engine.coverage().home_ns
                && !known.contains(mnt_ns)
                && !self.without_container.contains_key(mnt_ns)
        };
        let new = states.iter().filter(is_new).map(|(mnt_ns, _)| *mnt_ns);
        let mut plan = Plan {
            due: due.iter().map(|container| container.view.mnt_ns).chain(new).collect(),
            among: None,
        };

        // A search costs as much as the threads are many, so its share of the time is limited.
        let (searched, cost) = self.searched;
        let has_waited = |ratio: u32| searched.elapsed() >= cost * ratio;
        let can_name_threads = self.is_in_initial_pid_namespace
            && !states.is_empty()
            && due.iter().all(|container| container.state.is_some());
        let is_search_due = searched.elapsed() >= SWEEP_PERIOD
            && has_waited(if states.is_empty() { 200 } else { 4000 });
        let is_sick =
            self.is_urgent || due.iter().any(|container| sick.contains(&container.view.mnt_ns));
        let needs_search = !can_name_threads && (self.is_urgent || !plan.due.is_empty());
        if is_search_due || needs_search && has_waited(if is_sick { 20 } else { 100 }) {
            self.is_urgent = false;
            return Some(plan);
        }
        self.is_urgent &= needs_search;
        if needs_search || plan.due.is_empty() {
            return None;
        }
        let oldest = plan
            .due
            .iter()
            .filter_map(|mnt_ns| states.get(mnt_ns))
            .map(|state| (state.pid, state.pid));
        let views = previous
            .all
            .iter()
            .map(|container| &container.view)
            .filter(|view| plan.due.contains(&view.mnt_ns));
        plan.among = Some(oldest.chain(views.map(|view| (view.pid, view.thread))).collect());
        Some(plan)
    }

    async fn read(
        &mut self,
        plan: &Plan,
        previous: &Containers,
        states: &HashMap<u32, NamespaceState>,
    ) -> Result<Containers, WorkerError> {
        let began = Instant::now();
        let found = self
            .workers
            .run_for(FindNamespaces { among: plan.among.clone() }, WORKER_TIMEOUT)
            .await?;
        let is_search = plan.among.is_none();
        if is_search {
            self.searched = (Instant::now(), began.elapsed());
        }
        let present: HashSet<u32> = found.views.iter().map(|view| view.mnt_ns).collect();
        let looked_for = states.iter().filter(|(mnt_ns, _)| is_search || plan.due.contains(mnt_ns));
        let not_found = looked_for.filter(|(mnt_ns, _)| !present.contains(mnt_ns));
        self.without_container.extend(not_found.map(|(mnt_ns, state)| (*mnt_ns, state.pid)));

        let earlier: HashMap<(u32, u32), &Arc<Container>> = previous
            .all
            .iter()
            .map(|container| ((container.view.mnt_ns, container.view.thread), container))
            .collect();
        let earlier_of = |view: &NamespaceView| {
            earlier
                .get(&(view.mnt_ns, view.thread))
                .copied()
                .filter(|container| container.view.started == view.started)
        };
        let is_untouched = |container: &&Arc<Container>| {
            !is_search
                && !plan.due.contains(&container.view.mnt_ns)
                && !present.contains(&container.view.mnt_ns)
        };
        let mut all: Vec<Arc<Container>> =
            previous.all.iter().filter(is_untouched).cloned().collect();
        let mut unchecked = Vec::from_iter(found.what_is_hidden().map(Unchecked::because));
        let mut to_read = Vec::new();
        for view in found.views {
            match earlier_of(&view) {
                Some(container)
                    if !plan.due.contains(&view.mnt_ns) && container.view.cgroup == view.cgroup =>
                {
                    all.push(container.clone());
                }
                container => {
                    to_read.push((view, container.and_then(|container| container.binds.clone())))
                }
            }
        }
        self.read_binds(&mut to_read).await;
        let mut kept: usize = all.iter().map(|container| container.mounts.len()).sum();
        let mut to_read = to_read.into_iter();
        while to_read.len() > 0 {
            let threads = to_read.as_slice().iter().map(|(view, _)| view.thread).collect();
            let texts = self.workers.run_for(ReadMountinfo(threads), WORKER_TIMEOUT).await?;
            for (text, (view, binds)) in texts.into_iter().zip(&mut to_read) {
                let table = text
                    .filter(|_| kept < MAX_KEPT_MOUNTS)
                    .and_then(|text| sources::table_from(&text).ok());
                let state = states.get(&view.mnt_ns).copied();
                match table {
                    // Its process has exited meanwhile.
                    Some(table) if table.is_empty() => {}
                    Some(table) => {
                        let container = Container { binds, state, ..self.describe(view, &table) };
                        kept += container.mounts.len();
                        all.push(Arc::new(container));
                    }
                    None => {
                        self.without_container.extend(state.map(|state| (view.mnt_ns, state.pid)));
                        let reason = format!(
                            "the mounts of process {} are too many to read, or cannot be read",
                            view.pid
                        );
                        unchecked.push(Unchecked::because(reason));
                    }
                }
                yield_now().await;
            }
        }
        all.sort_by_key(|container| container.view.pid);
        if !is_search {
            unchecked.clone_from(&previous.unchecked);
        } else if let count @ 1.. = all.iter().filter(|container| container.binds.is_none()).count()
        {
            unchecked.push(Unchecked::because(format!(
                "the files of container runtimes went unread for {}, so a replaced mount may be missed",
                units::counted(count as u64, "container")
            )));
        }
        Ok(Containers {
            unchecked,
            unanswered_checks: found.unanswered_checks,
            ..Containers::new(all)
        })
    }

    /// A bundle is a file, and its filesystem may hang. The tables matter more, so this gets little time.
    async fn read_binds(&mut self, containers: &mut [(NamespaceView, Option<Arc<[Bind]>>)]) {
        let mut unread: Vec<_> =
            containers.iter_mut().filter(|(_, binds)| binds.is_none()).collect();
        if unread.is_empty() {
            return;
        }
        let pids = unread.iter().map(|(view, _)| view.pid).collect();
        match self.workers.run_for(ReadBinds(pids), FILE_TIMEOUT).await {
            Ok(all) => {
                unread.iter_mut().zip(all).for_each(|((_, binds), read)| *binds = Some(read.into()))
            }
            Err(_) => self.has_failed = true,
        }
    }

    fn describe(&self, view: NamespaceView, table: &Table) -> Container {
        let names = self.engine.names();
        let pod = names.workload_in(view.cgroup.as_ref()).pod;
        // A CSI driver or a node's exporter is given kubelet's whole directory, and does not use the volumes in it.
        let is_of_another_pod = |mount: &Mount| {
            pod.as_ref().is_some_and(|own| {
                let named = names.workload_of(&mount.target, None);
                named != Workload::default() && named.pod.is_none_or(|pod| pod.uid != own.uid)
            })
        };
        self.engine.last_table(|home| {
            let follows_host = |mount: &Mount| {
                (mount.master_groups().next().is_some() || mount.peer_group().is_some())
                    && home
                        .visible_at(&mount.target)
                        .is_some_and(|entry| entry.mount.dev == mount.dev)
            };
            let root_of = |table: &Table| {
                table.visible_at(b"/").map(|entry| (entry.mount.dev, entry.mount.root.clone()))
            };
            let container = Container::new(view, table, |mount| {
                !(is_of_another_pod(mount) || table.len() > LARGE && follows_host(mount))
            });
            let has_root_of_host = root_of(table).is_some_and(|root| Some(root) == root_of(home));
            Container { has_root_of_host, ..container }
        })
    }
}

/// `state` is what the kernel's memory says of the container's namespace now.
fn is_due(
    container: &Container,
    state: Option<&NamespaceState>,
    is_sick: bool,
    is_outdated: bool,
) -> bool {
    let age = container.read_at.elapsed();
    let size = u32::try_from(container.size).unwrap_or(u32::MAX);
    let pause =
        size * if is_sick || is_outdated { PAUSE_FOR_A_MOUNT_IF_SICK } else { PAUSE_FOR_A_MOUNT };
    let has_changed = match (&container.state, state) {
        (Some(_), None) => return true,
        (Some(then), Some(now)) => then != now || age >= MAX_AGE,
        (None, _) => age >= if is_sick { BLIND_PERIOD_IF_SICK } else { SWEEP_PERIOD },
    };
    (has_changed || is_outdated) && age >= pause
}
