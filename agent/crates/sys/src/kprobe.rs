//! Attaches programs to kprobes and to return probes, which are defined through tracefs.
//!
//! aya defines them through perf instead. A return probe that is made in that way can follow only about
//! as many calls at once as there are CPUs, so a few hung mounts would blind it. tracefs lets us choose
//! that number, and says how many returns were missed.
//!
//! A definition does nothing until a program is attached to it. Its name follows from what it is, so
//! daemons share their definitions, and those of a daemon that was killed are taken over by the next.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    fs::{Mode, OFlags, openat},
    io::Errno,
};

use super::{mount_api, sysfs};

const GROUP: &str = "mountscope";
const PERF_TYPE_TRACEPOINT: u32 = 2;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
/// Another daemon that exits removes the definitions that are not in use, perhaps just as we want one.
const ATTEMPTS: usize = 3;

nix::ioctl_write_int!(set_program, b'$', 8);

/// The first version of `struct perf_event_attr`.
#[derive(Default)]
#[repr(C)]
struct EventAttributes {
    kind: u32,
    size: u32,
    config: u64,
    unused: [u64; 6],
}

#[derive(Clone, Copy)]
pub enum Point {
    Entry,
    /// The function's return. The kernel can follow `instances` calls of it at once.
    Return {
        instances: u32,
    },
}

/// The root directory of tracefs.
pub struct Tracefs(OwnedFd);

impl Tracefs {
    /// Uses the host's mount if there is one, and otherwise a mount that is attached nowhere.
    pub fn open() -> io::Result<Arc<Self>> {
        let root = match sysfs::file("kernel/tracing/kprobe_events") {
            Ok(_) => sysfs::file("kernel/tracing")?.into(),
            Err(_) => mount_api::detached("tracefs", None)?,
        };
        Ok(Arc::new(Self(root)))
    }

    fn file(&self, path: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn read(&self, path: &str) -> io::Result<String> {
        io::read_to_string(self.file(path, OFlags::RDONLY)?)
    }

    fn command(&self, line: &str) -> io::Result<()> {
        self.file("kprobe_events", OFlags::WRONLY | OFlags::APPEND)?.write_all(line.as_bytes())
    }

    /// How often the kernel has missed each probe since it was defined, by the probe's name.
    pub fn misses(&self) -> io::Result<Vec<(String, u64)>> {
        let parse = |line: &str| {
            let mut columns = line.split_whitespace();
            Some((columns.next()?.to_owned(), columns.nth(1)?.parse().ok()?))
        };
        Ok(self.read("kprobe_profile")?.lines().filter_map(parse).collect())
    }
}

/// A program on a kprobe. Dropping this detaches it.
pub struct Kprobe {
    /// This comes first so that it is closed first, since a definition in use cannot be removed.
    _event: OwnedFd,
    definition: Definition,
}

struct Definition {
    tracefs: Arc<Tracefs>,
    name: String,
}

impl Drop for Definition {
    fn drop(&mut self) {
        // The kernel refuses this while another program is attached, whose owner will then do it.
        let _ = self.tracefs.command(&format!("-:{GROUP}/{}\n", self.name));
    }
}

impl Kprobe {
    pub fn attach(
        tracefs: &Arc<Tracefs>,
        program: BorrowedFd<'_>,
        function: &str,
        point: Point,
    ) -> io::Result<Self> {
        let kind = match point {
            Point::Entry => "p".to_owned(),
            Point::Return { instances } => format!("r{instances}"),
        };
        let name = format!("{GROUP}_{kind}_{function}");
        let definition = Definition { tracefs: tracefs.clone(), name };
        let attempt = || {
            match tracefs.command(&format!("{kind}:{GROUP}/{} {function}\n", definition.name)) {
                Err(error) if Errno::from_io_error(&error) != Some(Errno::EXIST) => {
                    return Err(error);
                }
                _ => {}
            }
            let id = tracefs.read(&format!("events/{GROUP}/{}/id", definition.name))?;
            open_event(id.trim().parse().map_err(io::Error::other)?, program)
        };
        let event = (1..ATTEMPTS).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)?;
        Ok(Self { _event: event, definition })
    }

    /// The probe's name in [`Tracefs::misses`].
    pub fn name(&self) -> &str {
        &self.definition.name
    }

    pub fn tracefs(&self) -> &Tracefs {
        &self.definition.tracefs
    }
}

/// Turns a probe on, with a program. That runs on every CPU, although the event is opened for the first.
fn open_event(id: u64, program: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let attributes = EventAttributes {
        kind: PERF_TYPE_TRACEPOINT,
        size: size_of::<EventAttributes>() as u32,
        config: id,
        ..EventAttributes::default()
    };
    // SAFETY: the kernel reads as much of `attributes` as their `size` says.
    let event = super::own(unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            -1,
            0,
            -1,
            PERF_FLAG_FD_CLOEXEC,
        )
    })?;
    // SAFETY: this request takes a descriptor as a number, and touches no memory of ours.
    unsafe { set_program(event.as_raw_fd(), program.as_raw_fd() as _) }?;
    Ok(event)
}
