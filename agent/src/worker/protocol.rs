//! What the daemon and a worker say to each other.
//!
//! The daemon plans from its table, which can be wrong. So a job names the [`Location`] that the
//! table gives for each path, and the worker does nothing unless the kernel gives the same.

use rustix::io::Errno;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    findings::{
        Bind, Holder, Kubelet, Lookup, MountElsewhere, Namespaces, Place, PodDirectory,
        SleepingCall, Sought, Space, Wanted,
    },
    spec::{Filesystem, MountSpec, UnmountMode},
};
use crate::{
    event::{Text, unescape},
    options::{Flags, Propagation, Switches},
    table::{self, Dev, Table},
    workload::VolumeFile,
};

/// The name (`comm`) that a worker gives itself, by which a later daemon recognises it.
pub const WORKER_NAME: &std::ffi::CStr = c"mountscope-work";

/// A piece of work for a worker. `jobs` implements each one.
pub trait Job: Into<AnyJob> {
    type Answer: Serialize + DeserializeOwned + Send + 'static;
}

/// Lists every job with the type of its answer.
macro_rules! jobs {
    ($($job:ident => $answer:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum AnyJob {
            $($job($job),)*
        }

        $(
            impl Job for $job {
                type Answer = $answer;
            }

            impl From<$job> for AnyJob {
                fn from(job: $job) -> Self {
                    Self::$job(job)
                }
            }
        )*
    };
}

jobs! {
    Follow => Text,
    Confirm => (),
    Examine => Examination,
    Mount => Mounted,
    Adjust => (),
    Remount => (),
    Unmount => Vec<FlushFailure>,
    Flush => (),
    IsInUse => bool,
    Remove => bool,
    Probe => Space,
    Measure => Vec<Result<Space, JobError>>,
    LookUp => Lookup,
    FindOpenFiles => Vec<u32>,
    FindMappedFiles => Vec<u32>,
    FindLoopsAndSwaps => Vec<Holder>,
    FindCopies => Namespaces,
    FindNamespaces => Namespaces,
    ReadMountinfo => Vec<Option<Text>>,
    FindSleepingCalls => Vec<SleepingCall>,
    FindKubelet => Option<Kubelet>,
    ListPods => Vec<PodDirectory>,
    ReadVolumeFiles => Vec<Option<VolumeFile>>,
    ReadBinds => Vec<Vec<Bind>>,
    FindRpcWaiters => bool,
}

/// Resolves the symlinks and `..` in a path. It is not confined to the allowed directories.
#[derive(Serialize, Deserialize)]
pub struct Follow(pub Text);

/// Checks that the kernel has at the target what the table has there.
#[derive(Serialize, Deserialize)]
pub struct Confirm {
    pub target: Site,
    pub roots: Vec<Text>,
}

/// Gathers what is needed to compare the mount on a target with a request.
#[derive(Serialize, Deserialize)]
pub struct Examine {
    pub spec: MountSpec,
    pub target: Site,
    /// For a bind, where the table has its source.
    pub source_location: Option<Location>,
    /// The filesystem that is mounted there.
    pub present: Superblock,
    /// Whether the NFS server is to be asked if the request names what is mounted, since the names differ.
    pub asks_server: bool,
    pub roots: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub spec: MountSpec,
    pub target: Site,
    /// For a bind, where the table has its source.
    pub source_location: Option<Location>,
    /// For a bind, whether its source is read-only. If the table cannot say, the worker asks.
    pub source_is_read_only: Option<bool>,
    /// For a bind, whether the table has its source in a mount that is private.
    pub source_is_private: bool,
    /// The device of each btrfs that is mounted outside the allowed directories, with one of its
    /// paths there. A writable mount of a btrfs that is read-only makes its superblock writable for
    /// all its mounts.
    pub btrfs_outside: Vec<(Dev, Text)>,
    pub roots: Vec<Text>,
}

/// Gives the tree of mounts on a target the restrictions and the propagation that it still lacks.
#[derive(Serialize, Deserialize)]
pub struct Adjust {
    pub target: Site,
    pub restrictions: Flags,
    pub propagation: Option<Propagation>,
    pub roots: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Remount {
    pub target: Site,
    pub mount_flags: Switches,
    pub recursive: bool,
    pub propagation: Option<Propagation>,
    /// The flags and the options to change in the superblock.
    pub superblock: Option<(Switches, Box<Filesystem>)>,
    pub roots: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Unmount {
    pub target: Site,
    pub how: UnmountMode,
    /// Whether the filesystem depends on a server, which must then not be asked anything.
    pub is_served: bool,
    /// Whether a filesystem may lose its last mount, so that its teardown can take long.
    pub may_tear_down: bool,
    /// The mounts whose filesystems are to be flushed once they have been detached.
    pub flush: Vec<Site>,
    pub roots: Vec<Text>,
}

/// Checks that a mount's server answers, and has it take all the writes that are cached.
#[derive(Serialize, Deserialize)]
pub struct Flush {
    pub target: Site,
    /// Whether nothing can have been written through this mount.
    pub is_read_only: bool,
    pub roots: Vec<Text>,
}

/// Says whether the kernel still has a filesystem alive on a device.
#[derive(Serialize, Deserialize)]
pub struct IsInUse(pub Superblock);

/// Removes an empty directory, and says whether there was anything to remove.
#[derive(Serialize, Deserialize)]
pub struct Remove {
    pub path: Text,
    /// Whether an empty regular file is removed too.
    pub takes_file: bool,
}

/// Asks a filesystem for its free space, which only its server can tell if it has one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    pub place: Place,
    pub dev: Dev,
    /// Whether the mount itself may be opened if it cannot be cloned. It cannot be unmounted meanwhile.
    pub may_hold: bool,
}

/// Asks filesystems that are in memory for their free space.
#[derive(Serialize, Deserialize)]
pub struct Measure(pub Vec<Place>);

/// Looks up these names, one below the other, from the root of a mount.
#[derive(Serialize, Deserialize)]
pub struct LookUp {
    pub place: Place,
    pub names: Vec<Text>,
}

/// Finds the open files, working and root directories, programs and sockets that hold what is sought. It
/// sends each as a note, and answers with the processes that could hold it and may not be looked at.
#[derive(Serialize, Deserialize)]
pub struct FindOpenFiles(pub Sought);

/// As [`FindOpenFiles`], for memory mappings.
#[derive(Serialize, Deserialize)]
pub struct FindMappedFiles(pub Sought);

/// Lists all loop devices and swap areas.
#[derive(Serialize, Deserialize)]
pub struct FindLoopsAndSwaps;

/// Finds the wanted mounts in other mount namespaces, and sends each as a note.
#[derive(Serialize, Deserialize)]
pub struct FindCopies(pub Wanted);

/// Finds the other mount namespaces that have a process.
#[derive(Serialize, Deserialize)]
pub struct FindNamespaces;

/// Reads the mountinfo of the first few of these threads. Closing that file can tear down a namespace
/// and its filesystems, so the daemon does not read it itself.
#[derive(Serialize, Deserialize)]
pub struct ReadMountinfo(pub Vec<u32>);

/// Finds the threads that are asleep in a mount call.
#[derive(Serialize, Deserialize)]
pub struct FindSleepingCalls;

#[derive(Serialize, Deserialize)]
pub struct FindKubelet;

/// Lists the pods under this root directory of kubelet.
#[derive(Serialize, Deserialize)]
pub struct ListPods(pub Text);

/// Reads these `vol_data.json` files, in which kubelet describes CSI volumes.
#[derive(Serialize, Deserialize)]
pub struct ReadVolumeFiles(pub Vec<Text>);

/// Reads what each of these containers was to have bound into it. Each is given by its first process.
#[derive(Serialize, Deserialize)]
pub struct ReadBinds(pub Vec<u32>);

/// Says whether any thread may be waiting for an NFS server.
#[derive(Serialize, Deserialize)]
pub struct FindRpcWaiters;

/// The mount in which a walk along a path ends. For a path that does not exist, that is the mount
/// in which it would be made.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// The id that mountinfo shows.
    pub mount: u32,
    /// Whether the walk ends on the root of that mount, so that the path is a mount point.
    pub is_root: bool,
}

impl Location {
    /// Where the table has `path`. This is `None` if no mount in the table contains it, as in a
    /// chroot whose own mount the kernel does not show.
    pub fn in_table(table: &Table, path: &[u8]) -> Option<Self> {
        let mount = &table.containing(path)?.mount;
        Some(Self { mount: mount.id, is_root: *mount.target == *path })
    }

    /// Whether this location, which the kernel gave, agrees with the table's. If the table has
    /// none, any location will do that is not a mount point.
    pub fn is_as_expected(self, expected: Option<Self>) -> bool {
        expected.map_or(!self.is_root, |expected| expected == self)
    }
}

/// A path, with the mount that the table has it in. A worker checks that against the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub path: Text,
    pub location: Option<Location>,
}

impl Site {
    pub fn in_table(table: &Table, path: &Text) -> Self {
        Self { path: path.clone(), location: Location::in_table(table, path) }
    }

    pub fn of(mount: &table::Mount) -> Self {
        Self {
            path: mount.target.clone(),
            location: Some(Location { mount: mount.id, is_root: true }),
        }
    }
}

/// A mounted filesystem, as mountinfo names it.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Superblock {
    pub dev: Dev,
    pub fstype: Text,
    pub source: Text,
    pub is_read_only: bool,
}

impl Superblock {
    pub fn of(mount: &table::Mount) -> Self {
        Self {
            dev: mount.dev,
            fstype: mount.fstype.clone(),
            source: Text::copy(&unescape(mount.source.as_deref().unwrap_or_default())),
            is_read_only: mount.has_super_option(b"ro") == Some(true),
        }
    }
}

/// Identifies a file or a directory. The inode number can be reused once nothing keeps the file
/// alive.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct FileId {
    pub dev: Dev,
    pub inode: u64,
}

/// What a worker found at a path.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum Found {
    Missing,
    /// It exists, but its filesystem would not describe it.
    Undescribed,
    /// It exists. `owner` is its uid and gid, as the mount's id mapping shows them.
    File {
        id: FileId,
        owner: (u32, u32),
    },
}

/// The answer to [`Examine`].
#[derive(Serialize, Deserialize)]
pub struct Examination {
    /// The root of the mount on the target.
    pub target: Found,
    /// What each of the request's sources is now.
    pub sources: Vec<Found>,
    /// The request's options for its filesystem, as the kernel would get them.
    pub options: Vec<Text>,
    /// How the mount compares with the request's block device, if the source names one.
    pub device: Option<DeviceComparison>,
    /// Whether the NFS server has shown that the request names the very directory that is mounted.
    pub is_same_export: bool,
}

impl Examination {
    /// What is known of a mount that cannot be opened.
    pub fn of_nothing(spec: &MountSpec) -> Self {
        let options = spec.filesystem().map(|what| what.options.clone()).unwrap_or_default();
        let target = Found::Undescribed;
        Self { target, sources: Vec::new(), options, device: None, is_same_export: false }
    }
}

#[derive(Serialize, Deserialize)]
pub struct DeviceComparison {
    pub path: Text,
    /// Whether the mounted filesystem is on this device.
    pub is_mounted: bool,
    pub is_write_protected: bool,
    /// For btrfs, whether the target shows the subvolume that the request would mount now.
    pub is_same_subvolume: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub enum Mounted {
    /// The worker has attached the mount with this id. `sources` are an overlay's layers.
    Attached { id: u32, sources: Vec<Found>, warning: Option<String> },
    /// A helper has said that it succeeded. The daemon finds out what it did.
    ByHelper,
}

#[derive(Serialize, Deserialize)]
pub struct FlushFailure {
    pub target: Text,
    pub cause: String,
}

/// What a worker sends to the daemon during a job, and at its end.
#[derive(Serialize, Deserialize)]
pub enum Message<Answer> {
    /// The worker has started a program, such as a helper, as the leader of a process group with
    /// this id. The daemon kills that group if it kills the worker.
    ProgramStarted(i32),
    Note(Note),
    Finished(Result<Answer, JobError>),
}

/// What the daemon must know even if the worker is killed before it can answer.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// The worker has made this directory or file for a target.
    Made(Text),
    /// A helper is about to run.
    HelperBegins,
    /// The worker with this pid has been waiting for a filesystem's answer since this monotonic time.
    Asking {
        worker: u32,
        since: u64,
    },
    Holder(Holder),
    Copy(MountElsewhere),
}

/// A reason for which a job was not begun, and must be planned again.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum Detour {
    /// The target has a symlink in it, and leads to this path.
    Target { path: Text, ends_in_symlink: bool },
    /// A source has a symlink in it. The sources lead to these paths.
    Sources(Vec<Text>),
    /// The kernel has this path in another mount than the table does.
    Disagreement { path: Text, found: Location },
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum JobError {
    #[error("{0}")]
    Malformed(String),
    #[error("{0} leads outside the directories given by --allow-under")]
    Outside(Text),
    #[error("{0}")]
    ChangesOutside(String),
    #[error("{0}")]
    Occupied(String),
    #[error("{message}")]
    Refused { reason: Reason, message: String },
    #[error("a symlink or a mount on the path changed while the request was being carried out")]
    Detour(Detour),
}

impl JobError {
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Refused { reason: Reason::Errno(number), .. } => {
                Some(Errno::from_raw_os_error(*number))
            }
            _ => None,
        }
    }
}

/// Why the work was refused. Its text is the `error.code` of the answer.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Errno(i32),
    HelperFailed,
    UnknownHost,
    UnknownDevice,
    NoFilesystem,
    Ambiguous,
    NoWorker,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Errno(number) => write!(formatter, "{:?}", nix::errno::Errno::from_raw(*number)),
            named => formatter.write_str(named.into()),
        }
    }
}
