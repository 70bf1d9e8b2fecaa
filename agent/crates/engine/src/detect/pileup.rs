//! `mount_pileup`: mounts stack up on one path, or a namespace comes near the limit fs.mount-max.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{
    event::{AlertKind, Facts, Level, Process, Text},
    table::{Dev, Mount},
    units,
};

use super::{
    detector::{Context, Detector, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

/// A stack of this many mounts gets an alert, which lasts until the stack is down to a quarter of that.
pub const MIN_STACK_HEIGHT: usize = 32;
/// A namespace gets an alert when it reaches this percentage of fs.mount-max.
pub const NEARLY_FULL: u64 = 80;
/// That alert is cleared when the namespace is below this percentage again.
const ROOMY: u64 = 70;
/// We hear of another namespace only through its calls, and not when it goes. So its alert is cleared
/// after this long, and its next call raises a new one if it is still nearly full.
const FOREIGN_ALERT_LASTS: Duration = Duration::from_secs(600);

pub struct Pileups {
    /// The alerts for stacks, by their targets.
    stacks: Alerts<Text>,
    /// The alerts for namespaces that are nearly full, by their inodes.
    namespaces: Alerts<u32>,
    /// The target of each filesystem's stack. Propagation repeats a stack under every peer of its
    /// parent. That is one fault, so only the first of them gets an alert.
    stack_of_filesystem: HashMap<Dev, Text>,
}

impl Detector for Pileups {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        match seen {
            Observation::Mounted(mount, origin) => self.mounted(
                mount,
                origin.and_then(|origin| origin.process.as_ref()),
                context,
                open_alerts,
            ),
            Observation::Call(traced) => {
                self.counted(traced.call.mnt_ns, traced.mounts, Some(traced), context, open_alerts)
            }
            Observation::Check(_) => self.check(context, open_alerts),
            _ => {}
        }
    }
}

impl Pileups {
    pub fn new() -> Self {
        Self {
            stacks: Alerts::new(AlertKind::MountPileup, Level::Warn),
            namespaces: Alerts::new(AlertKind::MountPileup, Level::Warn),
            stack_of_filesystem: HashMap::default(),
        }
    }

    fn mounted(
        &mut self,
        mount: &Mount,
        caller: Option<&Arc<Process>>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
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
        let by = caller.map(|caller| format!(" by {caller}")).unwrap_or_default();
        self.stacks.raise(target.clone(), context.now.monotonic, open_alerts, || NewAlert {
            message: format!(
                "{} mounts are stacked on {target}{by}, which happens when a mount is repeated without \
                 a check or a shared tree is bound onto itself: stop that before fs.mount-max is reached",
                units::count(count as u64)
            ),
            facts: Facts {
                target: Some(target.clone()),
                count: Some(count as u64),
                ..Facts::default()
            },
            process: caller.cloned(),
        });
    }

    /// Judges a namespace that has `count` mounts. `after` is the call that reported that count, if any.
    fn counted(
        &mut self,
        mnt_ns: u32,
        count: u64,
        after: Option<&TracedCall>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let limit = context.settings.mount_max;
        let now = context.now.monotonic;
        if count * 100 < limit * ROOMY {
            self.namespaces.clear(&mnt_ns, now, open_alerts, "the namespace has room again");
        } else if limit > 0 && count * 100 >= limit * NEARLY_FULL {
            self.namespaces.raise(mnt_ns, now, open_alerts, || NewAlert {
                message: format!(
                    "mount namespace {mnt_ns} has {} mounts, and at the limit fs.mount-max of {} every \
                     further mount fails with ENOSPC: find what leaks with `mountscope list`, or raise \
                     that limit",
                    units::count(count),
                    units::count(limit)
                ),
                facts: Facts {
                    target: after.and_then(|traced| traced.call.place().cloned()),
                    count: Some(count),
                    limit: Some(limit),
                    mnt_ns: Some(mnt_ns),
                    ..Facts::default()
                },
                process: after.map(|traced| traced.process.clone()),
            });
        }
    }

    fn check(&mut self, context: &Context<'_>, open_alerts: &mut OpenAlerts) {
        let table = context.table;
        let home_ns = context.settings.home_ns;
        let now = context.now.monotonic;
        for (_, target) in self
            .stack_of_filesystem
            .extract_if(|_, target| table.count_at(target) < MIN_STACK_HEIGHT / 4)
        {
            self.stacks.clear(&target, now, open_alerts, "the stack has been unmounted");
        }
        for target in self.stack_of_filesystem.values() {
            let count = table.count_at(target) as u64;
            self.stacks.amend(target, open_alerts, |facts| facts.count = Some(count));
        }
        self.counted(home_ns, table.len() as u64, None, context, open_alerts);
        let why = "it is raised again if the namespace goes on mounting";
        self.namespaces.clear_if(now, open_alerts, why, |mnt_ns, open_for| {
            *mnt_ns != home_ns && open_for >= FOREIGN_ALERT_LASTS
        });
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
        let mut trial = Trial::new(Pileups::new(), Settings::default());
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
            Trial::new(Pileups::new(), Settings { mount_max: 100, ..Settings::default() });
        let types = [79, 80, 75, 99, 69].map(|count| {
            trial.table = Table::from_mounts((1..=count).map(mount).collect());
            trial.check(Duration::ZERO);
            trial.take_types()
        });
        assert_eq!(types, [vec![], vec!["alert"], vec![], vec![], vec!["alert.cleared"]]);
    }
}
