//! Shows the detectors what was measured outside the engine, and says which alerts are open.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mountscope_model::{
    answers::{OpenAlert, Unchecked},
    event::{CallFilter, Health},
    table::{Dev, Mount, Uid},
};
use mountscope_sys::clock::Now;
use tokio::sync::watch;

use super::{Engine, Handle};
use crate::{
    detect::Observation,
    sinks::{Filter, Numbered, Queue},
    workload::Owner,
};

const ALERT_QUEUE_BYTES: usize = 4 << 20;

pub(super) fn open_alerts(engine: &mut Engine) -> Vec<OpenAlert> {
    let describe = |mut event| {
        engine.publisher.names.lock().annotate(&mut event);
        OpenAlert::from_event(event)
    };
    engine.detectors.open_alerts(Now::read()).into_iter().filter_map(describe).collect()
}

/// The alerts and their detectors. [`Handle::alerts`] gives them.
pub struct Alerts<'a>(pub(super) &'a Handle);

impl Alerts<'_> {
    pub fn open(&self) -> Vec<OpenAlert> {
        open_alerts(&mut self.0.lock())
    }

    /// Whether an open alert says that the server of `mount` does not answer.
    pub fn is_unresponsive(&self, mount: &Mount) -> bool {
        self.0
            .lock()
            .detectors
            .alerts_about(mount)
            .any(|alert| alert.health() == Some(Health::Unresponsive))
    }

    /// The health that the open alerts give a mount, if any is about it.
    pub fn health_of(&self, mount: Uid) -> Option<Health> {
        let engine = self.0.lock();
        let alerts = engine.detectors.alerts_about(engine.keeper.table().get(mount)?);
        alerts.filter_map(|alert| alert.health()).min()
    }

    /// The pods that each of these alerts concerns, in the order of the alerts. Unlike an alert's own
    /// list of pods, these lists have no bound.
    pub fn owners(&self, alerts: &[OpenAlert]) -> Vec<BTreeSet<Owner>> {
        let engine = self.0.lock();
        let table = engine.keeper.table();
        let workloads = self.0.names.lock();
        let mut by_mounts = BTreeMap::<&str, Vec<Owner>>::new();
        if alerts.iter().any(|open| open.alert.health().is_some()) {
            for mount in table.uids().filter_map(|uid| table.get(uid)) {
                for alert in engine.detectors.alerts_about(mount) {
                    by_mounts.entry(&alert.id).or_default().extend(workloads.owners(&mount.target));
                }
            }
        }
        let owners = |OpenAlert { alert, workload, .. }: &OpenAlert| {
            let listed = alert.facts.targets.iter().flatten().chain(&alert.facts.target);
            let mut owners: BTreeSet<Owner> =
                listed.flat_map(|target| workloads.owners(target)).collect();
            owners.extend(by_mounts.get(&*alert.id).into_iter().flatten().cloned());
            if owners.is_empty() {
                owners.extend(workload.pod.clone().map(Owner::only));
            }
            owners
        };
        alerts.iter().map(owners).collect()
    }

    /// Adds a sink that gets each alert as it is raised.
    pub fn follow(&self, sink: &'static str) -> Arc<Queue<Numbered>> {
        let filter = Filter { types: Some(vec!["alert"]), ..Filter::new(CallFilter::Notable) };
        self.0.lock().publisher.hub.add_sink(sink, filter, ALERT_QUEUE_BYTES)
    }

    /// Shows the detectors something that was measured outside the engine. Gives the filesystems that
    /// they want a health check of.
    pub fn observe(&self, seen: &Observation<'_>) -> Vec<Dev> {
        let mut engine = self.0.lock();
        engine.observe(seen, Now::read());
        engine.wake_for_news();
        engine.detectors.take_health_check_requests()
    }

    /// Sets the list of the filesystems that the alerts cannot watch at present.
    pub fn report_unchecked(&self, unchecked: Vec<Unchecked>) {
        self.0.lock().unchecked = unchecked;
    }

    /// Changes after each of the loop's regular checks, so that checks outside the engine need no
    /// wake-ups of their own. Every receiver sees every check.
    pub fn regular_checks(&self) -> watch::Receiver<()> {
        self.0.lock().checks.done.subscribe()
    }
}
