//! Programs on the entry and exit of kernel functions. Needs BTF, and a host that allows fentry.

use std::os::fd::{AsFd, OwnedFd};

use aya::programs::{Program, ProgramError, links::FdLink};

use super::{ProbeError, Probes};
use crate::sys::{self, btf::Btf};

/// A program on a function, until this is dropped.
pub struct Attachment {
    _link: FdLink,
    program: OwnedFd,
}

/// How often the kernel has skipped these programs.
pub fn misses(attachments: &[Attachment]) -> u64 {
    attachments
        .iter()
        .filter_map(|attachment| sys::bpf::recursion_misses(attachment.program.as_fd()).ok())
        .sum()
}

/// The kernel's functions. This is large, so it is kept only while programs are being attached.
pub struct Functions {
    /// How many parameters each has.
    parameters: foldhash::HashMap<Box<[u8]>, u32>,
    ids: aya::Btf,
}

impl Functions {
    pub(super) fn new(data: &[u8], btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let ids = aya::Btf::parse(data, aya::Endianness::default())
            .map_err(|error| ProbeError::Object(Box::new(error.into())))?;
        Ok(Self {
            parameters: btf.functions().map(|(name, count)| (name.into(), count)).collect(),
            ids,
        })
    }

    /// `None` if the kernel has no such function, or the compiler inlined it everywhere.
    pub(super) fn parameters(&self, function: &str) -> Option<u32> {
        self.parameters.get(function.as_bytes()).copied()
    }
}

impl Probes {
    /// A program is loaded for one function only, so each use loads it anew.
    pub(super) fn attach_to_function(
        &mut self,
        name: &'static str,
        function: &str,
        functions: &Functions,
    ) -> Result<Attachment, ProbeError> {
        macro_rules! attach {
            ($program:ident) => {{
                let attached = (|| {
                    $program.load(function, &functions.ids)?;
                    let link = $program.attach()?;
                    Ok(Attachment {
                        program: $program.fd()?.as_fd().try_clone_to_owned()?,
                        _link: $program.take_link(link)?.into(),
                    })
                })();
                let _ = $program.unload();
                attached
            }};
        }
        let attached: Result<Attachment, ProgramError> = match self.ebpf.program_mut(name) {
            Some(Program::FEntry(program)) => attach!(program),
            Some(Program::FExit(program)) => attach!(program),
            _ => return Err(ProbeError::NotInObject(name)),
        };
        attached.map_err(super::programs::failed_on(function))
    }
}
