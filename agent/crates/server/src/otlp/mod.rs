//! Sends the stream as OTLP logs, from a thread of its own. While the collector is down,
//! events wait in the sink's queue, and what does not fit there is counted as lost.

mod config;
mod connector;
mod grpc;
mod http;
mod proxy;
mod records;
mod tls;
mod variables;

use std::{io, sync::Arc, thread, time::Duration};

pub use config::Settings;
use hyper::header::HeaderValue;
use mountscope_engine::sinks::{Queue, Queued};
use mountscope_model::{backoff::Backoff, event::Origin};
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest, resource::v1::Resource,
};
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

use self::{
    config::{Config, Protocol},
    grpc::Grpc,
    http::{Encoding, Http},
};

pub const QUEUE_BYTES: usize = 16 << 20;
/// The size of a batch in the queue. Its request stays well below the 4 MiB that collectors accept, and building
/// that takes several times this much memory.
const BATCH_BYTES: usize = 128 * 1024;
/// The pause after a batch that was not full, in which events gather for the next one.
const BETWEEN_BATCHES: Duration = Duration::from_millis(200);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
const USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("mountscope/", env!("CARGO_PKG_VERSION")));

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

impl Answer {
    fn timed_out() -> Self {
        Self::TryLater { why: "it did not answer in time".to_owned(), after: None }
    }
}

enum Transport {
    Http(Box<Http>),
    Grpc(Box<Grpc>),
}

impl Transport {
    fn new(config: Config) -> io::Result<Self> {
        Ok(match config.protocol {
            Protocol::Protobuf => Self::Http(Http::new(config, Encoding::Protobuf).into()),
            Protocol::Json => Self::Http(Http::new(config, Encoding::Json).into()),
            Protocol::Grpc => Self::Grpc(Grpc::new(config)?.into()),
        })
    }

    async fn export(&mut self, logs: ExportLogsServiceRequest) -> Answer {
        match self {
            Self::Http(http) => http.export(logs).await,
            Self::Grpc(grpc) => grpc.export(logs).await,
        }
    }
}

struct Exporter {
    transport: Transport,
    resource: Resource,
    backoff: Backoff,
    progress: watch::Sender<Progress>,
}

/// Starts the thread. The receiver resolves when the stream has ended and everything is sent.
pub fn spawn(
    config: Config,
    origin: &Origin,
    queue: Arc<Queue>,
    progress: watch::Sender<Progress>,
) -> io::Result<oneshot::Receiver<()>> {
    let resource = records::resource(origin, &config.resource);
    let transport = Transport::new(config)?;
    let mut exporter = Exporter { transport, resource, backoff: BACKOFF, progress };
    let (done, finished) = oneshot::channel();
    thread::Builder::new().name("otlp".to_owned()).spawn(move || {
        // With a runtime of its own, TLS and compression cost the event loop nothing. That runtime also
        // runs between requests, so it notices when the collector closes an idle connection.
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                runtime.block_on(exporter.run(&queue));
                // Dropping the runtime would wait for a name lookup that hangs.
                runtime.shutdown_background();
            }
            Err(error) => exporter.report_failure(&format!("the exporter cannot start: {error}")),
        }
        let _ = done.send(());
    })?;
    Ok(finished)
}

impl Exporter {
    async fn run(&mut self, queue: &Queue) {
        while let Some(batch) = queue.next(BATCH_BYTES).await {
            self.deliver(&batch, queue).await;
            if batch.iter().map(|queued| queued.line.len()).sum::<usize>() < BATCH_BYTES {
                sleep(BETWEEN_BATCHES).await;
            }
        }
    }

    /// Sends a batch, and retries until the collector accepts it or refuses it for good.
    async fn deliver(&mut self, batch: &[Queued], queue: &Queue) {
        loop {
            let request =
                records::request(&self.resource, batch.iter().map(|queued| &*queued.line));
            match self.transport.export(request).await {
                Answer::Accepted { rejected } => {
                    if rejected > 0 {
                        queue.give_up_on_some(batch, rejected);
                    }
                    self.report(Ok(()));
                    if self.backoff.failures() > 0 {
                        self.backoff.reset();
                        tracing::info!("the OTLP collector is accepting events again");
                    }
                    return;
                }
                Answer::Refused { why } => {
                    queue.give_up_on(batch);
                    return self.pause(&format!("{why}, so a batch is lost"), None).await;
                }
                Answer::TryLater { why, after } => self.pause(&why, after).await,
            }
        }
    }

    /// Says whether this outcome differs from the one before.
    fn report(&self, outcome: Result<(), String>) -> bool {
        self.progress.send_if_modified(|latest| latest.replace(outcome) != *latest)
    }

    /// Shows a failure in `status`, and logs it unless it is a repeat.
    fn report_failure(&self, why: &str) {
        let why = mountscope_model::secrets::scrub(why.as_bytes(), b"", &[]);
        if self.report(Err(why.clone())) {
            tracing::warn!("cannot send events to the OTLP collector: {why}");
        }
    }

    /// Reports a failure, and sleeps for the backoff, or longer if the collector has asked for that.
    async fn pause(&mut self, why: &str, retry_after: Option<Duration>) {
        self.report_failure(why);
        sleep(self.backoff.next_delay_at_least(retry_after)).await;
    }
}
