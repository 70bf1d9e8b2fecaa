//! Words an alert for those who look at one pod or one claim.

use mountscope_engine::workload::Owner;
use mountscope_model::{
    answers::OpenAlert,
    errors::shortened,
    event::{AlertKind, Facts, Health, Pod, Time, harmless},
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
    pub kind: AlertKind,
    pub volume: Option<String>,
    /// The server, the health or the error, where an alert has one.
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
    open: &OpenAlert,
    owner: &Owner,
    node: &str,
) -> impl Iterator<Item = Draft> + use<> {
    let facts = &open.alert.facts;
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
        format!("{:?}", (&facts.server, facts.port, facts.health, &facts.error, owner.is_inside));
    let kind = open.alert.kind;
    let volume = owner.volume.clone();
    let raised = open.since;
    let alert = open.alert.id.parse().unwrap_or_default();
    let note = note(open, owner, node);
    pod.into_iter().chain(claim).map(move |object| Draft {
        subject: Subject { object, kind, volume: volume.clone(), cause: cause.clone() },
        alert,
        raised,
        note: note.clone(),
    })
}

/// The kind of an alert as Kubernetes writes reasons, such as `NfsUnresponsive`.
pub fn reason(kind: AlertKind) -> String {
    format!("{kind:?}")
}

fn note(open: &OpenAlert, owner: &Owner, node: &str) -> String {
    let volume = match (&owner.claim, &owner.volume) {
        (Some(claim), _) => format!("Claim {}: ", claim.name),
        (None, Some(volume)) if owner.is_inside => format!("A mount inside the volume {volume}: "),
        (None, Some(volume)) => format!("Volume {volume}: "),
        (None, None) => String::new(),
    };
    // The message of an alert about a filesystem names one of its mounts, which may be another tenant's.
    let fault =
        of_filesystem(open.alert.kind, &open.alert.facts).unwrap_or_else(|| open.message.clone());
    let end = harmless(&format!(". For more, run `mountscope doctor` on node {node:.253}."));
    let text = harmless(&format!("{volume}{fault}"));
    shortened(&text, MAX_NOTE_BYTES.saturating_sub(end.len())) + &end
}

/// Says what is wrong with a filesystem, and what the owner of a pod can do about it.
fn of_filesystem(kind: AlertKind, facts: &Facts) -> Option<String> {
    let device = facts.device.as_deref().unwrap_or("its device");
    let server = facts.server.as_deref().unwrap_or("of this volume");
    let port = facts.port.map(|port| format!(" (port {port})")).unwrap_or_default();
    let logged = facts.reason.as_ref().map(|reason| format!(" (the kernel logged \"{reason}\")"));
    let logged = logged.unwrap_or_default();
    let hangs = "does not answer, so whatever touches the volume hangs";
    let repair = "Stop the pods that use it, check the disk, repair the filesystem with fsck, and start \
                  them again";
    Some(match kind {
        AlertKind::NfsUnresponsive => {
            format!("the NFS server {server}{port} {hangs}. Check that server and the network")
        }
        AlertKind::SmbUnresponsive => {
            format!("the SMB server {server} {hangs}. Check that server and the network")
        }
        AlertKind::FuseUnresponsive => format!(
            "its FUSE server {hangs}. Check that server, which usually runs in the CSI driver's pod on \
             this node, and restart it if it is stuck"
        ),
        AlertKind::FuseDisconnected => {
            "its FUSE server has exited, so every access fails with \"Transport endpoint is not \
             connected\". Delete the pods that use it, so that it is mounted afresh"
                .to_owned()
        }
        AlertKind::FilesystemFailed if facts.health == Some(Health::ReadOnly) => format!(
            "the kernel has made the filesystem on {device} read-only after an error{logged}. {repair}"
        ),
        AlertKind::FilesystemFailed => format!(
            "the filesystem on {device} has failed, because it has shut down or its disk has \
             gone{logged}. {repair}"
        ),
        AlertKind::FilesystemStalled => format!(
            "the filesystem on {device} is stalled, because it is frozen or its disk finishes nothing, so \
             writers hang. Unless a snapshot is under way, check the disk"
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::{AlertKind, Facts, MAX_NOTE_BYTES, OpenAlert, Owner, Pod, Time, for_owner};
    use mountscope_model::event::{Alert, Workload};

    #[test]
    fn a_long_and_hostile_message_fits_and_keeps_its_remedy() {
        let open = OpenAlert {
            alert: Alert {
                id: "1".to_owned(),
                kind: AlertKind::CallStuck,
                facts: Facts::default(),
            },
            since: Time(0),
            message: format!(
                "mount on /\u{1b}[2J\n{} is stuck: check the server",
                "é".repeat(4000)
            ),
            process: None,
            workload: Workload::default(),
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
