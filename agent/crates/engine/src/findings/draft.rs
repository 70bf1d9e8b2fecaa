//! What a detector or a judge says of one fault. The names of pods and claims are added only when it is shown,
//! since they may be learnt later.

use std::{
    hash::{BuildHasher, Hash},
    sync::Arc,
    time::Duration,
};

use mountscope_model::{
    answers::symptoms::{BlockedTask, FailingProgram},
    event::{AlertKind, Facts, FindingKind, Process, Text},
    remedy::Remedy,
    table::Dev,
};
use mountscope_sys::clock::Monotonic;

use super::Offer;

/// A hash of what something is about. One fault therefore has the same id in every process that finds it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Id(u64);

impl Id {
    pub fn of(subject: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(subject))
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

#[derive(Clone)]
pub struct Draft {
    pub id: Id,
    pub kind: FindingKind,
    /// What the message begins with. If there is one, `problem` is a clause about "it" that names no mount.
    pub heading: Option<Heading>,
    pub problem: String,
    pub remedies: Vec<Remedy>,
    pub fix: Option<Offer>,
    pub affected: Affected,
    /// The fields of its alert, apart from those that list what is affected.
    pub facts: Facts,
    pub sufferers: Arc<Sufferers>,
    /// Whether it rests on what processes suffer, which no verdict on its filesystem shows.
    pub is_symptom: bool,
    /// Whether nothing is wrong with its filesystem itself, but with a layer under that.
    pub is_from_below: bool,
    /// The process whose doing it is.
    pub process: Option<Arc<Process>>,
    /// When the fault began, if that is known.
    pub began: Option<Monotonic>,
    /// When its evidence was gathered, unless that is now. Only evidence shows that a fault has lasted.
    pub seen: Option<Monotonic>,
    pub settles_after: Duration,
    pub alerts: Vec<AlertPlan>,
    /// Whether the daemon is to report it unasked. Under `--scope namespace`, only `doctor` shows the others.
    pub is_in_scope: bool,
}

/// The processes that a fault hurts.
#[derive(Default)]
pub struct Sufferers {
    /// Each with the start of its wait, the earliest first.
    pub blocked: Vec<(BlockedTask, Monotonic)>,
    pub failing: Vec<FailingProgram>,
}

/// Names the mount that a finding is about. If that is a pod's volume, its claim and its pod are named instead.
#[derive(Clone)]
pub struct Heading {
    pub place: String,
    /// Such as `ext4 from /dev/sdb`.
    pub filesystem: Option<String>,
}

/// An alert that a finding is to have. Findings whose plans have one kind and one subject share the alert, as
/// the filesystems of one NFS server do.
#[derive(Clone)]
pub struct AlertPlan {
    pub kind: AlertKind,
    pub subject: Id,
    /// How long the fault must have lasted. With `None` the alert is not raised, and stays if it is open.
    pub after: Option<Duration>,
    /// The one path that the alert is about, if it is not about all of the finding's.
    pub target: Option<Text>,
}

/// The mounts that one fault concerns.
#[derive(Clone, Default)]
pub struct Affected {
    pub targets: Vec<Text>,
    pub containers: Vec<AffectedContainer>,
    /// Where the host had what only containers have now. These paths tell whose volume it is.
    pub former_targets: Vec<Text>,
    /// The filesystem whose health this is about.
    pub filesystem: Option<Dev>,
}

/// A mount in another namespace, and a process there.
#[derive(Clone, Default)]
pub struct AffectedContainer {
    pub mnt_ns: u32,
    pub pid: u32,
    pub name: Option<Text>,
    pub cgroup: Option<Text>,
    pub target: Text,
    /// The host's path from which the container was given it, if that is known.
    pub source: Option<Text>,
}

impl Draft {
    /// `subject` tells this fault from all others of its kind.
    pub fn new(kind: FindingKind, subject: impl Hash, problem: impl ToString) -> Self {
        let id = Id::of((<&str>::from(kind), subject));
        let properties = kind.properties();
        let alert = AlertPlan {
            kind: kind.alert(),
            subject: id,
            after: Some(properties.alerts_after),
            target: None,
        };
        Self {
            id,
            kind,
            heading: None,
            problem: problem.to_string(),
            remedies: Vec::new(),
            fix: None,
            affected: Affected::default(),
            facts: Facts::default(),
            sufferers: Arc::default(),
            is_symptom: false,
            is_from_below: false,
            process: None,
            began: None,
            seen: None,
            settles_after: properties.settles_after,
            alerts: vec![alert],
            is_in_scope: true,
        }
    }

    /// Says which mounts are affected, and has the message begin with the first of them.
    pub fn headed_by(self, affected: Affected, filesystem: Option<String>) -> Self {
        Self { heading: Some(Heading { place: affected.first(), filesystem }), affected, ..self }
    }
}

impl Affected {
    pub fn at_home(targets: Vec<Text>) -> Self {
        Self { targets, ..Self::default() }
    }

    /// The path that a process has named in a call, in the namespace `mnt_ns`.
    pub fn by_call(target: Option<&Text>, mnt_ns: u32, process: &Process, home_ns: u32) -> Self {
        if mnt_ns == home_ns {
            return Self::at_home(Vec::from_iter(target.cloned()));
        }
        let container = AffectedContainer {
            mnt_ns,
            pid: process.pid.unwrap_or(0),
            name: process.comm.clone(),
            cgroup: process.cgroup.clone(),
            target: target.cloned().unwrap_or_default(),
            source: None,
        };
        Self { containers: vec![container], ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.targets.is_empty() && self.containers.is_empty()
    }

    pub fn merge(&mut self, other: Self) {
        self.targets.extend(other.targets);
        self.containers.extend(other.containers);
        self.former_targets.extend(other.former_targets);
    }

    /// Every path of the host that leads or has led to what is affected.
    pub fn host_paths(&self) -> impl Iterator<Item = &Text> {
        let sources = self.containers.iter().filter_map(|container| container.source.as_ref());
        self.targets.iter().chain(sources).chain(&self.former_targets)
    }

    fn first(&self) -> String {
        match (self.targets.first(), self.containers.first()) {
            (Some(target), _) => target.to_string(),
            (None, Some(container)) => {
                format!("{} in the namespace of process {}", container.target, container.pid)
            }
            (None, None) => "a filesystem that is no longer mounted".to_owned(),
        }
    }
}
