//! Works out which mounts a call reconfigured, so that the source can ask the kernel about them.
//!
//! Only the table is used, because walking the call's path could hang. The table's targets hold no
//! symlinks. So if the path that the caller wrote equals a target, the kernel's walk ended there
//! too. If it equals none, nothing is guessed: every mount is looked at again.

use mountscope_bpf::probes::calls::{Reconfigured, TracedCall};
use mountscope_model::{
    event::Text,
    table::{Mount, Table, Uid, path},
};

/// A stack of at least this many mounts on one path is *tall*. To describe a mount, the kernel
/// walks every mount beneath it, so asking about each mount of a tall stack would take quadratic time.
pub const MIN_STACK_HEIGHT: usize = 64;

/// The mounts that a call may have changed without attaching or detaching any.
pub enum Touched {
    Mounts(Vec<Uid>),
    /// Any mount may have changed.
    Unknown,
    /// A remount in another namespace changed a superblock, which mounts in our table may share.
    SomeSuperblock,
    /// A call moved a mount, but no record reported the move. Comparing the number of mounts would
    /// reveal a missed mount or unmount, but cannot reveal a missed move.
    UnreportedMove,
}

/// Returns the call's target as an absolute path. That is possible only if the kernel's lookup
/// began at the root of a mount in the table, and the path has no `..`.
pub fn resolve_target(traced: &TracedCall, table: &Table) -> Option<Text> {
    let start = table.by_id(traced.anchor?)?;
    let written = traced.call.target.as_deref()?;
    path::components(written)
        .all(|name| name != b"..")
        .then(|| path::join(&start.target, path::components(written)))
}

impl Touched {
    /// Returns the mounts that the call may have reconfigured, or `None` if it cannot have affected
    /// the table. `at_home` says that the call was made in the namespace that the table follows.
    /// `in_step` says that the table is as it was when the call exited.
    pub fn by(traced: &TracedCall, at_home: bool, table: &Table, in_step: bool) -> Option<Self> {
        let at_target = || {
            // A call with no path names its mount by a descriptor. That may be a detached mount,
            // which is not in the table, and then the list is empty.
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
                // In a tall stack, the call can have meant only the top mount, where a path walk ends, or
                // the mount at which the walk began, if the path was one such as `.`.
                let is_top =
                    |mount: &Mount| table.children_at(mount.id, &mount.target).next().is_none();
                let may_be_meant = |mount| is_top(mount) || Some(mount.id) == traced.anchor;
                if in_step && mounts.len() >= MIN_STACK_HEIGHT {
                    mounts.retain(|uid| table.get(*uid).is_some_and(may_be_meant));
                }
                mounts
            }),
            (Reconfigured::Mount { recursive: true }, true) => {
                at_target().map(|mounts: Vec<Uid>| {
                    // The lowest mount of a stack has the others in its subtree, so listing their
                    // subtrees too would only repeat them.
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
