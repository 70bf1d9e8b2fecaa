//! What the executor remembers between operations.
//!
//! None of it is proof that a request is done. It only adds differences that the kernel does not
//! show, and excuses those that the executor itself brought about. The records of mounts and of released
//! disks are saved too, so that a request gets the same answer after a restart.

mod saved;
mod store;

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::PathBuf,
    sync::Arc,
};

use mountscope_bpf::kernel::{Kernel, Writes};
use mountscope_engine::Handle;
use mountscope_model::{
    digest::sha256,
    event::Text,
    table::{Dev, Table, Uid, path, split_option},
};
use mountscope_worker::{
    protocol::{Found, Superblock},
    spec::{MountSpec, option_without_secret},
};
use serde::{Deserialize, Serialize};

use self::{
    saved::{Identity, Saved},
    store::Store,
};

/// The most entries in `leftovers` and in `released`. `made` is bounded by the size of the table.
const MAX_ENTRIES: usize = 4096;

/// A mount that the executor made, as it was then.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// The request, without its secrets.
    pub spec: MountSpec,
    pub is_by_helper: bool,
    /// The mount's own options, as mountinfo printed them.
    pub options: Text,
    /// The options that the filesystem has been given, by the request and by remounts since.
    pub filesystem_options: Vec<Text>,
    pub was_read_only: bool,
    /// For an overlay, the directories that were its layers when it was mounted.
    pub layers: Vec<Found>,
    /// The mounts that an rbind copied along.
    #[serde(skip)]
    pub copied: Vec<Uid>,
}

/// A disk whose last mount the executor has removed. A repeated unmount reports on it again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Released {
    pub target: Text,
    pub disk: Superblock,
    /// The reason why the disk was not flushed, if it was not. Some of its data may then be
    /// unwritten.
    pub why_unflushed: Option<String>,
    /// Whether a check has since found that the kernel no longer uses the disk.
    pub is_free: bool,
}

impl Released {
    fn file_name(&self) -> String {
        format!("disk-{}-{}", self.disk.dev, sha256(&*self.target))
    }
}

#[derive(Default)]
pub struct Records {
    /// This is `None` if nothing can be saved.
    store: Option<Store>,
    /// The mounts that the executor made, each with the name of its file.
    made: HashMap<Uid, (Arc<Record>, String)>,
    /// The directories and files that were created for mounts that then failed, and that could not
    /// be removed yet, as when another operation was using them.
    leftovers: BTreeSet<Text>,
    released: Vec<Released>,
    /// The mounts that had gone by the daemon's start and had left unflushed writes, each as its target
    /// and its filesystem.
    detached: Vec<(Text, Dev)>,
}

impl Records {
    /// Takes up what an earlier daemon has saved in `directory`. `boot_id` is the kernel's.
    pub async fn restore(directory: PathBuf, boot_id: &str, engine: &Handle) -> io::Result<Self> {
        let scope = format!("{boot_id} {}", engine.coverage().home_ns);
        let (store, all) = Store::open::<Saved>(directory, scope).await?;
        let mut records = Self::default();
        let kernel = engine.kernel();
        let nfs = kernel
            .filter(|_| !all.is_empty())
            .and_then(Kernel::nfs_filesystems)
            .unwrap_or_default();
        let has_unflushed = |dev| {
            nfs.contains(&dev)
                && kernel.and_then(|kernel| kernel.writes(dev)).is_some_and(Writes::are_unflushed)
        };
        engine.recent_table(|table| {
            for (name, saved) in all {
                match saved {
                    Saved::Disk(released) => records.released.push(released),
                    Saved::Mount { mount, target, mut record, copied } => match mount.find(table) {
                        Some(uid) => {
                            record.copied =
                                copied.iter().filter_map(|copy| copy.find(table)).collect();
                            records.made.insert(uid, (record.into(), name));
                        }
                        None if has_unflushed(mount.dev) => {
                            records.detached.push((target, mount.dev))
                        }
                        None => store.remove(name),
                    },
                }
            }
        });
        Ok(Self { store: Some(store), ..records })
    }

    /// Resolves once what has been noted so far would survive a restart.
    pub fn saved(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        self.store.as_mut().map(Store::written)
    }

    pub fn note_made(&mut self, uid: Uid, record: Record, table: &Table) {
        if self.made.len() > 2 * table.len() {
            let gone = self.made.keys().copied().filter(|uid| table.get(*uid).is_none());
            self.forget_mounts(gone.collect::<Vec<Uid>>());
        }
        if let Some(mount) = table.get(uid) {
            // The directories on the way to a mount are in use now.
            self.leftovers.retain(|leftover| !path::is_at_or_under(&mount.target, leftover));
            self.forget_released(|released| {
                released.target == mount.target
                    && (released.is_free || released.disk.dev == mount.dev)
            });
        }
        self.made.insert(uid, (Arc::new(record), format!("mount-{}", uid.0)));
        self.save_record(uid, table);
    }

    pub fn forget_mounts(&mut self, gone: impl IntoIterator<Item = Uid>) {
        for (_, name) in gone.into_iter().filter_map(|uid| self.made.remove(&uid)) {
            self.store.iter().for_each(|store| store.remove(name.clone()));
        }
    }

    fn save_record(&mut self, uid: Uid, table: &Table) {
        let identify = |uid: &Uid| table.get(*uid).map(Identity::of);
        if let (Some(store), Some((record, name)), Some(mount)) =
            (&mut self.store, self.made.get(&uid), table.get(uid))
        {
            let copied = record.copied.iter().filter_map(identify).collect();
            store.save(
                name.clone(),
                &Saved::Mount {
                    mount: Identity::of(mount),
                    target: mount.target.clone(),
                    record: Record::clone(record).into(),
                    copied,
                },
            );
        }
    }

    /// The filesystems that were detached from `target` with unflushed writes before the daemon started.
    pub fn detached_from(&self, target: &Text) -> Vec<Dev> {
        self.detached.iter().filter(|(path, _)| path == target).map(|(_, dev)| *dev).collect()
    }

    pub fn record_of(&self, uid: Uid) -> Option<Arc<Record>> {
        Some(self.made.get(&uid)?.0.clone())
    }

    /// Where the executor has published the volume with this id, if that mount is still there.
    pub fn target_of_volume(&self, volume: &Text, table: &Table) -> Option<Text> {
        let is_of_volume = |record: &Record| {
            record
                .spec
                .publication
                .as_ref()
                .is_some_and(|publication| publication.volume == *volume)
        };
        let mut mounts = self.made.iter().filter(|(_, (record, _))| is_of_volume(record));
        mounts.find_map(|(uid, _)| Some(table.get(*uid)?.target.clone()))
    }

    /// Records a remount in each of the filesystem's `mounts`. Its options replace the remembered
    /// ones that have the same keys.
    pub fn note_remount(
        &mut self,
        mounts: impl Iterator<Item = Uid>,
        options: &[Text],
        table: &Table,
    ) {
        for uid in mounts.filter(|_| !options.is_empty()) {
            let Some((record, _)) = self.made.get_mut(&uid) else { continue };
            let given = &mut Arc::make_mut(record).filesystem_options;
            given
                .retain(|old| options.iter().all(|new| split_option(new).0 != split_option(old).0));
            given.extend(options.iter().map(option_without_secret));
            self.save_record(uid, table);
        }
    }

    /// Records the paths that were `made` for a failed mount on `target`. Returns all the leftovers
    /// at or above that target, the deepest first, for the caller to remove.
    pub fn leftovers_for(&mut self, target: &[u8], made: impl Iterator<Item = Text>) -> Vec<Text> {
        if self.leftovers.len() >= MAX_ENTRIES {
            self.leftovers.clear();
        }
        self.leftovers.extend(made);
        path::ancestors(target).filter_map(|step| self.leftovers.get(step).cloned()).collect()
    }

    pub fn forget_leftover(&mut self, path: &Text) {
        self.leftovers.remove(path);
    }

    pub fn note_released(&mut self, released: Released) {
        self.released
            .retain(|old| old.target != released.target || old.disk.dev != released.disk.dev);
        if self.released.len() >= MAX_ENTRIES {
            let oldest_free = self.released.iter().position(|old| old.is_free);
            let dropped = self.released.remove(oldest_free.unwrap_or(0));
            self.store.iter().for_each(|store| store.remove(dropped.file_name()));
        }
        if let Some(store) = &mut self.store {
            store.save(released.file_name(), &Saved::Disk(released.clone()));
        }
        self.released.push(released);
    }

    /// Forgets the free disks of a target, once something else has been unmounted from it.
    pub fn forget_free_at(&mut self, target: &Text) {
        self.forget_released(|released| released.is_free && released.target == *target);
    }

    fn forget_released(&mut self, is_over: impl Fn(&Released) -> bool) {
        for released in self.released.extract_if(.., |released| is_over(released)) {
            self.store.iter().for_each(|store| store.remove(released.file_name()));
        }
    }

    pub fn released_from(&self, is_wanted: impl Fn(&Text) -> bool) -> Vec<Released> {
        self.released.iter().filter(|released| is_wanted(&released.target)).cloned().collect()
    }

    pub fn note_free(&mut self, dev: Dev) {
        let newly_free =
            self.released.iter().filter(|released| released.disk.dev == dev && !released.is_free);
        for released in newly_free.cloned().collect::<Vec<Released>>() {
            self.note_released(Released { is_free: true, ..released });
        }
    }
}
