//! Lets only one worker at a time wait for a filesystem, whichever daemon or command has started it.

use std::{
    io,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    thread,
    time::Duration,
};

use mountscope_model::table::Dev;
use mountscope_sys::{clock, procfs::Procfs};

use crate::{jobs::channel::Channel, markers, protocol::ProgressMessage};

/// How often a health check looks whether an earlier one, of another process, has ended.
const LOCK_CHECK_PERIOD: Duration = Duration::from_millis(50);
/// A healthy filesystem answers at once, so these short pauses come first.
const QUICK_PAUSES_US: [u64; 8] = [50, 100, 200, 400, 800, 1600, 3200, 6400];

/// The worker that has the lock is waiting for the filesystem's answer, and may do so for ever.
pub struct HolderWaits;

/// Waits until no worker of any process is checking this filesystem, and gives the lock that keeps the
/// others out. A check that is stuck may be impossible to kill, so a second one would be stuck for good too.
///
/// The lock is the name of an abstract socket, which needs no file and ends with its process. Any user
/// can take such a name, so it is honoured only while a worker of ours shows the marker for it.
pub fn lock_filesystem(
    dev: Dev,
    procfs: &Procfs,
    channel: &Channel,
) -> Result<Option<(UnixDatagram, OwnedFd)>, HolderWaits> {
    let text = markers::checking(dev);
    let Ok(name) = SocketAddr::from_abstract_name(format!("mountscope {text}")) else {
        return Ok(None);
    };
    let is_checking =
        |pid: &u32| markers::of(procfs, *pid).iter().any(|marker| marker == text.as_bytes());
    let mut holder = None;
    let mut misses = 0;
    let mut quick_pauses = QUICK_PAUSES_US.into_iter().map(Duration::from_micros);
    while misses < 3 {
        match UnixDatagram::bind_addr(&name) {
            Ok(lock) => return Ok(markers::create(text.as_bytes()).map(|marker| (lock, marker))),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(_) => return Ok(None),
        }
        if let Some(pause) = quick_pauses.next() {
            thread::sleep(pause);
            continue;
        }
        holder = holder
            .filter(is_checking)
            .or_else(|| markers::workers(procfs).into_iter().find(is_checking));
        misses = if holder.is_some() { 0 } else { misses + 1 };
        // The other's wait is as good as ours, so the process that started us is told of it.
        let asking =
            holder.and_then(|worker| Some((worker, markers::asking_since(procfs, worker)?)));
        if let Some((worker, since)) = asking {
            channel.report_progress(ProgressMessage::Asking { worker, since });
            return Err(HolderWaits);
        }
        thread::sleep(LOCK_CHECK_PERIOD);
    }
    Ok(None)
}

/// As [`lock_filesystem`], but it also outlasts a holder that waits.
pub fn await_lock(dev: Dev, procfs: &Procfs, channel: &Channel) -> Option<(UnixDatagram, OwnedFd)> {
    loop {
        match lock_filesystem(dev, procfs, channel) {
            Ok(lock) => return lock,
            Err(HolderWaits) => thread::sleep(4 * LOCK_CHECK_PERIOD),
        }
    }
}

/// Tells the daemon, and other workers while the result is held, that a filesystem is being waited for.
pub fn mark_waiting(procfs: &Procfs, channel: &Channel) -> Option<OwnedFd> {
    let since = clock::monotonic();
    let marker = markers::create(markers::asking(since).as_bytes());
    if let Some(worker) = procfs.own_pid() {
        channel.report_progress(ProgressMessage::Asking { worker, since });
    }
    marker
}
