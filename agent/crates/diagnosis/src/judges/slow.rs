//! `slow`: a filesystem completes its requests, but they have long been slow.

use mountscope_engine::findings::Draft;
use mountscope_model::{event::FindingKind, fstype::Driver, remedy::Remedy, table::Dev, units};

use super::{Evidence, filesystems::of_symptom};
use crate::{
    evidence::{filesystems::Backing, symptoms::slowness::Episode},
    health::CHECK_FUSE_SERVER,
};

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let is_slow = |(dev, episode): &(Dev, &Episode)| {
        // A request that has timed out or was killed has taken long too.
        episode.has_lasted
            && evidence.checker.progress.completed(*dev) >= Some(episode.since)
            && evidence.filesystems.faults_of(*dev).all(|fault| fault.allows_lookups())
    };
    evidence
        .symptoms
        .meters
        .slow()
        .filter(is_slow)
        .map(|(dev, episode)| finding(dev, episode, evidence))
        .collect()
}

fn finding(dev: Dev, episode: &Episode, evidence: &Evidence<'_>) -> Draft {
    let latency = episode.latency();
    let usual = evidence.symptoms.meters.get(dev).and_then(|meter| meter.slowness.usual());
    let usual = usual
        .filter(|usual| *usual < latency / 2)
        .map(|usual| format!(", where {} is usual", units::elapsed(usual)));
    let problem = format!(
        "its requests take {} on average{}",
        units::elapsed(latency),
        usual.unwrap_or_default()
    );
    let mut draft = of_symptom(evidence, FindingKind::Slow, dev, problem, |_| true);
    let advice = match evidence.filesystems.backings.get(&dev) {
        Some(Backing::Server(Driver::Fuse)) => CHECK_FUSE_SERVER,
        Some(Backing::Server(_)) => "check its server and the network",
        _ => "check its disk and that disk's limits",
    };
    draft.remedies = vec![
        Remedy::advice(advice),
        Remedy::command("see how much it is asked to do", "mountscope volumes"),
    ];
    draft.began = Some(episode.since);
    draft.facts.latency_ns = Some(units::nanoseconds(latency));
    draft
}
