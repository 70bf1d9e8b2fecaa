//! The life of a finding and of its alert, with a clock that the test sets.

use std::time::Duration;

use mountscope_model::event::{AlertKind, FindingKind};
use mountscope_sys::clock::{Monotonic, Now};

use super::{Affected, Draft, Findings, Id, News, Shown};

fn at(milliseconds: u64) -> Now {
    Now { monotonic: Monotonic::ZERO + Duration::from_millis(milliseconds), ..Now::read() }
}

fn draft(kind: FindingKind, target: &str) -> Draft {
    Draft {
        affected: Affected::at_home(vec![target.into()]),
        ..Draft::new(kind, target, "PROBLEM")
    }
}

/// Hands in the drafts, and gives how many findings are open and what became of the alerts.
fn judge(findings: &mut Findings, milliseconds: u64, drafts: &[Draft]) -> String {
    let now = at(milliseconds);
    findings.replace_judged(drafts.to_vec(), now);
    let mut words = vec![findings.shown(Shown::Open, now.monotonic).count().to_string()];
    words.extend(findings.take_news().iter().map(|news| match news {
        News::Raised(alert) => {
            format!("raised {} on {}", alert.id, alert.draft.affected.targets.len())
        }
        News::Cleared(alert, _) => format!("cleared {}", alert.id),
        News::Event(_) => "an event".to_owned(),
    }));
    words.join(", ")
}

#[test]
fn a_fault_becomes_a_finding_and_then_an_alert_only_by_lasting() {
    let orphaned = [draft(FindingKind::Orphaned, "/a")];
    let mut findings = Findings::default();
    #[rustfmt::skip]
    let steps: [(u64, &[Draft], &str); 8] = [
        (0, &orphaned, "0"), (1000, &[], "0"), (2500, &orphaned, "0"), (4500, &orphaned, "1"),
        (122_000, &orphaned, "1"), (122_500, &orphaned, "1, raised 1 on 1"), (130_000, &orphaned, "1"),
        (131_000, &[], "0, cleared 1"),
    ];
    for (time, drafts, expected) in steps {
        assert_eq!(judge(&mut findings, time, drafts), expected, "at {time} ms");
    }
}

#[test]
fn old_evidence_does_not_show_that_a_fault_has_lasted() {
    let seen_at =
        |time| [Draft { seen: Some(at(time).monotonic), ..draft(FindingKind::Unbacked, "/a") }];
    let mut findings = Findings::default();
    assert_eq!([0, 9000].map(|time| judge(&mut findings, time, &seen_at(0))), ["0", "0"]);
    assert_eq!(findings.next_due(), Some(at(2000).monotonic));
    assert_eq!(judge(&mut findings, 9100, &seen_at(9050)), "1, raised 1 on 1");
}

#[test]
fn a_volume_that_hovers_at_full_is_one_alert() {
    let full = [draft(FindingKind::Full, "/a")];
    let mut findings = Findings::default();
    let steps: [(u64, &[Draft]); 5] =
        [(0, &full), (2000, &full), (3000, &[]), (5000, &full), (6000, &[])];
    let results = steps.map(|(time, drafts)| judge(&mut findings, time, drafts));
    assert_eq!(results, ["1", "1, raised 1 on 1", "1", "1", "1"]);
    assert_eq!(findings.shown(Shown::Present, at(6000).monotonic).count(), 0);
    findings.let_time_pass(at(10_000));
    assert!(matches!(findings.take_news()[..], [News::Cleared(..)]));
}

#[test]
fn the_filesystems_of_one_server_share_an_alert_until_the_last_is_well() {
    let [first, second, third] = ["/a", "/b", "/c"].map(|target| {
        let mut draft = draft(FindingKind::Unresponsive, target);
        draft.alerts[0].kind = AlertKind::NfsUnresponsive;
        draft.alerts[0].subject = Id::of("server");
        draft
    });
    let mut findings = Findings::default();
    assert_eq!(judge(&mut findings, 0, &[first, second]), "2, raised 1 on 2");
    assert_eq!(judge(&mut findings, 1, &[third]), "1");
    assert_eq!(judge(&mut findings, 2, &[]), "0, cleared 1");
}

#[test]
fn a_judge_neither_repeats_nor_ends_a_detectors_finding() {
    let stuck = draft(FindingKind::CallStuck, "/a");
    let mut findings = Findings::default();
    findings.open(stuck.clone(), at(0));
    assert_eq!(judge(&mut findings, 1, &[stuck]), "1, raised 1 on 1");
    assert_eq!(judge(&mut findings, 2, &[]), "1");
}

#[test]
fn what_is_out_of_scope_is_shown_only_to_doctor() {
    let mut findings = Findings::default();
    assert_eq!(
        judge(
            &mut findings,
            0,
            &[Draft { is_in_scope: false, ..draft(FindingKind::Pileup, "/a") }]
        ),
        "0"
    );
    assert_eq!(findings.shown(Shown::Present, at(0).monotonic).count(), 1);
}
