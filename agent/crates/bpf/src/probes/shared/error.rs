//! Why a probe is not running, and what would help.

use std::{error::Error, io};

use aya::{EbpfError, maps::MapError, pin::PinError, programs::ProgramError};
use mountscope_sys::btf::BtfError;

/// The kernel's internal errno for "not supported". It reaches us although libc has no words for it.
const ENOTSUPP: i32 = 524;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("there are no probes for the architecture {}", std::env::consts::ARCH)]
    Architecture,
    #[error("cannot read the kernel's BTF at {path}")]
    NoBtf { path: &'static str, source: io::Error },
    #[error("this kernel has no type information (BTF) for its module {0}")]
    NoModuleBtf(&'static str),
    #[error("this kernel has no NFS client (sunrpc), and cannot load one as a module")]
    NoNfs,
    #[error("the kernel has not loaded its NFS client, the module sunrpc, yet")]
    NoSunrpcYet,
    #[error("only root may load probes")]
    NotRoot,
    #[error("cannot use the kernel's BTF")]
    BadBtf(#[from] BtfError),
    #[error("this kernel has no {0}")]
    Missing(&'static str),
    #[error("this kernel has no function {function} with {parameters} parameters")]
    NoFunction { function: &'static str, parameters: u32 },
    #[error("this kernel was built without kprobes")]
    NoKprobes,
    #[error("this kernel does not support fentry programs on this processor (errno 524)")]
    NoFentry,
    #[error("the kernel is locked down for confidentiality, so probes may not read its memory")]
    LockedDown,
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
    #[error("this kernel cannot run the iterator over its tasks")]
    NoIterator(#[source] Box<ProbeError>),
    #[error("cannot list the kernel's tasks")]
    Iterate(#[source] io::Error),
    #[error("cannot put a kprobe on {hook}")]
    Kprobe { hook: String, source: io::Error },
    #[error("cannot keep the probe on {hook} in a bpffs")]
    Pin { hook: String, source: PinError },
}

impl ProbeError {
    /// Explains why the object could not be loaded.
    pub(super) fn of_object(error: EbpfError) -> Self {
        let is_plain_user = has_errno(&error, libc::EPERM) && !rustix::process::geteuid().is_root();
        if is_plain_user { Self::NotRoot } else { Self::Object(error.into()) }
    }

    /// Explains why a program could not be loaded for `hook`, or attached to it.
    pub(super) fn on(hook: &str) -> impl Fn(ProgramError) -> Self {
        move |source| match &source {
            // Every kernel that has BTF has this helper, and only lockdown takes it away.
            ProgramError::LoadError { verifier_log, .. }
                if ["unknown func", "cannot use helper"].iter().any(|refusal| {
                    verifier_log.to_string().contains(&format!("{refusal} bpf_probe_read"))
                }) =>
            {
                Self::LockedDown
            }
            ProgramError::SyscallError(_) if has_errno(&source, ENOTSUPP) => Self::NoFentry,
            _ => Self::Program { hook: hook.to_owned(), source: source.into() },
        }
    }

    /// What would help. It completes the sentence "To get it, ...".
    pub fn remedy(&self) -> &'static str {
        let was_denied = has_errno(self, libc::EPERM);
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
            Self::NoModuleBtf(_) => {
                "use Linux 5.11 or later, built with CONFIG_DEBUG_INFO_BTF_MODULES"
            }
            Self::NoIterator(_) => "use Linux 5.15 or later",
            Self::NoNfs => "use a kernel built with CONFIG_NFS_FS",
            Self::NoSunrpcYet => "mount an NFS filesystem: tracing then starts by itself",
            Self::NotRoot => "run as root",
            Self::NoKprobes => "use a kernel built with CONFIG_KPROBE_EVENTS",
            Self::NoFentry => {
                "use a kernel built with CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS, which arm64 has from \
                 Linux 6.4 on"
            }
            Self::LockedDown => {
                "boot with lockdown=integrity instead of lockdown=confidentiality, since a running \
                 kernel cannot be unlocked"
            }
            _ => "use a kernel listed in docs/reference/kernels.md, or report this one",
        }
    }
}

fn has_errno(error: &(dyn Error + 'static), errno: i32) -> bool {
    std::iter::successors(Some(error), |error| (*error).source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.raw_os_error() == Some(errno))
}
