//! Processes, as procfs tells of them.

use std::fs;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::wait_until;

/// The first word of the line `name` in `/proc/PID/status`.
fn field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.to_owned())
}

pub fn name(pid: u32) -> Option<String> {
    field(pid, "Name")
}

/// Whether the process exists, even as a zombie.
pub fn exists(pid: u32) -> bool {
    field(pid, "State").is_some()
}

pub fn is_alive(pid: u32) -> bool {
    field(pid, "State").is_some_and(|state| state != "Z")
}

/// Sends SIGSTOP, and waits until it has reached every thread. Until then a server may still answer.
pub fn stop(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    wait_until("every thread to stop", || {
        let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        threads.all(|thread| {
            let id = thread.file_name().to_str().unwrap().parse().unwrap();
            field(id, "State").is_none_or(|state| state == "T")
        })
    });
}

fn all() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The pids of a process's children, zombies included.
pub fn children(parent: u32) -> Vec<u32> {
    all().filter(|pid| field(*pid, "PPid") == Some(parent.to_string())).collect()
}

pub fn is_log_writer(pid: u32) -> bool {
    name(pid).is_some_and(|name| name == "mountscope-log")
}

/// The processes that write a daemon's output to files. They are no children of it, but share its namespace.
pub fn log_writers(daemon: u32) -> Vec<u32> {
    let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    all().filter(|pid| is_log_writer(*pid) && namespace(*pid) == namespace(daemon)).collect()
}

pub fn threads(pid: u32) -> usize {
    field(pid, "Threads").unwrap().parse().unwrap()
}

pub fn resident_bytes(pid: u32) -> usize {
    field(pid, "VmRSS").unwrap().parse::<usize>().unwrap() * 1024
}

/// The fdinfo of each open descriptor.
pub fn descriptors(pid: u32) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect()
}

/// The value of the line `name` in a descriptor's fdinfo.
pub fn descriptor_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

/// The sum of one of the kernel's counts, such as `run_cnt`, over the eBPF programs that a process holds.
pub fn probe_count(pid: u32, name: &str) -> usize {
    let count = |info: &String| descriptor_field(info, name)?.parse::<usize>().ok();
    descriptors(pid).iter().filter_map(count).sum()
}
