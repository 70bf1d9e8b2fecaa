//! The engine's state, as metrics.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::Engine;
use crate::{
    event::{OperationState, Payload},
    metrics::Readings,
};

impl Engine {
    pub fn render_metrics(
        &mut self,
        operations: Vec<OperationState>,
    ) -> prometheus::Result<String> {
        let kind = |event: crate::event::Event| {
            if let Payload::Alert { alert } = event.body.payload { Some(alert.kind) } else { None }
        };
        let pages = self
            .mountinfo
            .procfs
            .line("self/statm")
            .ok()
            .and_then(|line| line.split(' ').nth(1)?.parse::<u64>().ok());
        let readings = Readings {
            table_source: self.table_source(),
            call_source: self.call_source,
            features: self.features.list.clone(),
            mounts: self.table.len(),
            mount_max: self.detectors.pileups.mount_max,
            stale: self.is_stale(),
            mountinfo_reads: self.mountinfo.reads(),
            calls_in_flight: self.calls_in_flight().len(),
            open_alerts: self.open_alerts().into_iter().filter_map(kind).collect(),
            operations,
            lost_by_sink: self.hub.lost_by_sink().collect(),
            nfs: self.probes.as_ref().map(|probes| probes.nfs_latencies()).unwrap_or_default(),
            cpu_seconds: clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)
                .map_or(0.0, |time| Duration::from(time).as_secs_f64()),
            resident_bytes: pages.unwrap_or(0) * rustix::param::page_size() as u64,
        };
        self.metrics.render(&readings)
    }
}
