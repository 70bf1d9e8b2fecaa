//! Who answers a command's questions: the daemon, or an engine that the command runs by itself.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{FutureExt, stream::BoxStream};
use mountscope_diagnosis::Reach;
use mountscope_engine::{Descendants, Handle, Options, sinks::Hub};
use mountscope_model::{
    answers::{Counters, Operations, Status},
    event::{CallFilter, CallSource, Operation},
    features::Feature,
    requests::StreamRequest,
};
use mountscope_server::{daemon, services::Services};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::Pool;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::{client::Client, output};

/// What a command needs of an engine that it runs by itself.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Needs {
    /// The table, and the kernel's memory if that can be read. It works without privileges too.
    Health,
    /// Calls, and the findings of our own namespace.
    Calls,
    /// Calls, and the findings of the whole node.
    CallsAndFindings,
    /// Calls, with those of this process's descendants marked.
    CallsOfDescendants,
}

pub enum Backend {
    Daemon(Client),
    Local(Box<Services>),
}

/// Starts an engine and its services in this process.
pub async fn start_locally(needs: Needs) -> Result<Box<Services>> {
    let procfs = Procfs::open().context("cannot open /proc")?;
    // A traced command would inherit the higher limit.
    if needs != Needs::CallsOfDescendants {
        mountscope_sys::allow_more_open_files();
    }
    let defaults = Options::default();
    let options = Options {
        traces: needs != Needs::Health,
        pod_logs: std::env::var_os("MOUNTSCOPE_POD_LOGS")
            .map_or(defaults.pod_logs.clone(), Into::into),
        descendants: if needs == Needs::CallsOfDescendants {
            Descendants::Follow
        } else {
            Descendants::Ignore
        },
        ..defaults
    };
    let engine = Handle::start(&options, procfs.clone(), Hub::new(daemon::origin(None)), drop)?;
    if needs != Needs::Health && engine.coverage().call_source == CallSource::None {
        let why = |Feature { reason, remedy, .. }| reason.zip(remedy);
        let (reason, remedy) = engine.features().get("calls").and_then(why).unwrap_or_default();
        bail!("cannot trace calls: {reason}. To do so, {remedy}");
    }
    let workers = Pool::new(procfs.clone());
    let reach = if matches!(needs, Needs::Health | Needs::CallsAndFindings) {
        Reach::Node
    } else {
        Reach::Home
    };
    let services =
        Services::start(engine.clone(), workers, procfs, Vec::new(), None, CallFilter::All, reach)
            .await;
    if needs != Needs::Health {
        services.start_monitoring();
        tokio::spawn(async move { engine.run().await });
    }
    Ok(services.into())
}

impl Backend {
    /// The engine, if it runs in this process.
    pub fn engine(&self) -> Option<&Handle> {
        if let Self::Local(services) = self { Some(&services.engine) } else { None }
    }

    pub async fn status(&self) -> Result<Status> {
        match self {
            Self::Daemon(client) => get(client, "/v1/status").await,
            Self::Local(services) => Ok(services.status().await),
        }
    }

    pub async fn counters(&self) -> Result<Counters> {
        match self {
            Self::Daemon(client) => get(client, "/v1/counters").await,
            Self::Local(services) => Ok(services.counters().await),
        }
    }

    /// The executor's unfinished operations.
    pub async fn operations(&self) -> Result<Vec<Operation>> {
        match self {
            Self::Daemon(client) => {
                let Operations { operations } = get(client, "/v1/operations").await?;
                Ok(operations.into_iter().map(|named| named.operation).collect())
            }
            Self::Local(services) => Ok(services.executor.unfinished()),
        }
    }

    /// Gives a stream of events, and a sender that holds it open. Once the sender is dropped, the
    /// stream gives all that has happened by then, and ends.
    pub async fn subscribe(
        &self,
        request: StreamRequest,
    ) -> Result<(BoxStream<'static, Bytes>, oneshot::Sender<()>)> {
        let (hold, released) = oneshot::channel();
        let events = match self {
            Self::Daemon(client) => client.subscribe(&request, released.map(drop)).await?,
            Self::Local(services) => services.subscribe(request, released.map(drop)).await?,
        };
        Ok((events, hold))
    }
}

async fn get<T: DeserializeOwned>(client: &Client, route: &str) -> Result<T> {
    output::parse(&client.get(route).await?)
}
