//! Reads the API server's answers, each only up to a limit. kube's own readers have no limit, drop the header
//! `Retry-After`, and log what they cannot parse, which may hold a pod's secrets.

use std::{future::ready, io, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::{Response, header::RETRY_AFTER};
use kube::{
    client::Body,
    core::{Status, WatchEvent},
};
use mountscope_model::backoff::parse_retry_after;
use serde::de::DeserializeOwned;
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};

use super::error::ApiServerError;

/// The limit for the list of a node's pods, which the server's cache gives only in one piece.
pub const MAX_LIST_BYTES: usize = 64 << 20;
/// The limit for one object, also as a line of a watch. The server takes no object of more than 3 MiB.
pub const MAX_OBJECT_BYTES: usize = 8 << 20;
/// Of a refusal, only this much is read.
const MAX_REFUSAL_BYTES: usize = 64 << 10;

/// Gives the body of an answer that is a success, and makes an error of any other answer.
pub async fn accepted(response: Response<Body>) -> Result<Body, ApiServerError> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let mut bytes = Vec::new();
    // The code is the answer, even if the body is too long or breaks off.
    let _ = read_into(&mut bytes, body, MAX_REFUSAL_BYTES).await;
    let status = serde_json::from_slice(&bytes)
        .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(&bytes).trim(), ""));
    let wait =
        head.headers.get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
    Err(refusal(status.with_code(head.status.as_u16()), wait))
}

/// `wait` is the time that a header has asked for. The status can ask for one too.
pub fn refusal(status: Status, wait: Option<Duration>) -> ApiServerError {
    let seconds = status.details.as_ref().map(|details| details.retry_after_seconds);
    let in_status =
        seconds.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    ApiServerError::Refused { status: status.boxed(), retry_after: wait.max(in_status) }
}

pub async fn parse<T: DeserializeOwned>(body: Body, limit: usize) -> Result<T, ApiServerError> {
    let mut bytes = Vec::new();
    read_into(&mut bytes, body, limit).await?;
    serde_json::from_slice(&bytes).map_err(|_| ApiServerError::NotUnderstood)
}

/// The changes that a watch reports. A connection that breaks off ends the watch as the server would, since the
/// next one goes on from the last whole line.
pub fn changes<T: DeserializeOwned>(
    body: Body,
) -> impl Stream<Item = Result<WatchEvent<T>, ApiServerError>> {
    let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let lines = FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_OBJECT_BYTES));
    lines.filter_map(|line| {
        ready(match line.map(|line| serde_json::from_str(&line)) {
            Ok(Ok(change)) => Some(Ok(change)),
            Ok(Err(error)) if error.is_eof() => None,
            Err(LinesCodecError::Io(error)) if error.kind() != io::ErrorKind::InvalidData => None,
            Err(LinesCodecError::MaxLineLengthExceeded) => {
                Some(Err(ApiServerError::TooLarge(MAX_OBJECT_BYTES)))
            }
            _ => Some(Err(ApiServerError::NotUnderstood)),
        })
    })
}

/// After a failure, `bytes` has what came before it.
async fn read_into(bytes: &mut Vec<u8>, body: Body, limit: usize) -> Result<(), ApiServerError> {
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.try_next().await? {
        let room = limit - bytes.len();
        bytes.extend_from_slice(&chunk[..chunk.len().min(room)]);
        if chunk.len() > room {
            return Err(ApiServerError::TooLarge(limit));
        }
    }
    Ok(())
}
