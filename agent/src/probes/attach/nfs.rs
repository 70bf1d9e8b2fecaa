//! Attaches the NFS probes. Their tracepoints are in sunrpc, which is often a module that is loaded
//! only at the first NFS mount. So the agent keeps trying until it is there.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
};

use mountscope_abi::Family;
use nix::{
    fcntl::{AtFlags, OFlag, openat},
    sys::stat::Mode,
    unistd::{AccessFlags, faccessat},
};

use crate::{
    probes::{
        error::ProbeError,
        object::Object,
        offsets::{self, BTF_DIRECTORY, KERNEL_BTF},
    },
    sys::btf::Btf,
};

/// Each of these tracepoints has a program of the same name. The one on the end of an RPC is
/// attached first, so that no RPC begins whose end would go unseen.
const TRACEPOINTS: [&str; 6] = [
    "rpc_task_end",
    "rpc_request",
    "xprt_timer",
    "rpc_timeout_status",
    "rpc_call_rpcerror",
    "rpc_connect_status",
];

pub struct NfsTracepoints {
    /// This is held open so that looking for the module never walks a path outside sysfs.
    btf_directory: OwnedFd,
    /// How many of [`TRACEPOINTS`] have their program so far.
    attached: usize,
}

impl NfsTracepoints {
    pub fn new() -> Result<Self, ProbeError> {
        let directory = File::open(BTF_DIRECTORY)
            .map_err(|source| ProbeError::NoBtf { path: BTF_DIRECTORY, source })?;
        Ok(Self { btf_directory: directory.into(), attached: 0 })
    }

    /// Attaches the programs, or gives `false` if the kernel does not have sunrpc yet.
    pub fn attach(&mut self, object: &mut Object) -> Result<bool, ProbeError> {
        if !self.has_sunrpc() {
            return Ok(false);
        }
        let mut offsets = *object.offsets();
        if let Ok(module) = self.read_btf("sunrpc") {
            let kernel = self
                .read_btf("vmlinux")
                .map_err(|source| ProbeError::NoBtf { path: KERNEL_BTF, source })?;
            offsets = offsets::resolve(&Btf::parse(&module, Some(&Btf::parse(&kernel, None)?))?);
        }
        offsets::require(&offsets, Family::Nfs)?;
        object.set_late_offsets(offsets)?;
        // An earlier try may have failed halfway because the module was still loading. This one
        // goes on from there, so that no program is attached twice.
        while let Some(tracepoint) = TRACEPOINTS.get(self.attached) {
            object.attach_raw(tracepoint, tracepoint)?;
            self.attached += 1;
        }
        Ok(true)
    }

    /// Looks for /sys/module/sunrpc, which also exists if sunrpc is built in. Finding sunrpc's types
    /// in the kernel's BTF would prove nothing: they can be there while the module is not loaded.
    fn has_sunrpc(&self) -> bool {
        let path = "../../module/sunrpc";
        faccessat(&self.btf_directory, path, AccessFlags::F_OK, AtFlags::empty()).is_ok()
    }

    fn read_btf(&self, name: &str) -> io::Result<Vec<u8>> {
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        let mut bytes = Vec::new();
        File::from(openat(&self.btf_directory, name, flags, Mode::empty())?)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
