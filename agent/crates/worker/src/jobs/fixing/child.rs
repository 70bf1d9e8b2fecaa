//! Does a job in a child of the worker.
//!
//! Such a child can change its namespaces and leave threads behind, and can choose to outlive the worker. It answers
//! before it exits, since the last user of a dead NFS mount may never finish exiting.

use std::{
    io::{self, BufRead, BufReader, Write},
    time::Duration,
};

use mountscope_sys::{process, procfs::Procfs};
use rustix::process::{WaitOptions, waitpid};

use super::{Stop, answer_of, comes_true, failed_to};
use crate::{
    protocol::{Fixed, JobError},
    wire,
};

/// A child that takes longer to exit is reaped by whoever adopts it when the worker ends.
const EXIT_TIME: Duration = Duration::from_millis(200);

/// What `work` puts into the vector is dropped only once the answer has been sent.
pub fn run<Held>(
    procfs: &Procfs,
    work: impl FnOnce(&mut Vec<Held>) -> Result<(), Stop>,
) -> Result<Fixed, JobError> {
    let (reader, mut writer) = io::pipe().map_err(failed_to("make a pipe"))?;
    let in_child = move || {
        let mut held = Vec::new();
        let answer = answer_of(work(&mut held));
        let _ = wire::encode(&answer).and_then(|bytes| writer.write_all(&bytes));
    };
    let child = process::fork_tied(procfs, in_child).map_err(failed_to("start a process"))?;
    let mut bytes = Vec::new();
    let answer = BufReader::new(reader)
        .read_until(wire::END, &mut bytes)
        .and_then(|_| wire::decode(&mut bytes));
    comes_true(EXIT_TIME, || !matches!(waitpid(Some(child), WaitOptions::NOHANG), Ok(None)));
    answer
        .map_err(|_| JobError::Malformed("the process that did the work was killed".to_owned()))?
}
