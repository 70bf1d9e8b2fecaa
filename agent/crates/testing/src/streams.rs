//! Sample streams and reports, for the tests of `profile` and of the commands that print a report.

use mountscope_model::event::Time;
use mountscope_profile::{By, Profile, Report, saved::Reader};
use serde_json::{Value, json};

const START: i64 = 1_767_323_045_000_000_000;

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub fn event(ms: u64, kind: &str, fields: Value) -> Value {
    let time = Time(START + ms as i64 * 1_000_000);
    merged(json!({"v": 1, "type": kind, "time": time, "node": "node-1", "instance": "i"}), fields)
}

pub fn call(ms: u64, (comm, pid): (&str, u32), syscall: &str, us: u64, fields: Value) -> Value {
    let call = crate::call(syscall, "", None, std::time::Duration::from_nanos(ms));
    let call = merged(json!(call), merged(json!({"duration_ns": us * 1000}), fields));
    event(ms, "call", json!({"call": call, "process": {"pid": pid, "comm": comm}}))
}

pub fn lines(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| format!("{event}\n")).collect()
}

/// A sample stream with many kinds of event, so that most parts of a report have something to show.
pub fn incident() -> String {
    let kubelet = ("kubelet", 10);
    let runc = ("runc", 20);
    let nfs = ("mount.nfs", 31);
    let helper = |ms, name, pid: u32, us: u64, (comm, parent): (&str, u32)| {
        let helper = json!({"name": name, "pid": pid, "exit_code": 0, "duration_ns": us * 1000, "mnt_ns": 1});
        event(ms, "helper", json!({"helper": helper, "process": {"pid": parent, "comm": comm}}))
    };
    let busy = |ms, pod: Value| {
        let fields = json!({"target": "/mnt/db", "fstype": "ext4", "error": "EBUSY"});
        merged(call(ms, kubelet, "umount2", ms / 100, fields), json!({"pod": pod}))
    };
    let added = |ms, fields| {
        let mount = json!({"mount": {"target": "/mnt/tree", "fstype": "tmpfs"}});
        event(ms, "mount.added", merged(mount, fields))
    };
    let attach = ["MOVE_MOUNT_F_EMPTY_PATH"];
    let mut events = vec![
        event(0, "ready", json!({"ready": {"calls": "home"}})),
        call(1, runc, "fsopen", 10, json!({"fstype": "tmpfs", "result_fd": 3})),
        call(2, runc, "fsconfig", 10, json!({"fd": 3, "source": "scratch"})),
        call(3, ("other", 21), "fsopen", 10, json!({"fstype": "xfs", "result_fd": 3})),
        call(4, runc, "fsconfig", 20, json!({"fd": 3, "options": ["size=1m"]})),
        call(
            5,
            runc,
            "fsmount",
            30,
            json!({"fd": 3, "result_fd": 4, "flags": ["MOUNT_ATTR_NODEV"]}),
        ),
        call(6, runc, "move_mount", 40, json!({"fd": 4, "target": "/mnt/new", "flags": attach})),
        call(7, runc, "fsopen", 10, json!({"fstype": "overlay", "result_fd": 3})),
        call(8, runc, "fsconfig", 15, json!({"fd": 3, "options_hidden": 1, "error": "EINVAL"})),
        call(9, runc, "mount", 900, json!({"fstype": "tmpfs", "target": "/mnt/<script>\x1b[2J\n"})),
        call(
            2500,
            nfs,
            "mount",
            2_400_000,
            json!({"fstype": "nfs4", "source": "10.0.0.7:/a", "target": "/mnt/nfs",
                "phases": {"fs_setup": 2_300_000_000_u64, "lock_wait": 50_000}}),
        ),
        helper(2501, "mount.nfs", 31, 2_450_000, ("mount", 30)),
        helper(2502, "mount", 30, 3_000_000, kubelet),
        busy(3000, json!({"uid": "u1"})),
        busy(4000, json!({"uid": "u1", "name": "db-0", "namespace": "shop"})),
        call(
            5000,
            kubelet,
            "umount2",
            80_000,
            json!({"target": "/mnt/old", "fstype": "ext4", "duration_bound": "upper",
                "phases": {"teardown": 79_000_000}}),
        ),
    ];
    events.extend((0..8192).map(|_| added(5500, json!({"call_id": format!("{:x}-1", 5502)}))));
    let copier = ("copier", 40);
    let clone = ["OPEN_TREE_CLONE", "AT_RECURSIVE"];
    events.extend([
        call(5500, copier, "open_tree", 9000, json!({"source": "/a", "result_fd": 3, "flags": clone})),
        call(5501, copier, "mount_setattr", 500, json!({"fd": 3, "flags": ["MOUNT_ATTR_RDONLY"]})),
        call(5502, copier, "move_mount", 7000, json!({"fd": 3, "target": "/b", "flags": attach})),
        added(5600, json!({})),
        added(5600, json!({})),
        event(
            6000,
            "nfs.timeout",
            json!({"message": "10.0.0.7 is slow", "nfs":
                {"server": "10.0.0.7", "port": 2049, "stage": "minor", "procedure": "READ", "count": 3}}),
        ),
        event(7000, "alert", json!({"message": "It is new", "alert": {"kind": "not_yet_invented"}})),
        event(8000, "not.yet.invented", json!({})),
        event(9000, "lost", json!({"message": "3 are gone", "lost": {"count": 3, "where": "kernel"}})),
    ]);
    lines(events) + "INFO stopping\n"
}

pub fn report_of(stream: impl AsRef<[u8]>, by: Option<By>) -> Report {
    let mut profile = Profile::new(by);
    let mut reader = Reader::default();
    reader.feed(stream.as_ref(), &mut |_, record| profile.add(&record));
    reader.finish(&mut |_, record| profile.add(&record));
    profile.finish(Some(reader.tally))
}

pub fn live_report() -> Report {
    let counters = |quick: u64, slow: u64, reads: u64, more: &[u32]| {
        let buckets = [0, 0, 0, 0, 0, 0, 0, 0, quick, 0, 0, 0, slow];
        let mut readers = vec![
            json!({"process": {"pid": 10, "comm": "kubelet"}, "reads": reads}),
            json!({"process": {"pid": 11, "comm": "idle"}, "reads": 7}),
        ];
        readers.extend(
            more.iter().map(|pid| json!({"process": {"pid": pid, "comm": "df"}, "reads": 1})),
        );
        let nfs = json!([{"server": "10.0.0.7", "port": 2049, "procedure": "GETATTR",
            "total_us": quick * 200 + slow * 3000, "buckets": buckets}]);
        serde_json::from_value(json!({"seq": 1, "nfs": nfs, "readers": readers})).unwrap()
    };
    let stuck = json!({"id": "1-1", "syscall": "umount2", "target": "/mnt/nfs", "phase": "teardown",
        "age_ns": 9_000_000_000_u64, "mnt_ns": 1, "process": {"pid": 5, "comm": "umount"}});
    let mut profile = Profile::new(None);
    profile.cover(Time(START), "node-1");
    profile.cover(Time(START + 10_000_000_000), "node-1");
    let before = counters(5, 500, 50, &[]);
    let after = counters(95, 510, 1250, &[12, 13]);
    profile.close(&before, &after, vec![serde_json::from_value(stuck).unwrap()]);
    profile.finish(None)
}
