//! Attaches the probes of the `hooks` source, which sit inside the kernel's own mount code.
//!
//! Those functions are private to the kernel, and change between its versions. So nothing is
//! attached unless each one exists, and has the number of parameters that its program expects.

use mountscope_abi::Family;

use crate::probes::{
    attachment::{self, Attachment},
    error::ProbeError,
    functions::Functions,
    object::Object,
};

/// Each program, the kernel function that it goes on, and how many parameters that must have.
const HOOKS: [(&str, &str, u32); 10] = [
    ("show_mountinfo", "show_mountinfo", 2),
    ("commit_tree", "commit_tree", 1),
    ("attach_recursive_mnt", "attach_recursive_mnt", 4),
    ("mnt_change_mountpoint", "mnt_change_mountpoint", 3),
    ("leave_group", "change_mnt_propagation", 2),
    ("change_mnt_propagation", "change_mnt_propagation", 2),
    ("chroot_fs_refs", "chroot_fs_refs", 2),
    ("reconfigure_super", "reconfigure_super", 1),
    ("dentry_moved", "__d_move", 3),
    ("dentry_deleted", "d_delete", 1),
];

/// The hooks stay attached until this is dropped.
#[derive(Default)]
pub struct AttachedHooks(Vec<Attachment>);

impl AttachedHooks {
    /// A count that grows whenever the kernel skips a hook. Each time, a change may have gone unreported.
    pub fn misses(&self) -> u64 {
        attachment::misses(&self.0)
    }
}

/// Attaches every hook, or none. `left_out` names a kernel function to leave without its hook, so
/// that a test can show that the daemon notices the changes which it then misses.
pub fn all(
    object: &mut Object,
    functions: &Functions,
    left_out: Option<&str>,
) -> Result<AttachedHooks, ProbeError> {
    object.require(Family::Mounts)?;
    object.require(Family::Hooks)?;
    HOOKS
        .iter()
        .try_for_each(|(_, function, parameters)| functions.require(function, *parameters))?;
    let mut attachments = Vec::new();
    for (probe, function, _) in HOOKS.into_iter().filter(|(_, it, _)| left_out != Some(*it)) {
        attachments.extend(object.attach_to_function(probe, function, functions)?);
    }
    Ok(AttachedHooks(attachments))
}
