//! Keeps a log file out of the descriptors that children inherit.
//!
//! A new child closes or replaces its copies of stdout and stderr, and its parent waits until it has.
//! Closing a file on FUSE or NFS waits for the server. So the thread that writes such a file gets a
//! table of descriptors of its own, and everywhere else /dev/null takes the file's place.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixDatagram,
    },
    sync::OnceLock,
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::SigSet,
    unistd::{dup2_stderr, dup2_stdin, dup2_stdout},
};
use rustix::{
    fs::{AtFlags, FileType, StatxFlags, statx},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt::socket_acceptconn,
    },
};

/// The daemon opens its listening sockets early, so their descriptors are below this.
const EARLY_DESCRIPTORS: i32 = 256;

/// A socket in which the real stderr waits as a message, where closing never touches it.
static PARKED_STDERR: OnceLock<UnixDatagram> = OnceLock::new();

/// Whether the descriptor is a regular file. This does not ask the file's server.
pub fn is_file(descriptor: impl AsFd) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    statx(descriptor, "", flags, StatxFlags::TYPE).is_ok_and(|status| {
        FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile
    })
}

/// Gives this thread a copy of the table of descriptors. From then on it must use no descriptor that is
/// opened later, and no listening socket. Those are closed in the copy, so that a thread which hangs at
/// the exit does not keep the next daemon from listening.
pub fn keep_in_this_thread() -> io::Result<()> {
    // The handler of a signal writes to a pipe, which this thread's table may not have.
    SigSet::all().thread_block()?;
    unshare(CloneFlags::CLONE_FILES)?;
    for number in 3..EARLY_DESCRIPTORS {
        // SAFETY: only this thread has the new table, and it does not use the sockets' owners. A number
        // that is not open only makes the call fail.
        unsafe {
            if socket_acceptconn(BorrowedFd::borrow_raw(number)) == Ok(true) {
                libc::close(number);
            }
        }
    }
    Ok(())
}

pub fn let_go_of_stdin() -> io::Result<()> {
    Ok(dup2_stdin(File::open("/dev/null")?)?)
}

pub fn let_go_of_stdout() -> io::Result<()> {
    Ok(dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

/// Replaces stderr until [`restore_stderr`] is called.
pub fn let_go_of_stderr() -> io::Result<()> {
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
