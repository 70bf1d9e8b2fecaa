//! `mount_pileup`: mounts stack up on one path, or a namespace nears fs.mount-max.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Board, Finding, SECOND, Subject};
use crate::{
    event::{Facts, Process, Text},
    table::{Dev, Mount, Table},
    units,
};

/// A stack is a pile from this height, and stays one until it is down to a quarter of it.
const PILE: usize = 32;
/// Percentages of fs.mount-max.
const NEARLY_FULL: u64 = 80;
const ROOMY: u64 = 70;
/// Another namespace is known only from its calls, and may have gone.
const UNHEARD_OF: u64 = 600 * SECOND;

#[derive(Default)]
pub struct Pileups {
    /// Zero while it is not known.
    pub mount_max: u64,
    /// Propagation piles the same mount on every peer. That is one fault, so only one is raised.
    piles: HashMap<Dev, Text>,
}

impl Pileups {
    pub fn mounted(
        &mut self,
        mount: &Mount,
        caller: Option<&Arc<Process>>,
        table: &Table,
        now: u64,
        board: &mut Board,
    ) {
        let (target, count) = (&mount.target, table.count_at(&mount.target));
        if count < PILE
            || self.piles.contains_key(&mount.dev)
            || board.is_open(&Subject::Stack(target.clone()))
        {
            return;
        }
        self.piles.insert(mount.dev, target.clone());
        let by = caller.map(|caller| format!(" by {caller}")).unwrap_or_default();
        board.raise(Subject::Stack(target.clone()), now, || Finding {
            message: format!("{} mounts are stacked on {target}{by}, which happens when a mount is repeated without a check or a shared tree is bound onto itself: stop that before fs.mount-max is reached", units::count(count as u64)),
            facts: Facts { target: Some(target.clone()), count: Some(count as u64), ..Facts::default() },
            process: caller.cloned(),
        });
    }

    /// A namespace is seen to have `count` mounts, by the call on `target` if there was one.
    pub fn counted(
        &self,
        mnt_ns: u32,
        count: u64,
        call: Option<(Option<&Text>, &Arc<Process>)>,
        now: u64,
        board: &mut Board,
    ) {
        let (limit, subject) = (self.mount_max, Subject::Namespace(mnt_ns));
        if count * 100 < limit * ROOMY {
            board.clear(&subject, now, "the namespace has room again");
        } else if limit > 0 && count * 100 >= limit * NEARLY_FULL {
            board.raise(subject, now, || Finding {
                message: format!("mount namespace {mnt_ns} has {} mounts, and at the limit fs.mount-max of {} every further mount fails with ENOSPC: find what leaks with `mountscope list`, or raise that limit", units::count(count), units::count(limit)),
                facts: Facts { target: call.and_then(|(target, _)| target.cloned()), count: Some(count), limit: Some(limit), mnt_ns: Some(mnt_ns), ..Facts::default() },
                process: call.map(|(_, process)| process.clone()),
            });
        }
    }

    pub fn tick(&mut self, home_ns: u32, table: &Table, now: u64, board: &mut Board) {
        for (_, target) in self.piles.extract_if(|_, target| table.count_at(target) < PILE / 4) {
            board.clear(&Subject::Stack(target), now, "the stack has been unmounted");
        }
        for target in self.piles.values() {
            board.amend(&Subject::Stack(target.clone()), |facts| {
                facts.count = Some(table.count_at(target) as u64)
            });
        }
        self.counted(home_ns, table.len() as u64, None, now, board);
        board.clear_if(
            now,
            "it is raised again if the namespace goes on mounting",
            |subject, open_for| {
                matches!(subject, Subject::Namespace(ns) if *ns != home_ns)
                    && open_for >= UNHEARD_OF
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::{Board, Mount, Pileups, Table};
    use crate::table::{Cause, Uid};

    #[test]
    fn piles_on_several_peers_are_one_alert_until_they_are_unmounted() {
        let (mut pileups, mut board, mut table) =
            (Pileups::default(), Board::default(), Table::default());
        for id in 2..200 {
            let mount = Mount {
                uid: Uid(id.into()),
                id,
                parent: id - 2,
                target: ["/a", "/b"][id as usize % 2].into(),
                ..Mount::default()
            };
            table.put(mount.clone(), &Cause::default());
            pileups.mounted(&mount, None, &table, 0, &mut board);
            assert_eq!(board.take_types(), if id == 64 { &["alert"][..] } else { &[] }, "{id}");
        }
        pileups.tick(1, &table, 1, &mut board);
        assert!(board.take_events().is_empty());
        pileups.tick(1, &Table::default(), 2, &mut board);
        assert_eq!(board.take_types(), ["alert.cleared"]);
    }

    #[test]
    fn a_namespace_that_hovers_near_the_limit_is_one_alert() {
        let (pileups, mut board) =
            (Pileups { mount_max: 100, ..Pileups::default() }, Board::default());
        let types = [79, 80, 75, 99, 69].map(|count| {
            pileups.counted(1, count, None, 0, &mut board);
            board.take_types()
        });
        assert_eq!(types, [vec![], vec!["alert"], vec![], vec![], vec!["alert.cleared"]]);
    }
}
