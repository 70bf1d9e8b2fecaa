//! Printing for people and for scripts.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use unicode_width::UnicodeWidthStr;

pub use mountscope_model::event::harmless;

const MAX_COLUMN_WIDTH: usize = 256;

/// The error for a pipe on stdout that its reader has closed, as `head` does. The command stops,
/// but this does not count as a failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub struct Closed;

#[derive(Clone, Copy, clap::Args)]
pub struct Json {
    /// Print JSON, in the same form as the API
    #[arg(long)]
    pub json: bool,
}

/// What a command that streams its output prints.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    pub fn from_json_flag(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }
}

impl Json {
    /// Prints the body of an API response: unchanged with `--json`, and otherwise as `render`
    /// formats it.
    pub fn print<T: DeserializeOwned>(
        self,
        body: &[u8],
        render: impl FnOnce(T) -> String,
    ) -> Result<()> {
        if self.json { print(body) } else { print(render(parse(body)?)) }
    }
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .context("cannot understand the daemon's answer: is it another version?")
}

pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to stdout"),
    }
}

/// As [`print`], for a command whose exit code is the answer even if nobody reads the text.
pub fn print_if_read(text: impl AsRef<[u8]>) -> Result<()> {
    print(text).or_else(|error| error.downcast::<Closed>().map(drop))
}

/// Ends a program: says what went wrong, if anything did, and gives its exit code.
pub fn conclude(result: Result<ExitCode>) -> ExitCode {
    match result {
        Ok(code) => code,
        Err(error) if error.is::<Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "mountscope: {}", harmless(&message.to_string()));
}

/// Lines up rows under a header. A title that begins with `>` is aligned to the right.
///
/// Each column is as wide as its widest cell, up to a limit that the paths of kubelet and of
/// container runtimes stay within. A wider cell shifts the rest of its own row, so that one path of
/// 4,095 bytes does not pad every row to that length.
pub fn columns<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    align(&header, rows.into_iter().map(Vec::from), MAX_COLUMN_WIDTH)
}

/// As [`columns`]. If there are `nodes`, which has one for each row, those are the first column.
pub fn columns_by_node<const N: usize>(
    nodes: Option<&[&str]>,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let Some(nodes) = nodes else { return columns(header, rows) };
    let header = Vec::from_iter(["NODE"].into_iter().chain(header));
    let row = |(node, row): (&&str, [String; N])| [harmless(node)].into_iter().chain(row).collect();
    align(&header, nodes.iter().zip(rows).map(row), MAX_COLUMN_WIDTH)
}

/// As [`columns`], for output that must fit a screen: columns are kept narrower, so that one long
/// cell does not push the next column out of sight. Each row must have as many cells as the header.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    const MAX_WIDTH: usize = 64;
    align(header, rows, MAX_WIDTH)
}

/// As [`columns`], with a limit of the caller's own.
pub fn align(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    max_width: usize,
) -> String {
    let titles = header.iter().map(|title| title.trim_start_matches('>').to_owned()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(titles).chain(rows).collect();
    let widths: Vec<usize> = (0..header.len())
        .map(|column| rows.iter().map(|row| row[column].width().min(max_width)).max().unwrap_or(0))
        .collect();
    let mut text = String::new();
    for row in &rows {
        let cell = |column: usize| {
            let cell = &row[column];
            let padding = " ".repeat(widths[column].saturating_sub(row[column].width()));
            if header[column].starts_with('>') {
                format!("{padding}{cell}")
            } else {
                format!("{cell}{padding}")
            }
        };
        text.push_str((0..header.len()).map(cell).collect::<Vec<_>>().join("  ").trim_end());
        text.push('\n');
    }
    text
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// The first of some names in the alphabet, and how many more there are.
pub fn and_more(names: impl ExactSizeIterator<Item = String>) -> Option<String> {
    let more = names.len().checked_sub(1)?;
    let first = names.min()?;
    Some(if more == 0 { first } else { format!("{first} +{more}") })
}

pub fn joined(items: &[impl Display], separator: &str) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator)
}

/// Colours text, but only for a terminal whose user has not opted out.
#[derive(Clone, Copy, Default)]
pub struct Paint(bool);

#[derive(Clone, Copy)]
pub enum Ink {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Yellow = 33,
    Cyan = 36,
}

impl Paint {
    pub fn for_stdout() -> Self {
        let opted_out = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self(io::stdout().is_terminal() && !opted_out)
    }

    pub fn is_on(self) -> bool {
        self.0
    }

    pub fn with(self, ink: Ink, text: impl Display) -> String {
        match ink as u8 {
            code @ 1.. if self.0 => format!("\x1b[{code}m{text}\x1b[0m"),
            _ => text.to_string(),
        }
    }
}
