//! Tells the kinds of saved file apart. That goes by the contents and never by the extension, since stdin has no name.

use std::path::Path;

use infer::archive;
use mountscope_model::table::saved;
use mountscope_profile::saved::Reader;

/// How many of a file's first bytes [`Packing::of`] needs. The signature of tar comes last.
pub const SIGNATURE_BYTES: u64 = 262;
/// How much of a text [`Contents::of`] is shown.
pub const SAMPLE_BYTES: usize = 64 * 1024;

pub enum Packing {
    None,
    Gzip,
    Tar,
    /// Only another program can unpack it.
    Foreign {
        what: &'static str,
        program: &'static str,
    },
}

impl Packing {
    pub fn of(head: &[u8]) -> Self {
        let foreign = |what, program| Self::Foreign { what, program };
        match head {
            _ if archive::is_gz(head) => Self::Gzip,
            _ if archive::is_tar(head) => Self::Tar,
            _ if archive::is_zst(head) => foreign("compressed with zstd", "zstdcat"),
            _ if archive::is_xz(head) => foreign("compressed with xz", "xzcat"),
            _ if archive::is_bz2(head) => foreign("compressed with bzip2", "bzcat"),
            _ if archive::is_lz4(head) => foreign("compressed with lz4", "lz4cat"),
            _ if archive::is_zip(head) => foreign("a zip archive", "unzip -p"),
            _ if head.starts_with(b"LPKSHHRH") => {
                foreign("a binary journal", "journalctl --all --file")
            }
            _ => Self::None,
        }
    }
}

/// What a command reads.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Wanted {
    Events,
    Table,
}

impl Wanted {
    /// Its name in a bundle.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Events => "events.jsonl",
            Self::Table => "mountinfo",
        }
    }

    /// Whether a file of an archive may hold it. Outside our own bundle, a log can have any name.
    pub fn may_be_in(self, member: &Path) -> bool {
        let is_in_a_bundle = member.iter().any(|part| part == "mountscope-bundle");
        member.ends_with(self.file_name()) || self == Self::Events && !is_in_a_bundle
    }
}

/// What a text holds.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Contents {
    Nothing,
    Events,
    EventsInCsv,
    Table,
    TableInJson,
    /// What `findmnt` or `df` prints, which leaves out too much of a mount.
    Columns,
    Findings,
    Status,
    /// What `profile` or `trace` has printed.
    Report,
    Page,
    Coloured,
    Unknown,
}

impl Contents {
    pub fn of(text: &[u8]) -> Self {
        let sample = &text[..text.len().min(SAMPLE_BYTES)];
        let mut reader = Reader::default();
        reader.feed(sample, &mut |_, _| {});
        reader.finish(&mut |_, _| {});
        let words = String::from_utf8_lossy(sample);
        let has_key = |key: &str| {
            words.trim_start().starts_with('{') && words.contains(&format!("\"{key}\":"))
        };
        let has_line = |start: &str, rest: &str| {
            words.lines().any(|line| line.starts_with(start) && line.contains(rest))
        };
        match () {
            () if words.trim().is_empty() => Self::Nothing,
            () if reader.tally.events > 0 => Self::Events,
            () if saved::parse(sample).map_or(true, |table| !table.mounts.is_empty()) => {
                Self::Table
            }
            () if words.contains(r#"{""v"":"#) => Self::EventsInCsv,
            () if reader.tally.unreadable + reader.tally.emptied > 0 => Self::Events,
            () if has_key("mountinfo_reads") => Self::Status,
            () if has_key("findings") && has_key("filtered")
                || has_line("Mount latency", " UTC") =>
            {
                Self::Report
            }
            () if has_line("TIME (UTC) ", " RESULT ") => Self::Report,
            () if has_key("findings") || has_line("", ". Looked at ") => Self::Findings,
            () if has_key("mounts") && has_key("fstype") || has_key("filesystems") => {
                Self::TableInJson
            }
            () if has_line("TARGET ", "SOURCE") || has_line("Filesystem ", "Mounted on") => {
                Self::Columns
            }
            () if infer::text::is_html(sample) => Self::Page,
            () if words.contains("\x1b[0m") || words.contains("\x1b[m") => Self::Coloured,
            () => Self::Unknown,
        }
    }

    /// What the text is and what to do with it, if it is known to be something else than is wanted. This follows the
    /// file's name in a sentence.
    pub fn in_place_of(self, wanted: Wanted) -> Option<&'static str> {
        Some(match (self, wanted) {
            (Self::Unknown, _) | (Self::Events, Wanted::Events) | (Self::Table, Wanted::Table) => {
                return None;
            }
            // Files in /proc report a size of zero, so some tools copy them as empty files.
            (Self::Nothing, Wanted::Table) => "is empty: save it with `cat /proc/PID/mountinfo`",
            (Self::Nothing, Wanted::Events) => {
                "is empty: only a running daemon has events, which it prints on stdout"
            }
            (Self::Events, Wanted::Table) => {
                "is a stream of events: read it with `mountscope trace --from` or `mountscope profile --from`"
            }
            (Self::Table, Wanted::Events) => {
                "is a mount table: read it with `mountscope list --from`"
            }
            (Self::EventsInCsv, _) => {
                "has events in CSV: export them as JSON or as text, for `mountscope trace --from`"
            }
            (Self::TableInJson | Self::Columns, _) => {
                "is a listing of mounts, as from `list`, `findmnt` or `df`: `mountscope list --from` reads a copy of \
                 /proc/PID/mountinfo or of /proc/mounts"
            }
            (Self::Findings, _) => {
                "has the findings of `doctor`: `--from` reads the whole file that `mountscope doctor --bundle` writes"
            }
            (Self::Status, _) => {
                "is a daemon's status: `--from` reads the whole file that `mountscope doctor --bundle` writes"
            }
            (Self::Report, _) => {
                "is what `profile` or `trace` has printed: `--from` reads the events that it was made from"
            }
            (Self::Coloured, _) => {
                "has a terminal's colour codes, as from `jq -C`: save it without colours"
            }
            (Self::Page, _) => "is a web page: open it in a browser",
        })
    }
}
