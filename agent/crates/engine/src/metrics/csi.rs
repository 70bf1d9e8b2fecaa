//! The metrics of the CSI plugin: its calls for each claim, and the pods that it keeps waiting.

use std::{collections::BTreeMap, sync::Arc};

use mountscope_model::event::{Operation, Workload};
use parking_lot::Mutex;
use prometheus::{Registry, TextEncoder};

use super::families;

/// Claims come and go. When this many series are kept, the one that has rested longest is dropped.
const MAX_SERIES: usize = 1000;

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum CsiMethod {
    Publish,
    Unpublish,
    Stats,
}

#[derive(Clone, Default)]
pub struct CsiMetrics(Arc<Mutex<Calls>>);

#[derive(Default)]
struct Calls {
    total: u64,
    /// For the values of each series' labels: its count, and `total` as of its latest call.
    series: BTreeMap<[String; 4], (u64, u64)>,
}

/// The namespace, the pod and the claim. Each is empty if it is not known.
fn names(workload: &Workload) -> [&str; 3] {
    let pod = workload.pod.as_ref();
    let volume = workload.volume.as_ref();
    [
        pod.and_then(|pod| pod.namespace.as_deref()),
        pod.and_then(|pod| pod.name.as_deref()),
        volume.and_then(|volume| volume.claim.as_deref()),
    ]
    .map(Option::unwrap_or_default)
}

impl CsiMetrics {
    pub fn count(&self, method: CsiMethod, code: &str, workload: &Workload) {
        let [namespace, _, claim] = names(workload);
        let Calls { total, series } = &mut *self.0.lock();
        *total += 1;
        let labels = [method.into(), code, namespace, claim].map(str::to_owned);
        let (count, latest) = series.entry(labels).or_default();
        (*count, *latest) = (*count + 1, *total);
        if series.len() > MAX_SERIES {
            let oldest = series.values().map(|(_, latest)| *latest).min();
            series.retain(|_, (_, latest)| Some(*latest) != oldest);
        }
    }

    /// The metrics in Prometheus' text format. That is empty until the plugin has been called.
    pub fn render(
        &self,
        unfinished: impl Iterator<Item = (Workload, Operation)>,
    ) -> prometheus::Result<String> {
        let registry = Registry::new();
        let calls = families::CSI_CALLS_TOTAL.counters(&registry)?;
        for (labels, (count, _)) in &self.0.lock().series {
            calls.with_label_values(labels).inc_by(*count);
        }
        let operations = families::CSI_OPERATIONS_UNFINISHED.gauges(&registry)?;
        for (workload, operation) in unfinished {
            let [namespace, pod, claim] = names(&workload);
            let labels = [operation.kind.into(), operation.state.into(), namespace, pod, claim];
            operations.with_label_values(&labels).inc();
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::{CsiMethod, CsiMetrics, MAX_SERIES, Workload};
    use mountscope_model::event::Volume;

    #[test]
    fn claims_that_have_gone_make_room_and_a_busy_one_keeps_its_count() {
        let metrics = CsiMetrics::default();
        let count = |claim: String| {
            let volume = Some(Volume { claim: Some(claim), ..Volume::default() });
            metrics.count(CsiMethod::Publish, "Ok", &Workload { volume, ..Workload::default() });
        };
        for number in 0..1200 {
            count(format!("c{number}"));
            count("busy".to_owned());
        }
        let text = metrics.render(std::iter::empty()).unwrap();
        assert_eq!(text.lines().filter(|line| !line.starts_with('#')).count(), MAX_SERIES);
        assert!(
            text.contains(r#"persistentvolumeclaim="busy"} 1200"#) && !text.contains(r#""c0""#)
        );
    }
}
