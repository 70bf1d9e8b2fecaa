//! Works out what a mount helper, such as `mount.nfs`, has done. Its exit status is no proof: a
//! helper can report success and mount nothing, or fail after it has mounted.

use std::sync::Arc;

use super::{Attempt, Detail, Halt};
use crate::{
    engine::View,
    executor::{Failure, FailureKind, boundary::Boundary},
    options::{Flags, Propagation},
    table::{Mount, Table},
    worker::{
        protocol::{Adjust, Follow, Site, Superblock, Unmount},
        spec::{MountSpec, UnmountMode},
    },
};

impl Attempt {
    /// Decides the result of a mount from what is on the target after a helper has run. `ended`
    /// says how the helper's worker ended.
    pub(super) async fn judge_helper(
        &mut self,
        ended: Result<(), Halt>,
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        let top = |view: &View<'_>| {
            let mount = view.table.visible_at(&self.target)?.mount.clone();
            let is_alone = view.table.parent_of(&mount).is_none_or(|it| it.target != self.target);
            // If no probe saw who made the mount, it counts as ours when the helper succeeded and
            // the mount is the only one on the target.
            let is_ours =
                view.is_made_by_descendant(mount.uid).unwrap_or(ended.is_ok() && is_alone);
            Some((mount, is_ours))
        };
        let has_failed =
            matches!(&ended, Err(Halt::Failed(failure)) if failure.kind != FailureKind::Deadline);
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
            Some((mount, true)) if has_failed => {
                (self.effect.changed, self.effect.mount) = (true, Some(mount.uid));
                ended
            }
            Some((mount, true)) => {
                self.effect.changed = true;
                self.is_finishing = true;
                // A FUSE server may have been killed along with its helper.
                if ended.is_err() && mount.is_served() {
                    self.probe(&mount).await?;
                }
                let mount = self.restrict(mount, spec).await?;
                self.adopt(&mount, spec, true, Vec::new())
            }
            Some(_) if has_failed => ended,
            Some((mount, false)) => self.accept_late(mount.uid, spec).await,
        }
    }

    /// Applies the requested restrictions and propagation to a helper's mount. Not every helper
    /// applies flags such as `ro` and `nosuid`, and none sets the propagation.
    async fn restrict(&self, mount: Arc<Mount>, spec: &MountSpec) -> Result<Arc<Mount>, Halt> {
        let current = |table: &Table| Some(table.entries_of([mount.uid].into_iter()).pop()?.mount);
        let look = || self.look_afresh(Detail::Data, |_| vec![mount.uid], current);
        let gone = || Halt::StartOver("another program keeps removing the new mount");
        let mount = look().await?.ok_or_else(gone)?;
        let restrictions = (spec.flags.on & Flags::RESTRICTIONS) - Flags::of_mount(&mount.options);
        let propagation = spec.propagation.filter(|it| *it != Propagation::Slave);
        if restrictions.is_empty() && propagation.is_none() {
            return Ok(mount);
        }
        let target = Site::of(&mount);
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
            let has_our_source = spec.filesystem().is_some_and(|it| it.source == source);
            let is_led_to = leads_to.as_ref() == Some(&mount.target);
            is_ours.map_or(is_led_to, |is_ours| is_ours && (is_led_to || has_our_source))
        };
        let Some((stray, _)) = newcomers.into_iter().rfind(is_stray) else { return Ok(()) };
        let (how, is_served) = (UnmountMode { lazy: true, force: false }, stray.is_served());
        let job = Unmount {
            target: Site::of(&stray),
            how,
            is_served,
            may_tear_down: true,
            flush: Vec::new(),
            roots: Vec::new(),
        };
        let outcome = match self.send_anyway(job).await {
            Ok(_) => "that mount has been removed",
            Err(_) => "that mount could not be removed, so unmount it by hand",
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
        let is_new =
            |mount: &Mount| view.origin_of(mount.uid).is_some_and(|it| it.time >= Some(self.began));
        let found = view.table.select(|mount| is_new(mount) && boundary.is_outside(&mount.target));
        found
            .into_iter()
            .map(|it| (it.mount.clone(), view.is_made_by_descendant(it.mount.uid)))
            .collect()
    }
}
