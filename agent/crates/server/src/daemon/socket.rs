//! Creates the daemon's sockets. The socket of a running daemon is never taken over, and one that a crashed
//! daemon has left behind always is. If a socket is removed while the daemon runs, it is made again.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use mountscope_model::errors::one_line;
use nix::{
    errno::Errno,
    sys::{
        socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, connect, socket},
        stat::{Mode, fchmod},
    },
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinHandle};

/// How often the daemon looks whether its socket is still there.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The command-line flag that says where a socket is.
type Flag = &'static str;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another daemon is already listening on {0}: stop it, or choose another {1}")]
    InUse(PathBuf, Flag),
    #[error("{0} exists and is not a socket: remove it, or choose another {1}")]
    NotASocket(PathBuf, Flag),
    #[error("cannot listen on {path} ({flag} chooses another place)")]
    Io { path: PathBuf, flag: Flag, source: io::Error },
}

/// The socket's file, to be removed at exit.
#[derive(Clone)]
pub struct SocketLock {
    path: PathBuf,
    flag: Flag,
    /// The file's device and inode, or `None` once it has been released.
    file: Arc<Mutex<Option<(u64, u64)>>>,
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

impl SocketLock {
    /// Stands for a socket that could not be made so far. Serving it keeps trying.
    pub fn still_to_make(path: PathBuf, flag: Flag) -> Self {
        Self { path, flag, file: Arc::new(Mutex::new(Some((0, 0)))) }
    }

    /// Serves the socket, and the latest one that has taken its place. The first is never closed, because
    /// a container may have it bound. `wants_new` is asked every second whether to make the socket anew.
    pub fn serve<Work: Future<Output = ()> + Send + 'static>(
        &self,
        first: Option<UnixListener>,
        serve: impl Fn(tokio::net::UnixListener) -> Work + Send + 'static,
        wants_new: impl FnMut() -> bool + Send + 'static,
    ) -> io::Result<()> {
        if let Some(listener) = first {
            tokio::spawn(serve(listener.try_into()?));
        }
        let runtime = Handle::current();
        let mut latest = None::<JoinHandle<()>>;
        self.guard(wants_new, move |listener| {
            let _inside = runtime.enter();
            match listener.try_into() {
                Ok(listener) => {
                    if let Some(previous) = latest.replace(tokio::spawn(serve(listener))) {
                        previous.abort();
                    }
                }
                Err(error) => tracing::error!("cannot serve the new socket: {error}"),
            }
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn release(&self) {
        if self.file.lock().take().is_some_and(|ours| identity(&self.path).ok() == Some(ours)) {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// Starts a thread that makes the socket again whenever it has gone, and gives each new one to
    /// `serve`. It is a thread because the socket's path may come to lead into a hung filesystem.
    fn guard(
        &self,
        mut wants_new: impl FnMut() -> bool + Send + 'static,
        mut serve: impl FnMut(UnixListener) + Send + 'static,
    ) -> io::Result<()> {
        let Self { path, flag, file } = self.clone();
        let mut last_error = None;
        let guard = move || loop {
            thread::sleep(CHECK_INTERVAL);
            let mut file = file.lock();
            if file.is_none() {
                continue;
            }
            let is_there = *file == identity(&path).ok();
            let is_removed = is_there && wants_new() && fs::remove_file(&path).is_ok();
            if is_there && !is_removed {
                continue;
            }
            match listen(&path, flag) {
                Ok((listener, new)) => {
                    if !is_there {
                        tracing::warn!("{} had gone, and has been made again", path.display());
                    }
                    *file = *new.file.lock();
                    last_error = None;
                    serve(listener);
                }
                Err(error) if last_error != Some(one_line(&error)) => {
                    let reason = last_error.insert(one_line(&error));
                    tracing::error!(
                        "a socket of the daemon has gone, and cannot be made again: {reason}"
                    );
                }
                Err(_) => {}
            }
        };
        thread::Builder::new().name("socket".to_owned()).spawn(guard).map(drop)
    }
}

/// Creates the socket, which only this user may use, and listens on it.
pub fn listen(path: &Path, flag: Flag) -> Result<(UnixListener, SocketLock), SocketError> {
    let failed = |source| SocketError::Io { path: path.to_owned(), flag, source };
    let path = &std::path::absolute(path).map_err(failed)?;
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o755).create(directory).map_err(failed)?;
    let _lock = lock(directory);

    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(SocketError::NotASocket(path.clone(), flag));
        }
        match try_connect(path) {
            Err(Errno::ECONNREFUSED) => fs::remove_file(path).map_err(failed)?,
            Ok(()) | Err(Errno::EAGAIN) => return Err(SocketError::InUse(path.clone(), flag)),
            Err(errno) => return Err(failed(errno.into())),
        }
    }
    let listener = bind_privately(path).map_err(|errno| failed(errno.into()))?;
    let file = Arc::new(Mutex::new(Some(identity(path).map_err(failed)?)));
    Ok((listener, SocketLock { path: path.clone(), flag, file }))
}

fn new_socket() -> Result<OwnedFd, Errno> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    socket(AddressFamily::Unix, SockType::Stream, flags, None)
}

fn bind_privately(path: &Path) -> Result<UnixListener, Errno> {
    let listener = new_socket()?;
    // Linux gives the file the mode that the socket has, so nobody else can connect in between.
    fchmod(&listener, Mode::from_bits_truncate(0o600))?;
    bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    nix::sys::socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener.into())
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
fn try_connect(path: &Path) -> Result<(), Errno> {
    connect(new_socket()?.as_raw_fd(), &UnixAddr::new(path)?)
}
