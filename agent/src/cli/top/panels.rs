//! The words of each panel of `top`, fitted to the width of the screen.

use mountscope_model::{
    answers::{Finding, symptoms::BlockedTask},
    event::{Health, Level},
    units::{count, duration, rate},
};
use mountscope_profile::Summary;
use mountscope_terminal::{
    blocked, findings,
    output::{align, harmless, or_dash, table},
    volumes,
};
use ratatui::style::Color;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::view::View;
use crate::cli::describe;

const LATENCY: [&str; 6] = [">PER SEC", ">COUNT", ">ERRORS", ">P50", ">P99", ">MAX"];
/// The width of the column of names, chosen so that a row with its numbers fits in 80 columns.
const NAME_WIDTH: usize = 28;

/// How many pods a finding names.
const MAX_PODS: usize = 3;

pub struct Panel {
    pub title: String,
    pub header: Option<String>,
    /// The lines of each item. An item is shown whole or not at all.
    pub items: Vec<(Vec<String>, Color)>,
}

impl Panel {
    /// Findings with one cause are one item. The worst are given in full, with their remedies, as far as the panel then
    /// keeps to `usual_height`, and the others get a line each. The very worst may take up to `max_height`.
    pub fn of_findings(
        all: &[Finding],
        width: usize,
        usual_height: usize,
        max_height: usize,
    ) -> Self {
        let all = findings::by_cause(all);
        let mut items = Vec::new();
        let mut height = all.len();
        let mut is_in_full = true;
        for finding in &all {
            let full = if is_in_full { finding_lines(finding, width) } else { Vec::new() };
            height += full.len().saturating_sub(1);
            is_in_full &= height <= usual_height || items.is_empty() && full.len() <= max_height;
            let colour = if finding.level == Level::Error { Color::Red } else { Color::Yellow };
            items.push((if is_in_full { full } else { vec![in_one_line(finding, width)] }, colour));
        }
        let title =
            if is_in_full { "Findings" } else { "Findings (`mountscope doctor` has each in full)" };
        Self { title: title.to_owned(), header: None, items }
    }

    fn of_text(title: &str, text: &str, colour: Color) -> Self {
        let mut lines = text.lines().map(str::to_owned);
        Self {
            title: title.to_owned(),
            header: lines.next(),
            items: lines.map(|line| (vec![line], colour)).collect(),
        }
    }

    fn table(
        title: &str,
        header: &[&str],
        rows: impl Iterator<Item = Vec<String>>,
        colour: Color,
    ) -> Self {
        let rows = rows.map(|row| row.iter().map(|cell| harmless(cell)).collect());
        Self::of_text(title, &table(header, rows), colour)
    }

    /// A table whose columns with these indexes are shortened until it fits the screen.
    fn fitted(
        title: &str,
        header: &[&str],
        mut rows: Vec<Vec<String>>,
        elastic: &[usize],
        width: usize,
    ) -> Self {
        let width_of = |column: usize| {
            let cells = rows.iter().map(|row| row[column].width());
            cells.chain([header[column].trim_start_matches('>').width()]).max().unwrap_or(0)
        };
        let mut widths: Vec<usize> = (0..header.len()).map(width_of).collect();
        let excess = (widths.iter().sum::<usize>() + 2 * (header.len() - 1)).saturating_sub(width);
        for _ in 0..excess {
            let widest = elastic.iter().copied().max_by_key(|column| widths[*column]).unwrap_or(0);
            widths[widest] = widths[widest].saturating_sub(1).max(header[widest].width());
        }
        for row in &mut rows {
            elastic
                .iter()
                .for_each(|column| row[*column] = describe::end_of(&row[*column], widths[*column]));
        }
        Self::of_text(title, &align(header, rows, width), Color::Reset)
    }
}

impl View {
    pub fn volumes(&self, width: usize) -> Panel {
        let all = &self.symptoms.volumes;
        let row = |volume| {
            let errors = volumes::error_count(volume).map(count);
            vec![
                volumes::name(volume),
                volumes::pods(volume),
                volume.health.to_string(),
                volumes::used(volume),
                volumes::operations(volume),
                volumes::latency(volume),
                volumes::waiting(volume),
                or_dash(errors),
            ]
        };
        let header = ["VOLUME", "POD", "HEALTH", ">USED", ">OPS/S", ">LATENCY", ">WAIT", ">ERR"];
        let mut panel =
            Panel::fitted("Volumes", &header, all.iter().map(row).collect(), &[0, 1], width);
        for ((_, colour), volume) in panel.items.iter_mut().zip(all) {
            *colour =
                if matches!(volume.health, Health::Faulty(_)) { Color::Red } else { Color::Reset };
        }
        panel
    }

    pub fn blocked(&self, width: usize) -> Panel {
        let row = |task: &BlockedTask| {
            let pod = or_dash(task.pod.as_ref().map(findings::pod_name));
            vec![
                duration(task.age_ns),
                blocked::thread(task),
                pod,
                harmless(task.call()),
                blocked::mount(task),
                or_dash(task.path.as_ref()),
            ]
        };
        let header = [">WAITED", "PROCESS", "POD", "CALL", "MOUNT", "FILE"];
        Panel::fitted(
            "Blocked tasks",
            &header,
            self.symptoms.blocked.iter().map(row).collect(),
            &[1, 2, 4, 5],
            width,
        )
    }

    pub fn in_flight(&self) -> Panel {
        let rows = self.status.in_flight.iter().map(|call| {
            vec![
                duration(call.age_ns),
                call.syscall.to_string(),
                call.phase.clone(),
                call.process.to_string(),
                or_dash(call.target.as_ref()),
            ]
        });
        let header = [">AGE", "CALL", "PHASE", "PROCESS", "TARGET"];
        Panel::table("Calls in flight", &header, rows, Color::Yellow)
    }

    fn latency(&self, name: &str, latency: &Summary) -> Vec<String> {
        let name: String = name.chars().take(NAME_WIDTH).collect();
        let rate = rate(latency.count as f64 / self.sums.period.as_secs_f64());
        let mut cells =
            vec![format!("{name:NAME_WIDTH$}"), rate, count(latency.count), count(latency.errors)];
        cells.extend(
            [latency.p50_ns, latency.p99_ns, latency.max_ns]
                .map(|time| format!("{:>6}", duration(time))),
        );
        cells
    }

    pub fn operations(&self) -> Panel {
        let rows = self.sums.operations.iter().map(|row| {
            let name = format!("{:11} {}", describe::operation(row), or_dash(row.fstype.as_ref()));
            self.latency(&name, &row.latency)
        });
        Panel::table("Actions", &[&["OPERATION   TYPE"][..], &LATENCY].concat(), rows, Color::Reset)
    }

    pub fn callers(&self) -> Panel {
        let rows = self
            .sums
            .callers
            .iter()
            .map(|caller| self.latency(&caller.name.to_string(), &caller.latency));
        let title = format!("Busiest callers, by {}", self.sums.by);
        Panel::table(&title, &[&["NAME"][..], &LATENCY].concat(), rows, Color::Reset)
    }

    pub fn queue(&self) -> Panel {
        let rows = self.queue.iter().map(|operation| {
            let waits_for = operation.blocked_by.first().cloned();
            let retry =
                operation.retry_after_ms.map(|wait_ms| duration(wait_ms.saturating_mul(1_000_000)));
            vec![
                operation.id.clone(),
                operation.kind.to_string(),
                operation.state.to_string(),
                operation.attempts.to_string(),
                or_dash(waits_for.or(retry)),
                operation.target.to_string(),
            ]
        });
        let header = [">ID", "KIND", "STATE", ">TRIES", "WAITS FOR", "TARGET"];
        Panel::table("Executor's queue", &header, rows, Color::Reset)
    }
}

/// Its kind, whom it concerns, and where it is. One that names nothing gives the start of its message.
fn in_one_line(finding: &Finding, width: usize) -> String {
    let claims = finding.claims.iter().map(|claim| format!("claim {claim}"));
    let pods = finding.pods.iter().map(|pod| format!("pod {pod}"));
    let others = finding.pods.len().checked_sub(2).map(|more| format!("and {} more", more + 1));
    let names = Vec::from_iter(claims.take(1).chain(pods.take(1)).chain(others));
    let whom = if names.is_empty() { String::new() } else { format!(" for {}", names.join(", ")) };
    let start = harmless(&format!("{}{whom}", finding.kind));
    match finding.targets.first() {
        Some(target) => {
            let room = width.saturating_sub(start.width() + " on ".len()).max(2);
            format!("{start} on {}", describe::end_of(&target.to_string(), room))
        }
        None => wrap(&format!("{start}: {}", harmless(&finding.message)), width).swap_remove(0),
    }
}

/// A command has lines of its own, and is never cut.
fn finding_lines(finding: &Finding, width: usize) -> Vec<String> {
    let mut lines = wrap(&harmless(&format!("{}: {}", finding.kind, finding.message)), width);
    let pods: Vec<String> = finding.pods.iter().map(findings::pod_name).collect();
    if pods.iter().any(|pod| !finding.message.contains(pod)) {
        let more =
            pods.len().checked_sub(MAX_PODS + 1).map(|more| format!(" and {} more", more + 1));
        let named = pods[..pods.len().min(MAX_PODS)].join(", ");
        lines.extend(wrap(&format!("  Pods: {named}{}", more.unwrap_or_default()), width));
    }
    for (index, step) in finding.remedies.iter().enumerate() {
        let label = if index == 0 { "To fix" } else { "Then" };
        lines.extend(wrap(&harmless(&format!("  {label}: {}", step.advice)), width));
        lines.extend(
            step.command
                .iter()
                .flat_map(|command| pieces(&harmless(&format!("    {command}")), width)),
        );
    }
    lines
}

/// Cuts a text into lines that fill the width, as the terminal itself would.
fn pieces(text: &str, width: usize) -> Vec<String> {
    let mut lines = vec![String::new()];
    for character in text.chars() {
        match lines.last_mut() {
            Some(line)
                if line.is_empty() || line.width() + character.width().unwrap_or(0) <= width =>
            {
                line.push(character)
            }
            _ => lines.push(character.into()),
        }
    }
    lines
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + word.width() < width => *line += &format!(" {word}"),
            Some(_) => lines.extend(pieces(&format!("  {word}"), width)),
            None => lines.extend(pieces(word, width)),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Finding, Panel, wrap};

    #[test]
    fn among_many_findings_the_worst_keeps_its_whole_remedy_and_each_names_its_pod() {
        let command = format!("fsfreeze --unfreeze /{}", "long/".repeat(30));
        let finding = |number: usize| -> Finding {
            serde_json::from_value(json!({
                "id": number.to_string(), "kind": "stalled", "level": "error",
                "message": format!("{}it is frozen", "so on ".repeat(30)), "remedy": "",
                "remedies": [{"advice": "thaw it", "command": command}],
                "targets": [format!("/{}data", "long/".repeat(30))],
                "claims": [], "containers": [], "pods": [{"uid": format!("db-{number}")}],
            }))
            .unwrap()
        };
        let panel = Panel::of_findings(&Vec::from_iter((0..5).map(finding)), 80, 11, 20);
        assert!(panel.items[0].0.concat().contains(&command), "{:?}", panel.items[0]);
        for (number, (lines, _)) in panel.items.iter().enumerate().skip(1) {
            let [line] = &lines[..] else { panic!("{lines:?}") };
            assert!(
                line.starts_with(&format!("stalled for pod db-{number} on …"))
                    && line.ends_with("/data")
            );
            assert!(line.chars().count() <= 80);
        }
        assert!(panel.title.contains("mountscope doctor"));
    }

    #[test]
    fn a_long_word_goes_on_in_the_next_line() {
        assert_eq!(
            wrap("see /var/lib/kubelet now", 10),
            ["see", "  /var/lib", "/kubelet", "  now"]
        );
    }

    #[test]
    fn a_table_keeps_its_figures_and_the_ends_of_its_names() {
        let rows =
            vec![["/var/lib/kubelet/pods/data", "shop/db-0", "12ms"].map(str::to_owned).to_vec()];
        let panel = Panel::fitted("", &["VOLUME", "POD", ">TOOK"], rows, &[0, 1], 28);
        assert_eq!(panel.items[0].0, ["…/pods/data  shop/db-0  12ms"]);
    }
}
