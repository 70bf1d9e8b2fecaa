//! Prints the answer of `why` for people.

mod causes;

use mountscope_model::{
    answers::{
        Finding,
        why::{Change, Step, Why, WorkloadWhy},
    },
    event::{FindingKind, Health, Mount, Pod, Text, Volume},
};

use crate::{
    blocked, findings,
    output::{Paint, columns, harmless, joined, or_dash},
};

/// How many rows of a list are printed. `--json` has them all.
const MAX_ROWS: usize = 25;
/// The same for the holders of a mount that the path is merely inside.
const MAX_ROWS_AROUND: usize = 5;

pub fn of_workload(answer: &WorkloadWhy) -> String {
    let mut text = String::new();
    text.extend(
        answer.claim.iter().map(|claim| format!("Claim {}\n", harmless(&claim.to_string()))),
    );
    let pod_line =
        |pod: &Pod| format!("Pod {} ({})\n", findings::pod_name(pod), harmless(&pod.uid));
    text.extend(answer.pod.iter().chain(&answer.pods).map(pod_line));
    text.extend(answer.waits_for.iter().map(|step| format!("Waits for {}\n", harmless(step))));
    text.push_str(&list_findings(&answer.findings));
    text.push_str(&causes::timeline(&answer.timeline));
    text.push_str(&causes::failed_mounts(&answer.failed_mounts, &answer.findings));
    if answer.volumes.is_empty() {
        text.push_str("\nNo volume of it is mounted on this node.\n");
    }
    text.extend(
        answer.volumes.iter().map(|volume| {
            format!("\n{}{}", describe(volume), findings::unchecked(&volume.unchecked))
        }),
    );
    text + &findings::unchecked(&answer.unchecked)
}

pub fn of_path(why: &Why) -> String {
    // The line on its health has already said all that there is to a finding with no container and no errors.
    let is_news = |finding: &&Finding| {
        Health::of(finding.kind) != Some(why.health)
            || !finding.containers.is_empty()
            || !finding.errors.is_empty()
    };
    describe(why)
        + &causes::timeline(&why.timeline)
        + &causes::failed_mounts(&why.failed_mounts, &why.findings)
        + &list_findings(why.findings.iter().filter(is_news))
        + &findings::unchecked(&why.unchecked)
}

fn list_findings<'a>(all: impl IntoIterator<Item = &'a Finding>) -> String {
    all.into_iter()
        .map(|finding| format!("\n{}", findings::finding(finding, Paint::for_stdout())))
        .collect()
}

fn describe(why: &Why) -> String {
    let path = why.resolved.as_ref().unwrap_or(&why.path);
    let is_around =
        why.device.is_none() && why.mount.as_ref().is_some_and(|mount| mount.target != *path);
    let mut text =
        if *path == why.path { String::new() } else { format!("{} leads to {path}.\n", why.path) };
    match &why.mount {
        _ if why.exists == Some(false) && !why.covered.is_empty() => {
            text.push_str(&format!(
                "{path} cannot be reached, because a mount above it hides it.\n"
            ));
        }
        _ if why.exists == Some(false) => text.push_str(&format!("{path} does not exist.\n")),
        None => {
            text.push_str(&format!("{path} is not mounted in this namespace.\n"));
            text.extend(why.remedy.is_some().then(|| health(why)));
        }
        Some(mount) => {
            if is_around {
                let history = history(why, IfEmpty::PrintNothing);
                let gap =
                    if history.is_empty() { " ".to_owned() } else { format!("\n{history}\n") };
                text.push_str(&format!("{path} is not a mount point.{gap}It is in:\n\n"));
            }
            text.push_str(&summary(why, mount));
            text.push_str(&causes::stack(&why.stack));
        }
    }
    text.push_str(&causes::files_in_mount_point(why, path));
    if !why.covered.is_empty() {
        text.push_str("\nCovered, so that this path does not lead to them until what is on top is unmounted\n");
        text.push_str(&first_rows(
            ["TARGET", "TYPE", "SOURCE"],
            why.covered.iter().rev(),
            MAX_ROWS,
            |mount| {
                [mount.target.to_string(), mount.fstype.to_string(), or_dash(mount.source.as_ref())]
            },
        ));
    }
    if !why.blocked.is_empty() {
        let shown = &why.blocked[..why.blocked.len().min(MAX_ROWS)];
        text.push_str(&format!(
            "\nWaiting for it\n{}{}",
            blocked::table(None, shown),
            more(why.blocked.len(), MAX_ROWS)
        ));
    }
    text.push_str(use_in_a_sentence(why));
    if !why.holders.is_empty() {
        let max_rows = if is_around { MAX_ROWS_AROUND } else { MAX_ROWS };
        text.push_str("\nHeld by\n");
        text.push_str(&first_rows(
            ["KIND", ">PID", "NAME", "POD", "PATH"],
            why.holders.iter(),
            max_rows,
            |row| {
                let holder = &row.item;
                let pod =
                    findings::workload(row.workload.pod.as_ref(), row.workload.container.as_ref());
                [
                    holder.kind.to_string(),
                    or_dash(holder.pid),
                    or_dash(holder.name.as_ref()),
                    or_dash(pod),
                    holder.path.to_string(),
                ]
            },
        ));
    }
    if !why.elsewhere.is_empty() {
        text.push_str("\nMounted in other namespaces\n");
        text.push_str(&first_rows(
            ["NAMESPACE", ">PID", "NAME", "POD", "TARGET"],
            why.elsewhere.iter(),
            MAX_ROWS,
            |row| {
                let copy = &row.item;
                let pod =
                    findings::workload(row.workload.pod.as_ref(), row.workload.container.as_ref());
                [
                    copy.mnt_ns.to_string(),
                    copy.pid.to_string(),
                    or_dash(copy.name.as_ref()),
                    or_dash(pod),
                    copy.target.to_string(),
                ]
            },
        ));
    }
    if !is_around || why.history.is_empty() || why.exists == Some(false) {
        let is_unmounted = is_around || why.mount.is_none();
        let if_empty = if is_unmounted { IfEmpty::SaySo } else { IfEmpty::PrintNothing };
        text.push_str(&history(why, if_empty));
    }
    if !why.complete && why.unchecked.is_empty() {
        text.push_str(
            "\nThe search failed, timed out or found too much to list, so there may be more.\n",
        );
    }
    text
}

/// What to print for a path whose history has no change.
#[derive(Clone, Copy, Eq, PartialEq)]
enum IfEmpty {
    SaySo,
    PrintNothing,
}

/// Lists the changes to the path.
fn history(why: &Why, if_empty: IfEmpty) -> String {
    let Some(reach) = why.history_reach else { return String::new() };
    let if_empty = if why.failed_mounts.is_empty() { if_empty } else { IfEmpty::PrintNothing };
    let is_plain = |step: &Step| step.change == Change::Mounted && step.requested_by.is_none();
    let only_mounted = matches!(&why.history[..], [only] if is_plain(only));
    if why.history.is_empty() && if_empty == IfEmpty::SaySo {
        return format!("\nNo change to it is remembered. The history reaches {reach}.\n");
    } else if why.history.is_empty() || only_mounted && why.mounted_by.is_some() {
        return String::new();
    }
    let row = |step: &Step| {
        let by = match (&step.requested_by, &step.process) {
            (Some(requester), _) => format!("mountscope, for {}", requester.with_parent()),
            (None, Some(process)) => process.with_parent(),
            (None, None) => "an unknown process, or the kernel".to_owned(),
        };
        let from = step.from.as_ref().map(|from| format!("{from} to ")).unwrap_or_default();
        [step.time.to_the_second(), step.change.to_string(), format!("{from}{}", step.target), by]
    };
    let rows = columns(["TIME", "CHANGE", "PATH", "BY"], why.history.iter().map(row));
    format!("\nHistory, which reaches {reach}\n{rows}")
}

fn summary(why: &Why, first: &Mount) -> String {
    let mounts = if why.mounts.is_empty() { std::slice::from_ref(first) } else { &why.mounts };
    let line = |Mount { target, fstype, source, options, .. }: &Mount| {
        format!(
            "Mount    {target}: {fstype} from {} ({})\n",
            or_dash(source.as_ref().filter(|source| !source.is_empty())),
            joined(options, ",")
        )
    };
    let mut text: String = mounts.iter().take(MAX_ROWS).map(line).collect();
    text.push_str(&more(mounts.len(), MAX_ROWS));
    text.push_str(&match &why.mounted_by {
        Some(by) => {
            let parent = by.process.parent.as_ref().map(|parent| format!(", run by {parent}"));
            format!(
                "Mounted  by {} at {}{}\n",
                by.process,
                or_dash(by.time),
                parent.unwrap_or_default()
            )
        }
        None => "Mounted  by an unknown process (no daemon saw it happen)\n".to_owned(),
    });
    if let Some(pod) = &why.workload.pod {
        let name =
            pod.name.as_ref().map(|_| format!("{} ", findings::pod_name(pod))).unwrap_or_default();
        text.push_str(&format!("Pod      {name}({})\n", harmless(&pod.uid)));
    }
    if let Some(Volume { name, plugin, driver, claim }) = &why.workload.volume {
        let provider =
            driver.as_ref().or(plugin.as_ref()).map(|provider| format!(", from {provider}"));
        let claim = claim.as_ref().map(|claim| format!(", for the claim {claim}"));
        let name = name.as_deref().unwrap_or("of unknown name");
        let words = [name, &provider.unwrap_or_default(), &claim.unwrap_or_default()].concat();
        text.push_str(&format!("Volume   {}\n", harmless(&words)));
    }
    let says_ro = |options: &[Text]| options.iter().any(|option| **option == *b"ro");
    if !says_ro(&first.options) && first.super_options.as_deref().is_some_and(says_ro) {
        text.push_str("Access   read-only, because its whole filesystem is\n");
    }
    if first.root.as_ref().is_some_and(|root| root.ends_with(b"//deleted")) {
        text.push_str("Source   deleted or replaced since it was bound, so this shows old data\n");
    }
    text + &health(why)
}

fn health(why: &Why) -> String {
    let detail = why.health_detail.as_ref().map(|detail| format!(": {}", harmless(detail)));
    let mut text = format!("Health   {}{}\n", why.health, detail.unwrap_or_default());
    text.extend(why.remedy.as_ref().map(|remedy| format!("To fix   {}\n", harmless(remedy))));
    text
}

/// An all-clear is given only on the kernel's word, and only if nothing was left out.
fn use_in_a_sentence(why: &Why) -> &'static str {
    match (why.in_use, why.busy) {
        _ if why.exists == Some(false) => "",
        (Some(true), _) if why.mount.is_none() => "\nIt is still in use.\n",
        (Some(false), _) if why.complete => {
            "\nIt is not in use: the kernel has it neither claimed nor open.\n"
        }
        _ if !why.holders.is_empty() => "",
        (_, Some(false)) if !why.elsewhere.is_empty() => {
            "\nIt can be unmounted here, but the processes below use it through mounts of their own.\n"
        }
        (_, Some(false)) if why.complete => "\nNothing holds it.\n",
        (_, Some(true)) if !why.blocked.is_empty() => "\nThe threads that wait for it hold it.\n",
        (_, Some(true)) if why.health == Health::Faulty(FindingKind::Unresponsive) => {
            "\nSomething unseen holds it, most likely a call that waits for its server.\n"
        }
        (_, Some(true)) => "\nSomething unseen holds it.\n",
        _ => "",
    }
}

fn first_rows<T, const N: usize>(
    header: [&str; N],
    items: impl ExactSizeIterator<Item = T>,
    max_rows: usize,
    row: impl Fn(T) -> [String; N],
) -> String {
    let rest = more(items.len(), max_rows);
    columns(header, items.take(max_rows).map(row)) + &rest
}

fn more(count: usize, max_rows: usize) -> String {
    if count > max_rows {
        format!("and {} more, which --json lists\n", count - max_rows)
    } else {
        String::new()
    }
}
