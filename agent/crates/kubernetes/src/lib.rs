//! `--kubernetes`: learns the names of this node's pods and claims from the API server, reports alerts
//! as Events, and keeps the health of each claim for the metrics.
//!
//! The API server is optional at every moment. All that talks to it runs on a thread of its own, and
//! only ever hands its results to the engine, so nothing else waits for it. This crate must not
//! judge a mount by rules of its own, and must not know the executor or the daemon's API.

mod answer;
mod claims;
mod connection;
mod credentials;
mod error;
mod events;
mod feature;
mod health;
mod objects;
mod pods;

use std::{fs::File, io, sync::Arc, thread};

pub use credentials::Credentials;
use mountscope_diagnosis::Diagnosis;
use mountscope_engine::{
    Handle,
    findings::AlertReport,
    metrics::{ClusterReadings, EventCounts},
    workload::Cluster,
};
use mountscope_sys::process::enter_with_this_thread;
use parking_lot::Mutex;
use tokio::{
    runtime::Runtime,
    sync::{mpsc, watch},
};

use self::{connection::ApiClient, feature::ApiFeature, health::ClaimHealth};

pub struct Config {
    pub credentials: Credentials,
    pub node: String,
    /// The mount namespace that the daemon was started in, if it has left that. A pod's token is only
    /// there, and kubelet replaces it about once an hour.
    pub first_namespace: Option<Arc<File>>,
}

#[derive(Clone)]
pub struct Kubernetes {
    health: ClaimHealth,
    events: Arc<Mutex<EventCounts>>,
}

impl Kubernetes {
    pub fn start(config: Config, engine: &Handle, diagnosis: &Arc<Diagnosis>) -> io::Result<Self> {
        let events = Arc::default();
        let alerts = engine.findings().follow_alerts();
        let started = Self { health: ClaimHealth::start(engine, diagnosis), events };
        let pods = ApiFeature::pods(engine);
        pods.turn_off("the API server has not answered yet", "wait a moment");
        let engine = engine.clone();
        let counts = started.events.clone();
        thread::Builder::new().name("kubernetes".to_owned()).spawn(move || {
            match runtime_in(config.first_namespace.as_deref()) {
                Ok(runtime) => runtime.block_on(run(config, &engine, pods, alerts, &counts)),
                Err(error) => {
                    pods.turn_off(
                        &format!("its thread cannot start: {error}"),
                        "restart the daemon",
                    );
                }
            }
        })?;
        Ok(started)
    }

    pub fn readings(&self) -> ClusterReadings {
        self.health.readings(*self.events.lock())
    }
}

/// Moves this thread into a mount namespace if one is given, and builds a runtime for the thread.
fn runtime_in(namespace: Option<&File>) -> io::Result<Runtime> {
    if let Some(namespace) = namespace {
        enter_with_this_thread(namespace)?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn run(
    Config { credentials, node, .. }: Config,
    engine: &Handle,
    pods: ApiFeature,
    alerts: mpsc::Receiver<AlertReport>,
    counts: &Mutex<EventCounts>,
) {
    let api = ApiClient::new(credentials);
    let cluster = watch::Sender::new(Cluster::default());
    let publish_changes = async {
        let mut changes = cluster.subscribe();
        while changes.changed().await.is_ok() {
            let latest = Arc::new(changes.borrow_and_update().clone());
            engine.names().set_cluster(latest);
        }
    };
    tokio::join!(
        publish_changes,
        pods::watch(&api, &node, &cluster, pods),
        claims::read_claims(&api, &cluster, ApiFeature::claims(engine)),
        claims::read_volumes(&api, &cluster, ApiFeature::volumes(engine)),
        events::report(&api, &node, engine, alerts, counts),
    );
}
