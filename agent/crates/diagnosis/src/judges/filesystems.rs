//! One finding for each fault of each filesystem, with its mounts in all namespaces and the overlays on it. A server
//! that does not answer is left to `servers`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use mountscope_engine::findings::{Affected, Draft, Id};
use mountscope_model::{
    event::{Facts, FindingKind},
    fstype::Driver,
    remedy::Unmounts,
    table::{Dev, Mount, Table},
};

use super::Evidence;
use crate::{
    evidence::filesystems::{AllMounts, Details, Layers, Located},
    health::{Fault, Part, Situation, Verdict},
};

/// One fault of one filesystem, and the parts that have it.
pub struct Case<'a> {
    pub dev: Dev,
    pub fault: &'a Fault,
    pub verdict: &'a Verdict,
    pub details: &'a Details,
    parts: Vec<&'a Part>,
}

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let cases =
        cases(evidence).into_iter().filter(|case| case.fault.kind() != FindingKind::Unresponsive);
    let finding = |case: Case<'_>| {
        let server =
            if case.verdict.driver == Driver::Fuse { "its FUSE server" } else { "its server" };
        let mut draft =
            case.draft(evidence, server, false).filter(|draft| !draft.affected.is_empty())?;
        let alert = &mut draft.alerts[0];
        match draft.kind {
            // A filesystem that goes from the one to the other has had one fault.
            FindingKind::Failed | FindingKind::ReadOnly => alert.subject = Id::of(case.dev),
            // A freeze or a suspension that nobody waits for is a snapshot, and does no harm.
            FindingKind::Stalled => {
                alert.after = draft.began.map(|_| evidence.engine.stuck_after())
            }
            _ => {}
        }
        Some(draft)
    };
    cases.filter_map(finding).collect()
}

/// The directories of one export share a finding, as they share a server. Each quota is a fault of its own.
pub fn cases<'a>(evidence: &Evidence<'a>) -> Vec<Case<'a>> {
    let filesystems = evidence.filesystems;
    let is_full = |dev: Dev| {
        let unwell = filesystems.details(dev).into_iter().flat_map(|details| &details.unwell);
        unwell
            .flat_map(|unwell| &unwell.verdict.faults)
            .any(|fault| matches!(fault, Fault::Full(_)))
    };
    let mut cases = BTreeMap::new();
    for (dev, details) in filesystems.sick() {
        let has_full_layer =
            filesystems.overlays.get(&dev).and_then(|layers| layers.upper).is_some_and(is_full);
        for unwell in details.unwell.iter().filter(|_| !has_full_layer) {
            for fault in &unwell.verdict.faults {
                let project = matches!(fault, Fault::OverQuota(_)).then_some(&unwell.part);
                let new =
                    || Case { dev, fault, verdict: &unwell.verdict, details, parts: Vec::new() };
                cases
                    .entry((dev, fault.kind(), project))
                    .or_insert_with(new)
                    .parts
                    .push(&unwell.part);
            }
        }
    }
    cases.into_values().collect()
}

impl Case<'_> {
    /// `server` is what to call the filesystem's server. This is `None` if the filesystem still has mounts, and the
    /// fault touches none that a path leads to.
    pub fn draft(
        &self,
        evidence: &Evidence<'_>,
        server: &str,
        has_unflushed_writes: bool,
    ) -> Option<Draft> {
        let Self { dev, fault, verdict, .. } = *self;
        let (affected, filesystem, mut situation) = evidence.engine.last_table(|home| {
            let mounts = AllMounts { home, containers: evidence.containers };
            let (affected, situation) = self.affected(mounts, &evidence.filesystems.overlays);
            let own = mounts.of(dev).next().map(Located::mount);
            let filesystem = own.or(self.details.former_mounts.last()).map(|mount| describe(mount));
            (own.is_none() || !affected.is_empty()).then_some((affected, filesystem, situation))
        })?;
        let is_volume = |target| evidence.engine.names().workload_of(target, None).volume.is_some();
        situation.is_volume =
            !situation.unmounts.targets.is_empty() && affected.targets.iter().all(is_volume);
        situation.has_unflushed_writes = has_unflushed_writes;
        let mut problem = fault.problem(verdict, server);
        if affected.targets.is_empty() && !affected.containers.is_empty() {
            problem.push_str(". The host does not have this mount, or has it no longer");
        }
        let project = matches!(fault, Fault::OverQuota(_)).then(|| self.parts[0]);
        Some(Draft {
            remedies: fault.remedies(verdict, &situation),
            facts: Facts {
                device: verdict.device.clone(),
                reason: verdict.logged.clone(),
                ..Facts::default()
            },
            began: verdict.waiting_since.filter(|_| {
                matches!(fault.kind(), FindingKind::Stalled | FindingKind::Unresponsive)
            }),
            is_in_scope: evidence.filesystems.is_in_scope(dev),
            ..Draft::new(fault.kind(), (dev, project), problem).headed_by(affected, filesystem)
        })
    }

    fn affected(
        &self,
        mounts: AllMounts<'_>,
        overlays: &HashMap<Dev, Layers>,
    ) -> (Affected, Situation) {
        let Self { dev, fault, details, .. } = *self;
        let is_full = fault.kind() == FindingKind::Full;
        let is_in_part =
            |mount: &Mount| self.parts.contains(&&Part::of(mount, details.division.as_ref()));
        let own: Vec<Located<'_>> =
            mounts.of(dev).filter(|located| is_in_part(located.mount())).collect();
        // A lower layer is never written to, and the quota of another directory is nothing to an overlay.
        let rests_on_it = |layers: &Layers| {
            layers.upper == Some(dev) && !matches!(fault, Fault::OverQuota(_))
                || layers.lower.contains(&dev) && !fault.stops_only_writes()
        };
        let mut above: Vec<Dev> = overlays
            .iter()
            .filter(|(_, layers)| rests_on_it(layers))
            .map(|(dev, _)| *dev)
            .collect();
        above.sort();
        let all =
            own.iter().copied().chain(above.into_iter().flat_map(|overlay| mounts.of(overlay)));
        let mut listed: Vec<Located<'_>> = all
            .filter(|located| !located.is_covered() && (!is_full || located.mount().is_writable()))
            .collect();
        let reachable = own.iter().filter(|located| !located.is_covered());
        let is_root = |located: &&Located<'_>| located.mount().root.as_deref() == Some(b"/");
        let own_path = reachable.min_by_key(|located| !is_root(located));
        let mut situation = Situation {
            own_path: own_path.map(|located| located.to_check(mounts.home).path_from_host()),
            is_own_path_root: own_path.as_ref().is_some_and(is_root),
            fusectl: (*fault == Fault::Silent || matches!(fault, Fault::ServerError(_)))
                .then(|| fusectl_in(mounts.home))
                .flatten(),
            ..Situation::default()
        };
        let is_hidden = listed.is_empty();
        // A disk stays claimed and broken under whatever covers it. A dead server that no path leads to harms nobody.
        if is_hidden && (fault.is_failure() || fault.kind() == FindingKind::Stalled) {
            listed.clone_from(&own);
        }
        let affected = list(dev, listed, &own, Some(details));
        situation.has_containers = !affected.containers.is_empty();
        if !is_hidden {
            situation.unmounts = Unmounts::of(&affected.targets, mounts.home);
        }
        (affected, situation)
    }
}

/// Lists these mounts. If the host has none of them, those that it has or has had of `dev` say whose volume it is.
fn list(
    dev: Dev,
    listed: Vec<Located<'_>>,
    own: &[Located<'_>],
    details: Option<&Details>,
) -> Affected {
    let mut affected = Affected { filesystem: Some(dev), ..Affected::default() };
    for located in listed {
        match located {
            Located::AtHome(entry) => affected.targets.push(entry.mount.target.clone()),
            Located::InContainer(container, filesystem) => {
                affected.containers.push(container.affected(&filesystem.mount.target))
            }
        }
    }
    if affected.targets.is_empty() {
        let covered = own
            .iter()
            .filter(|located| matches!(located, Located::AtHome(_)))
            .map(|located| located.mount());
        let former = details.into_iter().flat_map(|details| &details.former_mounts);
        affected.former_targets = covered.chain(former).map(|mount| mount.target.clone()).collect();
    }
    affected
}

/// The finding for a symptom of a filesystem, which concerns those of its mounts that are `wanted`.
pub fn of_symptom(
    evidence: &Evidence<'_>,
    kind: FindingKind,
    dev: Dev,
    problem: String,
    wanted: impl Fn(&Mount) -> bool,
) -> Draft {
    let affected = evidence.engine.last_table(|home| {
        let mounts = AllMounts { home, containers: evidence.containers };
        let own: Vec<Located<'_>> =
            mounts.of(dev).filter(|located| wanted(located.mount())).collect();
        let listed = own.iter().copied().filter(|located| !located.is_covered()).collect();
        list(dev, listed, &own, evidence.filesystems.details(dev))
    });
    let filesystem = evidence.filesystems.any_mount_of(dev).map(|mount| describe(&mount));
    // If the filesystem's own state comes to show the same fault, that is the same finding.
    let draft = Draft::new(kind, (dev, None::<&Part>), problem).headed_by(affected, filesystem);
    Draft { is_symptom: true, is_in_scope: evidence.filesystems.is_in_scope(dev), ..draft }
}

/// Such as `ext4 from /dev/sdb`.
pub fn describe(mount: &Mount) -> String {
    match &mount.source {
        Some(source) => format!("{} from {source}", mount.fstype),
        None => mount.fstype.to_string(),
    }
}

pub fn fusectl_in(home: &Table) -> Option<mountscope_model::event::Text> {
    let usual = home.visible_at(b"/sys/fs/fuse/connections")?;
    (usual.mount.fs_type().driver == Driver::Fusectl).then(|| usual.mount.target.clone())
}

#[cfg(test)]
mod tests {
    use super::{AllMounts, Case, Details, Fault, HashMap, Layers, Part, Verdict};
    use crate::{
        fixtures::{containers, dev, listed, table},
        health::Shortage,
    };

    const DISK: &str = "2 1 8:16 / /data rw - ext4 /dev/sdb rw";
    const COVER: &str = "9 2 0:90 / /data rw - tmpfs tmpfs rw";
    const FULL: Fault = Fault::Full(Shortage::Blocks);

    /// Who is affected by a fault of 8:16, and the path by which that filesystem is reached.
    fn affected(
        host: &[&str],
        in_container: &[&str],
        fault: Fault,
        part: Part,
        layers: Option<Layers>,
    ) -> String {
        let case = Case {
            dev: dev("8:16"),
            fault: &fault,
            verdict: &Verdict::ok(),
            details: &Details::default(),
            parts: vec![&part],
        };
        let mounts = AllMounts { home: &table(host), containers: &containers(in_container) };
        let overlays = HashMap::from_iter(layers.map(|layers| (dev("0:70"), layers)));
        let (affected, situation) = case.affected(mounts, &overlays);
        format!("{}; {}", listed(&affected), situation.own_path.unwrap_or_default())
    }

    #[test]
    fn only_the_mounts_that_a_path_leads_to_and_that_the_fault_hurts_are_listed() {
        let part = "3 1 8:16 /sub /app rw - ext4 /dev/sdb rw";
        let read_only = "3 1 8:16 /sub /app ro - ext4 /dev/sdb rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &[&str], Fault, &str)] = &[
            (&[DISK], &[part], Fault::ShutDown, "/data 42:/app; /data"),
            (&[], &[part], Fault::Frozen, "42:/app; /proc/43/root/app"),
            (&[DISK], &[read_only], FULL, "/data; /data"),
            (&[DISK, COVER], &[part], Fault::Disconnected, "42:/app; /proc/43/root/app"),
            (&[DISK, COVER], &[DISK, COVER], Fault::Disconnected, "; "),
            (&[DISK, COVER], &[], Fault::ShutDown, "/data; "),
        ];
        for (host, in_container, fault, expected) in cases {
            assert_eq!(
                affected(host, in_container, fault.clone(), Part::Whole, None),
                *expected,
                "{fault:?} on {host:?}"
            );
        }
    }

    #[test]
    fn a_stale_directory_does_not_take_the_others_along() {
        let host = ["2 1 8:16 / /a rw - nfs4 server:/a rw", "3 1 8:16 / /b rw - nfs4 server:/b rw"];
        assert_eq!(
            affected(&host, &[], Fault::Stale, Part::Directory("/b".into()), None),
            "/b; /b"
        );
    }

    #[test]
    fn an_overlay_shares_the_faults_of_its_layers_and_is_never_the_path_to_them() {
        let overlay = ["4 1 0:70 / /app rw - overlay overlay rw,upperdir=/data/upper"];
        #[rustfmt::skip]
        let cases: &[(&[&str], bool, Fault, &str)] = &[
            (&[DISK], true, FULL, "/data 42:/app; /data"),
            (&[], true, Fault::Frozen, "42:/app; "),
            (&[DISK], false, Fault::ShutDown, "/data 42:/app; /data"),
            (&[DISK], false, FULL, "/data; /data"),
            (&[DISK], false, Fault::ReadOnly, "/data; /data"),
        ];
        for (host, is_upper, fault, expected) in cases {
            let [upper, lower] = if *is_upper { ["8:16", "8:1"] } else { ["8:1", "8:16"] }.map(dev);
            let layers = Layers {
                upper: Some(upper),
                lower: vec![lower],
                has_lost_upper: false,
                has_lost_lower: false,
            };
            assert_eq!(
                affected(host, &overlay, fault.clone(), Part::Whole, Some(layers)),
                *expected,
                "{fault:?}"
            );
        }
    }
}
