//! Which program goes on which hook.

use aya::programs::{ProgramError, RawTracePoint, RawTracePointRunOptions, TestRun};
use mountscope_abi::Family;

use super::{Architecture, Functions, ProbeError, Probes, require};

/// The names of their functions, after the architecture's prefix. Not every kernel has all.
const SYSCALLS: [&str; 12] = [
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
];

/// The function of each phase but teardown, with the programs for its end and its start.
const PHASES: [(&str, [&str; 2]); 3] = [
    ("rwsem_down_write_slowpath", ["lock_wait_end", "lock_wait_begin"]),
    ("vfs_get_tree", ["fs_setup_end", "fs_setup_begin"]),
    ("synchronize_rcu_expedited", ["rcu_wait_end", "rcu_wait_begin"]),
];

impl Probes {
    /// Traces calls. With `describe`, each call also describes the mount that it made.
    pub fn attach_tracepoint_calls(&mut self, describe: bool) -> Result<(), ProbeError> {
        // Exits first, so that no call begins whose end would go unseen.
        self.attach_raw("thread_exit", "sched_process_exit")?;
        self.attach_raw(if describe { "sys_exit_describing" } else { "sys_exit" }, "sys_exit")?;
        self.attach_raw("sys_enter", "sys_enter")
    }

    /// As [`Self::attach_tracepoint_calls`], at no cost to other syscalls. All or nothing.
    pub fn attach_fentry_calls(
        &mut self,
        functions: &Functions,
        describe: bool,
    ) -> Result<(), ProbeError> {
        let teardown = ["teardown_end", "teardown_begin"].map(|program| (program, "__cleanup_mnt"));
        let mut attachments = teardown
            .into_iter()
            .map(|(program, function)| self.attach_to_function(program, function, functions))
            .collect::<Result<Vec<_>, _>>()?;

        let prefixes = Architecture::current().ok_or(ProbeError::Architecture)?.prefixes;
        let names =
            prefixes.iter().flat_map(|prefix| SYSCALLS.map(|syscall| format!("{prefix}{syscall}")));
        // mount itself must be there; if it is not, attaching says so.
        for (_, name) in names
            .enumerate()
            .filter(|(index, name)| *index == 0 || functions.parameters(name).is_some())
        {
            let exit = if describe && name.ends_with("_mount") {
                "call_exit_describing"
            } else {
                "call_exit"
            };
            attachments.push(self.attach_to_function(exit, &name, functions)?);
            attachments.push(self.attach_to_function("call_enter", &name, functions)?);
        }
        self.attach_raw("thread_exit", "sched_process_exit")?;
        self.on_calls = attachments;
        Ok(())
    }

    pub fn attach_phases(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        for (function, programs) in PHASES {
            for program in programs {
                let attachment = self.attach_to_function(program, function, functions)?;
                self.others.push(attachment);
            }
        }
        Ok(())
    }

    /// Whether the probes can find and describe the mount that a fanotify event names.
    pub fn can_describe_by_id(&self) -> Result<(), ProbeError> {
        require(&self.settings.offsets, Family::Mounts)?;
        require(&self.settings.offsets, Family::Sightings)
    }

    pub fn attach_sightings(&mut self) -> Result<(), ProbeError> {
        self.attach_raw("fsnotify", "fsnotify")
    }

    /// Ends the thread's call if the thread has been back in user space.
    pub fn finish_if_computing(&mut self, thread: u32) -> Result<(), ProbeError> {
        self.run("finish_if_computing", &[thread.into()])
    }

    pub(super) fn attach_raw(
        &mut self,
        name: &'static str,
        tracepoint: &str,
    ) -> Result<(), ProbeError> {
        self.raw_program(name)?.attach(tracepoint).map(drop).map_err(failed_on(tracepoint))
    }

    /// Runs a program once, here and now.
    pub(super) fn run(&mut self, name: &'static str, arguments: &[u64]) -> Result<(), ProbeError> {
        let mut options = RawTracePointRunOptions::new();
        options.args[..arguments.len()].copy_from_slice(arguments);
        self.raw_program(name)?.test_run(options).map(drop).map_err(failed_on(name))
    }

    /// Loads the program if this is its first use.
    pub(super) fn raw_program(
        &mut self,
        name: &'static str,
    ) -> Result<&mut RawTracePoint, ProbeError> {
        let program: Option<&mut RawTracePoint> =
            self.ebpf.program_mut(name).and_then(|program| program.try_into().ok());
        let program = program.ok_or(ProbeError::NotInObject(name))?;
        if program.fd().is_err() {
            program.load().map_err(failed_on(name))?;
        }
        Ok(program)
    }
}

pub fn failed_on(hook: &str) -> impl Fn(ProgramError) -> ProbeError {
    move |source| ProbeError::Program { hook: hook.to_owned(), source: source.into() }
}
