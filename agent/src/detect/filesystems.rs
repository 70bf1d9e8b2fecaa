//! `filesystem_failed`, `filesystem_stalled` and `fuse_disconnected`: a filesystem's vitals show trouble.

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Context, Detector, MOST_NAMED, Observation, SECOND},
};
use crate::{
    event::{AlertKind, Facts, Health, Level, Text},
    table::{Dev, Mount},
    vitals::{Condition, Trouble},
};

/// Trouble must last this long. A FUSE server that stops in good order closes its connection a moment
/// before it unmounts.
const GRACE: u64 = SECOND * 2 / 5;

pub struct SickFilesystems {
    /// The values of health that this kind of alert is for.
    healths: &'static [Health],
    alerts: Alerts<Dev>,
    /// When the trouble of each filesystem was first seen.
    first_seen: HashMap<Dev, u64>,
}

impl SickFilesystems {
    pub fn new(kind: AlertKind, healths: &'static [Health]) -> Self {
        Self { healths, alerts: Alerts::new(kind, Level::Error), first_seen: HashMap::default() }
    }
}

impl Detector for SickFilesystems {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let Observation::Filesystems(conditions) = seen else { return };
        let (table, now) = (context.table, context.now.monotonic);
        let is_ours =
            |it: &&Condition| health_of(it).is_some_and(|health| self.healths.contains(&health));
        let sick: Vec<&Condition> = conditions.iter().filter(is_ours).collect();
        let is_sick = |dev: &Dev| sick.iter().any(|condition| condition.dev == *dev);
        self.first_seen.retain(|dev, _| is_sick(dev));
        let why =
            "it is no longer mounted here; `mountscope doctor` finds containers that still have it";
        self.alerts.clear_if(now, board, why, |dev, _| table.of_dev(*dev).next().is_none());
        let has_trouble =
            |dev: &Dev| conditions.iter().any(|it| it.dev == *dev && it.trouble.is_some());
        self.alerts.clear_if(now, board, "it shows no trouble now", |dev, _| !has_trouble(dev));
        let why = "it has trouble of another kind now, which `mountscope why` explains";
        self.alerts.clear_if(now, board, why, |dev, _| !is_sick(dev));

        for condition in sick {
            let known_for = now - *self.first_seen.entry(condition.dev).or_insert(now);
            // A freeze or a suspension that nobody waits for is a snapshot, and does no harm.
            let (age, threshold) = match health_of(condition) {
                Some(Health::Stalled) => (condition.waited, context.settings.stuck_after),
                _ => (Some(known_for), GRACE),
            };
            let targets = table.targets_of(condition.dev, MOST_NAMED);
            let Some(first) = targets.first().cloned() else { continue };
            let update = |facts: &mut Facts| {
                (facts.targets, facts.health) = (Some(targets.clone()), health_of(condition));
                (facts.device, facts.reason) = (condition.device.clone(), condition.cause.clone());
            };
            if age.is_some_and(|age| age >= threshold) {
                self.alerts.raise(condition.dev, now, board, || {
                    let mut facts =
                        Facts { age_ns: age, pods: Some(Vec::new()), ..Facts::default() };
                    update(&mut facts);
                    Finding { message: message(condition, &first), facts, process: None }
                });
            }
            self.alerts.amend(&condition.dev, board, update);
        }
    }

    fn alert_about(&self, mount: &Mount) -> Option<u64> {
        self.alerts.id_of(&mount.dev)
    }
}

fn health_of(condition: &Condition) -> Option<Health> {
    condition.trouble.as_ref().map(Trouble::health)
}

fn message(condition: &Condition, target: &Text) -> String {
    format!("{target} does not work, because {}: {}", condition.problem(), condition.remedy(target))
}

#[cfg(test)]
mod tests {
    use super::{AlertKind, Condition, Health, Observation, SECOND, SickFilesystems, Trouble};
    use crate::{
        detect::{Settings, trial::Trial},
        table::{Mount, Table},
    };

    /// Shows one state at each half second, and gives the types of the events at each.
    fn watch(health: &'static [Health], states: &[(Option<Trouble>, Option<u64>)]) -> Vec<String> {
        let detector = SickFilesystems::new(AlertKind::FilesystemStalled, health);
        let mut trial = Trial::new(detector, Settings { stuck_after: 3, ..Settings::default() });
        trial.table = Table::from_mounts(vec![Mount::default()]);
        let show = |(tick, (trouble, waited)): (u64, (Option<Trouble>, Option<u64>))| {
            let condition = Condition { trouble, waited, ..Condition::default() };
            trial.show(tick * SECOND / 2, Observation::Filesystems(&[condition]));
            trial.take_types().concat()
        };
        (0..).zip(states.to_vec()).map(show).collect()
    }

    #[test]
    fn a_freeze_is_an_alert_from_a_long_wait_until_the_thaw() {
        let frozen = |waited| (Some(Trouble::Frozen), waited);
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
        let dead = || (Some(Trouble::Disconnected), None);
        let states = [dead(), (None, None), dead(), dead()];
        assert_eq!(watch(&[Health::Disconnected], &states), ["", "", "", "alert"]);
    }
}
