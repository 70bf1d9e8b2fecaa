//! Why a probe is not running, and what would help.

use std::{error::Error, io};

use aya::{EbpfError, maps::MapError, programs::ProgramError};

use crate::sys::btf::BtfError;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("there are no probes for the architecture {}", std::env::consts::ARCH)]
    Architecture,
    #[error("cannot read the kernel's BTF at {path}")]
    NoBtf { path: &'static str, source: io::Error },
    #[error("cannot use the kernel's BTF")]
    BadBtf(#[from] BtfError),
    #[error("this kernel has no {0}")]
    Missing(&'static str),
    #[error("this kernel has no function {function} with {parameters} parameters")]
    NoFunction { function: &'static str, parameters: u32 },
    #[error("cannot load the probes")]
    Object(#[source] Box<EbpfError>),
    #[error("cannot use a map of the probes")]
    Map(#[from] MapError),
    #[error("cannot map the memory that is shared with the probes")]
    Shared(#[source] nix::Error),
    #[error("the probe object has no usable {0}")]
    NotInObject(&'static str),
    /// If the verifier refused the program, `source` holds its log.
    #[error("cannot run a probe on {hook}")]
    Program { hook: String, source: Box<ProgramError> },
}

impl ProbeError {
    /// What would help. It completes the sentence "To get it, ...".
    pub fn remedy(&self) -> &'static str {
        let is_denied = |error: &(dyn Error + 'static)| {
            error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.raw_os_error() == Some(libc::EPERM))
        };
        let mut causes = std::iter::successors(Some(self as &dyn Error), |error| (*error).source());
        let was_denied = causes.any(is_denied);
        match self {
            _ if was_denied && rustix::process::geteuid().is_root() => {
                "give the daemon all of root's capabilities, as a privileged container does, on a host \
                 whose policy allows this kind of BPF program"
            }
            _ if was_denied => "run as root",
            Self::Architecture => "run on x86-64 or arm64",
            Self::NoBtf { .. } => {
                "mount sysfs on /sys, and use a kernel built with CONFIG_DEBUG_INFO_BTF"
            }
            _ => "use a kernel listed in docs/kernels.md, or report this one",
        }
    }
}
