//! Attaches the probes on processes: on mount helpers, and on the descendants of the agent.

use mountscope_abi::Family;

use crate::probes::{
    arch::Architecture, attachment::Attachment, error::ProbeError, functions::Functions,
    object::Object,
};

/// Watches mount helpers start and exit, and watches who waits for them.
///
/// With `functions`, probes on the syscalls see each wait end. Without, that is left to the program on
/// `sys_exit`, so calls must then be traced by tracepoints.
pub fn helpers(
    object: &mut Object,
    functions: Option<&Functions>,
) -> Result<Vec<Attachment>, ProbeError> {
    object.require(Family::Children)?;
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
    Ok(attachments)
}

/// Marks this process, and all that descend from it from now on, as followed.
pub fn descendants(object: &mut Object) -> Result<(), ProbeError> {
    object.attach_raw("follow_free", "sched_process_free")?;
    object.attach_raw("follow_fork", "sched_process_fork")?;
    object.run("follow_caller", &[])
}
