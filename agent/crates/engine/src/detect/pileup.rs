//! `pileup`: mounts stack up on one path, or a namespace comes near the limit fs.mount-max.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{
    event::{Facts, FindingKind, Process, Text},
    remedy::Remedy,
    table::{Dev, Mount},
    units,
};

use super::{
    detector::{Context, Detector, Observation},
    opened::Opened,
};
use crate::findings::{Affected, Draft, Findings};

/// A stack of this many mounts gets an alert, which lasts until the stack is down to a quarter of that.
pub const MIN_STACK_HEIGHT: usize = 32;
/// A namespace gets an alert when it reaches this percentage of fs.mount-max.
pub const NEARLY_FULL: u64 = 80;
/// That alert is cleared when the namespace is below this percentage again.
const ROOMY: u64 = 70;
/// We hear of another namespace only through its calls, and not when it goes. So its alert is cleared
/// after this long, and its next call raises a new one if it is still nearly full.
const FOREIGN_ALERT_LASTS: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Pileups {
    /// The alerts for stacks, by their targets.
    stacks: Opened<Text>,
    /// The alerts for namespaces that are nearly full, by their inodes.
    namespaces: Opened<u32>,
    /// The target of each filesystem's stack. Propagation repeats a stack under every peer of its
    /// parent. That is one fault, so only the first of them gets an alert.
    stack_of_filesystem: HashMap<Dev, Text>,
}

impl Detector for Pileups {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        match seen {
            Observation::Mounted(mount, origin) => self.mounted(
                mount,
                origin.and_then(|origin| origin.process.as_ref()),
                context,
                findings,
            ),
            Observation::Call(traced) => {
                self.counted(traced.call.mnt_ns, traced.mounts, Some(traced), context, findings)
            }
            Observation::Check(_) => self.check(context, findings),
            _ => {}
        }
    }
}

impl Pileups {
    fn mounted(
        &mut self,
        mount: &Mount,
        caller: Option<&Arc<Process>>,
        context: &Context<'_>,
        findings: &mut Findings,
    ) {
        let target = &mount.target;
        let count = context.table.count_at(&mount.target);
        if count < MIN_STACK_HEIGHT
            || self.stack_of_filesystem.contains_key(&mount.dev)
            || self.stacks.is_open(target)
        {
            return;
        }
        self.stack_of_filesystem.insert(mount.dev, target.clone());
        self.stacks.open(target.clone(), context.now, findings, || {
            stack(mount.dev, count, Affected::at_home(vec![target.clone()]), caller.cloned())
        });
    }

    /// Judges a namespace that has `count` mounts. `after` is the call that reported that count, if any.
    fn counted(
        &mut self,
        mnt_ns: u32,
        count: u64,
        after: Option<&TracedCall>,
        context: &Context<'_>,
        findings: &mut Findings,
    ) {
        let limit = context.settings.mount_max;
        let now = context.now;
        if count * 100 < limit * ROOMY {
            self.namespaces.end(&mnt_ns, now, findings, "the namespace has room again");
        } else if limit > 0 && count * 100 >= limit * NEARLY_FULL {
            self.namespaces.open(mnt_ns, now, findings, || {
                let mut draft = nearly_full(mnt_ns, count, limit);
                if let Some(TracedCall { call, process, .. }) = after {
                    draft.affected =
                        Affected::by_call(call.place(), mnt_ns, process, context.settings.home_ns);
                    draft.facts.target = call.place().cloned();
                    draft.process = Some(process.clone());
                }
                draft
            });
        }
    }

    fn check(&mut self, context: &Context<'_>, findings: &mut Findings) {
        let table = context.table;
        let home_ns = context.settings.home_ns;
        let now = context.now;
        for (_, target) in self
            .stack_of_filesystem
            .extract_if(|_, target| table.count_at(target) < MIN_STACK_HEIGHT / 4)
        {
            self.stacks.end(&target, now, findings, "the stack has been unmounted");
        }
        for (dev, target) in &self.stack_of_filesystem {
            self.stacks.amend(target, findings, |draft| {
                *draft = stack(
                    *dev,
                    table.count_at(target),
                    draft.affected.clone(),
                    draft.process.clone(),
                );
            });
        }
        self.counted(home_ns, table.len() as u64, None, context, findings);
        let why = "it is raised again if the namespace goes on mounting";
        self.namespaces.end_if(now, findings, why, |mnt_ns, open_for| {
            *mnt_ns != home_ns && open_for >= FOREIGN_ALERT_LASTS
        });
    }
}

/// The finding for the stacks of one filesystem, the tallest of which has this `height`.
pub fn stack(dev: Dev, height: usize, affected: Affected, maker: Option<Arc<Process>>) -> Draft {
    let by = maker.as_ref().map(|maker| format!(" by {maker}")).unwrap_or_default();
    let problem = format!(
        "{} mounts are stacked on it{by}, which happens when a mount is repeated without a check or a shared tree is \
         bound onto itself",
        units::count(height as u64)
    );
    let advice = "stop what repeats this mount before fs.mount-max is reached, and then unmount the path until one \
                  mount is left";
    Draft {
        remedies: vec![Remedy::advice(advice)],
        facts: Facts {
            target: affected.targets.first().cloned(),
            count: Some(height as u64),
            ..Facts::default()
        },
        process: maker,
        ..Draft::new(FindingKind::Pileup, dev, problem).headed_by(affected, None)
    }
}

/// The finding for a namespace that has `count` mounts, when fs.mount-max is `limit`.
pub fn nearly_full(mnt_ns: u32, count: u64, limit: u64) -> Draft {
    let problem = format!(
        "mount namespace {mnt_ns} has {} mounts, and at the limit fs.mount-max of {} every further mount fails with \
         ENOSPC",
        units::count(count),
        units::count(limit)
    );
    let raise =
        format!("echo {} > /proc/sys/fs/mount-max", limit.saturating_mul(2).min(i32::MAX as u64));
    Draft {
        remedies: vec![Remedy::command(
            "unmount what has leaked there, or else raise that limit",
            raise,
        )],
        facts: Facts {
            count: Some(count),
            limit: Some(limit),
            mnt_ns: Some(mnt_ns),
            ..Facts::default()
        },
        ..Draft::new(FindingKind::Pileup, mnt_ns, problem)
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Mount, Observation, Pileups};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };
    use mountscope_model::table::{Cause, Table, Uid};

    fn mount(id: u32) -> Mount {
        Mount { uid: Uid(id.into()), id, ..Mount::default() }
    }

    #[test]
    fn stacks_on_several_peers_are_one_alert_until_they_are_unmounted() {
        let mut trial = Trial::new(Pileups::default(), Settings::default());
        for id in 2..200 {
            let target = ["/a", "/b"][id as usize % 2].into();
            let mount = Mount { parent: id - 2, target, ..mount(id) };
            trial.table.put(mount.clone(), &Cause::default());
            trial.show(Duration::ZERO, Observation::Mounted(&mount, None));
            assert_eq!(trial.take_types(), if id == 64 { &["alert"][..] } else { &[] }, "{id}");
        }
        trial.check(SECOND);
        assert!(trial.take_types().is_empty());
        trial.table = Table::default();
        trial.check(2 * SECOND);
        assert_eq!(trial.take_types(), ["alert.cleared"]);
    }

    #[test]
    fn a_namespace_that_hovers_near_the_limit_is_one_alert() {
        let mut trial =
            Trial::new(Pileups::default(), Settings { mount_max: 100, ..Settings::default() });
        let types = [79, 80, 75, 99, 69].map(|count| {
            trial.table = Table::from_mounts((1..=count).map(mount).collect());
            trial.check(Duration::ZERO);
            trial.take_types()
        });
        assert_eq!(types, [vec![], vec!["alert"], vec![], vec![], vec!["alert.cleared"]]);
    }
}
