//! The routes that explain: `why`, `doctor`, the findings, the latest events, and the sums that the probes keep.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use mountscope_diagnosis::why::WhyError;
use mountscope_model::answers::{
    doctor,
    why::{self, Question},
};

use super::{ApiError, json, query::Query};
use crate::services::{Peer, Services, WorkloadError};

pub async fn why(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let may_ask = query.flag("probe")?.unwrap_or(true);
    let timeout = query.timeout()?.unwrap_or(why::DEFAULT_TIMEOUT);
    if let Some(name) = query.workload()? {
        if query.one("path")?.or(query.one("pid")?).is_some() {
            return Err(ApiError::malformed("`pod` or `pvc` cannot be given with `path` or `pid`"));
        }
        return Ok(json(&services.why_workload(&name, may_ask, timeout).await?));
    }
    let not_a_pid = |pid| ApiError::malformed(format!("`pid` is \"{pid}\", but must be a number"));
    let pid = query
        .one("pid")?
        .map(|pid| pid.to_string().parse().map_err(|_| not_a_pid(pid)))
        .transpose()?;
    let question = Question { path: query.required_path("path")?, pid, may_ask, timeout };
    Ok(json(&services.why(question).await?))
}

impl From<WhyError> for ApiError {
    fn from(error: WhyError) -> Self {
        match error {
            WhyError::Unreadable(..) => {
                Self::new(StatusCode::UNPROCESSABLE_ENTITY, "refused", error.to_string())
            }
            WhyError::NoProcess(_) => {
                Self::new(StatusCode::NOT_FOUND, "not_found", error.to_string())
            }
        }
    }
}

impl From<WorkloadError> for ApiError {
    fn from(error: WorkloadError) -> Self {
        match error {
            WorkloadError::Why(error) => error.into(),
            WorkloadError::Ambiguous(..) => Self::malformed(error.to_string()),
            WorkloadError::NoPod(_) | WorkloadError::NoClaim(_) => {
                Self::new(StatusCode::NOT_FOUND, "not_found", error.to_string())
            }
        }
    }
}

pub async fn doctor(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let timeout = query.timeout()?.unwrap_or(doctor::DEFAULT_TIMEOUT);
    Ok(json(&match query.workload()? {
        Some(name) => services.doctor_of(&name, timeout).await?,
        None => services.doctor(timeout).await,
    }))
}

pub async fn findings(State(services): State<Services>) -> Response {
    json(&services.findings())
}

pub async fn history(State(services): State<Services>) -> Response {
    ([(header::CONTENT_TYPE, "application/x-ndjson")], services.history()).into_response()
}

/// Makes an event of an action that `mountscope fix` has carried out by itself. This changes nothing on the node.
pub async fn record_fix(
    State(services): State<Services>,
    Extension(peer): Extension<Arc<Peer>>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let action = super::operations::parse(body).await?;
    services.engine.stream().report_fix(action, peer.process(&services.procfs));
    Ok(StatusCode::NO_CONTENT)
}

pub async fn counters(State(services): State<Services>) -> Response {
    json(&services.counters().await)
}
