//! Reading mountinfo: the one place that does, so that every read is counted.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};
use std::{
    fs::File,
    io::{self, Read},
};

use super::SourceError;
use crate::{
    secrets,
    sys::procfs::Procfs,
    table::{Mount, Table, Uid, mountinfo},
};

/// The daemon's own mountinfo.
#[derive(Clone)]
pub struct Mountinfo {
    pub procfs: Procfs,
    reads: Arc<AtomicU64>,
}

impl Mountinfo {
    pub const PATH: &str = "thread-self/mountinfo";

    pub fn new(procfs: Procfs) -> Self {
        Self { procfs, reads: Arc::default() }
    }

    pub fn reads(&self) -> u64 {
        self.reads.load(Ordering::Relaxed)
    }

    /// Opens the file anew, as an open one keeps the root that it was opened with.
    pub fn open(&self) -> io::Result<File> {
        self.reads.fetch_add(1, Ordering::Relaxed);
        self.procfs.file(Self::PATH)
    }

    pub fn read(&self) -> Result<Vec<Mount>, SourceError> {
        let mut text = Vec::with_capacity(64 * 1024);
        self.open()?.read_to_end(&mut text)?;
        parse(&text)
    }
}

/// The table of a process's namespace, with the kernel's ids as uids.
pub fn read_table(procfs: &Procfs, process: impl std::fmt::Display) -> Result<Table, SourceError> {
    Ok(Table::from_mounts(parse(&procfs.read(&format!("{process}/mountinfo"))?)?))
}

pub fn parse(text: &[u8]) -> Result<Vec<Mount>, SourceError> {
    let mut seen = foldhash::HashSet::default();
    let mut mounts = Vec::new();
    // An id that was reused during the read is there twice, and the later line is the live one.
    for line in text.rsplit(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        let mount = secrets::mask_mount(mountinfo::parse_line(line)?);
        if seen.insert(mount.id) {
            mounts.push(Mount { uid: Uid(mount.id.into()), ..mount });
        }
    }
    mounts.reverse();
    Ok(mounts)
}
