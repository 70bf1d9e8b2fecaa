//! Has workers search procfs for holders and copies, and keeps what they have found by the deadline.

use std::collections::BTreeSet;

use mountscope_model::{
    answers::holders::{Holder, MountElsewhere},
    units,
};
use mountscope_worker::{
    Pool, WorkerError,
    findings::{HolderQuery, MAX_FOUND, MountQuery, Namespaces},
    protocol::{
        FindCopies, FindLoopsAndSwaps, FindMappedFiles, FindOpenFiles, Job, ProgressMessage,
    },
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

/// What the searches have found so far.
#[derive(Default)]
pub struct SearchResults {
    pub holders: Vec<Holder>,
    pub copies: Vec<MountElsewhere>,
    /// The machine's loop devices and swap areas, whatever they are on.
    pub loops_and_swaps: Vec<Holder>,
    /// The other namespaces that were looked in. This is `None` unless all that have a process were.
    pub namespaces: Option<BTreeSet<u32>>,
    /// The processes that could be holders, and may not be looked at.
    denied: Vec<u32>,
    /// What was left out, and why.
    pub unchecked: BTreeSet<String>,
}

pub struct Search<'a> {
    pub workers: &'a Pool,
    /// Limits how many searches run at once.
    pub slots: &'a Semaphore,
    pub deadline: Instant,
}

impl Search<'_> {
    pub async fn copies(&self, wanted: MountQuery, found: &mut SearchResults) {
        let (result, messages) = self.run(FindCopies(wanted)).await;
        if let Some(namespaces) = found.record("mounts in other namespaces", result, messages) {
            found.unchecked.extend(namespaces.what_is_hidden());
            found.namespaces = Some(namespaces.views.iter().map(|view| view.mnt_ns).collect());
        }
    }

    pub async fn holders(&self, query: HolderQuery, found: &mut SearchResults) {
        let ((open, open_files), (mapped, mapped_files), (devices, no_messages)) = tokio::join!(
            self.run(FindOpenFiles(query.clone())),
            self.run(FindMappedFiles(query)),
            self.run(FindLoopsAndSwaps),
        );
        let denied_open = found.record("open files", open, open_files);
        let denied_mapped = found.record("mapped files", mapped, mapped_files);
        found.denied = denied_open.or(denied_mapped).unwrap_or_default();
        found.loops_and_swaps =
            found.record("loop devices", devices, no_messages).unwrap_or_default();
    }

    async fn run<J: Job>(&self, job: J) -> (Result<J::Answer, WorkerError>, Vec<ProgressMessage>) {
        let mut messages = Vec::new();
        let result = match timeout_at(self.deadline, self.slots.acquire()).await {
            Ok(_slot) => self.workers.gather(job, self.deadline, &mut messages).await,
            Err(_) => Err(WorkerError::Stopped),
        };
        (result, messages)
    }
}

impl SearchResults {
    /// Keeps what a search for `what` has sent, also if it did not finish, and gives its result if it did.
    fn record<T>(
        &mut self,
        what: &str,
        result: Result<T, WorkerError>,
        messages: Vec<ProgressMessage>,
    ) -> Option<T> {
        if messages.len() >= MAX_FOUND {
            self.unchecked.insert(format!(
                "only the first {} {what} are listed",
                units::count(MAX_FOUND as u64)
            ));
        }
        for message in messages {
            match message {
                ProgressMessage::Holder(holder) => self.holders.push(holder),
                ProgressMessage::Copy(copy) => self.copies.push(copy),
                _ => {}
            }
        }
        let reason = |error| match error {
            WorkerError::Stopped => format!("the search for {what} ran out of time"),
            other => format!("the search for {what} failed: {other}"),
        };
        result.map_err(|error| self.unchecked.insert(reason(error))).ok()
    }

    /// Notes the processes whose files could not be listed, unless the kernel says that nothing is held.
    pub fn note_denied_holders(&mut self, is_held: Option<bool>) {
        if is_held != Some(false) && !self.denied.is_empty() {
            self.unchecked.insert(Namespaces::refusal("files", &self.denied));
        }
    }
}

#[cfg(test)]
mod tests {
    use mountscope_model::answers::holders::HolderKind;

    use super::{Holder, MAX_FOUND, ProgressMessage, SearchResults, WorkerError};
    use crate::fixtures::assert_says;

    #[test]
    fn a_search_that_is_cut_short_keeps_what_it_found_and_says_so() {
        #[rustfmt::skip]
        let cases = [
            (Ok(()), 2, None),
            (Ok(()), MAX_FOUND, Some("only the first 1,000 open files are listed")),
            (Err(WorkerError::Stopped), 2, Some("the search for open files ran out of time")),
            (Err(WorkerError::Died), 0, Some("the search for open files failed: the worker process died")),
        ];
        for (result, holders, unchecked) in cases {
            let message = |_| {
                ProgressMessage::Holder(Holder::without_process(HolderKind::Fd, &"/data".into()))
            };
            let mut found = SearchResults::default();
            found.record("open files", result, (0..holders).map(message).collect());
            assert_eq!(found.holders.len(), holders);
            assert_eq!(Vec::from_iter(found.unchecked), Vec::from_iter(unchecked));
        }
    }

    #[test]
    fn hidden_processes_matter_unless_the_kernel_says_that_nothing_is_held() {
        #[rustfmt::skip]
        let cases = [
            (vec![7], None, Some("the files of process 7, for want")),
            (vec![7, 8], Some(true), Some("the files of process 7 and of 1 more,")),
            (vec![7], Some(false), None),
            (vec![], None, None),
        ];
        for (denied, is_held, words) in cases {
            let mut found = SearchResults { denied, ..SearchResults::default() };
            found.note_denied_holders(is_held);
            assert_eq!(found.unchecked.len(), usize::from(words.is_some()), "{is_held:?}");
            found
                .unchecked
                .iter()
                .zip(words)
                .for_each(|(reason, words)| assert_says(reason, words));
        }
    }
}
