//! The path that a job works on: checking it against the table, making it, and removing it.

use std::os::fd::{AsFd, OwnedFd};

use mountscope_model::{event::Text, table::path};
use rustix::{
    fs::{self, AtFlags, FileType, Mode},
    io::Errno,
};

use super::{identity, paths};
use crate::{
    jobs::{channel::Channel, errors::cannot},
    protocol::{ExpectedTarget, JobError, Location, ProgressMessage, Remove, ReplanReason},
};

const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;
/// How often to try to create a target. Another operation can remove a parent directory that has
/// just been made.
const MAX_MAKE_ATTEMPTS: usize = 3;

/// Checks that the kernel has the path where the table has it. Gives a handle if the path exists.
pub fn confirm(expected: &ExpectedTarget, roots: &[Text]) -> Result<Option<OwnedFd>, JobError> {
    let path = &expected.path;
    for step in path::ancestors(path) {
        match paths::open(step) {
            Ok(handle) if step == &**path => {
                return check(expected, &handle).map(|()| Some(handle));
            }
            Ok(above) => {
                let mount =
                    identity::mount_id(above).map_err(cannot(format_args!("look at {path}")))?;
                return compare(expected, Location { mount, is_root: false }).map(|()| None);
            }
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(Errno::LOOP) => return Err(paths::redirect_target(path, roots)),
            Err(errno) => return Err(cannot(format_args!("look up {path}"))(errno)),
        }
    }
    Err(cannot(format_args!("look up {path}"))(Errno::NOENT))
}

/// As [`confirm`], for a path on which the table has a mount.
pub fn open_mount(expected: &ExpectedTarget, roots: &[Text]) -> Result<OwnedFd, JobError> {
    confirm(expected, roots)?
        .ok_or_else(|| cannot(format_args!("open {}", expected.path))(Errno::NOENT))
}

/// Checks that a handle, which was opened by the expected path, is where the table has that path.
pub fn check(expected: &ExpectedTarget, handle: impl AsFd) -> Result<(), JobError> {
    let from_procfs = |_| {
        let mount = identity::mount_id_from_procfs(&handle)?;
        let above =
            path::parent(&expected.path).map(|above| identity::mount_id(paths::open(above)?));
        Ok(Location { mount, is_root: above.transpose()? != Some(mount) })
    };
    let found = identity::location(&handle).or_else(from_procfs);
    compare(expected, found.map_err(cannot(format_args!("look at {}", expected.path)))?)
}

fn compare(expected: &ExpectedTarget, found: Location) -> Result<(), JobError> {
    if found.is_as_expected(expected.location) {
        return Ok(());
    }
    Err(JobError::Replan(ReplanReason::Disagreement { path: expected.path.clone(), found }))
}

/// What to make for a target that does not exist. Only a bind of a file needs a file.
#[derive(Clone, Copy)]
pub enum TargetKind {
    Directory,
    File,
}

impl TargetKind {
    /// The kind of target to which this detached mount can be attached.
    pub fn for_mount(tree: &OwnedFd) -> Self {
        if identity::is_directory(tree) { Self::Directory } else { Self::File }
    }
}

/// The path on which a new mount is to go.
pub struct Target<'a> {
    pub expected: &'a ExpectedTarget,
    pub directory_mode: Option<u32>,
    pub channel: &'a Channel,
}

impl Target<'_> {
    /// Opens the path, first making it and its parents if they are missing.
    pub fn open(&self, kind: TargetKind) -> Result<OwnedFd, JobError> {
        let path = &self.expected.path;
        let mut attempts = (0..MAX_MAKE_ATTEMPTS).map(|_| self.make(path, kind));
        let made =
            attempts.find(|made| !matches!(made, Err(Errno::NOENT))).unwrap_or(Err(Errno::NOENT));
        let handle =
            made.map_err(paths::unless_swapped(path, format_args!("make or open {path}")))?;
        check(self.expected, &handle).map(|()| handle)
    }

    fn make(&self, path: &[u8], kind: TargetKind) -> Result<OwnedFd, Errno> {
        match paths::open(path) {
            Err(Errno::NOENT) => {}
            opened => return opened,
        }
        let (above, name) =
            path::parent(path).zip(path::components(path).next_back()).ok_or(Errno::NOENT)?;
        let parent = self.make(above, TargetKind::Directory)?;
        let made = match kind {
            TargetKind::Directory => {
                let mode = self.directory_mode.unwrap_or(DIRECTORY_MODE);
                fs::mkdirat(&parent, name, Mode::from_raw_mode(mode))
            }
            TargetKind::File => {
                fs::mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(FILE_MODE), 0)
            }
        };
        match made {
            Ok(()) => self.channel.report_progress(ProgressMessage::Made(Text::copy(path))),
            Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno),
        }
        paths::open_in(parent, name)
    }
}

pub fn remove(Remove { path: target, takes_file }: &Remove) -> Result<bool, JobError> {
    let occupied =
        |by: &str| Err(JobError::Occupied(format!("{target} {by}, so it was not removed")));
    let (parent, name) = match paths::open_parent(target) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(false),
        opened => opened.map_err(paths::unless_swapped(
            target,
            format_args!("open the directory of {target}"),
        ))?,
    };
    let removed = match fs::unlinkat(&parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOTDIR) if !takes_file => return occupied("is not a directory"),
        Err(Errno::NOTDIR) => match fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(file) if !FileType::from_raw_mode(file.st_mode).is_file() => {
                return occupied("is neither a directory nor a regular file");
            }
            Ok(file) if file.st_size > 0 => return occupied("holds data"),
            found => found.and_then(|_| fs::unlinkat(&parent, name, AtFlags::empty())),
        },
        removed => removed,
    };
    match removed {
        Ok(()) => Ok(true),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(false),
        Err(Errno::NOTEMPTY | Errno::EXIST) => occupied("holds files"),
        Err(Errno::BUSY) => occupied("holds a mount"),
        Err(errno) => Err(cannot(format_args!("remove {target}"))(errno)),
    }
}
