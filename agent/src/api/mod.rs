//! The daemon's HTTP API, which is served on its Unix socket. This layer only parses requests and
//! prints answers. Every decision is left to [`Services`].

mod clients;
mod connection;
mod diagnosis;
mod error;
mod events;
mod gate;
mod monitoring;
mod operations;
mod query;
mod server;
mod table;

use axum::{
    Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use error::ApiError;
pub use monitoring::serve_tcp;
pub use server::Server;

use crate::{answers, services::Services};

fn router(services: Services) -> Router {
    monitoring::routes()
        .route("/v1/status", get(table::status))
        .route("/v1/mounts", get(table::mounts))
        .route("/v1/check", get(table::check))
        .route("/v1/why", get(diagnosis::why))
        .route("/v1/doctor", get(diagnosis::doctor))
        .route("/v1/history", get(diagnosis::history))
        .route("/v1/counters", get(diagnosis::counters))
        .route("/v1/events", get(events::stream).post(events::stream_while_body_lasts))
        .route("/v1/mount", post(operations::mount))
        .route("/v1/unmount", post(operations::unmount))
        .route("/v1/operations", get(operations::unfinished))
        .route("/v1/operations/{id}", get(operations::by_id))
        .fallback(async || {
            ApiError::new(StatusCode::NOT_FOUND, "not_found", "there is no such route")
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this route takes another method",
            )
        })
        .with_state(services)
}

fn json(body: &impl serde::Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], answers::json(body)).into_response()
}
