//! Puts a program on a kernel function, through fentry and fexit or through kprobes.

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, Weak},
};

use aya::{
    Ebpf,
    programs::{Program, ProgramError, links::FdLink},
};
use mountscope_sys::{
    background_close, bpf,
    kprobe::{Kprobe, Point, Tracefs},
    mount_api, sysfs,
};
use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};

use super::{error::ProbeError, functions::Functions};

/// A way to attach a program to a kernel function.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Mechanism {
    /// fentry and fexit, which are the cheapest, and which not every kernel or host has.
    Fentry,
    Kprobe,
}

/// A program on the entry or the exit of a kernel function. Dropping this detaches it.
pub enum Attachment {
    Fentry { program: OwnedFd, _link: Link },
    Kprobe(Kprobe),
}

/// What keeps an fentry program attached.
///
/// The kernel takes a tenth of a second to detach each one. If its last reference is a descriptor, the
/// process that closes it waits for that, which makes an exit take seconds. If it is a file in a bpffs, a
/// thread of the kernel does the waiting. Our bpffs is attached nowhere, so it goes when we do.
pub enum Link {
    Pinned { directory: Weak<OwnedFd>, name: String },
    Open { _link: FdLink },
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Self::Pinned { directory, name } = self
            && let Some(directory) = directory.upgrade()
        {
            let _ = unlinkat(&*directory, &**name, AtFlags::empty());
        }
    }
}

/// A count that grows whenever the kernel skips one of these programs. It skips an fentry program that is
/// running on that CPU already, and a return probe that is following as many calls as it can.
pub fn misses(attachments: &[Attachment]) -> u64 {
    let mut by_name = None;
    let mut of = |attachment: &Attachment| match attachment {
        Attachment::Fentry { program, .. } => bpf::recursion_misses(program.as_fd()).ok(),
        Attachment::Kprobe(probe) => {
            let all = by_name.get_or_insert_with(|| probe.tracefs().misses().unwrap_or_default());
            all.iter().find(|(name, _)| name == probe.name()).map(|(_, count)| *count)
        }
    };
    attachments.iter().filter_map(&mut of).sum()
}

pub struct Attacher {
    /// How many calls each return probe can follow at once.
    instances: u32,
    tracefs: Option<Arc<Tracefs>>,
    bpffs: Option<Arc<OwnedFd>>,
    pins: usize,
}

impl Drop for Attacher {
    /// Some builds of Linux 6.1 make whoever closes a bpffs wait for its links after all.
    fn drop(&mut self) {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        if let Some(Ok(root)) =
            self.bpffs.take().map(|bpffs| openat(&*bpffs, ".", flags, Mode::empty()))
        {
            let _ = background_close::close(root);
        }
    }
}

impl Attacher {
    pub fn new(instances: u32) -> Self {
        Self { instances, tracefs: None, bpffs: None, pins: 0 }
    }

    /// Attaches the probe `name` of `ebpf/probes`, which has programs for each mechanism.
    pub fn attach(
        &mut self,
        ebpf: &mut Ebpf,
        name: &'static str,
        function: &str,
        functions: &Functions,
    ) -> Result<Vec<Attachment>, ProbeError> {
        // A return probe may have a kprobe that saves the arguments for it, and that must come first.
        let kinds = match functions.mechanism {
            Mechanism::Fentry => ["fentry", "fexit"],
            Mechanism::Kprobe => ["kprobe", "kretprobe"],
        };
        let mut attachments = Vec::new();
        for kind in kinds {
            if let Some(program) = ebpf.program_mut(&format!("{name}_{kind}")) {
                attachments.push(match functions.mechanism {
                    Mechanism::Fentry => self.by_fentry(program, function, functions),
                    Mechanism::Kprobe => self.by_kprobe(program, function),
                }?);
            }
        }
        if attachments.is_empty() { Err(ProbeError::NotInObject(name)) } else { Ok(attachments) }
    }

    /// The kernel loads such a program for one function only, so each call loads a new copy.
    fn by_fentry(
        &mut self,
        program: &mut Program,
        function: &str,
        functions: &Functions,
    ) -> Result<Attachment, ProbeError> {
        macro_rules! attach {
            ($program:ident) => {{
                let attached = (|| {
                    $program.load(function, functions.ids())?;
                    let link = $program.attach()?;
                    Ok((
                        $program.fd()?.as_fd().try_clone_to_owned()?,
                        $program.take_link(link)?.into(),
                    ))
                })();
                let _ = $program.unload();
                attached
            }};
        }
        let attached: Result<(OwnedFd, FdLink), ProgramError> = match program {
            Program::FEntry(program) => attach!(program),
            Program::FExit(program) => attach!(program),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        let (program, link) = attached.map_err(ProbeError::on(function))?;
        Ok(Attachment::Fentry { program, _link: self.pin(link, function)? })
    }

    fn pin(&mut self, link: FdLink, function: &str) -> Result<Link, ProbeError> {
        if self.pins == 0 {
            let bpffs = mount_api::detached("bpf", None).ok().map(Arc::new);
            // A link is lost if pinning it fails, so the path is tried beforehand.
            self.bpffs = bpffs.filter(|bpffs| std::fs::exists(path_in(bpffs, "")).unwrap_or(false));
        }
        self.pins += 1;
        let Some(directory) = self.bpffs.clone() else { return Ok(Link::Open { _link: link }) };
        let name = self.pins.to_string();
        link.pin(path_in(&directory, &name))
            .map_err(|source| ProbeError::Pin { hook: function.to_owned(), source })?;
        Ok(Link::Pinned { directory: Arc::downgrade(&directory), name })
    }

    fn by_kprobe(
        &mut self,
        program: &mut Program,
        function: &str,
    ) -> Result<Attachment, ProbeError> {
        if sysfs::file("bus/event_source/devices/kprobe").is_err() {
            return Err(ProbeError::NoKprobes);
        }
        let failed = |source| ProbeError::Kprobe { hook: function.to_owned(), source };
        let tracefs = match &self.tracefs {
            Some(tracefs) => tracefs,
            None => self.tracefs.insert(Tracefs::open().map_err(failed)?),
        };
        let Program::KProbe(program) = program else {
            return Err(ProbeError::on(function)(ProgramError::UnexpectedProgramType));
        };
        if program.fd().is_err() {
            program.load().map_err(ProbeError::on(function))?;
        }
        let point = match program.kind() {
            aya::programs::ProbeKind::Entry => Point::Entry,
            aya::programs::ProbeKind::Return => Point::Return { instances: self.instances },
        };
        let program = program.fd().map_err(ProbeError::on(function))?.as_fd();
        Kprobe::attach(tracefs, program, function, point).map(Attachment::Kprobe).map_err(failed)
    }
}

fn path_in(directory: &OwnedFd, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd())
}
