//! A FUSE filesystem whose server can hang, be slow, fail or die.
//!
//! It holds `file`, `dir`, `dir/inner` and [`LOG`], which alone can be written. It lets the kernel cache
//! nothing, so every lookup and `stat` reaches the server. Touch a hung one from a child process: a thread
//! of this process would wait for a server that only this process can end.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::{mounts, wait_until};

pub const FSTYPE: &str = "fuse.scenario";
pub const SOURCE: &str = "scenario";
/// What `file` holds.
pub const CONTENT: &[u8] = b"served\n";
/// A file to append to. Closing it asks the server, so open it only from a child process.
pub const LOG: &str = "dir/inner/log";
const FOR_EVERYONE: &str = "user_id=0,group_id=0,allow_other";
const LOG_NODE: u64 = 5;
/// The opcodes that a scenario can make fail.
pub const LOOKUP: u32 = 1;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const FLUSH: u32 = 25;
const STATFS: u32 = 17;
/// Where the data of a request to write begins.
const WRITE_DATA: usize = 80;

/// Each node's parent, name and mode. Its id is its index plus one.
const NODES: [(u64, &str, u32); 5] = [
    (0, "", libc::S_IFDIR | 0o755),
    (1, "file", libc::S_IFREG | 0o644),
    (1, "dir", libc::S_IFDIR | 0o755),
    (3, "inner", libc::S_IFDIR | 0o755),
    (4, "log", libc::S_IFREG | 0o644),
];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Answering,
    NotReading,
    Withholding,
    AnsweringOnlyStatfs,
    Dead,
}

struct State {
    mode: Mode,
    /// The replies to requests that were read and not answered.
    withheld: Vec<Vec<u8>>,
    requests: usize,
    statfs_requests: usize,
    delay: Duration,
    /// An opcode, and the errno with which it is answered.
    failure: Option<(u32, i32)>,
    logged: Vec<u8>,
    space: [u64; 5],
}

/// A mounted FUSE filesystem and its server. When this is dropped, the server dies, which frees all
/// that wait for it, and the mount is detached.
pub struct Fuse {
    target: PathBuf,
    state: Arc<Mutex<State>>,
    device: Option<Arc<File>>,
    wake: PipeWriter,
    server: Option<JoinHandle<()>>,
}

impl Fuse {
    /// Mounts the filesystem on `target`, which is created if need be. The server answers until it
    /// is told otherwise.
    #[track_caller]
    pub fn mount(target: impl AsRef<Path>) -> Self {
        Self::mount_with(SOURCE, target, FSTYPE, FOR_EVERYONE)
    }

    /// Mounts it on top of a dead mount, which cannot even be looked at.
    #[track_caller]
    pub fn mount_over(target: impl AsRef<Path>) -> Self {
        Self::mount_on_existing(SOURCE, target.as_ref().to_owned(), FSTYPE, FOR_EVERYONE)
    }

    /// Mounts it with this as its source.
    #[track_caller]
    pub fn mount_named(source: &str, target: impl AsRef<Path>) -> Self {
        Self::mount_with(source, target, FSTYPE, FOR_EVERYONE)
    }

    /// Mounts it as `fuseblk` on a block device. Unlike plain FUSE, its teardown waits for an
    /// answer from the server.
    #[track_caller]
    pub fn mount_on_device(device: &str, target: impl AsRef<Path>) -> Self {
        Self::mount_with(device, target, "fuseblk", FOR_EVERYONE)
    }

    /// Mounts it for another user, so that even root may not look at it.
    #[track_caller]
    pub fn mount_forbidden(target: impl AsRef<Path>) -> Self {
        Self::mount_with(SOURCE, target, FSTYPE, "user_id=65534,group_id=65534")
    }

    #[track_caller]
    fn mount_with(source: &str, target: impl AsRef<Path>, fstype: &str, owner: &str) -> Self {
        fs::create_dir_all(&target).unwrap();
        Self::mount_on_existing(source, target.as_ref().to_owned(), fstype, owner)
    }

    #[track_caller]
    fn mount_on_existing(source: &str, target: PathBuf, fstype: &str, owner: &str) -> Self {
        let mut opener = File::options();
        opener.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let device = Arc::new(opener.open("/dev/fuse").unwrap());
        let options = CString::new(format!("fd={},rootmode=40000,{owner}", device.as_raw_fd()));
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        mount(source, &target, fstype, flags, &*options.unwrap()).unwrap();
        let state = State {
            mode: Mode::Answering,
            withheld: Vec::new(),
            requests: 0,
            statfs_requests: 0,
            delay: Duration::ZERO,
            failure: None,
            logged: Vec::new(),
            space: [0; 5],
        };
        let state = Arc::new(Mutex::new(state));
        let (woken, wake) = io::pipe().unwrap();
        let server = thread::spawn({
            let device = device.clone();
            let state = state.clone();
            move || serve(&device, &state, woken)
        });
        let fuse = Self { target, state, device: Some(device), wake, server: Some(server) };
        wait_until("the FUSE handshake", || fuse.requests() > 0);
        fuse
    }

    /// Makes the server stop reading requests. Callers hang from now on, and can be killed.
    pub fn stop_reading(&self) {
        self.set(Mode::NotReading);
    }

    /// Makes the server read requests and not answer them. Callers hang, and not even SIGKILL frees
    /// them.
    pub fn withhold_answers(&self) {
        self.set(Mode::Withholding);
    }

    /// As [`Self::withhold_answers`], but `statfs` is still answered.
    pub fn answer_only_statfs(&self) {
        self.set(Mode::AnsweringOnlyStatfs);
    }

    /// Makes the server take this long for each request, one after the other.
    pub fn take_for_each_request(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    /// Makes the server answer every request of one kind with an error.
    pub fn fail(&self, opcode: u32, errno: i32) {
        self.state.lock().unwrap().failure = Some((opcode, errno));
    }

    /// Makes the server answer the requests that are waiting, and all later ones.
    pub fn resume(&self) {
        self.set(Mode::Answering);
    }

    /// Closes the connection. The mount stays, and gives ENOTCONN.
    pub fn die(&mut self) {
        self.set(Mode::Dead);
        if let Some(server) = self.server.take() {
            let _ = server.join();
        }
        self.device = None;
    }

    /// Sets what `statfs` reports: all, free and available blocks of 4 KiB, and all and free inodes.
    pub fn report_space(&self, counts: [u64; 5]) {
        self.state.lock().unwrap().space = counts;
    }

    /// What has been written to [`LOG`].
    pub fn logged(&self) -> String {
        String::from_utf8_lossy(&self.state.lock().unwrap().logged).into_owned()
    }

    /// How many requests the server has read.
    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    pub fn statfs_requests(&self) -> usize {
        self.state.lock().unwrap().statfs_requests
    }

    /// How many requests it has yet to answer.
    pub fn withheld(&self) -> usize {
        self.state.lock().unwrap().withheld.len()
    }

    /// Whether a request waits to be read.
    pub fn has_unread(&self) -> bool {
        self.device.as_ref().is_some_and(|device| {
            let mut watched = [PollFd::new(device.as_fd(), PollFlags::POLLIN)];
            poll(&mut watched, PollTimeout::ZERO).is_ok()
                && watched[0].revents() == Some(PollFlags::POLLIN)
        })
    }

    fn set(&self, mode: Mode) {
        self.state.lock().unwrap().mode = mode;
        let _ = (&self.wake).write(&[0]);
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        self.die();
        let top = mounts::lines_at(&self.target.to_string_lossy()).pop();
        if top.is_some_and(|line| line.contains(FSTYPE)) {
            let _ = unmount(&self.target, UnmountFlags::DETACH);
        }
    }
}

fn serve(mut device: &File, shared: &Mutex<State>, mut woken: PipeReader) {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let mut state = shared.lock().unwrap();
        let is_reading = match state.mode {
            Mode::Dead => return,
            mode => mode != Mode::NotReading,
        };
        let mut replies = Vec::new();
        if is_reading {
            match device.read(&mut buffer) {
                Ok(length) => {
                    let opcode = u32::from_ne_bytes(buffer[4..8].try_into().unwrap());
                    state.requests += 1;
                    state.statfs_requests += usize::from(opcode == STATFS);
                    if opcode == WRITE {
                        state.logged.extend(&buffer[WRITE_DATA..length]);
                    }
                    let errno = state
                        .failure
                        .filter(|(failing, _)| *failing == opcode)
                        .map(|(_, errno)| errno);
                    let reply = reply_to(&buffer[..length], &state.space, errno);
                    match (state.mode, opcode) {
                        (Mode::AnsweringOnlyStatfs, STATFS) => replies.extend(reply),
                        _ => state.withheld.extend(reply),
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return,
                Err(_) => {}
            }
        }
        if state.mode == Mode::Answering {
            replies.append(&mut state.withheld);
        }
        let delay = state.delay;
        drop(state);
        for reply in replies {
            thread::sleep(delay);
            // The caller may have gone by now.
            let _ = device.write(&reply);
        }
        let mut watched =
            [woken.as_fd(), device.as_fd()].map(|file| PollFd::new(file, PollFlags::POLLIN));
        let _ = poll(&mut watched[..1 + usize::from(is_reading)], PollTimeout::NONE);
        if watched[0].any() == Some(true) {
            let _ = woken.read(&mut buffer);
        }
    }
}

/// Builds the reply to a request, or returns `None` if it takes no reply. The layouts are those of
/// `linux/fuse.h`, version 7.31.
fn reply_to(request: &[u8], space: &[u64; 5], errno: Option<i32>) -> Option<Vec<u8>> {
    const FORGET: u32 = 2;
    const GETATTR: u32 = 3;
    const MKNOD: u32 = 8;
    const LINK: u32 = 13;
    const OPEN: u32 = 14;
    const RELEASE: u32 = 18;
    const INIT: u32 = 26;
    const OPENDIR: u32 = 27;
    const READDIR: u32 = 28;
    const RELEASEDIR: u32 = 29;
    const INTERRUPT: u32 = 36;
    const BATCH_FORGET: u32 = 42;
    const DIRECT_IO: u32 = 1;
    const PARALLEL_DIROPS: u32 = 1 << 18;
    // Without this flag, every child that inherits an open file would ask the server as it closes
    // it.
    const NOFLUSH: u32 = 1 << 5;

    let long = |at: usize| u64::from_ne_bytes(request[at..at + 8].try_into().unwrap());
    let opcode = u32::from_ne_bytes(request[4..8].try_into().unwrap());
    let node = long(16);
    let children = || (1..).zip(NODES).filter(|(_, (parent, ..))| *parent == node);
    let body = match opcode {
        FORGET | BATCH_FORGET | INTERRUPT => return None,
        INIT => Ok(pack(&[], &[7, 31, 0, PARALLEL_DIROPS, 0, 4096, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0])),
        LOOKUP => children()
            .find(|(_, (_, name, _))| name.as_bytes() == &request[40..request.len() - 1])
            .map(|(id, _)| [pack(&[id, 0, 0, 0], &[0, 0]), attributes(id)].concat())
            .ok_or(libc::ENOENT),
        GETATTR => Ok([pack(&[0], &[0, 0]), attributes(node)].concat()),
        OPEN if node == LOG_NODE => Ok(pack(&[0], &[DIRECT_IO, 0])),
        WRITE => Ok(pack(&[], &[(request.len() - WRITE_DATA) as u32, 0])),
        OPEN | OPENDIR => Ok(pack(&[0], &[NOFLUSH, 0])),
        READ => Ok(CONTENT.get(long(48) as usize..).unwrap_or_default().to_vec()),
        READDIR => Ok(children()
            .filter(|(id, _)| *id > long(48))
            .flat_map(|(id, (_, name, mode))| {
                let mut entry = pack(&[id, id], &[name.len() as u32, mode >> 12]);
                entry.extend(name.bytes());
                entry.resize(entry.len().next_multiple_of(8), 0);
                entry
            })
            .collect()),
        STATFS => Ok(pack(space, &[4096, 255, 4096, 0, 0, 0, 0, 0, 0, 0])),
        FLUSH | RELEASE | RELEASEDIR => Ok(Vec::new()),
        MKNOD..=LINK => Err(libc::EROFS),
        _ => Err(libc::ENOSYS),
    };
    let body = errno.map_or(body, Err);
    let (error, body) = body.map_or_else(|errno| (-errno, Vec::new()), |body| (0, body));
    let head = pack(&[], &[16 + body.len() as u32, error as u32]);
    Some([&head, &request[8..16], &body].concat())
}

fn attributes(id: u64) -> Vec<u8> {
    let mode = NODES[id as usize - 1].2;
    pack(&[id, CONTENT.len() as u64, 0, 0, 0, 0], &[0, 0, 0, mode, 1, 0, 0, 0, 4096, 0])
}

fn pack(longs: &[u64], words: &[u32]) -> Vec<u8> {
    let longs = longs.iter().flat_map(|long| long.to_ne_bytes());
    longs.chain(words.iter().flat_map(|word| word.to_ne_bytes())).collect()
}
