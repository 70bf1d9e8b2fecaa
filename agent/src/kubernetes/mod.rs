//! `--kubernetes`: learns the names of this node's pods and claims from the API server, reports alerts
//! as Events, and keeps the health of each claim for the metrics.
//!
//! The API server is optional at every moment. All that talks to it runs on a thread of its own, and
//! only ever hands its results to the engine, so nothing else waits for it.

mod claims;
mod connection;
mod events;
mod failure;
mod health;
mod objects;
mod pods;

use std::{fs::File, io, sync::Arc, thread};

pub use connection::Credentials;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::{connection::Connection, failure::Part, health::ClaimHealth};
use crate::{
    engine::Handle,
    health::Prober,
    metrics::{ClusterReadings, EventCounts},
    sinks::{Numbered, Queue},
    sys::process::enter_with_this_thread,
    workload::Cluster,
};

pub struct Config {
    pub credentials: Credentials,
    pub node: String,
    /// The mount namespace that the daemon was started in, if it has left that. A pod's token is only
    /// there, and kubelet replaces it about once an hour.
    pub first_namespace: Option<File>,
}

#[derive(Clone)]
pub struct Kubernetes {
    health: ClaimHealth,
    events: Arc<Mutex<EventCounts>>,
}

impl Kubernetes {
    pub fn start(config: Config, engine: &Handle, prober: &Prober) -> io::Result<Self> {
        let (events, alerts) = (Arc::default(), engine.follow_alerts("kubernetes"));
        let started = Self { health: ClaimHealth::start(engine, prober), events };
        let mut pods = Part::pods(engine);
        pods.is_off("the API server has not answered yet", "wait a moment");
        let (engine, counts) = (engine.clone(), started.events.clone());
        thread::Builder::new().name("kubernetes".to_owned()).spawn(move || {
            let runtime =
                config.first_namespace.as_ref().map_or(Ok(()), enter_with_this_thread).and_then(
                    |()| tokio::runtime::Builder::new_current_thread().enable_all().build(),
                );
            match runtime {
                Ok(runtime) => runtime.block_on(run(config, &engine, pods, &alerts, &counts)),
                Err(error) => {
                    pods.is_off(&format!("its thread cannot start: {error}"), "restart the daemon");
                }
            }
        })?;
        Ok(started)
    }

    pub fn readings(&self) -> ClusterReadings {
        ClusterReadings { claims: self.health.of_each_claim(), events: *self.events.lock() }
    }
}

async fn run(
    Config { credentials, node, .. }: Config,
    engine: &Handle,
    pods: Part,
    alerts: &Queue<Numbered>,
    counts: &Mutex<EventCounts>,
) {
    let (api, cluster) = (Connection::new(credentials), watch::Sender::new(Cluster::default()));
    let hand_over = async {
        let mut changes = cluster.subscribe();
        while changes.changed().await.is_ok() {
            let latest = Arc::new(changes.borrow_and_update().clone());
            engine.set_cluster(latest);
        }
    };
    tokio::join!(
        hand_over,
        pods::watch(&api, &node, &cluster, pods),
        claims::read_claims(&api, &cluster, Part::claims(engine)),
        claims::read_volumes(&api, &cluster, Part::volumes(engine)),
        events::report(&api, &node, engine, alerts, counts),
    );
}
