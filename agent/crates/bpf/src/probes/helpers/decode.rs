//! Decodes the records about mount helpers, such as `mount.nfs`, and about the waits for them.

use std::sync::Arc;

use mountscope_abi::{HelperRecord, RecordKind, WaitRecord};
use mountscope_model::{
    event::{Helper, Process, Text},
    table::path,
};
use mountscope_sys::clock::Monotonic;

use crate::probes::{
    Report,
    shared::{
        bytes::{Reader, until_nul},
        tasks::Processes,
    },
};

pub enum HelperReport {
    Exited(Box<HelperExit>),
    /// A wait has taken the exit status of a helper.
    Reaped(Wait),
    /// A wait asked for a helper whose status was already gone, and failed with ECHILD.
    Missed(Wait),
}

/// A mount helper has exited.
#[derive(Clone)]
pub struct HelperExit {
    /// Identifies the helper. Each later [`Wait`] for it has the same value.
    pub child: u64,
    pub helper: Helper,
    pub parent: Arc<Process>,
    pub exited: Monotonic,
    /// Whether the parent has told the kernel to discard the exit status of its children.
    pub auto_reaped: bool,
}

/// A wait that took a helper's status, or asked for it and got ECHILD.
#[derive(Clone)]
pub struct Wait {
    pub child: u64,
    pub waiter: Arc<Process>,
    /// The waiter's id in the initial pid namespace. It tells threads apart even if they are
    /// outside the daemon's pid namespace, where `waiter` has no ids.
    pub thread: u32,
    /// Whether the wait asked for this one child, and not for any child or a process group.
    pub by_name: bool,
}

pub fn decode(
    kind: RecordKind,
    mut reader: Reader<'_>,
    tasks: &mut impl Processes,
) -> Option<Report> {
    let report = match kind {
        RecordKind::HelperExited => {
            HelperReport::Exited(decode_exit(&reader.take()?, tasks).into())
        }
        RecordKind::HelperReaped => HelperReport::Reaped(decode_wait(&reader.take()?, tasks)),
        RecordKind::HelperMissed => HelperReport::Missed(decode_wait(&reader.take()?, tasks)),
        _ => return None,
    };
    Some(Report::Helper(report))
}

fn decode_exit(record: &HelperRecord, tasks: &mut impl Processes) -> HelperExit {
    // The kernel cuts `comm` at 15 bytes, so the file name in the executed path is the better name.
    // But the probe may have cut that path too, so it is used only if it agrees with `comm`.
    let comm = until_nul(&record.helper.comm);
    let path = until_nul(&record.helper.path);
    let name =
        path::components(path).next_back().filter(|name| name.starts_with(comm)).unwrap_or(comm);
    let signal = (record.status & 0x7f) as u8;
    let helper = Helper {
        name: Text::copy(name),
        pid: Some(record.task.pid).filter(|pid| *pid != 0),
        exit_code: (signal == 0).then_some((record.status >> 8) as u8),
        signal: (signal != 0).then_some(signal),
        duration_ns: record.exited.saturating_sub(record.helper.started),
        expected_failure: false,
        reaped_by: None,
        mnt_ns: record.mount_ns,
    };
    HelperExit {
        child: record.child,
        helper,
        parent: tasks.process(&record.parent),
        exited: Monotonic::from_nanos(record.exited),
        auto_reaped: record.auto_reaped != 0,
    }
}

fn decode_wait(record: &WaitRecord, tasks: &mut impl Processes) -> Wait {
    Wait {
        child: record.child,
        waiter: tasks.process(&record.task),
        thread: record.task.global_tid,
        by_name: record.by_name != 0,
    }
}
