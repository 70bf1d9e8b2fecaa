//! Runs `mount.TYPE`, for filesystems that no syscall can mount alone.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    fs::{OFlags, fcntl_setfl},
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group,
        pidfd_open, set_parent_process_death_signal, waitid,
    },
};

use super::{Channel, paths};
use crate::{
    event::Text,
    secrets,
    sys::process,
    table::{path, split_option},
    worker::protocol::{Filesystem, JobError, Message},
};

/// Where mount(8) looks. PATH comes after them.
const DIRECTORIES: [&str; 4] = ["/sbin", "/usr/sbin", "/sbin/fs.d", "/sbin/fs"];
/// The end of the output is kept, as the reason comes last.
const KEPT_BYTES: usize = 4096;

pub struct Helper<'a> {
    program: PathBuf,
    what: &'a Filesystem,
    password: Option<&'a [u8]>,
}

impl<'a> Helper<'a> {
    pub fn find(what: &'a Filesystem) -> Result<Option<Self>, JobError> {
        let Some(program) = (!what.is_direct()).then(|| locate(&what.fstype)).flatten() else {
            return Ok(None);
        };
        let refuse = |why: &str| {
            Err(JobError::Malformed(format!(
                "{} needs {}, and {why}",
                what.fstype,
                program.display()
            )))
        };
        if *secrets::mask_source(&what.source) != *what.source {
            return refuse(
                "the credentials in the source would be in its arguments, for anyone to read",
            );
        }
        let password = match what
            .secrets
            .iter()
            .map(|secret| split_option(secret))
            .collect::<Vec<_>>()[..]
        {
            [] => None,
            [(b"password" | b"pass", password)] if matches!(&*what.fstype, "cifs" | "smb3") => {
                password
            }
            _ => {
                return refuse(
                    "it has no known way to take these secrets but its arguments: use its own credentials file",
                );
            }
        };
        Ok(Some(Self { program, what, password }))
    }

    pub fn run(&self, target: &Text, place: &OwnedFd, channel: &Channel) -> Result<(), JobError> {
        let name = self.program.file_name().unwrap_or_default().display();
        let failed = |message| JobError::Refused { code: "helper_failed".to_owned(), message };
        let (status, output) = self
            .execute(target, place, channel)
            .map_err(|error| failed(format!("cannot run {name}: {error}")))?;
        let how = match (status.exit_status(), status.terminating_signal()) {
            (Some(0), _) => return Ok(()),
            (Some(code), _) => format!("exited with code {code}"),
            (None, signal) => format!("was killed by signal {}", signal.unwrap_or_default()),
        };
        let output = secrets::scrub(&output, &self.what.secrets);
        Err(failed(if output.is_empty() {
            format!("{name} {how}")
        } else {
            format!("{name} {how}: {output}")
        }))
    }

    fn execute(
        &self,
        target: &Text,
        place: &OwnedFd,
        channel: &Channel,
    ) -> io::Result<(WaitIdStatus, Vec<u8>)> {
        let mut command = Command::new(&self.program);
        command.current_dir("/").arg(OsStr::from_bytes(&self.what.source)).stdin(Stdio::null());
        if only_root_can_swap(target) {
            command.arg(OsStr::from_bytes(target));
        } else {
            // Our pid as that procfs counts it, which may be of another pid namespace.
            let worker = Path::new("/proc").join(fs::read_link("/proc/self")?);
            command.arg(worker.join(format!("fd/{}", place.as_raw_fd())));
        }
        let options: Vec<&[u8]> = self
            .what
            .generic_options
            .iter()
            .chain(&self.what.options)
            .map(|option| &**option)
            .collect();
        if !options.is_empty() {
            command.arg("-o").arg(OsStr::from_bytes(&options.join(&b',')));
        }
        if self.program.file_name() != Some(format!("mount.{}", self.what.fstype).as_ref()) {
            command.args(["-t", &self.what.fstype]);
        }
        if let Some(password) = self.password {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(password)?;
            command.stdin(reader).env("PASSWD_FD", "0");
        }

        // The helper's end is open for reading too, so a daemon that it leaves gets no SIGPIPE.
        let reader = OwnedFd::from(io::pipe()?.0);
        let theirs = File::options().read(true).write(true).open(paths::pinned(&reader))?;
        command.stdout(theirs.try_clone()?).stderr(theirs.try_clone()?);
        let pid = Pid::from_child(&process::tie_to_this_thread(&mut command).spawn()?);
        channel.send(&Message::HelperStarted(pid.as_raw_pid()));
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        // Dying with the daemon would leave the helper's children free to mount later.
        set_parent_process_death_signal(None)?;
        let output = read_until_exit(reader.into(), pid, &pidfd, channel);
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // Nor must that daemon block once nobody reads.
        fcntl_setfl(&theirs, OFlags::NONBLOCK)?;
        let status = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED)?;
        Ok((status.ok_or(io::ErrorKind::NotFound)?, output?))
    }
}

/// For `fuse.sshfs`: `mount.fuse.sshfs`, or else `mount.fuse`.
fn locate(fstype: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories: Vec<PathBuf> = DIRECTORIES
        .iter()
        .map(PathBuf::from)
        .chain(std::env::split_paths(&path).filter(|directory| directory.is_absolute()))
        .collect();
    let names = std::iter::once(fstype).chain(fstype.split_once('.').map(|(family, _)| family));
    let mut candidates = names.flat_map(|name| {
        directories.iter().map(move |directory| directory.join(format!("mount.{name}")))
    });
    candidates.find(|candidate| {
        fs::metadata(candidate).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    })
}

/// Helpers work best with the target's own path, but walk it again by themselves.
fn only_root_can_swap(target: &[u8]) -> bool {
    path::ancestors(target).all(|step| {
        let is_guarded =
            |mode: u32| step == target || mode & 0o022 == 0 || mode & libc::S_ISVTX != 0;
        fs::symlink_metadata(OsStr::from_bytes(step))
            .is_ok_and(|file| file.uid() == 0 && is_guarded(file.mode()))
    })
}

/// Ends when the helper does: a child of its may hold the pipe open for ever.
/// If the daemon goes first, the helper's whole process group is killed.
fn read_until_exit(
    mut pipe: File,
    pid: Pid,
    pidfd: &OwnedFd,
    channel: &Channel,
) -> io::Result<Vec<u8>> {
    fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
    let (mut kept, mut buffer, mut was_cut) = (Vec::new(), vec![0; 64 * 1024], false);
    loop {
        let mut watched = [
            PollFd::new(pidfd.as_fd(), PollFlags::POLLIN),
            PollFd::new(pipe.as_fd(), PollFlags::POLLIN),
            PollFd::new(channel.0.as_fd(), PollFlags::POLLIN),
        ];
        let exited =
            poll(&mut watched, PollTimeout::NONE).is_ok() && watched[0].any() == Some(true);
        if !exited && watched[2].any() == Some(true) {
            kill_process_group(pid, Signal::KILL)?;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let length = pipe.read(&mut buffer).unwrap_or(0);
        kept.extend_from_slice(&buffer[..length]);
        was_cut |= kept.drain(..kept.len().saturating_sub(KEPT_BYTES)).len() > 0;
        if exited {
            break;
        }
    }
    // The cut may have gone through a secret, whose rest would no longer be recognised.
    let start =
        if was_cut { kept.iter().position(|byte| *byte == b'\n').unwrap_or(kept.len()) } else { 0 };
    Ok(kept.split_off(start))
}
