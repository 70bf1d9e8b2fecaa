//! The pipe on which a worker sends its progress messages and answers to the daemon.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use rustix::process::Pid;
use serde::Serialize;

use crate::{
    cgroup::Placement,
    protocol::{Job, JobError, Message, ProgressMessage},
    wire,
};

pub struct Channel(File);

impl Channel {
    /// The daemon starts a worker with a pipe as its stdout.
    pub fn open() -> io::Result<Self> {
        Ok(Self(io::stdout().as_fd().try_clone_to_owned()?.into()))
    }

    /// Does a job, and sends its answer.
    pub fn answer<J: Job>(&self, job: J, work: impl FnOnce(J) -> Result<J::Answer, JobError>) {
        self.send(&Message::Finished(work(job)));
    }

    pub fn report_progress(&self, progress: ProgressMessage) {
        self.send(&Message::<()>::Progress(progress));
    }

    pub fn report_placement(&self, placement: Placement) {
        self.send(&Message::<()>::Placed(placement));
    }

    pub fn report_program(&self, leader: Pid) {
        self.send(&Message::<()>::ProgramStarted(leader.as_raw_pid()));
    }

    /// Sends one message. A failure is ignored: it means that the daemon has gone, and this process
    /// is about to be killed.
    fn send(&self, message: &impl Serialize) {
        let _ = wire::encode(message).and_then(|bytes| (&self.0).write_all(&bytes));
    }
}
