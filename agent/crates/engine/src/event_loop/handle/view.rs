//! What the rest of the program may see of the table.

use mountscope_model::{
    answers::Position,
    event::TableSource,
    table::{Cause, Table, Uid},
};

use crate::table_keeper::Keeper;

/// A read-only look at the table, and at what is known about who made its mounts.
pub struct View<'a> {
    pub table: &'a Table,
    /// Where in the stream this table belongs, and whether it may be wrong.
    pub position: Position,
    pub(super) keeper: &'a Keeper,
    pub(super) follows_descendants: bool,
}

impl View<'_> {
    /// Who made a mount, and when. This is `None` for a mount that is older than the daemon.
    pub fn origin_of(&self, mount: Uid) -> Option<&Cause> {
        self.keeper.origin_of(mount)
    }

    /// Whether a process that descends from the daemon made a mount. This is `None` if no probe saw
    /// who made it.
    pub fn is_made_by_descendant(&self, mount: Uid) -> Option<bool> {
        let origin = self.origin_of(mount).filter(|_| self.follows_descendants)?;
        // Without a call, the process is a guess from the latest call that named this target. Only
        // `rescan` reads every call before it finds that call's mount, so only its guess is certain.
        let is_certain =
            origin.call.is_some() || self.keeper.source().kind() == TableSource::Rescan;
        Some(origin.process.as_ref().filter(|_| is_certain)?.is_descendant)
    }
}
