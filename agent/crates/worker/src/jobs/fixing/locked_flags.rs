//! Locks the flags of a new mount, so that the root of a user namespace cannot take `ro` or `nosuid` off it.
//!
//! The kernel has no call for that. It locks the mounts that it copies into a namespace of a less privileged owner, and
//! a bind of such a copy stays locked. So the mount is put into a scratch namespace, which a child then copies.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::OwnedFd,
};

use mountscope_sys::{
    mount_api::{self, Reach},
    process,
    procfs::Procfs,
};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{self, CWD, FileType, Mode},
    mount::{MountPropagationFlags, MoveMountFlags, mount_change, move_mount},
    process::{Signal, WaitOptions, kill_process, waitpid},
};

use crate::jobs::{
    lookup::{identity, paths},
    mounting::attributes,
};

const NAME: &str = "volume";

/// Gives a detached copy of a detached mount. This leaves the process in another mount namespace.
pub fn lock(mount: OwnedFd, owner: &File, procfs: &Procfs) -> io::Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Entering a namespace leads to its real root, whose mount can be changed.
    setns(procfs.file("self/ns/mnt")?, CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let scratch = mount_api::detached("tmpfs", None)?;
    if identity::is_directory(&mount) {
        fs::mkdirat(&scratch, NAME, Mode::RWXU)?;
    } else {
        fs::mknodat(&scratch, NAME, FileType::RegularFile, Mode::RUSR, 0)?;
    }
    move_mount(&scratch, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    move_mount(&mount, "", &scratch, NAME, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;

    let (mut reader, mut writer) = io::pipe()?;
    let copy_namespace = move || {
        let copied =
            setns(owner, CloneFlags::CLONE_NEWUSER).and_then(|()| unshare(CloneFlags::CLONE_NEWNS));
        // A change of credentials has untied this child from its parent.
        let is_tied = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).is_ok();
        if copied.is_ok() && is_tied && writer.write_all(b"1").is_ok() {
            std::thread::sleep(std::time::Duration::from_secs(10));
        }
    };
    let child = process::fork_tied(procfs, copy_namespace)?;
    let copy = reader
        .read_exact(&mut [0])
        .and_then(|()| procfs.file(&format!("{}/ns/mnt", child.as_raw_pid())));
    kill_process(child, Signal::KILL)?;
    waitpid(Some(child), WaitOptions::empty())?;
    setns(copy?, CloneFlags::CLONE_NEWNS)?;
    Ok(attributes::clone(paths::open(NAME.as_bytes())?, Reach::Mount)?)
}
