//! Starts the sinks that write the stream out of the daemon, which are stdout and OTLP, and waits for
//! them at the end.

use std::time::Duration;

use anyhow::Result;
use mountscope_engine::{
    Handle,
    sinks::{Filter, Hub, stdout},
};
use mountscope_model::{errors::one_line, event::CallFilter};
use mountscope_sys::outputs::Output;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout_at},
};

use crate::otlp;

pub struct Sinks {
    /// Each sink's reader as the log calls it, and what resolves once it has been given everything.
    writers: Vec<(&'static str, oneshot::Receiver<()>)>,
    /// Why OTLP was asked for and is not used.
    otlp_failure: Option<String>,
    otlp_progress: watch::Receiver<otlp::Progress>,
}

impl Sinks {
    pub fn start(
        hub: &mut Hub,
        calls: CallFilter,
        otlp: otlp::Settings,
        output: Output,
    ) -> Result<Self> {
        let written =
            stdout::spawn(hub.add_sink("stdout", Filter::new(calls), stdout::QUEUE_BYTES), output)?;
        let mut writers = vec![("stdout", written)];
        otlp.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let export = otlp.export.transpose();
        let otlp_failure = export.as_ref().err().map(|error| one_line(error));
        let (progress_sender, otlp_progress) = watch::channel(None);
        if let Ok(Some(export)) = export {
            let queue = hub.add_sink("otlp", Filter::new(calls), otlp::QUEUE_BYTES);
            let written = otlp::spawn(export, &hub.origin, queue, progress_sender)?;
            writers.push(("the OTLP collector", written));
        }
        Ok(Self { writers, otlp_failure, otlp_progress })
    }

    /// Keeps the feature `otlp` in step with what the collector answers.
    pub fn show_in_status(&mut self, engine: &Handle) {
        if let Some(reason) = self.otlp_failure.take() {
            tracing::warn!("no events are sent to an OTLP collector: {reason}");
            engine.features().off("otlp", reason, "correct that variable, and restart the daemon");
        }
        let mut progress = self.otlp_progress.clone();
        let engine = engine.clone();
        tokio::spawn(async move {
            while progress.changed().await.is_ok() {
                let latest = progress.borrow_and_update().clone();
                match latest {
                    Some(Ok(())) => engine.features().on("otlp"),
                    Some(Err(why)) => engine.features().off(
                        "otlp",
                        format!("the collector does not take events: {why}"),
                        "check the collector; the daemon keeps trying",
                    ),
                    None => {}
                }
            }
        });
    }

    /// Waits until the last events have been written, but no longer than `timeout`.
    pub async fn flush(self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        for (reader, written) in self.writers {
            if timeout_at(deadline, written).await.is_err() {
                tracing::warn!("{reader} is blocked, so the last events are lost");
            }
        }
    }
}
