//! Works out what a mount helper has done, which its exit status does not prove.

use std::sync::Arc;

use super::{Attempt, Detail, Halt};
use crate::{
    engine::Engine,
    event::Text,
    executor::{Failure, FailureKind, boundary::Boundary},
    options::{Flags, Propagation},
    table::{Mount, Table},
    worker::{
        protocol::{Adjust, Note, Site, Unmount},
        spec::{MountSpec, UnmountMode},
    },
};

impl Attempt {
    /// `ended` says how the helper's worker ended.
    pub(super) async fn judge_helper(
        &mut self,
        ended: Result<(), Halt>,
        notes: &[Note],
        spec: &MountSpec,
    ) -> Result<(), Halt> {
        let top = |engine: &mut Engine| {
            let mount = engine.table().visible_at(&self.target)?.mount.clone();
            let is_alone =
                engine.table().parent_of(&mount).is_none_or(|it| it.target != self.target);
            // Where no probe saw who mounted it, a helper's success is taken as its word for one mount.
            let is_ours =
                engine.is_made_by_descendant(mount.uid).unwrap_or(ended.is_ok() && is_alone);
            Some((mount, is_ours))
        };
        let has_failed =
            matches!(&ended, Err(Halt::Failed(failure)) if failure.kind != FailureKind::Deadline);
        match self.ask(top).await? {
            None => {
                self.undo_if_led_outside(notes).await?;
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
                let mount = self.restrict(mount, spec).await?;
                self.adopt(&mount, spec, true, Vec::new())
            }
            Some(_) if has_failed => ended,
            Some(_) => {
                let halt =
                    ended.err().unwrap_or(Halt::StartOver("another program keeps mounting there"));
                self.judge_interrupted(halt, spec).await
            }
        }
    }

    /// Not every helper applies flags such as `ro` and `nosuid`, and none applies a propagation.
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
        self.send_anyway(Adjust { target, restrictions, propagation, roots: self.roots() }).await?;
        look().await?.ok_or_else(gone)
    }

    /// A helper that needs its target's plain path can be led out of the allowed directories by a
    /// symlink that is swapped in while it runs. What it has mounted there is then taken away.
    async fn undo_if_led_outside(&self, notes: &[Note]) -> Result<(), Halt> {
        let swapped = notes.iter().find_map(|note| match note {
            Note::TargetSwapped(leads_to) => Some(leads_to.as_ref()),
            _ => None,
        });
        let Some(leads_to) = swapped else { return Ok(()) };
        let Some(stray) = self.ask(|engine| self.find_stray(engine, leads_to)).await? else {
            return Ok(());
        };
        let (how, is_served) = (UnmountMode { lazy: true, force: false }, stray.is_served());
        let job = Unmount {
            target: Site::of(&stray),
            how,
            is_served,
            flush: Vec::new(),
            roots: Vec::new(),
        };
        let outcome = match self.send_anyway(job).await {
            Ok(_) => "that mount has been removed",
            Err(_) => "that mount could not be removed, so unmount it by hand",
        };
        let message = format!(
            "{} was swapped for a symlink while the helper ran, which led it to mount on {}, \
             outside the directories given by --allow-under: {outcome}",
            self.target, stray.target
        );
        Err(Failure::new(FailureKind::Outside, message).into())
    }

    /// A mount outside that came while the helper ran. It is the helper's if a probe says so, and
    /// the target leads to it or has been swapped back. Without probes, the target must lead to it.
    fn find_stray(&self, engine: &Engine, leads_to: Option<&Text>) -> Option<Arc<Mount>> {
        let table = engine.table();
        let boundary = Boundary::new(&self.executor.0.roots.real, table);
        let is_new = |mount: &Mount| {
            engine.origin_of(mount.uid).is_some_and(|it| it.time >= Some(self.began))
        };
        let is_stray = |mount: &Mount| {
            let is_led_to = leads_to == Some(&mount.target);
            let is_swapped_back = leads_to.is_none_or(|path| !boundary.is_outside(path));
            engine
                .is_made_by_descendant(mount.uid)
                .map_or(is_led_to, |is_ours| is_ours && (is_led_to || is_swapped_back))
        };
        let strays = table
            .select(|mount| is_new(mount) && boundary.is_outside(&mount.target) && is_stray(mount));
        strays.into_iter().next_back().map(|entry| entry.mount)
    }
}
