//! A period of live events, for `trace`, `profile` and `top`. A signal, a deadline or the end of a
//! command closes it.

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
    time::Duration,
};

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::de::DeserializeOwned;
use tokio::{
    process::{Child, Command},
    signal::unix::{self, SignalKind},
    sync::oneshot,
    time::{Instant, Interval, MissedTickBehavior, interval, sleep_until, timeout},
};

use super::{Client, local::Needs, output};
use crate::{
    api::bodies::Status,
    event::{CallSource, Time},
    profile::{Action, Joiner, Record},
};

/// How long a command gets to end after a signal. One that is stuck in a mount never may.
const GRACE: Duration = Duration::from_secs(2);
const LAST_EVENTS_PATIENCE: Duration = Duration::from_secs(20);
/// A sequence whose process has been out of mount calls for this long is taken as abandoned.
const IDLE_NS: i64 = 3_000_000_000;

pub enum Step {
    /// Whole lines.
    Lines(Vec<u8>),
    /// Comes once a second.
    Tick,
    Over,
}

pub struct Live {
    pub client: Client,
    /// As it was at the start.
    pub status: Status,
    /// The stream ended before the period did.
    pub daemon_left: bool,
    events: Incoming,
    hold: Option<oneshot::Sender<()>>,
    unfinished_line: Vec<u8>,
    interrupts: unix::Signal,
    terminations: unix::Signal,
    ticks: Interval,
    deadline: Option<Instant>,
    child: Option<Child>,
    exit_code: u8,
}

impl Live {
    /// Subscribes to every call. `query` adds to the route's parameters.
    pub async fn start(daemon: &Client, for_command: bool, query: &str) -> Result<Self> {
        let interrupts = unix::signal(SignalKind::interrupt())?;
        let terminations = unix::signal(SignalKind::terminate())?;
        let client = if for_command {
            Client::local(Needs::CallsOfDescendants).await?
        } else if traces_calls(daemon).await? {
            daemon.clone()
        } else {
            Client::local(Needs::Calls).await?
        };
        let status = output::parse(&client.get("/v1/status").await?)?;
        let (events, hold) =
            client.subscribe(&format!("calls=all&followed={for_command}{query}")).await?;
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            client,
            status,
            daemon_left: false,
            events,
            hold: Some(hold),
            unfinished_line: Vec::new(),
            interrupts,
            terminations,
            ticks,
            deadline: None,
            child: None,
            exit_code: 0,
        })
    }

    /// Where the events come from, for a first line.
    pub fn describe(&self) -> String {
        let way = if self.client.engine().is_some() { "without a" } else { "through the" };
        format!("on {} {way} daemon", self.status.node)
    }

    pub fn end_after(&mut self, period: Option<Duration>) {
        self.deadline = period.map(|period| Instant::now() + period);
    }

    /// If it cannot be run, that is said, and the error is the code that a shell would give.
    pub fn spawn(&mut self, words: &[OsString], keep_stdout_clean: bool) -> Result<(), ExitCode> {
        let Some((program, arguments)) = words.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        if keep_stdout_clean {
            command.stdout(io::stderr());
        }
        self.child = Some(command.args(arguments).spawn().map_err(|error| {
            output::warn(format_args!("cannot run {}: {error}", program.display()));
            ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        })?);
        Ok(())
    }

    pub async fn ask<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        output::parse(&self.client.get(route).await?)
    }

    /// Dropping this future loses nothing.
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
            self.heed(signal);
        }
    }

    /// Ends the period: at once, or when the command has had time to end.
    fn heed(&mut self, signal: Signal) {
        let Some(pid) = self.child.as_ref().and_then(Child::id) else {
            self.deadline = Some(Instant::now());
            return;
        };
        // A terminal sends its Ctrl-C to the command too.
        if signal != Signal::SIGINT || !is_in_foreground() {
            let _ = kill(Pid::from_raw(pid as i32), signal);
        }
        self.exit_code = 128 + signal as u8;
        self.deadline.get_or_insert_with(|| Instant::now() + GRACE);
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
        self.heed(signal);
        timeout(GRACE, written)
            .await
            .map_err(|_| anyhow::anyhow!("stopped while stdout was blocked"))??
    }

    /// After [`Step::Over`], the lines that were still on their way.
    pub async fn rest(&mut self) -> Option<Vec<u8>> {
        if let Some((_hold, engine)) = self.hold.take().zip(self.client.engine()) {
            // This also lets out the helpers' events and the timeouts that are being held back.
            engine.query(|engine| engine.finish()).await;
        }
        let lines = read(&mut self.events, &mut self.unfinished_line);
        timeout(LAST_EVENTS_PATIENCE, lines).await.unwrap_or_else(|_| {
            self.daemon_left = true;
            None
        })
    }

    /// The sequences that are idle for too long, or at the end, with no call of theirs in flight.
    pub async fn abandoned(&self, joiner: &mut Joiner) -> Vec<Action> {
        let is_over = self.hold.is_none();
        let long_ago = Time(if is_over { i64::MAX } else { Time::now().0 - IDLE_NS });
        if !joiner.waiting().any(|action| action.time < long_ago) {
            return Vec::new();
        }
        let Ok(status) = self.ask::<Status>("/v1/status").await else { return Vec::new() };
        joiner.give_up(|action| {
            let pid = action.process.as_ref().and_then(|process| process.pid);
            action.time < long_ago && !status.in_flight.iter().any(|call| call.process.pid == pid)
        })
    }

    /// The command's, or else success.
    pub fn exit_code(&self) -> Result<ExitCode> {
        ensure!(!self.daemon_left, "the daemon stopped");
        Ok(self.exit_code.into())
    }
}

/// Each line with its event.
pub fn records(lines: &[u8]) -> impl Iterator<Item = (&[u8], Record)> {
    let lines = lines.split_inclusive(|byte| *byte == b'\n');
    lines.filter_map(|line| Some((line, Record::parse(line)?)))
}

async fn traces_calls(daemon: &Client) -> Result<bool> {
    let Some(body) = daemon.get_if_ours("/v1/status").await? else { return Ok(false) };
    Ok(output::parse::<Status>(&body)?.call_source != CallSource::None)
}

async fn read(events: &mut Incoming, unfinished: &mut Vec<u8>) -> Option<Vec<u8>> {
    loop {
        let Ok(data) = events.frame().await?.ok()?.into_data() else { continue };
        unfinished.extend_from_slice(&data);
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
