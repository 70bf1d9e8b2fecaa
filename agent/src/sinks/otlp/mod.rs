//! Sends the stream as OTLP/HTTP logs, from a thread of its own. While the collector is down,
//! events wait in the sink's queue, and what does not fit there is counted as lost.

mod config;
mod records;

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

pub use config::Config;
use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceResponse, resource::v1::Resource,
};
use prost::Message;
use tokio::{runtime::Handle, sync::oneshot};

use super::{Line, Queue};
use crate::event::Origin;

pub const QUEUE_BYTES: usize = 16 << 20;
/// Well below the 4 MiB that collectors take.
const BATCH_BYTES: usize = 512 * 1024;
/// Lets the next batch gather.
const BETWEEN_BATCHES: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);
const MOST_RESPONSE_BYTES: u64 = 1 << 20;

enum Answer {
    /// All but this many records were taken. The rest must not be sent again.
    Accepted {
        rejected: u64,
    },
    TryLater {
        why: String,
        after: Option<Duration>,
    },
    Refused {
        status: u16,
    },
}

struct Exporter {
    config: Config,
    agent: ureq::Agent,
    resource: Resource,
    /// In a row.
    failures: u32,
    /// The reason that was logged last.
    logged: String,
}

/// The receiver resolves when the stream has ended and everything is sent.
pub fn spawn(
    config: Config,
    origin: &Origin,
    queue: Arc<Queue>,
) -> io::Result<oneshot::Receiver<()>> {
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .timeout_global(Some(config.timeout))
        // A redirect would turn the POST into a GET, whose success would mean nothing.
        .max_redirects(0)
        .user_agent(concat!("mountscope/", env!("CARGO_PKG_VERSION")))
        .tls_config(config.tls.clone());
    let mut exporter = Exporter {
        agent: agent.build().into(),
        resource: records::resource(origin, &config.resource),
        config,
        failures: 0,
        logged: String::new(),
    };
    let ((done, finished), runtime) = (oneshot::channel(), Handle::current());
    thread::Builder::new().name("otlp".to_owned()).spawn(move || {
        while let Some(lines) = runtime.block_on(queue.next(BATCH_BYTES)) {
            exporter.deliver(&lines, &queue);
            if lines.iter().map(|line| line.json.len()).sum::<usize>() < BATCH_BYTES {
                thread::sleep(BETWEEN_BATCHES);
            }
        }
        let _ = done.send(());
    })?;
    Ok(finished)
}

impl Exporter {
    fn deliver(&mut self, lines: &[Line], queue: &Queue) {
        let Ok(body) = self.encode(lines) else { return queue.give_up_on(lines) };
        loop {
            match self.post(&body) {
                Answer::Accepted { rejected } => {
                    if rejected > 0 {
                        queue.give_up_on_some(lines, rejected);
                    }
                    if std::mem::take(&mut self.failures) > 0 {
                        tracing::info!("the OTLP collector takes events again");
                    }
                    return;
                }
                Answer::Refused { status } => {
                    queue.give_up_on(lines);
                    return self.pause(&format!("it refused a batch with status {status}"), None);
                }
                Answer::TryLater { why, after } => self.pause(&why, after),
            }
        }
    }

    fn pause(&mut self, why: &str, asked: Option<Duration>) {
        if self.failures == 0 || self.logged != why {
            self.logged = why.to_owned();
            tracing::warn!("cannot send events to the OTLP collector: {why}");
        }
        let backoff = (FIRST_PAUSE * (1 << self.failures.min(8)))
            .min(LONGEST_PAUSE)
            .mul_f64(1.0 - fastrand::f64() / 4.0);
        self.failures = self.failures.saturating_add(1);
        thread::sleep(
            asked.map_or(backoff, |asked| asked.clamp(BETWEEN_BATCHES, LONGEST_RETRY_AFTER)),
        );
    }

    fn encode(&self, lines: &[Line]) -> io::Result<Vec<u8>> {
        let request = records::request(&self.resource, lines);
        let body =
            if self.config.json { serde_json::to_vec(&request)? } else { request.encode_to_vec() };
        if !self.config.gzip {
            return Ok(body);
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&body)?;
        encoder.finish()
    }

    fn post(&self, body: &[u8]) -> Answer {
        let mut request = self.agent.post(&self.config.url).content_type(if self.config.json {
            "application/json"
        } else {
            "application/x-protobuf"
        });
        if self.config.gzip {
            request = request.header("content-encoding", "gzip");
        }
        let mut response = match self
            .config
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(name, value))
            .send(body)
        {
            Ok(response) => response,
            Err(error) => {
                return Answer::TryLater {
                    why: crate::secrets::scrub(error.to_string().as_bytes(), &[]),
                    after: None,
                };
            }
        };
        match response.status().as_u16() {
            200..300 => Answer::Accepted {
                rejected: rejected(
                    &response
                        .body_mut()
                        .with_config()
                        .limit(MOST_RESPONSE_BYTES)
                        .read_to_vec()
                        .unwrap_or_default(),
                )
                .unwrap_or(0),
            },
            // The specification allows a retry for these four alone.
            status @ (429 | 502 | 503 | 504) => Answer::TryLater {
                why: format!("it answered with status {status}"),
                after: response
                    .headers()
                    .get("retry-after")
                    .and_then(|value| retry_after(value.to_str().ok()?)),
            },
            status => Answer::Refused { status },
        }
    }
}

/// In JSON, a 64-bit number may be a string.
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

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let until = |date: jiff::Timestamp| {
        Duration::try_from(date.duration_since(jiff::Timestamp::now())).unwrap_or_default()
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(|| {
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok().map(until)
    })
}
