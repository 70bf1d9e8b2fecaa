//! `blocked` and `volumes`, narrowed to a path, a pod or a claim.

use std::time::Duration;

use foldhash::HashSet;
use mountscope_diagnosis::{Measuring, why::locate};
use mountscope_engine::{Fields, View, workload::Owner};
use mountscope_model::{
    answers::symptoms::{Blocked, BlockedTask, Volumes},
    event::Text,
    requests::Subject,
    table::Dev,
    units,
};

use super::{Services, WorkloadError, workloads::Selected};

/// What a [`Subject`] has been found to be. Without a part, everything is wanted.
struct Narrowing {
    filesystems: Option<HashSet<Dev>>,
    workload: Option<Selected>,
}

impl Narrowing {
    fn has(&self, dev: Dev) -> bool {
        self.filesystems.as_ref().is_none_or(|filesystems| filesystems.contains(&dev))
    }
}

impl Services {
    pub async fn blocked(
        &self,
        subject: &Subject,
        longer: Duration,
    ) -> Result<Blocked, WorkloadError> {
        let narrowing = self.narrowing(subject).await?;
        let mut blocked = self.diagnosis.blocked(longer, |dev| narrowing.has(dev)).await;
        if let Some(selected) = &narrowing.workload {
            let is_its_own = |task: &BlockedTask| {
                task.pod.clone().is_some_and(|pod| selected.includes(&Owner::only(pod)))
            };
            let is_on_its_volume = |task: &BlockedTask| {
                task.target.as_ref().is_some_and(|target| self.is_mount_of(selected, target))
            };
            blocked.tasks.retain(|task| is_its_own(task) || is_on_its_volume(task));
        }
        Ok(blocked)
    }

    pub async fn volumes(
        &self,
        subject: &Subject,
        how: Measuring,
    ) -> Result<Volumes, WorkloadError> {
        let narrowing = self.narrowing(subject).await?;
        let (period, mut rows) = self.diagnosis.volumes(how, |dev| narrowing.has(dev)).await;
        if let Some(selected) = &narrowing.workload {
            rows.retain(|row| row.owners.iter().any(|owner| selected.includes(owner)));
        }
        Ok(Volumes {
            period_ns: units::nanoseconds(period),
            volumes: rows.into_iter().map(|row| row.volume).collect(),
        })
    }

    async fn narrowing(
        &self,
        Subject { path, workload }: &Subject,
    ) -> Result<Narrowing, WorkloadError> {
        let mut narrowing = Narrowing { filesystems: None, workload: None };
        if let Some(name) = workload {
            narrowing.workload = Some(self.select(name).await?);
        }
        if let Some(path) = path {
            narrowing.filesystems = Some(self.filesystems_at(path).await);
        }
        Ok(narrowing)
    }

    /// The filesystem that a path lies in, and those of the mounts below it.
    async fn filesystems_at(&self, written: &Text) -> HashSet<Dev> {
        let path = self.locator.as_far_as_is_local(written, locate::DEFAULT_TIMEOUT).await;
        let find = |view: &View<'_>| {
            let below = view.table.under(&path);
            below.iter().chain(view.table.containing(&path)).map(|entry| entry.mount.dev).collect()
        };
        self.engine.current_table(Fields::Known, find).await
    }
}
