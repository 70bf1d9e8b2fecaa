//! Reads procfs through a descriptor that is opened once. After a `pivot_root` or a change of mount
//! namespace, the path `/proc` may lead to a different procfs, or to none.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
};

use nix::{
    dir::Dir,
    fcntl::{OFlag, open, openat},
    sys::stat::Mode,
};

#[derive(Clone)]
pub struct Procfs(Arc<OwnedFd>);

impl Procfs {
    /// Opens /proc at the first call. Call it before entering a mount namespace, whose own /proc may
    /// not show this process.
    pub fn open() -> io::Result<Self> {
        static DIRECTORY: OnceLock<nix::Result<Arc<OwnedFd>>> = OnceLock::new();
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let opened = DIRECTORY.get_or_init(|| open("/proc", flags, Mode::empty()).map(Arc::new));
        Ok(Self(opened.clone()?))
    }

    /// For a worker, whose working directory is the procfs that its daemon uses.
    pub fn in_working_directory() -> io::Result<Self> {
        Ok(Self(Arc::new(open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)))
    }

    pub fn directory(&self) -> Arc<OwnedFd> {
        self.0.clone()
    }

    pub fn file(&self, path: &str) -> io::Result<File> {
        Ok(openat(&self.0, path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(4096);
        self.file(path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// A file of one line, without its newline.
    pub fn line(&self, path: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(self.read(path)?.trim_ascii_end()).into_owned())
    }

    pub fn link(&self, path: &str) -> io::Result<Vec<u8>> {
        Ok(nix::fcntl::readlinkat(&self.0, path)?.into_encoded_bytes())
    }

    /// This process's pid, as this procfs numbers it.
    pub fn own_pid(&self) -> Option<u32> {
        str::from_utf8(&self.link("self").ok()?).ok()?.parse().ok()
    }

    /// The entries of a directory whose names are numbers, such as processes or descriptors. There are
    /// none if it cannot be read.
    pub fn numbers_in(&self, directory: &str) -> Vec<u32> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let entries = Dir::openat(&*self.0, directory, flags, Mode::empty());
        let entries = entries.into_iter().flatten().map_while(Result::ok);
        entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect()
    }

    /// A column of a thread's `stat`, by its number in proc_pid_stat(5). It must come after the name.
    pub fn stat_column(&self, thread: u32, number: usize) -> Option<String> {
        let line = self.line(&format!("{thread}/stat")).ok()?;
        Some(line.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.to_owned())
    }

    /// Whether a thread is waiting for something in the kernel, and not merely for a CPU.
    pub fn is_asleep(&self, thread: u32) -> bool {
        self.stat_column(thread, 3).is_some_and(|state| state == "S" || state == "D")
    }

    /// The inode of a process's namespace, from a link such as `mnt:[4026531841]`.
    pub fn namespace(&self, process: impl std::fmt::Display, kind: &str) -> io::Result<u32> {
        let link = self.link(&format!("{process}/ns/{kind}"))?;
        let inode =
            str::from_utf8(&link).ok().and_then(|link| link.split(['[', ']']).nth(1)?.parse().ok());
        inode.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
