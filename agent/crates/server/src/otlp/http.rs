//! One request to a collector over OTLP/HTTP, with protobuf or with JSON.
//!
//! A redirect is not followed, since that would turn the POST into a GET, whose success would mean nothing.

use std::{
    error::Error,
    io::{self, Write},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    HeaderMap, Method, Request, Response, Uri,
    body::Incoming,
    header::{self, HeaderValue},
};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use mountscope_model::{backoff::parse_retry_after, errors::one_line};
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, ExportLogsServiceResponse,
};
use percent_encoding::percent_decode_str;
use prost::Message;
use tokio::time::{Instant, timeout};

use super::{Answer, Config, USER_AGENT, config::Compression, connector::Connector};

const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// A connection that has been idle for longer is not used again, since a firewall may have forgotten it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub enum Encoding {
    Protobuf,
    Json,
}

pub struct Http {
    client: Client<Connector, Full<Bytes>>,
    url: Uri,
    headers: HeaderMap,
    timeout: Duration,
    encoding: Encoding,
    compression: Compression,
}

impl Http {
    pub fn new(config: Config, encoding: Encoding) -> Self {
        Self {
            headers: headers(&config, encoding),
            client: Client::builder(TokioExecutor::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_timer(TokioTimer::new())
                .build(config.connector),
            url: config.url,
            timeout: config.timeout.unwrap_or(Duration::MAX),
            encoding,
            compression: config.compression,
        }
    }

    pub async fn export(&self, logs: ExportLogsServiceRequest) -> Answer {
        let mut request = match self.encode(logs) {
            Ok(body) => Request::new(Full::from(body)),
            Err(error) => {
                return Answer::Refused { why: format!("a request cannot be encoded: {error}") };
            }
        };
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.url.clone();
        *request.headers_mut() = self.headers.clone();
        let began = Instant::now();
        match timeout(self.timeout, self.client.request(request)).await {
            Ok(Ok(response)) => judge(response, self.timeout.saturating_sub(began.elapsed())).await,
            Ok(Err(error)) => {
                // The outermost error only says "client error".
                let cause = error.source().unwrap_or(&error);
                Answer::TryLater { why: one_line(cause), after: None }
            }
            Err(_) => Answer::timed_out(),
        }
    }

    fn encode(&self, logs: ExportLogsServiceRequest) -> io::Result<Vec<u8>> {
        let body = match self.encoding {
            Encoding::Protobuf => logs.encode_to_vec(),
            Encoding::Json => serde_json::to_vec(&logs)?,
        };
        if self.compression == Compression::None {
            return Ok(body);
        }
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&body)?;
        encoder.finish()
    }
}

/// The headers of every request. Those that the user has configured win, unless they describe the body.
fn headers(config: &Config, encoding: Encoding) -> HeaderMap {
    let mut headers = config.headers.clone();
    headers.entry(header::USER_AGENT).or_insert(USER_AGENT);
    headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    if let Some(credentials) = basic_authorization(&config.url) {
        headers.entry(header::AUTHORIZATION).or_insert(credentials);
    }
    let content_type = match encoding {
        Encoding::Protobuf => "application/x-protobuf",
        Encoding::Json => "application/json",
    };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    if config.compression == Compression::Gzip {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    headers
}

/// The `Authorization` header for a URL such as `https://user:password@host`.
fn basic_authorization(url: &Uri) -> Option<HeaderValue> {
    let (credentials, _) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let decoded: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
    let encoded = BASE64_STANDARD.encode(decoded);
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

async fn judge(response: Response<Incoming>, time_left: Duration) -> Answer {
    match response.status().as_u16() {
        200..300 => {
            // The collector has taken the batch, even if the rest of its answer is late or too long.
            let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect();
            let rejected = match timeout(time_left, body).await {
                Ok(Ok(body)) => rejected(&body.to_bytes()),
                _ => None,
            };
            Answer::Accepted { rejected: rejected.unwrap_or(0) }
        }
        // The specification allows a retry for these four alone.
        status @ (429 | 502 | 503 | 504) => {
            let advice = response.headers().get(header::RETRY_AFTER);
            Answer::TryLater {
                why: format!("it answered with HTTP status {status}, so it will be tried again"),
                after: advice.and_then(|value| parse_retry_after(value.to_str().ok()?)),
            }
        }
        status => Answer::Refused { why: format!("it answered with HTTP status {status}") },
    }
}

/// How many records a successful response says were rejected. The body is JSON or protobuf, and in
/// JSON the number may be written as a string.
fn rejected(body: &[u8]) -> Option<u64> {
    match serde_json::from_slice::<serde_json::Value>(body) {
        Ok(json) => {
            json["partialSuccess"]["rejectedLogRecords"].to_string().trim_matches('"').parse().ok()
        }
        Err(_) => ExportLogsServiceResponse::decode(body)
            .ok()?
            .partial_success?
            .rejected_log_records
            .try_into()
            .ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::basic_authorization;

    #[test]
    fn credentials_in_the_url_become_basic_authorization() {
        let header = |url: &str| basic_authorization(&url.parse().unwrap());
        assert_eq!(header("https://user:secret@c:4318/v1/logs").unwrap(), "Basic dXNlcjpzZWNyZXQ=");
        assert_eq!(header("https://u:p%40ss@c").unwrap(), "Basic dTpwQHNz");
        assert_eq!(header("https://user@c").unwrap(), "Basic dXNlcjo=");
        assert_eq!(header("https://c:4318/a@b"), None);
    }
}
