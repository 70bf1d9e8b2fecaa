//! Reads from a container's OCI bundle what its runtime was told to bind into it.

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use mountscope_model::{event::Text, options::Flags, table::path};
use mountscope_sys::procfs::Procfs;
use serde_json::Value;

use super::pods::runs_as_root;
use crate::{findings::Bind, jobs::processes, protocol::ReadBundle};

const MAX_CONFIG_BYTES: u64 = 4 << 20;
/// The programs that start a container, and stay as its parent with its bundle as their directory.
const RUNTIMES: [&[u8]; 4] = [b"containerd-shim", b"conmon", b"runc", b"crun"];
const MAX_ANCESTORS: usize = 64;

/// The binds of the container whose first process is `pid`.
pub fn binds(pid: u32, procfs: &Procfs) -> Option<Vec<Bind>> {
    binds_in(&config_of_runtime(pid, procfs)?)
}

pub fn read_bundle(ReadBundle { pid, roots }: &ReadBundle, procfs: &Procfs) -> Option<Vec<Bind>> {
    let namespace = procfs.namespace(pid, "mnt").ok()?;
    let parent_inside = |child: &u32| {
        parent_of(*child, procfs)
            .filter(|parent| procfs.namespace(parent, "mnt").ok() == Some(namespace))
    };
    let first = std::iter::successors(Some(*pid), parent_inside).take(MAX_ANCESTORS).last()?;
    let beside_root = || roots.iter().find_map(|root| config_beside(root, first, procfs));
    binds_in(&config_of_runtime(first, procfs).or_else(beside_root)?)
}

fn parent_of(pid: u32, procfs: &Procfs) -> Option<u32> {
    procfs.stat_column(pid, 4)?.parse().ok()
}

fn open(path: impl AsRef<Path>) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
}

fn parse(file: File) -> Option<Value> {
    let mut config = Vec::new();
    file.take(MAX_CONFIG_BYTES).read_to_end(&mut config).ok()?;
    serde_json::from_slice(&config).ok()
}

fn config_of_runtime(pid: u32, procfs: &Procfs) -> Option<Value> {
    let parent = parent_of(pid, procfs)?;
    let name = processes::comm(parent).filter(|_| runs_as_root(parent))?;
    RUNTIMES.iter().find(|runtime| name.starts_with(runtime))?;
    // containerd's shim serves a whole pod from its sandbox's bundle. The container's is beside that.
    let cgroup = processes::cgroup(pid).unwrap_or_default();
    let mut words = cgroup.split(|byte| !byte.is_ascii_hexdigit());
    let id = words.rfind(|word| word.len() == 64).and_then(|id| str::from_utf8(id).ok());
    let beside = id.and_then(|id| open(format!("{parent}/cwd/../{id}/config.json")));
    parse(beside.or_else(|| open(format!("{parent}/cwd/config.json")))?)
}

/// The configuration in the directory above a container's root. Any user can take a root directory for a namespace of
/// their own, so it must be root's file, and the process must have the users and the cgroup that it gives.
fn config_beside(root: &Text, pid: u32, procfs: &Procfs) -> Option<Value> {
    let bundle = path::parent(root)?;
    let file = open(OsStr::from_bytes(&path::join(bundle, [&b"config.json"[..]])))?;
    file.metadata().ok().filter(|status| status.uid() == 0 && status.mode() & 0o022 == 0)?;
    let config = parse(file)?;
    let written = config["root"]["path"].as_str()?.as_bytes();
    let own_root = path::join(
        if written.starts_with(b"/") { b"/" } else { bundle },
        path::components(written),
    );
    let linux = &config["linux"];
    let has_its_users = match linux["uidMappings"].as_array() {
        Some(ranges) => {
            let numbers = ranges.iter().flat_map(|range| {
                ["containerID", "hostID", "size"].map(|key| range[key].to_string())
            });
            numbers.eq(procfs.line(&format!("{pid}/uid_map")).ok()?.split_whitespace())
        }
        None => procfs.namespace(pid, "user").ok() == procfs.namespace("self", "user").ok(),
    };
    let cgroups = procfs.line(&format!("{pid}/cgroup")).unwrap_or_default();
    // For systemd that is `SLICE:PREFIX:NAME`.
    let cgroup = linux["cgroupsPath"].as_str().and_then(|path| path.rsplit(':').next());
    let has_its_cgroup = cgroup.is_none_or(|cgroup| {
        cgroups.lines().any(|own| own.trim_end_matches(".scope").ends_with(cgroup))
    });
    (own_root == *root && has_its_users && has_its_cgroup).then_some(config)
}

fn binds_in(config: &Value) -> Option<Vec<Bind>> {
    let bind = |mount: &Value| {
        let source =
            mount["source"].as_str().filter(|source| source.starts_with('/')).unwrap_or_default();
        let options =
            || mount["options"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Some(Bind {
            source: source.into(),
            target: mount["destination"].as_str()?.into(),
            restrictions: options()
                .filter_map(|option| Flags::restriction_named(option.as_bytes()))
                .collect(),
            is_shared: options().any(|option| matches!(option, "shared" | "rshared")),
        })
    };
    let covers = ["maskedPaths", "readonlyPaths"]
        .into_iter()
        .filter_map(|list| config["linux"][list].as_array());
    let covers = covers
        .flatten()
        .filter_map(|path| Some(Bind { target: path.as_str()?.into(), ..Bind::default() }));
    // Those of procfs and sysfs are the same in every container, and lie in no volume.
    let is_of_kernel = |bind: &Bind| {
        [b"/proc" as &[u8], b"/sys"].iter().any(|top| path::is_at_or_under(&bind.target, top))
    };
    let binds = config["mounts"].as_array()?.iter().filter_map(bind).chain(covers);
    Some(binds.filter(|bind| !bind.source.is_empty() || !is_of_kernel(bind)).collect())
}
