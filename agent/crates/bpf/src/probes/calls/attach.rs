//! Attaches the probes that trace mount calls and time their phases.
//!
//! Calls can be traced from the raw tracepoints of all syscalls, which work on every kernel that we
//! support, or by probes on the functions of the mount syscalls, which not every host allows.

use crate::probes::shared::{
    arch::Architecture, attachment::Attachment, error::ProbeError, functions::Functions,
    object::Object,
};

/// What the probes report besides the call itself, when a call has attached a mount.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Describe {
    Nothing,
    /// The newest mount of the home namespace. The `fanotify` source needs that if it gets no sightings.
    NewestMount,
}

/// The kernel function of each traced syscall, without the architecture's prefix. Not every kernel
/// has all of them.
const SYSCALLS: [&str; 13] = [
    "mount",
    "umount",
    "oldumount",
    "pivot_root",
    "fsopen",
    "fsconfig",
    "fsmount",
    "fspick",
    "move_mount",
    "open_tree",
    "open_tree_attr",
    "mount_setattr",
    "unshare",
];
const WITHOUT_PATHS: [&str; 4] = ["fsopen", "fsconfig", "fsmount", "unshare"];

/// For each phase but teardown: the kernel function that it times, and the programs for the exit
/// and the entry of that function, in the order in which they are attached.
const PHASES: [(&str, [&str; 2]); 3] = [
    ("rwsem_down_write_slowpath", ["lock_wait_end", "lock_wait_begin"]),
    ("vfs_get_tree", ["fs_setup_end", "fs_setup_begin"]),
    ("synchronize_rcu_expedited", ["rcu_wait_end", "rcu_wait_begin"]),
];

/// Traces calls from the tracepoints, which run for every syscall on the host.
pub fn by_tracepoints(object: &mut Object, describe: Describe) -> Result<(), ProbeError> {
    // The probes on exits are attached first, so that no call begins whose end would go unseen.
    object.attach_raw("thread_exit", "sched_process_exit")?;
    let exit = match describe {
        Describe::Nothing => "sys_exit",
        Describe::NewestMount => "sys_exit_describing",
    };
    object.attach_raw(exit, "sys_exit")?;
    object.attach_raw("sys_enter", "sys_enter")?;
    object.attach_raw("namespace_fork", "sched_process_fork")
}

/// Traces calls from their own functions, which costs other syscalls nothing. If one of the probes
/// cannot be attached, the others are detached again.
pub fn by_functions(
    object: &mut Object,
    functions: &Functions,
    describe: Describe,
) -> Result<Vec<Attachment>, ProbeError> {
    let mut attachments = Vec::new();
    let mut attach = |probe, function: &str| {
        object.attach_to_function(probe, function, functions).map(|new| attachments.extend(new))
    };
    attach("teardown_end", "__cleanup_mnt")?;
    attach("teardown_begin", "__cleanup_mnt")?;
    for (abi, prefix) in Architecture::current()?.prefixes.iter().enumerate() {
        for syscall in SYSCALLS {
            let function = format!("{prefix}{syscall}");
            // A syscall that this kernel lacks is passed over. The native mount is always tried, so
            // that a kernel with other names for these functions gives an error instead of tracing nothing.
            if functions.parameters(&function).is_none() && (abi, syscall) != (0, "mount") {
                continue;
            }
            let exit = match syscall {
                "mount" | "move_mount" if describe == Describe::NewestMount => {
                    "call_exit_describing"
                }
                "mount" => "call_exit_of_mount",
                _ => "call_exit",
            };
            attach(exit, &function)?;
            let has_paths = !WITHOUT_PATHS.contains(&syscall);
            attach(if has_paths { "call_enter_with_paths" } else { "call_enter" }, &function)?;
        }
    }
    object.attach_raw("namespace_fork", "sched_process_fork")?;
    object.attach_raw("thread_exit", "sched_process_exit")?;
    Ok(attachments)
}

/// Times the phases of calls. Teardown is timed by the probes of [`by_functions`].
pub fn phases(object: &mut Object, functions: &Functions) -> Result<Vec<Attachment>, ProbeError> {
    let mut attachments = Vec::new();
    for (function, probes) in PHASES {
        for probe in probes {
            attachments.extend(object.attach_to_function(probe, function, functions)?);
        }
    }
    Ok(attachments)
}
