//! What `why` says of how a volume has come up, or has failed to.

use serde::{Deserialize, Serialize};

use crate::{
    event::{CallError, Process, StepKind, Text, Time},
    units,
};

/// One entry of a timeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimedStep {
    pub kind: StepKind,
    pub start: Time,
    /// For one that is under way, the time so far.
    pub duration_ns: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub running: bool,
    /// This is false for a tool that works on a device of which it is not known yet whose volume it is.
    pub certain: bool,
    pub target: Option<Text>,
    pub device: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
    pub process: Option<Process>,
}

impl TimedStep {
    pub fn end(&self) -> Time {
        Time(self.start.0.saturating_add_unsigned(self.duration_ns))
    }

    /// Such as `fsck of /dev/sdb, for 4m 10s`.
    pub fn in_words(&self) -> String {
        let [first, second] = match self.kind {
            StepKind::Ownership | StepKind::Relabel => [&self.target, &self.device],
            _ => [&self.device, &self.target],
        };
        let subject = first.as_ref().or(second.as_ref()).map(|subject| format!(" of {subject}"));
        let files =
            self.files.map(|files| format!(" and {} so far", units::counted(files, "file")));
        format!(
            "{}{}, for {}{}",
            self.kind.in_words(),
            subject.unwrap_or_default(),
            units::duration(self.duration_ns),
            files.unwrap_or_default()
        )
    }
}

/// The failures of one mount since its last success.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailedMount {
    pub source: Option<Text>,
    /// This is null if the caller has failed before it named one.
    pub target: Option<Text>,
    pub fstype: Option<Text>,
    pub count: u64,
    /// The latest of them, oldest first.
    pub attempts: Vec<FailedAttempt>,
    /// Why the latest has failed, as far as that is known.
    pub explanation: String,
    pub remedy: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FailedAttempt {
    pub time: Time,
    /// This is null if a helper has failed without a failing syscall.
    pub error: Option<CallError>,
    pub process: Process,
}
