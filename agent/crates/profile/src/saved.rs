//! Finds the events in a saved stream, whatever a log pipeline has put around them.

use serde::{Deserialize, Serialize};

use super::Record;

/// Longer lines are skipped. This is several times the size of the longest event, whose paths can
/// each have 4,096 bytes that all need escaping.
pub const MAX_LINE_BYTES: usize = 256 * 1024;

/// How many events a saved stream had, and how many of its lines were skipped for which reason.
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

/// A line that stops growing at one byte more than `MAX_LINE_BYTES`. That extra byte shows that
/// the line was too long.
#[derive(Default)]
struct Capped(Vec<u8>);

impl Capped {
    fn push(&mut self, bytes: &[u8]) {
        let room = MAX_LINE_BYTES + 1 - self.0.len();
        self.0.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}

#[derive(Default)]
pub struct Reader {
    pub tally: Tally,
    line: Capped,
    /// The pieces so far of a long line that a container runtime has split: one for stdout and one
    /// for stderr, whose pieces can be interleaved.
    pieces: [Capped; 2],
}

impl Reader {
    /// Reads the next bytes of the stream, which may end in the middle of a line, and calls `found`
    /// with each event and its JSON.
    pub fn feed(&mut self, bytes: &[u8], found: &mut impl FnMut(&[u8], Record)) {
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if let [line @ .., b'\n' | b'\r'] = part {
                self.line.push(line);
                self.end_line(found);
            } else {
                self.line.push(part);
            }
        }
    }

    /// Reads whatever is left of an unfinished line. Call it at the end of each file.
    pub fn finish(&mut self, found: &mut impl FnMut(&[u8], Record)) {
        self.end_line(found);
        for is_stderr in [false, true] {
            self.add_piece(is_stderr, b"", true, found);
        }
    }

    fn end_line(&mut self, found: &mut impl FnMut(&[u8], Record)) {
        let Capped(whole) = std::mem::take(&mut self.line);
        let line = whole.as_slice();
        if line.len() > MAX_LINE_BYTES {
            self.take(line, found);
        } else if let Some((is_stderr, is_last, piece)) = cri(line) {
            self.add_piece(is_stderr, piece, is_last, found);
        } else if let Some(record) = Record::parse(from_brace(line)) {
            self.tally.events += 1;
            found(from_brace(line), record);
        } else {
            match serde_json::from_slice(from_brace(line)) {
                Ok(Wrapped { log: Some(log), stream, .. }) => {
                    // Docker marks a line's last piece by its newline. Log shippers use the same
                    // `log` key but drop the newline, so a piece that is a whole event counts as
                    // last too.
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
        found: &mut impl FnMut(&[u8], Record),
    ) {
        let pieces = &mut self.pieces[usize::from(is_stderr)];
        pieces.push(piece);
        if is_last {
            let Capped(line) = std::mem::take(pieces);
            self.take(&line, found);
        }
    }

    fn take(&mut self, line: &[u8], found: &mut impl FnMut(&[u8], Record)) {
        let reason = if line.len() > MAX_LINE_BYTES {
            &mut self.tally.too_long
        } else if line.trim_ascii().is_empty() {
            return;
        } else if let Some(record) = Record::parse(from_brace(line)) {
            self.tally.events += 1;
            return found(from_brace(line), record);
        } else if let Some(opening) = last_opening(line) {
            // The line may still end in a whole event. What precedes that is either a log prefix
            // with a brace in it, or an event that a crash cut short, which is counted as
            // unreadable.
            if let Some(record) = Record::parse(&line[opening..]) {
                self.tally.events += 1;
                found(&line[opening..], record);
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

/// Parses a line of a CRI container log: `TIME stdout F text`, where `P` in place of `F` says that
/// more is to come. Returns whether it is from stderr, whether it is the last piece, and the text.
fn cri(line: &[u8]) -> Option<(bool, bool, &[u8])> {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    let time = fields.next()?;
    let stream = fields.next()?;
    let tag = fields.next()?;
    (!time.contains(&b'{') && matches!(stream, b"stdout" | b"stderr") && matches!(tag, b"F" | b"P"))
        .then(|| (stream == b"stderr", tag == b"F", fields.next().unwrap_or_default()))
}

fn from_brace(line: &[u8]) -> &[u8] {
    &line[line.iter().position(|byte| *byte == b'{').unwrap_or(line.len())..]
}

/// Finds where the last event in a line begins. The pattern cannot match inside a JSON string, such
/// as a path, because its quotes would be escaped there.
fn last_opening(line: &[u8]) -> Option<usize> {
    line.windows(5).rposition(|window| window == br#"{"v":"#)
}
