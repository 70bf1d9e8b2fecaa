//! Decides which filesystems may be sent a health check, and in which order. It does no I/O.
//!
//! A walk through a hung filesystem hangs too. So a filesystem waits for the verdicts on those that it is
//! behind, and is not opened unless they are all safe to enter.

use foldhash::HashMap;
use mountscope_model::{fstype::Class, table::Dev};

use super::{
    checker::CheckOptions,
    filesystem::{FilesystemToCheck, Holding, obstacle_to_check},
    passive::Condition,
    verdict::{Verdict, needs_asking},
};

/// What is left to do about a filesystem after its passive check.
pub enum NextStep {
    /// The passive check is enough.
    Done(Verdict),
    /// It would have to be asked, and cannot be for this reason.
    CannotAsk(&'static str),
    Ask,
}

/// What one examination has learnt so far about which filesystems a path can safely lead through.
pub struct CheckPlan {
    pub options: CheckOptions,
    can_cross: HashMap<Dev, bool>,
}

impl CheckPlan {
    pub fn new(options: CheckOptions) -> Self {
        Self { options, can_cross: HashMap::default() }
    }

    /// An NFS filesystem has a verdict for each mounted directory, and is safe only if they all say so.
    pub fn record(&mut self, dev: Dev, verdict: &Verdict) {
        *self.can_cross.entry(dev).or_insert(true) &= verdict.is_safe_to_enter();
    }

    /// The indexes of the filesystems to examine next. This is empty once each has its verdict.
    pub fn next_round(
        &self,
        filesystems: &[FilesystemToCheck],
        verdicts: &[Option<Verdict>],
    ) -> Vec<usize> {
        let waiting = (0..filesystems.len()).filter(|index| verdicts[*index].is_none());
        let is_ready = |index: &usize| {
            filesystems[*index].behind.iter().all(|dev| self.can_cross.contains_key(dev))
        };
        let (ready, blocked): (Vec<usize>, Vec<usize>) = waiting.partition(is_ready);
        // If none is ready, the rest are behind something that is not being checked, and will not be opened.
        if ready.is_empty() { blocked } else { ready }
    }

    /// Whether a filesystem is in memory and within reach, so that it can share a worker with others.
    pub fn can_share_worker(&self, filesystem: &FilesystemToCheck) -> bool {
        filesystem.mount.fs_type().class == Class::Memory
            && self.options.may_ask
            && !filesystem.is_covered
            && self.is_reachable(filesystem)
    }

    pub fn next_step(&self, filesystem: &FilesystemToCheck, condition: &Condition) -> NextStep {
        let mount = &filesystem.mount;
        if !needs_asking(filesystem, condition) {
            return NextStep::Done(Verdict::of_condition(condition, filesystem.is_writable));
        }
        if !self.options.may_ask {
            return NextStep::CannotAsk("it was not asked, as requested");
        }
        if filesystem.is_covered {
            return NextStep::CannotAsk("other mounts cover it, so it cannot be asked");
        }
        if !self.is_reachable(filesystem) {
            return NextStep::CannotAsk("the path to it leads through a filesystem that may hang");
        }
        let holding = if mount.is_remote() { Holding::Forbidden } else { Holding::Allowed };
        obstacle_to_check(mount, holding).map_or(NextStep::Ask, NextStep::CannotAsk)
    }

    fn is_reachable(&self, filesystem: &FilesystemToCheck) -> bool {
        filesystem.behind.iter().all(|dev| self.can_cross.get(dev) == Some(&true))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{CheckOptions, CheckPlan, Condition, FilesystemToCheck, NextStep};
    use crate::{
        fixtures::{assert_says, dev, entry, filesystem, table, verdict},
        health::{Fault, passive::UnknownReason},
    };

    const DISK: &str = "2 1 8:16 / /data rw - ext4 /dev/sdb rw";
    const NFS: &str = "2 1 0:50 / /data rw - nfs4 server:/export rw";
    const TMPFS: &str = "2 1 0:51 / /data rw - tmpfs tmpfs rw";
    const COVER: &str = "3 2 0:60 / /data rw - tmpfs tmpfs rw";
    const BEHIND_NFS: [&str; 2] =
        ["3 1 0:50 / /nfs rw - nfs4 server:/export rw", "2 3 0:51 / /nfs/tmp rw - tmpfs tmpfs rw"];

    fn plan() -> CheckPlan {
        CheckPlan::new(CheckOptions::for_a_person(Instant::now(), true))
    }

    fn next_step(plan: &CheckPlan, mounts: &[&str], condition: &Condition) -> String {
        match plan.next_step(&filesystem(mounts), condition) {
            NextStep::Done(verdict) => format!("done: {}", verdict.health()),
            NextStep::CannotAsk(reason) => format!("cannot ask: {reason}"),
            NextStep::Ask => "send a check".to_owned(),
        }
    }

    #[test]
    fn a_mount_is_opened_only_if_that_is_useful_and_harmless() {
        #[rustfmt::skip]
        let cases: &[(&[&str], &str)] = &[
            (&[DISK], "send a check"),
            (&[NFS], "send a check"),
            (&["2 1 8:16 / /data ro - ext4 /dev/sdb rw"], "done: ok"),
            (&["2 1 7:0 / /data rw - squashfs /dev/loop0 rw"], "done: ok"),
            (&["2 1 0:50 / /data ro - nfs4 server:/export ro"], "send a check"),
            (&[DISK, COVER], "done: ok"),
            (&[NFS, COVER], "cannot ask: other mounts cover it"),
            (&["2 1 8:16 / /data rw unbindable - ext4 /dev/sdb rw"], "send a check"),
            (&["2 1 0:50 / /data rw unbindable - nfs4 server:/export rw"], "cannot ask: it is unbindable"),
            (&["2 1 0:50 / /data rw - fuse app rw,user_id=1000"], "cannot ask: it is another user's"),
            (&["2 1 0:50 / /data rw - fuse app rw,user_id=1000,allow_other"], "send a check"),
            (&["2 1 0:50 / /data rw - fuse app rw,user_id=0"], "send a check"),
        ];
        for (mounts, expected) in cases {
            assert_says(&next_step(&plan(), mounts, &Condition::default()), expected);
        }
    }

    #[test]
    fn a_disk_that_is_faulty_or_gone_or_may_be_stuck_is_not_opened() {
        #[rustfmt::skip]
        let cases = [
            (Some(Fault::Frozen), None, "done: stalled"),
            (Some(Fault::ShutDown), Some(UnknownReason::Waiting), "done: failed"),
            (None, Some(UnknownReason::Waiting), "done: unknown"),
            (None, Some(UnknownReason::NotFound), "done: unknown"),
            (None, Some(UnknownReason::NoProbes), "send a check"),
        ];
        for (fault, unknown_reason, expected) in cases {
            let condition = Condition { fault, unknown_reason, ..Condition::default() };
            assert_eq!(next_step(&plan(), &[DISK], &condition), expected);
        }
    }

    #[test]
    fn nothing_is_opened_if_the_caller_forbids_it() {
        let mut plan = plan();
        plan.options.may_ask = false;
        for mount in [DISK, NFS, TMPFS] {
            assert_says(
                &next_step(&plan, &[mount], &Condition::default()),
                "not asked, as requested",
            );
            assert!(!plan.can_share_worker(&filesystem(&[mount])), "{mount}");
        }
    }

    #[test]
    fn a_mount_behind_a_server_is_opened_only_if_each_verdict_on_that_is_safe() {
        #[rustfmt::skip]
        let cases: &[(&[&str], bool)] = &[
            (&[], false),
            (&["ok"], true),
            (&["full"], true),
            (&["read_only"], true),
            (&["unresponsive"], false),
            (&["disconnected"], false),
            (&["unknown"], false),
            (&["stale", "ok"], false),
        ];
        for (healths, is_opened) in cases {
            let mut plan = plan();
            healths.iter().for_each(|health| plan.record(dev("0:50"), &verdict(health)));
            let step = next_step(&plan, &BEHIND_NFS, &Condition::default());
            assert_says(
                &step,
                if *is_opened { "send a check" } else { "a filesystem that may hang" },
            );
            assert_eq!(plan.can_share_worker(&filesystem(&BEHIND_NFS)), *is_opened, "{healths:?}");
        }
    }

    #[test]
    fn filesystems_are_examined_after_those_that_they_are_behind() {
        let table = table(&[
            "2 1 0:50 / /a rw - nfs4 server:/a rw",
            "3 2 0:51 / /a/b rw - nfs4 server:/b rw",
            "4 3 8:16 / /a/b/c rw - ext4 /dev/sdb rw",
            "5 1 8:32 / /d rw - ext4 /dev/sdc rw",
        ]);
        // Each case has the ids of the mounts to examine, and those in each round.
        #[rustfmt::skip]
        let cases: &[(&[u32], &[&[u32]])] = &[
            (&[4, 3, 2, 5], &[&[2, 5], &[3], &[4]]),
            (&[4, 5], &[&[5], &[4]]),
            (&[], &[]),
        ];
        for (ids, rounds) in cases {
            let filesystems: Vec<_> = ids
                .iter()
                .map(|id| FilesystemToCheck::new(&entry(&table, *id), &table, None))
                .collect();
            let mut verdicts = vec![None; ids.len()];
            let mut plan = plan();
            for expected in *rounds {
                let round = plan.next_round(&filesystems, &verdicts);
                assert_eq!(Vec::from_iter(round.iter().map(|index| ids[*index])), *expected);
                for index in round {
                    plan.record(filesystems[index].mount.dev, &verdict("ok"));
                    verdicts[index] = Some(verdict("ok"));
                }
            }
            assert!(plan.next_round(&filesystems, &verdicts).is_empty());
        }
    }
}
