//! Attaches the NFS probes. Their tracepoints are in sunrpc, which is often a module that is loaded
//! only at the first NFS mount. So the agent keeps trying until it is there.

use mountscope_abi::{ABSENT, Family, Field};
use mountscope_sys::{btf::Btf, sysfs};

use crate::probes::shared::{error::ProbeError, object::Object, offsets};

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

/// Fails if the probes could not be attached even once sunrpc is loaded.
pub fn check_possible(object: &Object) -> Result<(), ProbeError> {
    let has = |field: Field| object.offsets()[field as usize] != ABSENT;
    if has(Field::ModuleBtf) || object.require(Family::Nfs).is_ok() {
        return Ok(());
    }
    Err(if has(Field::ModuleName) { ProbeError::NoModuleBtf("sunrpc") } else { ProbeError::NoNfs })
}

#[derive(Default)]
pub struct NfsTracepoints {
    /// How many of [`TRACEPOINTS`] have their program so far.
    attached: usize,
}

impl NfsTracepoints {
    /// Attaches the programs, or gives `false` if the kernel does not have sunrpc yet.
    pub fn attach(&mut self, object: &mut Object) -> Result<bool, ProbeError> {
        // This also exists if sunrpc is built in. Finding sunrpc's types in the kernel's BTF would prove
        // nothing: they can be there while the module is not loaded.
        if sysfs::file("module/sunrpc").is_err() {
            return Ok(false);
        }
        let mut offsets = *object.offsets();
        if let Ok(module) = sysfs::read("kernel/btf/sunrpc") {
            let kernel = offsets::kernel_btf()?;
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
}
