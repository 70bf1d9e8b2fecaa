//! Checks the options that a bind does not act on.
//!
//! kubelet passes a volume's options to its binds too, so those of a filesystem are ignored. But to
//! ignore a mistake such as `readonly` would give the caller a writable mount.

use super::{OptionError, filesystems, known};
use crate::{event::Text, table::split_option};

/// What people and other tools write for an option, in lower case and without `-` and `_`.
const SYNONYMS: [(&str, &str); 6] = [
    ("readonly", "ro"),
    ("rdonly", "ro"),
    ("nowrite", "ro"),
    ("readwrite", "rw"),
    ("writable", "rw"),
    ("recursive", "rbind"),
];
/// A name is suggested only if this many typing mistakes, or fewer, lead from it to what was written.
const MAX_MISTAKES: usize = 1;

/// Fails on the first of `options` that no known filesystem has.
pub fn check_ignored_by_bind(options: &[Text]) -> Result<(), OptionError> {
    let mut names = options.iter().map(|option| split_option(option).0);
    match names.find(|name| !filesystems::names().any(|known| known.as_bytes() == *name)) {
        Some(name) => Err(OptionError::Unknown { name: Text::copy(name), likely: likely(name) }),
        None => Ok(()),
    }
}

fn likely(name: &[u8]) -> Option<&'static str> {
    let written = String::from_utf8_lossy(name).to_lowercase().replace(['-', '_', ' '], "");
    let words = known::words().chain(filesystems::names()).map(|word| (word, word));
    let mistakes = |spelling: &str| strsim::osa_distance(spelling, &written);
    let candidates = SYNONYMS
        .into_iter()
        .chain(words)
        .filter(|(spelling, _)| spelling.len().abs_diff(written.len()) <= MAX_MISTAKES)
        .map(|(spelling, word)| (mistakes(spelling), word));
    let (count, word) = candidates.min_by_key(|(count, _)| *count)?;
    (count <= MAX_MISTAKES).then_some(word)
}
