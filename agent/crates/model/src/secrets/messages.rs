//! Makes the words of the kernel or of a mount helper safe to show.

use super::{MASK, allowed::is_known_name, credentials::secret_value_start, source::mask_source};
use crate::{event::Text, table::split_option};

/// A shorter piece of a secret is masked only where it is a word of its own. Inside other words it
/// is there by chance, and the gaps would spell it out.
const MIN_EMBEDDED_BYTES: usize = 4;
/// The characters at which a tool may split a source or a value.
const SEPARATORS: &[u8] = b",=:;@%&?/\\\"' \n";

/// Masks the request's `secrets`, the hidden part of its `source`, and anything else that could be a
/// credential. It also escapes control characters, and joins the lines into one.
pub fn scrub(output: &[u8], source: &[u8], secrets: &[Text]) -> String {
    let masked_source = mask_source(source, b"");
    let hidden = hidden_part(source, &masked_source);
    // A tool may quote a whole value, or the pieces that it split one into.
    let values = secrets.iter().flat_map(|secret| match split_option(secret) {
        (name, Some(value)) if is_known_name(name) => [value, value.trim_ascii()],
        (_, value) => [&**secret, value.unwrap_or_default()],
    });
    let pieces = values
        .chain([hidden])
        .flat_map(|value| value.split(|byte| SEPARATORS.contains(byte)).chain([value]))
        .filter(|piece| piece.iter().any(|byte| *byte != b'='));
    let mut replacements: Vec<(&[u8], &[u8])> =
        pieces.map(|piece| (piece, MASK.as_bytes())).collect();
    if !hidden.is_empty() {
        replacements.push((source, &masked_source));
    }
    replacements.sort_by_key(|(piece, _)| std::cmp::Reverse(piece.len()));
    let replaced = replace(output, &replacements);
    let lines = replaced.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.is_empty()).map(mask_line).collect::<Vec<_>>().join("; ")
}

/// What is left of `source` without the start and the end that `masked` has too.
fn hidden_part<'a>(source: &'a [u8], masked: &[u8]) -> &'a [u8] {
    let is_same = |(first, second): &(&u8, &u8)| first == second;
    let start = source.iter().zip(masked).take_while(is_same).count();
    let rest = &source[start..];
    let end = rest.iter().rev().zip(masked[start..].iter().rev()).take_while(is_same).count();
    &rest[..rest.len() - end]
}

fn replace(text: &[u8], replacements: &[(&[u8], &[u8])]) -> Vec<u8> {
    let is_in_word = |index: Option<usize>| {
        index.and_then(|index| text.get(index)).is_some_and(u8::is_ascii_alphanumeric)
    };
    let mut replaced = Vec::new();
    let mut at = 0;
    while at < text.len() {
        let found = replacements.iter().find(|(piece, _)| {
            text[at..].starts_with(piece)
                && (piece.len() >= MIN_EMBEDDED_BYTES
                    || !is_in_word(at.checked_sub(1)) && !is_in_word(Some(at + piece.len())))
        });
        let (piece, shown) = found.copied().unwrap_or((&text[at..=at], &text[at..=at]));
        replaced.extend_from_slice(shown);
        at += piece.len();
    }
    replaced
}

fn mask_line(line: &[u8]) -> String {
    // A password may hold spaces, so nothing after it is shown.
    let cut = secret_value_start(line).map(|start| [&line[..start], MASK.as_bytes()].concat());
    let words = cut.as_deref().unwrap_or(line).split(|byte| *byte == b' ');
    Text::from(words.map(mask_word).collect::<Vec<_>>().join(&b' ')).to_string()
}

/// Masks a word as a source, apart from its punctuation and from the keys of a log's `key=value`.
fn mask_word(word: &[u8]) -> Vec<u8> {
    let mut start = 0;
    loop {
        start += word[start..].iter().take_while(|byte| b"'\"`(<".contains(byte)).count();
        match split_option(&word[start..]) {
            (key, Some([first, ..])) if is_log_key(key) && *first != b'=' => start += key.len() + 1,
            _ => break,
        }
    }
    let trailing = word[start..].iter().rev().take_while(|byte| b"'\"`)>.,:;".contains(byte));
    let end = word.len() - trailing.count();
    let core = &word[start..end];
    // Times and addresses have colons too.
    if core.iter().all(|byte| byte.is_ascii_digit() || b":.-+/TZ[]".contains(byte)) {
        return word.to_vec();
    }
    [&word[..start], &mask_source(core, b""), &word[end..]].concat()
}

/// Whether this is a key, or the end of one value in a list of options together with the next key.
fn is_log_key(text: &[u8]) -> bool {
    !text.is_empty()
        && text.iter().all(|byte| {
            byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-.,*".contains(byte)
        })
}
