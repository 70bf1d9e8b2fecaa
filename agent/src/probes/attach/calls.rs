//! Attaches the probes that trace mount calls and time their phases.
//!
//! Calls can be traced from the raw tracepoints of all syscalls, which work on every kernel that we
//! support, or by fentry programs on the functions of the mount syscalls, which not every host
//! allows. In both cases, `describe` asks that a call which attaches a mount also report the newest
//! mount of the home namespace. The `fanotify` source needs that if `fsnotify` cannot be probed.

use crate::probes::{
    arch::Architecture,
    error::ProbeError,
    functions::Functions,
    object::{Attachment, Object},
};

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
pub fn by_tracepoints(object: &mut Object, describe: bool) -> Result<(), ProbeError> {
    // The probes on exits are attached first, so that no call begins whose end would go unseen.
    object.attach_raw("thread_exit", "sched_process_exit")?;
    object.attach_raw(if describe { "sys_exit_describing" } else { "sys_exit" }, "sys_exit")?;
    if object.attach_raw("sys_enter_with_paths", "sys_enter").inspect_err(explain).is_err() {
        object.attach_raw("sys_enter", "sys_enter")?;
    }
    object.attach_raw("namespace_fork", "sched_process_fork")
}

/// Traces calls by fentry programs, which cost other syscalls nothing. If one of those programs
/// cannot be attached, the others are detached again.
pub fn by_fentry(
    object: &mut Object,
    functions: &Functions,
    describe: bool,
) -> Result<Vec<Attachment>, ProbeError> {
    let teardown = ["teardown_end", "teardown_begin"].map(|program| (program, "__cleanup_mnt"));
    let mut attachments = teardown
        .into_iter()
        .map(|(program, function)| object.attach_to_function(program, function, functions))
        .collect::<Result<Vec<_>, _>>()?;

    let mut can_resolve = true;
    let prefixes = Architecture::current()?.prefixes;
    let names =
        prefixes.iter().flat_map(|prefix| SYSCALLS.map(|syscall| format!("{prefix}{syscall}")));
    // A syscall that this kernel lacks is passed over. The first, mount itself, is always tried, so
    // that a kernel with other names for these functions gives an error instead of tracing nothing.
    for (_, name) in names
        .enumerate()
        .filter(|(index, name)| *index == 0 || functions.parameters(name).is_some())
    {
        let exit = match name.strip_prefix(prefixes[0]) {
            _ if describe && name.ends_with("_mount") => "call_exit_describing",
            Some("mount") => "call_exit_of_mount",
            _ => "call_exit",
        };
        attachments.push(object.attach_to_function(exit, &name, functions)?);
        // To keep the start quick, the relative paths of 32-bit x86 callers are not resolved.
        let has_paths =
            name.starts_with(prefixes[0]) && !WITHOUT_PATHS.iter().any(|it| name.ends_with(it));
        let mut attach = |program| object.attach_to_function(program, &name, functions);
        let with_paths = (has_paths && can_resolve).then(|| attach("call_enter_with_paths"));
        can_resolve &= !matches!(with_paths, Some(Err(_)));
        let with_paths = with_paths.and_then(|attached| attached.inspect_err(explain).ok());
        attachments.push(with_paths.map_or_else(|| attach("call_enter"), Ok)?);
    }
    object.attach_raw("namespace_fork", "sched_process_fork")?;
    object.attach_raw("thread_exit", "sched_process_exit")?;
    Ok(attachments)
}

fn explain(error: &ProbeError) {
    let reason = crate::errors::one_line(error);
    tracing::info!(
        "paths such as /proc/self/fd/7 are not resolved, which needs Linux 5.17: {reason}"
    );
}

/// Times the phases of calls. Teardown is timed by the programs of [`by_fentry`].
pub fn phases(object: &mut Object, functions: &Functions) -> Result<(), ProbeError> {
    for (function, programs) in PHASES {
        for program in programs {
            let attachment = object.attach_to_function(program, function, functions)?;
            object.keep(attachment);
        }
    }
    Ok(())
}
