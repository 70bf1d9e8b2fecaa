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

use super::{
    item::Numbered,
    queue::{Queue, Queued},
};
use crate::event::Origin;

pub const QUEUE_BYTES: usize = 16 << 20;
/// The size of a batch in the queue. Its request stays well below the 4 MiB that collectors accept.
const BATCH_BYTES: usize = 512 * 1024;
/// The pause after a batch that was not full, in which events gather for the next one.
const BETWEEN_BATCHES: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);
const MOST_RESPONSE_BYTES: u64 = 1 << 20;

/// The outcome of one request to the collector.
enum Answer {
    /// The collector took all but `rejected` records. OTLP forbids sending those again.
    Accepted { rejected: u64 },
    /// The same batch is to be sent again, no sooner than `after` if the collector named a time.
    TryLater { why: String, after: Option<Duration> },
    /// The batch is lost, because OTLP forbids a retry after this status.
    Refused { status: u16 },
}

struct Exporter {
    config: Config,
    agent: ureq::Agent,
    resource: Resource,
    /// How many requests have failed in a row.
    failures: u32,
    /// The reason for failure that was logged last, so that the log does not repeat it.
    logged: String,
}

/// Starts the thread. The receiver resolves when the stream has ended and everything is sent.
pub fn spawn(
    config: Config,
    origin: &Origin,
    queue: Arc<Queue<Numbered>>,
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
        while let Some(batch) = runtime.block_on(queue.next(BATCH_BYTES)) {
            exporter.deliver(&batch, &queue);
            if batch.iter().map(|event| event.bytes).sum::<usize>() < BATCH_BYTES {
                thread::sleep(BETWEEN_BATCHES);
            }
        }
        let _ = done.send(());
    })?;
    Ok(finished)
}

impl Exporter {
    /// Sends a batch, and retries until the collector accepts it or refuses it for good.
    fn deliver(&mut self, batch: &[Queued<Numbered>], queue: &Queue<Numbered>) {
        let Ok(body) = self.encode(batch) else { return queue.give_up_on(batch) };
        loop {
            match self.post(&body) {
                Answer::Accepted { rejected } => {
                    if rejected > 0 {
                        queue.give_up_on_some(batch, rejected);
                    }
                    if std::mem::take(&mut self.failures) > 0 {
                        tracing::info!("the OTLP collector is accepting events again");
                    }
                    return;
                }
                Answer::Refused { status } => {
                    queue.give_up_on(batch);
                    let why = format!("it answered with HTTP status {status}, so a batch is lost");
                    return self.pause(&why, None);
                }
                Answer::TryLater { why, after } => self.pause(&why, after),
            }
        }
    }

    /// Logs a failure, and sleeps for as long as the collector `asked`, or else for a backoff.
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

    fn encode(&self, batch: &[Queued<Numbered>]) -> io::Result<Vec<u8>> {
        let request = records::request(&self.resource, batch.iter().map(|queued| &queued.item));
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
                why: format!("it answered with HTTP status {status}, so it will be tried again"),
                after: response
                    .headers()
                    .get("retry-after")
                    .and_then(|value| retry_after(value.to_str().ok()?)),
            },
            status => Answer::Refused { status },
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
