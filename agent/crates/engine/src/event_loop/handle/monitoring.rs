//! What the daemon says of itself: `status`, and the metrics.

use std::time::Duration;

use mountscope_bpf::probes::Probes;
use mountscope_model::{
    answers::{InFlight, Status},
    event::{OperationState, Origin, Process, WireName},
    units,
};
use mountscope_sys::clock::Now;
use nix::time::{ClockId, clock_gettime};

use super::{Fields, Handle, findings::reports};
use crate::{findings::Shown, metrics::Readings};

/// The state of the engine as a whole. [`Handle::monitoring`] gives it.
pub struct Monitoring<'a>(pub(super) &'a Handle);

impl Monitoring<'_> {
    pub async fn status(&self) -> Status {
        self.0
            .when_current(Fields::Known, |engine, position| {
                let calls = engine.tracer.calls_in_flight();
                let now = Now::read();
                let in_flight = calls.into_iter().map(|call| InFlight {
                    id: call.id,
                    syscall: call.syscall,
                    target: call.target,
                    phase: call.phase.name().to_owned(),
                    age_ns: units::nanoseconds(now.monotonic - call.id.started),
                    mnt_ns: call.mnt_ns,
                    process: Process::clone(&call.process),
                });
                let Origin { node, instance } = engine.publisher.hub.origin.clone();
                let findings =
                    reports(engine, Shown::Open, |_| true).into_iter().map(|report| report.finding);
                let alerts = engine.detectors.findings.alerts(now.monotonic);
                let alerts = alerts
                    .iter()
                    .map(|alert| alert.to_open_alert(&engine.publisher.names.lock()))
                    .collect();
                Status {
                    version: env!("CARGO_PKG_VERSION").to_owned(),
                    node,
                    instance,
                    pid: std::process::id(),
                    mnt_ns: self.0.coverage.home_ns,
                    table_source: engine.keeper.source().kind(),
                    call_source: self.0.coverage.call_source,
                    mounts: engine.keeper.table().len(),
                    mountinfo_reads: engine.keeper.mountinfo_reads(),
                    lost: engine.publisher.lost(),
                    findings: findings.collect(),
                    alerts,
                    in_flight: in_flight.collect(),
                    features: engine.features.list(),
                    unchecked: engine.unchecked.clone(),
                    history: Some(engine.publisher.hub.history.reach()),
                    loading: false,
                    position,
                }
            })
            .await
    }

    /// All metrics, in Prometheus' text format. `operations` are the executor's unfinished ones.
    pub fn metrics(&self, operations: Vec<OperationState>) -> prometheus::Result<String> {
        let engine = &mut *self.0.lock_after_iteration();
        engine.take_in_dropped_calls(Now::read());
        let statm = engine.procfs.line("self/statm").ok();
        let pages = statm.and_then(|line| line.split(' ').nth(1)?.parse::<u64>().ok());
        let readings = Readings {
            table_source: engine.keeper.source().kind(),
            call_source: self.0.coverage.call_source,
            features: engine.features.list(),
            mounts: engine.keeper.table().len(),
            mount_max: engine.detectors.settings.mount_max,
            stale: engine.keeper.is_stale(),
            mountinfo_reads: engine.keeper.mountinfo_reads(),
            calls_in_flight: engine.tracer.calls_in_flight().len(),
            open_alerts: engine.detectors.findings.alert_kinds(),
            findings: reports(engine, Shown::Open, |_| true),
            operations,
            lost_by_sink: engine.publisher.hub.lost_by_sink().collect(),
            nfs: engine.tracer.probes.as_ref().map(Probes::nfs_latencies).unwrap_or_default(),
            cpu_seconds: clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)
                .map_or(0.0, |time| Duration::from(time).as_secs_f64()),
            resident_bytes: pages.unwrap_or(0) * rustix::param::page_size() as u64,
        };
        engine.publisher.render_metrics(&readings)
    }
}
