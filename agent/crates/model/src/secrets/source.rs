//! The allow-list for a mount's source.
//!
//! Each FUSE program has a syntax of its own, so no list of the places for a secret is complete. A
//! source is therefore shown only as far as it has a form that is known to hold none, and the rest
//! becomes `***`. Masking a source again changes nothing.

use std::{
    borrow::Cow,
    net::{Ipv4Addr, Ipv6Addr},
};

use super::MASK;

/// A user's name in a URL that is this long is taken for a token.
pub const MIN_TOKEN_BYTES: usize = 16;
/// The keys of the sources that name a device or a dataset, such as `UUID=...`.
const TAGS: [&str; 6] = ["UUID", "LABEL", "PARTUUID", "PARTLABEL", "ID", "ZFS"];
const LUSTRE_NETWORKS: [&str; 6] = ["tcp", "o2ib", "gni", "kfi", "efa", "lo"];
/// A word before `://` that is not one of these could be a user whose password begins with `//`.
const SCHEMES: [&str; 24] = [
    "abfs", "abfss", "afp", "cifs", "dav", "davs", "etcd", "ftp", "ftps", "gs", "hdfs", "http",
    "https", "mysql", "nfs", "postgres", "redis", "rediss", "s3", "sftp", "smb", "ssh", "wasb",
    "wasbs",
];
/// The keys in a URL's query whose values grant no access.
const QUERY_KEYS: [&str; 4] = ["region", "v", "version", "vers"];

/// Masks all of a source that could be a secret. `fstype` is empty if it is not known.
pub fn mask_source<'a>(source: &'a [u8], fstype: &[u8]) -> Cow<'a, [u8]> {
    if is_local_path(source) || !source.iter().any(|byte| b":=@".contains(byte)) {
        return source.into();
    }
    // Every byte stands for itself in this text, so that a source need not be UTF-8.
    let text: String = source.iter().copied().map(char::from).collect();
    let (program, rest) = split_program(&text);
    let types = format!("{}.{}", String::from_utf8_lossy(fstype), program.trim_end_matches('#'));
    let masked = program.to_owned() + &mask_text(rest, &types);
    if masked == text {
        return source.into();
    }
    masked.chars().map(|character| character as u8).collect()
}

/// Masks what stands in the place of a server's name, unless it has the form of one.
pub fn mask_host(host: &[u8]) -> &[u8] {
    let text = String::from_utf8_lossy(host);
    if is_plain(&text) || is_ipv6(&text) { host } else { MASK.as_bytes() }
}

pub fn is_local_path(source: &[u8]) -> bool {
    source.starts_with(b"/") && !source.starts_with(b"//")
}

/// Splits `sshfs#host:/path` after the `#`. mount.fuse takes the first part for the program to run.
pub fn split_program(source: &str) -> (&str, &str) {
    let program = source.split_once('#').filter(|(program, _)| is_name(program));
    source.split_at(program.map_or(0, |(program, _)| program.len() + 1))
}

/// Splits a URL, or SMB's `//server/share`, after the two slashes.
pub fn split_url(source: &str) -> Option<(&str, &str)> {
    let (before, rest) = source.split_once("//")?;
    let is_scheme = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_lowercase()) && consists_of(word, "+-")
    };
    (before.is_empty() || before.strip_suffix(':').is_some_and(is_scheme))
        .then(|| (&source[..before.len() + 2], rest))
}

/// Whether a word has the form of the id of an access key of AWS. A secret follows it.
pub fn is_key_id(word: &str) -> bool {
    word.len() == 20
        && (word.starts_with("AKIA") || word.starts_with("ASIA"))
        && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
}

/// Whether one of the words of a type such as `fuse.sshfs` is a type that has exports.
pub fn has_exports(types: &str) -> bool {
    types.split('.').any(crate::fstype::has_exports)
}

/// Whether `host:/a/b@c` is a directory by its looks alone. Keys have capitals, and what follows the
/// `@` after a password is often a host with dots.
pub fn looks_like_snapshot_directory(path: &str) -> bool {
    path.split_once('@').is_some_and(|(directory, name)| {
        directory.matches('/').count() > 1
            && !directory.contains(|letter: char| letter.is_ascii_uppercase())
            && is_plain(directory)
            && is_plain(name)
            && !name.contains('.')
    })
}

fn mask_text(source: &str, types: &str) -> String {
    if is_local_path(source.as_bytes()) || is_tag(source) || is_snapshot(source) {
        return source.to_owned();
    }
    if let Some((scheme, rest)) = split_url(source) {
        return mask_url(scheme, rest);
    }
    // mergerfs names its branches, without the start that they share.
    if types.contains("mergerfs") && source.split(':').all(is_plain) {
        return source.to_owned();
    }
    // What has been masked before has lost the slash that showed where its server's name ends.
    if let Some(server) = source.strip_suffix(MASK)
        && start_of_path(&format!("{server}/")) == Some(server.len())
    {
        return source.to_owned();
    }
    let Some(start) = start_of_path(source) else { return mask_unknown(source) };
    let (server, path) = source.split_at(start);
    if is_safe_path(server, path, types) { source.to_owned() } else { format!("{server}{MASK}") }
}

/// Shows no more than the name with which a source begins.
fn mask_unknown(source: &str) -> String {
    // rclone writes a remote that has no name as `:backend,key=value:path`.
    let backend = source.strip_prefix(':').and_then(|rest| rest.split_once(','));
    match (backend, source.split_once([':', '%'])) {
        (Some((backend, _)), _) if is_name(backend) => format!(":{backend},{MASK}"),
        (_, Some((name, _))) if is_name(name) => format!("{}{MASK}", &source[..=name.len()]),
        _ if is_plain(source) => source.to_owned(),
        _ => MASK.to_owned(),
    }
}

/// Where the path begins, if what is before it has one of the forms that name a server.
fn start_of_path(source: &str) -> Option<usize> {
    // Ceph's newer form is `user@fsid.name=/path`.
    if let Some((filesystem, _)) = source.split_once("=/")
        && let Some((user, name)) = filesystem.split_once('@')
        && is_name(user)
        && is_name(name)
        && name.contains('.')
    {
        return Some(filesystem.len() + 1);
    }
    if let Some((servers, _)) = source.split_once(":/")
        && (servers.is_empty()
            || is_ipv6(servers)
            || servers.split([',', ';']).all(is_address)
            || servers.split([',', ':']).all(is_lustre_node))
    {
        return Some(servers.len() + 1);
    }
    // This is `[user@]host:path`, or rclone's `[:]remote:path`.
    let remote = source.strip_prefix(':').unwrap_or(source);
    let host_end = remote.find(':').map(|colon| match remote.find("]:") {
        Some(bracket) if remote[..colon].contains('[') => bracket + 1,
        _ => colon,
    })?;
    let (user, host) = remote[..host_end].rsplit_once('@').unwrap_or(("", &remote[..host_end]));
    (user.split('@').all(is_plain_user) && is_host(host))
        .then_some(source.len() - remote.len() + host_end + 1)
}

fn is_safe_path(server: &str, path: &str, types: &str) -> bool {
    let host = server.trim_end_matches(':');
    if is_key_id(host) {
        return false;
    }
    if is_plain(path) {
        return true;
    }
    // After `user@host:`, as after `user:`, there may be a password and another host.
    let may_be_user = host.contains('@') && !host.ends_with('=') && !is_lustre_node(host);
    let first_address = host.split([':', '@']).next().unwrap_or(host);
    let is_surely_a_server =
        has_exports(types) || host.starts_with('[') || first_address.parse::<Ipv4Addr>().is_ok();
    path.starts_with('/')
        && !may_be_user
        && !path.contains([',', ';', '?', '"'])
        && (is_surely_a_server || looks_like_snapshot_directory(path))
}

/// `scheme` ends with the two slashes.
fn mask_url(scheme: &str, rest: &str) -> String {
    let name = scheme.trim_end_matches([':', '/']);
    let (authority, tail) = split_authority(rest);
    let has_plain_authority = authority.is_empty() || is_address(authority);
    let is_known = name.is_empty() || SCHEMES.contains(&name);
    if !(is_known || has_plain_authority && is_plain(tail)) {
        return format!("{name}:{MASK}");
    }
    // A password may hold any character, so it reaches to the last `@`. But without a colon before
    // it, an `@` after the host's name is part of the path.
    let credentials =
        rest.rsplit_once('@').filter(|(before, _)| !has_plain_authority || before.contains(':'));
    let Some((credentials, location)) = credentials else {
        return format!("{scheme}{}", mask_location(rest));
    };
    // Samba writes `user%password`.
    let (user, password) =
        credentials.split_at(credentials.find([':', '%']).unwrap_or(credentials.len()));
    let is_user = user.split('@').all(is_plain_user);
    let shown = match password.get(..1) {
        Some(separator) if is_user => format!("{user}{separator}{MASK}"),
        None if is_user && (name.is_empty() || user.len() < MIN_TOKEN_BYTES) => user.to_owned(),
        _ => MASK.to_owned(),
    };
    // The last `@` may itself be in the value of a parameter.
    if credentials.contains(['?', '=']) {
        return format!("{scheme}{shown}");
    }
    format!("{scheme}{shown}@{}", mask_location(location))
}

pub fn split_authority(location: &str) -> (&str, &str) {
    location.split_at(location.find(['/', '?']).unwrap_or(location.len()))
}

/// Masks the `host:port/path?query` of a URL.
fn mask_location(location: &str) -> String {
    let (authority, tail) = split_authority(location);
    if !(authority.is_empty() || is_address(authority) || is_ipv6(authority)) {
        return match authority.split_once(':') {
            Some((name, _)) if is_plain_user(name) => format!("{name}:{MASK}"),
            _ => MASK.to_owned(),
        };
    }
    let (path, query) = tail.split_at(tail.find('?').unwrap_or(tail.len()));
    if path.contains([':', '=', '"']) {
        return format!("{authority}/{MASK}");
    }
    let is_safe = |pair: &str| {
        pair.split_once('=').is_some_and(|(key, value)| QUERY_KEYS.contains(&key) && is_name(value))
    };
    match query.strip_prefix('?') {
        Some(pairs) if !pairs.split('&').all(is_safe) => format!("{authority}{path}?{MASK}"),
        _ => location.to_owned(),
    }
}

fn is_tag(source: &str) -> bool {
    source.split_once('=').is_some_and(|(key, value)| {
        TAGS.contains(&key) && !value.contains('=') && !(value.contains(':') && value.contains('@'))
    })
}

/// Whether this is `pool/fs@snapshot`, or `user@host`. A snapshot's name often holds a time.
fn is_snapshot(source: &str) -> bool {
    source.split_once('@').is_some_and(|(dataset, name)| {
        let is_in_a_time = |(colon, _): (usize, _)| {
            name[..colon].ends_with(|last: char| last.is_ascii_digit())
                && name[colon + 1..].starts_with(|first: char| first.is_ascii_digit())
        };
        consists_of(dataset, "/._- ")
            && consists_of(name, "/._-+: ")
            && name.match_indices(':').all(is_in_a_time)
    })
}

/// Whether this is a host with an optional port.
pub fn is_address(text: &str) -> bool {
    let has_port = |(host, port): (&str, &str)| {
        is_host(host) && !is_key_id(host) && port.parse::<u16>().is_ok()
    };
    is_host(text) || text.rsplit_once(':').is_some_and(has_port)
}

fn is_host(text: &str) -> bool {
    match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => is_ipv6(address),
        None => !text.is_empty() && is_plain_user(text) && !text.contains(','),
    }
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok() && consists_of(zone, "._-")
}

/// Whether this is an id such as `10.0.0.1@tcp0`.
fn is_lustre_node(text: &str) -> bool {
    text.split_once('@').is_some_and(|(host, network)| {
        let kind = network.trim_end_matches(|digit: char| digit.is_ascii_digit());
        is_name(host) && LUSTRE_NETWORKS.contains(&kind)
    })
}

/// Whether a text has none of the characters that set a secret apart from what is before it.
fn is_plain(text: &str) -> bool {
    !text.contains([':', '=', '@', '?', '"'])
}

fn is_plain_user(text: &str) -> bool {
    is_plain(text) && !text.contains(['%', '/'])
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && consists_of(text, "._-+")
}

/// Whether a text has only ASCII letters, digits and `others`.
fn consists_of(text: &str, others: &str) -> bool {
    text.chars().all(|character| character.is_ascii_alphanumeric() || others.contains(character))
}
