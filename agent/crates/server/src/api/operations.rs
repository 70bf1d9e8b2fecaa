//! The routes that ask the executor to mount or unmount, and those that report on its operations.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    body::{Body, HttpBody},
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use http_body_util::LengthLimitError;
use mountscope_executor::{Denial, Failure, FailureKind, Request, Timing};
use mountscope_model::{
    answers::NamedOperation,
    event::{Operation, Process},
    requests::{MountBody, UnmountBody},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{ApiError, json};
use crate::services::{Peer, Services};

const MAX_BODY_BYTES: usize = 64 * 1024;
/// A client that stalls in its body keeps its connection for this long.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// An operation, with the process that requested it first.
#[derive(Serialize)]
struct Attributed {
    #[serde(flatten)]
    operation: NamedOperation,
    process: Option<Arc<Process>>,
}

/// The list of unfinished operations. The commands read it as [`mountscope_model::answers::Operations`].
#[derive(Serialize)]
struct Operations {
    operations: Vec<Attributed>,
}

impl Attributed {
    fn new(operation: Operation, services: &Services) -> Self {
        let process = operation.id.parse().ok().and_then(|id| services.executor.requester(id));
        Self { operation: services.name_operation(operation), process }
    }
}

impl From<Denial> for ApiError {
    fn from(Denial { failure, operation, retry_after }: Denial) -> Self {
        let status = match failure.kind {
            FailureKind::Malformed => StatusCode::BAD_REQUEST,
            FailureKind::Outside => StatusCode::FORBIDDEN,
            FailureKind::Occupied | FailureKind::HeldElsewhere => StatusCode::CONFLICT,
            FailureKind::Refused => StatusCode::UNPROCESSABLE_ENTITY,
            FailureKind::BackingOff => StatusCode::TOO_MANY_REQUESTS,
            FailureKind::QueueFull => StatusCode::SERVICE_UNAVAILABLE,
            FailureKind::Deadline => StatusCode::GATEWAY_TIMEOUT,
        };
        let mut error =
            Self { retry_after, ..Self::new(status, &failure.error.code, failure.error.message) };
        error.detail.operation_id = operation.map(|id| id.to_string());
        error
    }
}

pub async fn mount(
    State(services): State<Services>,
    Extension(peer): Extension<Arc<Peer>>,
    body: Body,
) -> Result<Response, ApiError> {
    let checked = Request::mount(parse::<MountBody>(body).await?, services.executor.roots());
    perform(&services, checked, &peer).await
}

pub async fn unmount(
    State(services): State<Services>,
    Extension(peer): Extension<Arc<Peer>>,
    body: Body,
) -> Result<Response, ApiError> {
    let checked = Request::unmount(parse::<UnmountBody>(body).await?, services.executor.roots());
    perform(&services, checked, &peer).await
}

pub async fn unfinished(State(services): State<Services>) -> Response {
    let unfinished = services.executor.unfinished().into_iter();
    json(&Operations {
        operations: unfinished.map(|operation| Attributed::new(operation, &services)).collect(),
    })
}

pub async fn by_id(
    State(services): State<Services>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    let operation = id.parse().ok().and_then(|id| services.executor.operation(id));
    let operation = operation.map(|operation| Attributed::new(operation, &services));
    Ok(json(&operation.ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "not_found",
            "there is no such operation, or it finished long ago",
        )
    })?))
}

async fn perform(
    services: &Services,
    checked: Result<(Request, Timing), Failure>,
    peer: &Peer,
) -> Result<Response, ApiError> {
    let (request, timing) = checked.map_err(Denial::from)?;
    let requester = peer.process(&services.procfs);
    let operation = services.executor.perform(request, timing, requester).await?;
    Ok(json(&Attributed::new(operation, services)))
}

pub(super) async fn parse<T: DeserializeOwned>(body: Body) -> Result<T, ApiError> {
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            format!("a request's body can be {MAX_BODY_BYTES} bytes long at most"),
        )
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let too_slow = |_| {
        let message = format!("the request's body had not arrived after {BODY_TIMEOUT:?}");
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
    };
    let read = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES));
    let bytes = read.await.map_err(too_slow)?.map_err(|error| {
        if std::error::Error::source(&error).is_some_and(|cause| cause.is::<LengthLimitError>()) {
            return too_large();
        }
        ApiError::malformed(format!("cannot read the request's body: {error}"))
    })?;
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(ApiError::malformed("the body is not a JSON object"));
    }
    serde_json::from_slice(text).map_err(|error| {
        // serde's message quotes a value of the wrong type. That value may be a secret, so only the
        // part that says what was expected is kept.
        let message = error.to_string();
        let unquoted = message
            .rsplit_once(", expected ")
            .filter(|_| message.starts_with("invalid "))
            .map(|(_, expected)| format!("expected {expected}"));
        ApiError::malformed(format!("the body is not valid: {}", unquoted.unwrap_or(message)))
    })
}
