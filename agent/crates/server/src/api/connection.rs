//! A client's connection, which wakes the daemon only when there is something to do.
//!
//! tokio watches a socket for room to write as well as for data. The kernel reports such room each
//! time the client reads an answer, which would wake the daemon once more for every request. So
//! this watches for room only while a write is waiting for it.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    pin::Pin,
    task::{Context, Poll, ready},
};

use mountscope_sys::{self as sys, reader::Reader};
use nix::sys::socket::{Shutdown, shutdown};
use rustix::io::{Errno, writev};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd},
    net::UnixStream,
};

pub struct ClientConnection {
    socket: Reader,
    /// A duplicate of the socket's descriptor, which tokio watches for room to write. It exists
    /// only while a write is waiting.
    waiting_for_room: Option<AsyncFd<OwnedFd>>,
}

impl ClientConnection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { socket: Reader::new(stream.into_std()?.into())?, waiting_for_room: None })
    }

    /// Another handle on the socket, which takes no descriptor of its own.
    pub fn socket(&self) -> Reader {
        self.socket.clone()
    }
}

impl AsyncRead for ClientConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientConnection {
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
                None => sys::watch(self.socket.as_fd().try_clone_to_owned()?, Interest::WRITABLE)?,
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
        Poll::Ready(Ok(shutdown(self.socket.as_fd().as_raw_fd(), Shutdown::Write)?))
    }
}
