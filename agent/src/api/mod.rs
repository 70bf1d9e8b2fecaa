//! The HTTP front end on the Unix socket. It parses and prints, and decides nothing.

pub mod bodies;
mod error;
mod events;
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
pub use server::{NAMESPACE_HEADER, serve};

use crate::{engine::Handle, event::CallFilter, executor::Executor, sys::procfs::Procfs};

#[derive(Clone)]
pub struct Services {
    pub engine: Handle,
    pub executor: Executor,
    pub procfs: Procfs,
    /// Which calls a subscriber gets unless it asks for others.
    pub calls: CallFilter,
}

fn router(services: Services) -> Router {
    Router::new()
        .route("/v1/status", get(table::status))
        .route("/v1/mounts", get(table::mounts))
        .route("/v1/check", get(table::check))
        .route("/v1/events", get(events::stream))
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
    ([(header::CONTENT_TYPE, "application/json")], bodies::json(body)).into_response()
}
