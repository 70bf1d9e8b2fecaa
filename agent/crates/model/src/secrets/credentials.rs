//! Recognises the credentials that are certainly there.
//!
//! What is printed goes by an allow-list, and so hides some harmless things. A request must not be
//! refused for those, so a refusal needs the evidence that this file looks for.

use super::source::{
    MIN_TOKEN_BYTES, has_exports, is_address, is_key_id, looks_like_snapshot_directory,
    mask_source, split_authority, split_program, split_url,
};

/// rclone's parameters that hold a secret, although their names do not say so.
const RCLONE_SECRETS: [&str; 4] = ["key_pem", "access_grant", "sas_url", "connection_string"];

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

/// The index just after the first `=`, or the `":` of JSON, that follows a secret key.
pub fn secret_value_start(text: &[u8]) -> Option<usize> {
    let is_secret =
        |key: &[u8]| is_secret_key(key) || RCLONE_SECRETS.iter().any(|name| name.as_bytes() == key);
    (0..text.len()).find_map(|end| {
        let mut separators = [&b"="[..], b"\":"].into_iter();
        let separator = separators.find(|separator| text[end..].starts_with(separator))?;
        let mut words =
            text[..end].rsplit(|byte| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte));
        words.next().is_some_and(is_secret).then_some(end + separator.len())
    })
}

/// Whether a source holds a password, a key or a token.
pub fn has_credential(source: &[u8], fstype: &str) -> bool {
    if *mask_source(source, fstype.as_bytes()) == *source {
        return false;
    }
    let text = String::from_utf8_lossy(source);
    let (program, rest) = split_program(&text);
    let types = format!("{fstype}.{}", program.trim_end_matches('#'));
    secret_value_start(source).is_some()
        || has_token_in_query(rest)
        || match split_url(rest) {
            Some((scheme, rest)) => url_has_credential(scheme, rest),
            None => has_password(rest, &types) || has_access_key(rest, &types),
        }
}

/// Whatever its key is called, a long value in a URL's query may grant access.
fn has_token_in_query(source: &str) -> bool {
    let is_long =
        |pair: &str| pair.split_once('=').map_or(pair, |(_, value)| value).len() >= MIN_TOKEN_BYTES;
    source.split_once('?').is_some_and(|(_, query)| query.split('&').any(is_long))
}

fn url_has_credential(scheme: &str, rest: &str) -> bool {
    let (authority, _) = split_authority(rest);
    match rest.rsplit_once('@') {
        // With a host's name and a port before it, the `@` is in the path.
        Some(_) if is_address(authority) && authority.contains('.') => false,
        Some((user, _)) => {
            let is_token = scheme != "//" && user.len() >= MIN_TOKEN_BYTES && !user.contains('/');
            user.contains([':', '%']) || is_token
        }
        // S3 has no ports, so this is `s3://KEY:SECRET/bucket`.
        None => authority
            .split_once(':')
            .is_some_and(|(key, _)| is_key_id(key) || scheme == "s3://" && !is_address(authority)),
    }
}

/// Whether this is `user:password@host`, and not a server's directory with an `@` in its name.
fn has_password(source: &str, types: &str) -> bool {
    let Some((before, _)) = source.rsplit_once('@') else { return false };
    let Some((host, path)) = source.split_once(':').filter(|_| before.contains(':')) else {
        return before.contains('%');
    };
    // Ceph puts a port between the host and the directory.
    let after_port = path.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let path = after_port.strip_prefix(':').unwrap_or(path);
    let is_export = path.starts_with('/')
        && (has_exports(types) || host.contains(['.', '@']) || looks_like_snapshot_directory(path));
    // An empty host begins rclone's `:backend,user=me@example.com:path`.
    !(is_export || host.is_empty() || host.contains('['))
}

/// Whether this is `KEY:SECRET:bucket`. The only other form that s3fs has is `bucket:/path`.
fn has_access_key(source: &str, types: &str) -> bool {
    source.split_once(':').is_some_and(|(key, rest)| {
        is_key_id(key) || types.contains("s3fs") && rest.contains(':') && !rest.starts_with('/')
    })
}
