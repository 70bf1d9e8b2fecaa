//! Finds the JSON values in a text, and the events in those.
//!
//! The parser is tried wherever an object may begin. If it fails, the search goes on at the next byte, and so comes to
//! the objects inside. That one rule reads past a log's prefixes and an event that is cut short, and takes an array or
//! an export of any size apart. A value that parses and is no event is searched, whatever its fields are called.

use std::collections::BTreeMap;

use serde_json::{Deserializer, Value, value::RawValue};

use super::{MAX_EVENT_BYTES, Tally, tally::Reason};
use crate::Record;

/// How deep in objects, arrays and strings an event is looked for.
const MAX_DEPTH: usize = 16;

#[derive(Default)]
pub struct Scanner {
    /// The text that has not been scanned, because a value in it may go on.
    text: Vec<u8>,
    line: Line,
}

/// What is known of the current line.
#[derive(Default)]
struct Line {
    has_text: bool,
    has_value: bool,
    /// Whether the tally has something of it.
    is_counted: bool,
    /// Whether it has a broken event, whose paths must not be taken for events in turn.
    is_broken: bool,
}

/// Where the results of a scan go.
pub struct Search<'a> {
    tally: &'a mut Tally,
    found: &'a mut dyn FnMut(&[u8], Record),
    /// Takes the pieces of a container's stdout and stderr, unless those are what is being scanned.
    outputs: Option<&'a mut [Scanner; 2]>,
    depth: usize,
}

impl Scanner {
    pub fn push(&mut self, text: &[u8]) {
        self.text.extend_from_slice(text);
    }

    pub fn scan(&mut self, is_end: bool, search: &mut Search<'_>) {
        let mut rest = &self.text[..];
        while let Some(length) = self.line.read(rest, is_end, search) {
            rest = &rest[length..];
        }
        self.text.drain(..self.text.len() - rest.len());
        if is_end {
            self.line.end(search);
        }
    }
}

impl Line {
    /// Reads the start of `text`, and gives how many bytes that took. `None` says that more text is needed.
    fn read(&mut self, text: &[u8], is_end: bool, search: &mut Search<'_>) -> Option<usize> {
        match text {
            [] => return None,
            [b'"'] | [b'"', b'{'] if !is_end => return None,
            [b'{', ..] => return self.read_value(text, is_end, search),
            // An object in a string, as in logfmt or from `jq .message`.
            [b'"', b'{', b'\\', ..] if !self.is_broken => {
                return self.read_value(text, is_end, search);
            }
            [b'\n' | b'\r', ..] => self.end(search),
            [b' ' | b'\t' | b',' | b'[' | b']', ..] => {}
            _ => self.has_text = true,
        }
        Some(1)
    }

    fn read_value(&mut self, text: &[u8], is_end: bool, search: &mut Search<'_>) -> Option<usize> {
        let window = &text[..text.len().min(MAX_EVENT_BYTES)];
        // Most lines end in an event and have no other value, and those are parsed only once.
        if !std::mem::replace(&mut self.has_value, true) {
            let line = &window[..memchr::memchr2(b'\n', b'\r', window).unwrap_or(window.len())];
            if search.take_event(line.trim_ascii_end()) {
                self.is_counted = true;
                return Some(line.len());
            }
        }
        let mut values = Deserializer::from_slice(window).into_iter::<Value>();
        let reason = match values.next()? {
            Ok(_) => {
                self.has_text = true;
                self.is_counted |= search.in_value(&window[..values.byte_offset()]);
                return Some(values.byte_offset());
            }
            Err(error) if error.is_eof() && text.len() > window.len() => Reason::TooLong,
            Err(error) if error.is_eof() && !is_end => return None,
            Err(_) => Reason::Unreadable,
        };
        self.has_text = true;
        if text[1..].trim_ascii_start().starts_with(br#""v":"#) {
            search.tally.skip(reason);
            self.is_counted = true;
            self.is_broken = true;
        }
        Some(1)
    }

    fn end(&mut self, search: &mut Search<'_>) {
        let line = std::mem::take(self);
        if line.has_text && !line.is_counted && search.depth == 0 {
            search.tally.skip(Reason::NotAnEvent);
        }
    }
}

impl<'a> Search<'a> {
    pub fn new(
        tally: &'a mut Tally,
        found: &'a mut dyn FnMut(&[u8], Record),
        outputs: Option<&'a mut [Scanner; 2]>,
    ) -> Self {
        Self { tally, found, outputs, depth: 0 }
    }

    fn take_event(&mut self, json: &[u8]) -> bool {
        let Some(record) = Record::parse(json) else { return false };
        self.tally.events += 1;
        (self.found)(json, record);
        true
    }

    /// Searches a valid JSON value. Says whether the tally has something of it, or will have.
    fn in_value(&mut self, json: &[u8]) -> bool {
        if self.depth == MAX_DEPTH {
            return false;
        }
        self.depth += 1;
        let is_counted = match json.first() {
            Some(b'{') => self.take_event(json) || self.in_fields(json),
            Some(b'[') => self.in_all(serde_json::from_slice::<Vec<_>>(json).unwrap_or_default()),
            Some(b'"') if json.contains(&b'{') => {
                self.in_text(serde_json::from_slice::<String>(json).unwrap_or_default().into())
            }
            _ => false,
        };
        self.depth -= 1;
        is_counted
    }

    fn in_all<'b>(&mut self, values: impl IntoIterator<Item = &'b RawValue>) -> bool {
        let mut is_counted = false;
        for value in values {
            is_counted |= self.in_value(value.get().as_bytes());
        }
        is_counted
    }

    fn in_text(&mut self, text: Vec<u8>) -> bool {
        let before = self.tally.events + self.tally.skipped;
        Scanner { text, line: Line::default() }.scan(true, self);
        self.tally.events + self.tally.skipped > before
    }

    /// Searches the fields of an object that could not be read as an event.
    fn in_fields(&mut self, json: &[u8]) -> bool {
        let mut fields: BTreeMap<String, &RawValue> =
            serde_json::from_slice(json).unwrap_or_default();
        let field = |name: &str| fields.get(name).map_or("", |value| value.get());
        if !field("v").is_empty() && !field("type").is_empty() {
            self.tally.skip(Reason::Unreadable);
            self.tally.first_problem.get_or_insert_with(|| Record::problem_with(json));
            return true;
        }
        // journalctl gives null for a long message, and an array of bytes for one that is not printable.
        if field("MESSAGE") == "null" {
            self.tally.skip(Reason::Emptied);
            return true;
        }
        if let Ok(bytes) = serde_json::from_str(field("MESSAGE")) {
            return self.in_text(bytes);
        }
        // Docker splits a long line among the `log` fields of several objects.
        let is_stderr = field("stream") == r#""stderr""#;
        let mut has_piece = false;
        if let Some(outputs) = self.outputs.as_mut().filter(|_| self.depth == 1)
            && let Ok(piece) = serde_json::from_str::<String>(field("log"))
        {
            outputs[usize::from(is_stderr)].push(piece.as_bytes());
            fields.remove("log");
            has_piece = true;
        }
        self.in_all(fields.into_values()) || has_piece
    }
}
