//! The routes for monitoring, `/metrics` and `/healthz`. They are the only ones that are served
//! over TCP as well as on the Unix socket.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};

use super::{
    ApiError,
    gate::{Gate, Routes},
};
use crate::services::{Services, Startup};

const MAX_CONNECTIONS: usize = 64;
/// Anyone on the network can connect, so every connection is closed after this long.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Router<Services> {
    Router::new().route("/metrics", get(metrics)).route("/healthz", get(health))
}

pub async fn serve_tcp(listener: TcpListener, startup: Startup) {
    let gate = Arc::new(Gate::new(startup, Routes::Monitoring));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(250)).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else { continue };
        let gate = gate.clone();
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .max_buf_size(16 * 1024)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service_fn(|request| gate.answer(request)));
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            drop(slot);
        });
    }
}

async fn metrics(State(services): State<Services>) -> Result<Response, ApiError> {
    let text = services.metrics().map_err(|error| {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", error.to_string())
    })?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

async fn health(State(services): State<Services>) -> Result<&'static str, ApiError> {
    health_answer(services.engine.is_running().await)
}

pub fn health_answer(is_healthy: bool) -> Result<&'static str, ApiError> {
    if is_healthy {
        return Ok("ok\n");
    }
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "stalled", "the event loop is not running"))
}
