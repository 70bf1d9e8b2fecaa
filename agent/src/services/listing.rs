//! Chooses the mounts of a listing, and prints them as JSON or in the format of mountinfo.

use crate::{
    answers::{Mounts, Position, json},
    event::Text,
    table::{Entry, Table, mountinfo},
};

/// Which mounts to list.
pub enum Selection {
    All,
    /// The mounts at or below a path.
    Under(Text),
    /// The other mounts of the data that a path shows.
    Refs(Text),
}

impl Selection {
    pub fn apply(&self, table: &Table) -> Vec<Entry> {
        match self {
            Self::All => table.select(|_| true),
            Self::Under(path) => table.under(path),
            Self::Refs(path) => table.refs(path),
        }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Encoding {
    Json,
    Mountinfo,
}

impl Encoding {
    pub fn encode(self, entries: &[Entry], position: Position) -> Vec<u8> {
        match self {
            Self::Json => {
                json(&Mounts { mounts: entries.iter().map(Entry::to_event).collect(), position })
            }
            // A mount still lacks fields only if it had gone before its filesystem could print them.
            Self::Mountinfo => entries.iter().filter(|entry| entry.mount.is_complete()).fold(
                Vec::new(),
                |mut lines, entry| {
                    mountinfo::print_line(&entry.mount, &mut lines);
                    lines
                },
            ),
        }
    }
}
