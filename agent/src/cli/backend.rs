//! Who answers a command's questions: the daemon, or an engine that the command runs by itself.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{FutureExt, stream::BoxStream};
use mountscope_diagnosis::{Measuring, Reach};
use mountscope_engine::{Descendants, Handle, Options, SymptomDelays, sinks::Hub};
use mountscope_model::{
    answers::{self, Counters, Operations, Status},
    event::{CallFilter, CallSource, Operation},
    features::Feature,
    requests::{StreamRequest, Subject},
};
use mountscope_server::{daemon, services::Services};
use mountscope_sys::procfs::Procfs;
use mountscope_terminal::output;
use mountscope_worker::Pool;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::{
    client::{self, Client, Refusal},
    workload,
};

/// What a command needs of an engine that it runs by itself.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Needs {
    /// The table, and the names of pods.
    Names,
    /// Those, and the kernel's memory and the symptoms if they can be read. It works without privileges too.
    Health,
    /// Calls, and the findings of our own namespace.
    Calls,
    /// Calls, and the findings of the whole node.
    CallsAndFindings,
    /// Calls, with those of this process's descendants marked.
    CallsOfDescendants,
}

/// A command cannot watch for a minute, so it calls a filesystem slow sooner than a daemon does.
const DELAYS: SymptomDelays =
    SymptomDelays { blocked_after: Duration::from_secs(30), slow_after: Duration::from_secs(3) };

#[derive(Clone)]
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
    let traces = !matches!(needs, Needs::Names | Needs::Health);
    let options = Options {
        traces,
        symptoms: match needs {
            Needs::Health => Some(DELAYS),
            Needs::CallsAndFindings => {
                Some(SymptomDelays { slow_after: Duration::from_secs(60), ..DELAYS })
            }
            _ => None,
        },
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
    if traces && engine.coverage().call_source == CallSource::None {
        let why = |Feature { reason, remedy, .. }| reason.zip(remedy);
        let (reason, remedy) = engine.features().get("calls").and_then(why).unwrap_or_default();
        bail!("cannot trace calls: {reason}. To do so, {remedy}");
    }
    let workers = Pool::new(procfs.clone());
    let reach = if matches!(needs, Needs::Names | Needs::Health | Needs::CallsAndFindings) {
        Reach::Node
    } else {
        Reach::Home
    };
    let services =
        Services::start(engine.clone(), workers, procfs, Vec::new(), None, CallFilter::All, reach)
            .await;
    if traces {
        services.start_monitoring();
        tokio::spawn(async move { engine.run().await });
    } else if needs == Needs::Health {
        services.start_watching();
    }
    Ok(services.into())
}

/// Has `ask` answered by the daemon if there is one of this namespace, and otherwise by an engine of our own.
/// `takes` is how long the answer may take.
pub async fn ask_whoever_can<Answer: Future<Output = Result<Bytes>>>(
    client: &Client,
    is_about_a_workload: bool,
    takes: Duration,
    ask: impl Fn(Backend) -> Answer,
) -> Result<(Backend, Bytes)> {
    if client.is_ours(takes).await {
        let daemon = Backend::Daemon(client.clone());
        match ask(daemon.clone()).await {
            Ok(body) => return Ok((daemon, body)),
            // The daemon knows every name that we could learn by ourselves.
            Err(error) if error.is::<Refusal>() && is_about_a_workload => return Err(error),
            // That includes a daemon of an earlier release, which has no such route.
            Err(error) => output::warn(format_args!(
                "the daemon could not examine the node ({error:#}); working without it"
            )),
        }
    }
    let local = Backend::Local(start_locally(Needs::Health).await?);
    Ok((local.clone(), ask(local).await?))
}

/// What is to be appended to a query string.
fn parameters(Subject { path, workload }: &Subject) -> String {
    let path = path.as_ref().map(|path| format!("&path={}", client::encoded(path)));
    path.unwrap_or_default() + &workload::parameter(workload.as_ref())
}

impl Backend {
    /// The answer of `blocked`, as JSON.
    pub async fn blocked(&self, subject: &Subject, longer: Duration) -> Result<Bytes> {
        match self {
            Self::Daemon(client) => {
                let route =
                    format!("/v1/blocked?longer={}us{}", longer.as_micros(), parameters(subject));
                client.get_slow(&route, 2 * answers::why::DEFAULT_TIMEOUT).await
            }
            Self::Local(services) => {
                Ok(answers::json(&services.blocked(subject, longer).await?).into())
            }
        }
    }

    /// The answer of `volumes`, as JSON.
    pub async fn volumes(&self, subject: &Subject, how: Measuring) -> Result<Bytes> {
        let Measuring { period, with_all, may_ask } = how;
        match self {
            Self::Daemon(client) => {
                let route = format!(
                    "/v1/volumes?for={}ms&all={with_all}&probe={may_ask}{}",
                    period.as_millis(),
                    parameters(subject)
                );
                client.get_slow(&route, period + answers::why::DEFAULT_TIMEOUT).await
            }
            Self::Local(services) => {
                Ok(answers::json(&services.volumes(subject, how).await?).into())
            }
        }
    }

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
