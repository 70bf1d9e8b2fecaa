//! The metrics of `--kubernetes`: the health of each claim, and how the writing of Events goes.

use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

use crate::{event::Health, workload::Claim};

/// The most claims that get a series. The sickest come first.
const MOST_CLAIMS: usize = 1000;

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
        let gauge = |name, help, value: usize| {
            let gauge = IntGauge::new(name, help)?;
            gauge.set(value as i64);
            registry.register(Box::new(gauge))
        };

        // The first two labels are those of kubelet's own `kubelet_volume_stats_*`.
        let help = "Always 1. The label `health` is that of a claim which is mounted on this node.";
        let labels = ["namespace", "persistentvolumeclaim", "health"];
        let health = IntGaugeVec::new(Opts::new("mountscope_volume_health", help), &labels)?;
        self.claims.sort_by_key(|(_, health)| *health);
        for (claim, verdict) in self.claims.iter().take(MOST_CLAIMS) {
            health.with_label_values(&[&claim.namespace, &claim.name, &verdict.to_string()]).set(1);
        }
        registry.register(Box::new(health))?;
        let help = "Claims that are over the limit of mountscope_volume_health.";
        gauge("mountscope_volumes_omitted", help, self.claims.len().saturating_sub(MOST_CLAIMS))?;

        let help = "Kubernetes Events that were written or given up.";
        let events = IntCounterVec::new(
            Opts::new("mountscope_kubernetes_events_total", help),
            &["outcome"],
        )?;
        events.with_label_values(&["written"]).inc_by(self.events.written);
        events.with_label_values(&["dropped"]).inc_by(self.events.dropped);
        registry.register(Box::new(events))?;
        let help = "Kubernetes Events that wait for the budget or for the API server.";
        gauge("mountscope_kubernetes_events_waiting", help, self.events.waiting)?;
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
            (claim, if number == 1200 { Health::Stale } else { Health::Ok })
        };
        let readings = ClusterReadings {
            claims: (1..=1200).map(claim).collect(),
            events: EventCounts::default(),
        };
        let text = readings.render().unwrap();
        assert_eq!(
            text.lines().filter(|it| it.starts_with("mountscope_volume_health{")).count(),
            1000
        );
        assert!(
            text.contains(r#"{health="stale",namespace="shop",persistentvolumeclaim="c1200"} 1"#)
        );
        assert!(text.contains("mountscope_volumes_omitted 200\n"));
    }
}
