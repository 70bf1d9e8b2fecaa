//! What a worker sends to the daemon.

use mountscope_model::{
    answers::holders::{Holder, MountElsewhere},
    event::{Monotonic, Text},
};
use serde::{Deserialize, Serialize};

use super::JobError;
use crate::cgroup::Placement;

/// What a worker sends to the daemon during a job, and at its end.
#[derive(Serialize, Deserialize)]
pub enum Message<Answer> {
    /// The first message of a worker that was told to leave the daemon's cgroup.
    Placed(Placement),
    /// The worker has started a program, such as a helper, as the leader of a process group with
    /// this id. The daemon kills that group if it kills the worker.
    ProgramStarted(i32),
    Progress(ProgressMessage),
    Finished(Result<Answer, JobError>),
}

/// What the daemon must know even if the worker is killed before it can answer.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum ProgressMessage {
    /// The worker has made this directory or file for a target.
    Made(Text),
    /// A helper is about to run.
    HelperBegins,
    /// The worker with this pid has been waiting for a filesystem's answer since this monotonic time.
    Asking {
        worker: u32,
        since: Monotonic,
    },
    Holder(Holder),
    Copy(MountElsewhere),
}
