//! Accepts connections on the Unix socket and serves HTTP on each. It limits the number of
//! connections and the size of a request's headers.

use std::{
    convert::Infallible,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use axum::http::{HeaderValue, Request};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mountscope_model::answers::{self, ErrorBody, ErrorDetail, NAMESPACE_HEADER};
use mountscope_sys::{self as sys, reader::Reader};
use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use super::{
    clients::{Client, Clients},
    connection::ClientConnection,
    gate::{Gate, Routes},
};
use crate::services::{Peer, Startup};

const MAX_CONNECTIONS: usize = 2048;
/// The limit for a request's first line and its headers together.
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// How long a client that is turned away gets to send its request.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(200);
/// Once a request has taken this long, its connection is watched for the client's going away.
const LONG_REQUEST: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Server {
    gate: Arc<Gate>,
    namespace: u32,
    clients: Clients,
}

impl Server {
    /// `namespace` is the inode of the mount namespace that the table is of.
    pub fn new(startup: Startup, namespace: u32) -> Self {
        Self {
            namespace,
            gate: Gate::new(startup, Routes::All).into(),
            clients: Clients::default(),
        }
    }

    pub async fn serve(self, listener: UnixListener) {
        // Closing this makes room for telling a client that the descriptors have run out.
        let mut spare = None;
        loop {
            spare = spare.or_else(|| listener.as_fd().try_clone_to_owned().ok());
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream).await,
                Err(error) => self.handle_accept_error(&error, &listener, spare.take()).await,
            }
        }
    }

    async fn admit(&self, stream: UnixStream) {
        // Half of the descriptors are left for the workers and the probes.
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let max_connections = MAX_CONNECTIONS.min((descriptors / 2) as usize);
        while self.clients.count() >= max_connections {
            // A connection that has just been accepted gets to run, so as not to be taken for idle.
            tokio::task::yield_now().await;
            if self.clients.count() >= max_connections && !self.clients.make_room().await {
                let message = format!("the limit of {max_connections} connections is reached");
                tokio::spawn(timeout(REFUSAL_TIMEOUT, refuse(stream, message)));
                return;
            }
        }
        tokio::spawn(self.clone().serve_connection(stream, self.clients.admit()));
    }

    /// Deals with a failure to accept, which nearly always means that no descriptor is left. The kernel
    /// says so even if no client is waiting.
    async fn handle_accept_error(
        &self,
        error: &io::Error,
        listener: &UnixListener,
        spare: Option<OwnedFd>,
    ) {
        // Nothing is awaited while the spare's place is free, or another task could take it.
        drop(spare);
        let Some(accepted) = listener.accept().now_or_never() else { return };
        match accepted {
            Ok((stream, _)) if self.clients.make_room().await => self.admit(stream).await,
            Ok((stream, _)) => {
                let message = format!(
                    "the daemon cannot take another connection ({error}): raise its limit of open files"
                );
                tracing::warn!("{message}");
                let _ = timeout(REFUSAL_TIMEOUT, refuse(stream, message)).await;
            }
            Err(_) if self.clients.make_room().await => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn serve_connection(self, stream: UnixStream, client: Arc<Client>) {
        let peer = Arc::new(Peer::of(&stream));
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            let response = self.gate.answer(request);
            let busy = client.begin_request();
            async move {
                let mut response = response.await?;
                response.headers_mut().insert(NAMESPACE_HEADER, HeaderValue::from(self.namespace));
                // The body holds `busy`, so that a stream counts as a request for as long as it lasts.
                let hold = move |error| {
                    let _held = &busy;
                    error
                };
                Ok::<_, Infallible>(response.map(|body| body.map_err(hold)))
            }
        });
        let stream = match ClientConnection::new(stream) {
            Ok(stream) => stream,
            Err(error) => return tracing::warn!("cannot watch a connection: {error}"),
        };
        let socket = stream.socket();
        // A client may close its sending side once it has sent its request, as `nc` and `socat` do.
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HEAD_BYTES)
            .auto_date_header(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        tokio::select! {
            biased;
            ended = connection => {
                if let Err(error) = ended {
                    tracing::debug!("a connection failed: {error}");
                }
            }
            () = client.eviction.notified() => {}
            Ok(()) = wait_for_hangup(&socket, &client) => {}
        }
    }
}

/// Resolves if the client closes its connection altogether while it waits for an answer. hyper does not
/// read at that time, so it would notice only at its next write.
async fn wait_for_hangup(socket: &Reader, client: &Client) -> io::Result<()> {
    let mut idle = client.idle.subscribe();
    loop {
        let _ = idle.wait_for(Option::is_none).await;
        if timeout(LONG_REQUEST, idle.changed()).await.is_ok() {
            continue;
        }
        let watched = sys::watch(socket.as_fd().try_clone_to_owned()?, Interest::WRITABLE)?;
        loop {
            let mut ready = tokio::select! {
                ready = watched.writable() => ready?,
                _ = idle.changed() => break,
            };
            if ready.ready().is_write_closed() {
                return Ok(());
            }
            ready.clear_ready();
        }
    }
}

async fn refuse(mut stream: UnixStream, message: String) -> io::Result<()> {
    let body = answers::json(&ErrorBody {
        error: ErrorDetail { code: "too_many_connections".to_owned(), message, operation_id: None },
    });
    let head = format!(
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n\
         content-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    // The request is read first. Closing the socket with data unread would reset the connection,
    // and the client would lose the answer.
    let _ = stream.read(&mut [0; 4096]).await?;
    stream.write_all(&[head.as_bytes(), &body].concat()).await
}
