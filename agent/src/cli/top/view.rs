//! Lays out one screen of `top`.

use mountscope_model::{
    answers::Status,
    event::{Operation, Time},
    units::{count, counted, duration, rate},
};
use mountscope_terminal::output::harmless;
use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Style},
    text::{Line, Span},
    widgets::Paragraph,
};
use unicode_width::UnicodeWidthStr;

use super::{panels::Panel, symptoms::Symptoms, window::Sums};

/// The share of the screen that the findings usually keep to, in hundredths.
const SHARE_OF_FINDINGS: usize = 65;

/// Which panels come first. The others get the rows that those leave.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum First {
    Volumes,
    Calls,
}

pub struct View {
    pub status: Status,
    pub queue: Vec<Operation>,
    pub symptoms: Symptoms,
    pub sums: Sums,
    pub colour: bool,
}

impl View {
    /// What `--json` prints.
    pub fn to_json(&self) -> serde_json::Value {
        let Self { status, queue, symptoms, sums, .. } = self;
        serde_json::json!({
            "time": Time::now(),
            "node": status.node,
            "mounts": status.mounts,
            "lost": status.lost,
            "findings": status.findings,
            "alerts": status.alerts,
            "volumes": symptoms.volumes,
            "blocked": symptoms.blocked,
            "in_flight": status.in_flight,
            "queue": queue,
            "window_ns": sums.period.as_nanos() as u64,
            "total": sums.total,
            "operations": sums.operations,
            "callers": sums.callers,
        })
    }
}

impl View {
    pub fn draw(&self, frame: &mut Frame<'_>, first: First, paused: bool) {
        let [top, middle, bottom] =
            Layout::vertical([Constraint::Length(2), Constraint::Fill(1), Constraint::Length(1)])
                .areas(frame.area());
        frame.render_widget(Paragraph::new(self.summary()), top);
        let width = usize::from(middle.width);
        let mut rows = usize::from(middle.height);
        let (usual_height, max_height) = match first {
            // One row is the panel's title.
            First::Volumes => (rows * SHARE_OF_FINDINGS / 100, rows.saturating_sub(1)),
            First::Calls => (0, 0),
        };
        let findings = Panel::of_findings(&self.status.findings, width, usual_height, max_height);
        let mut groups = [
            vec![findings, self.volumes(width), self.blocked(width), self.in_flight()],
            vec![self.operations(), self.callers(), self.queue()],
        ];
        if first == First::Calls {
            groups.reverse();
        }
        let mut lines = Vec::from_iter(
            self.status
                .findings
                .is_empty()
                .then(|| self.title("Findings: none ".to_owned(), width)),
        );
        rows = rows.saturating_sub(lines.len());
        for mut panels in groups {
            panels.retain(|panel| !panel.items.is_empty());
            let shown = share(&mut rows, &panels);
            lines.extend(
                panels.iter().zip(shown).flat_map(|(panel, shown)| self.lines(panel, shown, width)),
            );
        }
        frame.render_widget(Paragraph::new(lines), middle);
        let other = if first == First::Calls { "volumes" } else { "mount calls" };
        let pause = if paused { "PAUSED: space resumes" } else { "space pause" };
        let keys = format!(" q quit   tab {other}   p processes or pods   {pause}");
        frame.render_widget(Paragraph::new(keys).style(Style::new().reversed()), bottom);
    }

    fn tint(&self, colour: Color) -> Style {
        if self.colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn title(&self, title: String, width: usize) -> Line<'static> {
        let rule = "─".repeat(width.saturating_sub(title.width()));
        Line::from(vec![
            Span::styled(title, self.tint(Color::Cyan).bold()),
            Span::styled(rule, Style::new().dim()),
        ])
    }

    /// The lines of a panel with its first few items. It has none if there is no room for any.
    fn lines(&self, panel: &Panel, shown: usize, width: usize) -> Vec<Line<'static>> {
        let title = match panel.items.len() {
            _ if shown == 0 => return Vec::new(),
            all if shown < all => format!("{}: {shown} of {all} ", panel.title),
            _ => format!("{} ", panel.title),
        };
        let header =
            panel.header.iter().map(|header| Line::styled(header.clone(), Style::new().dim()));
        let items = panel.items.iter().take(shown).flat_map(|(lines, colour)| {
            lines.iter().map(|line| Line::styled(line.clone(), self.tint(*colour)))
        });
        std::iter::once(self.title(title, width)).chain(header).chain(items).collect()
    }

    fn summary(&self) -> Vec<Line<'static>> {
        let Self { status, symptoms, .. } = self;
        let Sums { total, period, .. } = &self.sums;
        let blocked = symptoms.unseen.as_ref().map_or_else(
            || counted(symptoms.blocked.len() as u64, "blocked task"),
            |reason| harmless(reason),
        );
        let lost = (status.lost > 0).then(|| format!(", {} lost", counted(status.lost, "event")));
        let first = format!(
            "mountscope on {}: {}{}, {blocked}",
            harmless(&status.node),
            counted(status.findings.len() as u64, "finding"),
            lost.unwrap_or_default(),
        );
        let second = format!(
            "{}. Last {:.0}s: {} ({} a second), {} failed, {} waited",
            counted(status.mounts as u64, "mount"),
            period.as_secs_f64(),
            counted(total.count, "action"),
            rate(total.count as f64 / period.as_secs_f64()),
            count(total.errors),
            duration(total.total_ns),
        );
        vec![Line::styled(first, Style::new().bold()), Line::from(second)]
    }
}

/// Takes rows for the panels, and gives how many items each can show. Each gets one item in turn, so that no panel
/// crowds out the rest.
fn share(rows: &mut usize, panels: &[Panel]) -> Vec<usize> {
    let mut shown = vec![0; panels.len()];
    for round in 0..*rows {
        for (shown, panel) in shown.iter_mut().zip(panels).filter(|(shown, _)| **shown == round) {
            let frame = if round == 0 { 1 + usize::from(panel.header.is_some()) } else { 0 };
            if let Some(left) =
                panel.items.get(round).and_then(|(lines, _)| rows.checked_sub(frame + lines.len()))
            {
                *rows = left;
                *shown += 1;
            }
        }
    }
    shown
}
