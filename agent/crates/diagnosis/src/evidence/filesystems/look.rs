//! One look at one filesystem, which brings its record up to date. It touches no mount and never waits.

use std::{sync::Arc, time::Duration};

use mountscope_model::{
    event::{Health, Text},
    fstype::{Class, Driver},
    table::{Dev, Mount},
};
use tokio::time::Instant;

use super::{
    AllMounts, Backing, Details, Filesystems, Layers, Pace, Unwell,
    schedule::{Schedule, Signs},
};
use crate::health::{
    Fault, FilesystemToCheck, Part, Verdict, needs_asking,
    passive::{Condition, PassiveChecks, UnknownReason},
};

/// How many filesystems are looked at before the event loop gets to run.
const BATCH: usize = 200;
/// A filesystem that is alive without a known mount is remembered this long, for a container that may have it.
const UNMOUNTED_IS_KEPT: Duration = Duration::from_secs(60);

impl Filesystems {
    /// Looks at some of the filesystems that wait for it, and says whether there were any.
    pub fn look_at_some(&mut self) -> bool {
        let batch: Vec<Dev> = self.outdated.extract_if(|_| true).take(BATCH).collect();
        self.look_at(&batch);
        if self.outdated.is_empty() {
            self.outdated.shrink_to(BATCH);
        }
        !batch.is_empty()
    }

    pub(super) fn look_at(&mut self, filesystems: &[Dev]) {
        let passive = self.checker.passive.as_of(std::time::Instant::now());
        for dev in filesystems.iter().copied() {
            self.put_off.remove(&dev);
            let (mount, is_at_home) = self.engine.last_table(|home| {
                let mount = AllMounts { home, containers: &self.containers }.of(dev).next();
                (mount.map(|located| located.mount().clone()), home.of_dev(dev).next().is_some())
            });
            match mount {
                Some(mount) if mount.is_virtual() => self.forget(dev),
                Some(mount) => self.look_at_mounted(&mount, is_at_home, &passive),
                None => self.look_at_unmounted(dev, &passive),
            }
        }
    }

    fn look_at_mounted(&mut self, mount: &Arc<Mount>, is_at_home: bool, passive: &PassiveChecks) {
        let dev = mount.dev;
        let now = Instant::now();
        let condition = passive.own_condition(dev, Some(mount));
        let division = self.checker.division(dev, &condition);
        let mut parts = self.engine.last_table(|home| {
            AllMounts { home, containers: &self.containers }.parts_of(dev, division.as_ref())
        });
        if let Some(whole) =
            parts.iter_mut().find(|part| !part.is_writable && part.part == Part::Whole)
        {
            whole.is_writable = self.is_upper_layer(dev);
        }
        let verdicts: Vec<Verdict> =
            parts.iter().map(|part| self.checker.verdict(part, &condition)).collect();
        let is_asked = parts.iter().any(|part| needs_asking(part, &condition));
        let is_pending = self.checker.statfs.is_pending(dev);
        let is_silent = verdicts.iter().any(|verdict| verdict.faults.contains(&Fault::Silent));
        let answers: Vec<_> = parts
            .iter()
            .filter(|_| is_asked)
            .map(|part| self.checker.statfs.answers(dev, &part.part))
            .collect();
        // The probes follow a silent NFS server by themselves, and a check would only be one more stuck process.
        let has_answered_badly = verdicts.iter().zip(&answers).any(|(verdict, answers)| {
            verdict.faults.iter().any(|fault| {
                *fault != Fault::Damaged
                    && (*fault != Fault::Silent || answers.silent_since.is_some())
            })
        });
        // A quota is read without touching a mount, so a new one need not wait for its turn. And an NFS directory that
        // has been mounted anew under its old name has probably left the old one stale.
        let is_urgent = |part: &FilesystemToCheck| match &part.part {
            Part::Project(_) => part.is_writable,
            Part::Root(name, root) => parts.iter().any(
                |other| matches!(&other.part, Part::Root(same, old) if same == name && old != root),
            ),
            _ => false,
        };
        let has_new_part = parts.iter().zip(&answers).any(|(part, answers)| {
            answers.reply.is_none() && answers.obstacle.is_none() && is_urgent(part)
        });

        let stuck_after = self.engine.stuck_after();
        self.records.entry(dev).or_default().was_at_home |= is_at_home;
        let mut details = self.take_details(dev);
        details.schedule =
            is_asked.then(|| details.schedule.take().unwrap_or_else(|| Schedule::new(now)));
        let requests = if is_asked { waiting_requests(&condition) } else { 0 };
        // The next answer shows whether a silence that has ended was an outage, or how slow the server is.
        let was_silent =
            details.unwell.iter().any(|unwell| unwell.verdict.faults.contains(&Fault::Silent));
        if let Some(schedule) = &mut details.schedule {
            schedule.follow(
                Signs { has_requests: requests > 0, has_answered_badly },
                stuck_after,
                now,
            );
            if has_new_part && !is_pending || was_silent && !is_silent {
                schedule.ask_now(now);
            }
        }
        let is_blind = matches!(
            condition.unknown_reason,
            Some(UnknownReason::NotUnderstood | UnknownReason::NoSysfs)
        );
        details.is_out_of_reach =
            !is_pending && answers.iter().any(|answers| answers.obstacle.is_some());
        let is_unanswerable = requests > 0 && details.is_out_of_reach;
        let unwell = |(part, verdict): (FilesystemToCheck, Verdict)| Unwell {
            path: (!part.is_covered).then(|| part.path_from_host()),
            is_blind_spot: is_blind || is_unanswerable,
            part: part.part,
            verdict,
        };
        let unwell = parts
            .into_iter()
            .zip(verdicts)
            .filter(|(_, verdict)| verdict.health() != Health::Ok)
            .map(unwell)
            .collect();
        // One of the requests may be our own health check.
        let others = requests.saturating_sub(is_pending.into());
        self.news.of_health |= is_silent && details.waiting_requests != others;
        details.waiting_requests = others;
        details.division = division;
        details.last_mount = mount.is_remote().then(|| mount.clone());
        details.unmounted_since = None;
        let is_undecided = (requests > 0 || is_pending) && !is_silent;
        self.store(dev, condition, details, unwell, is_undecided);
    }

    /// A filesystem can outlive its mounts: as a layer of an overlay, in a container that is not known yet, or
    /// because something waits for its server.
    fn look_at_unmounted(&mut self, dev: Dev, passive: &PassiveChecks) {
        self.checker.statfs.abandon(dev);
        let is_layer = self.is_layer(dev);
        if !is_layer && !self.records.contains_key(&dev) {
            self.forget(dev);
            self.undecided.extend(self.checker.statfs.is_pending(dev).then_some(dev));
            return;
        }
        let mut details = self.take_details(dev);
        // Only the superblock that was known can be of interest, so no search is made for another.
        let known_only = self.checker.passive.as_of(self.began);
        let condition = if is_layer { passive } else { &known_only }
            .own_condition(dev, details.last_mount.as_deref());
        let is_alive = condition.superblock_state.is_some() || condition.waiting_requests.is_some();
        let requests = condition.waiting_requests.or(condition
            .superblock_state
            .as_ref()
            .and_then(|state| Some(state.connection?.in_flight)));
        let silent_since = self.checker.statfs.settle_silence(dev, self.engine.stuck_after());
        let mut verdict = Verdict::of_condition(&condition, self.is_upper_layer(dev));
        if silent_since.is_some() && requests > Some(0) && condition.fault.is_none() {
            verdict =
                Verdict { faults: vec![Fault::Silent], waiting_since: silent_since, ..verdict };
        } else if !is_layer {
            verdict.faults.clear();
        }
        self.news.needs_containers |= is_alive && !is_layer && details.unmounted_since.is_none();
        let unmounted_for = details.unmounted_since.get_or_insert_with(Instant::now).elapsed();
        let is_pending = self.checker.statfs.is_pending(dev);
        if !is_alive && !is_pending
            || !is_layer
                && verdict.faults.is_empty()
                && unmounted_for >= UNMOUNTED_IS_KEPT
                && !self.waited_for.contains_key(&dev)
        {
            return self.forget(dev);
        }
        details.unmounted_since.take_if(|_| is_layer);
        details.schedule = None;
        details.waiting_requests = requests.unwrap_or(0);
        // An overlay passes no question on to its lower layers.
        let is_out_of_reach = is_layer
            && is_alive
            && verdict.faults.is_empty()
            && condition.fs_type.is_some_and(|fs_type| fs_type.is_remote());
        let path = is_out_of_reach.then(|| self.path_to_overlay_on(dev)).flatten();
        if path.is_some() {
            verdict.unknown = Some(
                "a layer of this overlay is mounted nowhere, so its server cannot be asked"
                    .to_owned(),
            );
        }
        let is_blind_spot = path.is_some() && requests > Some(0);
        let is_unwell = !verdict.faults.is_empty() || path.is_some();
        let unwell =
            is_unwell.then_some(Unwell { part: Part::Whole, verdict, path, is_blind_spot });
        self.store(dev, condition, details, Vec::from_iter(unwell), is_pending);
    }

    fn path_to_overlay_on(&self, layer: Dev) -> Option<Text> {
        let overlays = self.overlays.iter().filter(|(_, layers)| layers.has(layer));
        self.engine.last_table(|home| {
            let mounts = overlays.flat_map(|(overlay, _)| {
                AllMounts { home, containers: &self.containers }.of(*overlay)
            });
            mounts
                .filter(|located| !located.is_covered())
                .map(|located| located.to_check(home).path_from_host())
                .min()
        })
    }

    fn is_upper_layer(&self, dev: Dev) -> bool {
        self.overlays.values().any(|layers| layers.upper == Some(dev))
    }

    fn take_details(&mut self, dev: Dev) -> Box<Details> {
        self.records.get_mut(&dev).and_then(|record| record.details.take()).unwrap_or_default()
    }

    fn store(
        &mut self,
        dev: Dev,
        condition: Condition,
        mut details: Box<Details>,
        unwell: Vec<Unwell>,
        is_undecided: bool,
    ) {
        let is_told = |unwell: &&Unwell| unwell.is_blind_spot || !unwell.verdict.faults.is_empty();
        self.news.of_health |=
            !details.unwell.iter().filter(is_told).eq(unwell.iter().filter(is_told));
        let faults = || unwell.iter().flat_map(|unwell| &unwell.verdict.faults);
        let former = || details.unwell.iter().flat_map(|unwell| &unwell.verdict.faults);
        // A fault of another kind gets an alert of its own, and may have another cause.
        let is_new = |fault: &Fault| former().all(|former| former.kind() != fault.kind());
        if faults().next().is_none() {
            self.sick.remove(&dev);
        } else if self.sick.insert(dev) || faults().any(is_new) {
            self.news.needs_containers |= self.is_in_scope(dev);
        }
        // A stall is timed by comparing looks.
        let is_stalled = faults()
            .any(|fault| matches!(fault, Fault::Frozen | Fault::Suspended(_) | Fault::NoProgress));
        let is_open = matches!(
            condition.unknown_reason,
            Some(UnknownReason::Waiting | UnknownReason::NotFound)
        );
        if is_undecided || is_stalled || is_open {
            self.undecided.insert(dev);
        } else {
            self.undecided.remove(&dev);
        }
        let state = condition.superblock_state;
        let is_overlay = condition.fs_type.is_some_and(|fs_type| fs_type.driver == Driver::Overlay);
        let layers =
            state.as_ref().filter(|state| is_overlay && state.is_understood).map(|state| Layers {
                upper: state.upper_layer,
                lower: state.lower_layers.clone(),
                has_lost_upper: state.has_lost_upper_layer,
                has_lost_lower: state.has_lost_lower_layer,
            });
        self.set_layers(dev, layers);
        details.unwell = unwell;
        let server = details.last_mount.as_ref().map(|mount| mount.fs_type()).or(condition.fs_type);
        match server.filter(|fs_type| fs_type.is_remote()) {
            Some(fs_type) => self.backings.insert(dev, Backing::Server(fs_type.driver)),
            None if condition.disks.is_empty() => self.backings.remove(&dev),
            None => self.backings.insert(dev, Backing::Disks(condition.disks.clone())),
        };
        details.disks = condition.disks;
        let is_plain =
            condition.fs_type.is_some_and(|fs_type| fs_type.class == Class::Memory) || is_overlay;
        let has_details = !(details.unwell.is_empty()
            && details.former_mounts.is_empty()
            && details.schedule.is_none()
            && details.unmounted_since.is_none());
        let record = self.records.entry(dev).or_default();
        record.watch = state.map(|state| state.watch);
        record.pace =
            if is_plain && details.unwell.iter().all(|unwell| unwell.verdict.faults.is_empty()) {
                Pace::Seldom
            } else {
                Pace::Often
            };
        record.details = (!is_plain || has_details).then_some(details);
    }

    fn set_layers(&mut self, overlay: Dev, layers: Option<Layers>) {
        if self.overlays.get(&overlay) == layers.as_ref() {
            return;
        }
        let before = self.overlays.remove(&overlay);
        for changed in before.iter().chain(&layers) {
            self.outdated.extend(changed.all());
            self.news.of_health |= changed.has_lost_upper
                || changed.has_lost_lower
                || changed.all().any(|layer| self.sick.contains(&layer));
        }
        self.overlays.extend(layers.map(|layers| (overlay, layers)));
    }

    fn forget(&mut self, dev: Dev) {
        let record = self.records.remove(&dev);
        self.gone.extend(record.is_some().then_some(dev));
        self.backings.remove(&dev);
        let details = record.and_then(|record| record.details);
        self.news.of_health |=
            self.sick.remove(&dev) || details.is_some_and(|details| !details.unwell.is_empty());
        self.undecided.remove(&dev);
        self.set_layers(dev, None);
        if !self.checker.statfs.is_pending(dev) {
            self.checker.statfs.forget(dev);
        }
    }
}

/// How many requests wait for a FUSE or an SMB server.
fn waiting_requests(condition: &Condition) -> u32 {
    match condition.superblock_state.as_ref().and_then(|state| state.connection) {
        Some(smb) => smb.in_flight.max((!smb.is_up).into()),
        None => condition.waiting_requests.unwrap_or(0),
    }
}
