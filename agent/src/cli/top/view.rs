//! Draws one screen of `top`.

use mountscope_model::{
    answers::Status,
    event::{Operation, Time},
    units::{count, counted, duration},
};
use mountscope_profile::Summary;
use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Style},
    text::{Line, Span},
    widgets::Paragraph,
};
use unicode_width::UnicodeWidthStr;

use super::window::Sums;
use crate::cli::{
    describe,
    output::{harmless, or_dash, table},
};

const LATENCY: [&str; 6] = [">PER SEC", ">COUNT", ">ERRORS", ">P50", ">P99", ">MAX"];
/// The width of the column of names, chosen so that a row with its numbers fits in 80 columns.
const NAME_WIDTH: usize = 28;

pub struct View {
    pub status: Status,
    pub queue: Vec<Operation>,
    pub sums: Sums,
    pub colour: bool,
}

impl View {
    /// What `--json` prints.
    pub fn to_json(&self) -> serde_json::Value {
        let Self { status, queue, sums, .. } = self;
        serde_json::json!({
            "time": Time::now(),
            "node": status.node,
            "mounts": status.mounts,
            "lost": status.lost,
            "findings": status.findings,
            "alerts": status.alerts,
            "in_flight": status.in_flight,
            "queue": queue,
            "window_ns": sums.period.as_nanos() as u64,
            "total": sums.total,
            "operations": sums.operations,
            "callers": sums.callers,
        })
    }
}

struct Panel {
    title: String,
    items: usize,
    has_header: bool,
    lines: Vec<String>,
    colour: Color,
}

impl Panel {
    fn table(title: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Self {
        let rows: Vec<Vec<String>> =
            rows.map(|row| row.iter().map(|cell| harmless(cell)).collect()).collect();
        let items = rows.len();
        let text = if items == 0 { String::new() } else { table(header, rows) };
        let lines = text.lines().map(str::to_owned).collect();
        Self { title: title.to_owned(), items, has_header: true, lines, colour: Color::Reset }
    }
}

impl View {
    pub fn draw(&self, frame: &mut Frame<'_>, paused: bool) {
        let [top, middle, bottom] =
            Layout::vertical([Constraint::Length(2), Constraint::Fill(1), Constraint::Length(1)])
                .areas(frame.area());
        frame.render_widget(Paragraph::new(self.summary()), top);
        let width = usize::from(middle.width);
        let panels = [
            self.findings(width),
            self.in_flight(),
            self.operations(),
            self.callers(),
            self.queue(),
        ];
        let heights = share(usize::from(middle.height).saturating_sub(panels.len()), &panels);
        let lines =
            panels.iter().zip(heights).flat_map(|(panel, height)| self.lines(panel, height, width));
        frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()), middle);
        let pause = if paused { "PAUSED: space resumes" } else { "space pause" };
        let keys = format!(" q quit   p processes or pods   {pause}");
        frame.render_widget(Paragraph::new(keys).style(Style::new().reversed()), bottom);
    }

    fn tint(&self, colour: Color) -> Style {
        if self.colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn lines(&self, panel: &Panel, height: usize, width: usize) -> Vec<Line<'static>> {
        let title = match panel.items {
            0 => format!("{}: none ", panel.title),
            items if height < panel.lines.len() => {
                format!("{}: {items}, not all shown ", panel.title)
            }
            _ => format!("{} ", panel.title),
        };
        let rule = "─".repeat(width.saturating_sub(title.width()));
        let title = Line::from(vec![
            Span::styled(title, self.tint(Color::Cyan).bold()),
            Span::styled(rule, Style::new().dim()),
        ]);
        let body = panel.lines.iter().take(height).enumerate().map(|(index, line)| {
            let is_header = index == 0 && panel.has_header;
            let style = if is_header { Style::new().dim() } else { self.tint(panel.colour) };
            Line::styled(line.clone(), style)
        });
        std::iter::once(title).chain(body).collect()
    }

    fn summary(&self) -> Vec<Line<'static>> {
        let status = &self.status;
        let Sums { total, period, .. } = &self.sums;
        let first = format!(
            "mountscope on {}: {}, {} lost",
            harmless(&status.node),
            counted(status.mounts as u64, "mount"),
            counted(status.lost, "event"),
        );
        let second = format!(
            "Last {:.0}s: {} ({} a second), {} failed, {} waited",
            period.as_secs_f64(),
            counted(total.count, "action"),
            describe::rate(total.count as f64 / period.as_secs_f64()),
            count(total.errors),
            duration(total.total_ns),
        );
        vec![Line::styled(first, Style::new().bold()), Line::from(second)]
    }

    fn findings(&self, width: usize) -> Panel {
        let findings = &self.status.findings;
        let texts = findings
            .iter()
            .map(|finding| harmless(&format!("{}: {}", finding.kind, finding.message)));
        Panel {
            title: "Findings".to_owned(),
            items: findings.len(),
            has_header: false,
            lines: texts.flat_map(|text| wrap(&text, width)).collect(),
            colour: Color::Red,
        }
    }

    fn in_flight(&self) -> Panel {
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
        Panel { colour: Color::Yellow, ..Panel::table("Calls in flight", &header, rows) }
    }

    fn latency(&self, name: &str, latency: &Summary) -> Vec<String> {
        let name: String = name.chars().take(NAME_WIDTH).collect();
        let rate = describe::rate(latency.count as f64 / self.sums.period.as_secs_f64());
        let mut cells =
            vec![format!("{name:NAME_WIDTH$}"), rate, count(latency.count), count(latency.errors)];
        cells.extend(
            [latency.p50_ns, latency.p99_ns, latency.max_ns]
                .map(|time| format!("{:>6}", duration(time))),
        );
        cells
    }

    fn operations(&self) -> Panel {
        let rows = self.sums.operations.iter().map(|row| {
            let name = format!("{:11} {}", describe::operation(row), or_dash(row.fstype.as_ref()));
            self.latency(&name, &row.latency)
        });
        Panel::table("Actions", &[&["OPERATION   TYPE"][..], &LATENCY].concat(), rows)
    }

    fn callers(&self) -> Panel {
        let rows = self
            .sums
            .callers
            .iter()
            .map(|caller| self.latency(&caller.name.to_string(), &caller.latency));
        let title = format!("Busiest callers, by {}", self.sums.by);
        Panel::table(&title, &[&["NAME"][..], &LATENCY].concat(), rows)
    }

    fn queue(&self) -> Panel {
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
        Panel::table("Executor's queue", &header, rows)
    }
}

/// Divides the screen's rows among the panels. Each gets one row in turn until it has enough, so
/// that no panel crowds out the rest.
fn share<const N: usize>(rows: usize, panels: &[Panel; N]) -> [usize; N] {
    let mut heights = [0; N];
    let mut left = rows;
    for round in 0..rows {
        for (height, panel) in heights.iter_mut().zip(panels) {
            if left > 0 && round < panel.lines.len() {
                *height += 1;
                left -= 1;
            }
        }
    }
    heights
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + word.width() < width => *line += &format!(" {word}"),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}
