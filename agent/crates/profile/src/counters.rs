//! Builds the report's rows on NFS servers.
//!
//! The probes keep running totals of NFS latency, and send no event for each reply. So a
//! period's share is the difference between the totals at its start and at its end.

use std::{cmp::Reverse, collections::BTreeMap};

use mountscope_model::{
    answers::{Counters, NfsLatency},
    event::{NfsTimeout, TimeoutStage},
};

use super::{
    bounded::{Groups, LARGEST, add},
    report::{NfsRow, OTHERS},
};

#[derive(Default)]
pub struct Nfs(Groups<(String, u16), Server, 256>);

#[derive(Default)]
struct Server {
    row: NfsRow,
    buckets: BTreeMap<usize, u64>,
    costliest_us: u64,
}

impl Nfs {
    pub fn add_timeout(&mut self, timeout: &NfsTimeout) {
        let row = &mut self.0.entry((timeout.server.clone(), timeout.port)).row;
        let sum = match timeout.stage {
            TimeoutStage::Minor => &mut row.minor_timeouts,
            TimeoutStage::Major => &mut row.major_timeouts,
            TimeoutStage::GaveUp => &mut row.gave_up,
        };
        add(sum, timeout.count);
    }

    pub fn add_replies(&mut self, before: &Counters, after: &Counters) {
        let key = |latency: &NfsLatency| {
            (latency.server.clone(), latency.port, latency.procedure.clone())
        };
        let before: BTreeMap<_, _> =
            before.nfs.iter().map(|latency| (key(latency), latency)).collect();
        for now in &after.nfs {
            let then = before.get(&key(now));
            if then.is_some_and(|then| then.buckets == now.buckets) {
                continue;
            }
            let server = self.0.entry((now.server.clone(), now.port));
            for (index, count) in now.buckets.iter().enumerate() {
                let earlier = then.and_then(|then| then.buckets.get(index)).unwrap_or(&0);
                let count = count.saturating_sub(*earlier);
                add(server.buckets.entry(index).or_default(), count);
                add(&mut server.row.replies, count);
            }
            let spent_us = now.total_us.saturating_sub(then.map_or(0, |then| then.total_us));
            add(&mut server.row.total_ns, spent_us.saturating_mul(1000));
            if spent_us > server.costliest_us {
                server.costliest_us = spent_us;
                server.row.costliest = Some(now.procedure.clone());
            }
        }
    }

    pub fn into_rows(self) -> Vec<NfsRow> {
        let row = |(key, Server { row, buckets, .. }): (Option<(String, u16)>, Server)| {
            let at = |percent: u64| {
                let rank = (row.replies * percent).div_ceil(100).max(1);
                let mut seen = 0;
                let (index, _) = buckets.iter().find(|(_, count)| {
                    seen += **count;
                    seen >= rank
                })?;
                Some(2_u64.saturating_pow(*index as u32).saturating_mul(1000).min(LARGEST))
            };
            let p50_ns = at(50);
            let p99_ns = at(99);
            let max_ns = at(100);
            let (server, port) = key.unwrap_or((OTHERS.to_owned(), 0));
            NfsRow { server, port, p50_ns, p99_ns, max_ns, ..row }
        };
        let mut rows: Vec<NfsRow> = self.0.into_rows().map(row).collect();
        rows.sort_by_key(|row| Reverse((row.major_timeouts, row.minor_timeouts, row.total_ns)));
        rows
    }
}
