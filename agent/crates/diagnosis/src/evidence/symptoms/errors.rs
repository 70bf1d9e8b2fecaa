//! Keeps the errors that have been charged to each filesystem, and decides which make a finding. No I/O happens here.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use mountscope_bpf::probes::errors::FailedCall;
use mountscope_model::{
    event::{Errno, FindingKind, Text, WireName},
    table::{Dev, Mount, path},
};
use mountscope_sys::clock::Monotonic;

/// So many errors within this long make a finding, which ends this long after the last.
const ENOUGH: u64 = 5;
const WITHIN: Duration = Duration::from_secs(10);
const ENDS_AFTER: Duration = Duration::from_secs(60);
const MAX_PROGRAMS: usize = 32;
/// Beyond this many directories of one filesystem, errors count for them all.
const MAX_DIRECTORIES: usize = 256;

/// Some equal errors, and where they have happened.
pub struct Charge {
    pub call: Arc<FailedCall>,
    pub count: u64,
    pub dev: Dev,
    /// The directory of the filesystem that the caller's mount shows, if that is known.
    pub directory: Option<Text>,
    /// The kind of finding that they are evidence for, if any.
    pub kind: Option<FindingKind>,
    /// Whether they speak for the volume by themselves. Those of one plain user may be that user's own affair.
    pub is_telling: bool,
}

/// The errors of one kind, since there has last been a pause.
pub struct Run {
    /// The latest few, each with its number.
    latest: VecDeque<(Monotonic, u64)>,
    first: Arc<FailedCall>,
    is_telling: bool,
    /// When it became a finding.
    pub opened: Option<Monotonic>,
    pub last: Monotonic,
    pub count: u64,
    pub errno: Errno,
    directories: Vec<Option<Text>>,
}

impl Run {
    /// Whether a few more of the same would make a finding.
    pub fn may_open(&self) -> bool {
        self.is_telling && self.opened.is_none()
    }

    /// Whether it would be a finding, if it were not one plain user's.
    pub fn is_withheld(&self) -> bool {
        !self.is_telling && self.count >= ENOUGH
    }

    pub fn concerns(&self, mount: &Mount) -> bool {
        self.directories.iter().any(|directory| is_in(directory, mount))
    }
}

fn is_in(directory: &Option<Text>, mount: &Mount) -> bool {
    directory.as_ref().is_none_or(|directory| path::overlap(directory, &mount.directory()))
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub total: u64,
    /// Those since the filesystem has last had none for a minute.
    pub recent: u64,
}

#[derive(Default)]
pub struct OfFilesystem {
    pub runs: BTreeMap<FindingKind, Run>,
    /// For each program and error of the last minute: its latest call, their number, and when that was.
    pub programs: Vec<(Arc<FailedCall>, u64, Monotonic)>,
    tallies: BTreeMap<(Option<Text>, &'static str), Tally>,
}

#[derive(Default)]
pub struct Errors {
    pub filesystems: HashMap<Dev, OfFilesystem>,
    /// This changes with what the judges are shown.
    pub version: u64,
}

impl Errors {
    pub fn forget(&mut self, dev: Dev) {
        self.version += u64::from(self.filesystems.remove(&dev).is_some());
    }

    /// The errors of each name that have happened in what a mount shows.
    pub fn tally(&self, mount: &Mount, which: impl Fn(Tally) -> u64) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        let tallies =
            self.filesystems.get(&mount.dev).into_iter().flat_map(|errors| &errors.tallies);
        for ((_, name), tally) in
            tallies.filter(|((directory, _), tally)| which(**tally) > 0 && is_in(directory, mount))
        {
            *sums.entry((*name).to_owned()).or_default() += which(*tally);
        }
        sums
    }

    pub fn add(&mut self, charge: Charge, now: Monotonic) {
        self.version += 1;
        let Charge { call, count, dev, mut directory, kind, is_telling } = charge;
        let errors = self.filesystems.entry(dev).or_default();
        if errors.tallies.len() >= MAX_DIRECTORIES
            && !errors.tallies.contains_key(&(directory.clone(), call.errno.name()))
        {
            directory = None;
        }
        let tally = errors.tallies.entry((directory.clone(), call.errno.name())).or_default();
        tally.total += count;
        tally.recent += count;
        errors.note_program(&call, count, now);
        let Some(kind) = kind else { return };
        let run = errors.runs.entry(kind).or_insert_with(|| Run {
            latest: VecDeque::new(),
            first: call.clone(),
            is_telling,
            opened: None,
            last: now,
            count: 0,
            errno: call.errno,
            directories: Vec::new(),
        });
        let uid = |call: &FailedCall| call.process.as_ref().and_then(|process| process.uid);
        // No user can bring an I/O error on itself, but one file may be bad.
        let is_another_file = kind == FindingKind::IoErrors && run.first.path != call.path;
        run.is_telling |= is_telling || uid(&run.first) != uid(&call) || is_another_file;
        run.last = now;
        run.count += count;
        run.errno = call.errno;
        if !run.directories.contains(&directory) {
            run.directories.push(directory);
        }
        run.latest.push_front((now, count));
        run.latest.truncate(ENOUGH as usize);
        let lately =
            run.latest.iter().filter(|(time, _)| now - *time <= WITHIN).map(|(_, count)| count);
        if run.is_telling && lately.sum::<u64>() >= ENOUGH {
            run.opened.get_or_insert(now);
        }
    }

    /// Forgets what is old, and the runs that a fault of their filesystem explains. Those then end with that fault.
    pub fn let_time_pass(
        &mut self,
        now: Monotonic,
        is_explained: impl Fn(Dev, FindingKind) -> bool,
    ) {
        for (dev, errors) in &mut self.filesystems {
            let before = errors.runs.len() + errors.programs.len();
            errors.runs.retain(|kind, run| {
                now - run.last < if run.opened.is_some() { ENDS_AFTER } else { WITHIN }
                    && !is_explained(*dev, *kind)
            });
            errors.programs.retain(|(_, _, last)| now - *last < ENDS_AFTER);
            if errors.programs.is_empty() {
                errors.tallies.values_mut().for_each(|tally| tally.recent = 0);
            }
            self.version += u64::from(errors.runs.len() + errors.programs.len() != before);
        }
    }
}

impl OfFilesystem {
    fn note_program(&mut self, call: &Arc<FailedCall>, count: u64, now: Monotonic) {
        let who = |call: &FailedCall| {
            (
                call.errno,
                call.process
                    .as_ref()
                    .map(|process| (process.comm.clone(), process.uid, process.cgroup.clone())),
            )
        };
        let known = self.programs.iter().position(|(other, _, _)| who(other) == who(call));
        let before = known.map_or(0, |index| self.programs.remove(index).1);
        self.programs.insert(0, (call.clone(), before + count, now));
        self.programs.truncate(MAX_PROGRAMS);
    }
}

#[cfg(test)]
mod tests {
    use mountscope_bpf::probes::errors::FailedOn;
    use mountscope_model::event::Process;

    use super::{Charge, Errno, Errors, FailedCall, FindingKind};
    use crate::fixtures::{at, dev};

    /// A moment, the uid and the file of the caller, and how many errors it has had. Only root's are telling.
    type Step = (f64, u32, &'static str, u64);

    fn is_open(kind: FindingKind, steps: &[Step], now: f64) -> bool {
        let mut errors = Errors::default();
        for (time, uid, path, count) in steps {
            let call = FailedCall {
                errno: Errno::EIO,
                syscall: None,
                process: Some(Process { uid: Some(*uid), ..Process::default() }.into()),
                mnt_ns: 0,
                path: Some((*path).into()),
                on: FailedOn::Unknown,
            };
            errors.let_time_pass(at(*time), |_, _| false);
            let charge = Charge {
                call: call.into(),
                count: *count,
                dev: dev("0:50"),
                directory: None,
                kind: Some(kind),
                is_telling: *uid == 0,
            };
            errors.add(charge, at(*time));
        }
        errors.let_time_pass(at(now), |_, _| false);
        errors.filesystems[&dev("0:50")].runs.values().any(|run| run.opened.is_some())
    }

    #[test]
    fn five_errors_in_ten_seconds_make_a_finding_unless_they_are_one_users_own() {
        use FindingKind::{Full, IoErrors};
        #[rustfmt::skip]
        let cases: &[(&str, FindingKind, &[Step], f64, bool)] = &[
            ("four", IoErrors, &[(0.0, 0, "/a", 4)], 1.0, false),
            ("five", IoErrors, &[(0.0, 0, "/a", 4), (9.0, 0, "/a", 1)], 68.0, true),
            ("a minute after the last", IoErrors, &[(0.0, 0, "/a", 5)], 60.0, false),
            ("spread out", IoErrors, &[(0.0, 0, "/a", 2), (6.0, 0, "/a", 2), (12.0, 0, "/a", 2)], 12.0, false),
            ("one user and one file", IoErrors, &[(0.0, 9, "/a", 99), (1.0, 9, "/a", 99)], 1.0, false),
            ("one user and two files", IoErrors, &[(0.0, 9, "/a", 4), (1.0, 9, "/b", 1)], 1.0, true),
            ("one user's quota", Full, &[(0.0, 9, "/a", 99), (1.0, 9, "/b", 99)], 1.0, false),
            ("two users", Full, &[(0.0, 9, "/a", 4), (1.0, 8, "/b", 1)], 1.0, true),
        ];
        for (name, kind, steps, now, expected) in cases {
            assert_eq!(is_open(*kind, steps, *now), *expected, "{name}");
        }
    }
}
