//! Finds the volumes that kubelet has set up.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::Path,
};

use mountscope_model::{
    event::Text,
    kubelet::{MAX_NAME_LENGTH, VolumeFile},
};

use crate::{findings::PodDirectory, jobs::lookup::paths};

/// The plugins whose volumes are always mounts of something that is not on the node.
const REMOTE_PLUGINS: [&str; 7] = ["csi", "nfs", "iscsi", "fc", "rbd", "cephfs", "glusterfs"];
/// The plugins whose volumes kubelet removes by itself as soon as a pod has ended. It leaves the plugin's
/// directory, empty, until all the other volumes have gone too.
const LOCAL_PLUGINS: [&str; 5] = ["projected", "secret", "configmap", "downward-api", "empty-dir"];
const MAX_VOLUME_FILE_BYTES: u64 = 8192;

/// Whether a process runs as root. Any user can give a process the name of one that we trust.
pub fn runs_as_root(pid: u32) -> bool {
    rustix::fs::stat(pid.to_string()).is_ok_and(|directory| directory.st_uid == 0)
}

/// Lists the directories of pods. It reads only those of kubelet itself, and never enters a volume.
pub fn list(root: &Text) -> Vec<PodDirectory> {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let text = |path: &Path| Text::copy(path.as_os_str().as_bytes());
    let describe = |entry: fs::DirEntry| {
        let directory = entry.path();
        let volumes =
            REMOTE_PLUGINS.iter().flat_map(|plugin| {
                let volumes = entries(&directory.join(format!("volumes/kubernetes.io~{plugin}")));
                volumes.map(move |volume| {
                    if *plugin == "csi" { volume.path().join("mount") } else { volume.path() }
                })
            });
        let is_emptied = |plugin: &&str| {
            fs::read_dir(directory.join(format!("volumes/kubernetes.io~{plugin}")))
                .is_ok_and(|mut volumes| volumes.next().is_none())
        };
        let age = entry
            .metadata()
            .and_then(|status| status.modified())
            .ok()
            .and_then(|modified| modified.elapsed().ok());
        PodDirectory {
            volumes: volumes.map(|volume| text(&volume)).collect(),
            has_run: entries(&directory.join("containers")).next().is_some(),
            has_lost_local_volumes: LOCAL_PLUGINS.iter().any(is_emptied),
            age: age.unwrap_or_default(),
            path: text(&directory),
        }
    };
    let root = paths::follow(root).unwrap_or_else(|_| root.clone());
    entries(&Path::new(OsStr::from_bytes(&root)).join("pods")).map(describe).collect()
}

/// Gives `None` for anything but a small file of the form that kubelet writes.
pub fn volume_file(path: &Text) -> Option<VolumeFile> {
    // A change of its access time would wait for a frozen filesystem.
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOATIME;
    let file = File::options().read(true).custom_flags(flags).open(OsStr::from_bytes(path)).ok()?;
    let mut text = Vec::new();
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(MAX_VOLUME_FILE_BYTES).read_to_end(&mut text).ok()?;
    let mut file: VolumeFile = serde_json::from_slice(&text).ok()?;
    file.name.take_if(|name| name.is_empty() || name.len() > MAX_NAME_LENGTH);
    (1..=MAX_NAME_LENGTH).contains(&file.driver.len()).then_some(file)
}
