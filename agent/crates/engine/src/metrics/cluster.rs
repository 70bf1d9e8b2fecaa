//! The metrics of `--kubernetes`: the health and the use of each claim, and how the writing of Events goes.

use std::{collections::BTreeMap, time::Duration};

use mountscope_model::event::{Health, Volume};
use prometheus::{Registry, TextEncoder};

use super::families;
use crate::workload::Claim;

/// The most claims that get a series. The sickest come first.
const MAX_CLAIMS: usize = 1000;

#[derive(Clone, Copy, Default)]
pub struct EventCounts {
    pub written: u64,
    /// The Events that were given up, because the API server rejected them or their turn never came.
    pub dropped: u64,
    pub waiting: usize,
}

/// What a claim that is mounted here is, and what has happened on it. What is not measured is `None`.
#[derive(Default)]
pub struct ClaimUse {
    pub volume: Volume,
    pub fstype: String,
    pub device: Option<String>,
    /// The age of each wait.
    pub waits: Option<Vec<Duration>>,
    pub errors: Option<BTreeMap<String, u64>>,
    /// How many operations there have been, and their time.
    pub operations: Option<(u64, Duration)>,
    pub bytes: Option<u64>,
}

pub struct ClusterReadings {
    pub claims: Vec<(Claim, Health)>,
    pub uses: BTreeMap<Claim, ClaimUse>,
    pub events: EventCounts,
}

impl ClusterReadings {
    /// The metrics in Prometheus' text format.
    pub fn render(mut self) -> prometheus::Result<String> {
        let registry = Registry::new();
        let health = families::VOLUME_HEALTH.gauges(&registry)?;
        self.claims.sort_by_key(|(_, health)| *health);
        for (claim, verdict) in self.claims.iter().take(MAX_CLAIMS) {
            health
                .with_label_values(&[&claim.namespace, &claim.name, &verdict.to_string()])
                .set(1.0);
        }
        let shown = self.claims.iter().take(MAX_CLAIMS);
        add_uses(shown.filter_map(|(claim, _)| self.uses.get_key_value(claim)), &registry)?;
        let omitted = self.claims.len().saturating_sub(MAX_CLAIMS);
        families::VOLUMES_OMITTED.single(&registry, omitted as f64)?;

        let events = families::KUBERNETES_EVENTS_TOTAL.counters(&registry)?;
        events.with_label_values(&["written"]).inc_by(self.events.written);
        events.with_label_values(&["dropped"]).inc_by(self.events.dropped);
        families::KUBERNETES_EVENTS_WAITING.single(&registry, self.events.waiting as f64)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn add_uses<'a>(
    uses: impl Iterator<Item = (&'a Claim, &'a ClaimUse)>,
    registry: &Registry,
) -> prometheus::Result<()> {
    let info = families::VOLUME_INFO.gauges(registry)?;
    let blocked = families::VOLUME_BLOCKED_TASKS.gauges(registry)?;
    let oldest = families::VOLUME_OLDEST_WAIT_SECONDS.gauges(registry)?;
    let errors = families::VOLUME_ERRORS_TOTAL.counters(registry)?;
    let operations = families::VOLUME_OPERATIONS_TOTAL.counters(registry)?;
    let seconds = families::VOLUME_OPERATION_SECONDS_TOTAL.fractional_counters(registry)?;
    let bytes = families::VOLUME_BYTES_TOTAL.counters(registry)?;
    for (claim, used) in uses {
        let labels = [&*claim.namespace, &*claim.name];
        let [volume, driver, device] = [&used.volume.name, &used.volume.driver, &used.device]
            .map(|name| name.as_deref().unwrap_or_default());
        info.with_label_values(&[labels[0], labels[1], volume, driver, &used.fstype, device])
            .set(1.0);
        if let Some(waits) = &used.waits {
            blocked.with_label_values(&labels).set(waits.len() as f64);
            oldest
                .with_label_values(&labels)
                .set(waits.iter().max().map_or(0.0, Duration::as_secs_f64));
        }
        if let Some(counts) = &used.errors {
            // Prometheus sees no increase in a series that first appears at 1, so the commonest starts at 0.
            let counts = counts.iter().map(|(error, count)| (&**error, *count)).chain([("EIO", 0)]);
            counts.for_each(|(error, count)| {
                errors.with_label_values(&[labels[0], labels[1], error]).inc_by(count)
            });
        }
        if let Some((count, time)) = used.operations {
            operations.with_label_values(&labels).inc_by(count);
            seconds.with_label_values(&labels).inc_by(time.as_secs_f64());
        }
        used.bytes.into_iter().for_each(|count| bytes.with_label_values(&labels).inc_by(count));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{Claim, ClusterReadings, EventCounts, Health};

    #[test]
    fn over_the_limit_only_healthy_claims_are_left_out() {
        let claim = |number: usize| {
            let claim =
                Claim { namespace: "shop".to_owned(), name: format!("c{number}"), uid: None };
            (
                claim,
                if number == 1200 {
                    Health::Faulty(mountscope_model::event::FindingKind::Stale)
                } else {
                    Health::Ok
                },
            )
        };
        let readings = ClusterReadings {
            claims: (1..=1200).map(claim).collect(),
            uses: Default::default(),
            events: EventCounts::default(),
        };
        let text = readings.render().unwrap();
        assert_eq!(
            text.lines().filter(|line| line.starts_with("mountscope_volume_health{")).count(),
            1000
        );
        assert!(
            text.contains(r#"{health="stale",namespace="shop",persistentvolumeclaim="c1200"} 1"#)
        );
        assert!(text.contains("mountscope_volumes_omitted 200\n"));
    }
}
