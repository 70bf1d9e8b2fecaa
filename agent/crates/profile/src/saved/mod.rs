//! Finds the events in a saved stream, whatever a log pipeline has put around them.
//!
//! [`Reader`] joins the lines that a container runtime has split. `scanner` then finds the JSON values in the text,
//! however they are laid out, and the events in those.

mod scanner;
mod tally;

use self::scanner::{Scanner, Search};
pub use self::tally::Tally;
use super::Record;

/// A longer event is skipped. This is several times the size of the longest one, whose paths can
/// each have 4,096 bytes that all need escaping.
pub const MAX_EVENT_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub struct Reader {
    pub tally: Tally,
    line: Vec<u8>,
    /// The lines that no container runtime has marked as its own.
    plain: Scanner,
    /// A container's stdout and stderr in a CRI log, where their pieces can be interleaved.
    cri: [Scanner; 2],
    /// The same in Docker's log.
    docker: [Scanner; 2],
}

impl Reader {
    /// Reads the next bytes of the stream, which may end anywhere, and calls `found` with each event and its JSON.
    pub fn feed(&mut self, bytes: &[u8], found: &mut impl FnMut(&[u8], Record)) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            // logrotate's `copytruncate` and a crash both leave a hole in a file, which reads as NULs.
            if part.contains(&0) {
                self.line.extend(part.iter().filter(|byte| **byte != 0));
            } else {
                self.line.extend_from_slice(part);
            }
            if part.ends_with(b"\n") || self.line.len() > MAX_EVENT_BYTES {
                self.pass_line_on();
            }
        }
        self.scan(false, found);
    }

    /// Reads whatever is left unfinished. Call it at the end of each file.
    pub fn finish(&mut self, found: &mut impl FnMut(&[u8], Record)) {
        self.pass_line_on();
        self.scan(true, found);
    }

    fn pass_line_on(&mut self) {
        match cri(&self.line) {
            Some((is_stderr, piece)) => self.cri[usize::from(is_stderr)].push(piece),
            None => self.plain.push(&self.line),
        }
        self.line.clear();
    }

    fn scan(&mut self, is_end: bool, found: &mut impl FnMut(&[u8], Record)) {
        let tally = &mut self.tally;
        self.plain.scan(is_end, &mut Search::new(tally, found, Some(&mut self.docker)));
        for output in self.cri.iter_mut().chain(&mut self.docker) {
            output.scan(is_end, &mut Search::new(tally, found, None));
        }
    }
}

/// Parses a line of a CRI container log: `TIME stdout F text`, where `P` in place of `F` says that more is to come.
/// Gives whether it is from stderr, and the text, which keeps its line end only if it is the last piece.
fn cri(line: &[u8]) -> Option<(bool, &[u8])> {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    fields.next().filter(|time| !time.contains(&b'{'))?;
    let stream = fields.next().filter(|stream| matches!(*stream, b"stdout" | b"stderr"))?;
    let tag = fields.next()?.trim_ascii_end();
    let text = fields.next().unwrap_or(b"\n");
    let piece = match (tag, text) {
        (b"F", piece) => piece,
        (b"P", [piece @ .., b'\r', b'\n'] | [piece @ .., b'\n'] | piece) => piece,
        _ => return None,
    };
    Some((stream == b"stderr", piece))
}
