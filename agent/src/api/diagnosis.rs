//! The routes that explain: `why`, and the counters that the kernel sums.

use axum::{
    extract::{RawQuery, State},
    http::StatusCode,
    response::Response,
};

use super::{
    ApiError, Services,
    bodies::{Counters, NfsLatency, Reader},
    json,
    query::Query,
};
use crate::{engine::Engine, event::Process};

pub async fn why(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let query = Query::parse(query.as_deref(), &["path", "probe"])?;
    let why = services
        .inspector
        .why(query.required_path("path")?, query.flag("probe")?.unwrap_or(true))
        .await;
    Ok(json(&why.ok_or_else(|| {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal",
            "the search ended in an internal error",
        )
    })?))
}

pub async fn counters(State(services): State<Services>) -> Response {
    let answer = |engine: &mut Engine| {
        let seq = engine.hub.seq();
        let (nfs, readers) = engine
            .probes()
            .map(|probes| (probes.nfs_latencies(), probes.readers()))
            .unwrap_or_default();
        let nfs = nfs.into_iter().map(|(server, procedure, latency)| NfsLatency {
            server: server.ip().to_string(),
            port: server.port(),
            procedure,
            total_us: latency.total_ns / 1000,
            buckets: latency.buckets.to_vec(),
        });
        Counters {
            seq,
            nfs: nfs.collect(),
            readers: readers
                .into_iter()
                .map(|(process, reads)| Reader { process: Process::clone(&process), reads })
                .collect(),
        }
    };
    json(&services.engine.query(answer).await)
}
