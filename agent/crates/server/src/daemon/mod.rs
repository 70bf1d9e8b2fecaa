//! Builds the daemon's parts, runs them until a signal, and shuts down without waiting on anyone.

pub mod anchor;
mod host;
mod log;
mod metrics_port;
pub mod plugin;
mod signals;
mod sinks;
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
use mountscope_diagnosis::Reach;
use mountscope_engine::{self as engine, Handle, sinks::Hub};
use mountscope_kubernetes::{self as kubernetes, Credentials};
use mountscope_model::event::{CallFilter, FixKind, Origin, Text};
use mountscope_sys::{
    mount_api,
    outputs::{self, Output, Standard},
    priority,
    procfs::Procfs,
};
use mountscope_worker::Pool;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};
use tracing::level_filters::LevelFilter;

pub use self::host::enter_namespace;
use self::{log::Log, plugin::Namespaces, signals::Signals, sinks::Sinks, socket::SocketLock};
use crate::{
    api, otlp,
    services::{Peer, Services, Stage, Startup},
};

/// How long a reader that has stopped reading can hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Config {
    pub socket: PathBuf,
    pub mount_ns: Option<PathBuf>,
    pub metrics: Option<String>,
    pub otlp: otlp::Settings,
    pub kubernetes: bool,
    /// kubelet's root, if it was given or the plugin needs it. It must exist.
    pub kubelet_root: Option<Text>,
    pub plugin: Option<plugin::Config>,
    pub node: Option<String>,
    pub calls: CallFilter,
    pub allow_under: Vec<Text>,
    /// The actions of `fix` that the daemon carries out unasked.
    pub auto_fix: Vec<FixKind>,
    pub shares_cgroup: bool,
    pub log_level: LevelFilter,
    pub engine: engine::Options,
}

/// What has to be opened before the daemon has a second thread, or before it leaves its first namespace.
struct Opened {
    origin: Origin,
    procfs: Procfs,
    api_listener: UnixListener,
    api_socket: SocketLock,
    metrics: Option<TcpListener>,
    kubernetes: Option<kubernetes::Config>,
    namespaces: Namespaces,
    stdout: Output,
}

pub fn run(config: Config) -> Result<()> {
    let procfs = Procfs::open().context("cannot open /proc")?;
    let stdout =
        Output::take(Standard::Out, &procfs).context("cannot start the writer of stdout")?;
    let stderr =
        Output::take(Standard::Error, &procfs).context("cannot start the writer of stderr")?;
    run_with(config, procfs, stdout, stderr).inspect_err(|_| outputs::restore_stderr())
}

fn run_with(mut config: Config, procfs: Procfs, stdout: Output, stderr: Output) -> Result<()> {
    let metrics = config.metrics.as_deref().map(metrics_port::listen).transpose()?;
    let origin = origin(config.node.clone());
    let mut kubernetes = config.kubernetes.then(|| kubernetes::Config {
        credentials: Credentials::from_environment(),
        // kubelet takes the host name in lower case.
        node: origin.node.to_lowercase(),
        first_namespace: None,
    });
    let mut namespaces = Namespaces::default();
    if let Some(namespace) = &config.mount_ns {
        if config.plugin.is_some() {
            namespaces = Namespaces::open(namespace, &procfs).with_context(|| {
                format!("cannot open the network namespace that goes with {}", namespace.display())
            })?;
        }
        let first = Arc::new(procfs.file("self/ns/mnt")?);
        if let Some(kubernetes) = &mut kubernetes {
            kubernetes.first_namespace = Some(first.clone());
        }
        config.engine.first_namespace = Some(first);
        enter_namespace(namespace)?;
    }
    config.kubelet_root.iter().try_for_each(host::require_kubelet_root)?;
    let (api_listener, api_socket) = socket::listen(&config.socket, "--socket")?;
    let mut sockets = vec![api_socket.clone()];
    mountscope_sys::allow_more_open_files();
    // A working directory would keep its filesystem busy.
    std::env::set_current_dir("/")?;
    if outputs::is_file(std::io::stdin()) {
        let _ = outputs::let_go_of_stdin();
    }
    let log = Log::start(config.log_level, stderr)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let opened = Opened {
            origin,
            procfs,
            api_listener,
            api_socket,
            metrics,
            kubernetes,
            namespaces,
            stdout,
        };
        let result = serve(config, opened, &mut sockets).await;
        // The sockets are removed on another thread, since a path may by now lead into a hung filesystem.
        let release = move || sockets.iter().for_each(SocketLock::release);
        let _ = timeout(FLUSH_TIMEOUT, tokio::task::spawn_blocking(release)).await;
        result
    });
    runtime.shutdown_background();
    let result = result.map(|engine| engine.detach_probes());
    log.flush(FLUSH_TIMEOUT / 4);
    result
}

pub fn origin(node: Option<String>) -> Origin {
    let host_name =
        || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let milliseconds = jiff::Timestamp::now().as_millisecond().unsigned_abs();
    let instance = ulid::Ulid::from_parts(milliseconds, fastrand::u128(..));
    Origin { node: node.unwrap_or_else(host_name), instance: instance.to_string() }
}

/// Runs the daemon, and gives its engine once that has finished. It adds the sockets that it makes to
/// `sockets`, which has the API's already.
async fn serve(config: Config, opened: Opened, sockets: &mut Vec<SocketLock>) -> Result<Handle> {
    let Opened {
        origin,
        procfs,
        api_listener,
        api_socket,
        metrics,
        kubernetes,
        namespaces,
        stdout,
    } = opened;
    let mut signals = Signals::catch()?;
    let mut hub = Hub::new(origin);
    let mut sinks = Sinks::start(&mut hub, config.calls, config.otlp, stdout)?;
    if !config.allow_under.is_empty() || config.plugin.is_some() || !config.auto_fix.is_empty() {
        // This makes a mount call, which must come before the probes that would report it.
        LazyLock::force(&mount_api::TRIAL);
    }
    let (stage, startup) = Startup::begin();
    if let Some(listener) = metrics {
        tracing::info!("serving metrics on {}", listener.local_addr()?);
        tokio::spawn(api::serve_tcp(tokio::net::TcpListener::from_std(listener)?, startup.clone()));
    }
    let server = api::Server::new(startup.clone(), procfs.namespace("self", "mnt")?);
    api_socket.serve(
        Some(api_listener),
        move |listener| server.clone().serve(listener),
        || false,
    )?;
    let node = hub.origin.node.clone();
    let plugin =
        config.plugin.map(|plugin| plugin.serve(node, startup, &namespaces, &procfs, sockets));
    let plugin = plugin.transpose()?;

    let engine = start_engine(config.engine, procfs.clone(), hub, stage.clone()).await?;
    let mut workers = Pool::new(procfs.clone());
    if !config.shares_cgroup {
        tokio::spawn(host::report_worker_cgroup(engine.clone(), workers.move_workers_out()));
    }
    workers.adopt_orphans()?;
    plugin.iter().for_each(|plugin| plugin.show_in_status(&engine));
    let allow_under = config.allow_under;
    let kubelet = plugin.map(|plugin| plugin.setup);
    let reach = if engine.coverage().home_only { Reach::Home } else { Reach::Node };
    let mut services =
        Services::start(engine.clone(), workers, procfs, allow_under, kubelet, config.calls, reach)
            .await;
    let boot_id = services.procfs.line("sys/kernel/random/boot_id")?;
    services
        .executor
        .keep_records_in(api_socket.path().with_added_extension("records"), &boot_id)
        .await;
    if config.mount_ns.is_none() {
        let roots = [services.executor.roots(), services.executor.pod_roots()];
        host::warn_if_mounts_cannot_reach_host(
            &engine,
            &services.procfs,
            &roots.map(|roots| &roots.real[..]).concat(),
        );
    }
    sinks.show_in_status(&engine);
    services.start_naming(kubernetes)?;
    engine.stream().announce_ready(config.calls);
    tracing::info!("listening on {}", config.socket.display());

    services.start_monitoring();
    if !config.auto_fix.is_empty() {
        let daemon = Peer::of_self(&services.procfs).process(&services.procfs);
        tokio::spawn(services.fixer().keep_fixing(config.auto_fix, daemon));
    }
    tokio::spawn(host::report_to_systemd(engine.clone()));
    stage.send_replace(Stage::Running(services.into()));
    // Otherwise a few busy threads can make calls faster than the loop gets the CPU to read them.
    if let Err(error) = priority::raise_for_this_thread() {
        tracing::info!("the event loop keeps its ordinary CPU priority: {error}");
    }
    let result = tokio::select! {
        Err(error) = engine.run() => Err(error).context("cannot wait for the probes"),
        () = signals.end() => Ok(()),
    };
    engine.finish().await;
    sinks.flush(FLUSH_TIMEOUT).await;
    result.map(|()| engine)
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
