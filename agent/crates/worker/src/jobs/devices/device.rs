//! Block devices: which one a source names, and what state it is in.

use std::{collections::BTreeSet, fs, os::fd::OwnedFd, path::PathBuf};

use mountscope_model::{
    event::Text,
    options::{Switches, value_of},
    table::{Dev, Mount, mountinfo},
};
use mountscope_sys::block;
use rustix::{
    fs::{AtFlags, CWD, FileType, StatxFlags, statx},
    io::Errno,
};

use super::{blkid, image::Image};
use crate::{
    jobs::{channel::Channel, errors::cannot, lookup::paths, mounting::helper},
    protocol::{JobError, Reason, Superblock},
    spec::{DETECT_TYPE, Filesystem, tag_in},
};

pub struct Device {
    /// The name that mount(8) would give it.
    pub path: Text,
    pub number: Dev,
    /// Keeps a loop device attached. One that we set up detaches itself when this is closed, unless
    /// it has been mounted by then.
    _loop_handle: Option<OwnedFd>,
}

/// What a request's source turns out to be.
pub enum Source {
    Device(Device),
    Image(Image),
    /// A server, a directory, or a mere name.
    Other,
}

fn in_sysfs(number: Dev, file: &str) -> PathBuf {
    format!("/sys/dev/block/{number}/{file}").into()
}

/// The kernel's own name for a device, such as `sda1` or `dm-0`.
fn kernel_name(number: Dev) -> Option<String> {
    let link = fs::read_link(format!("/sys/dev/block/{number}")).ok()?;
    Some(link.file_name()?.to_str()?.to_owned())
}

fn status_of(path: &Text) -> Result<(FileType, Dev), Errno> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let status = statx(CWD, &**path, flags, StatxFlags::TYPE)?;
    let number = Dev { major: status.stx_rdev_major, minor: status.stx_rdev_minor };
    Ok((FileType::from_raw_mode(status.stx_mode.into()), number))
}

/// The number of the block device at `path`, if that is one.
pub fn number_of(path: &Text) -> Result<Option<Dev>, JobError> {
    let (kind, number) = status_of(path).map_err(cannot(format_args!("look at {path}")))?;
    Ok((kind == FileType::BlockDevice).then_some(number))
}

impl Device {
    pub fn at(written: &Text, loop_handle: Option<OwnedFd>) -> Result<Self, JobError> {
        let not_a_device = || cannot(format_args!("mount {written}"))(Errno::NOTBLK);
        let number = number_of(written)?.ok_or_else(not_a_device)?;
        // `/dev/dm-3` tells an operator nothing, so the device mapper's name is used.
        let mapped = fs::read(in_sysfs(number, "dm/name")).ok();
        let mapped =
            mapped.map(|name| Text::from([b"/dev/mapper/", name.trim_ascii_end()].concat()));
        let mapped = mapped.filter(|path| number_of(path) == Ok(Some(number)));
        let path = mapped.map_or_else(|| paths::follow(written), Ok)?;
        Ok(Self { path, number, _loop_handle: loop_handle })
    }

    pub fn is_write_protected(&self) -> bool {
        fs::read(in_sysfs(self.number, "ro")).is_ok_and(|flag| flag.starts_with(b"1"))
    }

    /// Whether another device is built on it, as a multipath device is on each of its paths.
    fn has_holders(&self) -> bool {
        fs::read_dir(in_sysfs(self.number, "holders")).is_ok_and(|mut list| list.next().is_some())
    }

    /// Whether a mounted filesystem is on this device. btrfs can be on several devices, and shows
    /// an anonymous device number in place of theirs.
    pub fn carries(&self, mounted: &Superblock) -> bool {
        if mounted.dev.major != 0 {
            return mounted.dev == self.number;
        }
        let Ok(Some(named)) = number_of(&mounted.source) else { return false };
        named == self.number
            || btrfs_on(named).is_some_and(|btrfs| Some(btrfs) == btrfs_on(self.number))
    }

    /// Decides whether a mount that failed with `error` should be tried again read-only, as
    /// mount(8) would. If so, it returns the reason, in words that can follow the device's name.
    pub fn why_read_only(&self, error: &JobError) -> Option<&'static str> {
        match error.errno()? {
            Errno::ROFS | Errno::ACCESS => Some("is write-protected"),
            Errno::BUSY if self.read_only_filesystem().is_some() => {
                Some("is mounted read-only already")
            }
            _ => None,
        }
    }

    /// The number that mountinfo shows for the filesystem on this device, if that is mounted read-only.
    pub fn read_only_filesystem(&self) -> Option<Dev> {
        let lines = fs::read("self/mountinfo").unwrap_or_default();
        let mut mounts = lines.split(|byte| *byte == b'\n').flat_map(mountinfo::parse_line);
        let is_wanted = |mount: &Mount| {
            mount.is_on_disk()
                && mount.has_read_only_superblock() == Some(true)
                && self.carries(&Superblock::of(mount))
        };
        mounts.find(is_wanted).map(|mount| mount.dev)
    }
}

/// The directory in sysfs of the mounted btrfs that has this device.
fn btrfs_on(device: Dev) -> Option<PathBuf> {
    let name = kernel_name(device)?;
    let mut filesystems = fs::read_dir("/sys/fs/btrfs").ok()?.flatten().map(|entry| entry.path());
    filesystems.find(|filesystem| filesystem.join("devices").join(&name).exists())
}

/// Finds out what the source of `what` is. If the source is a tag such as `UUID=...`, and the
/// device of `mounted` has that tag, no other device is read.
pub fn identify(
    what: &Filesystem,
    mounted: Option<&Superblock>,
    roots: &[Text],
    channel: &Channel,
) -> Result<Source, JobError> {
    let source = &what.source;
    if what.fs_type().needs_no_helper() {
        return Ok(Source::Other);
    }
    if let Some(tag) = tag_in(source) {
        return tagged(tag, source, mounted, channel).map(Source::Device);
    }
    if !source.starts_with(b"/") || source.starts_with(b"//") {
        return Ok(Source::Other);
    }
    let must_be_device = what.through_loop || what.fstype == DETECT_TYPE;
    // A helper takes a file, or an offset, in its own way unless `loop` is asked for.
    let may_use_loop = || must_be_device || helper::locate(what).is_none();
    let names_a_part =
        ["offset", "sizelimit"].iter().any(|key| value_of(&what.options, key).is_some());
    match status_of(source).map(|(kind, _)| kind) {
        Ok(FileType::BlockDevice) if names_a_part && may_use_loop() => {
            Image::of_device(&Device::at(source, None)?.path, &what.options).map(Source::Image)
        }
        Ok(FileType::RegularFile) if may_use_loop() => {
            Image::of_file(source, &what.options, roots).map(Source::Image)
        }
        Ok(FileType::BlockDevice) => Device::at(source, None).map(Source::Device),
        _ if must_be_device => Device::at(source, None).map(Source::Device),
        _ => Ok(Source::Other),
    }
}

/// Rewrites `what` for the kernel: the source becomes the path of a device, with a loop device set
/// up if need be, and the type `auto` becomes the type on that device. Returns the device, if the
/// source is one.
pub fn prepare(
    what: &mut Filesystem,
    flags: Switches,
    roots: &[Text],
    channel: &Channel,
) -> Result<Option<Device>, JobError> {
    let device = match identify(what, None, roots, channel)? {
        Source::Other => return Ok(None),
        Source::Device(device) => device,
        Source::Image(image) => {
            what.options.retain(|option| !Image::takes(option));
            let (path, handle) = image.attach(flags)?;
            Device::at(&path, Some(handle))?
        }
    };
    what.source = device.path.clone();
    if what.fstype == DETECT_TYPE {
        what.fstype = blkid::type_of(&device.path, channel)?;
    }
    Ok(Some(device))
}

fn tagged(
    tag: (&str, &[u8]),
    written: &Text,
    mounted: Option<&Superblock>,
    channel: &Channel,
) -> Result<Device, JobError> {
    if let ("ID", name) = tag {
        return Device::at(&[b"/dev/disk/by-id/", name].concat().into(), None);
    }
    let mut found = BTreeSet::new();
    if let Some(mounted) = mounted.filter(|mounted| mounted.source.starts_with(b"/dev/")) {
        found = blkid::devices_with(tag, Some(&mounted.source), channel)?;
    }
    if found.is_empty() {
        found = blkid::devices_with(tag, None, channel)?;
    }
    let mut devices: Vec<Device> = found.iter().flat_map(|path| Device::at(path, None)).collect();
    if devices.iter().any(|device| !device.has_holders()) {
        devices.retain(|device| !device.has_holders());
    }
    if devices.len() > 1 && !are_one_btrfs(&devices, channel)? {
        let names: Vec<String> = devices.iter().map(|device| device.path.to_string()).collect();
        let message = format!(
            "{written} is on several devices ({}), so none was mounted: give the path of one",
            names.join(", ")
        );
        return Err(JobError::Refused { reason: Reason::Ambiguous, message });
    }
    devices.into_iter().next().ok_or_else(|| JobError::Refused {
        reason: Reason::UnknownDevice,
        message: format!("no device has {written}"),
    })
}

/// Whether these devices are the members of one btrfs, and not copies of each other. Members share
/// the `UUID` but differ in `UUID_SUB`, while copies share both.
fn are_one_btrfs(devices: &[Device], channel: &Channel) -> Result<bool, JobError> {
    let mut filesystems = BTreeSet::new();
    let mut members = BTreeSet::new();
    for device in devices {
        let signature = blkid::signature(&device.path, channel)?;
        filesystems.insert(signature.get("UUID"));
        members.extend(signature.get("UUID_SUB"));
    }
    Ok(filesystems.len() == 1 && members.len() == devices.len())
}

/// Whether the kernel still has the filesystem alive. The device is not opened, because that could
/// make someone else's mount fail.
pub fn is_in_use(filesystem: &Superblock) -> Result<bool, JobError> {
    let source = &filesystem.source;
    let unknown = || cannot(format!("find the device of {source}"))(Errno::NODEV);
    if filesystem.is_btrfs() {
        let device = number_of(source)?.filter(|device| kernel_name(*device).is_some());
        return Ok(btrfs_on(device.ok_or_else(unknown)?).is_some());
    }
    let by_name =
        kernel_name(filesystem.dev).map(|name| format!("/dev/{}", name.replace('!', "/")));
    let mut nodes = by_name.map(Text::from).into_iter().chain([source.clone()]);
    let node =
        nodes.find(|node| number_of(node) == Ok(Some(filesystem.dev))).ok_or_else(unknown)?;
    block::has_superblock(&node).map_err(cannot(format_args!("ask the kernel about {node}")))
}
