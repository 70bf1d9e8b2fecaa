//! Reads events that were saved earlier, from files or stdin, plain or gzipped.

use std::{
    cell::Cell,
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use flate2::read::MultiGzDecoder;
use mountscope_model::units;
use mountscope_profile::{
    Record,
    saved::{MAX_LINE_BYTES, Reader, Tally},
};

use crate::cli::input;

/// The formats that we recognise but cannot read. Each has its magic bytes, its description, and a
/// command that converts it into something that we can read.
const UNSUPPORTED_FORMATS: &[(&[u8], &str, &str)] = &[
    (b"\xff\xfe", "UTF-16", "iconv -f UTF-16 -t UTF-8"),
    (b"\xfe\xff", "UTF-16", "iconv -f UTF-16 -t UTF-8"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "zstdcat"),
    (b"\xfd7zXZ", "compressed with xz", "xzcat"),
    (b"BZh", "compressed with bzip2", "bzcat"),
    (b"PK\x03\x04", "a zip archive", "unzip -p"),
    (b"LPKSHHRH", "a binary journal", "journalctl --file"),
];

/// Calls `take` with each event and its line of JSON, until that fails. Gives the counts of lines, and
/// notes on the files that were damaged or empty. `command` is named in advice.
pub fn read(
    command: &str,
    files: &[PathBuf],
    mut take: impl FnMut(&[u8], Record) -> Result<()>,
) -> Result<(Tally, Vec<String>)> {
    let mut reader = Reader::default();
    let mut notes = Vec::new();
    let failure = Cell::new(None);
    let name = |file: &Path| if file == "-" { "stdin".into() } else { file.display().to_string() };
    for file in files {
        let name = name(file);
        let events_before = reader.tally.events;
        let (mut stream, is_gzip) = open(file, &name, command)?;
        let mut found = |line: &[u8], record| {
            failure.set(failure.take().or_else(|| take(line, record).err()));
        };
        let mut block = vec![0; 64 * 1024];
        loop {
            match stream.read(&mut block) {
                Ok(0) => break,
                Ok(length) => reader.feed(&block[..length], &mut found),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error)
                    if is_gzip && (files.len() > 1 || reader.tally.events > events_before) =>
                {
                    notes.push(format!("{name} is cut short or damaged ({error})."));
                    break;
                }
                Err(error) => return Err(error).context(format!("cannot read {name}")),
            }
            failure.take().map_or(Ok(()), Err)?;
        }
        reader.finish(&mut found);
        failure.take().map_or(Ok(()), Err)?;
        if reader.tally.events == events_before {
            notes.push(format!("{name} has no events."));
        }
    }
    let tally = reader.tally;
    if tally.events == 0 {
        let names: Vec<String> = files.iter().map(|file| name(file)).collect();
        let advice = if tally.too_long > 0 {
            format!("a line can be {} KiB long at most", MAX_LINE_BYTES / 1024)
        } else if tally.unreadable > 0 {
            "its events are cut short, were altered on the way, or are of a newer format".to_owned()
        } else {
            "it should hold what `mountscope run` prints, one object a line, as from `jq -c`"
                .to_owned()
        };
        let skipped = units::counted(tally.skipped, "line");
        bail!("no events in {} ({skipped} skipped): {advice}", names.join(", "));
    }
    Ok((tally, notes))
}

/// Opens a stream, decompressing it if need be, and says whether it is gzipped. The format is told
/// from the first bytes and not from the extension, since stdin has no name.
fn open(file: &Path, name: &str, command: &str) -> Result<(Box<dyn Read>, bool)> {
    let mut rest = input::open(file)?;
    let mut head = Vec::new();
    (&mut rest).take(8).read_to_end(&mut head).with_context(|| format!("cannot read {name}"))?;
    if let Some((_, what, tool)) =
        UNSUPPORTED_FORMATS.iter().find(|(magic, ..)| head.starts_with(magic))
    {
        bail!("{name} is {what}: use `{tool} FILE | mountscope {command} --from -`");
    }
    let is_gzip = head.starts_with(b"\x1f\x8b");
    let whole = Cursor::new(head).chain(rest);
    Ok((if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) }, is_gzip))
}
