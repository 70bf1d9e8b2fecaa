//! Puts an error into words for a log line, for `status` or for a Kubernetes Event.

use std::error::Error;

/// Joins an error and its causes into one line. When the kernel's eBPF verifier refuses a program it
/// gives a long log, of which only the end is kept. The whole log is written at the level `debug`.
pub fn one_line(error: &(dyn Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in std::iter::successors(Some(error), |error| (*error).source()) {
        let text = cause.to_string();
        let lines: Vec<&str> = text.lines().collect();
        if lines.len() > 3 {
            tracing::debug!("{text}");
        }
        let part = lines[lines.len().saturating_sub(5)..].join(" ");
        if parts.last().is_none_or(|last| !last.contains(&part)) {
            parts.push(
                part.trim_end_matches("Verifier output: ").trim_end_matches([' ', '.']).to_owned(),
            );
        }
    }
    parts.join(": ")
}

/// Cuts the middle out of a text that is too long. That keeps the remedy, which comes last.
pub fn shortened(text: &str, max_bytes: usize) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let half = max_bytes.saturating_sub(GAP.len()) / 2;
    let end = text.floor_char_boundary(half);
    let start = text.ceil_char_boundary(text.len() - half);
    [&text[..end], GAP, &text[start..]].concat()
}
