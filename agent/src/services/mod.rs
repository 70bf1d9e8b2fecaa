//! What a front end may ask for. The HTTP API and the commands that work without a daemon both come
//! here, and get the types of [`crate::answers`]. Nothing here knows who is asking.

mod listing;
mod peer;
mod pods;
mod startup;
mod stream;
mod volume_files;
mod volumes;

use std::{io, time::Duration};

pub use listing::{Encoding, Selection};
pub use peer::Peer;
pub use pods::PodWhy;
pub use startup::{Stage, Startup};
pub use stream::{StreamRequest, TooManySubscribers};
pub use volumes::UsageError;

use crate::{
    answers::{Check, Counters, NamedOperation, Position, Status},
    doctor::{Doctor, Past, Report},
    engine::{Fields, Handle, View},
    event::{CallFilter, Operation, Text},
    executor::{Executor, KubeletSetup},
    health::{self, Prober},
    inspect::{Inspector, Question, Why, WhyError},
    kubernetes::{self, Kubernetes},
    metrics::CsiMetrics,
    sys::procfs::Procfs,
    table::Entry,
    worker::Pool,
};

#[derive(Clone)]
pub struct Services {
    pub engine: Handle,
    pub executor: Executor,
    pub procfs: Procfs,
    inspector: Inspector,
    doctor: Doctor,
    past: Past,
    prober: Prober,
    workers: Pool,
    kubernetes: Option<Kubernetes>,
    csi_metrics: CsiMetrics,
    /// Which calls a subscriber gets unless it asks for others.
    calls: CallFilter,
}

impl Services {
    pub async fn start(
        engine: Handle,
        workers: Pool,
        procfs: Procfs,
        allow_under: Vec<Text>,
        kubelet: Option<KubeletSetup>,
        calls: CallFilter,
    ) -> Self {
        let prober = Prober::new(engine.clone(), workers.clone(), procfs.clone());
        let inspector =
            Inspector::new(engine.clone(), workers.clone(), prober.clone(), procfs.clone());
        let doctor = Doctor::new(engine.clone(), workers.clone(), prober.clone(), procfs.clone());
        let executor =
            Executor::start(allow_under, kubelet, engine.clone(), workers.clone(), prober.clone())
                .await;
        Self {
            engine,
            executor,
            procfs,
            inspector,
            doctor,
            past: Past::Unknown,
            prober,
            workers,
            kubernetes: None,
            csi_metrics: CsiMetrics::default(),
            calls,
        }
    }

    /// Starts looking for sick filesystems and dead servers. That needs the engine's loop to be running.
    pub fn start_watching(&mut self) {
        health::start_watching(&self.engine, &self.prober, &self.workers);
        self.past = Past::Watched;
    }

    /// Starts learning the names that paths do not have: from kubelet's files, and from the API server if
    /// that is configured.
    pub fn start_naming(&mut self, kubernetes: Option<kubernetes::Config>) -> io::Result<()> {
        tokio::spawn(volume_files::keep_reading(self.engine.clone(), self.workers.clone()));
        let start = |config| Kubernetes::start(config, &self.engine, &self.prober);
        self.kubernetes = kubernetes.map(start).transpose()?;
        Ok(())
    }

    pub async fn status(&self) -> Status {
        self.engine.status().await
    }

    pub async fn counters(&self) -> Counters {
        self.engine.counters().await
    }

    /// All metrics, in Prometheus' text format.
    pub fn metrics(&self) -> prometheus::Result<String> {
        let operations = self.executor.unfinished().into_iter();
        let own = self.engine.metrics(operations.map(|operation| operation.state).collect())?;
        let cluster = self.kubernetes.as_ref().map(|it| it.readings().render()).transpose()?;
        Ok(own + &cluster.unwrap_or_default() + &self.render_csi_metrics()?)
    }

    pub fn name_operation(&self, operation: Operation) -> NamedOperation {
        let workload = self.engine.workload_of(&operation.target, None);
        NamedOperation {
            operation,
            pod: workload.pod,
            claim: workload.volume.and_then(|it| it.claim),
        }
    }

    pub async fn mounts(&self, selection: &Selection) -> (Vec<Entry>, Position) {
        let select = |view: &View<'_>| (selection.apply(view.table), view.position);
        self.engine.current_table(Fields::Complete, select).await
    }

    /// Whether `path` is a mount point. The path is matched by its text, and never touched.
    pub async fn check(&self, path: Text) -> Check {
        self.engine.current_table(Fields::Known, |it| Check::new(it.table, path, it.position)).await
    }

    /// Explains a path or a device.
    pub async fn why(&self, question: Question) -> Result<Why, WhyError> {
        self.inspector.why(question).await
    }

    /// Examines the whole node.
    pub async fn doctor(&self, timeout: Duration) -> Report {
        self.doctor.examine(timeout, self.past).await
    }

    /// The remembered events as lines of JSON, oldest first.
    pub fn history(&self) -> Vec<u8> {
        self.engine.history()
    }
}
