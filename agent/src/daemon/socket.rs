//! Creates the API's socket. The socket of a running daemon is never taken over, and one that a crashed
//! daemon has left behind always is.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::{
        socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket},
        stat::{Mode, umask},
    },
};

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another daemon is already listening on {0}: stop it, or choose another --socket")]
    InUse(PathBuf),
    #[error("{0} exists and is not a socket: remove it, or choose another --socket")]
    NotASocket(PathBuf),
    #[error("cannot listen on {path} (--socket chooses another place)")]
    Io { path: PathBuf, source: io::Error },
}

/// The socket's file, to be removed at exit.
pub struct Claim {
    path: PathBuf,
    inode: u64,
}

impl Claim {
    pub fn release(&self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|now| now.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Creates the socket and listens on it. Call this before any thread exists, since it changes the umask
/// for a moment.
pub fn listen(path: &Path) -> Result<(UnixListener, Claim), SocketError> {
    let failed = |source| SocketError::Io { path: path.to_owned(), source };
    let path = &std::path::absolute(path).map_err(failed)?;
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o755).create(directory).map_err(failed)?;
    let _lock = lock(directory);

    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(SocketError::NotASocket(path.clone()));
        }
        match knock(path) {
            Err(Errno::ECONNREFUSED) => fs::remove_file(path).map_err(failed)?,
            Ok(()) | Err(Errno::EAGAIN) => return Err(SocketError::InUse(path.clone())),
            Err(errno) => return Err(failed(errno.into())),
        }
    }
    let previous = umask(Mode::from_bits_truncate(0o177));
    let listener = UnixListener::bind(path);
    umask(previous);
    let listener = listener
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .map_err(failed)?;
    Ok((
        listener,
        Claim { inode: fs::symlink_metadata(path).map_err(failed)?.ino(), path: path.clone() },
    ))
}

/// Keeps two daemons that start together from each removing the other's socket. Anyone can lock
/// a directory, so this gives up after a second.
fn lock(directory: &Path) -> Option<File> {
    let directory = File::open(directory).ok()?;
    let is_locked = |_| {
        directory.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok()
    };
    (0..100).any(is_locked).then_some(directory)
}

/// Connects without waiting, as a stopped daemon's backlog may be full.
fn knock(path: &Path) -> Result<(), Errno> {
    let client = socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    connect(client.as_raw_fd(), &UnixAddr::new(path)?)
}
