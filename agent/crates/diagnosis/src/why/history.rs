//! Tells what has happened to a path, from the events that the daemon remembers.

use mountscope_engine::Handle;
use mountscope_model::{
    answers::{
        Reach,
        why::{Change, Step},
    },
    event::{Call, CallId, Event, Flag, Mount, MountEvent, Payload, Syscall, Text},
    table::path,
};

const MAX_STEPS: usize = 20;
/// A change that names no process is credited to a call on its path that is less than this far from it.
const MAX_CALL_DISTANCE_NS: i64 = 5_000_000_000;

/// The history of `path` in the namespace `mnt_ns`, oldest first. If the path has none, this gives that
/// of the nearest directory above it that has one, but of none above `mount_point`.
pub fn of(engine: &Handle, mnt_ns: u32, path: &[u8], mount_point: &[u8]) -> (Vec<Step>, Reach) {
    let home_ns = engine.coverage().home_ns;
    let is_home = mnt_ns == home_ns;
    let is_of_interest = |event: &Event| match &event.body.payload {
        // A filesystem is shared between namespaces, and so is the effect of remounting it.
        Payload::Call { call } => call.mnt_ns == mnt_ns || is_home && call.changes_superblock(),
        _ => is_home,
    };
    let places =
        path::ancestors(path).take_while(|directory| path::is_at_or_under(directory, mount_point));
    let (events, reach) = engine.stream().history_of(places, MAX_STEPS, is_of_interest);
    let remembered_call = |id| engine.stream().remembered_call(id);
    (steps_from(&events, mnt_ns, home_ns, remembered_call), reach)
}

/// Turns the events on one path into its history, as it looks from the namespace `mnt_ns`.
fn steps_from(
    events: &[Event],
    mnt_ns: u32,
    home_ns: u32,
    remembered_call: impl Fn(CallId) -> Option<Call>,
) -> Vec<Step> {
    let calls = events.iter().filter_map(|event| match &event.body.payload {
        Payload::Call { call } => Some((step_of_call(event, call)?, call.mnt_ns == mnt_ns)),
        _ => None,
    });
    let (calls, are_its_own): (Vec<Step>, Vec<bool>) = calls.unzip();
    if mnt_ns != home_ns {
        return calls;
    }
    let changes =
        events.iter().filter_map(|event| step_of_change(event, event.body.payload.change()?));
    let mut steps: Vec<Step> = changes.map(|step| credited_to(step, &calls)).collect();
    // Under `hooks` a filesystem's new options are read only later, so the call must say what they are.
    for step in steps.iter_mut().filter(|step| step.change == Change::Changed) {
        let call = step.call_id.and_then(&remembered_call);
        if call.is_some_and(|call| call.changes_superblock() && call.has_flag(Flag::MS_RDONLY)) {
            step.change = Change::ReadOnly;
        }
    }
    // A remount that closely follows the mount, or comes just before the unmount, may show as no change.
    let is_unexplained = |(call, is_its_own): &(Step, bool)| {
        *is_its_own
            && call.change == Change::ReadOnly
            && steps
                .iter()
                .all(|step| step.call_id != call.call_id || step.change == Change::Mounted)
    };
    let remounts = calls.into_iter().zip(are_its_own).filter(is_unexplained);
    steps.extend(Vec::from_iter(remounts.map(|(call, _)| call)));
    steps.sort_by_key(|step| step.time);
    steps.split_off(steps.len().saturating_sub(MAX_STEPS))
}

fn new_step(event: &Event, change: Change, target: &Text, call_id: Option<CallId>) -> Step {
    Step {
        time: event.time,
        r#type: event.body.payload.name().to_owned(),
        change,
        target: target.clone(),
        from: None,
        mount: None,
        call_id,
        process: event.body.process.as_deref().cloned(),
        requested_by: event.body.requested_by.as_deref().cloned(),
    }
}

fn step_of_change(
    event: &Event,
    MountEvent { mount, previous, call_id }: &MountEvent,
) -> Option<Step> {
    let change = match (&event.body.payload, previous) {
        (Payload::MountAdded(_), _) => Change::Mounted,
        (Payload::MountRemoved(_), _) => Change::Unmounted,
        (_, previous) => difference(previous.as_ref()?, mount),
    };
    let from = previous
        .as_ref()
        .filter(|_| change == Change::Moved)
        .map(|previous| previous.target.clone());
    Some(Step {
        from,
        mount: Some(mount.clone()),
        ..new_step(event, change, &mount.target, *call_id)
    })
}

fn step_of_call(event: &Event, call: &Call) -> Option<Step> {
    let has = |flag| call.has_flag(flag);
    let source = call.resolved_source.as_ref().or(call.source.as_ref());
    let change = match call.syscall {
        Syscall::Umount2 if call.unmounts_own_root() => Change::ReadOnly,
        Syscall::Umount2 => Change::Unmounted,
        Syscall::Mount if has(Flag::MS_REMOUNT) && has(Flag::MS_RDONLY) => Change::ReadOnly,
        Syscall::MountSetattr if has(Flag::MOUNT_ATTR_RDONLY) => Change::ReadOnly,
        Syscall::MountSetattr => Change::Changed,
        Syscall::Mount if has(Flag::MS_REMOUNT) => Change::Changed,
        Syscall::Mount if has(Flag::MS_BIND) => Change::Mounted,
        Syscall::Mount if call.has_propagation_flag() => Change::Changed,
        Syscall::Mount if has(Flag::MS_MOVE) => Change::Moved,
        Syscall::MoveMount if source.is_some_and(|source| !source.is_empty()) => Change::Moved,
        Syscall::Mount | Syscall::MoveMount => Change::Mounted,
        _ => return None,
    };
    let from = source.filter(|_| change == Change::Moved).cloned();
    Some(Step { from, ..new_step(event, change, &normalized(call.place()?), Some(call.id)) })
}

/// Not every table source says who made a change. The nearest call that asked for it then does.
fn credited_to(step: Step, calls: &[Step]) -> Step {
    let explains = |call: &&Step| {
        let is_alike = call.change == step.change
            || (call.change, step.change) == (Change::Changed, Change::Writable);
        is_alike
            && call.target == step.target
            && (step.time.0 - call.time.0).abs() < MAX_CALL_DISTANCE_NS
    };
    let nearest =
        calls.iter().filter(explains).min_by_key(|call| call.time.0.abs_diff(step.time.0));
    match nearest.filter(|_| step.process.is_none()) {
        Some(call) => Step { process: call.process.clone(), call_id: call.call_id, ..step },
        None => step,
    }
}

fn normalized(written: &Text) -> Text {
    path::normalize(written).unwrap_or_else(|_| written.clone())
}

fn difference(before: &Mount, after: &Mount) -> Change {
    let says_ro = |options: &[Text]| options.iter().any(|option| **option == *b"ro");
    // A filesystem's options may not have been read yet, and then say nothing either way.
    let filesystems = before.super_options.as_ref().zip(after.super_options.as_ref());
    let flips = [(&before.options, &after.options)].into_iter().chain(filesystems);
    let flip = flips.map(|(old, new)| (says_ro(old), says_ro(new))).find(|(old, new)| old != new);
    match flip {
        _ if before.target != after.target => Change::Moved,
        Some((_, true)) => Change::ReadOnly,
        Some(_)
            if !says_ro(&after.options) && !filesystems.is_some_and(|(_, new)| says_ro(new)) =>
        {
            Change::Writable
        }
        _ if before.covered == after.covered => Change::Changed,
        _ if after.covered => Change::Covered,
        _ => Change::Uncovered,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use mountscope_model::event::{Process, Time};
    use serde_json::json;

    use super::{Call, Change, Event, MAX_STEPS, Mount, MountEvent, Payload, Step, steps_from};
    use crate::fixtures::{entry, table};

    const HOME: u32 = 1;
    const CONTAINER: u32 = 2;
    const READ_ONLY_REMOUNT: &[&str] = &["MS_REMOUNT", "MS_RDONLY"];

    fn at(second: i64) -> Time {
        Time(second * 1_000_000_000)
    }

    fn call(syscall: &str, flags: &[&str], mnt_ns: u32) -> Call {
        serde_json::from_value(json!({
            "id": "1-1", "syscall": syscall, "target": "/data/", "flags": flags, "mnt_ns": mnt_ns,
            "options": [], "options_hidden": 0, "duration_ns": 0, "duration_bound": "exact", "phases": {},
        }))
        .unwrap()
    }

    fn by(pid: u32, event: Event) -> Event {
        event.by(Some(Arc::new(Process { pid: Some(pid), ..Process::default() })))
    }

    fn called(second: i64, pid: u32, call: Call) -> Event {
        by(pid, Event::new(at(second), Payload::Call { call }))
    }

    /// A mount on /data with these options of its own and of its superblock.
    fn mount(options: &str, super_options: &str) -> Mount {
        let line = format!("2 1 8:16 / /data {options} - ext4 /dev/sdb {super_options}");
        entry(&table(&[line]), 2).to_event()
    }

    fn added(second: i64) -> Event {
        let change = MountEvent { mount: mount("rw", "rw"), previous: None, call_id: None };
        Event::new(at(second), Payload::MountAdded(change))
    }

    fn changed(second: i64, before: Mount, after: Mount) -> Event {
        let change = MountEvent { mount: after, previous: Some(before.into()), call_id: None };
        Event::new(at(second), Payload::MountChanged(change))
    }

    fn history(events: &[Event], mnt_ns: u32) -> Vec<Step> {
        steps_from(events, mnt_ns, HOME, |_| None)
    }

    fn changes(steps: &[Step]) -> Vec<Change> {
        steps.iter().map(|step| step.change).collect()
    }

    #[test]
    fn in_a_container_each_call_is_a_step() {
        #[rustfmt::skip]
        let cases: &[(_, &[&str], _, _)] = &[
            ("mount", &[], Some("/dev/sdb"), Some(Change::Mounted)),
            ("mount", &["MS_BIND", "MS_PRIVATE"], Some("/old"), Some(Change::Mounted)),
            ("mount", &["MS_MOVE"], Some("/old"), Some(Change::Moved)),
            ("mount", &["MS_PRIVATE"], None, Some(Change::Changed)),
            ("mount", &["MS_REMOUNT", "MS_BIND"], None, Some(Change::Changed)),
            ("mount", READ_ONLY_REMOUNT, None, Some(Change::ReadOnly)),
            ("mount", &["MS_RDONLY"], Some("/dev/sdb"), Some(Change::Mounted)),
            ("mount_setattr", &["MOUNT_ATTR_RDONLY"], None, Some(Change::ReadOnly)),
            ("mount_setattr", &["~MOUNT_ATTR_RDONLY"], None, Some(Change::Changed)),
            ("move_mount", &[], Some(""), Some(Change::Mounted)),
            ("move_mount", &[], Some("/old"), Some(Change::Moved)),
            ("umount2", &[], None, Some(Change::Unmounted)),
            ("open_tree", &[], None, None),
        ];
        for (syscall, flags, source, change) in cases {
            let call = Call { source: source.map(Into::into), ..call(syscall, flags, CONTAINER) };
            let steps = history(&[called(0, 7, call)], CONTAINER);
            assert_eq!(changes(&steps), Vec::from_iter(*change), "{syscall} {flags:?}");
            for step in steps {
                assert_eq!(step.target, "/data".into());
                assert_eq!(step.from, (step.change == Change::Moved).then(|| "/old".into()));
            }
        }
    }

    #[test]
    fn a_change_is_named_by_what_differs() {
        let plain = || mount("rw", "rw");
        #[rustfmt::skip]
        let cases = [
            (plain(), mount("ro", "rw"), Change::ReadOnly),
            (plain(), mount("rw", "ro"), Change::ReadOnly),
            (mount("ro", "ro"), plain(), Change::Writable),
            (mount("ro", "ro"), mount("rw", "ro"), Change::Changed),
            (mount("ro", "ro"), mount("ro", "rw"), Change::Changed),
            (plain(), mount("rw,nosuid", "rw"), Change::Changed),
            (Mount { super_options: None, ..plain() }, mount("rw", "ro"), Change::Changed),
            (Mount { target: "/old".into(), ..plain() }, mount("ro", "rw"), Change::Moved),
            (plain(), Mount { covered: true, ..plain() }, Change::Covered),
            (Mount { covered: true, ..plain() }, plain(), Change::Uncovered),
        ];
        for (index, (before, after, change)) in cases.into_iter().enumerate() {
            assert_eq!(
                changes(&history(&[changed(0, before, after)], HOME)),
                [change],
                "case {index}"
            );
        }
    }

    #[test]
    fn a_change_without_a_process_is_credited_to_the_nearest_call_that_asked_for_it() {
        let mounts = |second, pid| called(second, pid, call("mount", &[], HOME));
        let elsewhere = Call { target: Some("/other".into()), ..call("mount", &[], HOME) };
        #[rustfmt::skip]
        let cases = [
            ("one call", vec![mounts(9, 7), added(10)], Some(7)),
            ("two calls", vec![mounts(7, 7), mounts(9, 8), added(10)], Some(8)),
            ("too early", vec![mounts(5, 7), added(10)], None),
            ("another path", vec![called(9, 7, elsewhere), added(10)], None),
            ("an unmount", vec![called(9, 7, call("umount2", &[], HOME)), added(10)], None),
            ("known already", vec![mounts(9, 7), by(8, added(10))], Some(8)),
        ];
        for (name, events, pid) in cases {
            let steps = history(&events, HOME);
            assert_eq!(changes(&steps), [Change::Mounted], "{name}");
            assert_eq!(steps[0].process.as_ref().and_then(|process| process.pid), pid, "{name}");
        }
    }

    #[test]
    fn a_read_only_remount_is_one_step_whether_or_not_the_table_shows_it() {
        let remount = |mnt_ns| called(1, 7, call("mount", READ_ONLY_REMOUNT, mnt_ns));
        let shown = || changed(1, mount("rw", "rw"), mount("rw", "ro"));
        #[rustfmt::skip]
        let cases: [(_, _, &[Change]); 4] = [
            ("shown", vec![remount(HOME), shown()], &[Change::ReadOnly]),
            ("not shown", vec![remount(HOME), added(2)], &[Change::ReadOnly, Change::Mounted]),
            ("a container's, shown", vec![remount(CONTAINER), shown()], &[Change::ReadOnly]),
            ("a container's, not shown", vec![remount(CONTAINER)], &[]),
        ];
        for (name, events, expected) in cases {
            assert_eq!(changes(&history(&events, HOME)), expected, "{name}");
        }
    }

    #[test]
    fn a_call_says_what_changed_while_the_new_options_are_unread() {
        #[rustfmt::skip]
        let cases = [
            (READ_ONLY_REMOUNT, Change::ReadOnly),
            (&["MS_REMOUNT"], Change::Changed),
            (&["MS_REMOUNT", "MS_RDONLY", "MS_BIND"], Change::Changed),
        ];
        for (flags, expected) in cases {
            let call = call("mount", flags, HOME);
            let unread = Mount { super_options: None, ..mount("rw", "rw") };
            let change = MountEvent {
                mount: unread,
                previous: Some(mount("rw", "rw").into()),
                call_id: Some(call.id),
            };
            let events = [Event::new(at(0), Payload::MountChanged(change))];
            assert_eq!(
                changes(&steps_from(&events, HOME, HOME, |_| Some(call.clone()))),
                [expected]
            );
        }
    }

    #[test]
    fn a_long_history_keeps_its_latest_steps() {
        let steps = history(&Vec::from_iter((0..30).map(added)), HOME);
        assert_eq!(steps.len(), MAX_STEPS);
        assert_eq!(steps[MAX_STEPS - 1].time, at(29));
    }
}
