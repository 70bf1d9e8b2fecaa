//! The metrics of `--kubernetes`: the health of each claim, and how the writing of Events goes.

use mountscope_model::event::Health;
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

pub struct ClusterReadings {
    pub claims: Vec<(Claim, Health)>,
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
        let omitted = self.claims.len().saturating_sub(MAX_CLAIMS);
        families::VOLUMES_OMITTED.single(&registry, omitted as f64)?;

        let events = families::KUBERNETES_EVENTS_TOTAL.counters(&registry)?;
        events.with_label_values(&["written"]).inc_by(self.events.written);
        events.with_label_values(&["dropped"]).inc_by(self.events.dropped);
        families::KUBERNETES_EVENTS_WAITING.single(&registry, self.events.waiting as f64)?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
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
