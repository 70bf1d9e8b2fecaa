//! One mount, with what mountinfo says of it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use super::path;
use crate::{
    event::{self, Text, unescape},
    fstype::{Class, Driver, FsType, split_nfs_source},
};

/// Identifies one mount for as long as the daemon runs. Unlike mountinfo's mount id, it is never
/// reused.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Uid(pub u64);

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Dev {
    pub major: u32,
    pub minor: u32,
}

impl Dev {
    /// Decodes the kernel's internal `dev_t`, whose layout differs from the one that `stat` gives.
    pub fn from_kernel(dev: u32) -> Self {
        Self { major: dev >> 20, minor: dev & 0xf_ffff }
    }

    pub fn to_kernel(self) -> u32 {
        self.major << 20 | self.minor
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }
}

impl From<(u32, u32)> for Dev {
    fn from((major, minor): (u32, u32)) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for Dev {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.major, self.minor)
    }
}

/// The fields of one line of mountinfo.
///
/// `root` and `target` are unescaped. The other texts are kept as mountinfo prints them, escapes
/// included, because kernels and filesystems differ in what they escape.
///
/// The optional fields are those that only the filesystem can print. They are `None` until they
/// have been read.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Mount {
    pub uid: Uid,
    pub id: u32,
    pub parent: u32,
    pub dev: Dev,
    pub root: Option<Text>,
    pub target: Text,
    pub options: Text,
    pub propagation: Text,
    pub fstype: Text,
    pub source: Option<Text>,
    pub super_options: Option<Text>,
}

impl Mount {
    /// The peer group that follows `tag` in the propagation field, such as the 1 of `shared:1`.
    fn group(&self, tag: &[u8]) -> Option<u32> {
        let number = self
            .propagation
            .split(|byte| *byte == b' ')
            .find_map(|field| field.strip_prefix(tag))?;
        str::from_utf8(number).ok()?.parse().ok()
    }

    pub fn peer_group(&self) -> Option<u32> {
        self.group(b"shared:")
    }

    /// The peer groups of which this mount is a slave, and from which it therefore receives mounts.
    pub fn master_groups(&self) -> impl Iterator<Item = u32> {
        [self.group(b"master:"), self.group(b"propagate_from:")].into_iter().flatten()
    }

    pub fn has_option(&self, wanted: &[u8]) -> bool {
        split_options(&self.options).any(|option| option == wanted)
    }

    /// Whether the superblock has this option, or `None` if its options have not been read yet.
    pub fn has_super_option(&self, wanted: &[u8]) -> Option<bool> {
        Some(split_options(self.super_options.as_ref()?).any(|option| option == wanted))
    }

    /// Whether the filesystem itself refuses writes, through whichever mount. After an error, newer
    /// versions of ext4 go on printing `rw`, and add `emergency_ro`.
    pub fn has_read_only_superblock(&self) -> Option<bool> {
        Some(self.has_super_option(b"ro")? || self.has_super_option(b"emergency_ro")?)
    }

    /// Whether its filesystem cannot be written to, however it is mounted.
    pub fn is_read_only_by_design(&self) -> bool {
        let lacks_upper_layer =
            |options: &Text| !split_options(options).any(|option| option.starts_with(b"upperdir="));
        self.fs_type().class == Class::Image
            || self.is_overlay() && self.super_options.as_ref().is_some_and(lacks_upper_layer)
    }

    /// Whether the kernel keeps its filesystem on a block device. btrfs is recognized by name,
    /// because mountinfo shows an anonymous device number for it.
    pub fn is_on_disk(&self) -> bool {
        let FsType { class, driver } = self.fs_type();
        (self.dev.major != 0 || driver == Driver::Btrfs) && class != Class::Remote
    }

    /// The directory of its filesystem that this mount shows. That is usually `root`, but NFS
    /// prints every root as `/` and puts the directory in the source. If it is not known yet, this
    /// gives `/`.
    pub fn directory(&self) -> Text {
        let source = self.source.as_ref().filter(|_| self.is_nfs()).map(|source| unescape(source));
        match source.as_deref().and_then(split_nfs_source) {
            Some((_, export)) => path::join(b"/", path::components(export)),
            None => self.root.clone().unwrap_or_else(|| "/".into()),
        }
    }

    /// The path in its filesystem that this bind shows, if that has been deleted since.
    pub fn deleted_root(&self) -> Option<&[u8]> {
        self.root.as_ref()?.strip_suffix(b"//deleted")
    }

    /// As [`Self::directory`], also once that has been deleted. The kernel takes a directory of a dead FUSE server for
    /// deleted.
    pub fn former_directory(&self) -> Text {
        self.deleted_root().map_or_else(|| self.directory(), Text::copy)
    }

    /// Whether the fields that only the filesystem can print have all been read.
    pub fn is_complete(&self) -> bool {
        self.root.is_some() && self.source.is_some() && self.super_options.is_some()
    }

    pub fn fs_type(&self) -> FsType {
        FsType::named(&*self.fstype)
    }

    pub fn is_btrfs(&self) -> bool {
        self.fs_type().driver == Driver::Btrfs
    }

    pub fn is_fuse(&self) -> bool {
        self.fs_type().driver == Driver::Fuse
    }

    pub fn is_nfs(&self) -> bool {
        self.fs_type().driver == Driver::Nfs
    }

    pub fn is_overlay(&self) -> bool {
        self.fs_type().driver == Driver::Overlay
    }

    pub fn is_smb(&self) -> bool {
        self.fs_type().driver == Driver::Smb
    }

    pub fn is_virtual(&self) -> bool {
        self.fs_type().is_virtual()
    }

    /// Whether data can be written through this mount, as far as its flags and its type say.
    pub fn is_writable(&self) -> bool {
        self.has_option(b"rw")
            && self.has_super_option(b"ro") != Some(true)
            && !self.is_read_only_by_design()
    }

    /// Whether its filesystem may depend on a server or a process, which can stop answering.
    pub fn is_remote(&self) -> bool {
        self.fs_type().is_remote()
    }

    /// The server of an NFS mount, once its options have been read. The port is zero if they leave it open, as
    /// those of version 3 do.
    pub fn nfs_server(&self) -> Option<SocketAddr> {
        let option = |wanted: &[u8]| {
            let mut options = split_options(self.super_options.as_deref()?).map(split_option);
            let (_, value) = options.find(|(key, _)| *key == wanted)?;
            str::from_utf8(value?).ok()
        };
        let address = option(b"addr")?.split('%').next()?.parse::<IpAddr>().ok()?;
        let named_port =
            option(b"port").and_then(|port| port.parse().ok()).filter(|port| *port != 0);
        let usual_port = if *self.fstype == *b"nfs4" { 2049 } else { 0 };
        self.is_nfs().then(|| SocketAddr::new(address, named_port.unwrap_or(usual_port)))
    }

    pub fn to_event(&self, covered: bool) -> event::Mount {
        let plain = |printed: &[u8]| Text::copy(&unescape(printed));
        let list = |options: &Text| split_options(options).map(plain).collect();
        let [mut first, mut second] = [itoa::Buffer::new(); 2];
        event::Mount {
            uid: first.format(self.uid.0).to_owned(),
            id: self.id,
            parent: self.parent,
            dev: [first.format(self.dev.major), ":", second.format(self.dev.minor)].concat(),
            root: self.root.clone(),
            target: self.target.clone(),
            fstype: plain(&self.fstype),
            source: self.source.as_deref().map(plain),
            options: list(&self.options),
            super_options: self.super_options.as_ref().map(list),
            propagation: self
                .propagation
                .split(|byte| *byte == b' ')
                .filter(|field| !field.is_empty())
                .map(plain)
                .collect(),
            covered,
        }
    }
}

/// Splits at commas, except those in double quotes, as in SELinux's `context="a:c1,c2"`.
pub fn split_options(options: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut quoted = false;
    let is_separator = move |byte: &u8| {
        quoted ^= *byte == b'"';
        *byte == b',' && !quoted
    };
    options.split(is_separator).filter(|option| !option.is_empty())
}

/// An option's key, and its value if it has one.
pub fn split_option(option: &[u8]) -> (&[u8], Option<&[u8]>) {
    match option.iter().position(|byte| *byte == b'=') {
        Some(equals) => (&option[..equals], Some(&option[equals + 1..])),
        None => (option, None),
    }
}
