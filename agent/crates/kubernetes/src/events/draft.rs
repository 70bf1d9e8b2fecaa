//! Words an alert for those who look at one pod or one claim.

use mountscope_engine::{
    findings::{AlertReport, Topic},
    workload::Owner,
};
use mountscope_model::{
    errors::shortened,
    event::{AlertKind, FixResult, Pod, Time, harmless},
};
use serde::Serialize;

/// The API server takes 1,024 bytes. Some are left for saying that the alert has ended.
const MAX_NOTE_BYTES: usize = 960;

/// A reference to a pod or a claim, as an Event has it.
#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Object {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// What makes two drafts repeats of each other, so that they become one Event.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Subject {
    pub object: Object,
    pub kind: Topic,
    pub volume: Option<String>,
    /// The server, the finding or the error, where an alert has one.
    pub cause: String,
}

/// An alert as it is worded for one pod or one claim, before it is written as an Event.
#[derive(Clone, Debug)]
pub struct Draft {
    pub subject: Subject,
    /// The id of the alert. A later alert has a higher one.
    pub alert: u64,
    pub raised: Time,
    pub note: String,
}

/// The drafts for a pod and for its claim. There is none for a pod whose name is not known yet, or
/// that has been deleted.
pub fn for_owner(
    open: &AlertReport,
    owner: &Owner,
    node: &str,
) -> impl Iterator<Item = Draft> + use<> {
    let facts = &open.facts;
    let Pod { uid, name, namespace } = owner.pod.clone();
    let object =
        |kind, namespace, name, uid| Object { api_version: "v1", kind, namespace, name, uid };
    let pod = namespace
        .zip(name)
        .filter(|_| !owner.is_gone)
        .map(|(namespace, name)| object("Pod", namespace, name, uid));
    let claim = owner.claim.clone();
    let claim = claim.and_then(|claim| {
        Some(object("PersistentVolumeClaim", claim.namespace, claim.name, claim.uid?))
    });
    let cause =
        format!("{:?}", (&facts.server, facts.port, facts.finding, &facts.error, owner.is_inside));
    let kind = open.kind;
    let volume = owner.volume.clone();
    let raised = open.raised;
    let alert = open.id;
    let note = note(open, owner, node);
    pod.into_iter().chain(claim).map(move |object| Draft {
        subject: Subject { object, kind, volume: volume.clone(), cause: cause.clone() },
        alert,
        raised,
        note: note.clone(),
    })
}

/// The reason as Kubernetes writes them, such as `NfsUnresponsive` or `RebindDone`, and the Event's type and action.
pub fn labels(topic: Topic) -> (String, &'static str, &'static str) {
    match topic {
        Topic::Alert(AlertKind::Of(finding)) => (format!("{finding:?}"), "Warning", "Diagnose"),
        Topic::Alert(kind) => (format!("{kind:?}"), "Warning", "Diagnose"),
        Topic::Fix(action, result) => (
            format!("{action:?}{result:?}"),
            if result == FixResult::Done { "Normal" } else { "Warning" },
            "Fix",
        ),
    }
}

fn note(open: &AlertReport, owner: &Owner, node: &str) -> String {
    let volume = match (&owner.claim, &owner.volume) {
        (Some(claim), _) => format!("Claim {}: ", claim.name),
        (None, Some(volume)) if owner.is_inside => format!("A mount inside the volume {volume}: "),
        (None, Some(volume)) => format!("Volume {volume}: "),
        (None, None) => String::new(),
    };
    let offer =
        open.fix.map(|offer| offer.in_words(&offer.command_for(&owner.pod))).unwrap_or_default();
    let end =
        harmless(&format!("{offer:.400}. For more, run `mountscope doctor` on node {node:.253}."));
    let text = harmless(&format!("{volume}{}", open.words));
    shortened(&text, MAX_NOTE_BYTES.saturating_sub(end.len())) + &end
}

#[cfg(test)]
mod tests {
    use mountscope_model::event::{Facts, FindingKind};

    use super::{AlertReport, MAX_NOTE_BYTES, Owner, Pod, Time, for_owner};

    #[test]
    fn a_long_and_hostile_message_fits_and_keeps_its_remedy() {
        let open = AlertReport {
            id: 1,
            kind: super::Topic::Alert(FindingKind::CallStuck.alert()),
            fix: None,
            raised: Time(0),
            facts: Facts::default(),
            words: format!("mount on /\u{1b}[2J\n{} is stuck: check the server", "é".repeat(4000)),
            owners: Default::default(),
        };
        let named = Some("a".to_owned());
        let pod = Pod { uid: "u".to_owned(), name: named.clone(), namespace: named };
        let owner = Owner::only(pod);
        let note = for_owner(&open, &owner, &"n".repeat(300)).next().unwrap().note;
        assert!(note.len() <= MAX_NOTE_BYTES && !note.contains(char::is_control), "{note}");
        assert!(
            note.starts_with("mount on /") && note.contains("check the server. For more"),
            "{note}"
        );
    }
}
