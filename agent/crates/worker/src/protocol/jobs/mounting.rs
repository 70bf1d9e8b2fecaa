//! The jobs that make, change and examine mounts.

use mountscope_model::{
    event::Text,
    options::{Flags, Propagation, Switches},
    table::Dev,
};
use serde::{Deserialize, Serialize};

use crate::{
    protocol::{ExpectedTarget, Found, Location, Superblock},
    spec::{Filesystem, MountSpec},
};

/// Makes a new mount, and its target if that is missing.
#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub spec: MountSpec,
    pub target: ExpectedTarget,
    /// For a bind, where the table has its source.
    pub source_location: Option<Location>,
    /// For a bind, whether its source is read-only. If the table cannot say, the worker asks.
    pub source_is_read_only: Option<bool>,
    /// For a bind, whether its source is on btrfs, where a single subvolume can be read-only.
    pub source_is_btrfs: bool,
    /// For a bind, whether the table has its source in a mount that is private.
    pub source_is_private: bool,
    /// The device of each btrfs that is mounted outside the allowed directories, with one of its
    /// paths there. A writable mount of a btrfs that is read-only makes its superblock writable for
    /// all its mounts.
    pub btrfs_outside: Vec<(Dev, Text)>,
    pub roots: Vec<Text>,
}

/// The answer to [`Mount`].
#[derive(Serialize, Deserialize)]
pub enum Mounted {
    /// The worker has attached the mount with this id. `sources` are an overlay's layers.
    Attached { id: u32, sources: Vec<Found>, warning: Option<String> },
    /// A helper has said that it succeeded. The daemon finds out what it did.
    ByHelper,
}

/// Gives the tree of mounts on a target the restrictions and the propagation that it still lacks.
#[derive(Serialize, Deserialize)]
pub struct Adjust {
    pub target: ExpectedTarget,
    pub restrictions: Flags,
    pub propagation: Option<Propagation>,
    pub roots: Vec<Text>,
}

/// Changes the flags of a mount, and perhaps the options of its superblock.
#[derive(Serialize, Deserialize)]
pub struct Remount {
    pub target: ExpectedTarget,
    pub is_btrfs: bool,
    pub mount_flags: Switches,
    pub recursive: bool,
    pub propagation: Option<Propagation>,
    /// The flags and the options to change in the superblock.
    pub superblock: Option<(Switches, Box<Filesystem>)>,
    pub roots: Vec<Text>,
}

/// Gathers what is needed to compare the mount on a target with a request.
#[derive(Serialize, Deserialize)]
pub struct Examine {
    pub spec: MountSpec,
    pub target: ExpectedTarget,
    /// For a bind, where the table has its source.
    pub source_location: Option<Location>,
    /// The filesystem that is mounted there.
    pub present: Superblock,
    /// Whether the NFS server is to be asked if the request names what is mounted, since the names differ.
    pub asks_server: bool,
    pub roots: Vec<Text>,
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
    /// Whether the target shows a read-only btrfs subvolume, although its mount is writable.
    pub is_read_only_subvolume: bool,
}

impl Examination {
    /// What is known of a mount that cannot be opened.
    pub fn of_unopenable(spec: &MountSpec) -> Self {
        let options = spec.filesystem().map(|what| what.options.clone()).unwrap_or_default();
        Self {
            target: Found::Undescribed,
            sources: Vec::new(),
            options,
            device: None,
            is_same_export: false,
            is_read_only_subvolume: false,
        }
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

/// What is wrong with a mount that says `rw` of a read-only subvolume, in words that can follow "it".
pub const READ_ONLY_SUBVOLUME: &str = "shows a read-only btrfs subvolume";

/// Says that the mount on `target` refuses writes because of its subvolume.
pub fn read_only_subvolume_warning(target: &Text) -> String {
    format!("{target} cannot be written to, because it {READ_ONLY_SUBVOLUME}")
}
