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
mod symptoms;
mod table;

use std::future::ready;

use axum::{
    Router,
    http::{StatusCode, header},
    middleware::map_request,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use error::ApiError;
pub use monitoring::serve_tcp;
use mountscope_model::answers;
use query::Query;
pub use server::Server;

use crate::services::Services;

fn router(services: Services) -> Router {
    // Each route with the parameters that it takes. Any other is refused before its handler runs.
    let routes: [(&str, &[&str], MethodRouter<Services>); _] = [
        ("/v1/status", &[], get(table::status)),
        ("/v1/mounts", &["under", "refs", "resolve", "format", "pod", "pvc"], get(table::mounts)),
        ("/v1/check", &["path", "resolve"], get(table::check)),
        ("/v1/why", &["path", "probe", "pid", "pod", "pvc", "timeout"], get(diagnosis::why)),
        ("/v1/doctor", &["timeout", "pod", "pvc"], get(diagnosis::doctor)),
        ("/v1/findings", &[], get(diagnosis::findings)),
        ("/v1/blocked", &["path", "longer", "pod", "pvc"], get(symptoms::blocked)),
        ("/v1/volumes", &["path", "for", "all", "probe", "pod", "pvc"], get(symptoms::volumes)),
        ("/v1/history", &[], get(diagnosis::history).post(diagnosis::record_fix)),
        ("/v1/counters", &[], get(diagnosis::counters)),
        (
            "/v1/events",
            &["type", "snapshot", "calls", "readers", "followed", "since"],
            get(events::stream).post(events::stream_while_body_lasts),
        ),
        ("/v1/mount", &[], post(operations::mount)),
        ("/v1/unmount", &[], post(operations::unmount)),
        ("/v1/operations", &[], get(operations::unfinished)),
        ("/v1/operations/{id}", &[], get(operations::by_id)),
    ];
    // Scrapers and liveness probes add parameters of their own, so the routes for monitoring take any.
    let mut router = monitoring::routes();
    for (path, known, handlers) in routes {
        let parse = map_request(move |request| ready(Query::attach(request, known)));
        router = router.route(path, handlers.route_layer(parse));
    }
    router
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
