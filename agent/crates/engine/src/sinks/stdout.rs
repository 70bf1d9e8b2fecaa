//! Writes the event stream to standard output. It has a thread of its own, because a write blocks
//! for as long as the reader does not read.

use std::{io, sync::Arc, thread, time::Duration};

use mountscope_sys::outputs::Output;
use tokio::{runtime::Handle, sync::oneshot};

use super::{Queue, concatenate};

pub const QUEUE_BYTES: usize = 16 << 20;
const BATCH_BYTES: usize = 64 * 1024;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);

/// Starts the thread. The receiver resolves when the stream has ended and everything is written.
pub fn spawn(queue: Arc<Queue>, mut stdout: Output) -> io::Result<oneshot::Receiver<()>> {
    let (done, finished) = oneshot::channel();
    let runtime = Handle::current();
    thread::Builder::new().name("stdout".to_owned()).spawn(move || {
        let mut failing = false;
        let mut mid_line = false;
        while let Some(lines) = runtime.block_on(queue.next(BATCH_BYTES)) {
            let mut batch = concatenate(&lines);
            // A full disk can cut a line short. The next one must not be glued to it.
            if mid_line {
                batch.insert(0, b'\n');
            }
            let (written, result) = stdout.write_counted(&batch);
            if let Err(errno) = result {
                if !failing {
                    tracing::error!(
                        "cannot write events to stdout, so they are being dropped: {}",
                        errno.desc()
                    );
                }
                let newlines = batch[..written].iter().filter(|byte| **byte == b'\n').count();
                queue.give_up_on(&lines[newlines.saturating_sub(mid_line.into())..]);
                thread::sleep(PAUSE_AFTER_ERROR);
                queue.give_up_on(&queue.take(usize::MAX));
            }
            mid_line = batch[..written].last().map_or(mid_line, |last| *last != b'\n');
            failing = result.is_err();
        }
        let _ = done.send(());
    })?;
    Ok(finished)
}
