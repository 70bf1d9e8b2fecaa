//! Describes processes, their mount namespaces and what they sleep in, from procfs alone.

mod mount_namespaces;
mod sleeping;

use std::{fs, io, os::unix::ffi::OsStringExt};

use mountscope_model::event::Text;
use mountscope_sys::procfs::Procfs;

pub use self::{
    mount_namespaces::{mount_ids, mountinfo, namespaces},
    sleeping::sleeping_calls,
};

/// Lists every other process, with the ids of its threads. procfs has a top-level directory for
/// each thread, although it does not list them.
pub fn all(procfs: &Procfs) -> impl Iterator<Item = (u32, Vec<u32>)> {
    let own = procfs.own_pid();
    let others = procfs.numbers_in(".").into_iter().filter(move |pid| Some(*pid) != own);
    others.map(|pid| (pid, procfs.numbers_in(&format!("{pid}/task"))))
}

fn threads(procfs: &Procfs) -> impl Iterator<Item = (u32, u32)> {
    all(procfs).flat_map(|(pid, threads)| threads.into_iter().map(move |thread| (pid, thread)))
}

pub fn comm(pid: u32) -> Option<Text> {
    fs::read(format!("{pid}/comm")).ok().map(|comm| Text::copy(comm.trim_ascii_end()))
}

/// The process's cgroup. With several hierarchies it is the longest path, which names the most.
pub fn cgroup(pid: u32) -> Option<Text> {
    let lines = fs::read(format!("{pid}/cgroup")).ok()?;
    let paths = lines
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.splitn(3, |byte| *byte == b':').nth(2));
    paths.max_by_key(|path| path.len()).map(Text::copy)
}

pub fn link(path: &str) -> io::Result<Text> {
    Ok(fs::read_link(path)?.into_os_string().into_vec().into())
}

pub fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}
