//! Talks to the daemon over its socket, in HTTP.

use std::{
    future::ready,
    io::{self, IsTerminal},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use axum::body::Body;
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use mountscope_model::{
    answers::{ErrorBody, NAMESPACE_HEADER},
    event::Text,
    requests::StreamRequest,
};
use mountscope_sys::procfs::Procfs;
use mountscope_terminal::output;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::{net::UnixStream, time::timeout};

/// How long the daemon gets to answer. This is longer than a query waits there for the table.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long it gets for a request that takes no work.
const HEALTHZ_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

/// The daemon has understood a request, and has answered it with this error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

/// What a command can answer if it has to work without a daemon.
#[derive(Clone, Copy, Eq, PartialEq)]
enum WithoutDaemon {
    SameAnswer,
    WorseAnswer,
}

/// Encodes bytes as the value of a parameter in a query string.
pub fn encoded(text: &Text) -> String {
    utf8_percent_encode(&text.encode(), NON_ALPHANUMERIC).to_string()
}

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    pub async fn get(&self, route: &str) -> Result<Bytes> {
        successful_body(self.send(Request::get(route), Vec::new(), TIMEOUT).await?).await
    }

    /// Sends a request that the daemon may work on for as long as `takes`. Gives its answer, even an error.
    pub async fn post(
        &self,
        route: &str,
        body: Vec<u8>,
        takes: Duration,
    ) -> Result<Response<Incoming>> {
        self.send(
            Request::post(route).header("content-type", "application/json"),
            body,
            takes + TIMEOUT,
        )
        .await
    }

    /// Subscribes to events. When `end` resolves, the daemon sends all that has happened by then, and
    /// ends the stream.
    pub async fn subscribe(
        &self,
        request: &StreamRequest,
        end: impl Future<Output = ()> + Send + 'static,
    ) -> Result<BoxStream<'static, Bytes>> {
        let StreamRequest { calls, types, descendants_only, snapshot, counts_readers, since } =
            request;
        let mut route = format!(
            "/v1/events?followed={descendants_only}&snapshot={snapshot}&readers={counts_readers}"
        );
        let calls = calls.and_then(|calls| calls.to_possible_value());
        route.extend(calls.map(|calls| format!("&calls={}", calls.get_name())));
        route.extend(types.as_ref().map(|types| format!("&type={}", types.join(","))));
        route.extend(since.map(|since| format!("&since={since}")));
        // The stream lasts for as long as the body of its request does.
        let body = Body::from_stream(end.map(|()| io::Result::Ok(Bytes::new())).into_stream());
        let response = self.send(Request::post(route), body, TIMEOUT).await?;
        if !response.status().is_success() {
            return Err(refusal(&self::body(response).await?));
        }
        // A broken connection ends the stream.
        let chunks = response.into_body().into_data_stream();
        Ok(chunks.scan((), |(), chunk| ready(chunk.ok())).boxed())
    }

    /// Asks the daemon. If none answers, or if its table is of another mount namespace, this tells the
    /// user so and gives `None`.
    async fn ask_if_ours(
        &self,
        route: &str,
        time_limit: Duration,
        without_daemon: WithoutDaemon,
    ) -> Option<Response<Incoming>> {
        let ours = Procfs::open().and_then(|procfs| procfs.namespace("self", "mnt")).ok();
        let is_ours = |response: &Response<Incoming>| {
            response
                .headers()
                .get(NAMESPACE_HEADER)
                .zip(ours)
                .is_some_and(|(theirs, ours)| theirs == &ours.to_string())
        };
        let is_absent = |error: &anyhow::Error| {
            let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
            matches!(kind, Some(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused))
        };
        // Scripts use `check` and `list` where no daemon runs, and expect them to be quiet.
        let is_quiet = without_daemon == WithoutDaemon::SameAnswer && !io::stderr().is_terminal();
        let socket = self.socket.display();
        let reason = match self.send(Request::get(route), Vec::new(), time_limit).await {
            Ok(response) if is_ours(&response) => return Some(response),
            Ok(_) => format!("the daemon on {socket} keeps the table of another mount namespace"),
            Err(error) if is_absent(&error) && is_quiet => return None,
            Err(error) if is_absent(&error) => format!("no daemon listens on {socket}"),
            Err(error) => format!("{error:#}"),
        };
        output::warn(format_args!("{reason}; working without it"));
        None
    }

    /// For a question that has the same answer without a daemon.
    pub async fn get_if_ours(&self, route: &str) -> Result<Option<Bytes>> {
        match self.ask_if_ours(route, TIMEOUT, WithoutDaemon::SameAnswer).await {
            Some(response) => successful_body(response).await.map(Some),
            None => Ok(None),
        }
    }

    /// Whether a daemon of this namespace answers promptly. Ask this before a long request, so that little
    /// of the time that it `takes` is wasted on a daemon that is stuck.
    pub async fn is_ours(&self, takes: Duration) -> bool {
        let time_limit = (takes / 2).clamp(HEALTHZ_TIMEOUT / 8, HEALTHZ_TIMEOUT);
        self.ask_if_ours("/healthz", time_limit, WithoutDaemon::WorseAnswer).await.is_some()
    }

    /// Asks a question that the daemon may work on for as long as `takes`.
    pub async fn get_slow(&self, route: &str, takes: Duration) -> Result<Bytes> {
        successful_body(self.send(Request::get(route), Vec::new(), takes + TIMEOUT).await?).await
    }

    pub async fn get_slow_if_ours(&self, route: &str, takes: Duration) -> Result<Option<Bytes>> {
        if self.is_ours(takes).await {
            self.get_slow(route, takes).await.map(Some)
        } else {
            Ok(None)
        }
    }

    async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: impl Into<Body>,
        time_limit: Duration,
    ) -> Result<Response<Incoming>> {
        let socket = self.socket.display();
        let exchange = async {
            let stream = UnixStream::connect(&self.socket).await.map_err(|error| {
                let advice = if error.kind() == io::ErrorKind::PermissionDenied {
                    "only the user that runs the daemon, usually root, may use its socket"
                } else {
                    "start one with `mountscope run`, or pass --socket"
                };
                anyhow::Error::new(error)
                    .context(format!("cannot reach a daemon on {socket} ({advice})"))
            })?;
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = request.header("host", "localhost").body(body.into())?;
            sender
                .send_request(request)
                .await
                .with_context(|| format!("the daemon on {socket} hung up"))
        };
        timeout(time_limit, exchange)
            .await
            .map_err(|_| anyhow!("the daemon on {socket} did not answer in {time_limit:?}"))?
    }
}

pub async fn body(response: Response<Incoming>) -> Result<Bytes> {
    let collected = timeout(TIMEOUT * 4, response.into_body().collect())
        .await
        .context("the daemon stopped in the middle of its answer")?;
    Ok(collected.context("the daemon hung up in the middle of its answer")?.to_bytes())
}

pub async fn successful_body(response: Response<Incoming>) -> Result<Bytes> {
    let succeeded = response.status().is_success();
    let body = body(response).await?;
    if succeeded { Ok(body) } else { Err(refusal(&body)) }
}

fn refusal(body: &[u8]) -> anyhow::Error {
    output::parse::<ErrorBody>(body)
        .map_or_else(|error| error, |body| Refusal(body.error.message).into())
}
