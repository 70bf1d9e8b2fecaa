//! Reads a socket or a pipe with as few syscalls and wake-ups as possible.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, ReadBuf, unix::AsyncFd};

/// Unlike tokio's streams, this asks epoll only about data to read, so it is not woken each time
/// that there is room to write.
#[derive(Clone)]
pub struct Reader(Arc<AsyncFd<OwnedFd>>);

impl Reader {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        super::watch_readable(descriptor).map(|watched| Self(Arc::new(watched)))
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(context))?;
            let offered = buffer.remaining();
            // SAFETY: the kernel only writes to this room, so no part of it becomes uninitialised.
            let room = unsafe { buffer.unfilled_mut() };
            let Ok(received) =
                readiness.try_io(|source| Ok(rustix::io::read(source, room)?.0.len()))
            else {
                continue;
            };
            let length = received?;
            // A short read has emptied the descriptor. Noting that saves a read that would only
            // return EAGAIN.
            if (1..offered).contains(&length) {
                readiness.clear_ready();
            }
            // SAFETY: the kernel has just written this many bytes.
            unsafe { buffer.assume_init(length) };
            buffer.advance(length);
            return Poll::Ready(Ok(()));
        }
    }
}
