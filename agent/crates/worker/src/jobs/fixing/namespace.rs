//! Moves this process, which must have only one thread, between mount namespaces.

use std::{fs::File, io, os::fd::OwnedFd};

use mountscope_sys::procfs::Procfs;
use nix::sched::{CloneFlags, setns};
use rustix::{
    fs::{self, Mode, OFlags},
    process::{chroot, fchdir},
};

/// A mount namespace, and the root directory that one of its processes has in it.
pub struct Namespace {
    pub file: File,
    root: OwnedFd,
}

impl Namespace {
    /// `process` is a pid, or `self`.
    pub fn of(process: &str, procfs: &Procfs) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        // If the pid is given to another process in between, this directory fails and does not show that one.
        let directory = fs::openat(procfs.directory(), process, flags, Mode::empty())?;
        let file =
            fs::openat(&directory, "ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { file: file.into(), root: fs::openat(&directory, "root", flags, Mode::empty())? })
    }

    /// Absolute paths and mountinfo are then as that process has them. The working directory stays procfs.
    pub fn enter(&self, procfs: &Procfs) -> io::Result<()> {
        setns(&self.file, CloneFlags::CLONE_NEWNS)?;
        fchdir(&self.root)?;
        chroot(".")?;
        Ok(fchdir(procfs.directory())?)
    }
}
