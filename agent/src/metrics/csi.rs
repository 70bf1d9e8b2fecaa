//! The metrics of the CSI plugin: its calls for each claim, and the pods that it keeps waiting.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use crate::event::{Operation, Workload};

/// Claims come and go. When this many series are kept, the one that has rested longest is dropped.
const MOST_SERIES: usize = 1000;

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
    let (pod, volume) = (workload.pod.as_ref(), workload.volume.as_ref());
    [
        pod.and_then(|it| it.namespace.as_deref()),
        pod.and_then(|it| it.name.as_deref()),
        volume.and_then(|it| it.claim.as_deref()),
    ]
    .map(Option::unwrap_or_default)
}

impl CsiMetrics {
    pub fn count(&self, method: CsiMethod, code: &str, workload: &Workload) {
        let ([namespace, _, claim], Calls { total, series }) =
            (names(workload), &mut *self.0.lock());
        *total += 1;
        let labels = [method.into(), code, namespace, claim].map(str::to_owned);
        let (count, latest) = series.entry(labels).or_default();
        (*count, *latest) = (*count + 1, *total);
        if series.len() > MOST_SERIES {
            let oldest = series.values().map(|(_, latest)| *latest).min();
            series.retain(|_, (_, latest)| Some(*latest) != oldest);
        }
    }

    /// The metrics in Prometheus' text format. That is empty until the plugin has been called.
    pub fn render(
        &self,
        unfinished: impl Iterator<Item = (Workload, Operation)>,
    ) -> prometheus::Result<String> {
        let help = "Calls of the CSI plugin that concern a volume, by their status code.";
        let calls = IntCounterVec::new(
            Opts::new("mountscope_csi_calls_total", help),
            &["method", "code", "namespace", "persistentvolumeclaim"],
        )?;
        for (labels, (count, _)) in &self.0.lock().series {
            calls.with_label_values(labels).inc_by(*count);
        }
        let help = "The executor's unfinished operations for kubelet.";
        let operations = IntGaugeVec::new(
            Opts::new("mountscope_csi_operations_unfinished", help),
            &["kind", "state", "namespace", "pod", "persistentvolumeclaim"],
        )?;
        for (workload, operation) in unfinished {
            let [namespace, pod, claim] = names(&workload);
            let labels = [operation.kind.into(), operation.state.into(), namespace, pod, claim];
            operations.with_label_values(&labels).inc();
        }
        let registry = Registry::new();
        registry.register(Box::new(calls))?;
        registry.register(Box::new(operations))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::{CsiMethod, CsiMetrics, MOST_SERIES, Workload};
    use crate::event::Volume;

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
        assert_eq!(text.lines().filter(|it| !it.starts_with('#')).count(), MOST_SERIES);
        assert!(
            text.contains(r#"persistentvolumeclaim="busy"} 1200"#) && !text.contains(r#""c0""#)
        );
    }
}
