//! Shows the detector of storms series of failures, with a clock that each test sets.

use std::{sync::Arc, time::Duration};

use mountscope_bpf::probes::calls::{DroppedCalls, TracedCall};
use mountscope_model::event::{Call, Monotonic};
use mountscope_testing as testing;

use super::Storms;
use crate::detect::{
    Observation, Settings,
    test_harness::{SECOND, Trial, at},
};

fn call(trial: &mut Trial<Storms>, syscall: &str, error: Option<&str>, now: Duration) {
    show(trial, testing::call(syscall, "/a", error, now));
}

fn show(trial: &mut Trial<Storms>, call: Call) {
    let now = call.id.started - Monotonic::ZERO;
    let traced = TracedCall {
        call,
        process: Arc::default(),
        deferred: false,
        anchor: None,
        reconfigured: None,
        mounts: 1,
        may_wait: false,
        is_routine: false,
    };
    trial.show(now, Observation::Call(&traced));
}

/// Has a mount fail once before each pause. The pauses are in milliseconds.
fn retry(pauses: impl Iterator<Item = u64>) -> Trial<Storms> {
    let mut trial = Trial::new(Storms::default(), Settings::default());
    let mut now = Duration::ZERO;
    for pause in pauses {
        call(&mut trial, "mount", Some("ENODEV"), now);
        now += Duration::from_millis(pause);
        trial.check(now);
    }
    trial.check(now + 5 * SECOND);
    trial
}

#[test]
fn a_steady_pace_is_one_alert_and_its_end_has_the_total() {
    let summary = retry(std::iter::repeat_n(100, 500)).take_alerts();
    let counts: Vec<_> =
        summary.into_iter().map(|(name, facts)| (name, facts.count, facts.interval_ns)).collect();
    assert_eq!(
        counts,
        [("alert", Some(11), Some(100_000_000)), ("alert.cleared", Some(500), Some(100_000_000))]
    );
}

#[test]
fn backing_off_a_burst_and_a_slow_pace_are_no_storms() {
    assert!(retry((0..20).map(|round| 1 << round)).take_types().is_empty());
    assert!(retry((0..40).map(|round| (10.0 * 1.2f64.powi(round)) as u64)).take_types().is_empty());
    assert!(retry(std::iter::repeat_n(1, 30)).take_types().is_empty());
    assert!(retry(std::iter::repeat_n(3000, 50)).take_types().is_empty());
}

#[test]
fn a_new_namespace_with_an_old_number_begins_afresh() {
    let mut trial = Trial::new(Storms::default(), Settings::default());
    for now in (0..100).map(|round| round * SECOND / 3) {
        let call = testing::call("mount", "/a", Some("ENOENT"), now);
        show(&mut trial, Call { ns_born: Some(at(now)), ..call });
    }
    assert!(trial.take_types().is_empty());
}

#[test]
fn retries_in_many_places_are_one_alert() {
    let mut trial = Trial::new(Storms::default(), Settings::default());
    for round in 0..6000 {
        let target = format!("/{}", round % 300);
        let now = round * SECOND / 1000;
        show(&mut trial, testing::call("mount", &target, Some("EPERM"), now));
        trial.check(now);
    }
    trial.check(20 * SECOND);
    assert_eq!(trial.take_types(), ["alert", "alert.cleared"]);
}

#[test]
fn a_success_in_between_ends_the_streak() {
    let mut trial = Trial::new(Storms::default(), Settings::default());
    for round in 0..200 {
        call(&mut trial, "umount2", (round % 8 != 0).then_some("EBUSY"), round * SECOND / 10);
    }
    assert!(trial.take_types().is_empty());
}

#[test]
fn a_flood_is_a_storm_unless_recent_successes_of_its_syscall_explain_it() {
    let is_storm = |succeeding: &str, seconds_later: u32, count: u64| {
        let mut trial = Trial::new(Storms::default(), Settings::default());
        call(&mut trial, "umount2", Some("EINVAL"), Duration::ZERO);
        (0..100).for_each(|_| call(&mut trial, succeeding, None, Duration::ZERO));
        for now in (1..=seconds_later).map(|seconds| seconds * SECOND) {
            call(&mut trial, "umount2", Some("EINVAL"), now);
            trial.check(now);
        }
        let Call { syscall, error, .. } =
            testing::call("umount2", "/a", Some("EINVAL"), Duration::ZERO);
        let dropped =
            DroppedCalls { process: Arc::default(), syscall, error, count, total: Duration::ZERO };
        trial.show(seconds_later * SECOND, Observation::Flood(&dropped));
        !trial.take_types().is_empty()
    };
    assert!(!is_storm("umount2", 0, 1000));
    assert!(is_storm("umount2", 0, 1001));
    assert!(is_storm("mount", 0, 100));
    assert!(is_storm("umount2", 8, 100));
}
