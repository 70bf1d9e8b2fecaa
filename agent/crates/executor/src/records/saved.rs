//! The form in which the executor's records are saved, and how a restarted daemon finds each record's mount.

use mountscope_engine::sources::Uids;
use mountscope_model::{
    event::Text,
    table::{Dev, Mount, Table, Uid},
};
use serde::{Deserialize, Serialize};

use super::{Record, Released};

#[derive(Serialize, Deserialize)]
pub enum Saved {
    Mount { mount: Identity, target: Text, record: Box<Record>, copied: Vec<Identity> },
    Disk(Released),
}

/// Tells a mount from the later ones that get its id.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    id: u32,
    /// The kernel's unique id, which settles the matter. Only some table sources know it, from Linux 6.8.
    unique_id: Option<u64>,
    parent: u32,
    pub dev: Dev,
    fstype: Text,
    root: Option<Text>,
    source: Option<Text>,
}

impl Identity {
    pub fn of(mount: &Mount) -> Self {
        Self {
            id: mount.id,
            unique_id: Uids::survives_restart(mount.uid).then_some(mount.uid.0),
            parent: mount.parent,
            dev: mount.dev,
            fstype: mount.fstype.clone(),
            // A bind's root changes with its source's name, so only its last part is kept.
            root: mount.root.as_ref().map(|root| last_name(root)),
            source: mount.source.clone(),
        }
    }

    pub fn find(&self, table: &Table) -> Option<Uid> {
        let mount = table.by_id(self.id)?;
        let now = Self::of(mount);
        let agree = |then: &Option<Text>, now: &Option<Text>| {
            then.is_none() || now.is_none() || then == now
        };
        let is_same = match self.unique_id.zip(now.unique_id) {
            Some((then, now)) => then == now,
            None => {
                (self.parent, self.dev, &self.fstype) == (now.parent, now.dev, &now.fstype)
                    && agree(&self.root, &now.root)
                    && agree(&self.source, &now.source)
            }
        };
        is_same.then_some(mount.uid)
    }
}

fn last_name(root: &[u8]) -> Text {
    let root = root.strip_suffix(b"//deleted").unwrap_or(root);
    Text::copy(mountscope_model::table::path::components(root).next_back().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use mountscope_model::table::Dev;
    use mountscope_worker::{protocol::Superblock, spec::Publication};
    use serde_json::json;

    use super::Released;

    /// A daemon reads the records of the one that it replaces in an upgrade.
    #[test]
    fn the_fields_of_a_record_keep_their_names() {
        let disk = Superblock {
            dev: Dev { major: 8, minor: 1 },
            fstype: "ext4".into(),
            source: "/dev/sda1".into(),
            is_read_only: false,
        };
        let saved =
            json!({"target": "/a", "disk": disk, "why_unflushed": "cut short", "is_free": false});
        let released: Released = serde_json::from_str(&saved.to_string()).unwrap();
        assert_eq!(released.why_unflushed.as_deref(), Some("cut short"));

        let saved = r#"{"volume": "v", "is_exclusive": true, "namespaces": {}}"#;
        assert!(serde_json::from_str::<Publication>(saved).unwrap().is_exclusive);
    }
}
