//! The executor's requests. [`MountBody`] and [`UnmountBody`] are what a caller sends. Their
//! `check` methods validate them, and turn them into a [`Request`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Failure, roots::Roots};
use crate::{
    event::{OperationKind, Text},
    options::{self, Options, Propagation, take_layers},
    table::{
        Uid,
        path::{self, PATH_MAX},
        split_nfs_source,
    },
    worker::spec::{
        DETECT_TYPE, Filesystem, MountSpec, Mountable, RemountSpec, UnmountMode, tag_in,
    },
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MOST_OPTIONS: usize = 256;
const MOST_NAME_BYTES: usize = 255;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MountBody {
    pub source: Option<Text>,
    pub target: Text,
    pub fstype: Option<String>,
    pub options: Option<Vec<Text>>,
    pub secret_options: Option<Vec<Text>>,
    pub propagation: Option<String>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnmountBody {
    pub target: Text,
    pub mount_uid: Option<String>,
    pub lazy: Option<bool>,
    pub force: Option<bool>,
    /// This is left out of the JSON when it is unset, so that an older daemon, which does not know
    /// the field, still accepts the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recursive: Option<bool>,
    pub remove: Option<bool>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}

/// A request that has been checked. Equal requests share one operation, and one backoff.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Request {
    pub target: Text,
    pub volume: Option<Text>,
    pub action: Action,
}

impl Request {
    /// A copy without its secrets, for whatever outlives the operation.
    pub fn sealed(&self) -> Self {
        let mut request = self.clone();
        match &mut request.action {
            Action::Mount(MountSpec { what: Mountable::Filesystem(what), .. })
            | Action::Remount(RemountSpec { filesystem: Some(what), .. }) => what.seal(),
            _ => {}
        }
        request
    }
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Action {
    Mount(MountSpec),
    Remount(RemountSpec),
    Unmount(UnmountSpec),
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct UnmountSpec {
    /// The request's `mount_uid`: if it is given, no other mount may be removed.
    pub only: Option<Uid>,
    pub how: UnmountMode,
    pub recursive: bool,
    pub remove: bool,
    /// Whether kubelet has asked for it.
    pub is_unpublish: bool,
}

impl UnmountSpec {
    /// Whether this unmount may go ahead of the operations that hang in its filesystem. A lazy or
    /// forced one may, because that is how a hung filesystem is removed.
    pub fn may_overtake(self) -> bool {
        self.how.lazy || self.how.force
    }
}

/// How long one caller is willing to wait.
#[derive(Clone, Copy)]
pub struct Timing {
    pub timeout: Duration,
    pub retry_for: Duration,
}

impl Timing {
    pub fn new(timeout_ms: Option<u64>, retry_for_ms: Option<u64>) -> Result<Self, Failure> {
        let timeout = timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        if timeout.is_zero() || timeout > LONGEST_TIMEOUT {
            return Err(Failure::malformed(format!(
                "timeout_ms must be from 1 to {}",
                LONGEST_TIMEOUT.as_millis()
            )));
        }
        Ok(Self {
            timeout,
            retry_for: Duration::from_millis(retry_for_ms.unwrap_or(0)).min(timeout),
        })
    }
}

impl Request {
    pub fn kind(&self) -> OperationKind {
        match self.action {
            Action::Mount(_) | Action::Remount(_) => OperationKind::Mount,
            Action::Unmount(_) => OperationKind::Unmount,
        }
    }

    /// The paths that the request reads from, on which earlier operations must finish first. The
    /// list begins with those of [`MountSpec::sources`], in the same order.
    pub fn sources(&self) -> Vec<Text> {
        let Action::Mount(spec) = &self.action else { return Vec::new() };
        let mut sources = spec.sources();
        if let Mountable::Filesystem(what) = &spec.what
            && !what.is_direct()
        {
            // This may be an image file, or a directory that a helper shows.
            sources.extend(path::normalize(&what.source));
        }
        sources
    }

    /// Whether it publishes or unpublishes one of kubelet's volumes.
    pub fn is_kubelets(&self) -> bool {
        match &self.action {
            Action::Mount(spec) => spec.publication.is_some(),
            Action::Remount(_) => false,
            Action::Unmount(spec) => spec.is_unpublish,
        }
    }

    /// The volume on which it takes turns with other requests. kubelet's volumes are mounted afresh for
    /// each pod, so their requests need no turns unless only one pod may have the volume.
    pub fn locked_volume(&self) -> Option<&Text> {
        let is_exclusive = matches!(
            &self.action,
            Action::Mount(MountSpec { publication: Some(it), .. }) if it.is_exclusive
        );
        self.volume.as_ref().filter(|_| is_exclusive || !self.is_kubelets())
    }

    pub fn may_overtake(&self) -> bool {
        matches!(&self.action, Action::Unmount(spec) if spec.may_overtake())
    }

    fn new(
        target: &[u8],
        volume: Option<Text>,
        action: Action,
        roots: &Roots,
    ) -> Result<Self, Failure> {
        require(
            volume.as_ref().is_none_or(|volume| volume.len() <= MOST_NAME_BYTES),
            "a volume's name can be 255 bytes long at most",
        )?;
        Ok(Self {
            target: roots.confine(target)?,
            volume: volume.filter(|volume| !volume.is_empty()),
            action,
        })
    }
}

fn require(condition: bool, otherwise: &str) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::malformed(otherwise)) }
}

impl MountBody {
    pub fn check(self, roots: &Roots) -> Result<(Request, Timing), Failure> {
        let (list, secrets) =
            (self.options.unwrap_or_default(), self.secret_options.unwrap_or_default());
        require(
            list.len() + secrets.len() <= MOST_OPTIONS,
            "a request can have 256 options at most",
        )?;
        require(
            !list.iter().chain(&secrets).chain(&self.source).any(|text| text.contains(&0)),
            "the source or an option contains a NUL",
        )?;
        require(
            secrets.iter().chain(&self.source).all(|text| text.len() < PATH_MAX),
            "the source and each secret can be 4,095 bytes long at most",
        )?;
        let mut options =
            Options::parse(&list).map_err(|error| Failure::malformed(error.to_string()))?;
        if let Some(word) = &self.propagation {
            let unknown =
                || Failure::malformed("propagation must be private, slave, shared or unbindable");
            options.propagation = Some(options::propagation_named(word).ok_or_else(unknown)?);
        }
        let fstype = self.fstype.filter(|fstype| !fstype.is_empty());
        require(
            fstype.as_deref().is_none_or(is_type_name),
            "fstype may hold only letters, digits, `_`, `-` and single dots, \
             and must begin with a letter or a digit",
        )?;
        let source = self.source.filter(|source| !source.is_empty());
        let (flags, propagation, directory_mode) =
            (options.flags, options.propagation, options.directory_mode);
        let mount = |what| {
            Action::Mount(MountSpec { what, flags, propagation, directory_mode, publication: None })
        };
        let action = match options.bind {
            _ if options.remount => Action::Remount(remount(options, secrets)),
            Some(recursive) => mount(bind(source, recursive, &options, roots)?),
            None => mount(filesystem(source, fstype, options, secrets, roots)?),
        };
        let timing = Timing::new(self.timeout_ms, self.retry_for_ms)?;
        Ok((Request::new(&self.target, self.volume, action, roots)?, timing))
    }
}

fn remount(options: Options, secrets: Vec<Text>) -> RemountSpec {
    let Options { flags, propagation, bind, covers_tree, for_filesystem, .. } = options;
    let filesystem = Filesystem { options: for_filesystem, secrets, ..Filesystem::default() };
    let recursive = covers_tree || bind == Some(true);
    RemountSpec {
        flags,
        propagation,
        recursive,
        filesystem: bind.is_none().then(|| filesystem.into()),
    }
}

/// Checks a request for a bind. As with mount(8), a type and a filesystem's options are ignored,
/// and are no error: kubelet passes both.
fn bind(
    source: Option<Text>,
    recursive: bool,
    options: &Options,
    roots: &Roots,
) -> Result<Mountable, Failure> {
    let receives_mounts = options.propagation.is_some_and(|it| it != Propagation::Private);
    require(
        !(options.flags.asks_for_read_only() && receives_mounts),
        "a read-only bind must be private, or writable mounts could appear in it",
    )?;
    require(
        options.subdirectory.is_none(),
        "a bind does not take the option X-mount.subdir: put the directory in the source",
    )?;
    let source = source.ok_or_else(|| Failure::malformed("a bind needs a source"))?;
    Ok(Mountable::Bind { source: roots.confine(&source)?, recursive })
}

fn filesystem(
    source: Option<Text>,
    fstype: Option<String>,
    options: Options,
    secrets: Vec<Text>,
    roots: &Roots,
) -> Result<Mountable, Failure> {
    let given = fstype.filter(|fstype| fstype != DETECT_TYPE);
    let fstype = given
        .or_else(|| type_suggested_by(source.as_ref()?).map(str::to_owned))
        .ok_or_else(|| {
            Failure::malformed(
                "cannot tell what to mount: give fstype, or a device to read the type from, \
             or one of the options bind, rbind and remount",
            )
        })?;
    require(
        !matches!(&*fstype, "bind" | "none"),
        "the types bind and none mean nothing without the option bind or rbind",
    )?;
    let source = source.unwrap_or_else(|| fstype.clone().into());
    require(
        !source.starts_with(b"-"),
        "the source begins with `-`, and a helper could take it for an option",
    )?;
    let mut what = Filesystem {
        fstype,
        source,
        options: options.for_filesystem,
        helper_options: options.for_helper,
        secrets,
        layers: Vec::new(),
        through_loop: options.through_loop,
        subdirectory: options.subdirectory,
    };
    if what.fstype.split('.').next() == Some("overlay") {
        require(what.fstype == "overlay", "the type overlay has no subtypes")?;
        require(what.secrets.is_empty(), "an overlay takes no secret_options")?;
        what.layers = take_layers(&mut what.options);
        for layer in &mut what.layers {
            layer.path = roots.confine(&layer.path)?;
        }
    }
    Ok(Mountable::Filesystem(what.into()))
}

/// The type that mount(8) takes from the form of a source when it is given none.
fn type_suggested_by(source: &[u8]) -> Option<&'static str> {
    if source.starts_with(b"//") {
        Some("cifs")
    } else if source.starts_with(b"/") || tag_in(source).is_some() {
        Some(DETECT_TYPE)
    } else {
        split_nfs_source(source).map(|_| "nfs")
    }
}

/// Whether `name` is acceptable as a filesystem type. The rule is strict because the type becomes
/// part of a helper's file name, `mount.TYPE`.
fn is_type_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    name.len() <= 64 && name.split('.').all(is_word)
}

impl UnmountBody {
    pub fn check(self, roots: &Roots) -> Result<(Request, Timing), Failure> {
        let only = self.mount_uid.map(|uid| uid.parse().map(Uid)).transpose().map_err(|_| {
            Failure::malformed("mount_uid must be a mount's uid, which is a number")
        })?;
        let how = UnmountMode { lazy: self.lazy == Some(true), force: self.force == Some(true) };
        let (recursive, remove) = (self.recursive == Some(true), self.remove == Some(true));
        require(
            !(recursive && how.lazy),
            "recursive and lazy cannot be combined: lazy alone detaches the whole tree",
        )?;
        let action =
            Action::Unmount(UnmountSpec { only, how, recursive, remove, is_unpublish: false });
        let timing = Timing::new(self.timeout_ms, self.retry_for_ms)?;
        Ok((Request::new(&self.target, self.volume, action, roots)?, timing))
    }
}
