//! Finds the events in a saved stream, whatever a log pipeline has put around them.

use serde::{Deserialize, Serialize};

use super::Record;

/// Several times the longest event, whose paths are 4,096 escaped bytes each.
pub const MOST_LINE_BYTES: usize = 256 * 1024;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub events: u64,
    /// The sum of the next three. Blank lines are not counted.
    pub skipped: u64,
    pub not_events: u64,
    pub unreadable: u64,
    pub too_long: u64,
}

/// A line of Docker's json-file log, or of `journalctl -o json`.
#[derive(Deserialize)]
struct Wrapped {
    log: Option<String>,
    stream: Option<String>,
    #[serde(rename = "MESSAGE")]
    message: Option<String>,
}

/// Keeps one byte beyond the limit, to tell that it was passed.
#[derive(Default)]
struct Capped(Vec<u8>);

impl Capped {
    fn push(&mut self, bytes: &[u8]) {
        let room = MOST_LINE_BYTES + 1 - self.0.len();
        self.0.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}

#[derive(Default)]
pub struct Reader {
    pub tally: Tally,
    line: Capped,
    /// Container runtimes split long lines, on stdout and on stderr.
    pieces: [Capped; 2],
}

impl Reader {
    /// Takes the next bytes, which may end anywhere.
    pub fn feed(&mut self, bytes: &[u8], found: &mut impl FnMut(Record)) {
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if let [line @ .., b'\n' | b'\r'] = part {
                self.line.push(line);
                self.end_line(found);
            } else {
                self.line.push(part);
            }
        }
    }

    /// At the end of each file.
    pub fn finish(&mut self, found: &mut impl FnMut(Record)) {
        self.end_line(found);
        for is_stderr in [false, true] {
            self.add_piece(is_stderr, b"", true, found);
        }
    }

    fn end_line(&mut self, found: &mut impl FnMut(Record)) {
        let Capped(whole) = std::mem::take(&mut self.line);
        let line = whole.as_slice();
        if line.len() > MOST_LINE_BYTES {
            self.take(line, found);
        } else if let Some((is_stderr, is_last, piece)) = cri(line) {
            self.add_piece(is_stderr, piece, is_last, found);
        } else if let Some(record) = Record::parse(from_brace(line)) {
            self.tally.events += 1;
            found(record);
        } else {
            match serde_json::from_slice(from_brace(line)) {
                Ok(Wrapped { log: Some(log), stream, .. }) => {
                    // Log shippers use the same key, and drop the newline.
                    let is_last = log.ends_with('\n') || Record::parse(log.as_bytes()).is_some();
                    let is_stderr = stream.as_deref() == Some("stderr");
                    self.add_piece(is_stderr, log.as_bytes(), is_last, found);
                }
                Ok(Wrapped { message: Some(message), .. }) => self.take(message.as_bytes(), found),
                _ => self.take(line, found),
            }
        }
    }

    fn add_piece(
        &mut self,
        is_stderr: bool,
        piece: &[u8],
        is_last: bool,
        found: &mut impl FnMut(Record),
    ) {
        let pieces = &mut self.pieces[usize::from(is_stderr)];
        pieces.push(piece);
        if is_last {
            let Capped(line) = std::mem::take(pieces);
            self.take(&line, found);
        }
    }

    fn take(&mut self, line: &[u8], found: &mut impl FnMut(Record)) {
        let reason = if line.len() > MOST_LINE_BYTES {
            &mut self.tally.too_long
        } else if line.trim_ascii().is_empty() {
            return;
        } else if let Some(record) = Record::parse(from_brace(line)) {
            self.tally.events += 1;
            return found(record);
        } else if let Some(opening) = last_opening(line) {
            // What comes before may be a prefix with a brace, or an event that a crash cut short.
            if let Some(record) = Record::parse(&line[opening..]) {
                self.tally.events += 1;
                found(record);
                if last_opening(&line[..opening]).is_none() {
                    return;
                }
            }
            &mut self.tally.unreadable
        } else {
            &mut self.tally.not_events
        };
        *reason += 1;
        self.tally.skipped += 1;
    }
}

/// `TIME stdout F text`, where `P` in place of `F` says that more is to come.
fn cri(line: &[u8]) -> Option<(bool, bool, &[u8])> {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    let (time, stream, tag) = (fields.next()?, fields.next()?, fields.next()?);
    (!time.contains(&b'{') && matches!(stream, b"stdout" | b"stderr") && matches!(tag, b"F" | b"P"))
        .then(|| (stream == b"stderr", tag == b"F", fields.next().unwrap_or_default()))
}

fn from_brace(line: &[u8]) -> &[u8] {
    &line[line.iter().position(|byte| *byte == b'{').unwrap_or(line.len())..]
}

/// Its quotes are bare, so this cannot be inside a string, such as a path.
fn last_opening(line: &[u8]) -> Option<usize> {
    line.windows(5).rposition(|window| window == br#"{"v":"#)
}
