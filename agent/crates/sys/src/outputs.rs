//! Writes the daemon's stdout and stderr, so that a log file on a sick filesystem harms nothing else.
//!
//! A write to a frozen disk cannot be interrupted, and a process cannot exit while one of its threads is in
//! such a write. Even closing a file on FUSE or NFS waits for the server, and every new child closes its
//! copies. So a regular file is handed to a process of its own, and /dev/null takes its place in the daemon.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::{UnixDatagram, UnixStream},
    },
    sync::OnceLock,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{signal::SigSet, wait::waitpid},
    unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork},
};
use rustix::{
    fs::{AtFlags, FileType, StatxFlags, statx},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};

use super::procfs::Procfs;

/// The name of the process that writes a file.
pub const WRITER_NAME: &std::ffi::CStr = c"mountscope-log";

/// A socket in which the real stderr waits as a message, where closing never touches it.
static PARKED_STDERR: OnceLock<UnixDatagram> = OnceLock::new();

/// Whether the descriptor is a regular file. This does not ask the file's server.
pub fn is_file(descriptor: impl AsFd) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    statx(descriptor, "", flags, StatxFlags::TYPE).is_ok_and(|status| {
        FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile
    })
}

#[derive(Clone, Copy)]
pub enum Standard {
    Out,
    Error,
}

impl Standard {
    fn descriptor(self) -> BorrowedFd<'static> {
        let number = match self {
            Self::Out => libc::STDOUT_FILENO,
            Self::Error => libc::STDERR_FILENO,
        };
        // SAFETY: Rust's runtime opens these if they are missing, and they are only ever replaced.
        unsafe { BorrowedFd::borrow_raw(number) }
    }
}

/// stdout or stderr.
pub struct Output {
    stream: Standard,
    /// If it is a file, the connection to the process that writes it.
    writer: Option<UnixStream>,
}

impl Output {
    /// Takes the stream over. Call this before any thread is started.
    pub fn take(stream: Standard, procfs: &Procfs) -> io::Result<Self> {
        if !is_file(stream.descriptor()) {
            return Ok(Self { stream, writer: None });
        }
        let writer = start_writer(stream, procfs)?;
        match stream {
            Standard::Out => let_go_of_stdout()?,
            Standard::Error => let_go_of_stderr()?,
        }
        Ok(Self { stream, writer: Some(writer) })
    }

    /// Returns how many bytes were written, even if an error stopped it.
    pub fn write_counted(&mut self, bytes: &[u8]) -> (usize, Result<(), Errno>) {
        let Some(writer) = &mut self.writer else {
            return write_here(self.stream.descriptor(), bytes);
        };
        let mut reply = [0u64; 2];
        let exchanged = writer
            .write_all(&bytes.len().to_ne_bytes())
            .and_then(|()| writer.write_all(bytes))
            .and_then(|()| writer.read_exact(bytemuck::bytes_of_mut(&mut reply)));
        match (exchanged, reply) {
            (Err(_), _) => (0, Err(Errno::EPIPE)),
            (Ok(()), [written, 0]) => (written as usize, Ok(())),
            (Ok(()), [written, errno]) => (written as usize, Err(Errno::from_raw(errno as i32))),
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (written, result) = self.write_counted(bytes);
        Ok(result.map(|()| written)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_here(out: BorrowedFd<'_>, bytes: &[u8]) -> (usize, Result<(), Errno>) {
    let mut written = 0;
    while written < bytes.len() {
        match nix::unistd::write(out, &bytes[written..]) {
            Ok(count) => written += count,
            Err(Errno::EINTR) => {}
            // Whoever shares the pipe may have made it non-blocking.
            Err(Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(out, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(errno) => return (written, Err(errno)),
        }
    }
    (written, Ok(()))
}

/// The writer is not our child, so that nobody waits for it. It ends when its connection is closed.
fn start_writer(stream: Standard, procfs: &Procfs) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: the process has only one thread, so its copies may run any code. They never return from here,
    // and so never use what owns the descriptors that they close.
    unsafe {
        if let ForkResult::Parent { child } = fork()? {
            let _ = waitpid(child, None);
            return Ok(ours);
        }
        if let Ok(ForkResult::Child) = fork() {
            let kept = [stream.descriptor().as_raw_fd(), theirs.as_raw_fd()];
            let open = procfs.numbers_in("self/fd").into_iter().map(u32::cast_signed);
            for number in open.filter(|number| !kept.contains(number)) {
                libc::close(number);
            }
            let _ = serve_writes(stream, &theirs);
        }
        libc::_exit(0)
    }
}

fn serve_writes(stream: Standard, mut daemon: &UnixStream) -> io::Result<()> {
    // A signal to the daemon's whole group or unit must not cost its last lines.
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_name(WRITER_NAME)?;
    std::env::set_current_dir("/")?;
    let mut bytes = Vec::new();
    loop {
        let mut length = [0; size_of::<usize>()];
        daemon.read_exact(&mut length)?;
        bytes.resize(usize::from_ne_bytes(length), 0);
        daemon.read_exact(&mut bytes)?;
        let (written, result) = write_here(stream.descriptor(), &bytes);
        let reply = [written as u64, result.err().map_or(0, |errno| errno as u64)];
        daemon.write_all(bytemuck::bytes_of(&reply))?;
    }
}

pub fn let_go_of_stdin() -> io::Result<()> {
    Ok(dup2_stdin(File::open("/dev/null")?)?)
}

fn let_go_of_stdout() -> io::Result<()> {
    Ok(dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// Replaces stderr until [`restore_stderr`] is called.
fn let_go_of_stderr() -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    let (sender, receiver) = UnixDatagram::pair()?;
    let stderr = io::stderr();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [stderr.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&sender, &[IoSlice::new(b"2")], &mut control, SendFlags::empty())?;
    PARKED_STDERR.get_or_init(|| receiver);
    Ok(dup2_stderr(null)?)
}

/// Brings the real stderr back, for the last words of the process.
pub fn restore_stderr() {
    let Some(parked) = PARKED_STDERR.get() else { return };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let _ = recvmsg(parked, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::DONTWAIT);
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let Some(stderr) = descriptors.next()
    {
        let _ = dup2_stderr(&stderr);
        // Closing this copy could wait for the file's server.
        std::mem::forget(stderr);
    }
}
