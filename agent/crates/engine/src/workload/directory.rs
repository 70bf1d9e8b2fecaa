//! The names of pods and containers, from the names of kubelet's log files.
//!
//! A thread of its own keeps them up to date, so a slow disk cannot hold up the event loop.

use std::{
    collections::HashMap,
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
};
use parking_lot::Mutex;

use mountscope_model::kubelet::ids::{is_container_id, is_pod_uid};

/// The most names that are read from a directory. Names are also remembered after their log files
/// have gone, because a pod's unmounts come last. Those old names are dropped when a map reaches
/// this size.
const MAX_NAMES: usize = 8192;
/// How often the directories are listed when inotify reports nothing. The first interval applies
/// while one of them cannot be watched, as when it does not exist yet, and the second once both are
/// watched.
const RESCAN_MS: [u16; 2] = [5000, 30_000];

#[derive(Clone, Default)]
pub struct LoggedNames {
    /// Whether the directories have been listed yet.
    pub are_loaded: bool,
    /// Maps a pod's uid to its Kubernetes namespace and its name.
    pub pods: HashMap<String, (String, String)>,
    /// Maps a container's id to its name and its pod's uid. The log file gives only the pod's name,
    /// so the uid is unknown if several pods have had that name.
    pub containers: HashMap<String, (String, Option<String>)>,
}

/// The latest names. The lock is held only to replace or clone the `Arc`, never during I/O.
pub type SharedNames = Mutex<Arc<LoggedNames>>;

/// Starts the thread that keeps `shared` up to date. The thread ends once `shared` has been
/// dropped.
pub fn watch(pod_logs: PathBuf, shared: Weak<SharedNames>) -> io::Result<()> {
    let work = move || {
        warn_if_unreadable(&pod_logs);
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        let mut names = Arc::<LoggedNames>::default();
        while let Some(shared) = shared.upgrade() {
            // The containers' logs are normally beside the pods' logs. But kubelet keeps them in
            // /var/log/containers even if it is told to put the pods' logs elsewhere.
            let container_logs = Some(pod_logs.with_file_name("containers"))
                .filter(|beside| beside.is_dir())
                .unwrap_or_else(|| "/var/log/containers".into());
            let add_watch = |directory: &&PathBuf| {
                inotify.as_ref().is_some_and(|inotify| {
                    inotify
                        .add_watch(
                            *directory,
                            AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO,
                        )
                        .is_ok()
                })
            };
            let watched = [&pod_logs, &container_logs].into_iter().filter(add_watch).count();
            names = Arc::new(scan(&pod_logs, &container_logs, &names));
            *shared.lock() = names.clone();
            drop(shared);
            let mut waits: Vec<PollFd<'_>> = inotify
                .iter()
                .map(|inotify| PollFd::new(inotify.as_fd(), PollFlags::POLLIN))
                .collect();
            if poll(&mut waits, RESCAN_MS[usize::from(watched == 2)]) != Ok(0) {
                // Pods start in bursts, so wait a moment and let one scan cover several.
                thread::sleep(Duration::from_millis(5));
            }
            while inotify.as_ref().is_some_and(|inotify| inotify.read_events().is_ok()) {}
        }
    };
    thread::Builder::new().name("pod-names".to_owned()).spawn(work).map(drop)
}

/// kubelet may yet make the directory, so this is no error. The default is missing on any host without one.
fn warn_if_unreadable(pod_logs: &Path) {
    if pod_logs != Path::new(super::DEFAULT_POD_LOGS)
        && let Err(error) = fs::read_dir(pod_logs)
    {
        let directory = pod_logs.display();
        tracing::warn!("no pod is named from --pod-logs {directory} until it can be read: {error}");
    }
}

fn file_names(directory: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .take(MAX_NAMES)
}

fn scan(pod_logs: &Path, container_logs: &Path, before: &LoggedNames) -> LoggedNames {
    // <namespace>_<pod>_<uid>
    let pod = |file: String| match file.split('_').collect::<Vec<_>>()[..] {
        [namespace, name, uid] if is_pod_uid(uid.as_bytes()) => {
            Some((uid.to_owned(), (namespace.to_owned(), name.to_owned())))
        }
        _ => None,
    };
    let pods: HashMap<String, (String, String)> = file_names(pod_logs).filter_map(pod).collect();
    let mut uids: HashMap<(&str, &str), Option<&String>> = HashMap::new();
    for (uid, (namespace, name)) in &pods {
        uids.entry((namespace, name)).and_modify(|known| *known = None).or_insert(Some(uid));
    }
    // <pod>_<namespace>_<container>-<id>.log
    let container = |file: String| {
        let (rest, id) = file
            .strip_suffix(".log")?
            .rsplit_once('-')
            .filter(|(_, id)| is_container_id(id.as_bytes()))?;
        let [pod, namespace, name] = rest.split('_').collect::<Vec<_>>()[..] else { return None };
        let uid = before
            .containers
            .get(id)
            .and_then(|(_, uid)| uid.as_ref())
            .or_else(|| *uids.get(&(namespace, pod))?);
        Some((id.to_owned(), (name.to_owned(), uid.cloned())))
    };
    let containers = file_names(container_logs).filter_map(container).collect();
    LoggedNames {
        are_loaded: true,
        pods: with_earlier(pods, &before.pods),
        containers: with_earlier(containers, &before.containers),
    }
}

/// Adds the names from the earlier scan whose files have gone, unless there are too many.
fn with_earlier<T: Clone>(
    mut present: HashMap<String, T>,
    earlier: &HashMap<String, T>,
) -> HashMap<String, T> {
    if earlier.len() < MAX_NAMES {
        earlier.iter().for_each(|(key, value)| {
            _ = present.entry(key.clone()).or_insert_with(|| value.clone())
        });
    }
    present
}
