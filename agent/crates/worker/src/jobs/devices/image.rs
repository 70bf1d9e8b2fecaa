//! Mounts an image file, or a part of a device, through a loop device.

use std::{fs, ops::Range, os::fd::OwnedFd, path::Path};

use mountscope_model::{
    event::Text,
    options::{Switches, size_in, value_of},
    table::{path, split_option},
};
use mountscope_sys::block::{self, LoopSetup};
use rustix::{
    fs::{FlockOperation, Mode, OFlags, flock, open},
    io::Errno,
};

use crate::{
    jobs::{
        errors::cannot,
        lookup::{identity, paths},
    },
    protocol::{Found, JobError},
};

/// How often to try to set up a loop device. Another program can take the free device before we do.
const MAX_ATTACH_ATTEMPTS: usize = 16;

/// A range of bytes in a file or a device that holds a filesystem.
pub struct Image {
    /// The path of the file or the device, with its symlinks resolved.
    path: Text,
    handle: OwnedFd,
    offset: u64,
    /// The length of the range in bytes, from the option `sizelimit`. Zero means the rest of the
    /// file.
    size_limit: u64,
}

impl Image {
    /// Whether an option is for the loop device, and not for the filesystem.
    pub fn takes(option: &[u8]) -> bool {
        matches!(split_option(option).0, b"offset" | b"sizelimit")
    }

    /// Opens an image file. It must be under an allowed directory, as a bind's source must, because
    /// the mount shows and changes its data.
    pub fn of_file(written: &Text, options: &[Text], roots: &[Text]) -> Result<Self, JobError> {
        Self::of_device(&paths::resolve(written, roots)?.path, options)
    }

    pub fn of_device(path: &Text, options: &[Text]) -> Result<Self, JobError> {
        let size = |key: &str| {
            let malformed =
                || JobError::Malformed(format!("the option {key} must be a number of bytes"));
            value_of(options, key).map_or(Some(0), size_in).ok_or_else(malformed)
        };
        let handle =
            paths::open(path).map_err(paths::unless_swapped(path, format_args!("open {path}")))?;
        Ok(Self {
            path: path.clone(),
            handle,
            offset: size("offset")?,
            size_limit: size("sizelimit")?,
        })
    }

    /// Finds a loop device that shows exactly this image already. Two devices on the same bytes
    /// would each cache them, and corrupt the filesystem, so one that merely overlaps is an error.
    pub fn find_loop(&self) -> Result<Option<(Text, OwnedFd)>, JobError> {
        let Found::File { id, .. } = identity::describe(&self.handle) else { return Ok(None) };
        let names =
            fs::read_dir("/sys/block").into_iter().flatten().flatten().map(|entry| entry.path());
        for directory in names.filter(|directory| self.may_be_behind(directory)) {
            let node =
                Text::from(format!("/dev/{}", directory.file_name().unwrap_or_default().display()));
            let Ok(device) = open(&*node, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else {
                continue;
            };
            let Ok(status) = block::loop_status(&device) else { continue };
            let ours = extent(self.offset, self.size_limit);
            let theirs = extent(status.offset, status.size_limit);
            if (status.file_dev, status.inode) != ((id.dev.major, id.dev.minor), id.inode) {
                continue;
            }
            if ours == theirs {
                return Ok(Some((node, device)));
            }
            if ours.start < theirs.end && theirs.start < ours.end {
                return Err(JobError::Occupied(format!(
                    "{node} already shows a part of {} that overlaps the one that was asked for",
                    self.path
                )));
            }
        }
        Ok(None)
    }

    /// Whether this image may be the backing file of a loop device, judged by the file's name
    /// alone. Asking the device itself would reach the server of its file, which may be dead, so
    /// only the devices that pass this test are asked.
    fn may_be_behind(&self, loop_in_sysfs: &Path) -> bool {
        fs::read(loop_in_sysfs.join("loop/backing_file")).is_ok_and(|file| {
            path::components(file.trim_ascii_end()).next_back()
                == path::components(&self.path).next_back()
        })
    }

    /// Gives the path of a loop device for the image, and a handle that keeps it attached.
    pub fn attach(&self, flags: Switches) -> Result<(Text, OwnedFd), JobError> {
        let failed = || cannot(format!("set up a loop device for {}", self.path));
        let reopen = |access: OFlags| {
            open(paths::pinned(&self.handle), access | OFlags::CLOEXEC, Mode::empty())
        };
        // The lock keeps two of our workers from each giving the file a device.
        let lock = reopen(OFlags::RDONLY).map_err(failed())?;
        flock(&lock, FlockOperation::LockExclusive).map_err(failed())?;
        if let Some(existing) = self.find_loop()? {
            return Ok(existing);
        }
        // A file that is opened only for reading gives a write-protected device.
        let access = if flags.asks_for_read_only() { OFlags::RDONLY } else { OFlags::RDWR };
        let file = match reopen(access) {
            Err(Errno::ROFS | Errno::ACCESS | Errno::PERM) => reopen(OFlags::RDONLY),
            opened => opened,
        };
        let file = file.map_err(failed())?;
        let setup = LoopSetup { file: &file, offset: self.offset, size_limit: self.size_limit };
        let mut attempts = (0..MAX_ATTACH_ATTEMPTS).map(|_| block::attach_loop(&setup));
        let attached = attempts
            .find(|attempt| !matches!(attempt, Err(Errno::BUSY)))
            .unwrap_or(Err(Errno::BUSY));
        attached.map(|(node, device)| (node.into(), device)).map_err(failed())
    }
}

fn extent(offset: u64, size_limit: u64) -> Range<u64> {
    offset..if size_limit == 0 { u64::MAX } else { offset.saturating_add(size_limit) }
}
