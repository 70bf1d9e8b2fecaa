//! A mount as it was asked for, after the request has been checked.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use mountscope_model::{
    digest::sha256,
    event::Text,
    fstype::{Driver, FsType},
    options::{Layer, Propagation, Switches},
    secrets,
    table::split_option,
};
use serde::{Deserialize, Serialize};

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
    pub namespaces: HostNamespaces,
}

/// The namespaces to use in place of a worker's own, each as a path in procfs.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct HostNamespaces {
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

    /// A copy that may be saved, and that is the same for this request in every run of the daemon.
    pub fn without_secrets(&self) -> Self {
        let mut spec = self.clone();
        if let Mountable::Filesystem(what) = &mut spec.what {
            **what = what.without_secrets();
        }
        if let Some(publication) = &mut spec.publication {
            publication.namespaces = HostNamespaces::default();
        }
        spec
    }

    pub fn is_rbind(&self) -> bool {
        matches!(self.what, Mountable::Bind { recursive: true, .. })
    }

    pub fn bind_source(&self) -> Option<&Text> {
        if let Mountable::Bind { source, .. } = &self.what { Some(source) } else { None }
    }

    /// The paths whose data the mount shows: a bind's source, or an overlay's layers.
    pub fn sources(&self) -> Vec<Text> {
        match &self.what {
            Mountable::Bind { source, .. } => vec![source.clone()],
            Mountable::Filesystem(what) => {
                what.layers.iter().map(|layer| layer.path.clone()).collect()
            }
        }
    }

    /// The same request with other paths in place of its [`Self::sources`].
    pub fn with_sources(&self, paths: &[Text]) -> Self {
        let mut spec = self.clone();
        let places: Vec<&mut Text> = match &mut spec.what {
            Mountable::Bind { source, .. } => vec![source],
            Mountable::Filesystem(what) => {
                what.layers.iter_mut().map(|layer| &mut layer.path).collect()
            }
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
    /// Replaces the secrets by a hash whose key ends with this process. Requests that differ only in a secret
    /// stay different, so that a corrected password does not wait out the backoff of the wrong one.
    pub fn redact(&mut self) {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        if !self.secrets.is_empty() {
            self.secrets = vec![KEY.hash_one(&self.secrets).to_string().into()];
        }
    }

    /// A copy without `secrets`, in which any other text that could be a secret is replaced by its digest.
    /// Unlike the result of [`Self::redact`], it is the same in every run of the daemon and for every password,
    /// so it can be saved, and compared with a later request.
    pub fn without_secrets(&self) -> Self {
        let is_plain = *secrets::mask_source(&self.source, self.fstype.as_bytes()) == *self.source;
        Self {
            source: if is_plain { self.source.clone() } else { sha256(&*self.source).into() },
            options: self.options.iter().map(option_without_secret).collect(),
            helper_options: self.helper_options.iter().map(option_without_secret).collect(),
            secrets: Vec::new(),
            ..self.clone()
        }
    }

    pub fn fs_type(&self) -> FsType {
        FsType::named(&self.fstype)
    }

    pub fn is_nfs(&self) -> bool {
        self.fs_type().driver == Driver::Nfs
    }

    pub fn is_overlay(&self) -> bool {
        self.fs_type().driver == Driver::Overlay
    }
}

pub fn option_without_secret(option: &Text) -> Text {
    match split_option(option) {
        (key, Some(value)) if !secrets::is_safe_option(option) => {
            [key, b"=", sha256(value).as_bytes()].concat().into()
        }
        _ => option.clone(),
    }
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

impl UnmountMode {
    pub const PLAIN: Self = Self { lazy: false, force: false };
    pub const LAZY: Self = Self { lazy: true, force: false };
}

/// Splits a source such as `UUID=...` or `LABEL=...` into its tag and its value. Returns `None` for
/// any other source.
pub fn tag_in(source: &[u8]) -> Option<(&'static str, &[u8])> {
    let (key, value) = split_option(source);
    let tag = ["UUID", "LABEL", "PARTUUID", "PARTLABEL", "ID"]
        .into_iter()
        .find(|tag| tag.as_bytes() == key);
    tag.zip(value.map(mountscope_model::options::unquoted))
}
