//! The daemon's own log, on stderr.
//!
//! Lines go through a bounded queue to a thread of `tracing-appender`, so that a blocked stderr
//! cannot stop the event loop. Lines that do not fit are dropped, and the log says how many as soon
//! as stderr takes data again.

use std::{
    io::{self, Write},
    sync::{
        Arc, OnceLock,
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

const QUEUED_LINES: usize = 1024;

pub struct Log {
    queue: NonBlocking,
    flushed: Receiver<()>,
}

impl Log {
    /// Starts the log's thread, and sends it all that `tracing` logs at `level` or above.
    pub fn start(level: LevelFilter, stderr: impl Write + Send + 'static) -> io::Result<Self> {
        let log = Self::writing_to(stderr);
        // At debug level, aya logs every relocation, and the HTTP clients would log their credentials.
        let quiet = ["aya", "rustls", "h2", "hyper", "tonic", "tower"];
        let targets = Targets::new()
            .with_default(level)
            .with_targets(quiet.map(|name| (name, level.min(LevelFilter::INFO))))
            // It logs the whole of an answer that it cannot parse, and a pod's environment holds secrets.
            .with_target("kube", LevelFilter::OFF);
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_target(false)
            .with_writer(log.queue.clone())
            .finish()
            .with(targets)
            .try_init()
            .map_err(io::Error::other)?;
        Ok(log)
    }

    fn writing_to(out: impl Write + Send + 'static) -> Self {
        let dropped = Arc::new(OnceLock::new());
        let (on_flush, flushed) = mpsc::channel();
        let (queue, guard) = NonBlockingBuilder::default()
            .lossy(true)
            .buffered_lines_limit(QUEUED_LINES)
            .thread_name("log")
            .finish(Output { out, dropped: dropped.clone(), reported: 0, on_flush });
        dropped.get_or_init(|| queue.error_counter());
        // Dropping the guard is the crate's way to flush. But if the queue is full, that prints a
        // complaint to stdout, which would corrupt the event stream and could block for ever.
        std::mem::forget(guard);
        Self { queue, flushed }
    }

    /// Waits until the lines that are queued have been written, but no longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let _ = self.queue.clone().write(FLUSH_REQUEST);
        let _ = self.flushed.recv_timeout(timeout);
    }
}

/// [`Log::flush`] queues this in place of a line. No real line is empty.
const FLUSH_REQUEST: &[u8] = b"";

/// What the log's thread writes each line to.
struct Output<W> {
    out: W,
    /// The queue's count of dropped lines. It is set late, because the queue is made from `Output`.
    dropped: Arc<OnceLock<ErrorCounter>>,
    /// How many of the dropped lines the log has told of.
    reported: usize,
    on_flush: Sender<()>,
}

impl<W: Write> Write for Output<W> {
    fn write_all(&mut self, line: &[u8]) -> io::Result<()> {
        let dropped = self.dropped.get().map_or(0, ErrorCounter::dropped_lines);
        if let new @ 1.. = dropped - std::mem::replace(&mut self.reported, dropped) {
            let why = "because stderr did not take them in time";
            writeln!(self.out, "{new} lines of this log were dropped, {why}")?;
        }
        if line == FLUSH_REQUEST {
            self.out.flush()?;
            let _ = self.on_flush.send(());
        }
        self.out.write_all(line)
    }

    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{self, BufRead, BufReader, Write},
        time::Duration,
    };

    use super::{Log, QUEUED_LINES};

    #[test]
    fn a_blocked_log_holds_up_nobody_and_accounts_for_every_line() {
        let (reader, writer) = io::pipe().unwrap();
        let mut log = Log::writing_to(writer);
        let line = "x".repeat(4095) + "\n";
        let lines = 3 * QUEUED_LINES;
        (0..lines).for_each(|_| log.queue.write_all(line.as_bytes()).unwrap());
        let dropped = log.queue.error_counter().dropped_lines();
        assert!(dropped > 0);

        let mut reader = BufReader::new(reader).lines();
        let mut written = 0;
        let mut reported = 0;
        while written + reported < lines {
            match reader.next().unwrap().unwrap().split_once(" lines of this log were dropped") {
                Some((count, _)) => reported += count.parse::<usize>().unwrap(),
                None => written += 1,
            }
        }
        assert_eq!(reported, dropped);

        (0..lines).for_each(|_| log.queue.write_all(line.as_bytes()).unwrap());
        log.flush(Duration::from_millis(10));
    }

    #[test]
    fn a_flush_waits_for_the_lines_before_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut log = Log::writing_to(file.reopen().unwrap());
        (0..100).for_each(|_| log.queue.write_all(b"line\n").unwrap());
        log.flush(Duration::from_secs(60));
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), "line\n".repeat(100));
    }
}
