//! Makes a detached mount of a filesystem. Nothing is ever formatted or repaired.

use std::{
    net::ToSocketAddrs,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_fd,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
    },
};

use super::{overlay, refusal};
use crate::{
    event::{Syscall, Text},
    secrets,
    table::split_option,
    worker::protocol::{Filesystem, JobError},
};

/// Tried in turn if the options name none, as mount.nfs does.
const NFS_VERSIONS: [&str; 4] = ["vers=4.2", "vers=4.1", "vers=4.0", "vers=3"];

/// A filesystem that is being set up.
pub struct Context<'a> {
    handle: OwnedFd,
    what: &'a Filesystem,
}

impl<'a> Context<'a> {
    fn open(what: &'a Filesystem) -> Result<Self, JobError> {
        let (fstype, subtype) = what.fstype.split_once('.').unwrap_or((&what.fstype, ""));
        let handle = fsopen(fstype, FsOpenFlags::FSOPEN_CLOEXEC).map_err(|errno| {
            let hint = Syscall::Fsopen
                .hint("ENODEV")
                .filter(|_| errno == Errno::NODEV)
                .map(|hint| format!("{hint}, or install mount.{}", what.fstype));
            refusal(errno, format_args!("use the type {}", what.fstype), hint.as_deref())
        })?;
        let context = Self { handle, what };
        if !subtype.is_empty() {
            context.set(format!("subtype={subtype}").as_bytes())?;
        }
        Ok(context)
    }

    pub fn set(&self, option: &[u8]) -> Result<(), JobError> {
        let (key, value) = split_option(option);
        // Quotes only keep a list's commas apart, as in SELinux's `context="a:c1,c2"`.
        let is_secret = self.what.secrets.iter().any(|secret| **secret == *option);
        let unquoted = value.and_then(|value| value.strip_prefix(b"\"")?.strip_suffix(b"\""));
        let result = match unquoted.filter(|_| !is_secret).or(value) {
            Some(value) => fsconfig_set_string(&self.handle, key, value),
            None => fsconfig_set_flag(&self.handle, key),
        };
        result.map_err(|errno| {
            // The kernel refuses these before the filesystem can say why.
            let hint = value
                .is_some_and(|value| value.len() > 255)
                .then_some("a value can be 255 bytes long at most");
            self.refusal(
                errno,
                &format!("set the option {}", secrets::scrub(key, &self.what.secrets)),
                hint,
            )
        })
    }

    /// Says whether the filesystem takes a directory by handle for this key.
    pub fn try_set_directory(&self, key: &str, directory: &OwnedFd) -> bool {
        fsconfig_set_fd(&self.handle, key, directory.as_fd())
            .inspect_err(|_| drop(self.log()))
            .is_ok()
    }

    /// Takes what the kernel has said about this context.
    fn log(&self) -> String {
        let (mut lines, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(length @ 1..) = rustix::io::read(&self.handle, &mut buffer) {
            // Each begins with a letter for its level.
            lines.push(buffer[length.min(2)..length].to_vec());
        }
        secrets::scrub(&lines.join(&b'\n'), &self.what.secrets)
    }

    fn refusal(&self, errno: Errno, doing: &str, hint: Option<&str>) -> JobError {
        let log = self.log();
        refusal(errno, doing, if log.is_empty() { hint } else { Some(&log) })
    }
}

pub fn create(what: &Filesystem, attributes: u32, roots: &[Text]) -> Result<OwnedFd, JobError> {
    if !matches!(&*what.fstype, "nfs" | "nfs4") {
        return create_with(what, &[], attributes, roots);
    }
    let has =
        |keys: &[&[u8]]| what.options.iter().any(|option| keys.contains(&split_option(option).0));
    let address =
        if has(&[b"addr"]) { None } else { Some(format!("addr={}", nfs_address(&what.source)?)) };
    let attempt = |version: Option<&str>| {
        create_with(
            what,
            &address.as_deref().into_iter().chain(version).collect::<Vec<_>>(),
            attributes,
            roots,
        )
    };
    if has(&[b"vers", b"nfsvers", b"v3", b"v4", b"v4.0", b"v4.1", b"v4.2"]) {
        return attempt(None);
    }
    let versions = &NFS_VERSIONS[..if what.fstype == "nfs4" { 3 } else { 4 }];
    let is_final = |result: &Result<_, _>| !matches!(result, Err(JobError::Refused { code, .. }) if matches!(&**code, "EPROTONOSUPPORT" | "ENOENT" | "EPERM"));
    let first = attempt(Some(versions[0]));
    if is_final(&first) {
        first
    } else {
        versions[1..].iter().map(|version| attempt(Some(version))).find(is_final).unwrap_or(first)
    }
}

/// The kernel looks up no names.
fn nfs_address(source: &[u8]) -> Result<std::net::IpAddr, JobError> {
    let host = str::from_utf8(source)
        .ok()
        .and_then(|source| source.split_once(":/"))
        .map(|(host, _)| host.trim_matches(['[', ']']));
    let host =
        host.ok_or_else(|| JobError::Malformed("an NFS source is written HOST:/PATH".to_owned()))?;
    let found = (host, 0).to_socket_addrs().and_then(|mut addresses| {
        addresses.next().ok_or_else(|| std::io::ErrorKind::NotFound.into())
    });
    found.map(|address| address.ip()).map_err(|error| JobError::Refused {
        code: "unknown_host".to_owned(),
        message: format!(
            "cannot find the NFS server {}: {error}",
            secrets::scrub(host.as_bytes(), &[])
        ),
    })
}

fn create_with(
    what: &Filesystem,
    extra: &[&str],
    attributes: u32,
    roots: &[Text],
) -> Result<OwnedFd, JobError> {
    let attributes = MountAttrFlags::from_bits_retain(attributes);
    let context = Context::open(what)?;
    context.set(&[b"source=", &*what.source].concat())?;
    if attributes.contains(MountAttrFlags::MOUNT_ATTR_RDONLY) {
        context.set(b"ro")?;
    }
    // Old kernels look the layers up only when the superblock is made.
    let mut layers = Vec::new();
    for option in what
        .options
        .iter()
        .chain(&what.secrets)
        .map(|option| &**option)
        .chain(extra.iter().map(|option| option.as_bytes()))
    {
        if what.fstype == "overlay" && overlay::names_layers(option) {
            layers.extend(overlay::set_layers(&context, option, roots)?);
        } else {
            context.set(option)?;
        }
    }
    let doing = format!("mount {} as {}", secrets::scrub(&what.source, &what.secrets), what.fstype);
    fsconfig_create(&context.handle).map_err(|errno| {
        let hint = (errno == Errno::INVAL && what.source.starts_with(b"/dev/")).then_some("the device may be blank, damaged or of another type; it was not formatted, and dmesg may say more");
        context.refusal(errno, &doing, hint)
    })?;
    fsmount(&context.handle, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
        .map_err(|errno| context.refusal(errno, &doing, None))
}
