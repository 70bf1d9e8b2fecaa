//! Accepts connections on the Unix socket and serves HTTP on each. It limits the number of
//! connections and the size of a request's headers.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    http::{HeaderValue, Request},
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::timeout,
};

use super::{connection::Connection, peer::Peer};
use crate::{
    answers::{self, Failure, FailureDetail, NAMESPACE_HEADER},
    services::Services,
};

const MOST_CONNECTIONS: usize = 2048;
/// The limit for a request's first line and its headers together.
const MOST_HEAD_BYTES: usize = 64 * 1024;

pub async fn serve(listener: UnixListener, services: Services) {
    let (namespace, router) = (services.engine.coverage.home_ns, super::router(services));
    let slots = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            tokio::spawn(timeout(Duration::from_millis(200), refuse(stream)));
            continue;
        };
        let connection = converse(stream, router.clone(), namespace);
        tokio::spawn(async move {
            connection.await;
            drop(slot);
        });
    }
}

async fn converse(stream: UnixStream, router: Router, namespace: u32) {
    let (peer, router, namespace) = (
        Arc::new(Peer::of(&stream)),
        TowerToHyperService::new(router),
        HeaderValue::from(namespace),
    );
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        let (response, namespace) = (router.call(request), namespace.clone());
        async move {
            let mut response = response.await?;
            response.headers_mut().insert(NAMESPACE_HEADER, namespace);
            Ok::<_, Infallible>(response)
        }
    });
    let stream = match Connection::new(stream) {
        Ok(stream) => stream,
        Err(error) => return tracing::warn!("cannot watch a connection: {error}"),
    };
    let connection = http1::Builder::new()
        .max_buf_size(MOST_HEAD_BYTES)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = connection.await {
        tracing::debug!("a connection failed: {error}");
    }
}

async fn refuse(mut stream: UnixStream) -> std::io::Result<()> {
    let message = format!("the limit of {MOST_CONNECTIONS} connections is reached");
    let body = answers::json(&Failure {
        error: FailureDetail {
            code: "too_many_connections".to_owned(),
            message,
            operation_id: None,
        },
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
