//! The probes of the `hooks` source, which sit inside the kernel's own mount code.
//!
//! Those functions are private to the kernel, and change between its versions. So nothing is
//! attached unless each one exists, and has the number of parameters that its program expects.

use mountscope_abi::Family;
use mountscope_sys::clock::Now;

use super::{
    Functions, MountState, ProbeError, Probes,
    shared::attachment::{self, Attachment},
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

impl Probes {
    /// Attaches every hook, or none. `left_out` names a kernel function to leave without its hook, so
    /// that a test can show that the daemon notices the changes which it then misses.
    pub fn attach_hooks(
        &mut self,
        functions: &Functions,
        left_out: Option<&str>,
    ) -> Result<AttachedHooks, ProbeError> {
        self.object.require(Family::Mounts)?;
        self.object.require(Family::Hooks)?;
        HOOKS
            .iter()
            .try_for_each(|(_, function, parameters)| functions.require(function, *parameters))?;
        let mut attachments = Vec::new();
        for (probe, function, _) in
            HOOKS.into_iter().filter(|(_, function, _)| left_out != Some(*function))
        {
            attachments.extend(self.object.attach_to_function(probe, function, functions)?);
        }
        Ok(AttachedHooks(attachments))
    }

    /// Makes the hooks follow the calling thread's mount namespace. Until [`Self::end_snapshot`], they also
    /// send a record for each mount that this thread reads from mountinfo.
    pub fn begin_snapshot(&mut self) -> Result<(), ProbeError> {
        self.object.run("set_snapshot", &[1])
    }

    pub fn end_snapshot(&mut self) -> Result<(), ProbeError> {
        self.object.run("set_snapshot", &[0])
    }

    /// Makes the hooks forget the namespace that they follow. Call it before that namespace is
    /// destroyed, since they know it only by its address.
    pub fn stop_following(&mut self) -> Result<(), ProbeError> {
        self.object.run("stop_following", &[])
    }

    /// Whether the kernel's count of the namespace's mounts differs from what the hooks reported.
    pub fn is_miscounted(&mut self) -> Result<bool, ProbeError> {
        self.object.run("is_miscounted", &[])?;
        Ok(self.replies.next().is_some())
    }

    /// The present state of the mount at `address`, if that is a mount in the home namespace.
    pub fn poll_mount(
        &mut self,
        address: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.ask_about_mount("poll_mount", address, now)
    }
}
