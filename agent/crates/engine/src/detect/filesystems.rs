//! `filesystem_failed`, `filesystem_stalled` and `fuse_disconnected`: a passive check has found a fault.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_model::{
    event::{AlertKind, Facts, Health, Level, Text},
    table::{Dev, Mount},
    units,
};
use mountscope_sys::clock::Monotonic;

use super::{
    detector::{Context, Detector, MAX_NAMED, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};
use crate::passive_checks::{Condition, Fault};

/// A fault must last this long. A FUSE server that stops in good order closes its connection a moment
/// before it unmounts.
const GRACE: Duration = Duration::from_millis(400);

pub struct SickFilesystems {
    /// The values of health that this kind of alert is for.
    healths: &'static [Health],
    alerts: Alerts<Dev>,
    /// When the fault of each filesystem was first seen.
    first_seen: HashMap<Dev, Monotonic>,
}

impl SickFilesystems {
    pub fn new(kind: AlertKind, healths: &'static [Health]) -> Self {
        Self { healths, alerts: Alerts::new(kind, Level::Error), first_seen: HashMap::default() }
    }
}

impl Detector for SickFilesystems {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let Observation::Filesystems(conditions) = seen else { return };
        let table = context.table;
        let now = context.now.monotonic;
        let is_ours = |condition: &&Condition| {
            health_of(condition).is_some_and(|health| self.healths.contains(&health))
        };
        let sick: Vec<&Condition> = conditions.iter().filter(is_ours).collect();
        let is_sick = |dev: &Dev| sick.iter().any(|condition| condition.dev == *dev);
        self.first_seen.retain(|dev, _| is_sick(dev));
        let why =
            "it is no longer mounted here; `mountscope doctor` finds containers that still have it";
        self.alerts.clear_if(now, open_alerts, why, |dev, _| table.of_dev(*dev).next().is_none());
        let has_fault = |dev: &Dev| {
            conditions.iter().any(|condition| condition.dev == *dev && condition.fault.is_some())
        };
        self.alerts.clear_if(now, open_alerts, "it shows no fault now", |dev, _| !has_fault(dev));
        let why = "it has a fault of another kind now, which `mountscope why` explains";
        self.alerts.clear_if(now, open_alerts, why, |dev, _| !is_sick(dev));

        for condition in sick {
            let known_for = now - *self.first_seen.entry(condition.dev).or_insert(now);
            // A freeze or a suspension that nobody waits for is a snapshot, and does no harm.
            let (age, threshold) = match health_of(condition) {
                Some(Health::Stalled) => (condition.waited, context.settings.stuck_after),
                _ => (Some(known_for), GRACE),
            };
            let targets = table.targets_of(condition.dev, MAX_NAMED);
            let Some(first) = targets.first().cloned() else { continue };
            let update = |facts: &mut Facts| {
                facts.targets = Some(targets.clone());
                facts.health = health_of(condition);
                facts.device = condition.device.clone();
                facts.reason = condition.cause.clone();
            };
            if age.is_some_and(|age| age >= threshold) {
                self.alerts.raise(condition.dev, now, open_alerts, || {
                    let mut facts = Facts {
                        age_ns: age.map(units::nanoseconds),
                        pods: Some(Vec::new()),
                        ..Facts::default()
                    };
                    update(&mut facts);
                    NewAlert { message: message(condition, &first), facts, process: None }
                });
            }
            self.alerts.amend(&condition.dev, open_alerts, update);
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts.id_of(&mount.dev)
    }
}

fn health_of(condition: &Condition) -> Option<Health> {
    condition.fault.as_ref().map(Fault::health)
}

fn message(condition: &Condition, target: &Text) -> String {
    format!("{target} does not work, because {}: {}", condition.problem(), condition.remedy(target))
}

#[cfg(test)]
mod tests {
    use super::{AlertKind, Condition, Fault, Health, Observation, SickFilesystems};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };
    use mountscope_model::table::{Mount, Table};

    /// Shows one state at each half second, and gives the types of the events at each.
    fn watch(health: &'static [Health], states: &[(Option<Fault>, Option<u32>)]) -> Vec<String> {
        let detector = SickFilesystems::new(AlertKind::FilesystemStalled, health);
        let mut trial =
            Trial::new(detector, Settings { stuck_after: 3 * SECOND, ..Settings::default() });
        trial.table = Table::from_mounts(vec![Mount::default()]);
        let show = |(tick, (fault, waited)): (u32, (Option<Fault>, Option<u32>))| {
            let waited = waited.map(|seconds| seconds * SECOND);
            let condition = Condition { fault, waited, ..Condition::default() };
            trial.show(tick * SECOND / 2, Observation::Filesystems(&[condition]));
            trial.take_types().concat()
        };
        (0..).zip(states.to_vec()).map(show).collect()
    }

    #[test]
    fn a_freeze_is_an_alert_from_a_long_wait_until_the_thaw() {
        let frozen = |waited| (Some(Fault::Frozen), waited);
        let states = [
            frozen(None),
            frozen(None),
            frozen(Some(2)),
            frozen(Some(3)),
            frozen(None),
            (None, None),
        ];
        assert_eq!(watch(&[Health::Stalled], &states), ["", "", "", "alert", "", "alert.cleared"]);
    }

    #[test]
    fn a_disconnection_that_is_seen_only_once_raises_nothing() {
        let dead = || (Some(Fault::Disconnected), None);
        let states = [dead(), (None, None), dead(), dead()];
        assert_eq!(watch(&[Health::Disconnected], &states), ["", "", "", "alert"]);
    }
}
