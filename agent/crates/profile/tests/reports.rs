//! Tests of the whole report.

use mountscope_model::event::{Call, Flag};
use mountscope_profile::{
    By, Kind, Outcome,
    saved::{MAX_EVENT_BYTES, Reader},
};
use mountscope_testing::streams::{call, event, lines, merged, report_of};
use proptest::{
    collection::vec,
    prelude::{any, prop_assert, prop_assert_eq, proptest},
};
use serde_json::json;

#[test]
fn the_first_format_still_opens() {
    let report = report_of(include_str!("../../../../tests/fixtures/v1.jsonl"), None);
    assert_eq!(report.input.unwrap().skipped, 0);
    assert_eq!((report.calls, report.total.count, report.total.errors), (12, 8, 1));
    assert_eq!((report.lost, report.filtered), (3, Some(true)));
}

#[test]
fn a_call_is_written_back_as_it_was_read_whether_or_not_its_names_are_known() {
    for error in ["EBUSY", "ENOTSUPP", "E4000", "UnknownErrno"] {
        let fields = json!({"error": error,
            "flags": ["MS_BIND", "MS_NEW", "0x200", "~MOUNT_ATTR_RDONLY", "~0x100", "~~", ""],
            "phases": {"fs_setup": 1, "lock_wait": 2, "new": 3, "rcu_wait": 4, "teardown": 5}});
        let written = &call(0, ("a", 1), "mount", 1, fields)["call"];
        let read: Call = serde_json::from_value(written.clone()).unwrap();
        assert_eq!(&json!(read), written);
        assert!(read.has_flag(Flag::MS_BIND) && !read.has_flag(Flag::MOUNT_ATTR_RDONLY));
        assert_eq!(read.error.unwrap().known().is_some(), error == "EBUSY");
        assert_eq!(serde_json::to_string(&read.phases).unwrap(), written["phases"].to_string());
    }
}

#[test]
fn a_stream_with_names_from_a_later_version_opens_whole() {
    let fields = json!({"flags": ["MS_NEW"], "error": "ENEW", "phases": {"new": 1}});
    let mut new_syscall = call(2, ("a", 1), "mount", 1, json!({"result_fd": 3}));
    new_syscall["call"]["syscall"] = json!("mount3");
    let ready = event(0, "ready", json!({"ready": {"calls": "new", "call_source": "new"}}));
    let report =
        report_of(lines([ready, call(1, ("a", 1), "mount", 2, fields), new_syscall]), None);
    assert_eq!((report.input.unwrap().skipped, report.filtered), (0, None));
    let [first, second] = [0, 1].map(|index| json!(report.slowest[index]));
    assert_eq!((&first["options"], &first["error"]), (&json!(["new"]), &json!("ENEW")));
    assert_eq!(first["phases"], json!({"new": 1}));
    assert_eq!((&second["operation"], report.abandoned), (&json!("unknown"), 0));
}

#[test]
fn a_stream_is_known_to_be_whole_only_if_every_daemon_in_it_says_so() {
    let ready = event(0, "ready", json!({"ready": {"calls": "all"}}));
    let other = event(1, "synced", json!({"node": "node-2"}));
    assert_eq!(report_of(lines([ready.clone()]), None).filtered, Some(false));
    assert_eq!(report_of(lines([ready, other]), None).filtered, None);
}

#[test]
fn nodes_do_not_share_descriptors() {
    let on = |node, event| merged(event, json!({"node": node}));
    let open = |us| call(1, ("a", 1), "open_tree", us, json!({"source": "/a", "result_fd": 3}));
    let set = call(2, ("a", 1), "mount_setattr", 1, json!({"fd": 3}));
    let stream = [on("x", open(10)), on("y", open(20)), on("x", set.clone()), on("y", set)];
    let report = report_of(lines(stream), None);
    let found: Vec<_> =
        report.slowest.iter().map(|row| (&*row.node, row.operation, row.duration_ns)).collect();
    assert_eq!(found, [("y", Kind::Setattr, 21_000), ("x", Kind::Setattr, 11_000)]);
}

#[test]
fn our_own_detached_mounts_are_not_abandoned_ones() {
    let clone = json!({"flags": ["OPEN_TREE_CLONE"], "result_fd": 3});
    let callers = [("mountscope-work", 1), ("runc", 2)];
    let report = report_of(
        lines(callers.map(|caller| call(1, caller, "open_tree", 1, clone.clone()))),
        None,
    );
    assert_eq!((report.abandoned, report.slowest[0].comm()), (1, Some(&"runc".into())));
}

#[test]
fn groups_and_open_sequences_are_bounded_and_nothing_goes_uncounted() {
    let events = (0..3000).map(|n| {
        let fields = json!({"fstype": format!("t{n}"), "result_fd": 3});
        call(n * 1000, (&format!("p{n}"), n as u32), "fsopen", 1, fields)
    });
    let report = report_of(lines(events), Some(By::Process));
    assert_eq!((report.abandoned, report.operations.len(), report.groups.len()), (3000, 257, 2001));
    assert_eq!(report.groups.iter().map(|row| row.latency.count).sum::<u64>(), 3000);
    assert_eq!(report.heat_map.columns.iter().flatten().sum::<u64>(), 3000);
    assert!(report.heat_map.columns.len() <= 120);
    assert!(report.notes.iter().any(|note| note.contains("(others)")));
}

#[test]
fn an_event_may_reach_the_limit_and_not_pass_it() {
    let rest = &event(0, "synced", json!({})).to_string().replace(r#","v":1"#, "")[1..];
    let padded =
        |length: usize| format!("{{\"v\":1,{}{rest}\n", " ".repeat(length - rest.len() - 7));
    let stream = padded(MAX_EVENT_BYTES + 1) + &padded(MAX_EVENT_BYTES);
    let tally = report_of(stream, None).input.unwrap();
    assert_eq!((tally.events, tally.too_long, tally.skipped), (1, 1, 1));
}

#[test]
fn an_export_of_any_size_is_taken_apart() {
    let events = Vec::from_iter((0..4000).map(|ms| event(ms, "synced", json!({}))));
    let hits = Vec::from_iter(
        events.iter().map(|event| json!({"_source": {"message": event.to_string()}})),
    );
    let pairs = Vec::from_iter(events.iter().map(|event| json!(["1", event.to_string()])));
    for export in [json!(events), json!({"hits": {"hits": hits}}), json!({"values": pairs})] {
        let text = export.to_string();
        assert!(text.len() > MAX_EVENT_BYTES);
        assert_eq!(report_of(text, None).input.unwrap().events, 4000);
    }
}

#[test]
fn a_name_in_a_cut_event_is_not_taken_for_an_event() {
    let forged = json!(event(0, "synced", json!({})).to_string());
    let tally =
        report_of(format!(r#"{{"v":1,"call":{{"source":{forged},"tar"#), None).input.unwrap();
    assert_eq!((tally.events, tally.unreadable), (0, 1));
}

fn alert(ms: u64, kind: &str, node: &str, level: &str, id: u64) -> serde_json::Value {
    let alert =
        json!({"id": id.to_string(), "kind": "full", "finding": "full", "age_ns": 1_000_000});
    event(ms, kind, json!({"node": node, "level": level, "alert": alert}))
}

#[test]
fn a_finding_lasts_until_it_is_cleared_or_its_daemon_starts_again() {
    let stream = [
        alert(1, "alert", "a", "error", 1),
        alert(2, "alert", "b", "error", 1),
        alert(3, "alert", "c", "error", 1),
        alert(4, "alert.cleared", "a", "info", 1),
        event(5, "ready", json!({"node": "b", "instance": "later", "ready": {}})),
        alert(6, "alert.cleared", "d", "info", 1),
    ];
    let report = report_of(lines(stream), None);
    let ms = |time: mountscope_model::event::Time| (time.0 - report.start.0) / 1_000_000 + 1;
    let rows = report
        .findings
        .iter()
        .map(|row| json!([row.node, ms(row.since), row.until.map(ms), row.ending]));
    assert_eq!(
        json!(Vec::from_iter(rows)),
        json!([
            ["a", 0, 4, "cleared"],
            ["b", 1, 5, "restart"],
            ["c", 2, null, null],
            ["d", 5, 6, "cleared"]
        ])
    );
}

#[test]
fn a_flood_of_warnings_does_not_push_an_error_out_of_the_report() {
    let flood = (0..1500).flat_map(|id| {
        [alert(id, "alert", "a", "warn", id), alert(id, "alert.cleared", "a", "info", id)]
    });
    let report = report_of(lines(flood.chain([alert(2000, "alert", "b", "error", 0)])), None);
    assert_eq!((report.findings.len(), &*report.findings[0].node), (1000, "b"));
    assert!(
        report.notes.iter().any(|note| note.contains("lacks 501 others")),
        "{:?}",
        report.notes
    );
}

#[test]
fn an_event_that_follows_a_cut_one_is_kept_and_the_cut_one_is_counted() {
    let whole = include_str!("../../../../tests/fixtures/v1.jsonl").lines().next().unwrap();
    let stream = format!("{}{whole}\r{{prefix}} {whole}\r{whole}", &whole[..50]);
    let tally = report_of(stream, None).input.unwrap();
    assert_eq!((tally.events, tally.unreadable, tally.skipped), (3, 1, 1));
}

/// Wraps a line as the log pipeline that `style` selects would. The container runtimes among them
/// split the line at a place that `cut` selects.
fn wrapped(line: &str, style: u8, cut: usize) -> String {
    let (head, tail) = line.split_at(line.floor_char_boundary(1 + cut % (line.len() - 1)));
    let docker = |log: &str| format!("{}\n", json!({"log": log, "stream": "stdout"}));
    let time = "2026-01-02T03:04:05.1Z";
    match style {
        0 => format!("{line}\n"),
        1 => format!("\u{feff}{line}\r\n\r\n"),
        2 => format!("Jan 02 03:04:05 node-1 mountscope[7]: {line}\n"),
        3 => format!("[pod/mountscope-x/agent] {time} {line}\n"),
        4 => format!("{time} stdout P {head}\n{time} stderr F \n{time} stdout F {tail}\n"),
        5 => docker(head) + &docker(&format!("{tail}\n")),
        6 => format!("{}\n", json!({"MESSAGE": line, "_PID": "7"})),
        7 => format!("{}\n", json!({"MESSAGE": line.as_bytes()})),
        8 => format!("{:#}\n", json!({"_source": {"text": format!("{time} {line}")}})),
        _ => format!("\0\0\0level=info msg={}\n", json!(line)),
    }
}

proptest! {
    #![proptest_config(mountscope_testing::seeded())]

    #[test]
    fn every_event_is_found_however_it_is_wrapped_and_read(
        parts in vec((any::<String>(), 0..10_u8, any::<usize>(), any::<bool>()), 1..8),
        block in 1..600_usize,
    ) {
        let mut stream = String::new();
        let mut noise = 0;
        for (message, style, cut, is_noisy) in &parts {
            let line = event(0, "alert", json!({"message": message})).to_string();
            stream += &wrapped(&line, *style, *cut);
            if *is_noisy {
                stream += &wrapped("WARN a {line} of the daemon's own", *style, *cut);
                noise += 1;
            }
        }
        stream += r#"{"v":1,"time":"20"#;
        let mut reader = Reader::default();
        let mut found = Vec::new();
        for bytes in stream.as_bytes().chunks(block) {
            reader.feed(bytes, &mut |_, record| found.extend(record.message));
        }
        reader.finish(&mut |_, record| found.extend(record.message));
        let mut messages = Vec::from_iter(parts.into_iter().map(|part| part.0));
        messages.sort();
        found.sort();
        prop_assert_eq!(found, messages);
        prop_assert_eq!((reader.tally.not_events, reader.tally.unreadable), (noise, 1));
    }

    #[test]
    fn damage_costs_only_the_lines_that_it_touches(
        damage in vec((any::<usize>(), any::<u8>()), 1..5),
    ) {
        let mut stream = include_bytes!("../../../../tests/fixtures/v1.jsonl").to_vec();
        let length = stream.len();
        damage.iter().for_each(|(place, byte)| stream[place % length] = *byte);
        let events = report_of(stream, Some(By::Process)).input.unwrap().events;
        prop_assert!(events >= 28 - 2 * damage.len() as u64);
    }

    #[test]
    fn percentiles_are_within_one_percent(mut times in vec(1..10_000_000_000_u64, 1..200)) {
        let mut latency = mountscope_profile::Latency::default();
        times.iter().for_each(|time| latency.record(*time, Outcome::Done));
        times.sort_unstable();
        let it = latency.summary();
        for (percent, got) in [(50, it.p50_ns), (90, it.p90_ns), (99, it.p99_ns), (100, it.max_ns)] {
            let exact = times[(times.len() * percent).div_ceil(100) - 1];
            prop_assert!((exact..=exact + exact / 100).contains(&got), "p{percent}");
        }
    }
}
