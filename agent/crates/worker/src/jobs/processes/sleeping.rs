//! Finds the threads that are asleep in a mount call.

use std::{fs::File, os::unix::fs::FileExt};

use mountscope_model::{
    event::{Process, Syscall, Text},
    table::path::PATH_MAX,
};
use mountscope_sys::procfs::Procfs;

use super::{cgroup, comm, threads};
use crate::{findings::SleepingCall, protocol::WORKER_NAME};

/// Finds the threads that are asleep in a mount call, or in the teardown that follows one.
pub fn sleeping_calls(procfs: &Procfs) -> Vec<SleepingCall> {
    threads(procfs).filter_map(|(pid, thread)| sleeping_call(pid, thread, procfs)).collect()
}

fn sleeping_call(pid: u32, thread: u32, procfs: &Procfs) -> Option<SleepingCall> {
    // The line is `running`, or the syscall's number followed by its arguments in hexadecimal.
    let line = procfs.line(&format!("{thread}/syscall")).ok()?;
    let mut words = line.split(' ');
    let (syscall, target_argument) = match words.next()?.parse().ok()? {
        libc::SYS_mount => (Syscall::Mount, Some(1)),
        libc::SYS_umount2 => (Syscall::Umount2, Some(0)),
        libc::SYS_move_mount => (Syscall::MoveMount, Some(3)),
        libc::SYS_mount_setattr => (Syscall::MountSetattr, Some(1)),
        libc::SYS_open_tree => (Syscall::OpenTree, Some(1)),
        libc::SYS_pivot_root => (Syscall::PivotRoot, Some(0)),
        libc::SYS_fsconfig => (Syscall::Fsconfig, None),
        _ => return None,
    };
    let name = comm(pid);
    let is_our_health_check =
        syscall == Syscall::OpenTree && name.as_deref() == Some(WORKER_NAME.to_bytes());
    // A thread that a debugger or a signal has stopped shows the syscall that it was in, too.
    if is_our_health_check || !procfs.is_asleep(thread) {
        return None;
    }
    let status = procfs.line(&format!("{thread}/status")).ok()?;
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    let address = target_argument.and_then(|index| words.nth(index)?.strip_prefix("0x"));
    let address = address.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    Some(SleepingCall {
        process: Process {
            pid: Some(pid),
            tid: Some(thread),
            comm: name,
            cgroup: cgroup(pid),
            ..Process::default()
        },
        syscall,
        target: address.and_then(|address| string_at(thread, address)),
        mnt_ns: procfs.namespace(thread, "mnt").ok()?,
        sleeps: sleeps?.trim().parse().ok()?,
    })
}

fn string_at(thread: u32, address: u64) -> Option<Text> {
    let mut bytes = vec![0; PATH_MAX];
    let length = File::open(format!("{thread}/mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let text = std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_bytes();
    (!text.is_empty()).then(|| Text::copy(text))
}
