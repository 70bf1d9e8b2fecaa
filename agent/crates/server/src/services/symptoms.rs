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
    /// The mount that the path lies in, unless it is a mount point.
    around: Option<Text>,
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
        Ok(Blocked { around: narrowing.around, ..blocked })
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
            around: narrowing.around,
        })
    }

    async fn narrowing(
        &self,
        Subject { path, workload }: &Subject,
    ) -> Result<Narrowing, WorkloadError> {
        let mut narrowing = Narrowing { filesystems: None, workload: None, around: None };
        if let Some(name) = workload {
            narrowing.workload = Some(self.select(name).await?);
        }
        if let Some(path) = path {
            self.narrow_to_path(path, &mut narrowing).await;
        }
        Ok(narrowing)
    }

    /// Keeps the filesystem that a path lies in, and those of the mounts below it.
    async fn narrow_to_path(&self, written: &Text, narrowing: &mut Narrowing) {
        let path = self.locator.as_far_as_is_local(written, locate::DEFAULT_TIMEOUT).await;
        let narrow = |view: &View<'_>| {
            let around = view.table.containing(&path);
            let below = view.table.under(&path);
            narrowing.filesystems =
                Some(below.iter().chain(around).map(|entry| entry.mount.dev).collect());
            narrowing.around =
                around.map(|entry| entry.mount.target.clone()).filter(|target| *target != path);
        };
        self.engine.current_table(Fields::Known, narrow).await;
    }
}
