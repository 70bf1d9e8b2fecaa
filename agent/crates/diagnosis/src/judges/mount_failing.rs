//! `mount_failing`: a mount on one target has failed three times in a row.

use mountscope_engine::{
    findings::{Affected, Draft},
    set_up::Streak,
};
use mountscope_model::{
    event::{Facts, FindingKind, Named},
    remedy::Remedy,
    units,
};

use super::Evidence;
use crate::health::{HealthChecker, MountFailure, general_advice};

/// Why the latest attempt of a streak has failed.
pub struct Account {
    /// Such as `with EBUSY (Device or resource busy). The device mapper's map ...`.
    pub words: String,
    pub logged: Option<String>,
    pub remedies: Vec<Remedy>,
}

pub fn account_for(streak: &Streak, checker: &HealthChecker) -> Option<Account> {
    let latest = streak.attempts.back()?;
    let errno = latest.error.as_ref().and_then(Named::known);
    if let Some(message) = &latest.message {
        let remedies = vec![Remedy::advice("remove the cause that this message names")];
        return Some(Account { words: format!("with \"{message}\""), logged: None, remedies });
    }
    let mut explanation = checker.explain_failure(&MountFailure {
        source: streak.source.as_ref(),
        fstype: streak.fstype.as_ref(),
        errno,
        started: latest.started,
        ended: latest.ended,
    });
    let error = match (&latest.error, errno) {
        (Some(error), Some(errno)) => format!("with {error} ({})", errno.desc()),
        (Some(error), None) => format!("with {error}"),
        (None, _) => "in its helper, before any mount call failed".to_owned(),
    };
    if explanation.remedies.is_empty() {
        explanation.remedies.push(general_advice(errno));
    }
    Some(Account {
        words: error + &explanation.in_words(),
        logged: explanation.logged,
        remedies: explanation.remedies,
    })
}

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let streaks: Vec<Streak> = evidence.engine.calls().set_ups(|set_ups, _| {
        set_ups.failures.all().filter(|streak| streak.is_finding).cloned().collect()
    });
    streaks.into_iter().filter_map(|streak| finding(streak, evidence)).collect()
}

fn finding(streak: Streak, evidence: &Evidence<'_>) -> Option<Draft> {
    let Account { words, logged, remedies } = account_for(&streak, evidence.checker)?;
    let place = streak.place().cloned();
    let Streak { source, target, destination, fstype, count, began, mut attempts, .. } = streak;
    let latest = attempts.pop_back()?;
    let what = match (&destination, &source, &fstype) {
        (Some(destination), ..) => format!(" of this volume into its container, on {destination},"),
        (None, Some(source), Some(fstype)) => format!(" of {source} as {fstype}"),
        (None, Some(source), None) => format!(" of {source}"),
        (None, None, _) => String::new(),
    };
    let problem = format!(
        "the mount{what} has failed {} in a row, most recently for {} {words}",
        units::counted(count, "time"),
        latest.process
    );
    let draft = Draft {
        remedies,
        began: Some(began),
        facts: Facts {
            target: target.clone(),
            source: source.clone(),
            error: latest.error,
            count: Some(count),
            reason: logged,
            ..Facts::default()
        },
        ..Draft::new(
            FindingKind::MountFailing,
            (&target, target.is_none().then_some(&source)),
            problem,
        )
    };
    Some(match place {
        Some(place) => draft.headed_by(Affected::at_home(vec![place]), None),
        None => draft,
    })
}
