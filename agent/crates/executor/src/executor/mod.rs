//! The handle through which the daemon uses the executor, and the state that its clones share.

mod kubelet;
mod orders;
mod perform;
mod report;
mod start;
mod status;
mod turns;

use std::{collections::HashMap, sync::Arc, time::Instant};

use mountscope_diagnosis::health::HealthChecker;
use mountscope_engine::Handle;
use mountscope_model::table::Uid;
use mountscope_worker::{LeftoverWorkers, Pool, spec::HostNamespaces};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, oneshot, watch};

use self::report::Reporter;
pub use self::{kubelet::KubeletSetup, perform::Denial, turns::Turn};
use super::{
    Roots,
    records::Records,
    schedule::{Operation, OperationId, Scheduler},
};

/// A handle on the executor, which is cheap to clone.
#[derive(Clone)]
pub struct Executor {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) roots: Roots,
    /// The allowed directory of kubelet's requests.
    pod_roots: Roots,
    /// The namespaces in which kubelet's volumes are mounted.
    pub(crate) namespaces: HostNamespaces,
    pub(crate) engine: Handle,
    pub(crate) workers: Pool,
    pub(crate) checker: HealthChecker,
    pub(crate) leftover_workers: LeftoverWorkers,
    state: Mutex<State>,
    /// No other lock is taken while this one is held.
    records: Mutex<Records>,
    /// Is notified when the scheduler wants to be woken earlier than it had said.
    alarm_moved: Notify,
}

struct State {
    scheduler: Scheduler,
    alarm: Option<Instant>,
    reporter: Reporter,
    /// For each unfinished operation, the channel on which its callers hear of its progress.
    listeners: HashMap<OperationId, watch::Sender<Option<Box<Operation>>>>,
    stops: HashMap<OperationId, watch::Sender<bool>>,
    /// The mounts that each running unmount is taking away. The one on its target comes last.
    unmounting: HashMap<OperationId, Vec<Uid>>,
    /// Those who wait for a turn on a target, by the numbers of their requests.
    turns: HashMap<u64, oneshot::Sender<Turn>>,
}

impl Executor {
    pub fn roots(&self) -> &Roots {
        &self.shared.roots
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    /// Notes the mounts that one unmount is taking away, and gives those of all running unmounts.
    pub(crate) fn note_unmounting(&self, id: OperationId, mounts: Vec<Uid>) -> Vec<Uid> {
        let unmounting = &mut self.lock().unmounting;
        unmounting.insert(id, mounts);
        unmounting.values().flatten().copied().collect()
    }

    pub(crate) fn records(&self) -> MutexGuard<'_, Records> {
        self.shared.records.lock()
    }
}
