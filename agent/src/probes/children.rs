//! The probes on mount helpers, and their records.

use std::sync::Arc;

use mountscope_abi::{Family, HelperRecord, WaitRecord};

use super::{
    Architecture, Functions, ProbeError, Probes, records::until_nul, require, tasks::Processes,
};
use crate::{
    event::{Helper, Process, Text},
    table::path,
};

#[derive(Clone)]
pub struct HelperExit {
    /// Names it in the waits that follow.
    pub child: u64,
    pub helper: Helper,
    pub parent: Arc<Process>,
    pub exited: u64,
    pub auto_reaped: bool,
}

/// A wait that took a helper's status, or asked for it and got ECHILD.
#[derive(Clone)]
pub struct Wait {
    pub child: u64,
    pub waiter: Arc<Process>,
    /// Tells threads apart even if the daemon cannot see their ids.
    pub thread: u32,
    pub by_name: bool,
}

pub fn decode_exit(record: &HelperRecord, tasks: &mut impl Processes) -> HelperExit {
    // `comm` is cut at 15 bytes, and the path is longer but may be cut elsewhere.
    let (comm, path) = (until_nul(&record.helper.comm), until_nul(&record.helper.path));
    let name =
        path::components(path).next_back().filter(|name| name.starts_with(comm)).unwrap_or(comm);
    let signal = (record.status & 0x7f) as u8;
    let helper = Helper {
        name: Text::copy(name),
        pid: Some(record.task.pid).filter(|pid| *pid != 0),
        exit_code: (signal == 0).then_some((record.status >> 8) as u8),
        signal: (signal != 0).then_some(signal),
        duration_ns: record.exited.saturating_sub(record.helper.started),
        reaped_by: None,
        mnt_ns: record.mount_ns,
    };
    HelperExit {
        child: record.child,
        helper,
        parent: tasks.process(&record.parent),
        exited: record.exited,
        auto_reaped: record.auto_reaped != 0,
    }
}

pub fn decode_wait(record: &WaitRecord, tasks: &mut impl Processes) -> Wait {
    Wait {
        child: record.child,
        waiter: tasks.process(&record.task),
        thread: record.task.global_tid,
        by_name: record.by_name != 0,
    }
}

impl Probes {
    /// Without `functions`, the ends of waits are left to the tracepoint that traces calls.
    pub fn attach_children(&mut self, functions: Option<&Functions>) -> Result<(), ProbeError> {
        require(&self.settings.offsets, Family::Children)?;
        if let Some(functions) = functions {
            let prefixes = Architecture::current().ok_or(ProbeError::Architecture)?.prefixes;
            let names = prefixes.iter().flat_map(|prefix| {
                ["sys_wait4", "sys_waitid", "sys_waitpid", "compat_sys_wait4", "compat_sys_waitid"]
                    .map(|name| prefix.replace("sys_", name))
            });
            for name in names.filter(|name| functions.parameters(name).is_some()) {
                let attachment = self.attach_to_function("wait_exit", &name, functions)?;
                self.others.push(attachment);
            }
        }
        self.attach_raw("wait_begin", "sched_process_wait")?;
        self.attach_raw("helper_exit", "sched_process_exit")?;
        self.attach_raw("helper_exec", "sched_process_exec")
    }

    /// Marks this process, and all that descend from it from now on, as followed.
    pub fn follow_descendants(&mut self) -> Result<(), ProbeError> {
        self.attach_raw("follow_free", "sched_process_free")?;
        self.attach_raw("follow_fork", "sched_process_fork")?;
        self.run("follow_caller", &[])
    }
}
