//! `volumes`: measures each volume for a while, as `df` and `iostat` would, and never hangs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use mountscope_bpf::kernel::{Basis, Counts};
use mountscope_engine::{
    Fields,
    findings::{FindingReport, Shown},
    workload::Owner,
};
use mountscope_model::{
    answers::{Finding, symptoms::VolumeUse},
    event::{Health, Text},
    fstype::{Class, Driver},
    space::Space,
    table::{Dev, Mount},
    units,
};
use mountscope_sys::clock;
use tokio::time::{Instant, sleep_until};

use crate::{
    Diagnosis,
    evidence::{
        filesystems::{AllMounts, Filesystems, Located},
        gatherer::Depth,
        symptoms::{CONFIRM_FROM, Symptoms, waits::Waiting},
    },
    health::{CheckOptions, Fault, Part, Reply, Shortage},
};

/// The threads are sampled this often, unless that would take more than one part in `SAMPLE_SHARE` of the time.
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);
const SAMPLE_SHARE: u32 = 10;
/// The servers get at least this long to say how much room they have.
const MIN_CHECK_TIME: Duration = Duration::from_secs(2);
/// kubelet's plugins whose volumes hold tokens, secrets and settings.
const SETTINGS: [&str; 4] = ["secret", "projected", "configmap", "downward-api"];

#[derive(Clone, Copy)]
pub struct Measuring {
    pub period: Duration,
    /// Whether the kernel's own filesystems, container roots, and tokens and secrets are wanted too.
    pub with_all: bool,
    /// Whether a server may be asked how much room it has.
    pub may_ask: bool,
}

pub struct VolumeRow {
    pub volume: VolumeUse,
    pub owners: BTreeSet<Owner>,
}

/// The mounts of one part of a filesystem. Those of the home namespace come first.
struct Group {
    dev: Dev,
    part: Part,
    first: Arc<Mount>,
    targets: Vec<Text>,
    owners: BTreeSet<Owner>,
}

/// What has happened on each filesystem during a measurement.
#[derive(Default)]
struct Measured {
    period: Duration,
    counts: HashMap<Dev, Counts>,
    /// The mean number of waiting threads.
    waiting: HashMap<Dev, f64>,
}

impl Diagnosis {
    /// Gives the time for which it has measured, and a row for each of the `wanted` filesystems.
    pub async fn volumes(
        &self,
        how: Measuring,
        wanted: impl Fn(Dev) -> bool,
    ) -> (Duration, Vec<VolumeRow>) {
        let deadline = Instant::now() + how.period.max(MIN_CHECK_TIME);
        self.engine.names().await_pod_names().await;
        self.engine.current_table(Fields::Complete, |_| ()).await;
        if !self.is_monitored.load(Ordering::Relaxed) {
            self.containers.refresh(Depth::Everything, deadline).await;
        }
        self.poll_all().await;
        let parts = {
            let filesystems = self.filesystems.lock();
            let mut asked = filesystems.needing_examination();
            asked.retain(|dev| how.may_ask && wanted(*dev));
            filesystems.to_check(&asked, |part| !filesystems.is_idle_automount(part))
        };
        let options =
            CheckOptions::for_a_person(Instant::now() + how.period.max(MIN_CHECK_TIME), true);
        let (measured, _) =
            tokio::join!(self.measure(how.period), self.checker.examine(&parts, options));
        self.charge_errors().await;
        self.refresh_causes(Depth::Routine, [], deadline).await;
        self.judge();

        let findings = self.engine.findings().list(Shown::Present);
        let filesystems = self.filesystems.lock();
        let groups = self.groups(&filesystems, how.with_all, wanted);
        let mut volumes = HashMap::<Dev, BTreeSet<_>>::default();
        for group in &groups {
            let names = group
                .owners
                .iter()
                .filter(|owner| !owner.is_inside)
                .filter_map(|owner| owner.volume.clone());
            volumes.entry(group.dev).or_default().extend(names);
        }
        let symptoms = self.symptoms.lock();
        let row = |group: Group| {
            let health = health_of(&group, &findings, &filesystems);
            let shared = volumes.get(&group.dev).is_some_and(|names| names.len() > 1);
            let volume = VolumeUse {
                health,
                shared,
                ..self.describe(&group, &measured, &symptoms, &filesystems)
            };
            VolumeRow { volume, owners: group.owners }
        };
        let mut rows: Vec<VolumeRow> = groups.into_iter().map(row).collect();
        rows.sort_by_cached_key(|row| row.volume.rank());
        (measured.period, rows)
    }

    async fn measure(&self, period: Duration) -> Measured {
        let totals = || {
            self.read_counters();
            HashMap::from_iter(
                self.symptoms.lock().meters.all().map(|(dev, meter)| (dev, meter.total)),
            )
        };
        let (_, mut cost) = self.scan_once(CONFIRM_FROM);
        let before = totals();
        let began = Instant::now();
        let mut measured = Measured::default();
        let mut samples = 0.0;
        let mut pause = SAMPLE_PERIOD;
        while began.elapsed() < period {
            sleep_until((Instant::now() + pause).min(began + period)).await;
            // Those who measure at the same time share their scans.
            if clock::monotonic() - self.symptoms.lock().waits.seen >= pause / 2 {
                (_, cost) = self.scan_once(CONFIRM_FROM);
            }
            // A steady beat could keep step with a program's own.
            pause = SAMPLE_PERIOD.max(cost * SAMPLE_SHARE).mul_f64(0.5 + fastrand::f64());
            samples += 1.0;
            for waiting in &self.symptoms.lock().waits.all {
                *measured.waiting.entry(waiting.place.dev).or_default() += 1.0;
            }
        }
        let since_start = |(dev, total): (Dev, Counts)| {
            (dev, total.since(before.get(&dev).copied().unwrap_or_default()))
        };
        measured.counts = totals().into_iter().map(since_start).collect();
        measured.period = began.elapsed();
        measured.waiting.values_mut().for_each(|sum| *sum /= samples);
        measured
    }

    fn groups(
        &self,
        filesystems: &Filesystems,
        with_all: bool,
        wanted: impl Fn(Dev) -> bool,
    ) -> Vec<Group> {
        let names = self.engine.names();
        let containers = &filesystems.containers;
        let roots: HashSet<Dev> = containers
            .visible()
            .filter(|(_, mount)| *mount.target == *b"/")
            .map(|(_, mount)| mount.dev)
            .collect();
        let mut groups = BTreeMap::<(Dev, Part), Group>::new();
        self.engine.last_table(|home| {
            let all: BTreeSet<Dev> = home
                .filesystems()
                .chain(containers.filesystems())
                .filter(|dev| wanted(*dev))
                .collect();
            for dev in all {
                let division =
                    filesystems.details(dev).and_then(|details| details.division.as_ref());
                let is_at_home = home.entries_of_dev(dev).any(|entry| !entry.covered);
                for located in
                    (AllMounts { home, containers }).of(dev).filter(|located| !located.is_covered())
                {
                    let mount = located.mount();
                    let key = (dev, Part::of(mount, division));
                    // A container's mount of a directory of what the host has mounted is no other volume.
                    if is_at_home && matches!(located, Located::InContainer(..)) {
                        continue;
                    }
                    let new = || Group {
                        dev,
                        part: key.1.clone(),
                        first: mount.clone(),
                        targets: Vec::new(),
                        owners: BTreeSet::new(),
                    };
                    let group = groups.entry(key.clone()).or_insert_with(new);
                    match located {
                        Located::AtHome(_) => {
                            group.targets.push(mount.target.clone());
                            group.owners.extend(names.owners_of(&mount.target));
                        }
                        Located::InContainer(container, _) => {
                            group.owners.extend(
                                names
                                    .workload_in(container.view.cgroup.as_ref())
                                    .pod
                                    .map(Owner::only),
                            );
                        }
                    }
                }
            }
        });
        let is_wanted = |group: &Group| {
            let plugin = names
                .workload_of(&group.first.target, None)
                .volume
                .and_then(|volume| volume.plugin);
            with_all
                || is_volume(
                    &group.first,
                    !group.targets.is_empty(),
                    roots.contains(&group.dev),
                    plugin.as_deref(),
                )
        };
        groups.into_values().filter(is_wanted).collect()
    }

    fn describe(
        &self,
        group: &Group,
        measured: &Measured,
        symptoms: &Symptoms,
        filesystems: &Filesystems,
    ) -> VolumeUse {
        let Group { dev, first, owners, .. } = group;
        let meter = symptoms.meters.get(*dev).filter(|meter| {
            symptoms.meters.sees_latency() && (meter.is_counted() || symptoms.sees_waits())
        });
        let counts = meter.map(|_| measured.counts.get(dev).copied().unwrap_or_default());
        let is_counted = meter.is_some_and(|meter| meter.is_counted());
        let seconds = measured.period.as_secs_f64();
        // A slow volume may complete nothing while it is measured.
        let is_waited_for = measured.waiting.contains_key(dev) || !symptoms.sees_waits();
        let lately = || Some(meter?.slowness.episode.as_ref().filter(|_| is_waited_for)?.latency());
        let is_here =
            |waiting: &&Waiting| waiting.place.dev == *dev && waiting.wait.basis < Basis::Possible;
        let oldest =
            symptoms.waits.all.iter().find(is_here).map(|waiting| symptoms.waits.age_of(waiting));
        let space = self
            .space_of(group, filesystems)
            .map(|space| space.bytes)
            .filter(|bytes| bytes.total > 0);
        let round = |value: f64| (value * 100.0).round() / 100.0;
        VolumeUse {
            targets: group.targets.iter().take(Finding::MAX_LISTED).cloned().collect(),
            dev: dev.to_string(),
            fstype: first.fstype.clone(),
            source: first.source.clone(),
            pods: Vec::from_iter(BTreeSet::from_iter(owners.iter().map(|owner| owner.pod.clone()))),
            claims: Vec::from_iter(BTreeSet::from_iter(
                owners.iter().filter_map(|owner| owner.claim.clone()),
            )),
            shared: false,
            health: Health::Unknown,
            used_bytes: space.map(|bytes| bytes.used),
            available_bytes: space.map(|bytes| bytes.available),
            total_bytes: space.map(|bytes| bytes.total),
            lacks_inodes: filesystems
                .faults_of(*dev)
                .any(|fault| *fault == Fault::Full(Shortage::Inodes)),
            ops_per_second: counts.map(|counts| round(counts.operations as f64 / seconds)),
            bytes_per_second: counts
                .filter(|_| is_counted)
                .map(|counts| (counts.bytes as f64 / seconds) as u64),
            latency_ns: counts.and_then(Counts::latency).or_else(lately).map(units::nanoseconds),
            sampled: meter.is_some() && !is_counted,
            waiting: symptoms
                .sees_waits()
                .then(|| round(measured.waiting.get(dev).copied().unwrap_or(0.0))),
            oldest_wait_ns: oldest.map(units::nanoseconds),
            errors: self
                .charger
                .is_some()
                .then(|| symptoms.errors.tally(first, |tally| tally.recent)),
        }
    }

    /// From the filesystem's own counters where we can read those, and otherwise from its latest answer.
    fn space_of(&self, group: &Group, filesystems: &Filesystems) -> Option<Space> {
        let upper = filesystems.overlays.get(&group.dev).and_then(|layers| layers.upper);
        let counted = || self.engine.kernel()?.space(upper.unwrap_or(group.dev));
        let answered = || match self.checker.statfs.answers(group.dev, &group.part).reply? {
            Reply::Alive(space) => Some(space),
            _ => None,
        };
        if group.part == Part::Whole && !group.first.is_virtual() {
            counted().or_else(answered)
        } else {
            answered()
        }
    }
}

fn health_of(group: &Group, findings: &[FindingReport], filesystems: &Filesystems) -> Health {
    let concerns_it = |report: &&FindingReport| match &group.targets[..] {
        [] => report.affected.filesystem == Some(group.dev),
        targets => report.affected.targets.iter().any(|target| targets.contains(target)),
    };
    let faulty =
        findings.iter().filter(concerns_it).filter_map(|report| Health::of(report.finding.kind));
    faulty.min().unwrap_or(if filesystems.is_known(&group.first) {
        Health::Ok
    } else {
        Health::Unknown
    })
}

/// Whether a filesystem holds somebody's data, and is not the kernel's own or part of what every container has.
/// `plugin` is kubelet's, if the mount is a pod's volume.
fn is_volume(
    mount: &Mount,
    is_at_home: bool,
    is_a_containers_root: bool,
    plugin: Option<&str>,
) -> bool {
    let fs_type = mount.fs_type();
    let name = mount.target.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let is_for_a_container = match fs_type.class {
        // Version 1 of cgroups has a tmpfs for its mount points.
        Class::Memory if mount.target.starts_with(b"/sys/") => true,
        Class::Memory => {
            !is_at_home || fs_type.driver != Driver::Tmpfs || plugin.is_none() && name == b"shm"
        }
        _ if mount.is_overlay() => {
            !name.is_empty()
                && (is_a_containers_root || [&b"rootfs"[..], b"merged"].contains(&name))
                || !is_at_home
        }
        _ => false,
    };
    let holds_settings =
        fs_type.class == Class::Memory && plugin.is_some_and(|plugin| SETTINGS.contains(&plugin));
    !(mount.is_virtual() || is_for_a_container || holds_settings)
}

#[cfg(test)]
mod tests {
    use super::is_volume;
    use crate::fixtures::filesystem;

    #[test]
    fn the_kernels_filesystems_container_roots_and_secrets_are_no_volumes() {
        // Each case has whether the host has it, whether it is a container's root, and kubelet's plugin.
        #[rustfmt::skip]
        let cases = [
            ("/data", "ext4", true, false, None, true),
            ("/data", "fuse.s3fs", false, false, None, true),
            ("/cache", "tmpfs", true, false, Some("empty-dir"), true),
            ("/token", "tmpfs", true, false, Some("projected"), false),
            ("/run/sandbox/shm", "tmpfs", true, false, None, false),
            ("/dev", "tmpfs", false, false, None, false),
            ("/dev", "devtmpfs", true, false, None, false),
            ("/sys", "sysfs", true, false, None, false),
            ("/run/task/rootfs", "overlay", true, false, None, false),
            ("/srv/root", "overlay", true, true, None, false),
            ("/srv/tree", "overlay", true, false, None, true),
        ];
        for (target, fstype, is_at_home, is_root, plugin, expected) in cases {
            let mount = filesystem(&[&format!("2 1 0:50 / {target} rw - {fstype} none rw")]).mount;
            assert_eq!(
                is_volume(&mount, is_at_home, is_root, plugin),
                expected,
                "{fstype} on {target}"
            );
        }
    }
}
