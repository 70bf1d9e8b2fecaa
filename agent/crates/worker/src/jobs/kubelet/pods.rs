//! Finds the volumes that kubelet has set up, and the OCI bundles of containers.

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
use mountscope_sys::procfs::Procfs;

use crate::{
    findings::{Bind, PodDirectory},
    jobs::{lookup::paths, processes},
};

/// The plugins whose volumes are always mounts of something that is not on the node.
const REMOTE_PLUGINS: [&str; 7] = ["csi", "nfs", "iscsi", "fc", "rbd", "cephfs", "glusterfs"];
/// The plugins whose volumes kubelet removes by itself as soon as a pod has ended. It leaves the plugin's
/// directory, empty, until all the other volumes have gone too.
const LOCAL_PLUGINS: [&str; 5] = ["projected", "secret", "configmap", "downward-api", "empty-dir"];
const MAX_CONFIG_BYTES: u64 = 4 << 20;
const MAX_VOLUME_FILE_BYTES: u64 = 8192;
/// The programs that start a container, and stay as its parent with its bundle as their directory.
const RUNTIMES: [&[u8]; 4] = [b"containerd-shim", b"conmon", b"runc", b"crun"];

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

/// The binds that the runtime was asked to make for the container whose first process is `pid`.
pub fn binds(pid: u32, procfs: &Procfs) -> Option<Vec<Bind>> {
    let parent: u32 = procfs.stat_column(pid, 4)?.parse().ok()?;
    let name = processes::comm(parent).filter(|_| runs_as_root(parent))?;
    RUNTIMES.iter().find(|runtime| name.starts_with(runtime))?;
    // containerd's shim serves a whole pod from its sandbox's bundle. The container's is beside that.
    let cgroup = processes::cgroup(pid).unwrap_or_default();
    let mut words = cgroup.split(|byte| !byte.is_ascii_hexdigit());
    let id = words.rfind(|word| word.len() == 64).and_then(|id| str::from_utf8(id).ok());
    let open =
        |path: String| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok();
    let beside = id.and_then(|id| open(format!("{parent}/cwd/../{id}/config.json")));
    let mut config = Vec::new();
    let file = beside.or_else(|| open(format!("{parent}/cwd/config.json")))?;
    file.take(MAX_CONFIG_BYTES).read_to_end(&mut config).ok()?;
    let config: serde_json::Value = serde_json::from_slice(&config).ok()?;
    let bind = |mount: &serde_json::Value| {
        let source = mount["source"].as_str().filter(|source| source.starts_with('/'))?;
        Some(Bind { source: source.into(), target: mount["destination"].as_str()?.into() })
    };
    Some(config["mounts"].as_array()?.iter().filter_map(bind).collect())
}
