//! `blocked`: a process has waited long for a filesystem, and no fault of that explains it.

use std::{collections::BTreeMap, time::Duration};

use mountscope_bpf::kernel::{Activity, Basis};
use mountscope_engine::findings::Draft;
use mountscope_model::{
    event::FindingKind,
    fstype::{Driver, FsType},
    remedy::Remedy,
    table::Dev,
    units,
};

use super::{
    Evidence,
    filesystems::{fusectl_in, of_symptom},
    sufferers::{self, Explanations},
};
use crate::{
    evidence::{filesystems::Backing, symptoms::waits::Waiting},
    health::{Situation, revive_server},
};

/// On a slow filesystem, a wait counts only if it is so many times the latency.
const TIMES_LATENCY: u32 = 10;
/// These take as long as there is data to write.
const FLUSHES: &[&str] =
    &["close", "fsync", "fdatasync", "sync", "syncfs", "sync_file_range", "msync"];
/// `call_stuck` reports these.
const MOUNT_CALLS: &[&str] = &["mount", "umount2", "open_tree", "move_mount", "fsconfig"];

pub fn judge(evidence: &Evidence<'_>, others: &[Draft]) -> Vec<Draft> {
    let waits = &evidence.symptoms.waits;
    let mut by_filesystem = BTreeMap::<Dev, Vec<&Waiting>>::new();
    for waiting in waits.longer_than(evidence.engine.stuck_after()) {
        by_filesystem.entry(waiting.place.dev).or_default().push(waiting);
    }
    let explanations = Explanations::of(others);
    by_filesystem.retain(|dev, long| {
        let stops_calls = |index: usize| {
            use FindingKind::{Disconnected, Failed, Stalled, Unresponsive, WritesUnflushed};
            matches!(
                others[index].kind,
                Failed | Stalled | Unresponsive | Disconnected | WritesUnflushed
            ) || others[index].is_from_below && others[index].kind == FindingKind::Full
        };
        if explanations.for_filesystem(*dev, evidence).into_iter().any(stops_calls) {
            return false;
        }
        let leeway = Leeway::of(*dev, evidence);
        long.retain(|waiting| leeway.is_exceeded_by(waiting, waits.age_of(waiting)));
        long.first().is_some_and(|oldest| !may_yet_be_explained(oldest, evidence))
    });
    by_filesystem.into_iter().map(|(dev, long)| finding(dev, &long, evidence)).collect()
}

/// How long a wait may last on one filesystem that works.
#[derive(Clone, Copy, Default)]
struct Leeway {
    for_any: Duration,
    is_moving_data: bool,
}

impl Leeway {
    fn of(dev: Dev, evidence: &Evidence<'_>) -> Self {
        let Evidence { engine, checker, filesystems, symptoms, .. } = evidence;
        let mut leeway = Self::default();
        for dev in filesystems.with_layers(dev) {
            let Some(meter) = symptoms.meters.get(dev) else { continue };
            let latency = meter.slowness.episode.as_ref().map(|episode| episode.latency());
            leeway.for_any = leeway
                .for_any
                .max(checker.progress.timeout(dev, latency.unwrap_or_default() * TIMES_LATENCY));
            let moved =
                if meter.is_counted() { meter.moved } else { checker.progress.completed(dev) };
            let pause = checker.progress.timeout(dev, engine.stuck_after());
            leeway.is_moving_data |= moved.is_some_and(|moved| symptoms.waits.seen - moved < pause);
        }
        leeway
    }

    fn is_exceeded_by(self, waiting: &Waiting, age: Duration) -> bool {
        let wait = &waiting.wait;
        let is_in = |calls: &[&str]| wait.syscall.is_some_and(|syscall| calls.contains(&syscall));
        let is_flush = is_in(FLUSHES) || wait.activity == Activity::Exit;
        wait.basis < Basis::Possible
            && age >= self.for_any
            && !is_in(MOUNT_CALLS)
            && !(is_flush && self.is_moving_data)
    }
}

/// Whether a server or a disk may be about to be found silent, which would then be the finding.
fn may_yet_be_explained(oldest: &Waiting, evidence: &Evidence<'_>) -> bool {
    let Evidence { engine, checker, filesystems, symptoms, .. } = evidence;
    let is_new =
        symptoms.waits.seen - oldest.noticed <= engine.stuck_after() + Duration::from_secs(1);
    filesystems.with_layers(oldest.place.dev).any(|dev| {
        let has_quiet_disk = matches!(filesystems.backings.get(&dev), Some(Backing::Disks(_)))
            && checker.progress.completed(dev) < Some(oldest.since)
            && filesystems.details(dev).is_some_and(|details| !details.unwell.is_empty());
        filesystems.awaits_answer(dev, oldest.since) || is_new && has_quiet_disk
    })
}

fn finding(dev: Dev, long: &[&Waiting], evidence: &Evidence<'_>) -> Draft {
    let Evidence { engine, filesystems, symptoms, .. } = evidence;
    let oldest = long[0];
    let (task, _) = sufferers::describe_task(oldest, engine, evidence.containers);
    let mut problem = format!(
        "{} has waited for {} in {}{}",
        task.process,
        units::elapsed(symptoms.waits.age_of(oldest)),
        task.call(),
        task.path.as_ref().map(|path| format!(" of {path}")).unwrap_or_default(),
    );
    if long.len() > 1 {
        problem.push_str(&format!(", as the first of {} threads", units::count(long.len() as u64)));
    }
    let mut mounts: Vec<&Waiting> = long.to_vec();
    mounts.sort_by_key(|waiting| waiting.place.mount);
    mounts.dedup_by_key(|waiting| waiting.place.mount);
    let used = Vec::from_iter(
        mounts
            .iter()
            .map(|waiting| sufferers::describe_task(waiting, engine, evidence.containers).1),
    );
    let mut draft = of_symptom(evidence, FindingKind::Blocked, dev, problem, |mount| {
        used.iter().any(|used| used.overlaps(mount))
    });
    if let Some(heading) = draft.heading.as_mut() {
        heading.filesystem.get_or_insert_with(|| format!("{} on {dev}", task.fstype));
    }
    let is_fuse = |layer: &Dev| {
        filesystems.backings.get(layer) == Some(&Backing::Server(Driver::Fuse))
            || *layer == dev && FsType::named(&*task.fstype).driver == Driver::Fuse
    };
    draft.remedies = match filesystems.with_layers(dev).find(is_fuse) {
        Some(fuse) => revive_server(
            fuse,
            Driver::Fuse,
            &Situation { fusectl: engine.last_table(fusectl_in), ..Situation::default() },
        ),
        None => {
            let advice =
                "check its device or all of its servers, and see what the kernel waits for";
            let stack = |tid| Remedy::command(advice, format!("cat /proc/{tid}/stack"));
            vec![task.process.tid.map_or_else(|| Remedy::advice(advice), stack)]
        }
    };
    draft.began = Some(oldest.since);
    draft.seen = Some(symptoms.waits.seen);
    draft.alerts[0].after = Some(symptoms.delays.blocked_after);
    draft
}

#[cfg(test)]
mod tests {
    use mountscope_bpf::kernel::Wait;

    use super::{Activity, Basis, Duration, Leeway, Waiting};
    use crate::fixtures::{at, wait};

    #[test]
    fn a_flush_that_moves_data_a_slow_request_and_a_weak_guess_do_not_count() {
        let read = || wait("ext4", 0.0);
        let in_call = |syscall| Wait { syscall: Some(syscall), ..read() };
        let idle = Leeway::default();
        let busy = Leeway { is_moving_data: true, ..idle };
        let slow = |seconds| Leeway { for_any: Duration::from_secs(seconds), ..idle };
        #[rustfmt::skip]
        let cases = [
            (read(), busy, true),
            (in_call("fsync"), idle, true),
            (in_call("fsync"), busy, false),
            (Wait { activity: Activity::Exit, syscall: None, ..read() }, busy, false),
            (in_call("umount2"), idle, false),
            (read(), slow(20), true),
            (read(), slow(40), false),
            (Wait { basis: Basis::Likely, ..read() }, idle, true),
            (Wait { basis: Basis::Possible, ..read() }, idle, false),
        ];
        for (index, (wait, leeway, counts)) in cases.into_iter().enumerate() {
            let waiting = Waiting {
                place: wait.places[0].clone(),
                since: at(0.0),
                noticed: at(0.0),
                wait: wait.into(),
            };
            assert_eq!(
                leeway.is_exceeded_by(&waiting, Duration::from_secs(30)),
                counts,
                "case {index}"
            );
        }
    }
}
