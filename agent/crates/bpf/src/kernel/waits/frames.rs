//! What the names of the functions on a thread's stack say of its sleep. No I/O happens here.

use std::sync::Arc;

/// A thread in one of these waits for something other than its file's storage, whatever its call has named. They
/// are pipes, devices, leases and the like, a FUSE server's wait for work, memory, and the freezer of a cgroup.
const NOT_STORAGE: &[&str] = &[
    "fifo_open",
    "pipe_",
    "anon_pipe_",
    "chrdev_open",
    "blkdev_open",
    "fuse_dev_",
    "break_lease",
    "fanotify_",
    "seccomp_",
    "handle_userfault",
    "do_swap_page",
    "try_to_free_",
    "mem_cgroup_",
    "begin_new_exec",
    "refrigerator",
    "do_freezer_trap",
];
/// Outside a filesystem's own code, these show that a thread which has named no file is working on one.
const ON_A_FILE: &[&str] = &[
    "filemap_fault",
    "do_page_mkwrite",
    "filp_close",
    "filp_flush",
    "fput",
    "cleanup_mnt",
    "mnt_want_write",
];

pub struct Frames {
    /// The innermost comes first. In a page fault these end there, since what it has interrupted does not wait.
    names: Vec<Arc<str>>,
    pub is_in_page_fault: bool,
}

/// How the functions of one type of filesystem are known, with no list of types.
#[derive(Clone, Debug)]
pub struct Code {
    prefixes: Vec<String>,
    /// As it follows a function's name, such as `[nfs]`.
    module: Option<String>,
}

impl Code {
    /// `statfs` is the name of the type's function for that call, such as `ovl_statfs [overlay]`.
    pub fn of(fstype: &str, statfs: &str) -> Self {
        let own = statfs.split('_').next().filter(|prefix| !["", "simple"].contains(prefix));
        Self {
            prefixes: own.into_iter().chain([fstype]).map(str::to_owned).collect(),
            module: statfs.split_once(' ').map(|(_, module)| module.to_owned()),
        }
    }
}

impl Frames {
    pub fn new(mut names: Vec<Arc<str>>) -> Self {
        let fault = names
            .iter()
            .position(|name| name.trim_start_matches('_').starts_with("handle_mm_fault"));
        let is_in_page_fault =
            fault.is_some() || names.iter().any(|name| name.ends_with("_page_fault"));
        names.truncate(fault.unwrap_or(names.len()));
        Self { names, is_in_page_fault }
    }

    fn any_starts_with(&self, prefixes: &[impl AsRef<str>]) -> bool {
        let mut names = self.names.iter().map(|name| name.trim_start_matches('_'));
        names.any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix.as_ref())))
    }

    pub fn may_wait_for_storage(&self) -> bool {
        !self.any_starts_with(NOT_STORAGE)
    }

    pub fn are_on_a_file(&self) -> bool {
        self.any_starts_with(ON_A_FILE)
    }

    /// A lookup that waits for an automounter has not reached that mount yet.
    pub fn wait_for_automounter(&self) -> bool {
        self.any_starts_with(&["autofs_"])
    }

    pub fn are_in_fuse(&self) -> bool {
        self.any_starts_with(&["fuse_"])
    }

    pub fn are_in(&self, code: &Code) -> bool {
        let is_in_module =
            |module: &String| self.names.iter().any(|name| name.ends_with(&**module));
        self.any_starts_with(&code.prefixes) || code.module.as_ref().is_some_and(is_in_module)
    }
}

#[cfg(test)]
mod tests {
    use super::{Code, Frames};

    fn frames(names: &str) -> Frames {
        Frames::new(names.split(", ").map(Into::into).collect())
    }

    #[test]
    fn a_filesystems_code_is_known_by_its_statfs() {
        #[rustfmt::skip]
        let cases = [
            ("virtiofs", "fuse_statfs", "request_wait_answer, __fuse_simple_request, vfs_read", true),
            ("nfs4", "nfs_statfs [nfs]", "rpc_execute [sunrpc], nfs4_do_call_sync [nfsv4]", true),
            ("wekafs", "super_statfs [weka]", "wait_for_reply [weka], vfs_read", true),
            ("autofs", "simple_statfs", "autofs_wait, walk_component", true),
            ("autofs", "simple_statfs", "simple_lookup, walk_component", false),
            ("ext4", "ext4_statfs", "sk_stream_wait_memory, do_sendfile", false),
            ("ext4", "ext4_statfs", "filemap_fault, handle_mm_fault, ext4_buffered_write_iter", false),
        ];
        for (fstype, statfs, stack, is_in) in cases {
            assert_eq!(
                frames(stack).are_in(&Code::of(fstype, statfs)),
                is_in,
                "{fstype} in {stack}"
            );
        }
    }

    #[test]
    fn what_a_file_leads_to_is_not_its_storage() {
        for stack in [
            "wait_for_partner, fifo_open, ovl_open",
            "fuse_dev_do_read, fuse_dev_splice_read",
            "__break_lease",
        ] {
            assert!(!frames(stack).may_wait_for_storage(), "{stack}");
        }
        assert!(frames("percpu_rwsem_wait, vfs_write").may_wait_for_storage());
    }
}
