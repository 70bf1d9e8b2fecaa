//! `blocked`: lists the threads that wait for a filesystem.

use std::{sync::atomic::Ordering, time::Duration};

use mountscope_model::{
    answers::{
        Unchecked,
        symptoms::{Blocked, BlockedTask},
    },
    fstype::{Driver, FsType},
    table::Dev,
};
use tokio::time::{Instant, sleep};

use crate::{
    Diagnosis,
    evidence::{
        gatherer::Depth,
        symptoms::{CONFIRM_FROM, waits::Waiting},
    },
    judges::describe_task,
};

/// A scan never waits, so only a machine that is starved of CPU needs much of this time.
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);
const CONTAINER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a command without a daemon watches a thread that may only have woken to try again.
const MAX_SECOND_LOOK: Duration = Duration::from_secs(1);

impl Diagnosis {
    /// The threads that have waited this long for one of the `wanted` filesystems.
    pub async fn blocked(&self, longer: Duration, wanted: impl Fn(Dev) -> bool) -> Blocked {
        let confirm_from = longer.min(CONFIRM_FROM);
        self.look_at_changes().await;
        self.scan(confirm_from, Instant::now() + SCAN_TIMEOUT).await;
        let may_be_retrying = |waiting: &Waiting| {
            let fs_type = FsType::named(&*waiting.place.fstype);
            fs_type.is_remote() && fs_type.driver != Driver::Fuse
        };
        let has_young = {
            let waits = &self.symptoms.lock().waits;
            waits
                .all
                .iter()
                .any(|waiting| waits.age_of(waiting) < longer && may_be_retrying(waiting))
        };
        if has_young && !self.is_monitored.load(Ordering::Relaxed) {
            self.read_counters();
            sleep(longer.min(MAX_SECOND_LOOK)).await;
            self.read_counters();
            self.scan(confirm_from, Instant::now() + SCAN_TIMEOUT).await;
        }
        self.read_mounts_of_waits(longer).await;
        self.engine.names().await_pod_names().await;

        let off = self
            .engine
            .features()
            .get("blocked")
            .and_then(|feature| feature.reason.zip(feature.remedy));
        let off = off.map(|(reason, remedy)| {
            format!("blocked processes cannot be seen: {reason}. To see them, {remedy}")
        });
        let unchecked =
            Vec::from_iter(off.or(self.symptoms.lock().failure.clone()).map(Unchecked::because));
        let tasks = self.tasks_waiting(longer, wanted);
        Blocked {
            complete: unchecked.is_empty(),
            unchecked,
            whole_node: self.sees_all_processes,
            tasks,
            around: None,
        }
    }

    /// Makes sure that the mounts which those threads use are known, also in containers.
    async fn read_mounts_of_waits(&self, longer: Duration) {
        let containers = self.containers.latest();
        let places: Vec<(Dev, Option<u32>)> = {
            let waits = &self.symptoms.lock().waits;
            waits
                .longer_than(longer)
                .map(|waiting| (waiting.place.dev, waiting.place.mount))
                .collect()
        };
        let is_unknown = |(dev, id): &(Dev, Option<u32>)| {
            id.is_some_and(|id| {
                self.engine.last_table(|home| home.by_id(id).is_none())
                    && containers.mounts_of(*dev).all(|(_, other)| other.mount.id != id)
            })
        };
        if places.iter().any(is_unknown) {
            self.containers.refresh(Depth::Everything, Instant::now() + CONTAINER_TIMEOUT).await;
        }
        self.complete_mounts_of(&Vec::from_iter(places.into_iter().map(|(dev, _)| dev))).await;
    }

    /// What the latest scan has found on the `wanted` filesystems, and on the overlays that rest on those.
    pub(crate) fn tasks_waiting(
        &self,
        longer: Duration,
        wanted: impl Fn(Dev) -> bool,
    ) -> Vec<BlockedTask> {
        let containers = self.containers.latest();
        let filesystems = self.filesystems.lock();
        let symptoms = self.symptoms.lock();
        let is_wanted =
            |waiting: &&Waiting| filesystems.with_layers(waiting.place.dev).any(&wanted);
        let waits = symptoms.waits.longer_than(longer).filter(is_wanted);
        waits.map(|waiting| describe_task(waiting, &self.engine, &containers).0).collect()
    }
}
