//! Renders the report as text for a terminal.

use std::fmt::Write;

use mountscope_model::units;
use mountscope_profile::{Report, report::OperationRow};
use mountscope_terminal::output::{Ink, Paint, harmless, or_dash, table};

use super::sections::{self, bucket_name, used_buckets};
use crate::cli::describe;

const MAX_ROWS: usize = 20;
const MAX_HISTOGRAMS: usize = 3;
/// An operation with fewer actions than this gets no histogram, since it would show nothing.
const MIN_FOR_HISTOGRAM: u64 = 3;
const BAR_WIDTH: u64 = 40;

pub fn render(report: &Report, paint: Paint) -> String {
    let mut text = paint.with(Ink::Bold, sections::heading(report)) + "\n";
    for line in sections::verdict(report) {
        let _ = writeln!(text, "{line}");
    }
    for note in &report.notes {
        let _ = writeln!(text, "{}", paint.with(Ink::Yellow, format!("Note: {}", harmless(note))));
    }
    for mut section in sections::sections(report) {
        let _ = writeln!(text, "\n{}", paint.with(Ink::Bold, &section.title));
        let more = section.rows.len().saturating_sub(MAX_ROWS);
        section.rows.truncate(MAX_ROWS);
        for (row, line) in table(&section.header, section.rows).lines().enumerate() {
            let ink = if row == 0 { Ink::Dim } else { Ink::Plain };
            let _ = writeln!(text, "  {}", paint.with(ink, line));
        }
        if more > 0 {
            let _ = writeln!(text, "  and {more} more, which --json and --html show");
        }
        if section.title == sections::OPERATIONS {
            let rows = report.operations.iter();
            let rows = rows.filter(|row| row.latency.count >= MIN_FOR_HISTOGRAM);
            text.extend(rows.take(MAX_HISTOGRAMS).map(|row| histogram(row, paint)));
        }
    }
    text
}

fn histogram(row: &OperationRow, paint: Paint) -> String {
    let title = format!("{} {}", describe::operation(row), or_dash(row.fstype.as_ref()));
    let mut text = format!("\n  {}\n", title.trim_end_matches(" -"));
    let buckets = &row.latency.histogram;
    let tallest = buckets.iter().copied().max().unwrap_or(0).max(1);
    let digits = units::count(tallest).len();
    for index in used_buckets(buckets) {
        let name = bucket_name(index);
        let count = buckets[index];
        let _ = write!(text, "  {name:>16}  {:>digits$}", units::count(count));
        if count > 0 {
            let bar = "█".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize);
            let _ = write!(text, " {}", paint.with(Ink::Cyan, bar));
        }
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::{Paint, render};
    use mountscope_profile::By;
    use mountscope_testing::streams::{incident, live_report, report_of};

    #[test]
    fn a_saved_incident() {
        let report = report_of(incident(), Some(By::Pod));
        insta::assert_snapshot!(render(&report, Paint::default()));
    }

    #[test]
    fn what_only_a_live_period_has() {
        insta::assert_snapshot!(render(&live_report(), Paint::default()));
    }
}
