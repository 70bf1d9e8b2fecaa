//! Keeps small files in a directory beside the daemon's socket, for the next daemon of the same boot.
//!
//! A thread of its own does all the I/O, since that directory could be on a filesystem that hangs. Nothing
//! is synced, because a reboot ends every mount that the files describe.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

/// How long an answer waits for its file, and the daemon's start for all of them.
const SAVE_TIMEOUT: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUEUED: usize = 16_384;

/// What a file holds. One that does not parse, as after a kill while it was written, is dropped.
#[derive(Serialize, Deserialize)]
struct Contents<T> {
    /// The boot and the mount namespace that it was saved in.
    scope: String,
    value: T,
}

enum Task {
    Save { name: String, bytes: Vec<u8>, written: watch::Sender<()> },
    Remove { name: String },
}

pub struct Store {
    scope: String,
    tasks: mpsc::Sender<Task>,
    /// Is closed once the latest file has been written.
    latest: Option<watch::Receiver<()>>,
}

impl Store {
    /// Gives the store, and the values that were saved in the same `scope`, each with its name.
    pub async fn open<T: DeserializeOwned + Send + 'static>(
        directory: PathBuf,
        scope: String,
    ) -> io::Result<(Self, Vec<(String, T)>)> {
        let (tasks, queue) = mpsc::channel(MAX_QUEUED);
        let (tell, loaded) = oneshot::channel();
        let wanted_scope = scope.clone();
        thread::Builder::new().name("records".to_owned()).spawn(move || {
            let values = prepare(&directory).and_then(|()| load(&directory, &wanted_scope));
            let is_usable = values.is_ok();
            if tell.send(values).is_ok() && is_usable {
                serve(&directory, queue);
            }
        })?;
        let values = timeout(LOAD_TIMEOUT, loaded).await?.map_err(io::Error::other)??;
        Ok((Self { scope, tasks, latest: None }, values))
    }

    pub fn save(&mut self, name: String, value: &impl Serialize) {
        let Ok(bytes) = serde_json::to_vec(&Contents { scope: self.scope.clone(), value }) else {
            return;
        };
        let (written, latest) = watch::channel(());
        self.latest = Some(latest);
        let _ = self.tasks.try_send(Task::Save { name, bytes, written });
    }

    pub fn remove(&self, name: String) {
        let _ = self.tasks.try_send(Task::Remove { name });
    }

    /// Resolves once all that has been saved is in its files, or has been waited for long enough.
    pub fn written(&mut self) -> impl Future<Output = ()> + use<> {
        let latest = self.latest.clone().filter(|latest| latest.has_changed().is_ok());
        async move {
            if let Some(mut latest) = latest {
                let _ = timeout(SAVE_TIMEOUT, latest.changed()).await;
            }
        }
    }
}

/// Makes the directory. One that another user could have written to is not believed.
fn prepare(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let status = fs::symlink_metadata(directory)?;
    let is_private =
        status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0;
    if status.is_dir() && is_private {
        return Ok(());
    }
    Err(io::Error::other("it is not a directory that only the daemon's user may enter"))
}

fn load<T: DeserializeOwned>(directory: &Path, scope: &str) -> io::Result<Vec<(String, T)>> {
    let mut values = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let bytes = fs::read(entry.path()).unwrap_or_default();
        match serde_json::from_slice::<Contents<T>>(&bytes) {
            Ok(contents) if contents.scope == scope => {
                values.push((entry.file_name().to_string_lossy().into_owned(), contents.value))
            }
            _ => drop(fs::remove_file(entry.path())),
        }
    }
    Ok(values)
}

fn serve(directory: &Path, mut queue: mpsc::Receiver<Task>) {
    let mut is_failing = false;
    while let Some(task) = queue.blocking_recv() {
        match task {
            Task::Remove { name } => drop(fs::remove_file(directory.join(name))),
            Task::Save { name, bytes, written } => {
                let result = prepare(directory).and_then(|()| write(&directory.join(name), &bytes));
                if let Some(error) = result.as_ref().err().filter(|_| !is_failing) {
                    tracing::warn!("cannot save a record in {}: {error}", directory.display());
                }
                is_failing = result.is_err();
                drop(written);
            }
        }
    }
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(bytes)
}
