//! The daemon's own log. A thread writes it, so that a blocked stderr cannot stop the loop.

use std::{
    io::{self, Write},
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

const QUEUED_LINES: usize = 1024;

static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Message {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct Log(SyncSender<Message>);

impl Log {
    pub fn start(level: LevelFilter) -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(QUEUED_LINES);
        thread::Builder::new().name("log".to_owned()).spawn(move || {
            for message in messages {
                if let dropped @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
                    let _ = writeln!(io::stderr(), "{dropped} lines of this log were dropped");
                }
                match message {
                    Message::Line(line) => drop(io::stderr().write_all(&line)),
                    Message::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        let (log, writer) = (Self(sender.clone()), Self(sender));
        // At debug, aya narrates every relocation, and the HTTP client would show its credentials.
        let targets = Targets::new().with_default(level).with_targets(
            ["aya", "ureq", "rustls"].map(|name| (name, level.min(LevelFilter::INFO))),
        );
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_target(false)
            .with_writer(move || writer.clone())
            .finish()
            .with(targets)
            .init();
        Ok(log)
    }

    pub fn flush(&self, patience: Duration) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.try_send(Message::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(patience);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Message::Line(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
