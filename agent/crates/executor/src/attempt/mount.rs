//! Carries out a mount: plans it from the table, has a worker make it, and checks the result.
//!
//! If the target already holds a mount, `repeat` compares it with the request instead. If a mount
//! helper was run, `helper` works out what it did.

use std::sync::Arc;

use mountscope_diagnosis::health::MountFailure;
use mountscope_model::{
    event::{Errno, Text, WireName},
    fstype::Driver,
    remedy,
    table::{Mount, Table, Uid},
};
use mountscope_sys::clock::{self, Monotonic};
use mountscope_worker::{
    protocol::{self, ExpectedTarget, Found, Location, Mounted, ProgressMessage, Unmount},
    spec::{DETECT_TYPE, Filesystem, MountSpec, UnmountMode},
};

use super::{Attempt, Detail, Halt};
use crate::{
    Failure, FailureKind,
    boundary::Boundary,
    matching::{ignored_by_kernel, is_read_only, never_writable},
    records::Record,
};

enum Plan {
    /// The target already holds this mount, which must be compared with the request.
    Compare(Arc<Mount>),
    Refuse(ExpectedTarget, Failure),
    Make(Box<protocol::Mount>),
}

/// Which program has made a new mount.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum MadeBy {
    Worker,
    Helper,
}

impl Attempt {
    /// Runs one round of a mount. The futures of the rarer branches are boxed. Otherwise they would
    /// enlarge this future, and every request would pay for copying it.
    pub(super) async fn mount(&mut self, spec: &MountSpec) -> Result<(), Halt> {
        let to_reread = |table: &Table| self.mounts_involved(spec, table);
        let plan = self.plan(Detail::Data, to_reread, |table| self.plan_mount(spec, table)).await?;
        let job = match plan {
            Plan::Compare(present) => return Box::pin(self.accept(present.uid, spec)).await,
            Plan::Refuse(expected, failure) => {
                return Box::pin(self.refuse(expected, failure)).await;
            }
            Plan::Make(job) => *job,
        };
        self.refuse_if_source_failed(spec)?;
        let started = clock::monotonic();
        let (mut sent, progress) = self.send_creating_target(job).await;
        if let (Err(Halt::Failed(failure)), Some(what)) = (&mut sent, spec.filesystem()) {
            self.explain(failure, what, started);
        }
        match sent {
            Ok(Mounted::Attached { id, sources, warning }) => {
                if let Some(warning) = warning {
                    self.warn(warning);
                }
                self.confirm_attached(id, sources, spec).await
            }
            sent if progress.contains(&ProgressMessage::HelperBegins) => {
                Box::pin(self.judge_helper(sent.map(drop), spec)).await
            }
            Err(halt @ Halt::StartOver(_))
            | Err(halt @ Halt::Failed(Failure { kind: FailureKind::Deadline, .. })) => {
                Box::pin(self.judge_interrupted(halt, spec)).await
            }
            sent => sent.map(drop),
        }
    }

    /// Adds what the kernel has logged, what holds a busy device, and the next step.
    fn explain(&self, failure: &mut Failure, what: &Filesystem, started: Monotonic) {
        if failure.kind != FailureKind::Refused {
            return;
        }
        let mut explanation = self.checker().explain_failure(&MountFailure {
            source: Some(&what.source),
            fstype: Some(&what.fstype.as_str().into()),
            errno: Errno::from_name(&failure.error.code),
            started,
            ended: clock::monotonic(),
        });
        // The kernel's log is not given the request's secrets to mask, so it is left out if there are any.
        explanation.logged.take_if(|_| !what.secrets.is_empty());
        let message = &mut failure.error.message;
        message.push_str(&explanation.in_words());
        // The worker's own message has advice for a server's refusal.
        if what.source.starts_with(b"/dev/") && !explanation.remedies.is_empty() {
            message.push_str(&format!(
                ". To fix it, {}",
                remedy::in_a_sentence(&explanation.remedies)
            ));
        }
    }

    /// The mounts whose state decides what a new mount does: its parent, those that it would
    /// propagate to, and the one that has its source.
    fn mounts_involved(&self, spec: &MountSpec, table: &Table) -> Vec<Uid> {
        let parent = table.containing(&self.target).map(|entry| &*entry.mount);
        let copies =
            parent.into_iter().flat_map(|parent| table.propagated_paths(parent, &self.target));
        let origin = spec.bind_source().and_then(|source| table.containing(source));
        // A filesystem on a disk can make itself read-only, and no event shows that. So the source
        // of a bind is always checked if it is on a disk.
        let origin = origin
            .map(|entry| &*entry.mount)
            .filter(|origin| origin.is_on_disk() || self.needs_rereading(origin));
        let parent = parent.filter(|parent| self.needs_rereading(parent));
        copies
            .map(|copy| copy.receiver)
            .chain(parent)
            .chain(origin)
            .map(|mount| mount.uid)
            .collect()
    }

    fn plan_mount(&self, spec: &MountSpec, table: &Table) -> Plan {
        if let Some(present) = table.visible_at(&self.target) {
            return Plan::Compare(present.mount.clone());
        }
        let target = ExpectedTarget::in_table(table, &self.target);
        let boundary = Boundary::new(self.allowed(), table);
        let refusal = boundary.check_mount(&self.target).err();
        if let Some(failure) = refusal.or_else(|| self.held_elsewhere(spec, table)) {
            return Plan::Refuse(target, failure);
        }
        let source = spec.bind_source();
        let origin = source.and_then(|source| table.containing(source)).map(|entry| &*entry.mount);
        let source_is_read_only = origin.and_then(|origin| {
            let is_known = origin.super_options.is_some() || origin.is_remote();
            // A bind of a filesystem that can never be written to needs no flag to say so.
            let is_by_design = origin.is_read_only_by_design() && !origin.has_option(b"ro");
            (is_known || is_by_design).then(|| is_read_only(origin) && !is_by_design)
        });
        let may_be_btrfs = spec.filesystem().is_some_and(|what| {
            what.fs_type().driver == Driver::Btrfs || what.fstype == DETECT_TYPE
        });
        Plan::Make(Box::new(protocol::Mount {
            spec: spec.clone(),
            target,
            source_location: source.and_then(|source| Location::in_table(table, source)),
            source_is_read_only,
            source_is_btrfs: origin.is_some_and(Mount::is_btrfs),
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
        if let Err(halt) = self.adopt(&mount, spec, MadeBy::Worker, layers) {
            return Box::pin(self.roll_back(&mount, halt)).await;
        }
        if self.has_replaced_stale { Box::pin(self.confirm_alive(&mount)).await } else { Ok(()) }
    }

    /// Works out what happened when the worker died or was stopped. It has made either the whole
    /// mount or none of it. If the target holds a mount, that could be someone else's, so it is
    /// compared with the request like any other.
    async fn judge_interrupted(&mut self, halt: Halt, spec: &MountSpec) -> Result<(), Halt> {
        let top = self.look(|table| Some(table.visible_at(&self.target)?.mount.uid)).await?;
        self.accept_late(top.ok_or(halt)?, spec).await
    }

    /// Removes a mount that this attempt has made, and then fails with `halt`. If it stayed, it could be
    /// weaker than was asked for, and would make every retry a conflict.
    pub(super) async fn roll_back(&mut self, mount: &Mount, mut halt: Halt) -> Result<(), Halt> {
        self.effect.changed = !self.discard(mount, self.roots()).await;
        self.effect.mount = self.effect.changed.then_some(mount.uid);
        if self.effect.changed
            && let Halt::Failed(failure) = &mut halt
        {
            failure.error.message += "; the mount that it made could not be removed, so unmount it";
        }
        Err(halt)
    }

    /// Detaches a mount even if the deadline has passed, and says whether it has gone.
    pub(super) async fn discard(&self, mount: &Mount, roots: Vec<Text>) -> bool {
        let job = Unmount {
            target: ExpectedTarget::of(mount),
            how: UnmountMode::LAZY,
            is_remote: mount.is_remote(),
            may_tear_down: true,
            flush: Vec::new(),
            roots,
        };
        self.send_anyway(job).await.is_ok()
            || self.look(|table| table.get(mount.uid).is_none()).await.unwrap_or(false)
    }

    /// Makes `mount`, which the executor has created, the result of the operation. It records how
    /// the mount was made, so that a repeated request can be compared with it, and reports options
    /// that did not take effect. This fails if the mount is of no use to the request.
    pub(super) fn adopt(
        &mut self,
        mount: &Mount,
        spec: &MountSpec,
        made_by: MadeBy,
        layers: Vec<Found>,
    ) -> Result<(), Halt> {
        self.refuse_if_new_failed(mount, spec)?;
        let was_read_only = is_read_only(mount);
        let is_forced_read_only =
            was_read_only && !spec.flags.asks_for_read_only() && !mount.is_read_only_by_design();
        if is_forced_read_only && spec.flags.insists_on_writing() {
            let message = format!(
                "{} was not mounted, because the filesystem made it read-only, and rw was asked for",
                self.target
            );
            return Err(Failure::occupied(message).into());
        }
        self.effect.changed = true;
        self.effect.mount = Some(mount.uid);
        self.made.clear();
        let ignored = self.engine().last_table(|table| {
            let copied = table.subtree(mount.uid).split_off(1);
            let ignored = spec
                .filesystem()
                .and_then(|what| ignored_by_kernel(mount, spec.flags, &what.options, table));
            let spec = spec.without_secrets();
            let filesystem_options =
                spec.filesystem().map(|what| what.options.clone()).unwrap_or_default();
            let record = Record {
                spec,
                is_by_helper: made_by == MadeBy::Helper,
                options: mount.options.clone(),
                filesystem_options,
                was_read_only,
                layers,
                copied,
            };
            self.executor.records().note_made(mount.uid, record, table);
            ignored
        });
        for warning in ignored.into_iter().chain(never_writable(mount, spec.flags)) {
            self.warn(warning);
        }
        self.warn_of_fault(mount);
        if is_forced_read_only {
            let message =
                format!("{} was mounted, but the filesystem made it read-only", self.target);
            self.effect.warning.get_or_insert(message);
        }
        Ok(())
    }
}
