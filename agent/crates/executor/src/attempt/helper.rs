//! Works out what a mount helper, such as `mount.nfs`, has done. Its exit status is no proof: a
//! helper can report success and mount nothing, or fail after it has mounted.

use std::sync::Arc;

use mountscope_engine::View;
use mountscope_model::{
    options::{Flags, Propagation},
    secrets,
    table::{Mount, Table},
};
use mountscope_worker::{
    protocol::{Adjust, ExpectedTarget, Follow, Superblock},
    spec::MountSpec,
};

use super::{Attempt, Detail, Halt, mount::MadeBy};
use crate::{Failure, FailureKind, boundary::Boundary, matching::has_source};

/// How a helper that has not failed came to its end.
#[derive(Clone, Copy, Eq, PartialEq)]
enum HelperEnd {
    Succeeded,
    /// Its worker died, or was stopped at the deadline.
    Interrupted,
}

impl Attempt {
    /// Decides the result of a mount from what is on the target after a helper has run. `ended`
    /// says how the helper's worker ended.
    pub(super) async fn judge_helper(
        &mut self,
        ended: Result<(), Halt>,
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        let has_failed =
            matches!(&ended, Err(Halt::Failed(failure)) if failure.kind != FailureKind::Deadline);
        let top = |view: &View<'_>| {
            let mount = view.table.visible_at(&self.target)?.mount.clone();
            let is_alone =
                view.table.parent_of(&mount).is_none_or(|parent| parent.target != self.target);
            // If no probe saw who made the mount, it counts as ours when it is the only one on the target,
            // and the helper has either succeeded or was given the source that it has.
            let has_our_source = spec.filesystem().is_some_and(|what| has_source(&mount, what));
            let is_likely_ours = is_alone && (ended.is_ok() || has_failed && has_our_source);
            let is_ours = view.is_made_by_descendant(mount.uid).unwrap_or(is_likely_ours);
            Some((mount, is_ours))
        };
        match self.ask(top).await? {
            None => {
                self.undo_if_led_outside(spec).await?;
                ended?;
                let message = format!(
                    "the helper reported success, but nothing is mounted on {}",
                    self.target
                );
                Err(Failure::new(FailureKind::Refused, message).into())
            }
            Some((mount, true)) => {
                self.effect.changed = true;
                self.is_finishing = true;
                let accepted = match ended {
                    Err(halt) if has_failed => Err(halt),
                    Err(_) => self.accept_from_helper(&mount, HelperEnd::Interrupted, spec).await,
                    Ok(()) => self.accept_from_helper(&mount, HelperEnd::Succeeded, spec).await,
                };
                match accepted {
                    Err(halt @ Halt::Failed(_)) => self.roll_back_all(mount, halt).await,
                    accepted => accepted,
                }
            }
            Some(_) if has_failed => ended,
            Some((mount, false)) => self.accept_late(mount.uid, spec).await,
        }
    }

    async fn accept_from_helper(
        &mut self,
        mount: &Arc<Mount>,
        end: HelperEnd,
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        // A FUSE server may have been killed along with its helper.
        if end == HelperEnd::Interrupted && mount.is_remote() {
            self.check_health(mount).await?;
        }
        let mount = self.restrict(mount.clone(), spec).await?;
        self.adopt(&mount, spec, MadeBy::Helper, Vec::new())
    }

    /// As [`Self::roll_back`], for a helper that may have stacked several mounts on the target.
    async fn roll_back_all(&mut self, mut mount: Arc<Mount>, halt: Halt) -> Result<(), Halt> {
        loop {
            let beneath = |view: &View<'_>| {
                let parent =
                    view.table.parent_of(&mount).filter(|parent| parent.target == self.target)?;
                view.is_made_by_descendant(parent.uid)?.then(|| Arc::new(parent.clone()))
            };
            match self.ask(beneath).await? {
                Some(next) if self.discard(&mount, self.roots()).await => mount = next,
                _ => return self.roll_back(&mount, halt).await,
            }
        }
    }

    /// Applies the requested restrictions and propagation to a helper's mount. Not every helper
    /// applies flags such as `ro` and `nosuid`, and none sets the propagation.
    async fn restrict(&self, mount: Arc<Mount>, spec: &MountSpec) -> Result<Arc<Mount>, Halt> {
        let current = |table: &Table| Some(table.entries_of([mount.uid].into_iter()).pop()?.mount);
        let look = || self.reread_and_look(Detail::Data, |_| vec![mount.uid], current);
        let gone = || Halt::StartOver("another program keeps removing the new mount");
        let mount = look().await?.ok_or_else(gone)?;
        let restrictions = (spec.flags.on & Flags::RESTRICTIONS) - Flags::of_mount(&mount.options);
        let propagation = spec.propagation.filter(|propagation| *propagation != Propagation::Slave);
        if restrictions.is_empty() && propagation.is_none() {
            return Ok(mount);
        }
        let target = ExpectedTarget::of(&mount);
        self.send(Adjust { target, restrictions, propagation, roots: self.roots() }).await?;
        look().await?.ok_or_else(gone)
    }

    /// A helper that walks its target's plain path can be led out of the allowed directories by a
    /// symlink that is swapped in while it runs. What it has mounted there is then taken away.
    async fn undo_if_led_outside(&self, spec: &MountSpec) -> Result<(), Halt> {
        let newcomers = self.ask(|view| self.new_mounts_outside(view)).await?;
        if newcomers.is_empty() {
            return Ok(());
        }
        let leads_to = self.send_anyway(Follow(self.target.clone())).await.ok();
        let is_stray = |(mount, is_ours): &(Arc<Mount>, Option<bool>)| {
            // If the symlink has been swapped back, the target no longer leads to the stray mount.
            // It can then be recognised only by who made it and by its source.
            let source = Superblock::of(mount).source;
            let has_our_source = spec.filesystem().is_some_and(|what| {
                *secrets::mask_source(&what.source, what.fstype.as_bytes()) == *source
            });
            let is_led_to = leads_to.as_ref() == Some(&mount.target);
            is_ours.map_or(is_led_to, |is_ours| is_ours && (is_led_to || has_our_source))
        };
        let Some((stray, _)) = newcomers.into_iter().rfind(is_stray) else { return Ok(()) };
        let outcome = if self.discard(&stray, Vec::new()).await {
            "that mount has been removed"
        } else {
            "that mount could not be removed, so unmount it by hand"
        };
        let message = format!(
            "{} was the helper's target, but it mounted on {}, as a swapped symlink can make it do. That is \
             outside the directories given by --allow-under: {outcome}",
            self.target, stray.target
        );
        Err(Failure::new(FailureKind::Outside, message).into())
    }

    /// The mounts outside the allowed directories that have come since this attempt began, each with
    /// whether one of our helpers made it.
    fn new_mounts_outside(&self, view: &View<'_>) -> Vec<(Arc<Mount>, Option<bool>)> {
        let boundary = Boundary::new(self.allowed(), view.table);
        let is_new = |mount: &Mount| {
            view.origin_of(mount.uid).is_some_and(|origin| origin.time >= Some(self.began))
        };
        let found = view.table.select(|mount| is_new(mount) && boundary.is_outside(&mount.target));
        found
            .into_iter()
            .map(|entry| (entry.mount.clone(), view.is_made_by_descendant(entry.mount.uid)))
            .collect()
    }
}
