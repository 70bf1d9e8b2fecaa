//! A mount as it was asked for, after the request has been checked.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize};

use crate::{
    event::Text,
    options::{Layer, Propagation, Switches},
};

/// The type that stands for "read it from the device", as it does for mount(8).
pub const DETECT_TYPE: &str = "auto";

#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct MountSpec {
    pub what: Mountable,
    pub flags: Switches,
    pub propagation: Option<Propagation>,
    /// The mode of the directories that are created for the target.
    pub directory_mode: Option<u32>,
    /// This is given if kubelet has asked for the mount.
    pub publication: Option<Box<Publication>>,
}

/// What the mount of one of kubelet's volumes has beyond any other.
#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    /// The id by which CSI knows the volume.
    pub volume: Text,
    /// Whether only one pod may have the volume at a time.
    pub is_exclusive: bool,
    /// The mode that the volume's root is to have.
    pub permissions: Option<u32>,
    pub surroundings: Surroundings,
}

/// The namespaces to use in place of a worker's own, each as a path in procfs.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    /// The mount namespace whose files say how to look up the name of a server.
    pub names: Option<String>,
    /// The network namespace from which to mount.
    pub network: Option<String>,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub enum Mountable {
    Bind { source: Text, recursive: bool },
    Filesystem(Box<Filesystem>),
}

impl MountSpec {
    pub fn filesystem(&self) -> Option<&Filesystem> {
        if let Mountable::Filesystem(what) = &self.what { Some(what) } else { None }
    }

    /// A copy that may be remembered. See [`Filesystem::seal`].
    pub fn sealed(&self) -> Self {
        let mut spec = self.clone();
        if let Mountable::Filesystem(what) = &mut spec.what {
            what.seal();
        }
        spec
    }

    pub fn bind_source(&self) -> Option<&Text> {
        if let Mountable::Bind { source, .. } = &self.what { Some(source) } else { None }
    }

    /// The paths whose data the mount shows: a bind's source, or an overlay's layers.
    pub fn sources(&self) -> Vec<Text> {
        match &self.what {
            Mountable::Bind { source, .. } => vec![source.clone()],
            Mountable::Filesystem(what) => what.layers.iter().map(|it| it.path.clone()).collect(),
        }
    }

    /// The same request with other paths in place of its [`Self::sources`].
    pub fn with_sources(&self, paths: &[Text]) -> Self {
        let mut spec = self.clone();
        let places: Vec<&mut Text> = match &mut spec.what {
            Mountable::Bind { source, .. } => vec![source],
            Mountable::Filesystem(what) => what.layers.iter_mut().map(|it| &mut it.path).collect(),
        };
        places.into_iter().zip(paths).for_each(|(place, path)| *place = path.clone());
        spec
    }
}

#[derive(Clone, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Filesystem {
    pub fstype: String,
    pub source: Text,
    /// The options for the filesystem itself, apart from an overlay's layers.
    pub options: Vec<Text>,
    pub helper_options: Vec<Text>,
    pub secrets: Vec<Text>,
    pub layers: Vec<Layer>,
    pub through_loop: bool,
    /// The directory of the filesystem to mount in place of its root, as an absolute path.
    pub subdirectory: Option<Text>,
}

impl Filesystem {
    /// Replaces the secrets by a hash, so that this can still be compared with other sealed requests.
    pub fn seal(&mut self) {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        if !self.secrets.is_empty() {
            self.secrets = vec![KEY.hash_one(&self.secrets).to_string().into()];
        }
    }

    pub fn is_nfs(&self) -> bool {
        is_nfs_type(&self.fstype)
    }

    pub fn is_direct(&self) -> bool {
        is_direct_type(&self.fstype)
    }
}

fn is_nfs_type(fstype: &str) -> bool {
    matches!(fstype, "nfs" | "nfs4")
}

/// Whether this type is mounted by syscall even if a helper is installed. These types have no device.
pub fn is_direct_type(fstype: &str) -> bool {
    is_nfs_type(fstype) || matches!(fstype, "tmpfs" | "overlay")
}

/// Shows only the type, because the rest can hold secrets.
impl std::fmt::Debug for Filesystem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Filesystem").field("fstype", &self.fstype).finish_non_exhaustive()
    }
}

/// A change to a mount that exists.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct RemountSpec {
    pub flags: Switches,
    pub propagation: Option<Propagation>,
    /// Whether the flags change in all the mounts below the target too.
    pub recursive: bool,
    /// The change to the superblock. `remount,bind` has none.
    pub filesystem: Option<Box<Filesystem>>,
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct UnmountMode {
    pub lazy: bool,
    pub force: bool,
}

/// Splits a source such as `UUID=...` or `LABEL=...` into its tag and its value. Returns `None` for
/// any other source.
pub fn tag_in(source: &[u8]) -> Option<(&'static str, &[u8])> {
    let (key, value) = crate::table::split_option(source);
    let tag = ["UUID", "LABEL", "PARTUUID", "PARTLABEL", "ID"]
        .into_iter()
        .find(|it| it.as_bytes() == key);
    tag.zip(value.map(crate::options::unquoted))
}
