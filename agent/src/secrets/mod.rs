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
/// A user's name or a value in a URL that is this long is taken for a token.
const SHORTEST_TOKEN: usize = 16;

pub fn is_secret_key(key: &[u8]) -> bool {
    let has =
        |word: &str| key.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
    let ends_with = |word: &str| {
        key.len() >= word.len()
            && key[key.len() - word.len()..].eq_ignore_ascii_case(word.as_bytes())
    };
    ["passw", "passph", "secret", "token", "credential", "signature", "authoriz"]
        .into_iter()
        .any(has)
        || ["pass", "pass2", "pwd", "key", "keyid", "sas", "jwt", "hmac"].into_iter().any(ends_with)
        || [&b"sig"[..], b"auth"].iter().any(|word| key.eq_ignore_ascii_case(word))
}

/// Masks the secrets in a mount's source: the password of `user:password@host`, and everything
/// after a key such as `password=`. `fstype` is empty if it is not known.
pub fn mask_source<'a>(source: &'a [u8], fstype: &[u8]) -> Cow<'a, [u8]> {
    let is_local_path = source.starts_with(b"/") && !source.starts_with(b"//");
    if is_local_path {
        return source.into();
    }
    let masked = mask_user_info(source, fstype);
    match [secret_value_start(&masked), token_in_query(&masked)].into_iter().flatten().min() {
        Some(start) => [&masked[..start], MASK].concat().into(),
        None => masked,
    }
}

fn mask_user_info<'a>(source: &'a [u8], fstype: &[u8]) -> Cow<'a, [u8]> {
    let position = |text: &[u8], wanted: u8| text.iter().position(|byte| *byte == wanted);
    let Some(at) = source.iter().rposition(|byte| *byte == b'@') else { return source.into() };
    // A scheme ends at the first colon. A later `://` is part of a password.
    let colon = position(&source[..at], b':').filter(|colon| source[*colon..].starts_with(b"://"));
    let start = colon.map_or(0, |colon| colon + 3);
    let user = &source[start..at];
    // Samba writes `user%password`.
    let secret = match position(user, b':').or_else(|| position(user, b'%')) {
        Some(colon) if start == 0 && is_export(source, colon, at, fstype) => None,
        Some(separator) => Some(start + separator + 1),
        None => {
            (start > 0 && user.len() >= SHORTEST_TOKEN && !user.contains(&b'/')).then_some(start)
        }
    };
    secret.map_or(source.into(), |secret| [&source[..secret], MASK, &source[at..]].concat().into())
}

/// Whether `host:directory@...` is a server's directory with an `@` in its name. It can also be a user
/// with a password that begins with a slash, so where the type does not tell, its looks must.
fn is_export(source: &[u8], colon: usize, at: usize, fstype: &[u8]) -> bool {
    const TYPES: [&[u8]; 6] = [b"nfs", b"nfs4", b"ceph", b"glusterfs", b"lustre", b"sshfs"];
    let (host, rest) = (&source[..colon], &source[colon + 1..at]);
    // Ceph puts a port between the host and the directory.
    let directory = &rest[rest.iter().take_while(|byte| byte.is_ascii_digit()).count()..];
    let directory = directory.strip_prefix(b":").unwrap_or(rest);
    let is_surely_a_host = host.iter().any(|byte| b".@".contains(byte));
    // Keys have capitals, and what follows the `@` after a password is often a host with dots.
    let is_likely = !source[..at].iter().any(u8::is_ascii_uppercase)
        && !source[at..].contains(&b'.')
        && directory.iter().filter(|byte| **byte == b'/').count() > 1;
    let has_exports = fstype.split(|byte| *byte == b'.').any(|part| TYPES.contains(&part));
    host.starts_with(b"[")
        || directory.starts_with(b"/") && (has_exports || is_surely_a_host || is_likely)
}

/// Where the first long value in a URL's query begins. Whatever its key is called, it may grant access.
fn token_in_query(source: &[u8]) -> Option<usize> {
    let mut start = source.iter().position(|byte| *byte == b'?')? + 1;
    source[start..].split(|byte| *byte == b'&').find_map(|pair| {
        start += pair.len() + 1;
        let value = split_option(pair).1.unwrap_or(pair);
        (value.len() >= SHORTEST_TOKEN).then(|| start - 1 - value.len())
    })
}

/// The index just after the first `=`, or the `":` of JSON, that follows a secret key.
fn secret_value_start(text: &[u8]) -> Option<usize> {
    (0..text.len()).find_map(|end| {
        let separator = [&b"="[..], b"\":"].into_iter().find(|it| text[end..].starts_with(it))?;
        let mut words =
            text[..end].rsplit(|byte| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte));
        words.next().is_some_and(is_secret_key).then_some(end + separator.len())
    })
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
    if let Some(Cow::Owned(masked)) =
        mount.source.as_deref().map(|source| mask_source(source, &mount.fstype))
    {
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
        let words: Vec<_> = line
            .trim_ascii()
            .split(|byte| *byte == b' ')
            .map(|word| mask_user_info(word, b""))
            .collect();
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
            ("AKIA:/CANARY@bucket", "AKIA:***@bucket"),
            ("AKIA:/CAN/ARY@bucket:/dir", "AKIA:***@bucket:/dir"),
            ("u:/CAN/CANARY@host", "u:***@host"),
            (r#"{"password":"CANARY"}"#, r#"{"password":***"#),
            ("me:/pw@host", "me:***@host"),
            ("u:CANARY://x@host", "u:***@host"),
            ("davfs#https://me:pw@host", "davfs#https://me:***@host"),
            ("https://0123456789abcdefghijk@host/x", "https://***@host/x"),
            ("https://host/x?X-Amz-Signature=CANARY", "https://host/x?X-Amz-Signature=***"),
            ("https://host/x?v=2&t=0123456789abcdef&u=1", "https://host/x?v=2&t=***"),
            (":s3,secret_access_key=a,b:bucket", ":s3,secret_access_key=***"),
        ] {
            assert_eq!(mask_source(source.as_bytes(), b"fuse"), masked.as_bytes(), "{source}");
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
            "10.0.0.1:6789:/a@b",
            "https://me@host/x?region=eu",
        ] {
            assert_eq!(mask_source(source.as_bytes(), b"fuse"), source.as_bytes());
        }
        assert_eq!(mask_source(b"NAS:/a@b", b"nfs4"), &b"NAS:/a@b"[..]);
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
