//! Receives live events for `trace`, `profile` and `top`. They come from the daemon, or from an
//! engine inside this process. The recording ends at a signal, at a deadline, or when the command
//! that is being traced exits.

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use mountscope_model::{
    answers::Status,
    event::{CallFilter, CallSource, Time},
    requests::StreamRequest,
};
use mountscope_profile::{Action, Joiner, Record};
use mountscope_terminal::output::{self, Format};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    signal::unix::{self, SignalKind},
    sync::oneshot,
    time::{Instant, Interval, MissedTickBehavior, interval, sleep_until, timeout},
};

use super::{
    Client,
    backend::{Backend, Needs, start_locally},
};

/// How long the traced command gets to exit after a signal. If it is stuck in a mount, it may never
/// exit.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long to wait for each batch of the remaining events once the recording has ended.
const LAST_EVENTS_TIMEOUT: Duration = Duration::from_secs(20);
/// A mount that takes several calls (`fsopen`, `fsconfig` and so on) counts as abandoned when its
/// latest call was this long ago, and its process has no call in flight.
const IDLE_NS: i64 = 3_000_000_000;

/// What [`Live::next`] has waited for.
pub enum Step {
    /// Events have arrived, as one or more complete lines of JSON.
    Lines(Vec<u8>),
    /// Another second has passed.
    Tick,
    /// The recording has ended. [`Live::rest`] gives the events that are still to come.
    Over,
}

/// Whose calls are recorded.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Traced {
    Node,
    /// The same, with the findings of every container kept current even if no daemon runs.
    NodeWithFindings,
    /// The command that this process runs, and that command's descendants.
    Command,
}

pub struct Live {
    pub backend: Backend,
    /// The daemon's status when the recording began.
    pub status: Status,
    /// Whether the daemon stopped sending events before the recording was complete.
    pub daemon_left: bool,
    events: BoxStream<'static, Bytes>,
    /// Dropping this tells the daemon to end the stream, after the events that it has so far.
    keep_open: Option<oneshot::Sender<()>>,
    unfinished_line: Vec<u8>,
    interrupts: unix::Signal,
    terminations: unix::Signal,
    ticks: Interval,
    deadline: Option<Instant>,
    child: Option<Child>,
    exit_code: u8,
}

impl Live {
    /// Subscribes to the calls. `wanted` says what else the stream is to have or to leave out.
    pub async fn start(daemon: &Client, traced: Traced, wanted: StreamRequest) -> Result<Self> {
        let interrupts = unix::signal(SignalKind::interrupt())?;
        let terminations = unix::signal(SignalKind::terminate())?;
        let backend = if traced == Traced::Command {
            Backend::Local(start_locally(Needs::CallsOfDescendants).await?)
        } else if traces_calls(daemon).await? {
            Backend::Daemon(daemon.clone())
        } else {
            Backend::Local(
                start_locally(if traced == Traced::Node {
                    Needs::Calls
                } else {
                    Needs::CallsAndFindings
                })
                .await?,
            )
        };
        let status = backend.status().await?;
        let calls = Some(CallFilter::All);
        let descendants_only = traced == Traced::Command;
        let request = StreamRequest { calls, descendants_only, ..wanted };
        let (events, keep_open) = backend.subscribe(request).await?;
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            backend,
            status,
            daemon_left: false,
            events: events.fuse().boxed(),
            keep_open: Some(keep_open),
            unfinished_line: Vec::new(),
            interrupts,
            terminations,
            ticks,
            deadline: None,
            child: None,
            exit_code: 0,
        })
    }

    /// Says where the events come from, such as "on node1 through the daemon", for a heading.
    pub fn describe(&self) -> String {
        let way = if self.backend.engine().is_some() { "without a" } else { "through the" };
        format!("on {} {way} daemon", self.status.node)
    }

    pub fn end_after(&mut self, period: Option<Duration>) {
        self.deadline = period.map(|period| Instant::now() + period);
    }

    /// Starts the command to trace, if `words` names one. If it cannot be started, this prints why
    /// and returns the exit code that a shell would give.
    pub fn spawn(&mut self, words: &[OsString], format: Format) -> Result<(), ExitCode> {
        let Some((program, arguments)) = words.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        // The command's own output would corrupt the JSON.
        if format == Format::Json {
            command.stdout(io::stderr());
        }
        self.child = Some(command.args(arguments).spawn().map_err(|error| {
            output::warn(format_args!("cannot run {}: {error}", program.display()));
            ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        })?);
        Ok(())
    }

    /// Waits for the next thing that happens. It is cancel safe: dropping the future loses no
    /// event.
    pub async fn next(&mut self) -> Result<Step> {
        loop {
            let signal = tokio::select! {
                biased;
                _ = self.interrupts.recv() => Signal::SIGINT,
                _ = self.terminations.recv() => Signal::SIGTERM,
                status = exit_of(&mut self.child) => {
                    self.exit_code = code_of(status?);
                    return Ok(Step::Over);
                }
                () = passing_of(self.deadline) => return Ok(Step::Over),
                _ = self.ticks.tick() => return Ok(Step::Tick),
                lines = read(&mut self.events, &mut self.unfinished_line) => {
                    self.daemon_left = lines.is_none();
                    return Ok(lines.map_or(Step::Over, Step::Lines));
                }
            };
            self.handle_signal(signal);
        }
    }

    /// Ends the recording. If a command is running, it is passed the signal and gets [`GRACE_PERIOD`]
    /// to exit first.
    fn handle_signal(&mut self, signal: Signal) {
        let Some(pid) = self.child.as_ref().and_then(Child::id) else {
            self.deadline = Some(Instant::now());
            return;
        };
        // A terminal sends its Ctrl-C to the command too.
        if signal != Signal::SIGINT || !is_in_foreground() {
            let _ = kill(Pid::from_raw(pid as i32), signal);
        }
        self.exit_code = 128 + signal as u8;
        self.deadline.get_or_insert_with(|| Instant::now() + GRACE_PERIOD);
    }

    /// Prints from another thread, so that a stalled reader holds up neither signals nor the engine.
    pub async fn print(&mut self, text: Vec<u8>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let mut written = tokio::task::spawn_blocking(move || output::print(text));
        let signal = tokio::select! {
            result = &mut written => return result?,
            _ = self.interrupts.recv() => Signal::SIGINT,
            _ = self.terminations.recv() => Signal::SIGTERM,
        };
        self.handle_signal(signal);
        timeout(GRACE_PERIOD, written)
            .await
            .map_err(|_| anyhow::anyhow!("stopped while stdout was blocked"))??
    }

    /// Gives the next lines that were still on their way at [`Step::Over`]. Call it until it
    /// returns `None`.
    pub async fn rest(&mut self) -> Option<Vec<u8>> {
        if let Some((_keep_open, engine)) = self.keep_open.take().zip(self.backend.engine()) {
            // Finishing also makes the engine publish the events that it was holding back: those of
            // mount helpers, and timeouts.
            engine.finish().await;
        }
        let lines = read(&mut self.events, &mut self.unfinished_line);
        timeout(LAST_EVENTS_TIMEOUT, lines).await.unwrap_or_else(|_| {
            self.daemon_left = true;
            None
        })
    }

    /// Takes the abandoned mounts out of `joiner`. Those are the unfinished sequences of calls that
    /// have been idle for [`IDLE_NS`], and whose process has no call in flight. Once the recording
    /// has ended, it does not matter how long they have been idle.
    pub async fn abandoned(&self, joiner: &mut Joiner) -> Vec<Action> {
        let is_over = self.keep_open.is_none();
        let long_ago = Time(if is_over { i64::MAX } else { Time::now().0 - IDLE_NS });
        if !joiner.waiting().any(|action| action.time < long_ago) {
            return Vec::new();
        }
        let Ok(status) = self.backend.status().await else { return Vec::new() };
        joiner.give_up(|action| {
            let pid = action.process.as_ref().and_then(|process| process.pid);
            action.time < long_ago && !status.in_flight.iter().any(|call| call.process.pid == pid)
        })
    }

    /// The exit code of the traced command, or success if there was none.
    pub fn exit_code(&self) -> Result<ExitCode> {
        ensure!(!self.daemon_left, "the daemon stopped, so later events are missing");
        Ok(self.exit_code.into())
    }
}

/// Parses lines of events, and gives each line with its record. Lines that do not parse are
/// skipped.
pub fn records(lines: &[u8]) -> impl Iterator<Item = (&[u8], Record)> {
    let lines = lines.split_inclusive(|byte| *byte == b'\n');
    lines.filter_map(|line| Some((line, Record::parse(line)?)))
}

async fn traces_calls(daemon: &Client) -> Result<bool> {
    let Some(body) = daemon.get_slow_if_ours("/v1/status", Duration::from_secs(4)).await? else {
        return Ok(false);
    };
    let traces = output::parse::<Status>(&body)?.call_source != CallSource::None;
    if !traces {
        output::warn("the daemon traces no calls; working without it");
    }
    Ok(traces)
}

/// Reads until at least one line is complete, and keeps a partial last line in `unfinished`.
/// Returns `None` at the end of the stream.
async fn read(events: &mut BoxStream<'static, Bytes>, unfinished: &mut Vec<u8>) -> Option<Vec<u8>> {
    loop {
        unfinished.extend_from_slice(&events.next().await?);
        if let Some(last) = unfinished.iter().rposition(|byte| *byte == b'\n') {
            let rest = unfinished.split_off(last + 1);
            return Some(std::mem::replace(unfinished, rest));
        }
    }
}

async fn exit_of(child: &mut Option<Child>) -> io::Result<ExitStatus> {
    match child {
        Some(child) => child.wait().await,
        None => std::future::pending().await,
    }
}

async fn passing_of(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn is_in_foreground() -> bool {
    let ours = Ok(nix::unistd::getpgrp());
    nix::unistd::tcgetpgrp(io::stdin()) == ours || nix::unistd::tcgetpgrp(io::stderr()) == ours
}
