//! The probes that watch mount helpers, such as `mount.nfs`, start and exit, and watch who waits for them.

mod decode;

use mountscope_abi::Family;

pub(super) use self::decode::decode;
pub use self::decode::{HelperExit, HelperReport, Wait};
use super::{Functions, OptionalKind, ProbeError, Probes, shared::arch::Architecture};

pub(super) struct Helpers;

impl OptionalKind for Helpers {
    fn feature(&self) -> &'static str {
        "helpers"
    }

    /// With `functions`, probes on the syscalls see each wait end. Without, the program that traces calls
    /// on `sys_exit` does that too.
    fn attach(
        &mut self,
        probes: &mut Probes,
        functions: Option<&Functions>,
    ) -> Result<(), ProbeError> {
        let object = &mut probes.object;
        object.require(Family::Helpers)?;
        let mut attachments = Vec::new();
        if let Some(functions) = functions {
            let names = Architecture::current()?.prefixes.iter().flat_map(|prefix| {
                ["sys_wait4", "sys_waitid", "sys_waitpid", "compat_sys_wait4", "compat_sys_waitid"]
                    .map(|name| prefix.replace("sys_", name))
            });
            for name in names.filter(|name| functions.parameters(name).is_some()) {
                attachments.extend(object.attach_to_function("wait_exit", &name, functions)?);
            }
        }
        object.attach_raw("wait_begin", "sched_process_wait")?;
        object.attach_raw("helper_exit", "sched_process_exit")?;
        object.attach_raw("helper_exec", "sched_process_exec")?;
        probes.attachments.extend(attachments);
        Ok(())
    }
}
