//! The probes of the `hooks` source.

use mountscope_abi::Family;

use super::{
    Functions, MountState, ProbeError, Probes, Record,
    functions::{self, Attachment},
    records, require,
};
use crate::sys::clock::Now;

/// Each program, its function, and how many parameters the program takes that to have.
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
pub struct AttachedHooks(Vec<Attachment>);

impl AttachedHooks {
    pub fn misses(&self) -> u64 {
        functions::misses(&self.0)
    }
}

impl Probes {
    /// `sabotage` names a function to leave out, to prove that this is noticed.
    pub fn attach_hooks(
        &mut self,
        functions: &Functions,
        sabotage: Option<&str>,
    ) -> Result<AttachedHooks, ProbeError> {
        require(&self.settings.offsets, Family::Mounts)?;
        require(&self.settings.offsets, Family::Hooks)?;
        for (_, function, parameters) in HOOKS {
            if functions.parameters(function) != Some(parameters) {
                return Err(ProbeError::NoFunction { function, parameters });
            }
        }
        let hooks = HOOKS.into_iter().filter(|(_, function, _)| sabotage != Some(*function));
        hooks
            .map(|(program, function, _)| self.attach_to_function(program, function, functions))
            .collect::<Result<_, _>>()
            .map(AttachedHooks)
    }

    /// Makes the hooks follow this thread's namespace, and says whether to describe each mount
    /// that this thread reads from mountinfo.
    pub fn set_snapshot(&mut self, on: bool) -> Result<(), ProbeError> {
        self.run("set_snapshot", &[on.into()])
    }

    /// For a namespace that is about to go.
    pub fn stop_following(&mut self) -> Result<(), ProbeError> {
        self.run("stop_following", &[])
    }

    pub fn is_miscounted(&mut self) -> Result<bool, ProbeError> {
        self.run("is_miscounted", &[])?;
        Ok(self.replies.next().is_some())
    }

    /// The present state of the mount at `address`, if that is a mount in the home namespace.
    pub fn poll_mount(
        &mut self,
        address: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.run("poll_mount", &[address])?;
        let reply =
            self.replies.next().and_then(|bytes| records::decode(&bytes, &mut self.tasks, now));
        Ok(if let Some(Record::Mount(state)) = reply { Some(state) } else { None })
    }
}
