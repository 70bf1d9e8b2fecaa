//! The counting of failures, on a clock that the test sets.

use std::{sync::Arc, time::Duration};

use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{event::Process, table::Table};
use mountscope_sys::clock::{Monotonic, Now};
use serde_json::json;

use super::{Observation, SetUps};

const HOME: u32 = 1;

fn show(set_ups: &mut SetUps, second: u64, seen: &Observation<'_>) {
    let now = Now { monotonic: Monotonic::ZERO + Duration::from_secs(second), ..Now::read() };
    set_ups.observe(seen, &Table::default(), HOME, now);
}

/// Each try is its second, its pid, its type and its error. Gives whether there is a finding at the second `end`.
fn is_finding(tries: &[(u64, u32, &str, Option<&str>)], end: u64) -> bool {
    let mut set_ups = SetUps::default();
    for (second, pid, fstype, error) in tries {
        let call = json!({
            "id": format!("{:x}-1", second * 1_000_000_000), "syscall": "mount",
            "source": "/dev/sdb", "target": "/data",
            "fstype": fstype, "error": error, "flags": [], "mnt_ns": HOME, "options": [], "options_hidden": 0,
            "duration_ns": 0, "duration_bound": "exact", "phases": {},
        });
        let traced = TracedCall {
            call: serde_json::from_value(call).unwrap(),
            process: Arc::new(Process { pid: Some(*pid), uid: Some(0), ..Process::default() }),
            deferred: false,
            anchor: None,
            reconfigured: None,
            mounts: 0,
            may_wait: false,
            is_routine: false,
        };
        show(&mut set_ups, *second, &Observation::Check(&[]));
        show(&mut set_ups, *second, &Observation::Call(&traced));
    }
    show(&mut set_ups, end, &Observation::Check(&[]));
    set_ups.failures.all().any(|streak| streak.is_finding)
}

#[test]
fn three_failures_in_a_row_are_a_finding_for_ten_minutes() {
    let bad = Some("EINVAL");
    let slowly = [(1, 7, "xfs", bad), (300, 8, "xfs", bad), (800, 9, "xfs", bad)];
    assert!(is_finding(&slowly, 801));
    assert!(!is_finding(&slowly, 800), "its helper may yet succeed");
    assert!(!is_finding(&slowly, 1400));
    assert!(!is_finding(&[(1, 7, "xfs", bad), (2, 8, "xfs", bad), (700, 9, "xfs", bad)], 701));
    assert!(is_finding(&[(1, 7, "xfs", bad), (2, 7, "xfs", bad), (3, 7, "xfs", bad)], 4));
    assert!(!is_finding(&[(1, 7, "ext3", bad), (1, 7, "ext4", bad), (1, 7, "xfs", bad)], 4));
    assert!(!is_finding(
        &[(1, 7, "xfs", bad), (2, 8, "xfs", bad), (3, 9, "xfs", None), (4, 9, "xfs", bad)],
        5
    ));
}
