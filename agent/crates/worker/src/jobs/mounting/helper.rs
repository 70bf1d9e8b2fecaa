//! Runs `mount.TYPE`, for filesystems that no syscall can mount alone.
//!
//! A helper walks its target's path again by itself. Where anyone but root could swap a part of
//! that path for a symlink, the helper gets a pinned path instead: `/proc/PID/fd/N`, which leads
//! to the directory that was checked whatever happens to its name.

use std::{
    ffi::OsStr,
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use mountscope_model::{
    event::Text,
    fstype::{Driver, FsType},
    options::{Flags, Switches},
    secrets,
    table::path,
};
use rustix::mount::{UnmountFlags, unmount};

use super::smb_login::Login;
use crate::{
    jobs::{
        lookup::{
            identity, paths,
            target::{Target, TargetKind},
        },
        program,
    },
    protocol::{JobError, ProgressMessage, Reason},
    spec::Filesystem,
};

/// The types whose helpers cannot take a pinned path. They look for their new mount by the path
/// that they were given, so with a pinned path they would mount and then report a failure.
const NEED_PLAIN_PATH: [&str; 1] = ["efs"];

pub struct Helper<'a> {
    program: PathBuf,
    what: &'a Filesystem,
    login: Option<Login<'a>>,
}

impl<'a> Helper<'a> {
    pub fn find(what: &'a Filesystem) -> Result<Option<Self>, JobError> {
        let Some(program) = locate(what) else { return Ok(None) };
        let refuse = |why: &str| {
            let fstype = &what.fstype;
            let program = program.display();
            Err(JobError::Malformed(format!("{fstype} needs {program}, and {why}")))
        };
        if secrets::has_credential(&what.source, &what.fstype) {
            return refuse(
                "any user could read the credentials in the source from that helper's arguments",
            );
        }
        if what.subdirectory.is_some() {
            return refuse("X-mount.subdir cannot be used with a helper");
        }
        let login = match &what.secrets[..] {
            [] => None,
            // The helpers of SMB can read a login from a descriptor.
            secrets if what.fs_type().driver == Driver::Smb => match Login::of(secrets) {
                Ok(login) => Some(login),
                Err(error) => return refuse(&error.to_string()),
            },
            _ => {
                return refuse(
                    "these secrets could only be passed in its arguments, which any user can read: \
                     use the helper's own credentials file",
                );
            }
        };
        Ok(Some(Self { program, what, login }))
    }

    pub fn run(&self, flags: Switches, target: &Target<'_>) -> Result<(), JobError> {
        let path = &target.expected.path;
        let fstype = &*self.what.fstype;
        let place = target.open(TargetKind::Directory)?;
        target.channel.report_progress(ProgressMessage::HelperBegins);
        if !only_root_can_swap(path) && !NEED_PLAIN_PATH.contains(&fstype) {
            let result = self.call(flags, pinned_for_others(&place).as_os_str(), target);
            // Some helpers, such as fusermount3, refuse a symlink, and a pinned path is one. They
            // are run again with the plain path, if that still leads to the same place.
            let is_untouched = || paths::open(path).is_ok_and(|now| is_same_place(&now, &place));
            // The helpers of SMB accept a pinned path. They are never run twice, because a second wrong
            // login could lock the account.
            if result.is_ok() || FsType::named(fstype).driver == Driver::Smb || !is_untouched() {
                return result;
            }
        }
        self.call(flags, OsStr::from_bytes(path), target)
    }

    /// `argument` is the path by which the helper is to reach the target.
    fn call(&self, flags: Switches, argument: &OsStr, target: &Target<'_>) -> Result<(), JobError> {
        let name = self.program.file_name().unwrap_or_default().display();
        let failed = |message| JobError::Refused { reason: Reason::HelperFailed, message };
        let ended = self
            .command(flags, argument)
            .and_then(|mut command| {
                program::run(&mut command, target.channel).inspect_err(|error| {
                    if error.kind() == io::ErrorKind::BrokenPipe {
                        abandon(target);
                    }
                })
            })
            .map_err(|error| failed(format!("cannot run {name}: {error}")))?;
        if ended.code() == Some(0) {
            return Ok(());
        }
        let how = ended.outcome();
        let output = secrets::scrub(&ended.output, &self.what.source, &self.what.secrets);
        Err(failed(if output.is_empty() {
            format!("{name} {how}")
        } else {
            format!("{name} {how}: {output}")
        }))
    }

    fn command(&self, flags: Switches, target: &OsStr) -> io::Result<Command> {
        let what = self.what;
        let mut command = Command::new(&self.program);
        command.arg(OsStr::from_bytes(&what.source)).arg(target).stdin(Stdio::null());
        // The flags come after `user`, since a helper that knows it lets them override what it implies.
        let flags = flags.on.names().chain((flags.off & Flags::RESTRICTIONS).opposite_names());
        let mut options: Vec<&[u8]> = what.helper_options.iter().map(|option| &**option).collect();
        flags.for_each(|name| options.push(name.as_bytes()));
        options.extend(what.options.iter().map(|option| &**option));
        if let Some(login) = &self.login {
            options.extend(login.hand_to(&mut command)?);
        }
        if !options.is_empty() {
            command.arg("-o").arg(OsStr::from_bytes(&options.join(&b',')));
        }
        if self.program.file_name() != Some(format!("mount.{}", what.fstype).as_ref()) {
            command.args(["-t", &what.fstype]);
        }
        Ok(command)
    }
}

/// Ends this worker, whose daemon has gone while a helper ran. If the helper has mounted by now, nobody is
/// left to give that mount its restrictions, and its server has been killed. So it is detached first.
fn abandon(target: &Target<'_>) -> ! {
    if let Ok((parent, name)) = paths::open_parent(&target.expected.path) {
        let path = [paths::pinned(&parent).as_bytes(), b"/", name].concat();
        let _ = unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    std::process::exit(1)
}

/// Finds the helper for a filesystem's type. For `fuse.sshfs` that is `mount.fuse.sshfs`, or else
/// `mount.fuse`.
pub fn locate(what: &Filesystem) -> Option<PathBuf> {
    let family = what.fstype.split_once('.').map(|(family, _)| family);
    let names = [Some(&*what.fstype), family]
        .into_iter()
        .flatten()
        .filter(|_| !what.fs_type().needs_no_helper());
    names.into_iter().find_map(|name| program::find(&format!("mount.{name}")))
}

/// A pinned path for `place` that another process can use. The procfs at `/proc` may belong to
/// another pid namespace, so our pid is read from `/proc/self`.
fn pinned_for_others(place: &OwnedFd) -> PathBuf {
    let own = fs::read_link("/proc/self").unwrap_or_else(|_| std::process::id().to_string().into());
    Path::new("/proc").join(own).join(format!("fd/{}", place.as_raw_fd()))
}

fn is_same_place(first: &OwnedFd, second: &OwnedFd) -> bool {
    let [first, second] =
        [first, second].map(|handle| (identity::location(handle), identity::describe(handle)));
    first == second
}

/// Whether only root can replace a component of `target`, as with a symlink.
fn only_root_can_swap(target: &Text) -> bool {
    path::ancestors(target).skip(1).all(|directory| {
        let owner_of = |path: &[u8]| fs::symlink_metadata(OsStr::from_bytes(path));
        owner_of(directory).is_ok_and(|file| {
            // In a sticky directory others can rename only what they own, which for the
            // directories on the way is checked in its turn.
            let guards_its_entries = file.mode() & libc::S_ISVTX != 0
                && (Some(directory) != path::parent(target)
                    || owner_of(target).is_ok_and(|target| target.uid() == 0));
            file.uid() == 0 && (file.mode() & 0o022 == 0 || guards_its_entries)
        })
    })
}
