//! A drain is a small process that discards what is written to a program's output after that program has
//! exited. A server that a helper leaves running inherits the output, and would otherwise block, or die
//! of SIGPIPE, for want of a reader.
//!
//! It is started before the program, since a worker that is killed could not hand the pipe over. It
//! belongs to no worker and no daemon, and exits when the last writer has closed the pipe.

use std::{
    ffi::CStr,
    io::{self, PipeReader, PipeWriter},
    process::Stdio,
};

use mountscope_sys::{process, procfs::Procfs};
use nix::sys::{prctl, signal::SigSet};
use rustix::fs::{OFlags, fcntl_setfl};

/// It differs from the daemon's name, so that `pkill mountscope` costs no server its reader.
const NAME: &CStr = c"helper-drain";

/// Keeps a drain from reading. The drain begins when this is dropped, or its owner dies.
pub struct Hold {
    _writer: PipeWriter,
}

/// Starts a drain for `output`. The caller must be a worker.
pub fn start(output: &PipeReader) -> io::Result<Hold> {
    let (released, writer) = io::pipe()?;
    let mut command = process::own_program(&Procfs::in_working_directory()?);
    // The drain prints nothing, so its stdout carries the pipe whose end releases it.
    command.arg("drain").stdin(output.try_clone()?).stdout(released).stderr(Stdio::null());
    process::spawn_detached(&mut command)?;
    Ok(Hold { _writer: writer })
}

/// The drain's side.
pub fn serve() -> io::Result<()> {
    // At shutdown every process gets SIGTERM, and a server may still print while it saves its data.
    SigSet::all().thread_block()?;
    prctl::set_name(NAME)?;
    rustix::io::retry_on_intr(|| rustix::io::read(io::stdout(), &mut [0]))?;
    // The mounts of the daemon's container must not be kept alive for as long as a server runs. By now
    // the parent is the daemon or init. A failure to follow it is no reason to stop reading.
    let _ = Procfs::in_working_directory().and_then(|procfs| process::follow_parent(&procfs));
    let _ = std::env::set_current_dir("/");
    // The worker has read from the same open file without blocking.
    fcntl_setfl(io::stdin(), OFlags::empty())?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
