//! Remembers the latest events, for the bundle that `doctor` writes. Routine calls are left out.

use std::collections::VecDeque;

/// The most bytes that are kept of alerts, and again of other events, which so cannot push alerts out.
const MOST_BYTES: usize = 256 << 10;

/// Lines of JSON. Each buffer may begin in the middle of one.
#[derive(Default)]
pub struct History {
    alerts: VecDeque<u8>,
    others: VecDeque<u8>,
}

impl History {
    pub fn remember(&mut self, line: &[u8], is_alert: bool) {
        let kept = if is_alert { &mut self.alerts } else { &mut self.others };
        kept.drain(..(kept.len() + line.len()).saturating_sub(MOST_BYTES).min(kept.len()));
        kept.extend(line);
    }

    /// The whole lines, in the order of the stream.
    pub fn lines(&self) -> Vec<u8> {
        #[derive(serde::Deserialize)]
        struct Numbered {
            seq: u64,
        }
        let buffers = [&self.alerts, &self.others].map(|kept| Vec::from(kept.clone()));
        let lines = buffers.iter().flat_map(|bytes| bytes.split_inclusive(|byte| *byte == b'\n'));
        let mut lines: Vec<(u64, &[u8])> = lines
            .filter_map(|line| Some((serde_json::from_slice::<Numbered>(line).ok()?.seq, line)))
            .collect();
        lines.sort_unstable();
        lines.into_iter().flat_map(|(_, line)| line).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{History, MOST_BYTES};

    #[test]
    fn a_flood_leaves_the_alerts_and_whole_lines() {
        let mut history = History::default();
        for seq in 0..50_000 {
            history.remember(format!("{{\"seq\":{seq}}}\n").as_bytes(), seq == 7);
        }
        let lines = String::from_utf8(history.lines()).unwrap();
        assert!(
            lines.starts_with("{\"seq\":7}\n{\"seq\":3") && lines.ends_with("{\"seq\":49999}\n")
        );
        assert!(lines.len() <= MOST_BYTES + 10);
    }
}
