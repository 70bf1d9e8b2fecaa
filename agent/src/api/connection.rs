//! A client's connection, which wakes the daemon only when there is something to do.
//!
//! tokio watches a socket for room to write as well as for data. The kernel reports such room each
//! time the client reads an answer, which would wake the daemon once more for every request. So
//! this watches for room only while a write is waiting for it.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    pin::Pin,
    task::{Context, Poll, ready},
};

use nix::sys::socket::{Shutdown, shutdown};
use rustix::io::{Errno, read, writev};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd},
    net::UnixStream,
};

use crate::sys;

pub struct Connection {
    socket: AsyncFd<OwnedFd>,
    /// A second descriptor of the socket, for as long as a write waits.
    waiting_for_room: Option<AsyncFd<OwnedFd>>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { socket: sys::watch_readable(stream.into_std()?.into())?, waiting_for_room: None })
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readiness = ready!(self.socket.poll_read_ready(context))?;
            let room = buffer.initialize_unfilled();
            let offered = room.len();
            if let Ok(received) = readiness.try_io(|socket| Ok(read(socket, room)?)) {
                let length = received?;
                // A short read has emptied the socket, which saves the call that would say so.
                if (1..offered).contains(&length) {
                    readiness.clear_ready();
                }
                buffer.advance(length);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            match writev(&self.socket, parts) {
                Err(Errno::AGAIN) => {}
                sent => {
                    self.waiting_for_room = None;
                    return Poll::Ready(Ok(sent?));
                }
            }
            let watched = match self.waiting_for_room.take() {
                Some(watched) => watched,
                None => sys::watch(self.socket.get_ref().try_clone()?, Interest::WRITABLE)?,
            };
            ready!(self.waiting_for_room.insert(watched).poll_write_ready(context))?.clear_ready();
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(shutdown(self.socket.as_raw_fd(), Shutdown::Write)?))
    }
}
