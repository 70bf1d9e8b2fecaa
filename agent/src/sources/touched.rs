//! Works out which mounts a call reconfigured, from the table alone.
//!
//! The table's targets hold no symlinks. So if the text of a path is a target, the kernel's walk
//! went there too. If it is not, nothing is guessed: every mount is looked at again.

use crate::{
    event::Text,
    probes::{Reconfigured, TracedCall},
    table::{Mount, Table, Uid, path},
};

/// A stack of this many mounts on one path is a pile. The kernel walks every mount beneath the one that
/// it describes, so asking about all of a pile would take quadratic time.
pub const PILE: usize = 64;

/// The mounts that a call may have changed without attaching or detaching any.
pub enum Touched {
    Mounts(Vec<Uid>),
    /// Any mount.
    Unknown,
    /// A superblock, through a mount in another namespace.
    SomeSuperblock,
    /// A call moved a mount, and no change came of it. Unlike a new mount, that upsets no count.
    UnreportedMove,
}

/// The call's target as an absolute path, if it began at the root of a mount and has no `..`.
pub fn resolve_target(traced: &TracedCall, table: &Table) -> Option<Text> {
    let start = table.by_id(traced.anchor?)?;
    let written = traced.call.target.as_deref()?;
    path::components(written)
        .all(|name| name != b"..")
        .then(|| path::join(&start.target, path::components(written)))
}

impl Touched {
    /// `in_step` says that the table is as it was at the call's exit.
    pub fn by(traced: &TracedCall, at_home: bool, table: &Table, in_step: bool) -> Option<Self> {
        let at_target = || {
            // The descriptor may be of a detached mount, which is none of the table's.
            if traced.call.target.as_deref().is_none_or(<[u8]>::is_empty) {
                return traced
                    .anchor
                    .map(|id| table.by_id(id).map(|mount| mount.uid).into_iter().collect());
            }
            let mounts: Vec<Uid> = table.all_at(&resolve_target(traced, table)?).collect();
            (!mounts.is_empty()).then_some(mounts)
        };
        let mounts = match (traced.reconfigured?, at_home) {
            (Reconfigured::Superblock(dev), _) => Some(table.of_dev(dev).collect()),
            (Reconfigured::Remount, false) => return Some(Self::SomeSuperblock),
            (Reconfigured::Anything, true) => None,
            (_, false) => return None,
            (Reconfigured::Remount, true) => at_target().map(|mounts: Vec<Uid>| {
                let devs: foldhash::HashSet<_> =
                    mounts.iter().filter_map(|uid| Some(table.get(*uid)?.dev)).collect();
                devs.into_iter().flat_map(|dev| table.of_dev(dev)).collect()
            }),
            (Reconfigured::Mount { recursive: false }, true) => at_target().map(|mut mounts| {
                // A walk ends on the top of a stack, unless it takes no step.
                let is_top =
                    |mount: &Mount| table.children_at(mount.id, &mount.target).next().is_none();
                let may_be_meant = |mount| is_top(mount) || Some(mount.id) == traced.anchor;
                if in_step && mounts.len() >= PILE {
                    mounts.retain(|uid| table.get(*uid).is_some_and(may_be_meant));
                }
                mounts
            }),
            (Reconfigured::Mount { recursive: true }, true) => {
                at_target().map(|mounts: Vec<Uid>| {
                    // The bottom of a stack has the rest in its subtree.
                    let is_bottom = |uid: &Uid| {
                        table.get(*uid).is_some_and(|mount| {
                            table
                                .parent_of(mount)
                                .is_none_or(|parent| parent.target != mount.target)
                        })
                    };
                    let bottoms: Vec<Uid> = mounts.iter().copied().filter(is_bottom).collect();
                    if bottoms.is_empty() { mounts } else { bottoms }
                        .into_iter()
                        .flat_map(|uid| table.subtree(uid))
                        .collect()
                })
            }
        };
        Some(mounts.map_or(Self::Unknown, Self::Mounts))
    }
}
