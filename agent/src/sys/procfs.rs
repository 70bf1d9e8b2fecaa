//! Reads procfs through a descriptor that is opened once. After a `pivot_root` or a change of mount
//! namespace, the path `/proc` may lead to a different procfs, or to none.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    sync::Arc,
};

use nix::{
    fcntl::{OFlag, open, openat},
    sys::stat::Mode,
};

#[derive(Clone)]
pub struct Procfs(Arc<OwnedFd>);

impl Procfs {
    pub fn open() -> io::Result<Self> {
        Ok(Self(Arc::new(open(
            "/proc",
            OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?)))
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

    /// The inode of a process's namespace, from a link such as `mnt:[4026531841]`.
    pub fn namespace(&self, process: impl std::fmt::Display, kind: &str) -> io::Result<u32> {
        let link = self.link(&format!("{process}/ns/{kind}"))?;
        let inode =
            str::from_utf8(&link).ok().and_then(|link| link.split(['[', ']']).nth(1)?.parse().ok());
        inode.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}
