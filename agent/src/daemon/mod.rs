//! Builds the daemon's parts, runs them until a signal, and shuts down without waiting on anyone.

pub mod anchor;
mod host;
mod log;
mod signals;
mod socket;

use std::{
    net::TcpListener,
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    sync::{oneshot, watch},
    time::{timeout, timeout_at},
};
use tracing::level_filters::LevelFilter;

pub use self::host::enter_namespace;
use self::{log::Log, signals::Signals, socket::Claim};
use crate::{
    api,
    engine::{self, Handle},
    errors::one_line,
    event::{CallFilter, Origin, Text},
    kubernetes::{self, Credentials},
    services::{Services, Stage, Startup},
    sinks::{Filter, Hub, otlp, stdout},
    sys::{mount_api, outputs, procfs::Procfs},
    worker::Pool,
};

/// How long a reader that has stopped reading can hold up the exit.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Config {
    pub socket: PathBuf,
    pub mount_ns: Option<PathBuf>,
    pub metrics: Option<String>,
    pub otlp: otlp::Settings,
    pub kubernetes: bool,
    pub node: Option<String>,
    pub calls: CallFilter,
    pub allow_under: Vec<Text>,
    pub log_level: LevelFilter,
    pub engine: engine::Options,
}

pub fn run(config: Config) -> Result<()> {
    let procfs = Procfs::open().context("cannot open /proc")?;
    let metrics = config.metrics.as_deref().map(listen_for_scrapes).transpose()?;
    let origin = origin(config.node.clone());
    let mut kubernetes = config.kubernetes.then(|| kubernetes::Config {
        credentials: Credentials::from_environment(),
        // kubelet takes the host name in lower case.
        node: origin.node.to_lowercase(),
        first_namespace: None,
    });
    if let Some(namespace) = &config.mount_ns {
        if let Some(kubernetes) = &mut kubernetes {
            kubernetes.first_namespace = Some(procfs.file("self/ns/mnt")?);
        }
        enter_namespace(namespace)?;
    }
    let (listener, claim) = socket::listen(&config.socket)?;
    // Every connection and every worker takes descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most_files.min(65_536), most_files);
    // A working directory would keep its filesystem busy.
    std::env::set_current_dir("/")?;
    if outputs::is_file(std::io::stdin()) {
        let _ = outputs::let_go_of_stdin();
    }
    let log = Log::start(config.log_level)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let result =
            serve(config, Hub::new(origin), kubernetes, procfs, listener, &claim, metrics).await;
        // The socket is removed on another thread, since its path may by now lead into a hung filesystem.
        let _ = timeout(FLUSH_PATIENCE, tokio::task::spawn_blocking(move || claim.release())).await;
        result
    });
    runtime.shutdown_background();
    let result = result.map(|engine| engine.detach_probes());
    log.flush(FLUSH_PATIENCE / 4);
    result.inspect_err(|_| outputs::restore_stderr())
}

pub fn origin(node: Option<String>) -> Origin {
    let host_name =
        || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    Origin { node: node.unwrap_or_else(host_name), instance: ulid::Ulid::new().to_string() }
}

/// Opens the port for metrics. An address with only a port, such as `:9464`, means every IPv4 address.
fn listen_for_scrapes(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(if address.starts_with(':') {
        format!("0.0.0.0{address}")
    } else {
        address.to_owned()
    });
    listener
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .with_context(|| format!("cannot serve metrics on {address}"))
}

/// Runs the daemon, and gives its engine once that has finished.
async fn serve(
    config: Config,
    mut hub: Hub,
    kubernetes: Option<kubernetes::Config>,
    procfs: Procfs,
    listener: UnixListener,
    claim: &Claim,
    metrics: Option<TcpListener>,
) -> Result<Handle> {
    let mut signals = Signals::catch()?;
    let written =
        stdout::spawn(hub.add_sink("stdout", Filter::new(config.calls), stdout::QUEUE_BYTES))?;
    let mut sinks = vec![("stdout", written)];
    config.otlp.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let export = config.otlp.export.transpose();
    let otlp_failure = export.as_ref().err().map(|error| one_line(error));
    let (tell_progress, otlp_progress) = watch::channel(None);
    if let Ok(Some(otlp)) = export {
        let queue = hub.add_sink("otlp", Filter::new(config.calls), otlp::QUEUE_BYTES);
        sinks.push(("the OTLP collector", otlp::spawn(otlp, &hub.origin, queue, tell_progress)?));
    }
    if !config.allow_under.is_empty() {
        // This makes a mount call, which must come before the probes that would report it.
        LazyLock::force(&mount_api::TRIAL);
    }
    let (stage, startup) = Startup::begin();
    if let Some(listener) = metrics {
        tracing::info!("serving metrics on {}", listener.local_addr()?);
        tokio::spawn(api::serve_tcp(tokio::net::TcpListener::from_std(listener)?, startup.clone()));
    }
    serve_api(api::Server::new(startup, procfs.namespace("self", "mnt")?), listener, claim)?;
    let engine = start_engine(config.engine, procfs.clone(), hub, stage.clone()).await?;
    let workers = Pool::new(procfs.clone());
    workers.adopt_orphans()?;
    let mut services =
        Services::start(engine.clone(), workers, procfs, config.allow_under, config.calls).await;
    if config.mount_ns.is_none() {
        host::warn_if_apart(&engine, &services.procfs, &services.executor.roots().real);
    }
    if let Some(reason) = otlp_failure {
        tracing::warn!("no events are sent to an OTLP collector: {reason}");
        engine.report_feature_off("otlp", reason, "correct that variable, and restart the daemon");
    }
    tokio::spawn(show_in_status(otlp_progress, engine.clone()));
    services.start_naming(kubernetes)?;
    engine.announce_ready(config.calls);
    tracing::info!("listening on {}", config.socket.display());

    services.start_watching();
    tokio::spawn(host::report_to_systemd(engine.clone()));
    stage.send_replace(Stage::Running(services.into()));
    let result = tokio::select! {
        Err(error) = engine.run() => Err(error).context("cannot wait for the probes"),
        () = signals.end() => Ok(()),
    };
    engine.finish().await;
    let deadline = tokio::time::Instant::now() + FLUSH_PATIENCE;
    for (reader, written) in sinks {
        if timeout_at(deadline, written).await.is_err() {
            tracing::warn!("{reader} is blocked, so the last events are lost");
        }
    }
    result.map(|()| engine)
}

/// Keeps the feature `otlp` in step with what the collector answers.
async fn show_in_status(mut progress: watch::Receiver<otlp::Progress>, engine: Handle) {
    while progress.changed().await.is_ok() {
        let latest = progress.borrow_and_update().clone();
        match latest {
            Some(Ok(())) => engine.report_feature_on("otlp"),
            Some(Err(why)) => {
                let reason = format!("the collector does not take events: {why}");
                engine.report_feature_off(
                    "otlp",
                    reason,
                    "check the collector; the daemon keeps trying",
                );
            }
            None => {}
        }
    }
}

/// Starts the engine on a thread of its own, so that requests are answered meanwhile.
async fn start_engine(
    options: engine::Options,
    procfs: Procfs,
    hub: Hub,
    stage: watch::Sender<Stage>,
) -> Result<Handle> {
    let (done, started) = oneshot::channel();
    let loading = move |status| drop(stage.send_replace(Stage::LoadingTable(Arc::new(status))));
    let thread = thread::Builder::new()
        .name("start".to_owned())
        .spawn(move || drop(done.send(Handle::start(&options, procfs, hub, loading))))?;
    let engine = started.await?;
    let _ = thread.join();
    Ok(engine?)
}

/// Serves the socket, and the latest one that has taken its place. The first is never closed, because
/// a container may have it bound.
fn serve_api(server: api::Server, listener: UnixListener, claim: &Claim) -> Result<()> {
    use tokio::{net::UnixListener, runtime::Handle, task::JoinHandle};
    tokio::spawn(server.clone().serve(UnixListener::from_std(listener)?));
    let (runtime, mut latest) = (Handle::current(), None::<JoinHandle<_>>);
    Ok(claim.guard(move |listener| {
        let server = server.clone();
        let task = runtime.spawn(async move {
            match UnixListener::from_std(listener) {
                Ok(listener) => server.serve(listener).await,
                Err(error) => tracing::error!("cannot serve the new socket: {error}"),
            }
        });
        latest.replace(task).inspect(JoinHandle::abort);
    })?)
}
