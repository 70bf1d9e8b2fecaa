//! Parses the parts of an event that `trace`, `profile` and `top` need.
//!
//! Unlike `Event`, a [`Record`] is parsed in one pass, and accepts types of event and names that
//! this version does not know.

use mountscope_model::event::{
    AlertKind, Call, CallFilter, CallId, CallSource, Claim, ContainerSetup, FindingKind, Helper,
    Level, Lost, Named, NfsTimeout, Pod, Process, StepKind, Text, Time,
};
use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeOwned, IgnoredAny,
        value::{self, StrDeserializer},
    },
};

use super::bounded::{LARGEST, NAME_BYTES, clip};

/// The types of event that these commands recognise by name. They recognise the other types by
/// which fields are present.
#[derive(Clone, Copy, Eq, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum EventType {
    #[strum(serialize = "mount.added")]
    MountAdded,
    #[strum(serialize = "mount.removed")]
    MountRemoved,
    #[strum(serialize = "alert")]
    Alert,
    #[strum(serialize = "alert.cleared")]
    AlertCleared,
}

mountscope_model::wire_name_from_strum!(EventType);

#[derive(Deserialize)]
pub struct Record {
    pub v: u32,
    #[serde(rename = "type")]
    pub kind: Named<EventType>,
    pub time: Time,
    #[serde(default)]
    pub node: String,
    #[serde(default)]
    pub instance: String,
    pub seq: Option<u64>,
    #[serde(default, deserialize_with = "if_known")]
    pub level: Option<Level>,
    pub message: Option<String>,
    pub process: Option<Process>,
    pub requested_by: Option<Process>,
    pub pod: Option<Pod>,
    pub ready: Option<Ready>,
    pub call: Option<Call>,
    pub setup: Option<ContainerSetup>,
    pub call_id: Option<CallId>,
    pub mount: Option<Place>,
    pub previous: Option<Place>,
    pub operation: Option<Place>,
    pub io_error: Option<Place>,
    pub step: Option<RecordedStep>,
    /// Only whether there is one is of interest.
    pub volume: Option<IgnoredAny>,
    pub helper: Option<Helper>,
    pub nfs: Option<NfsTimeout>,
    pub alert: Option<Alert>,
    pub lost: Option<Lost>,
}

#[derive(Deserialize)]
pub struct Ready {
    #[serde(default, deserialize_with = "if_known")]
    pub calls: Option<CallFilter>,
    #[serde(default, deserialize_with = "if_known")]
    pub call_source: Option<CallSource>,
}

/// Reads the name of an enum's value, and takes a name that this version lacks as `None`.
fn if_known<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let name = Option::<String>::deserialize(from)?;
    Ok(name.and_then(|name| T::deserialize(StrDeserializer::<value::Error>::new(&name)).ok()))
}

#[derive(Deserialize)]
pub struct Place {
    pub target: Option<Text>,
    pub fstype: Option<Text>,
    pub dev: Option<Text>,
}

#[derive(Deserialize)]
pub struct RecordedStep {
    pub kind: Named<StepKind>,
    pub target: Option<Text>,
    pub device: Option<Text>,
    pub duration_ns: u64,
    pub files: Option<u64>,
}

#[derive(Deserialize)]
pub struct Alert {
    pub id: Option<String>,
    pub kind: Named<AlertKind>,
    #[serde(default, deserialize_with = "if_known")]
    pub finding: Option<FindingKind>,
    pub age_ns: Option<u64>,
    pub claims: Option<Vec<Claim>>,
    pub target: Option<Text>,
    pub targets: Option<Vec<Text>>,
    pub pods: Option<Vec<Pod>>,
}

impl Record {
    /// Parses one line, or returns `None` if it is not an event in this version of the format. Long
    /// names are cut short, because they are kept as keys of maps whose memory must stay bounded.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut record: Self = serde_json::from_slice(line).ok()?;
        let mut names = vec![&mut record.node, &mut record.instance];
        if let Some(Pod { uid, name, namespace }) = &mut record.pod {
            names.extend([Some(uid), name.as_mut(), namespace.as_mut()].into_iter().flatten());
        }
        names.extend(record.nfs.as_mut().map(|nfs| &mut nfs.server));
        names.extend(record.alert.as_mut().and_then(|alert| alert.id.as_mut()));
        for name in names.into_iter().filter(|name| name.len() > NAME_BYTES) {
            *name = name[..name.floor_char_boundary(NAME_BYTES)].to_owned();
        }
        if let Some(error) = record.call.as_mut().and_then(|call| call.error.as_mut()) {
            error.clip(NAME_BYTES);
        }
        if let Some(step) = &mut record.step {
            step.kind.clip(NAME_BYTES);
            step.duration_ns = step.duration_ns.min(LARGEST);
        }
        if let Some(setup) = &mut record.setup {
            setup.duration_ns = setup.duration_ns.min(LARGEST);
        }
        if let Some(alert) = &mut record.alert {
            alert.kind.clip(NAME_BYTES);
        }
        for process in record.process.iter_mut().chain(&mut record.requested_by) {
            if let Some(parent) = &mut process.parent {
                parent.comm = parent.comm.as_ref().map(|comm| clip(comm, NAME_BYTES));
            }
            process.comm = process.comm.as_ref().map(|comm| clip(comm, NAME_BYTES));
            process.cgroup = process.cgroup.as_ref().map(|path| clip(path, 4 * NAME_BYTES));
        }
        (record.v == mountscope_model::event::FORMAT_VERSION).then_some(record)
    }

    /// Says why [`Self::parse`] refuses a line.
    pub fn problem_with(line: &[u8]) -> String {
        match serde_json::from_slice::<Self>(line) {
            Ok(Self { v, .. }) => {
                format!("it is of version {v} of the format, so it needs a later mountscope")
            }
            Err(error) => format!("it was altered on the way ({error})"),
        }
    }

    /// Identifies the run of a daemon that wrote this event. A stream may mix several, and pids and
    /// descriptors can be compared only within one.
    pub fn origin(&self) -> u64 {
        use std::hash::BuildHasher;
        foldhash::quality::FixedState::default().hash_one((&self.node, &self.instance))
    }
}
