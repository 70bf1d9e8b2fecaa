//! Prometheus metrics. Every label has a bounded set of values: none holds a path or a pid.

mod cluster;
mod csi;
mod families;
mod nfs;
mod readings;

pub use cluster::{ClaimUse, ClusterReadings, EventCounts};
pub use csi::{CsiMethod, CsiMetrics};
pub use families::FAMILIES;
use foldhash::HashMap;
use mountscope_bpf::probes::calls::DroppedCalls;
use mountscope_model::event::{AlertKind, Event, Level, Payload, Suppression, Syscall, Text};
use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, Registry, TextEncoder};
pub use readings::Readings;

/// The filesystem types that get a label of their own. A caller of mount(2) can pass any text as
/// the type, so all others count as `other`.
const FSTYPES: &[&str] = &[
    "9p",
    "autofs",
    "bpf",
    "btrfs",
    "ceph",
    "cgroup",
    "cgroup2",
    "cifs",
    "devpts",
    "erofs",
    "ext4",
    "fuse",
    "hugetlbfs",
    "mqueue",
    "nfs",
    "nfs4",
    "nsfs",
    "overlay",
    "proc",
    "ramfs",
    "squashfs",
    "sysfs",
    "tmpfs",
    "vfat",
    "virtiofs",
    "xfs",
    "zfs",
];
/// How many NFS servers get a label of their own. Later ones count as `other`.
const MAX_SERVERS: usize = 64;

pub struct Metrics {
    registry: Registry,
    calls: HistogramVec,
    call_errors: IntCounterVec,
    helpers: HistogramVec,
    /// The series of `calls` that have been used. Finding a series by its labels is slow, so this
    /// and the next three fields keep those that every call and every change of the table needs.
    call_series: HashMap<(Syscall, &'static str), Histogram>,
    added: IntCounter,
    removed: IntCounter,
    changed: IntCounter,
    resyncs: IntCounterVec,
    nfs_timeouts: IntCounterVec,
    alerts: IntCounterVec,
    operations: IntCounterVec,
    lost: IntCounterVec,
    /// The NFS servers that have a label of their own.
    servers: Vec<String>,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let changes = families::TABLE_CHANGES_TOTAL.counters(&registry)?;
        let metrics = Self {
            calls: families::CALL_DURATION_SECONDS.histograms(&registry)?,
            helpers: families::HELPER_DURATION_SECONDS.histograms(&registry)?,
            call_errors: families::CALL_ERRORS_TOTAL.counters(&registry)?,
            call_series: HashMap::default(),
            added: changes.with_label_values(&["added"]),
            removed: changes.with_label_values(&["removed"]),
            changed: changes.with_label_values(&["changed"]),
            resyncs: families::RESYNCS_TOTAL.counters(&registry)?,
            nfs_timeouts: families::NFS_TIMEOUTS_TOTAL.counters(&registry)?,
            alerts: families::ALERTS_TOTAL.counters(&registry)?,
            operations: families::OPERATIONS_TOTAL.counters(&registry)?,
            lost: families::LOST_EVENTS_TOTAL.counters(&registry)?,
            servers: Vec::new(),
            registry,
        };
        // Prometheus sees no increase in a series that first appears at 1, so these start at 0.
        let zero = |counter: &IntCounterVec, values: &[&str]| {
            values.iter().for_each(|value| counter.with_label_values(&[value]).inc_by(0))
        };
        zero(&metrics.lost, &["kernel", "stdout", "otlp", "subscriber", "flood"]);
        zero(&metrics.alerts, &Vec::from_iter(AlertKind::all().into_iter().map(AlertKind::as_str)));
        metrics.resyncs.with_label_values::<&str>(&[]).inc_by(0);
        Ok(metrics)
    }

    /// Counts an event. It must be given every event, including those that no sink wants.
    pub fn observe(&mut self, event: &Event) {
        let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
        match &event.body.payload {
            Payload::Call { call } => {
                let syscall = call.syscall.into();
                let fstype = fstype_label(call.fstype.as_ref());
                self.call_series
                    .entry((call.syscall, fstype))
                    .or_insert_with(|| self.calls.with_label_values(&[syscall, fstype]))
                    .observe(seconds(call.duration_ns));
                // A failure that is part of normal work has the level `info`.
                if let Some(error) = call.error.as_ref().filter(|_| event.level != Level::Info) {
                    self.call_errors.with_label_values(&[syscall, error.as_str()]).inc();
                }
            }
            Payload::Helper { helper } => {
                let family = ["mount.", "umount.", "fusermount", "mount", "umount"]
                    .into_iter()
                    .find(|family| helper.name.starts_with(family.as_bytes()));
                let family = match family {
                    Some("mount.") => "mount.TYPE",
                    Some("umount.") => "umount.TYPE",
                    family => family.unwrap_or("other"),
                };
                let outcome = match helper.exit_code {
                    Some(0) => "done",
                    _ if helper.expected_failure => "expected_failure",
                    _ => "failed",
                };
                self.helpers
                    .with_label_values(&[family, outcome])
                    .observe(seconds(helper.duration_ns));
            }
            Payload::MountAdded(_) => self.added.inc(),
            Payload::MountRemoved(_) => self.removed.inc(),
            Payload::MountChanged(_) => self.changed.inc(),
            Payload::Resync { .. } => self.resyncs.with_label_values::<&str>(&[]).inc(),
            Payload::NfsTimeout { nfs } => {
                let server = self.server_label(&nfs.server, nfs.port);
                self.nfs_timeouts
                    .with_label_values(&[&*server, nfs.stage.into()])
                    .inc_by(nfs.count);
            }
            Payload::Alert { alert } => self.alerts.with_label_values(&[alert.kind.as_str()]).inc(),
            Payload::Operation { operation } if operation.changed.is_some() => self
                .operations
                .with_label_values::<&str>(&[operation.kind.into(), operation.state.into()])
                .inc(),
            Payload::Lost { lost } => {
                self.lost.with_label_values(&[&lost.r#where]).inc_by(lost.count.unwrap_or(1))
            }
            _ => {}
        }
    }

    /// Counts calls of which the probes have kept only sums. Each is taken to have lasted the mean time.
    pub fn observe_dropped(&mut self, dropped: &DroppedCalls) {
        let syscall = dropped.syscall.into();
        let mean = dropped.total.as_secs_f64() / dropped.count as f64;
        // A local histogram is flushed when it is dropped, and needs no atomic operation for each call.
        let durations = self.calls.with_label_values(&[syscall, fstype_label(None)]).local();
        (0..dropped.count).for_each(|_| durations.observe(mean));
        if let Some(error) = &dropped.error {
            self.call_errors.with_label_values(&[syscall, error.as_str()]).inc_by(dropped.count);
        }
    }

    pub fn count_suppressed(&mut self, why: Suppression, count: u64) {
        self.lost.with_label_values::<&str>(&[why.into()]).inc_by(count);
    }

    /// All metrics, in Prometheus' text format.
    pub fn render(&mut self, readings: &Readings) -> prometheus::Result<String> {
        // A sink's `lost` event goes only to that sink, and only once it has room. So the losses of
        // sinks are taken from the hub's totals.
        for (sink, total) in &readings.lost_by_sink {
            let counter = self.lost.with_label_values(&[sink]);
            counter.inc_by(total.saturating_sub(counter.get()));
        }
        let mut families = self.registry.gather();
        families.extend(readings.families()?);
        families.extend(nfs::family(&readings.nfs, |server, port| self.server_label(server, port)));
        TextEncoder::new().encode_to_string(&families)
    }

    fn server_label(&mut self, address: &str, port: u16) -> String {
        let label = if address.contains(':') {
            format!("[{address}]:{port}")
        } else {
            format!("{address}:{port}")
        };
        if !self.servers.contains(&label) {
            if self.servers.len() == MAX_SERVERS {
                return "other".to_owned();
            }
            self.servers.push(label.clone());
        }
        label
    }
}

fn fstype_label(fstype: Option<&Text>) -> &'static str {
    let Some(family) = fstype.and_then(|fstype| fstype.split(|byte| *byte == b'.').next()) else {
        return "unknown";
    };
    FSTYPES.iter().find(|known| known.as_bytes() == family).unwrap_or(&"other")
}

#[cfg(test)]
mod tests {
    use mountscope_abi::Latency;

    use super::{Metrics, Readings};
    use mountscope_model::event::{CallSource, FindingKind, OperationState, TableSource};

    #[test]
    fn a_scrape_shows_the_present_state_and_nothing_of_an_earlier_one() {
        let mut latency: Latency = bytemuck::Zeroable::zeroed();
        (latency.buckets[7], latency.total_ns) = (2, 250_000);
        let mut readings = Readings {
            table_source: TableSource::Hooks,
            call_source: CallSource::Fentry,
            features: Vec::new(),
            mounts: 3,
            mount_max: 100,
            stale: true,
            mountinfo_reads: 4,
            calls_in_flight: 5,
            open_alerts: vec![FindingKind::CallStuck.alert(); 2],
            findings: Vec::new(),
            operations: vec![OperationState::Stuck],
            lost_by_sink: vec![("stdout", 6)],
            nfs: vec![("127.0.0.1:2049".parse().unwrap(), "READ".to_owned(), latency)],
            cpu_seconds: 1.5,
            resident_bytes: 4096,
        };
        let mut metrics = Metrics::new().unwrap();
        assert!(metrics.render(&readings).unwrap().contains(r#"table_source="hooks""#));

        readings.table_source = TableSource::Rescan;
        let text = metrics.render(&readings).unwrap();
        assert!(text.contains(r#"table_source="rescan""#) && !text.contains("hooks"));
        for expected in [
            "mountscope_mounts 3",
            "mountscope_mounts_limit 100",
            "mountscope_table_stale 1",
            "# TYPE mountscope_mountinfo_reads_total counter",
            "mountscope_mountinfo_reads_total 4",
            "mountscope_calls_in_flight 5",
            r#"mountscope_alerts_open{kind="call_stuck"} 2"#,
            r#"mountscope_alerts_open{kind="retry_storm"} 0"#,
            r#"mountscope_operations_unfinished{state="stuck"} 1"#,
            r#"mountscope_operations_unfinished{state="waiting"} 0"#,
            r#"mountscope_lost_events_total{where="stdout"} 6"#,
            r#"mountscope_nfs_rpc_duration_seconds_count{server="127.0.0.1:2049",procedure="READ"} 2"#,
            "process_cpu_seconds_total 1.5",
            "process_resident_memory_bytes 4096",
        ] {
            assert!(text.lines().any(|line| line == expected), "{expected} is not in {text}");
        }
    }
}
