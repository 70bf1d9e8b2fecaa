//! Formats the parts of an [`Action`] for people, so that `trace`, `profile` and `top` all describe
//! it in the same words.

use std::cmp::Reverse;

use mountscope_model::{
    event::{DurationBound, Syscall, Time},
    units,
};
use mountscope_profile::{
    Action, Kind,
    report::{OTHERS, OperationRow},
};
use mountscope_terminal::output::{joined, or_dash};
use unicode_width::UnicodeWidthStr;

/// The date and the time in UTC, to the second.
pub fn date(time: Time) -> String {
    time.to_string().get(..19).unwrap_or_default().replace('T', " ")
}

/// How long the action took, with `≤` or `≥` in front if only a bound is known.
pub fn took(action: &Action) -> String {
    let bound = match action.duration_bound {
        DurationBound::Exact => "",
        DurationBound::Upper => "≤",
        DurationBound::Lower => "≥",
    };
    format!("{bound}{}", units::duration(action.duration_ns))
}

pub fn result(action: &Action) -> &str {
    let without_error = if action.abandoned { "abandoned" } else { "ok" };
    action.error.as_ref().map_or(without_error, |error| error.as_str())
}

/// The action's source and target, such as `/dev/sdb1 on /mnt`.
pub fn place(action: &Action) -> String {
    if action.operation == Kind::ContainerSetup {
        let has_root = action.syscall == Syscall::PivotRoot;
        let calls = units::counted(action.calls, "call");
        return if has_root { calls } else { format!("{calls}, with no new root") };
    }
    // The kernel ignores the source of the other kinds, so callers pass anything.
    let has_source = matches!(action.operation, Kind::Mount | Kind::Bind | Kind::Move);
    match (action.source.as_ref().filter(|_| has_source), &action.target) {
        (Some(source), Some(target)) if action.operation == Kind::Move => {
            format!("{source} to {target}")
        }
        (Some(source), Some(target)) => format!("{source} on {target}"),
        (Some(source), None) => format!("from {source}"),
        (None, target) => or_dash(target.as_ref()),
    }
}

/// The three parts of the action that took longest, with their times. The parts are its phases if
/// those were measured, and otherwise its syscalls if it made several.
pub fn phases(action: &Action) -> String {
    let mut parts: Vec<(String, u64)> =
        action.phases.iter().map(|(name, time)| (name.to_string(), *time)).collect();
    if parts.is_empty() && action.calls > 1 {
        parts.extend(action.syscalls.iter().map(|(name, time)| (name.to_string(), *time)));
    }
    parts.sort_by_key(|(_, time)| Reverse(*time));
    let parts =
        parts.iter().take(3).map(|(name, time)| format!("{name} {}", units::duration(*time)));
    joined(&parts.collect::<Vec<_>>(), ", ")
}

pub fn operation(row: &OperationRow) -> String {
    row.operation.map_or(OTHERS.to_owned(), |kind| kind.to_string())
}

/// The end of a text, which is the telling part of a path and of a name with its namespace.
pub fn end_of(text: &str, width: usize) -> String {
    let fits = |start: &usize| text[*start..].width() < width;
    match text.char_indices().map(|(start, _)| start).find(fits) {
        Some(start) if text.width() > width => format!("…{}", &text[start..]),
        _ => text.to_owned(),
    }
}
