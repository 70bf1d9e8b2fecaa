//! Reads and parses mountinfo. The daemon reads its own mountinfo only through [`Mountinfo`], so
//! that every read is counted.

use std::{
    fs::File,
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use mountscope_model::{
    secrets,
    table::{Mount, Table, Uid, mountinfo},
};
use mountscope_sys::procfs::Procfs;

use super::error::SourceError;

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

    /// Opens mountinfo for one read. The file is not kept open, because an open one goes on showing
    /// paths from the root directory that the thread had when it was opened.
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

/// Reads the table of a process's mount namespace. Each mount's id in mountinfo serves as its uid.
pub fn read_table(procfs: &Procfs, process: impl std::fmt::Display) -> Result<Table, SourceError> {
    table_from(&procfs.read(&format!("{process}/mountinfo"))?)
}

pub fn table_from(mountinfo: &[u8]) -> Result<Table, SourceError> {
    Ok(Table::from_mounts(parse(mountinfo)?))
}

pub fn parse(text: &[u8]) -> Result<Vec<Mount>, SourceError> {
    let mut seen = foldhash::HashSet::default();
    let mut mounts = Vec::new();
    // If the kernel reuses an id during the read, two lines have that id. The later one is the
    // mount that still exists, so the lines are taken from last to first.
    for line in text.rsplit(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        let mount = secrets::mask_mount(mountinfo::parse_line(line)?);
        if seen.insert(mount.id) {
            mounts.push(Mount { uid: Uid(mount.id.into()), ..mount });
        }
    }
    mounts.reverse();
    Ok(mounts)
}
