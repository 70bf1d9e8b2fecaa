//! Carries out a mount: plans it from the table, has a worker make it, and checks the result.
//!
//! If the target already holds a mount, `repeat` compares it with the request instead. If a mount
//! helper was run, `helper` works out what it did.

use std::sync::Arc;

use super::{Attempt, Detail, Halt};
use crate::{
    executor::{
        Failure, FailureKind,
        boundary::Boundary,
        matching::{ignored_by_kernel, is_read_only, never_writable},
        memory::Record,
    },
    table::{Mount, Table, Uid},
    worker::{
        protocol::{self, Found, Location, Mounted, Note, Site},
        spec::{DETECT_TYPE, MountSpec},
    },
};

enum Plan {
    /// The target already holds this mount, which must be compared with the request.
    Compare(Arc<Mount>),
    Refuse(Site, Failure),
    Make(Box<protocol::Mount>),
}

impl Attempt {
    /// Runs one round of a mount. The futures of the rarer branches are boxed. Otherwise they would
    /// enlarge this future, and every request would pay for copying it.
    pub(super) async fn mount(&mut self, spec: &MountSpec) -> Result<(), Halt> {
        let doubted = |table: &Table| self.mounts_involved(spec, table);
        let job = match self
            .plan(Detail::Data, doubted, |table| self.plan_mount(spec, table))
            .await?
        {
            Plan::Compare(present) => return Box::pin(self.accept(present.uid, spec)).await,
            Plan::Refuse(premise, failure) => return Box::pin(self.refuse(premise, failure)).await,
            Plan::Make(job) => *job,
        };
        self.refuse_if_source_failed(spec)?;
        let (sent, notes) = self.send_noting(job).await;
        match sent {
            Ok(Mounted::Attached { id, sources, warning }) => {
                warning.into_iter().for_each(|warning| self.warn(warning));
                self.confirm_attached(id, sources, spec).await
            }
            sent if notes.contains(&Note::HelperBegins) => {
                Box::pin(self.judge_helper(sent.map(drop), spec)).await
            }
            Err(halt @ Halt::StartOver(_))
            | Err(halt @ Halt::Failed(Failure { kind: FailureKind::Deadline, .. })) => {
                Box::pin(self.judge_interrupted(halt, spec)).await
            }
            sent => sent.map(drop),
        }
    }

    /// The mounts whose state decides what a new mount does: its parent, those that it would
    /// propagate to, and the one that has its source.
    fn mounts_involved(&self, spec: &MountSpec, table: &Table) -> Vec<Uid> {
        let parent = table.containing(&self.target).map(|entry| &*entry.mount);
        let echoes = parent.into_iter().flat_map(|parent| table.echoes_of(parent, &self.target));
        let origin = spec.bind_source().and_then(|source| table.containing(source));
        // A filesystem on a disk can make itself read-only, and no event shows that. So the source
        // of a bind is always checked if it is on a disk.
        let origin =
            origin.map(|it| &*it.mount).filter(|it| it.is_on_disk() || self.is_in_doubt(it));
        let parent = parent.filter(|parent| self.is_in_doubt(parent));
        echoes
            .map(|echo| echo.receiver)
            .chain(parent)
            .chain(origin)
            .map(|mount| mount.uid)
            .collect()
    }

    fn plan_mount(&self, spec: &MountSpec, table: &Table) -> Plan {
        if let Some(present) = table.visible_at(&self.target) {
            return Plan::Compare(present.mount.clone());
        }
        let target = Site::in_table(table, &self.target);
        let boundary = Boundary::new(self.allowed(), table);
        let refusal = boundary.check_mount(&self.target).err();
        if let Some(failure) = refusal.or_else(|| self.held_elsewhere(spec, table)) {
            return Plan::Refuse(target, failure);
        }
        let source = spec.bind_source();
        let origin = source.and_then(|source| table.containing(source)).map(|entry| &*entry.mount);
        let source_is_read_only = origin.and_then(|origin| {
            let is_known = origin.super_options.is_some() || origin.is_served();
            // A bind of a filesystem that can never be written to needs no flag to say so.
            let is_by_design = origin.is_read_only_by_design() && !origin.has_option(b"ro");
            (is_known || is_by_design).then(|| is_read_only(origin) && !is_by_design)
        });
        let may_be_btrfs =
            spec.filesystem().is_some_and(|it| matches!(&*it.fstype, "btrfs" | DETECT_TYPE));
        Plan::Make(Box::new(protocol::Mount {
            spec: spec.clone(),
            target,
            source_location: source.and_then(|source| Location::in_table(table, source)),
            source_is_read_only,
            source_is_private: origin.is_some_and(|origin| origin.propagation.is_empty()),
            btrfs_outside: if may_be_btrfs { boundary.btrfs_outside() } else { Vec::new() },
            roots: self.roots(),
        }))
    }

    /// Checks that the mount with this id, which the worker has attached, is the top one on the
    /// target. If it is not, another program has interfered, and the attempt starts over.
    async fn confirm_attached(
        &mut self,
        id: u32,
        layers: Vec<Found>,
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        self.effect.changed = true;
        let landed = self.look(|table| Some(table.visible_at(&self.target)?.mount.clone())).await?;
        let Some(mount) = landed.filter(|mount| mount.id == id) else {
            return Err(Halt::StartOver(
                "another program keeps moving, covering or removing the new mount",
            ));
        };
        Box::pin(self.undo_if_failed(&mount, spec)).await?;
        self.adopt(&mount, spec, false, layers)?;
        if self.has_replaced_stale { Box::pin(self.confirm_alive(&mount)).await } else { Ok(()) }
    }

    /// Works out what happened when the worker died or was stopped. It has made either the whole
    /// mount or none of it. If the target holds a mount, that could be someone else's, so it is
    /// compared with the request like any other.
    async fn judge_interrupted(&mut self, halt: Halt, spec: &MountSpec) -> Result<(), Halt> {
        let top = self.look(|table| Some(table.visible_at(&self.target)?.mount.uid)).await?;
        self.accept_late(top.ok_or(halt)?, spec).await
    }

    /// Makes `mount`, which the executor has created, the result of the operation. It records how
    /// the mount was made, so that a repeated request can be compared with it, and reports options
    /// that did not take effect.
    pub(super) fn adopt(
        &mut self,
        mount: &Mount,
        spec: &MountSpec,
        is_by_helper: bool,
        layers: Vec<Found>,
    ) -> Result<(), Halt> {
        (self.effect.changed, self.effect.mount) = (true, Some(mount.uid));
        self.made.clear();
        let was_read_only = is_read_only(mount);
        let ignored = self.executor.0.engine.last_table(|table| {
            let copied = table.subtree(mount.uid).split_off(1);
            let filesystem_options =
                spec.filesystem().map(|it| it.options.clone()).unwrap_or_default();
            let ignored = spec
                .filesystem()
                .and_then(|it| ignored_by_kernel(mount, spec.flags, &it.options, table));
            let (spec, options) = (spec.sealed(), mount.options.clone());
            let record = Record {
                spec,
                is_by_helper,
                options,
                filesystem_options,
                was_read_only,
                layers,
                copied,
            };
            self.executor.memory().note_made(mount.uid, record, table);
            ignored
        });
        ignored.into_iter().chain(never_writable(mount, spec.flags)).for_each(|it| self.warn(it));
        self.warn_of_trouble(mount);
        if !was_read_only || spec.flags.asks_for_read_only() || mount.is_read_only_by_design() {
            return Ok(());
        }
        let message = format!("{} was mounted, but the filesystem made it read-only", self.target);
        if spec.flags.insists_on_writing() {
            return Err(Failure::occupied(format!("{message}, and rw was asked for")).into());
        }
        self.effect.warning.get_or_insert(message);
        Ok(())
    }
}
