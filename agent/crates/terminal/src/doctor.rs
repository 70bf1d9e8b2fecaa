//! Prints the report of `doctor`.

use std::process::ExitCode;

use mountscope_model::{answers::doctor::Report, units};

use crate::{findings, output::Paint};

const HAS_FINDINGS: u8 = 32;
const IS_INCOMPLETE: u8 = 33;

pub fn exit_code(findings: usize, is_complete: bool) -> ExitCode {
    match (findings, is_complete) {
        (1.., _) => HAS_FINDINGS.into(),
        (0, false) => IS_INCOMPLETE.into(),
        (0, true) => ExitCode::SUCCESS,
    }
}

pub fn render(report: &Report, paint: Paint) -> String {
    let Report { findings, unchecked, checked, complete } = report;
    let entries = findings::by_cause(findings);
    let mut text: String =
        entries.iter().map(|finding| findings::finding(finding, paint) + "\n").collect();
    let [mounts, filesystems, namespaces] = [
        (checked.mounts, "mount"),
        (checked.filesystems, "filesystem"),
        (checked.namespaces, "namespace"),
    ]
    .map(|(count, noun)| units::counted(count as u64, noun));
    let pods = checked.kubelet_root.as_ref().map(|root| format!(", and the pods under {root}"));
    text.push_str(&match findings.len() {
        0 if *complete => "Nothing is wrong.".to_owned(),
        0 => "Nothing was found, but not everything could be checked.".to_owned(),
        count => format!("{}.", units::counted(count as u64, "finding")),
    });
    let watched = checked
        .watched_ns
        .map(|time| format!(" Watched their errors for {}.", units::duration(time)));
    text.push_str(&format!(
        " Looked at {mounts} of {filesystems} in {namespaces}{}.{}\n",
        pods.unwrap_or_default(),
        watched.unwrap_or_default()
    ));
    if !checked.whole_node && checked.namespaces > 0 {
        text.push_str("This ran inside a pid namespace, so containers outside it were not seen.\n");
    }
    text + &findings::unchecked(unchecked)
}
