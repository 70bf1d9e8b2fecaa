//! `replaced`, for a container that was given an automounter's directory and cannot see what is mounted in it.

use mountscope_engine::findings::{Affected, Draft};
use mountscope_model::{event::FindingKind, remedy::Remedy};

use super::Evidence;

pub const PROBLEM: &str = "it is a private copy of an automounter's directory, so what the automounter mounts never \
    arrives there, and opening it fails with \"Too many levels of symbolic links\"";
pub const ADVICE: &str = "give that volume mount `mountPropagation: HostToContainer`, which other runtimes call \
    rslave, and restart the container";

/// It takes a mount that the host has and the container lacks, since an automounter that nobody uses harms nobody.
pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let mut drafts = Vec::new();
    for container in &evidence.containers.all {
        // One that has merely come along inside a bind, such as of the host's root, is not what it was given.
        for trigger in container
            .private_automounts
            .iter()
            .filter(|trigger| container.source_of(&trigger.target).is_some())
        {
            let has = |dev| container.mounts.iter().any(|mount| mount.filesystem.mount.dev == dev);
            let has_missed_one = evidence.engine.last_table(|home| {
                let children = home
                    .entries_of_dev(trigger.dev)
                    .flat_map(|entry| home.children_of(entry.mount.id));
                children
                    .filter_map(|uid| home.get(uid))
                    .any(|mounted| !mounted.is_virtual() && !has(mounted.dev))
            });
            if has_missed_one {
                let affected = Affected {
                    containers: vec![container.affected(&trigger.target)],
                    ..Affected::default()
                };
                let subject = (container.view.mnt_ns, &trigger.target, trigger.dev);
                let draft = Draft::new(FindingKind::Replaced, subject, PROBLEM)
                    .headed_by(affected, Some("autofs".to_owned()));
                drafts.push(Draft {
                    remedies: vec![Remedy::advice(ADVICE)],
                    is_symptom: true,
                    ..draft
                });
            }
        }
    }
    drafts
}
