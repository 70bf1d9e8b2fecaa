//! One request to a collector over OTLP/HTTP, with protobuf or with JSON.

use std::{
    io::{self, Write},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, ExportLogsServiceResponse,
};
use prost::Message;
use ureq::{
    http::{HeaderMap, Uri},
    tls::TlsConfig,
};

use super::{Answer, Config, Transport, USER_AGENT};

const MOST_RESPONSE_BYTES: u64 = 1 << 20;

pub struct Http {
    agent: ureq::Agent,
    url: Uri,
    headers: HeaderMap,
    is_json: bool,
    gzip: bool,
}

impl Http {
    pub fn new(config: &Config, url: Uri, is_json: bool, tls: TlsConfig) -> Self {
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .timeout_global(config.timeout)
            // A redirect would turn the POST into a GET, whose success would mean nothing.
            .max_redirects(0)
            .user_agent(USER_AGENT)
            .tls_config(tls);
        Self {
            agent: agent.build().into(),
            url,
            headers: config.headers.clone(),
            is_json,
            gzip: config.gzip,
        }
    }

    fn encode(&self, request: &ExportLogsServiceRequest) -> io::Result<Vec<u8>> {
        let body =
            if self.is_json { serde_json::to_vec(request)? } else { request.encode_to_vec() };
        if !self.gzip {
            return Ok(body);
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&body)?;
        encoder.finish()
    }
}

impl Transport for Http {
    fn export(&mut self, request: ExportLogsServiceRequest) -> Answer {
        let body = match self.encode(&request) {
            Ok(body) => body,
            Err(error) => {
                return Answer::Refused { why: format!("a request cannot be encoded: {error}") };
            }
        };
        drop(request);
        let content_type = if self.is_json { "application/json" } else { "application/x-protobuf" };
        let mut post = self.agent.post(&self.url).content_type(content_type);
        if self.gzip {
            post = post.header("content-encoding", "gzip");
        }
        let post = self.headers.iter().fold(post, |post, (name, value)| post.header(name, value));
        let mut response = match post.send(&body) {
            Ok(response) => response,
            Err(error) => return Answer::TryLater { why: error.to_string(), after: None },
        };
        match response.status().as_u16() {
            200..300 => {
                let body =
                    response.body_mut().with_config().limit(MOST_RESPONSE_BYTES).read_to_vec();
                Answer::Accepted { rejected: rejected(&body.unwrap_or_default()).unwrap_or(0) }
            }
            // The specification allows a retry for these four alone.
            status @ (429 | 502 | 503 | 504) => Answer::TryLater {
                why: format!("it answered with HTTP status {status}, so it will be tried again"),
                after: response
                    .headers()
                    .get("retry-after")
                    .and_then(|value| retry_after(value.to_str().ok()?)),
            },
            status => Answer::Refused { why: format!("it answered with HTTP status {status}") },
        }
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

/// Parses a `Retry-After` header, which holds either a number of seconds or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let until = |date: jiff::Timestamp| {
        Duration::try_from(date.duration_since(jiff::Timestamp::now())).unwrap_or_default()
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(|| {
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok().map(until)
    })
}
