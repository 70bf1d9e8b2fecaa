//! `run --auto-fix`: carries out the actions that need no force, as soon as they become possible.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use mountscope_engine::findings::{Draft, Id, Shown};
use mountscope_model::{
    answers::Finding,
    backoff::Backoff,
    event::{FindingKind, FixAction, FixKind, FixResult, Process, Time},
};
use tokio::time::Instant;

use crate::{Fixer, Scope};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
/// A mount that has needed this many actions, with no quiet period between them, is left to a person.
const MAX_ACTIONS: u32 = 5;
const QUIET_PERIOD: Duration = Duration::from_secs(600);
/// The plan is made again this often even if nothing seems to have changed.
const REPLAN_PERIOD: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_ACTIONS: usize = 4;

/// What has been done for one mount of late.
struct History {
    backoff: Backoff,
    next_turn: Instant,
    last_needed: Instant,
    is_given_up: bool,
}

#[derive(Debug, Eq, PartialEq)]
enum Decision {
    Act,
    WaitUntil(Instant),
    GiveUp,
    HasGivenUp,
}

#[derive(Default)]
struct Histories(HashMap<Id, History>);

fn subject_of(action: &FixAction) -> Id {
    match action.containers.first() {
        Some(mount) => Id::of((mount.mnt_ns, mount.pid, &mount.target)),
        None => Id::of(action.targets.first()),
    }
}

impl Histories {
    fn decide(&mut self, subject: Id, now: Instant) -> Decision {
        self.0.retain(|_, history| now - history.last_needed < QUIET_PERIOD);
        let Some(history) = self.0.get_mut(&subject) else { return Decision::Act };
        history.last_needed = now;
        match history.backoff.failures() {
            _ if now < history.next_turn => Decision::WaitUntil(history.next_turn),
            ..MAX_ACTIONS => Decision::Act,
            _ if std::mem::replace(&mut history.is_given_up, true) => Decision::HasGivenUp,
            _ => Decision::GiveUp,
        }
    }

    fn note_action(&mut self, subject: Id, now: Instant) {
        let history = self.0.entry(subject).or_insert(History {
            backoff: BACKOFF,
            next_turn: now,
            last_needed: now,
            is_given_up: false,
        });
        history.next_turn = now + history.backoff.next_delay();
    }
}

impl Fixer {
    /// `daemon` is this process, which the events name as having asked.
    pub async fn keep_fixing(self, allowed: Vec<FixKind>, daemon: Arc<Process>) {
        let is_allowed = |draft: &Draft| {
            draft.is_in_scope
                && draft
                    .fix
                    .is_some_and(|offer| !offer.needs_force && allowed.contains(&offer.action))
        };
        let mut checks = self.engine.findings().regular_checks();
        let mut histories = Histories::default();
        let mut planned_for = None;
        let mut replan_at = Instant::now();
        while checks.changed().await.is_ok() {
            if !self.engine.findings().any(is_allowed) {
                continue;
            }
            let findings = self.findings_for(&allowed);
            let situation = Some(self.fingerprint(&findings));
            if situation == planned_for && Instant::now() < replan_at {
                continue;
            }
            planned_for = situation;
            replan_at = Instant::now() + REPLAN_PERIOD;
            let mut due = Vec::new();
            let actions = self.plan(&findings, &Scope::Node).await.actions;
            for planned in actions
                .into_iter()
                .filter(|planned| planned.work.is_some() && !planned.action.needs_force)
            {
                match histories.decide(subject_of(&planned.action), Instant::now()) {
                    Decision::Act => due.push(planned),
                    Decision::WaitUntil(time) => replan_at = replan_at.min(time),
                    Decision::GiveUp => {
                        let message = format!(
                            "--auto-fix has given up on it after {MAX_ACTIONS} tries. Find out why it keeps failing, \
                             and then run `mountscope fix`"
                        );
                        self.report(
                            FixAction { result: FixResult::Refused, message, ..planned.action },
                            &daemon,
                        );
                    }
                    Decision::HasGivenUp => {}
                }
            }
            let work =
                Vec::from_iter(due.into_iter().map(|planned| self.carry_out(planned, &daemon)));
            let mut results = stream::iter(work).buffer_unordered(MAX_CONCURRENT_ACTIONS);
            while let Some((action, is_news)) = results.next().await {
                if is_news {
                    histories.note_action(subject_of(&action), Instant::now());
                    replan_at = Instant::now();
                    self.report(action, &daemon);
                }
            }
        }
    }

    /// All open findings, with an offer only on those that may be acted on now.
    fn findings_for(&self, allowed: &[FixKind]) -> Vec<Finding> {
        let orphaned_before = Time::now().before(FindingKind::Orphaned.properties().alerts_after);
        let mut findings = Vec::from_iter(
            self.engine.findings().list(Shown::Open).into_iter().map(|report| report.finding),
        );
        for finding in &mut findings {
            let is_early = finding.kind == FindingKind::Orphaned
                && finding.since.is_none_or(|since| since > orphaned_before);
            finding
                .fix
                .take_if(|offer| is_early || offer.needs_force || !allowed.contains(&offer.action));
        }
        findings
    }

    /// Changes whenever the plan might.
    fn fingerprint(&self, findings: &[Finding]) -> Id {
        let mounts = self.engine.last_table(|home| {
            home.remote().fold(0, |sum: u64, mount| sum.wrapping_add(mount.uid.0))
        });
        let summary = |finding: &Finding| {
            let containers = Vec::from_iter(
                finding.containers.iter().map(|mount| (mount.mnt_ns, &mount.target)),
            );
            Id::of((&finding.id, &finding.targets, containers, finding.fix.is_some()))
        };
        Id::of((mounts, Vec::from_iter(findings.iter().map(summary))))
    }

    fn report(&self, action: FixAction, daemon: &Arc<Process>) {
        tracing::info!(
            "{} {}: {}",
            action.action,
            action.result,
            mountscope_model::event::harmless(&action.message)
        );
        self.engine.stream().report_fix(action, daemon.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::{Decision, Duration, Histories, Id, Instant, MAX_ACTIONS, QUIET_PERIOD};

    #[test]
    fn a_mount_that_keeps_dying_is_waited_for_longer_and_then_given_up_until_it_has_been_quiet() {
        let [subject, other] = [Id::of(1), Id::of(2)];
        let mut histories = Histories::default();
        let mut now = Instant::now();
        let mut pauses = Vec::new();
        for _ in 0..MAX_ACTIONS {
            assert_eq!(histories.decide(subject, now), Decision::Act);
            histories.note_action(subject, now);
            let Decision::WaitUntil(time) = histories.decide(subject, now) else {
                panic!("it does not wait")
            };
            pauses.push(time - now);
            now = time;
        }
        assert!(
            pauses[..4].is_sorted()
                && pauses[0] <= Duration::from_secs(1)
                && pauses[3] > Duration::from_secs(6),
            "{pauses:?}"
        );
        assert_eq!(
            [subject, subject, other].map(|id| histories.decide(id, now)),
            [Decision::GiveUp, Decision::HasGivenUp, Decision::Act]
        );
        assert_eq!(histories.decide(subject, now + QUIET_PERIOD), Decision::Act);
    }
}
