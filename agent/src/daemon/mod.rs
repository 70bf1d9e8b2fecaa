//! Builds the daemon's parts, runs them until a signal, and shuts down without waiting on anyone.

mod log;
mod socket;

use std::{os::unix::net::UnixListener, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tracing::level_filters::LevelFilter;

use self::log::Log;
use crate::{
    api::{self, Services},
    engine::{self, Engine, Handle},
    event::{CallFilter, Text},
    sinks::{Filter, Hub, Origin, stdout},
    sys::procfs::Procfs,
    worker::Pool,
};

/// How long a reader that has stopped reading can hold up the exit.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Config {
    pub socket: PathBuf,
    pub node: Option<String>,
    pub calls: CallFilter,
    pub allow_under: Vec<Text>,
    pub log_level: LevelFilter,
    pub engine: engine::Options,
}

pub fn run(config: Config) -> Result<()> {
    let procfs = Procfs::open().context("cannot open /proc")?;
    let (listener, claim) = socket::listen(&config.socket)?;
    // Every connection and every worker takes descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most_files.min(65_536), most_files);
    // A working directory would keep its filesystem busy.
    std::env::set_current_dir("/")?;
    let log = Log::start(config.log_level)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let result = serve(config, procfs, listener).await;
        // In a thread, since the path may by now lead into a hung filesystem.
        let _ = timeout(FLUSH_PATIENCE, tokio::task::spawn_blocking(move || claim.release())).await;
        result
    });
    runtime.shutdown_background();
    log.flush(FLUSH_PATIENCE / 4);
    result
}

pub fn origin(node: Option<String>) -> Origin {
    let host_name =
        || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    Origin { node: node.unwrap_or_else(host_name), instance: ulid::Ulid::new().to_string() }
}

async fn serve(config: Config, procfs: Procfs, listener: UnixListener) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hub = Hub::new(origin(config.node));
    let written =
        stdout::spawn(hub.add_sink("stdout", Filter::new(config.calls), stdout::QUEUE_BYTES))?;
    let engine = Handle::new(Engine::start(config.engine, procfs.clone(), hub)?);
    let workers = Pool::new(procfs.clone());
    workers.adopt_orphans()?;
    let services =
        Services::start(engine.clone(), workers, procfs, config.allow_under, config.calls).await;
    engine.lock().features.start_logging();
    let ready = engine.lock().ready(config.calls);
    engine.publish(&ready);
    tracing::info!("listening on {}", config.socket.display());

    services.watch();
    tokio::spawn(api::serve(tokio::net::UnixListener::from_std(listener)?, services));
    let result = tokio::select! {
        error = engine.run() => Err(error).context("cannot wait for the probes"),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    // As a query, so that a source which is pausing between reads takes in the last changes.
    engine.query(Engine::finish).await;
    if timeout(FLUSH_PATIENCE, written).await.is_err() {
        tracing::warn!("stdout is blocked, so the last events are lost");
    }
    result
}
