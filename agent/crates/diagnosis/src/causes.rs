//! Keeps fresh the evidence that only explains: the devices under the filesystems, the FUSE servers, and whether the
//! pod of a failing mount is still there.

use std::time::Duration;

use mountscope_engine::workload::{Life, kubelet_root_of, volume_path};
use mountscope_model::{
    event::Text,
    table::{Dev, path},
};
use mountscope_worker::protocol::CountEntries;
use tokio::time::Instant;

use crate::{
    Diagnosis,
    diagnosis::FILE_TIMEOUT,
    evidence::{
        filesystems::{Backing, Filesystems},
        gatherer::Depth,
    },
};

/// However late a question is, the devices get this long, since they are read in a moment.
const MIN_DEVICE_TIME: Duration = Duration::from_millis(500);

fn disks_of(dev: Dev, filesystems: &Filesystems) -> &[Dev] {
    match filesystems.backings.get(&dev) {
        Some(Backing::Disks(disks)) => disks,
        _ => &[],
    }
}

impl Diagnosis {
    /// `gone` are the filesystems whose numbers may be those of others by now.
    pub(crate) fn follow_causes(&self, gone: &[Dev], filesystems: &Filesystems) {
        let servers = &mut self.fuse_servers.lock();
        gone.iter().for_each(|dev| servers.forget(*dev));
        servers.follow(filesystems);
        let devices = self.devices.latest();
        self.wanted_devices
            .lock()
            .suspects
            .extend(gone.iter().filter(|dev| devices.get(**dev).is_some()));
    }

    /// Says which devices the next run is to read, and afresh those of the `suspects`. Gives whether there are any.
    pub(crate) fn choose_devices(&self, suspects: impl IntoIterator<Item = Dev>) -> bool {
        let filesystems = self.filesystems.lock();
        let wanted = &mut *self.wanted_devices.lock();
        let had_some = !wanted.tops.is_empty();
        wanted.tops = filesystems
            .backings
            .keys()
            .flat_map(|dev| disks_of(*dev, &filesystems))
            .copied()
            .collect();
        let layers = suspects.into_iter().flat_map(|dev| filesystems.with_layers(dev));
        wanted.suspects.extend(layers.flat_map(|dev| disks_of(dev, &filesystems)));
        had_some || !wanted.tops.is_empty()
    }

    /// Looks again at what the filesystems rest on, for a person who asks. Gives whether there was time.
    pub(crate) async fn refresh_causes(
        &self,
        depth: Depth,
        suspects: impl IntoIterator<Item = Dev>,
        deadline: Instant,
    ) -> bool {
        self.fuse_servers.lock().search_soon();
        self.look_at_changes().await;
        let deadline = deadline.max(Instant::now() + MIN_DEVICE_TIME);
        !self.choose_devices(suspects) || self.devices.refresh(depth, deadline).await
    }

    /// Forgets the failed mounts of the pods that have gone, as the API server or kubelet's directories show it.
    pub(crate) async fn forget_failures_of_gone_pods(&self) {
        let targets: Vec<Text> = self.engine.calls().set_ups(|set_ups, _| {
            set_ups
                .failures
                .all()
                .filter(|streak| streak.is_finding)
                .filter_map(|streak| streak.place().cloned())
                .collect()
        });
        for target in targets {
            let owners = self.engine.names().owners_of(&target);
            let cluster = self.engine.names().cluster();
            let has_ended = |uid: &String| {
                cluster.pods.get(uid).is_some_and(|pod| matches!(pod.life, Life::Gone(_)))
            };
            let uid = volume_path(&target).and_then(|volume| volume.pod);
            let directory = kubelet_root_of(&target)
                .zip(uid)
                .map(|(root, uid)| path::join(&root, [b"pods", uid.as_bytes()]));
            let has_gone = match directory {
                _ if !owners.is_empty() && owners.iter().all(|owner| has_ended(&owner.pod.uid)) => {
                    true
                }
                Some(directory) => match self.count_entries(directory).await {
                    Ok(count) => count.is_none(),
                    Err(_) => return,
                },
                None => false,
            };
            if has_gone {
                self.engine.calls().forget_failures_on(&target);
            }
        }
    }

    /// What lies in a directory of the home namespace, unless that is on a filesystem which may hang.
    pub async fn count_entries(&self, directory: Text) -> Result<Option<u64>, String> {
        let mount =
            self.engine.last_table(|table| Some(table.containing(&directory)?.mount.clone()));
        let may_hang = mount.is_none_or(|mount| {
            mount.is_remote()
                || self
                    .checker
                    .known_fault(&mount)
                    .is_some_and(|verdict| !verdict.is_safe_to_enter())
        });
        if may_hang {
            return Err("its filesystem may hang".to_owned());
        }
        self.workers
            .run_for(CountEntries(directory), 4 * FILE_TIMEOUT)
            .await
            .map_err(|error| error.reason())
    }
}
