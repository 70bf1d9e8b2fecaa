//! Asks mounted filesystems for a sign of life, and for their free space.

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

use rustix::{fs, io::Errno};

use super::{channel::Channel, errors::cannot, places};
use crate::{
    sys::{clock, procfs::Procfs},
    table::Dev,
    worker::{
        findings::{Place, Resource, Space, Usage},
        protocol::{JobError, Note, Probe},
        signs,
    },
};

/// How often a probe looks whether an earlier one, of another process, has ended.
const TURN_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// Calls `statfs`, which a server must answer.
pub fn probe(job: &Probe, procfs: &Procfs, channel: &Channel) -> Result<Space, JobError> {
    let target = &job.place.target;
    let _turn = await_turn(job.dev, procfs, channel);
    let handle = places::open_clone(&job.place, job.may_hold)
        .map_err(cannot(format_args!("clone {target}")))?;
    let since = clock::monotonic();
    let _sign = signs::hold_up(signs::asking(since).as_bytes());
    if let Some(worker) = procfs.own_pid() {
        channel.note(Note::Asking { worker, since });
    }
    space(&handle).map_err(cannot(format_args!("get an answer from the filesystem on {target}")))
}

/// Calls `statfs` on filesystems that cannot hang.
pub fn measure(places: &[Place]) -> Vec<Result<Space, JobError>> {
    let measure = |place: &Place| {
        let space = places::open(place).and_then(|handle| space(&handle));
        space.map_err(cannot(format_args!("look at {}", place.target)))
    };
    places.iter().map(measure).collect()
}

fn space(handle: &OwnedFd) -> Result<Space, Errno> {
    let found = fs::fstatfs(handle)?;
    let blocks = (found.f_blocks != 0 && found.f_bavail == 0).then_some(Resource::Blocks);
    let files = (found.f_files != 0 && found.f_ffree == 0).then_some(Resource::Files);
    let usage = |unit: u64, total: u64, free: u64, available: u64| Usage {
        total: total.saturating_mul(unit),
        used: total.saturating_sub(free).saturating_mul(unit),
        available: available.saturating_mul(unit),
    };
    Ok(Space {
        out_of: blocks.or(files),
        is_blank: found.f_namelen == 0 && found.f_blocks == 0,
        bytes: usage(found.f_frsize.unsigned_abs(), found.f_blocks, found.f_bfree, found.f_bavail),
        inodes: usage(1, found.f_files, found.f_ffree, found.f_ffree),
    })
}

/// Waits until no worker of any process is probing this filesystem, and gives what keeps the others
/// out. A probe that is stuck may be impossible to kill, so a second one would be stuck for good too.
///
/// The lock is the name of an abstract socket, which needs no file and ends with its process. Any user
/// can take such a name, so it is honoured only while a worker of ours shows the sign for it.
fn await_turn(dev: Dev, procfs: &Procfs, channel: &Channel) -> Option<(UnixDatagram, OwnedFd)> {
    let text = signs::probing(dev);
    let name = SocketAddr::from_abstract_name(format!("mountscope {text}")).ok()?;
    let is_probing = |pid: &u32| signs::of(procfs, *pid).iter().any(|it| it == text.as_bytes());
    let (mut holder, mut told, mut misses) = (None, None, 0);
    while misses < 3 {
        match UnixDatagram::bind_addr(&name) {
            Ok(lock) => return Some((lock, signs::hold_up(text.as_bytes())?)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(_) => return None,
        }
        holder = holder
            .filter(is_probing)
            .or_else(|| signs::workers(procfs).into_iter().find(is_probing));
        misses = if holder.is_some() { 0 } else { misses + 1 };
        // The other's wait is as good as ours, so our asker is told of it.
        let asking = holder.and_then(|worker| Some((worker, signs::asking_since(procfs, worker)?)));
        if let Some((worker, since)) = asking.filter(|_| asking != told) {
            channel.note(Note::Asking { worker, since });
            told = asking;
        }
        thread::sleep(TURN_CHECK_PERIOD);
    }
    None
}
