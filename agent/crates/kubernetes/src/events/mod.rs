//! Reports each alert, and each action of `fix`, as an Event on the pods and the claims that it concerns.
//!
//! `draft` words an alert for one object, `pending` folds repeats and chooses the next request, `budget` shares
//! out the rate limit, and this file gathers the alerts and talks to the API server.

mod budget;
mod draft;
mod pending;

use std::{cell::RefCell, time::Duration};

use kube::core::{
    Request,
    params::{Patch, PatchParams, PostParams},
};
use mountscope_engine::{Handle, findings::AlertReport, metrics::EventCounts};
use mountscope_model::event::Time;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep, timeout},
};

use self::pending::{AlertState, Outcome, PendingEvents, Write};
use super::{connection::ApiClient, error::ApiServerError, feature::ApiFeature};

/// While alerts are open, they are looked at this often for pods that they have come to concern.
const REVIEW_PERIOD: Duration = Duration::from_secs(2);
/// The pause in which alerts gather, so that a burst of them goes through the table once.
const BETWEEN_REVIEWS: Duration = Duration::from_millis(250);
/// All nodes notice a dead server at the same moment. Each waits up to this long before it writes.
const MAX_JITTER: Duration = Duration::from_secs(1);

pub async fn report(
    api: &ApiClient,
    node: &str,
    engine: &Handle,
    mut raised: mpsc::Receiver<AlertReport>,
    counts: &Mutex<EventCounts>,
) {
    let pending_events = RefCell::new(PendingEvents::new(Instant::now()));
    let has_work = Notify::new();
    let gather = async {
        let mut alerts = Vec::new();
        loop {
            // An alert can be raised and cleared between two reviews, so those that were raised count too.
            alerts.extend(std::iter::from_fn(|| raised.try_recv().ok()));
            let first_open = alerts.len();
            alerts.extend(engine.findings().open_alerts());
            let is_idle = {
                let mut pending_events = pending_events.borrow_mut();
                let now = Instant::now();
                pending_events.begin_review(now);
                for (index, alert) in alerts.iter().enumerate() {
                    let state =
                        if index < first_open { AlertState::Raised } else { AlertState::Open };
                    let drafts =
                        alert.owners.iter().flat_map(|owner| draft::for_owner(alert, owner, node));
                    drafts.for_each(|draft| pending_events.put(draft, state, now));
                }
                *counts.lock() = pending_events.counts();
                alerts.is_empty() && pending_events.counts().waiting == 0
            };
            has_work.notify_one();
            sleep(BETWEEN_REVIEWS).await;
            let period = if is_idle { Duration::MAX } else { REVIEW_PERIOD };
            alerts.clear();
            match timeout(period, raised.recv()).await {
                Ok(None) => return,
                next => alerts.extend(next.ok().flatten()),
            }
        }
    };
    let deliver = async {
        let mut feature = ApiFeature::events(engine);
        loop {
            let next = pending_events.borrow_mut().next(Instant::now());
            let Some(write) = next else {
                if pending_events.borrow().counts().waiting == 0 {
                    feature.withdraw_if_off();
                }
                has_work.notified().await;
                sleep(MAX_JITTER.mul_f64(fastrand::f64())).await;
                continue;
            };
            match send(api, &write, node).await {
                Ok(outcome) => {
                    let mut pending_events = pending_events.borrow_mut();
                    pending_events.finish(&write, outcome);
                    if !pending_events.is_any_refused() {
                        feature.turn_on();
                    }
                    feature.reset_backoff();
                    *counts.lock() = pending_events.counts();
                }
                Err(failure) if may_be_local(&failure) => {
                    feature.report_failure_in(&write.draft.subject.object.namespace, &failure);
                    pending_events.borrow_mut().refuse(&write, Instant::now());
                }
                Err(failure) => sleep(feature.report_failure(&failure)).await,
            }
        }
    };
    tokio::select! {
        () = gather => {}
        () = deliver => {}
    }
}

/// Whether a failure may concern only one namespace. A webhook can refuse with any status, and can be slow. Even a
/// 429 can come from a limit on one namespace, but then it names no time to wait, as that of a busy server does.
fn may_be_local(failure: &ApiServerError) -> bool {
    match failure {
        ApiServerError::Refused { status, retry_after } => {
            status.code != 401 && retry_after.is_none()
        }
        ApiServerError::Anonymous(refusal) => may_be_local(refusal),
        other => matches!(other, ApiServerError::TimedOut),
    }
}

/// Creates an Event, or brings its series up to date. After a failure, the same is to be tried again.
async fn send(api: &ApiClient, write: &Write, node: &str) -> Result<Outcome, ApiServerError> {
    let Write { draft, name, count, first, last, exists } = write;
    let object = &draft.subject.object;
    let events =
        Request::new(format!("/apis/events.k8s.io/v1/namespaces/{}/events", object.namespace));
    let series =
        (*count > 1).then(|| json!({"count": count, "lastObservedTime": micro_time(*last)}));
    let request = if *exists {
        events.patch(name, &PatchParams::default(), &Patch::Merge(json!({"series": series})))
    } else {
        let (reason, severity, action) = draft::labels(draft.subject.kind);
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"namespace": object.namespace, "name": name},
            "type": severity,
            "reason": reason,
            "action": action,
            "note": draft.note,
            "regarding": object,
            "eventTime": micro_time(*first),
            "series": series,
            "reportingController": "mountscope",
            "reportingInstance": node[..node.floor_char_boundary(128)],
        });
        events.create(&PostParams::default(), event.to_string().into_bytes())
    };
    let Ok(request) = request else { return Ok(Outcome::Rejected) };
    let Err(failure) = api.request::<IgnoredAny>(request).await else {
        return Ok(Outcome::Written);
    };
    let ApiServerError::Refused { status, .. } = &failure else { return Err(failure) };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    match status.code {
        // The answer to an earlier attempt was lost.
        409 if !exists => Ok(Outcome::Written),
        404 if *exists => Ok(Outcome::Expired),
        403 if causes.any(|cause| cause.reason == "NamespaceTerminating") => Ok(Outcome::Rejected),
        400 | 404 | 422 => {
            tracing::warn!("the API server has rejected an Event: {:?}", status.message);
            Ok(Outcome::Rejected)
        }
        _ => Err(failure),
    }
}

/// Kubernetes wants exactly six decimals.
fn micro_time(time: Time) -> String {
    format!("{:.6}", jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default())
}
