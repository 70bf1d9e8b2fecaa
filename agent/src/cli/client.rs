//! Talks to the daemon.

use std::{io, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::{net::UnixStream, sync::oneshot, time::timeout};

use super::{
    local::{self, Needs},
    output,
};
use crate::{
    api::{self, NAMESPACE_HEADER, Services, bodies::Failure},
    engine::Handle,
    event::Text,
    sys::procfs::Procfs,
};

/// Longer than a query waits for the table.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
    /// Answers in the daemon's place.
    local: Option<Services>,
}

/// A value for a query string.
pub fn encoded(text: &Text) -> String {
    utf8_percent_encode(&text.encode(), NON_ALPHANUMERIC).to_string()
}

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, local: None }
    }

    /// Does the daemon's work in this process.
    pub async fn local(needs: Needs) -> Result<Self> {
        Ok(Self { socket: "this process".into(), local: Some(local::start(needs).await?) })
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let Some(services) = &self.local else { return UnixStream::connect(&self.socket).await };
        let (ours, theirs) = UnixStream::pair()?;
        tokio::spawn(api::serve_connection(theirs, services.clone()));
        Ok(ours)
    }

    pub async fn get(&self, route: &str) -> Result<Bytes> {
        successful_body(self.send(Request::get(route), Vec::new(), PATIENCE).await?).await
    }

    /// The answer, whatever its status.
    pub async fn post(
        &self,
        route: &str,
        body: Vec<u8>,
        takes: Duration,
    ) -> Result<Response<Incoming>> {
        self.send(
            Request::post(route).header("content-type", "application/json"),
            body,
            takes + PATIENCE,
        )
        .await
    }

    /// The events of a query. Dropping the sender ends them, after all that has happened by then.
    pub async fn subscribe(&self, query: &str) -> Result<(Incoming, oneshot::Sender<()>)> {
        let (hold, released) = oneshot::channel();
        let body = Body::from_stream(stream::once(async {
            let _ = released.await;
            io::Result::Ok(Bytes::new())
        }));
        let response =
            self.send(Request::post(format!("/v1/events?{query}")), body, PATIENCE).await?;
        if !response.status().is_success() {
            return Err(refusal(&self::body(response).await?));
        }
        Ok((response.into_body(), hold))
    }

    /// The engine, if it runs in this process.
    pub fn engine(&self) -> Option<&Handle> {
        self.local.as_ref().map(|services| &services.engine)
    }

    /// `None` unless a daemon answers, and does so for the caller's mount namespace.
    pub async fn ask_if_ours(&self, route: &str) -> Option<Response<Incoming>> {
        let response = self.send(Request::get(route), Vec::new(), PATIENCE).await;
        let is_absent = |error: &anyhow::Error| error.downcast_ref::<io::Error>().is_some();
        let response = response
            .inspect_err(|error| {
                if !is_absent(error) {
                    output::warn(format_args!("{error:#}; working without it"))
                }
            })
            .ok()?;
        let ours = Procfs::open().and_then(|procfs| procfs.namespace("self", "mnt")).ok()?;
        (response.headers().get(NAMESPACE_HEADER)? == &ours.to_string()).then_some(response)
    }

    pub async fn get_if_ours(&self, route: &str) -> Result<Option<Bytes>> {
        match self.ask_if_ours(route).await {
            Some(response) => successful_body(response).await.map(Some),
            None => Ok(None),
        }
    }

    async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: impl Into<Body>,
        patience: Duration,
    ) -> Result<Response<Incoming>> {
        let socket = self.socket.display();
        let exchange = async {
            let stream = self.connect().await.map_err(|error| {
                let advice = if error.kind() == io::ErrorKind::PermissionDenied {
                    "only its own user may"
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
        timeout(patience, exchange)
            .await
            .map_err(|_| anyhow!("the daemon on {socket} did not answer in {patience:?}"))?
    }
}

pub async fn body(response: Response<Incoming>) -> Result<Bytes> {
    let collected = timeout(PATIENCE * 4, response.into_body().collect())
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
    output::parse::<Failure>(body).map_or_else(|error| error, |it| anyhow!(it.error.message))
}
