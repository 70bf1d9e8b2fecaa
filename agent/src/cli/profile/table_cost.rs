//! Builds the sentence and the tables on what the size of the mount table has cost.

use mountscope_model::units::{count, counted, duration};
use mountscope_profile::{
    Report,
    report::{CostRow, OTHERS},
};
use mountscope_terminal::output::{harmless, or_dash};

use super::sections::Section;

/// Names the largest of the three costs: mount calls, reading the table, and copying it.
pub fn largest(report: &Report) -> Option<String> {
    let cost = report.table_cost.as_ref().filter(|cost| !cost.callers.is_empty())?;
    let calls_ns = report.total.total_ns;
    let mounts = counted(cost.mounts, "mount");
    let leader = |of: fn(&CostRow) -> u64| {
        or_dash(cost.callers.iter().max_by_key(|row| of(row)).and_then(|row| row.name.as_ref()))
    };
    let calls = duration(calls_ns);
    let reading = duration(cost.read_ns);
    let copying = duration(cost.copy_ns);
    Some(harmless(&if calls_ns >= cost.read_ns.max(cost.copy_ns) {
        format!(
            "The largest cost was the mount calls themselves; with {mounts} in the home namespace, reading \
             mountinfo took {reading} and copying and tearing down namespaces took {copying}."
        )
    } else if cost.read_ns >= cost.copy_ns {
        format!(
            "The largest cost was reading mountinfo, with {mounts} in the home namespace: {reading}, most of \
             all in {}, against {calls} in mount calls.",
            leader(|row| row.read_ns)
        )
    } else {
        format!(
            "The largest cost was copying and tearing down mount namespaces, with {mounts} in the \
             home namespace: {copying}, most of all in {}, against {calls} in mount calls.",
            leader(|row| row.copy_ns)
        )
    }))
}

pub fn callers(report: &Report) -> Section {
    let rows = report.table_cost.iter().flat_map(|cost| &cost.callers).map(|row| {
        let pid = row.pid.map(|pid| format!("[{pid}]")).unwrap_or_default();
        let name = or_dash(row.name.as_ref()) + &pid;
        vec![
            count(row.reads),
            duration(row.read_ns),
            count(row.copies),
            duration(row.copy_ns),
            name,
        ]
    });
    let header = [">READS", ">READING", ">NAMESPACES", ">COPYING", "NAME"];
    Section::new("Cost of the table's size", &header, rows)
}

pub fn groups(report: &Report) -> Section {
    let costs = report.table_cost.iter().filter(|cost| !cost.callers.is_empty());
    let rows = costs.flat_map(|cost| &cost.groups).map(|group| {
        let pattern = group.pattern.as_ref().map_or(OTHERS.to_owned(), ToString::to_string);
        vec![count(group.mounts), or_dash(group.fstype.as_ref()), pattern]
    });
    Section::new("What the home namespace's table is made of", &[">MOUNTS", "TYPE", "TARGET"], rows)
}
