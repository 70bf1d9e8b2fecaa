//! Has workers search procfs for holders and copies, and keeps what they have found by the deadline.

use std::collections::BTreeSet;

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use crate::{
    units,
    worker::{
        Pool, WorkerError,
        findings::{Holder, MOST_FOUND, MountElsewhere, Namespaces, Sought, Wanted},
        protocol::{FindCopies, FindLoopsAndSwaps, FindMappedFiles, FindOpenFiles, Job, Note},
    },
};

/// What the searches have found so far.
#[derive(Default)]
pub struct Findings {
    pub holders: Vec<Holder>,
    pub copies: Vec<MountElsewhere>,
    /// The machine's loop devices and swap areas, whatever they are on.
    pub loops_and_swaps: Vec<Holder>,
    /// The other namespaces that were looked in. This is `None` unless all that have a process were.
    pub namespaces: Option<BTreeSet<u32>>,
    /// The processes that could be holders, and may not be looked at.
    denied: Vec<u32>,
    /// What was left out, and why.
    pub gaps: BTreeSet<String>,
}

pub struct Search<'a> {
    pub workers: &'a Pool,
    /// Limits how many searches run at once.
    pub slots: &'a Semaphore,
    pub deadline: Instant,
}

impl Search<'_> {
    pub async fn copies(&self, wanted: Wanted, found: &mut Findings) {
        let (result, notes) = self.run(FindCopies(wanted)).await;
        if let Some(namespaces) = found.take_in("mounts in other namespaces", result, notes) {
            found.gaps.extend(namespaces.what_is_hidden());
            found.namespaces = Some(namespaces.viewpoints.iter().map(|it| it.mnt_ns).collect());
        }
    }

    pub async fn holders(&self, sought: Sought, found: &mut Findings) {
        let (open, mapped, devices) = tokio::join!(
            self.run(FindOpenFiles(sought.clone())),
            self.run(FindMappedFiles(sought)),
            self.run(FindLoopsAndSwaps),
        );
        let denied = found.take_in("open files", open.0, open.1);
        found.denied =
            denied.or(found.take_in("mapped files", mapped.0, mapped.1)).unwrap_or_default();
        found.loops_and_swaps =
            found.take_in("loop devices", devices.0, devices.1).unwrap_or_default();
    }

    async fn run<J: Job>(&self, job: J) -> (Result<J::Answer, WorkerError>, Vec<Note>) {
        let mut notes = Vec::new();
        let result = match timeout_at(self.deadline, self.slots.acquire()).await {
            Ok(_slot) => self.workers.gather(job, self.deadline, &mut notes).await,
            Err(_) => Err(WorkerError::Stopped),
        };
        (result, notes)
    }
}

impl Findings {
    fn take_in<T>(
        &mut self,
        what: &str,
        result: Result<T, WorkerError>,
        notes: Vec<Note>,
    ) -> Option<T> {
        if notes.len() >= MOST_FOUND {
            self.gaps.insert(format!(
                "only the first {} {what} are listed",
                units::count(MOST_FOUND as u64)
            ));
        }
        for note in notes {
            match note {
                Note::Holder(holder) => self.holders.push(holder),
                Note::Copy(copy) => self.copies.push(copy),
                _ => {}
            }
        }
        let gap = |error| match error {
            WorkerError::Stopped => format!("the search for {what} ran out of time"),
            other => format!("the search for {what} failed: {other}"),
        };
        result.map_err(|error| self.gaps.insert(gap(error))).ok()
    }

    /// Notes the processes whose files could not be listed, unless the kernel says that nothing is held.
    pub fn note_denied_holders(&mut self, is_held: Option<bool>) {
        if is_held != Some(false) && !self.denied.is_empty() {
            self.gaps.insert(Namespaces::refusal("files", &self.denied));
        }
    }
}
