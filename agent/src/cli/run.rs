//! `mountscope run`: turns the daemon's flags into its configuration, and starts it.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use mountscope_engine::{
    Descendants, Options, ProbeFamily, RETURN_INSTANCES, Scope, SymptomDelays, workload,
};
use mountscope_model::event::{CallFilter, CallSource, FixKind, TableSource, Text};
use mountscope_server::{
    csi,
    daemon::{self, Config, plugin},
    otlp,
};
use tracing::level_filters::LevelFilter;

use super::values;

const DEFAULT_KUBELET_ROOT: &str = "/var/lib/kubelet";

#[derive(Clone, Copy, clap::ValueEnum)]
enum TableChoice {
    /// The best one that works
    Auto,
    /// Mount events from the kernel: Linux 6.15 and later
    Fanotify,
    /// Probes inside the kernel's mount code: older kernels with fentry or kprobes
    Hooks,
    /// Re-reading mountinfo: any kernel, any user
    Rescan,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CallChoice {
    /// The first of the others that works
    Auto,
    /// Exact times and phases, at no cost to other syscalls
    Fentry,
    /// Exact times and phases, at a higher cost to each traced call and a small one to others
    Kprobe,
    /// Works on more hosts, and slows every syscall a little
    Tracepoint,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AutoFix {
    /// Give a container the host's working mount, in place of its dead one
    Rebind,
    /// Unmount what a pod left behind, two minutes after the API server says that it has gone
    Unmount,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope run | jq 'select(.level != \"info\")'   Observe, and show only what went wrong
  mountscope run --allow-under /srv/volumes        Also do mount work under that directory
  mountscope run --csi-driver nfs.csi.k8s.io       Also mount kubelet's NFS volumes")]
pub struct Arguments {
    /// The node's name in events [default: the host name]
    #[arg(long, env = "MOUNTSCOPE_NODE", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// In which mount namespaces calls are traced
    #[arg(long, env = "MOUNTSCOPE_SCOPE", default_value = "host")]
    scope: Scope,
    /// Which calls are logged; the home namespace is the mount namespace that the daemon runs in
    #[arg(long, env = "MOUNTSCOPE_CALLS", default_value = "home")]
    calls: CallFilter,
    /// A call that takes longer than this counts as slow, and is logged even with --calls notable
    #[arg(long, env = "MOUNTSCOPE_SLOW", value_name = "DURATION", default_value = "10ms")]
    #[arg(value_parser = values::duration)]
    slow: Duration,
    /// How long a call, an NFS server or a FUSE server may go without answering before it is
    /// reported as stuck
    #[arg(long, env = "MOUNTSCOPE_STUCK_AFTER", value_name = "DURATION", default_value = "3s")]
    #[arg(value_parser = values::positive_duration)]
    stuck_after: Duration,
    /// How long a process may wait for a filesystem that seems well before that is an alert
    #[arg(long, env = "MOUNTSCOPE_BLOCKED_AFTER", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = values::positive_duration)]
    blocked_after: Duration,
    /// How long a filesystem's requests must stay slow before it is reported as slow
    #[arg(long, env = "MOUNTSCOPE_SLOW_AFTER", value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = values::positive_duration)]
    slow_after: Duration,
    /// How the daemon learns of changes to mounts; it fails to start if the source that you name
    /// cannot work
    #[arg(long, env = "MOUNTSCOPE_TABLE_SOURCE", value_name = "SOURCE", default_value = "auto")]
    table_source: TableChoice,
    /// How calls are traced; the daemon fails to start if the source that you name cannot work
    #[arg(long, env = "MOUNTSCOPE_CALL_SOURCE", value_name = "SOURCE", default_value = "auto")]
    call_source: CallChoice,
    /// Leave this kernel function unhooked, to test that the daemon notices
    #[arg(long, hide = true, value_name = "FUNCTION")]
    break_hook: Option<String>,
    /// How many calls a return probe can follow at once; lower it to test that misses are counted
    #[arg(long, hide = true, value_name = "N", default_value_t = RETURN_INSTANCES)]
    return_instances: u32,
    /// Accept requests to mount and unmount under DIR (repeatable); without this, the daemon only
    /// observes
    #[arg(long, env = "MOUNTSCOPE_ALLOW_UNDER", value_name = "DIR", value_delimiter = ':')]
    #[arg(value_parser = values::absolute_path())]
    allow_under: Vec<Text>,
    /// Carry out these actions of `fix` unasked, where they need no --force
    #[arg(long, env = "MOUNTSCOPE_AUTO_FIX", value_name = "ACTIONS", value_delimiter = ',')]
    auto_fix: Vec<AutoFix>,
    /// Also send events as OTLP logs; the OTEL_EXPORTER_OTLP_* variables apply
    #[arg(long, env = "MOUNTSCOPE_OTLP", value_name = "URL", hide_env_values = true)]
    otlp: Option<String>,
    /// Serve /metrics and /healthz, and nothing else, on this TCP address
    #[arg(long, env = "MOUNTSCOPE_METRICS", value_name = "ADDRESS")]
    metrics: Option<String>,
    /// kubelet's directory of pod logs; the names of pods are read from the file names in it
    #[arg(long, env = "MOUNTSCOPE_POD_LOGS", value_name = "DIR")]
    #[arg(default_value = workload::DEFAULT_POD_LOGS, value_parser = values::absolute_path())]
    pod_logs: Text,
    /// Watch this node's pods through the API server, and report alerts as Kubernetes Events; it
    /// uses KUBECONFIG, or else the pod's service account
    #[arg(long, env = "MOUNTSCOPE_KUBERNETES", value_parser = BoolishValueParser::new())]
    kubernetes: bool,
    /// Serve a CSI node plugin for NFS under this name, such as nfs.csi.k8s.io, and register it with
    /// kubelet
    #[arg(long, env = "MOUNTSCOPE_CSI_DRIVER", value_name = "NAME", value_parser = csi::driver_name)]
    csi_driver: Option<String>,
    /// The CSI plugin's socket [default: plugins/NAME/csi.sock under kubelet's root]
    #[arg(long, env = "MOUNTSCOPE_CSI_SOCKET", value_name = "PATH", requires = "csi_driver")]
    csi_socket: Option<PathBuf>,
    /// kubelet's root directory, which must exist; the CSI plugin mounts only under its pods/
    /// [default: /var/lib/kubelet]
    #[arg(long, env = "MOUNTSCOPE_KUBELET_ROOT", value_name = "DIR")]
    #[arg(value_parser = values::absolute_path())]
    kubelet_root: Option<Text>,
    /// Leave a process in the container's own mount namespace, so that `kubectl exec` still finds
    /// this program after --mount-ns
    #[arg(long, env = "MOUNTSCOPE_ANCHOR", value_parser = BoolishValueParser::new())]
    anchor: bool,
    /// Keep workers, mount helpers and their servers in the daemon's cgroup and under its limits;
    /// whatever kills that cgroup then kills those servers too
    #[arg(long, env = "MOUNTSCOPE_SHARE_CGROUP", value_parser = BoolishValueParser::new())]
    share_cgroup: bool,
    /// The size of the kernel's buffer of events
    #[arg(long, env = "MOUNTSCOPE_RING_SIZE", value_name = "SIZE", default_value = "4M")]
    #[arg(value_parser = values::ring_size)]
    ring_size: u32,
    /// Leave these probes out (repeatable)
    #[arg(long, env = "MOUNTSCOPE_WITHOUT", value_name = "PROBES", value_delimiter = ',')]
    without: Vec<ProbeFamily>,
    /// How much the daemon's own log says: error, warn, info or debug
    #[arg(long, env = "MOUNTSCOPE_LOG", value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
}

impl Arguments {
    /// Whether this process is only to start the daemon and wait for it.
    pub fn is_for_an_anchor(&self) -> bool {
        self.anchor && !daemon::anchor::is_anchored()
    }
}

pub fn run(arguments: Arguments, socket: PathBuf, mount_ns: Option<PathBuf>) -> Result<()> {
    let table_source = match arguments.table_source {
        TableChoice::Auto => None,
        TableChoice::Fanotify => Some(TableSource::Fanotify),
        TableChoice::Hooks => Some(TableSource::Hooks),
        TableChoice::Rescan => Some(TableSource::Rescan),
    };
    let call_source = match arguments.call_source {
        CallChoice::Auto => None,
        CallChoice::Fentry => Some(CallSource::Fentry),
        CallChoice::Kprobe => Some(CallSource::Kprobe),
        CallChoice::Tracepoint => Some(CallSource::Tracepoint),
    };
    let has_executor = !arguments.allow_under.is_empty();
    let descendants =
        if has_executor { Descendants::FollowIfPossible } else { Descendants::Ignore };
    let needs_kubelet_root = arguments.kubelet_root.is_some() || arguments.csi_driver.is_some();
    let kubelet_root = arguments.kubelet_root.unwrap_or_else(|| DEFAULT_KUBELET_ROOT.into());
    daemon::run(Config {
        kubelet_root: needs_kubelet_root.then(|| kubelet_root.clone()),
        socket,
        mount_ns,
        metrics: arguments.metrics,
        otlp: otlp::Settings::load(
            arguments.otlp.as_deref().filter(|url| !url.is_empty()),
            |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()),
        )?,
        kubernetes: arguments.kubernetes,
        plugin: arguments.csi_driver.map(|driver| plugin::Config {
            driver,
            socket: arguments.csi_socket,
            kubelet_root,
        }),
        node: arguments.node,
        calls: arguments.calls,
        allow_under: arguments.allow_under,
        auto_fix: Vec::from_iter(arguments.auto_fix.iter().map(|action| match action {
            AutoFix::Rebind => FixKind::Rebind,
            AutoFix::Unmount => FixKind::Unmount,
        })),
        shares_cgroup: arguments.share_cgroup,
        log_level: arguments.log,
        engine: Options {
            scope: arguments.scope,
            slow: arguments.slow,
            stuck_after: arguments.stuck_after,
            symptoms: Some(SymptomDelays {
                blocked_after: arguments.blocked_after,
                slow_after: arguments.slow_after,
            }),
            pod_logs: OsStr::from_bytes(&arguments.pod_logs).into(),
            descendants,
            table_source,
            call_source,
            broken_hook: arguments.break_hook,
            first_namespace: None,
            return_instances: arguments.return_instances,
            traces: true,
            ring_bytes: arguments.ring_size,
            without: arguments.without,
        },
    })
}
