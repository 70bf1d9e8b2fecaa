//! Prints findings, and what went unchecked, for people. `doctor`, `why` and `status` share this.

use std::collections::{BTreeSet, HashMap};

use mountscope_model::{
    answers::{
        Finding, Unchecked,
        symptoms::{BlockedTask, FailingProgram},
    },
    event::{Container, ContainerMount, LayerKind, Level, Pod, Text},
    units,
};

use crate::output::{Ink, Paint, harmless, or_dash};

/// How many items of a list are printed. `--json` shows more.
const MAX_SHOWN: usize = 6;
/// As `docker ps` and `crictl ps` shorten a container's id.
const SHORT_ID: usize = 12;

pub fn pod_name(pod: &Pod) -> String {
    harmless(&pod.to_string())
}

/// Names a pod and a container, as far as they are known.
pub fn workload(pod: Option<&Pod>, container: Option<&Container>) -> Option<String> {
    let short_id =
        |container: &Container| Some(container.id.as_ref()?.chars().take(SHORT_ID).collect());
    let container = container.and_then(|container| {
        container.name.as_deref().map(harmless).or_else(|| short_id(container))
    });
    match (pod.map(pod_name), container) {
        (Some(pod), Some(container)) => Some(format!("{pod} ({container})")),
        (pod, container) => pod.or(container),
    }
}

/// One item on each line, with the label before the first.
pub fn labelled(label: &str, items: impl ExactSizeIterator<Item = String>) -> String {
    let rest = items.len().checked_sub(MAX_SHOWN + 1).map(|rest| format!("and {} more", rest + 1));
    let labels = [label].into_iter().chain(std::iter::repeat(""));
    items
        .take(MAX_SHOWN)
        .chain(rest)
        .zip(labels)
        .map(|(item, label)| format!("  {label:<10} {item}\n"))
        .collect()
}

fn whose(pod: Option<&Pod>, container: Option<&Container>) -> String {
    workload(pod, container).map(|name| format!(" of {name}")).unwrap_or_default()
}

fn of_file(path: Option<&Text>) -> String {
    path.map(|path| format!(" of {path}")).unwrap_or_default()
}

fn blocked(task: &BlockedTask) -> String {
    format!(
        "{}{}, for {} in {}{}{}",
        crate::blocked::thread(task),
        whose(task.pod.as_ref(), task.container.as_ref()),
        units::duration(task.age_ns),
        harmless(task.call()),
        of_file(task.path.as_ref()),
        if task.certain { "" } else { ", probably on this mount" },
    )
}

fn failing(program: &FailingProgram) -> String {
    let who = program.process.as_ref().map_or("the kernel".to_owned(), ToString::to_string);
    format!(
        "{} {}, the latest by {who}{} in {}{}",
        units::count(program.count),
        harmless(program.error.as_str()),
        whose(program.pod.as_ref(), program.container.as_ref()),
        harmless(program.syscall.as_deref().unwrap_or("a writeback")),
        of_file(program.path.as_ref()),
    )
}

/// Joins the findings that have one cause, so that a dead server or a full pool is one entry however many volumes it
/// has. Each entry has the words of its worst finding, and the mounts and the processes of all.
pub fn by_cause(all: &[Finding]) -> Vec<Finding> {
    // Processes of one name, and mounts on one path in different containers, are different things.
    let cause = |finding: &Finding| {
        let layer = finding
            .cause
            .as_ref()
            .filter(|layer| layer.kind != LayerKind::FuseServer || layer.process.is_some())?;
        let is_in_a_container =
            layer.kind == LayerKind::Filesystem && layer.depth == 0 && finding.targets.is_empty();
        (!is_in_a_container).then(|| (layer.kind, layer.name.clone(), layer.state.clone()))
    };
    let mut places = HashMap::new();
    let mut groups = Vec::<Vec<&Finding>>::new();
    for finding in all {
        let place = cause(finding)
            .map_or(groups.len(), |cause| *places.entry(cause).or_insert(groups.len()));
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(finding);
    }
    let join = |group: Vec<&Finding>| {
        let mut joined = group[0].clone();
        for other in &group[1..] {
            joined.targets.extend_from_slice(&other.targets);
            joined.pods.extend_from_slice(&other.pods);
            joined.claims.extend_from_slice(&other.claims);
            joined.containers.extend_from_slice(&other.containers);
            joined.blocked.extend_from_slice(&other.blocked);
            joined.errors.extend_from_slice(&other.errors);
            joined.since = joined.since.min(other.since);
        }
        joined.pods = Vec::from_iter(BTreeSet::from_iter(joined.pods));
        if let Some(cause) = joined.cause.as_ref().filter(|_| group.len() > 1) {
            joined.message = format!(
                "{} filesystems have one cause, {}. The first is {}",
                group.len(),
                cause.in_words(),
                joined.message
            );
        }
        joined
    };
    groups.into_iter().map(join).collect()
}

pub fn container(mount: &ContainerMount) -> String {
    format!(
        "{} in {}[{}]{}",
        mount.target,
        or_dash(mount.name.as_ref()),
        mount.pid,
        whose(mount.pod.as_ref(), mount.container.as_ref())
    )
}

/// A finding's kind, in the colour of its level.
pub fn kind(finding: &Finding, paint: Paint) -> String {
    let ink = if finding.level == Level::Error { Ink::Red } else { Ink::Yellow };
    paint.with(ink, finding.kind)
}

pub fn finding(finding: &Finding, paint: Paint) -> String {
    [
        format!("{}: {}\n", kind(finding, paint), harmless(&finding.message)),
        labelled("Since", finding.since.map(|since| since.to_the_second()).into_iter()),
        labelled("Mounts", finding.targets.iter().map(ToString::to_string)),
        labelled("Pods", finding.pods.iter().map(pod_name)),
        labelled("Claims", finding.claims.iter().map(|claim| harmless(&claim.to_string()))),
        labelled("Containers", finding.containers.iter().map(container)),
        labelled("Blocked", finding.blocked.iter().map(blocked)),
        labelled("Errors", finding.errors.iter().map(failing)),
        labelled("To fix", [harmless(&finding.remedy)].into_iter()),
    ]
    .concat()
}

/// A section that starts with a blank line, or nothing if everything was checked.
pub fn unchecked(all: &[Unchecked]) -> String {
    let item = |unchecked: &Unchecked| {
        format!(
            "- {}\n{}",
            harmless(&unchecked.reason),
            labelled("Mounts", unchecked.targets.iter().map(ToString::to_string))
        )
    };
    let heading = (!all.is_empty()).then(|| "\nNot checked\n".to_owned());
    heading.into_iter().chain(all.iter().map(item)).collect()
}
