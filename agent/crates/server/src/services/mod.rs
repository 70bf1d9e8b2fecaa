//! What a front end may ask for. The HTTP API and the commands that work without a daemon both come
//! here, and get the types of [`mountscope_model::answers`]. Nothing here knows who is asking.

mod listing;
mod peer;
mod startup;
mod stream;
mod symptoms;
mod volume_files;
mod volumes;
mod workloads;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

pub use listing::resolve_selection;
use mountscope_diagnosis::{
    Diagnosis, Examination, Reach,
    why::{
        Inspector, WhyError,
        locate::{self, Locator, Tables},
    },
};
use mountscope_engine::{Fields, Handle, View, findings::Shown, metrics::CsiMetrics};
use mountscope_executor::{Executor, KubeletSetup};
use mountscope_fix::Fixer;
use mountscope_kubernetes::{self as kubernetes, Kubernetes};
use mountscope_model::{
    answers::{
        Check, Counters, Findings, NamedOperation, Position, Status,
        doctor::Report,
        why::{Question, Why},
    },
    event::{CallFilter, Operation, Text},
    requests::Selection,
    table::Entry,
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::Pool;
pub use peer::Peer;
pub use startup::{Stage, Startup};
pub use stream::TooManySubscribers;
pub use volumes::UsageError;
pub use workloads::WorkloadError;

#[derive(Clone)]
pub struct Services {
    pub engine: Handle,
    pub executor: Executor,
    pub procfs: Procfs,
    inspector: Inspector,
    locator: Locator,
    diagnosis: Arc<Diagnosis>,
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
        reach: Reach,
    ) -> Self {
        let diagnosis = Diagnosis::new(engine.clone(), workers.clone(), procfs.clone(), reach);
        let checker = &diagnosis.checker;
        let inspector =
            Inspector::new(engine.clone(), workers.clone(), checker.clone(), procfs.clone());
        let locator = Locator::new(Tables::Kept(engine.clone()), workers.clone());
        let executor =
            Executor::start(allow_under, kubelet, engine.clone(), workers.clone(), checker.clone())
                .await;
        Self {
            engine,
            executor,
            procfs,
            inspector,
            locator,
            diagnosis,
            workers,
            kubernetes: None,
            csi_metrics: CsiMetrics::default(),
            calls,
        }
    }

    /// Starts keeping the findings current. That needs the engine's loop to be running.
    pub fn start_monitoring(&self) {
        self.diagnosis.start_monitoring();
    }

    /// Starts watching what processes suffer, for a command that has no daemon.
    pub fn start_watching(&self) {
        self.diagnosis.start_watching();
    }

    /// Starts learning the names that paths do not have: from kubelet's files, and from the API server if
    /// that is configured.
    pub fn start_naming(&mut self, kubernetes: Option<kubernetes::Config>) -> io::Result<()> {
        tokio::spawn(volume_files::keep_reading(self.engine.clone(), self.workers.clone()));
        let start = |config| Kubernetes::start(config, &self.engine, &self.diagnosis);
        self.kubernetes = kubernetes.map(start).transpose()?;
        Ok(())
    }

    pub fn fixer(&self) -> Fixer {
        Fixer {
            engine: self.engine.clone(),
            workers: self.workers.clone(),
            executor: self.executor.clone(),
            checker: self.diagnosis.checker.clone(),
            locator: self.locator.clone(),
        }
    }

    pub async fn status(&self) -> Status {
        self.engine.monitoring().status().await
    }

    pub async fn counters(&self) -> Counters {
        self.engine.calls().counters().await
    }

    /// All metrics, in Prometheus' text format.
    pub fn metrics(&self) -> prometheus::Result<String> {
        let operations = self.executor.unfinished().into_iter();
        let own = self
            .engine
            .monitoring()
            .metrics(operations.map(|operation| operation.state).collect())?;
        let cluster = match &self.kubernetes {
            Some(kubernetes) => kubernetes.readings().render()?,
            None => String::new(),
        };
        Ok(own + &cluster + &self.render_csi_metrics()?)
    }

    pub fn name_operation(&self, operation: Operation) -> NamedOperation {
        let workload = self.engine.names().workload_of(&operation.target, None);
        NamedOperation {
            operation,
            pod: workload.pod,
            claim: workload.volume.and_then(|volume| volume.claim),
        }
    }

    pub async fn mounts(&self, selection: &Selection) -> (Vec<Entry>, Position) {
        let select = |view: &View<'_>| (selection.apply(view.table), view.position);
        self.engine.current_table(Fields::Complete, select).await
    }

    /// The selection by the path that its own leads to. The table then has every mount below that path.
    pub async fn resolve(&self, selection: Selection) -> Selection {
        let selection = resolve_selection(selection, &self.locator).await;
        // A rename makes no event, and can bring any mount below a directory, but none into another mount.
        if let Selection::Under(path) = &selection
            && self.engine.last_table(|table| table.visible_at(path).is_none())
        {
            self.engine.reconcile();
        }
        selection
    }

    /// Whether `path` leads to a mount point.
    pub async fn check(&self, path: Text) -> Check {
        let located = self.locator.locate(&path, locate::DEFAULT_TIMEOUT).await;
        located.into_check(path)
    }

    /// Whether the table has a mount on `path`, which is matched by its text and never touched.
    pub async fn check_table(&self, path: Text) -> Check {
        let check = |view: &View<'_>| Check::in_table(view.table, path, view.position);
        self.engine.current_table(Fields::Known, check).await
    }

    /// Explains a path or a device.
    pub async fn why(&self, question: Question) -> Result<Why, WhyError> {
        let began = Instant::now();
        let mut why = self.inspector.why(question.clone()).await?;
        self.diagnosis
            .add_current_findings(
                &mut why,
                &question,
                question.timeout.saturating_sub(began.elapsed()),
            )
            .await;
        Ok(why)
    }

    /// The findings that are open now. This checks nothing.
    pub fn findings(&self) -> Findings {
        Findings {
            findings: self
                .engine
                .findings()
                .list(Shown::Open)
                .into_iter()
                .map(|report| report.finding)
                .collect(),
        }
    }

    /// Examines the whole node.
    pub async fn doctor(&self, timeout: Duration) -> Report {
        report_of(self.diagnosis.examine(timeout).await)
    }

    /// The remembered events as lines of JSON, oldest first.
    pub fn history(&self) -> Vec<u8> {
        self.engine.stream().history()
    }
}

fn report_of(Examination { findings, unchecked, checked }: Examination) -> Report {
    let findings = findings.into_iter().map(|report| report.finding).collect();
    Report { complete: unchecked.is_empty(), unchecked, findings, checked }
}
