//! The error that a route returns, and how it becomes a 4xx or 5xx response with a JSON body.

use std::time::Duration;

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use mountscope_model::{
    answers::{ErrorBody, ErrorDetail},
    table::path::PathError,
};

pub struct ApiError {
    pub status: StatusCode,
    pub detail: ErrorDetail,
    pub retry_after: Option<Duration>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>) -> Self {
        Self {
            status,
            detail: ErrorDetail {
                code: code.to_owned(),
                message: message.into(),
                operation_id: None,
            },
            retry_after: None,
        }
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed", message)
    }
}

impl From<PathError> for ApiError {
    fn from(error: PathError) -> Self {
        Self::malformed(error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response =
            (self.status, super::json(&ErrorBody { error: self.detail })).into_response();
        if let Some(wait) = self.retry_after {
            response.headers_mut().insert(
                header::RETRY_AFTER,
                (wait.as_millis().div_ceil(1000).max(1) as u64).into(),
            );
        }
        response
    }
}
