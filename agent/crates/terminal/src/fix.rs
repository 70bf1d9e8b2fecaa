//! Prints the plan of `fix`, or what has come of it.

use mountscope_model::{
    answers::fix::FixReport,
    event::{FixAction, FixResult},
};

use crate::{
    findings,
    output::{Ink, Paint, harmless, or_dash},
};

/// The exit code of `fix` unless it leaves nothing to fix.
pub const SOMETHING_IS_LEFT: u8 = 32;

fn render_action(action: &FixAction, paint: Paint) -> String {
    let ink = match action.result {
        FixResult::Done => Ink::Cyan,
        FixResult::Planned => Ink::Yellow,
        FixResult::Failed | FixResult::Refused => Ink::Red,
    };
    // Everyone who is hit is named, however many they are.
    let all = |label: &str, items: Vec<String>| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        String::from_iter(
            labels
                .zip(items)
                .map(|(label, item)| findings::labelled(label, [harmless(&item)].into_iter())),
        )
    };
    let needs = (action.needs_force && action.result == FixResult::Planned)
        .then(|| "--force, and a path, a pod or a claim that names it".to_owned());
    let holders = action
        .holders
        .iter()
        .map(|file| format!("{} in {}[{}]", file.path, or_dash(file.name.as_ref()), file.pid));
    [
        format!(
            "{}: {}\n",
            paint.with(ink, format_args!("{} {}", action.action, action.result)),
            harmless(&action.message)
        ),
        all("Finding", vec![action.finding.to_string()]),
        all("Claims", action.claims.iter().map(ToString::to_string).collect()),
        all("Pods", action.pods.iter().map(ToString::to_string).collect()),
        all("Mounts", action.targets.iter().map(ToString::to_string).collect()),
        all("Containers", action.containers.iter().map(findings::container).collect()),
        all("Loses", Vec::from_iter(action.loses.clone())),
        all("Needs", Vec::from_iter(needs)),
        all("Dead files", holders.collect()),
    ]
    .concat()
}

pub fn render(report: &FixReport, paint: Paint) -> String {
    let FixReport { actions, left, unchecked } = report;
    let mut text =
        String::from_iter(actions.iter().map(|action| render_action(action, paint) + "\n"));
    if !left.is_empty() {
        text.push_str("`fix` cannot repair these:\n\n");
        text.extend(left.iter().map(|finding| findings::finding(finding, paint) + "\n"));
    }
    let count = |result| actions.iter().filter(|action| action.result == result).count();
    let results = [FixResult::Planned, FixResult::Done, FixResult::Failed, FixResult::Refused];
    let counts = Vec::from_iter(
        results
            .into_iter()
            .filter(|result| count(*result) > 0)
            .map(|result| format!("{} {result}", count(result))),
    );
    text.push_str(&match (&counts[..], count(FixResult::Planned)) {
        ([], _) if report.leaves_nothing_to_fix() => "There is nothing to fix.\n".to_owned(),
        ([], _) if left.is_empty() => {
            "Nothing was found to fix in the time that there was. Try a longer --timeout.\n"
                .to_owned()
        }
        ([], _) => "No action applies.\n".to_owned(),
        (_, 0) => format!("{}.\n", counts.join(", ")),
        _ => format!(
            "{}. Nothing has been changed: add --yes to carry the plan out{}.\n",
            counts.join(", "),
            if actions.iter().any(|action| action.needs_force) {
                ", with --force where it needs that"
            } else {
                ""
            }
        ),
    });
    text + &findings::unchecked(unchecked)
}
