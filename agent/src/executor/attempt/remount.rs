//! An attempt at a remount. What the request does not name stays as it is.

use super::{Attempt, Detail, Halt};
use crate::{
    event::Text,
    executor::{Failure, boundary::Boundary, matching::is_read_only},
    options::{Flags, Switches},
    table::{Mount, Table, Uid},
    worker::{
        protocol::{Remount, Site},
        spec::RemountSpec,
    },
};

/// What a remount can change in a mount.
type Settings = (Text, Option<Text>, Text);

fn settings(mount: &Mount) -> Settings {
    (mount.options.clone(), mount.super_options.clone(), mount.propagation.clone())
}

impl Attempt {
    pub(super) async fn remount(&mut self, spec: &RemountSpec) -> Result<(), Halt> {
        let of_filesystem = |table: &Table| -> Vec<Uid> {
            let top = table.visible_at(&self.target);
            top.into_iter().flat_map(|entry| table.of_dev(entry.mount.dev)).collect()
        };
        self.plan(|_| Vec::new(), |_| ()).await?;
        let planned = self
            .look_afresh(Detail::Complete, of_filesystem, |table| self.plan_remount(spec, table))
            .await?;
        let (before, job) = match planned {
            (_, Ok(plan)) => plan,
            (premise, Err(failure)) => return self.refuse(premise, failure).await,
        };
        let sent = self.send(job).await;
        let after = self
            .look_afresh(Detail::Complete, of_filesystem, |table| table.get(before.uid).cloned());
        let after = after.await?;
        self.effect.changed |=
            after.as_ref().is_some_and(|after| settings(after) != settings(&before));
        sent?;
        let after =
            after.ok_or(Halt::StartOver("another program keeps replacing the mount there"))?;
        self.effect.mount = Some(after.uid);
        if spec.flags.insists_on_writing() && is_read_only(&after) {
            return Err(self.still_read_only().into());
        }
        Ok(())
    }

    fn still_read_only(&self) -> Failure {
        Failure::occupied(format!("{} is still read-only, because its filesystem is", self.target))
    }

    fn plan_remount(
        &self,
        spec: &RemountSpec,
        table: &Table,
    ) -> (Site, Result<(Mount, Remount), Failure>) {
        let plan = || {
            let nothing =
                || Failure::occupied(format!("nothing is mounted on {} to remount", self.target));
            let mount = &*table.visible_at(&self.target).ok_or_else(nothing)?.mount;
            if spec.filesystem.is_some() {
                Boundary::new(&self.executor.0.roots.real, table).check_superblock_change(mount)?;
            } else if spec.flags.insists_on_writing()
                && mount.has_read_only_superblock() == Some(true)
            {
                return Err(self.still_read_only());
            }
            let superblock = spec.filesystem.clone().map(|mut what| {
                what.fstype = mount.fstype.to_string();
                (superblock_switches(spec.flags, mount), what)
            });
            let job = Remount {
                target: Site::of(mount),
                mount_flags: spec.flags.applied_to(Flags::of_mount(&mount.options)),
                propagation: spec.propagation,
                superblock,
                roots: self.roots(),
            };
            Ok((mount.clone(), job))
        };
        (Site::in_table(table, &self.target), plan())
    }
}

/// XFS and others take a remount that does not say `ro` as one that says `rw`, so one of the two
/// is always named.
fn superblock_switches(mut asked: Switches, mount: &Mount) -> Switches {
    if !(asked.on | asked.off).contains(Flags::READ_ONLY) {
        asked.turn(Flags::READ_ONLY, mount.has_super_option(b"ro") == Some(true));
    }
    asked
}
