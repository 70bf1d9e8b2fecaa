//! Keeps credentials out of everything that the agent prints.
//!
//! These functions are called where text enters the agent, so that the code that prints it later
//! need not think about secrets.

mod allowed;

use std::borrow::Cow;

pub use allowed::{is_safe_option, safe_options};

use crate::{
    event::Text,
    table::{Mount, split_option, split_options},
};

const MASK: &[u8] = b"***";

pub fn is_secret_key(key: &[u8]) -> bool {
    let has =
        |word: &str| key.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
    let ends_with = |word: &str| {
        key.len() >= word.len()
            && key[key.len() - word.len()..].eq_ignore_ascii_case(word.as_bytes())
    };
    ["passw", "passph", "secret", "token", "credential"].into_iter().any(has)
        || ["pass", "pass2", "pwd", "key", "sas"].into_iter().any(ends_with)
        || key == b"sig"
}

/// Masks the secrets in a mount's source: the password of `user:password@host`, and everything
/// after a key such as `password=`.
pub fn mask_source(source: &[u8]) -> Cow<'_, [u8]> {
    let is_local_path = source.starts_with(b"/") && !source.starts_with(b"//");
    if is_local_path {
        return source.into();
    }
    let masked = mask_user_info(source);
    match secret_value_start(&masked) {
        Some(start) => [&masked[..start], MASK].concat().into(),
        None => masked,
    }
}

fn mask_user_info(source: &[u8]) -> Cow<'_, [u8]> {
    let Some(at) = source.iter().rposition(|byte| *byte == b'@') else { return source.into() };
    let start =
        source[..at].windows(3).position(|part| part == b"://").map_or(0, |scheme| scheme + 3);
    let user = &source[start..at];
    // Samba writes `user%password`.
    let separator = user
        .iter()
        .position(|byte| *byte == b':')
        .or_else(|| user.iter().position(|byte| *byte == b'%'));
    match separator.map(|separator| start + separator + 1) {
        // `host:/dir/a@b` and `[::1]:/a@b` are NFS exports with an `@` in the path, and hold no
        // password.
        Some(secret) if start > 0 || source[secret] != b'/' && !source.starts_with(b"[") => {
            [&source[..secret], MASK, &source[at..]].concat().into()
        }
        _ => source.into(),
    }
}

/// The index just after the first `=` that follows a secret key.
fn secret_value_start(text: &[u8]) -> Option<usize> {
    let is_after_secret_key = |equals: &usize| {
        let mut words =
            text[..*equals].rsplit(|byte| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte));
        words.next().is_some_and(is_secret_key)
    };
    (0..text.len())
        .filter(|index| text[*index] == b'=')
        .find(is_after_secret_key)
        .map(|equals| equals + 1)
}

/// Masks the values of secret keys in the options that mountinfo shows. No allow-list is needed
/// here, because a filesystem escapes the commas in a value, so no part of a password can look like
/// an option of its own.
pub fn mask_printed_options(options: Text) -> Text {
    // A stray quote in one value joins the options after it to that one, so look past commas.
    fn secret_start(option: &[u8]) -> Option<usize> {
        let mut start = 0;
        option.split(|byte| *byte == b',').find_map(|piece| {
            let (key, value) = split_option(piece);
            let value_start = start + key.len() + 1;
            start += piece.len() + 1;
            (value? != b"<hidden>" && is_secret_key(key)).then_some(value_start)
        })
    }
    if !split_options(&options).any(|option| secret_start(option).is_some()) {
        return options;
    }
    let mask = |option: &[u8]| {
        secret_start(option)
            .map_or_else(|| option.to_vec(), |start| [&option[..start], MASK].concat())
    };
    split_options(&options).map(mask).collect::<Vec<_>>().join(&b',').into()
}

pub fn mask_mount(mut mount: Mount) -> Mount {
    if let Some(Cow::Owned(masked)) = mount.source.as_deref().map(mask_source) {
        mount.source = Some(masked.into());
    }
    mount.super_options = mount.super_options.map(mask_printed_options);
    mount
}

/// Makes a message from the kernel or a mount helper safe to show. It masks the values of the
/// options in `secrets` and anything else that looks like a credential, escapes control characters,
/// and joins the lines into one.
pub fn scrub(output: &[u8], secrets: &[Text]) -> String {
    // A tool may quote a whole value, or the pieces that it split one into.
    let values = secrets.iter().map(|secret| split_option(secret).1.unwrap_or(secret));
    let mut pieces: Vec<&[u8]> = values
        .flat_map(|value| value.split(|byte| b",= \n".contains(byte)).chain([value]))
        .filter(|piece| !piece.is_empty())
        .collect();
    pieces.sort_by_key(|piece| std::cmp::Reverse(piece.len()));
    let (mut masked, mut rest) = (Vec::new(), output);
    while let Some(first) = rest.first() {
        let secret = pieces.iter().find(|piece| rest.starts_with(piece));
        masked.extend_from_slice(if secret.is_some() { MASK } else { std::slice::from_ref(first) });
        rest = &rest[secret.map_or(1, |secret| secret.len())..];
    }
    let mask_line = |line: &[u8]| {
        let words: Vec<_> =
            line.trim_ascii().split(|byte| *byte == b' ').map(mask_user_info).collect();
        let line = words.join(&b' ');
        Text::from(
            secret_value_start(&line)
                .map_or_else(|| line.clone(), |start| [&line[..start], MASK].concat()),
        )
        .to_string()
    };
    masked
        .split(|byte| *byte == b'\n')
        .map(mask_line)
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("; ")
}

#[cfg(test)]
mod tests {
    use super::{mask_printed_options, mask_source, scrub};

    #[test]
    fn output_loses_known_secrets_and_anything_that_looks_like_one() {
        let output = b"bad value 'xyz'\n\nat https://me:pw@host \x1b[0m token=a b\n";
        assert_eq!(
            scrub(output, &["k=q,xyz".into()]),
            "bad value '***'; at https://me:***@host \\033[0m token=***"
        );
    }

    #[test]
    fn credentials_in_a_source_are_masked() {
        for (source, masked) in [
            ("https://me:p@ss/w@dav.example/x", "https://me:***@dav.example/x"),
            ("https://me:/pw@dav.example", "https://me:***@dav.example"),
            ("//me%pw@server/share", "//me%***@server/share"),
            ("curlftpfs#me:pw@host", "curlftpfs#me:***@host"),
            (":s3,secret_access_key=a,b:bucket", ":s3,secret_access_key=***"),
        ] {
            assert_eq!(mask_source(source.as_bytes()), masked.as_bytes(), "{source}");
        }
    }

    #[test]
    fn ordinary_sources_stay_as_they_are() {
        for source in [
            "",
            "/dev/disk/a:b@c",
            "nas:/vol/a@snap",
            "[::1]:/a@b",
            "me@host:/home",
            "admin@fsid.cephfs=/",
            "pool/fs@snap",
        ] {
            assert_eq!(mask_source(source.as_bytes()), source.as_bytes());
        }
    }

    #[test]
    fn printed_options_are_masked_by_key() {
        assert_eq!(
            mask_printed_options("rw,secret=<hidden>,password=a\\054b,passthrough=1".into()),
            "rw,secret=<hidden>,password=***,passthrough=1".into()
        );
    }

    #[test]
    fn a_stray_quote_does_not_shield_a_printed_password() {
        assert_eq!(
            mask_printed_options("rw,user=o\"neil,password=a".into()),
            "rw,user=o\"neil,password=***".into()
        );
    }
}
