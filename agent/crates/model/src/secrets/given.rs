//! Reads the secrets that come with a request: a secrets file, and the options in it.

use super::allowed::is_known_name;
use crate::{
    event::Text,
    table::{saved, split_option},
};

/// An unknown name of this length with nothing after its `=` is taken for a key in base64.
const MIN_KEY_BYTES: usize = 16;

/// A secret option is named by its number, since any part of it could be the secret.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error(
    "secret option {0} has no name: write it as NAME=VALUE, such as password=... or, for Ceph, \
     secret=..."
)]
pub struct NamelessSecret(usize);

/// The lines of a secrets file that are neither blank nor a comment. A line is not split at commas,
/// and keeps its trailing spaces, since a password may have both.
pub fn lines_of_file(file: &[u8]) -> Vec<Text> {
    let text = saved::to_utf8(file);
    // DOS ends a file with Ctrl-Z, and joined files can have a byte order mark on any line.
    let lines = text.strip_suffix(b"\x1a").unwrap_or(&text).split(|byte| b"\r\n".contains(byte));
    lines
        .map(|line| line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii_start())
        .filter(|line| !matches!(line, [] | [b'#' | b';', ..]))
        .map(Text::copy)
        .collect()
}

/// Checks a request's secret options, and rewrites `name = value` as `name=value`. In `name= value`
/// the space belongs to the value, as it does for mount.cifs.
pub fn check_secret_options(given: &[Text]) -> Result<Vec<Text>, NamelessSecret> {
    let check = |(option, number): (&Text, usize)| {
        let (written, Some(value)) = split_option(option) else { return Ok(option.clone()) };
        let name = written.trim_ascii();
        let is_spaced = written.last().is_some_and(u8::is_ascii_whitespace);
        let value = if is_spaced { value.trim_ascii_start() } else { value };
        let is_padding = match value.trim_ascii() {
            b"" => name.len() >= MIN_KEY_BYTES,
            value => value == b"=",
        };
        if name.is_empty() || is_padding && !is_known_name(name) {
            return Err(NamelessSecret(number));
        }
        Ok([name, b"=", value].concat().into())
    };
    given.iter().zip(1..).map(check).collect()
}
