//! Sends the stream as OTLP logs, from a thread of its own. While the collector is down,
//! events wait in the sink's queue, and what does not fit there is counted as lost.

mod config;
mod grpc;
mod http;
mod records;
mod tls;
mod variables;

use std::{io, sync::Arc, thread, time::Duration};

pub use config::Settings;
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest, resource::v1::Resource,
};
use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
};

use self::config::{Config, Route};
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
const USER_AGENT: &str = concat!("mountscope/", env!("CARGO_PKG_VERSION"));

/// How the latest request has ended: `Err` has the reason. This is `None` until one has.
pub type Progress = Option<Result<(), String>>;

/// The outcome of one request to the collector.
enum Answer {
    /// The collector took all but `rejected` records. OTLP forbids sending those again.
    Accepted { rejected: u64 },
    /// The same batch is to be sent again, no sooner than `after` if the collector named a time.
    TryLater { why: String, after: Option<Duration> },
    /// The batch is lost, because OTLP forbids a retry after this answer.
    Refused { why: String },
}

/// One of OTLP's protocols.
trait Transport: Send {
    /// Sends one request, and blocks until its outcome is known.
    fn export(&mut self, request: ExportLogsServiceRequest) -> Answer;
}

struct Exporter {
    transport: Box<dyn Transport>,
    resource: Resource,
    /// How many requests have failed in a row.
    failures: u32,
    progress: watch::Sender<Progress>,
}

/// Starts the thread. The receiver resolves when the stream has ended and everything is sent.
pub fn spawn(
    config: Config,
    origin: &Origin,
    queue: Arc<Queue<Numbered>>,
    progress: watch::Sender<Progress>,
) -> io::Result<oneshot::Receiver<()>> {
    let mut exporter = Exporter {
        transport: match &config.route {
            Route::Http { url, is_json, tls } => {
                Box::new(http::Http::new(&config, url.clone(), *is_json, tls.clone()))
            }
            Route::Grpc(endpoint) => Box::new(grpc::Grpc::new(&config, (**endpoint).clone())?),
        },
        resource: records::resource(origin, &config.resource),
        failures: 0,
        progress,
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
        loop {
            let request = records::request(&self.resource, batch.iter().map(|queued| &queued.item));
            match self.transport.export(request) {
                Answer::Accepted { rejected } => {
                    if rejected > 0 {
                        queue.give_up_on_some(batch, rejected);
                    }
                    self.report(Ok(()));
                    if std::mem::take(&mut self.failures) > 0 {
                        tracing::info!("the OTLP collector is accepting events again");
                    }
                    return;
                }
                Answer::Refused { why } => {
                    queue.give_up_on(batch);
                    return self.pause(&format!("{why}, so a batch is lost"), None);
                }
                Answer::TryLater { why, after } => self.pause(&why, after),
            }
        }
    }

    /// Says whether this outcome is news.
    fn report(&self, outcome: Result<(), String>) -> bool {
        self.progress.send_if_modified(|latest| latest.replace(outcome) != *latest)
    }

    /// Logs a failure, and sleeps for as long as the collector `asked`, or else for a backoff.
    fn pause(&mut self, why: &str, asked: Option<Duration>) {
        let why = crate::secrets::scrub(why.as_bytes(), &[]);
        if self.report(Err(why.clone())) {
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
}
