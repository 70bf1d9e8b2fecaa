//! Renders the report as one HTML page, which has no script and fetches nothing.

use std::fmt::Write;

use mountscope_model::units;
use mountscope_profile::Report;
use mountscope_terminal::output::or_dash;

use super::{
    charts::{self, escaped},
    findings,
    sections::{self, Section, used_buckets},
    timeline,
};
use crate::cli::describe;

const MAX_HISTOGRAMS: usize = 12;

pub fn render(report: &Report) -> String {
    let heading = escaped(&sections::heading(report));
    let style = include_str!("page.css");
    let mut page = format!(
        r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{heading}</title>
<style>
{style}</style>
<h1>{heading}</h1>
<p>{}</p>
"#,
        escaped(&sections::verdict(report).join(" "))
    );
    for note in &report.notes {
        let _ = writeln!(page, r#"<p class="note">{}</p>"#, escaped(note));
    }
    page += &timeline::render(report);
    let buckets = used_buckets(&report.total.histogram);
    if !buckets.is_empty() {
        let map = charts::heat_map(&report.heat_map, buckets.clone());
        let _ = writeln!(page, "<h2>Latency over time</h2>\n{map}");
    }
    for section in
        sections::sections(report).iter().filter(|section| section.title != findings::TITLE)
    {
        page += &table(section);
        for start in report.slowest_starts.iter().filter(|_| section.title == sections::STARTS) {
            let _ = writeln!(
                page,
                r#"<figure class="waterfall"><figcaption><b>{}</b></figcaption>{}</figure>"#,
                escaped(&start.pod.to_string()),
                charts::waterfall(&start.steps)
            );
        }
    }
    if !buckets.is_empty() {
        page += r#"<h2>Histograms</h2><div class="histograms">"#;
        for row in report.operations.iter().take(MAX_HISTOGRAMS) {
            let _ = writeln!(
                page,
                "<figure><figcaption><b>{}</b> {}, {}</figcaption>{}</figure>",
                describe::operation(row),
                escaped(&or_dash(row.fstype.as_ref())),
                units::counted(row.latency.count, "action"),
                charts::histogram(&row.latency.histogram, buckets.clone()),
            );
        }
        page += "</div>\n";
    }
    let version = env!("CARGO_PKG_VERSION");
    let _ = writeln!(
        page,
        "<footer>mountscope {version}. An action is one syscall, or one sequence of the new mount \
         API. Its time is what its caller waited; ≤ and ≥ mark bounds. Times of day are UTC.\
         </footer>\n</html>"
    );
    page
}

fn table(section: &Section) -> String {
    let class = |title: &str| match title {
        _ if title.starts_with('>') => r#" class="number""#,
        "TARGET" | "FIRST ON" | "LIKELY CAUSE" | "PHASES" => r#" class="long""#,
        _ => "",
    };
    let mut html = format!("<h2>{}</h2>\n<div class=\"table\"><table>\n<tr>", section.title);
    for title in &section.header {
        let _ = write!(html, "<th{}>{}</th>", class(title), title.trim_start_matches('>'));
    }
    for row in &section.rows {
        html += "</tr>\n<tr>";
        for (title, cell) in section.header.iter().zip(row) {
            let _ = write!(html, "<td{}>{}</td>", class(title), escaped(cell));
        }
    }
    html + "</tr>\n</table></div>\n"
}

#[cfg(test)]
mod tests {
    use mountscope_profile::By;
    use mountscope_testing::streams::{call, event, incident, lines, merged, report_of};
    use serde_json::json;

    #[test]
    fn the_findings_lead_and_routine_failures_do_not_count_against_a_node() {
        let masking =
            call(0, ("runc", 1), "mount", 5, json!({"error": "ENOENT", "target": "/proc/kcore"}));
        let alert = json!({"id": "1", "kind": "full", "pods": [{"uid": "<u>"}],
            "claims": [{"namespace": "a", "name": "<c>"}]});
        let stream = lines([
            merged(masking, json!({"node": "well", "level": "info"})),
            event(500, "alert", json!({"node": "sick", "level": "error", "alert": alert})),
            event(1000, "synced", json!({"node": "sick"})),
        ]);
        let page = super::render(&report_of(stream, Some(By::Node)));
        let parts = [
            "No alert came from well.",
            "none failed, not counting 1 failure of normal work",
            r#"<div class="lane error"><p><b>full</b> on sick, claim a/&lt;c&gt;, pod &lt;u&gt;"#,
            "<h2>Latency over time",
            r#"<td>well</td><td class="number">1</td><td class="number">0</td>"#,
            "<h2>Histograms",
        ];
        assert!(parts.map(|part| page.find(part).expect(part)).is_sorted());
        assert!(!page.contains("<h2>Failures</h2>"));
    }

    #[test]
    fn names_stay_text() {
        let stream = [
            "node-1",
            "tmpfs",
            "kubelet",
            "db-0",
            "EBUSY",
            "10.0.0.7",
            "teardown",
            "It is new",
            "not_yet_invented",
        ]
        .iter()
        .fold(incident(), |stream, name| stream.replace(name, r"<img>\u001b"));
        let page = super::render(&report_of(&stream, Some(By::Pod)));
        assert!(page.contains("/mnt/&lt;script&gt;") && page.contains(r"&lt;img&gt;\033"));
        assert!(!page.contains("<script") && !page.contains("<img") && !page.contains('\x1b'));
    }
}
