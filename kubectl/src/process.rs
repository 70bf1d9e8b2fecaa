//! Runs a program within a time limit, and reads its output as it comes.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::{Command, ExitStatus, Stdio},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

/// Of a longer stderr, this much of the end is kept.
const MAX_STDERR_BYTES: usize = 16 << 10;
/// The standard library cannot wait for a child with a time limit.
const EXIT_POLL_PERIOD: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Limits {
    pub time: Duration,
    pub stdout_bytes: u64,
    /// A program that still runs after this long may be waiting for a person, so its stderr is then shown.
    pub prompts_after: Option<Duration>,
}

pub struct Finished<T> {
    pub status: ExitStatus,
    pub stdout: T,
    pub stderr: String,
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has not finished in time")]
    TimedOut,
    #[error("it has printed too much")]
    TooLarge,
}

enum Output<T> {
    /// This is `None` if stdout is over its limit.
    Stdout(Option<T>),
    Stderr(Vec<u8>),
}

/// `read` gets the program's stdout. A program that passes a limit is killed.
pub fn run<T: Send + 'static>(
    command: &mut Command,
    limits: Limits,
    read: impl FnOnce(&mut dyn BufRead) -> T + Send + 'static,
) -> Result<Finished<T>, RunError> {
    let stdin = if limits.prompts_after.is_some() { Stdio::inherit() } else { Stdio::null() };
    let mut child = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let began = Instant::now();
    let finished = (|| {
        // Nobody joins these threads, since a child of the program may keep the pipes open for ever.
        let (sender, outputs) = mpsc::channel();
        if let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) {
            let other = sender.clone();
            thread::Builder::new().spawn(move || forward_stderr(stderr, &other))?;
            thread::Builder::new()
                .spawn(move || sender.send(Output::Stdout(read_within(stdout, limits, read))))?;
        }
        let mut stdout = None;
        let mut stderr = Vec::new();
        let mut unshown = 0;
        loop {
            let elapsed = began.elapsed();
            let until_prompt = limits.prompts_after.map(|delay| delay.saturating_sub(elapsed));
            if until_prompt == Some(Duration::ZERO) {
                let _ = io::stderr().write_all(&stderr[stderr.len().saturating_sub(unshown)..]);
                unshown = 0;
            }
            stderr.drain(..stderr.len().saturating_sub(MAX_STDERR_BYTES));
            let left = limits.time.checked_sub(elapsed).ok_or(RunError::TimedOut)?;
            let wait = until_prompt.filter(|wait| !wait.is_zero()).unwrap_or(left).min(left);
            match outputs.recv_timeout(wait) {
                Ok(Output::Stdout(read)) => stdout = Some(read.ok_or(RunError::TooLarge)?),
                Ok(Output::Stderr(bytes)) => {
                    unshown += bytes.len();
                    stderr.extend(bytes);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => match child.try_wait()? {
                    None => thread::sleep(EXIT_POLL_PERIOD),
                    Some(status) => {
                        let stdout = stdout.ok_or(io::Error::other("its output was not read"))?;
                        let stderr = String::from_utf8_lossy(&stderr).into_owned();
                        return Ok(Finished { status, stdout, stderr });
                    }
                },
            }
        }
    })();
    if finished.is_err() {
        let _ = child.kill().and_then(|()| child.wait());
    }
    finished
}

fn read_within<T>(
    stdout: impl Read,
    limits: Limits,
    read: impl FnOnce(&mut dyn BufRead) -> T,
) -> Option<T> {
    let mut stdout = BufReader::new(stdout.take(limits.stdout_bytes.saturating_add(1)));
    let value = read(&mut stdout);
    // A program whose pipe was closed early would fail for that reason, and hide its own.
    let _ = io::copy(&mut stdout, &mut io::sink());
    (stdout.get_ref().limit() > 0).then_some(value)
}

fn forward_stderr<T>(mut stderr: impl Read, sender: &Sender<Output<T>>) {
    let mut block = [0; 4096];
    while let Ok(length @ 1..) = stderr.read(&mut block) {
        if sender.send(Output::Stderr(block[..length].to_vec())).is_err() {
            return;
        }
    }
}
