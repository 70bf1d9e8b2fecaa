//! A broken layer is a finding for each filesystem on it, even an idle one. And every finding of a filesystem names
//! the lowest layer that is broken, with what to do about that.

use foldhash::HashSet;
use mountscope_engine::findings::{Draft, Id};
use mountscope_model::{
    event::{AlertCause, FindingKind, Health, LayerKind},
    table::{Dev, Mount},
};

use super::{Evidence, filesystems::of_symptom};
use crate::{
    evidence::filesystems::Backing,
    stack::{Assembler, Defect, Effect, Node},
};

/// The findings that the layers add to `others`.
pub fn judge(evidence: &Evidence<'_>, others: &[Draft]) -> Vec<Draft> {
    let sick: HashSet<Dev> = others.iter().filter_map(|draft| draft.affected.filesystem).collect();
    if !evidence.devices.has_defect()
        && !evidence.devices.under_loops().any(|dev| sick.contains(&dev))
    {
        return Vec::new();
    }
    let assembler = Assembler::new(evidence, others);
    let on_disks = evidence
        .filesystems
        .backings
        .iter()
        .filter(|(_, backing)| matches!(backing, Backing::Disks(_)));
    let finding = |dev: Dev| {
        let stack = assembler.stack_of(dev, &[]);
        let effect = stack.effect_from_below()?;
        let is_told = |other: &Draft| {
            other.affected.filesystem == Some(dev)
                && (other.kind == effect.finding()
                    || other.kind <= FindingKind::Stalled && effect > Effect::Degraded)
        };
        let is_hurt = |mount: &Mount| effect != Effect::Full || mount.is_writable();
        let mut draft = of_symptom(evidence, effect.finding(), dev, String::new(), is_hurt);
        if others.iter().any(is_told) || draft.affected.is_empty() {
            return None;
        }
        let broken = stack.broken_below();
        let lowest = broken.last()?;
        let delay = match effect {
            // A freeze that nobody waits for does no harm. Once somebody does, the loop device is seen to stall.
            Effect::Stalled if lowest.layer.state == "frozen" => None,
            Effect::Stalled => Some(evidence.engine.stuck_after()),
            _ => draft.alerts[0].after,
        };
        draft.alerts[0].after = delay;
        if effect == Effect::Failed {
            draft.alerts[0].subject = Id::of(dev);
        }
        draft.seen = (lowest.layer.kind != LayerKind::Filesystem && evidence.devices.has_defect())
            .then_some(evidence.devices.seen);
        Some(Draft { is_from_below: true, ..draft })
    };
    on_disks.filter_map(|(dev, _)| finding(*dev)).collect()
}

/// Gives each finding of a filesystem its cause.
pub fn explain(evidence: &Evidence<'_>, drafts: &mut [Draft]) {
    let assembler = Assembler::new(evidence, &*drafts);
    let stack_of = |draft: &Draft| {
        let dev = draft
            .affected
            .filesystem
            .filter(|_| Health::of(draft.kind).is_some() || draft.is_from_below)?;
        Some(assembler.stack_of(dev, &[draft.kind]))
    };
    let stacks: Vec<Option<Node>> = drafts.iter().map(stack_of).collect();
    for (draft, stack) in drafts.iter_mut().zip(stacks) {
        stack.iter().for_each(|stack| name_cause(draft, stack));
    }
}

fn name_cause(draft: &mut Draft, stack: &Node) {
    let broken =
        Some(stack.broken_below()).filter(|_| may_explain(stack, draft.kind)).unwrap_or_default();
    let cause = broken.last().copied().unwrap_or(stack);
    draft.facts.cause = Some(AlertCause::Layer(cause.layer.clone().into()));
    let with_words: Vec<(&Node, &Defect)> = broken
        .iter()
        .filter_map(|node| {
            Some((*node, node.defect.as_ref().filter(|defect| !defect.predicate.is_empty())?))
        })
        .collect();
    // A device that the device mapper has suspended is named by the filesystem's own fault.
    let is_told = |node: &Node| {
        node.layer.depth == 1
            && node.layer.state == "suspended"
            && draft.kind == FindingKind::Stalled
    };
    if let Some((lowest, defect)) = with_words.last().filter(|(lowest, _)| !is_told(lowest)) {
        let mut words = format!("{} {}", lowest.layer.in_words(), defect.predicate);
        // The highest says what that means for the filesystem, as when it was the last path.
        if let [(highest, its_defect), .., _] = with_words[..] {
            let consequence = its_defect.predicate.split(", so ").next().unwrap_or_default();
            words = format!("{} {consequence}, and {words}", highest.layer.in_words());
        }
        if lowest.layer.kind == LayerKind::FuseServer && lowest.layer.state == "disconnected" {
            draft.problem = draft.problem.replace("has exited", "has lost its connection");
        }
        draft.problem = match &*draft.problem {
            "" => words,
            problem => format!("{problem}. The cause: {words}"),
        };
        let remedies = with_words
            .iter()
            .rev()
            .map(|(_, defect)| &defect.remedies)
            .find(|remedies| !remedies.is_empty());
        // What is only waiting goes on by itself once the cause has gone. What has failed has still to be repaired.
        let is_only_waiting = matches!(
            draft.kind,
            FindingKind::Stalled
                | FindingKind::Unresponsive
                | FindingKind::Blocked
                | FindingKind::Slow
        );
        if let Some(remedies) = remedies {
            let keeps_own = !is_only_waiting
                || lowest.layer.kind == LayerKind::FuseServer && lowest.layer.depth == 1;
            let own = std::mem::replace(&mut draft.remedies, remedies.clone());
            draft.remedies.extend(own.into_iter().filter(|_| keeps_own));
        }
    }
    if let Some(freezer) =
        cause.layer.process.as_ref().filter(|_| cause.layer.kind == LayerKind::Filesystem)
    {
        let pod =
            cause.layer.pod.as_ref().map(|pod| format!(", of the pod {pod}")).unwrap_or_default();
        draft.problem.push_str(&format!(". It was frozen by {}{pod}", freezer.with_parent()));
    }
}

/// Whether what is broken under a filesystem can account for a finding of this kind.
fn may_explain(stack: &Node, kind: FindingKind) -> bool {
    match (kind, stack.effect_from_below()) {
        (FindingKind::Full, effect) => effect == Some(Effect::Full),
        (kind, Some(Effect::Degraded)) => matches!(kind, FindingKind::Degraded | FindingKind::Slow),
        _ => true,
    }
}
