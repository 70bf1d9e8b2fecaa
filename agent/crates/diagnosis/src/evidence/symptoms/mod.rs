//! What processes suffer: which wait, which get errors, and how long each filesystem's requests take.
//!
//! These look the same on every filesystem. `waits` follows the waiting threads from one scan to the next, `meters`
//! add up the requests, and `errors` keeps those that `charging` has traced to their mounts.

mod charging;
pub mod errors;
mod meters;
pub mod slowness;
pub mod waits;

use std::{hash::BuildHasher, time::Duration};

pub use charging::Charger;
use foldhash::HashMap;
pub use meters::Meters;
use mountscope_bpf::kernel::{Basis, WaitFinder};
use mountscope_engine::SymptomDelays;
use mountscope_model::event::Process;
use mountscope_model::{errors::one_line, table::Dev};
use mountscope_sys::clock::{self, Monotonic};
use mountscope_worker::protocol::WORKER_NAME;

use self::{errors::Errors, waits::Waits};
use super::filesystems::Filesystems;
use crate::health::{Fault, Progress};

/// A wait is listed, and is given its path, once it has lasted this long.
pub const CONFIRM_FROM: Duration = Duration::from_millis(500);

/// Any process can take a worker's name, so only root is believed.
fn is_our_worker(process: &Process) -> bool {
    process.uid == Some(0) && process.comm.as_deref() == Some(WORKER_NAME.to_bytes())
}

pub struct Symptoms {
    /// This is `None` while the feature `blocked` is off.
    finder: Option<WaitFinder>,
    progress: Progress,
    pub delays: SymptomDelays,
    pub waits: Waits,
    /// Why the latest scan has failed, or has left some threads out.
    pub failure: Option<String>,
    pub meters: Meters,
    pub errors: Errors,
}

impl Symptoms {
    pub fn new(
        finder: Option<WaitFinder>,
        meters: Meters,
        progress: Progress,
        delays: SymptomDelays,
    ) -> Self {
        Self {
            finder,
            progress,
            delays,
            waits: Waits::default(),
            failure: None,
            meters,
            errors: Errors::default(),
        }
    }

    pub fn sees_waits(&self) -> bool {
        self.finder.is_some()
    }

    pub fn forget(&mut self, gone: &[Dev]) {
        for dev in gone.iter().copied() {
            self.meters.forget(dev);
            self.errors.forget(dev);
        }
    }

    /// Looks at every thread once. Gives false if there was no time for all, so that another scan would find more.
    pub fn scan(
        &mut self,
        filesystems: &mut Filesystems,
        confirm_from: Duration,
        stuck_after: Duration,
    ) -> bool {
        let Some(finder) = &mut self.finder else { return true };
        let scan = match finder.scan(confirm_from) {
            Ok(scan) => scan,
            Err(error) => {
                self.failure = Some(one_line(&error));
                return true;
            }
        };
        self.failure = (!scan.is_complete)
            .then(|| "there was no time to look at every waiting thread".to_owned());
        let now = clock::monotonic();
        let is_sick = |dev| filesystems.faults_of(dev).next().is_some();
        let samples =
            self.waits.follow(scan.waits, now, is_sick, |dev| self.progress.completed(dev));
        // Nothing else has a silent server looked at again while its health check still waits.
        let is_silent =
            |dev: &Dev| filesystems.faults_of(*dev).any(|fault| *fault == Fault::Silent);
        let completing =
            samples.iter().filter(|(_, counts)| counts.completed > 0).map(|(dev, _)| *dev);
        let revived = Vec::from_iter(completing.filter(is_silent));
        self.meters.take_samples(samples, &filesystems.backings);
        revived.into_iter().for_each(|dev| filesystems.hurry(dev));

        let mut oldest = HashMap::<Dev, Monotonic>::default();
        let mut long = HashMap::<Dev, Monotonic>::default();
        for waiting in self.waits.all.iter().filter(|waiting| waiting.wait.basis < Basis::Possible)
        {
            let since = waiting.since;
            oldest
                .entry(waiting.place.dev)
                .and_modify(|oldest| *oldest = since.min(*oldest))
                .or_insert(since);
            // The probes on NFS find a silent server a moment sooner, and a check would only be one more waiter.
            if now - since >= stuck_after + Duration::from_secs(1) {
                for dev in filesystems.with_layers(waiting.place.dev) {
                    long.entry(dev)
                        .and_modify(|latest| *latest = since.max(*latest))
                        .or_insert(since);
                }
            }
        }
        self.progress.note_waits(&oldest);
        filesystems.note_waits(long);
        scan.is_complete
    }

    /// The filesystems whose symptoms may make a finding.
    pub fn suffering(&self, stuck_after: Duration) -> Vec<Dev> {
        let waited_for = self.waits.longer_than(stuck_after).map(|waiting| waiting.place.dev);
        let slow = self.meters.slow().filter(|(_, episode)| episode.has_lasted).map(|(dev, _)| dev);
        let errors = self.errors.filesystems.iter();
        let failing =
            errors.filter(|(_, errors)| errors.runs.values().any(|run| run.opened.is_some()));
        let mut all: Vec<Dev> =
            waited_for.chain(slow).chain(failing.map(|(dev, _)| *dev)).collect();
        all.sort();
        all.dedup();
        all
    }

    /// This changes whenever the judges would say something else of the symptoms.
    pub fn fingerprint(&self, filesystems: &Filesystems, stuck_after: Duration) -> u64 {
        let hasher = foldhash::fast::FixedState::default();
        let of_wait = |waiting: &waits::Waiting| {
            // Until some fault explains a long wait, any sample may turn it into a finding.
            let is_open = self.waits.age_of(waiting) >= stuck_after
                && filesystems.faults_of(waiting.place.dev).next().is_none();
            let wait = &waiting.wait;
            hasher.hash_one((
                wait.thread,
                waiting.since,
                wait.is_dying,
                is_open.then_some(self.waits.seen),
            ))
        };
        let waits = self.waits.listed().map(of_wait);
        let slow = self
            .meters
            .slow()
            .map(|(dev, slow)| hasher.hash_one((dev, slow.latest, slow.has_lasted)));
        waits.chain(slow).fold(self.errors.version, u64::wrapping_add)
    }
}
