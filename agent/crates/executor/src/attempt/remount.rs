//! Carries out a remount. Flags and options that the request does not name stay as they are.

use std::sync::Arc;

use mountscope_model::{
    event::Text,
    options::{Flags, Switches, take_layers},
    table::{Mount, Table, Uid, split_option},
};
use mountscope_worker::{
    protocol::{ExpectedTarget, Remount},
    spec::{Filesystem, RemountSpec},
};

use super::{Attempt, Detail, Halt};
use crate::{
    Failure,
    boundary::Boundary,
    matching::{has_layers, is_read_only, printed_options, unmet_flag},
};

impl Attempt {
    pub(super) async fn remount(&mut self, spec: &RemountSpec) -> Result<(), Halt> {
        self.plan(Detail::Data, |_| Vec::new(), |_| ()).await?;
        let involved = |table: &Table| self.mounts_remounted(spec, table);
        let snapshot = |table: &Table| -> Vec<Arc<Mount>> {
            table
                .entries_of(involved(table).into_iter())
                .into_iter()
                .map(|entry| entry.mount)
                .collect()
        };
        let plan = |table: &Table| {
            (
                ExpectedTarget::in_table(table, &self.target),
                snapshot(table),
                self.plan_remount(spec, table),
            )
        };
        let (expected, before, planned) =
            self.reread_and_look(Detail::Complete, involved, plan).await?;
        let (uid, job) = match planned {
            Ok(plan) => plan,
            Err(failure) => return self.refuse(expected, failure).await,
        };
        if let Some(mount) = before.iter().find(|mount| mount.uid == uid) {
            self.refuse_if_unwritable(mount, spec.flags)?;
        }
        let options =
            job.superblock.as_ref().map(|(_, what)| what.options.clone()).unwrap_or_default();
        let sent = self.send(job).await;
        let after = self.reread_and_look(Detail::Complete, involved, snapshot).await?;
        self.effect.changed |=
            before.iter().any(|old| after.iter().any(|new| new.uid == old.uid && new != old));
        sent?;
        let replaced = Halt::StartOver("another program keeps replacing the mount there");
        let mount = after.iter().find(|mount| mount.uid == uid).ok_or(replaced)?;
        let of_filesystem =
            after.iter().filter(|other| other.dev == mount.dev).map(|other| other.uid);
        let record_remount =
            |table: &Table| self.executor.records().note_remount(of_filesystem, &options, table);
        self.engine().last_table(record_remount);
        self.effect.mount = Some(uid);
        if spec.flags.insists_on_writing() && is_read_only(mount) {
            return Err(self.still_read_only().into());
        }
        self.warn_of_fault(mount);
        if let Some(flag) = unmet_flag(mount, spec.flags).filter(|_| spec.filesystem.is_some()) {
            self.warn(format!("a remount cannot give this filesystem the option {flag}"));
        }
        Ok(())
    }

    /// The mounts that the remount can change.
    fn mounts_remounted(&self, spec: &RemountSpec, table: &Table) -> Vec<Uid> {
        let Some(top) = table.visible_at(&self.target).map(|entry| &entry.mount) else {
            return Vec::new();
        };
        let is_of_tree = spec.recursive || spec.propagation.is_some();
        let mut mounts = if is_of_tree { table.subtree(top.uid) } else { vec![top.uid] };
        mounts.extend(
            table.of_dev(top.dev).filter(|uid| spec.filesystem.is_some() && *uid != top.uid),
        );
        mounts
    }

    fn still_read_only(&self) -> Failure {
        Failure::occupied(format!(
            "{} is still read-only, because its filesystem is: `mountscope why` says if it has failed",
            self.target
        ))
    }

    fn plan_remount(&self, spec: &RemountSpec, table: &Table) -> Result<(Uid, Remount), Failure> {
        let nothing =
            || Failure::occupied(format!("nothing is mounted on {} to remount", self.target));
        let mount = &*table.visible_at(&self.target).ok_or_else(nothing)?.mount;
        if spec.filesystem.is_some() {
            Boundary::new(self.allowed(), table).check_superblock_change(mount)?;
        } else if spec.flags.insists_on_writing() && mount.has_read_only_superblock() == Some(true)
        {
            return Err(self.still_read_only());
        }
        let changes =
            spec.filesystem.as_ref().map(|what| superblock_changes(what, mount)).transpose()?;
        let job = Remount {
            target: ExpectedTarget::of(mount),
            is_btrfs: mount.is_btrfs(),
            mount_flags: spec.flags.for_change_of(Flags::of_mount(&mount.options)),
            recursive: spec.recursive,
            propagation: spec.propagation,
            superblock: changes.map(|what| (superblock_switches(spec.flags, mount), what.into())),
            roots: self.roots(),
        };
        Ok((mount.uid, job))
    }
}

/// A remount often repeats the options of the mount's fstab line. Those that the kernel would refuse
/// now, although they change nothing, are left out.
fn superblock_changes(asked: &Filesystem, mount: &Mount) -> Result<Filesystem, Failure> {
    let mut what = Filesystem { fstype: mount.fstype.to_string(), ..asked.clone() };
    let is_overlay = what.is_overlay();
    let layers = if is_overlay { take_layers(&mut what.options) } else { Vec::new() };
    if !layers.is_empty() && !has_layers(mount, &layers) {
        return Err(Failure::occupied(format!(
            "{} has other layers, and a remount cannot change them",
            mount.target
        )));
    }
    let in_effect = if is_overlay || mount.is_fuse() { printed_options(mount) } else { Vec::new() };
    let is_for_loop = |option: &Text| {
        mount.is_on_disk() && matches!(split_option(option).0, b"offset" | b"sizelimit")
    };
    what.options.retain(|option| !in_effect.contains(option) && !is_for_loop(option));
    Ok(what)
}

fn superblock_switches(mut asked: Switches, mount: &Mount) -> Switches {
    // The kernel refuses a remount that names `dirsync`, so that flag is left out.
    asked.on -= Flags::DIRSYNC;
    // XFS and others take a remount that does not say `ro` as one that says `rw`.
    if !(asked.on | asked.off).contains(Flags::READ_ONLY) {
        asked.turn(Flags::READ_ONLY, mount.has_super_option(b"ro") == Some(true));
    }
    asked
}
