//! Finds the server in the source of a remote filesystem.

/// Splits `host:/path` into the host and the path. An IPv6 address loses its brackets.
pub fn split_nfs_source(source: &[u8]) -> Option<(&[u8], &[u8])> {
    let find = |text: &[u8]| source.windows(text.len()).position(|part| part == text);
    if source.starts_with(b"[") {
        return find(b"]:").map(|end| (&source[1..end], &source[end + 2..]));
    }
    find(b":/").or_else(|| find(b":")).map(|end| (&source[..end], &source[end + 1..]))
}

/// The server that a source of the form `host:/path` or `//host/share` names.
pub fn server_in(source: &[u8]) -> Option<&[u8]> {
    match source.strip_prefix(b"//") {
        Some(rest) => rest.split(|byte| *byte == b'/').next(),
        None if source.starts_with(b"/") => None,
        None => split_nfs_source(source).map(|(host, _)| host),
    }
}

#[cfg(test)]
mod tests {
    use super::server_in;

    #[test]
    fn a_server_is_found_in_each_form_of_source_and_none_in_a_path() {
        let cases = [
            ("nas:/export/a:b", Some("nas")),
            ("[fd00::1]:/export", Some("fd00::1")),
            ("me@host:data", Some("me@host")),
            ("//nas/share/a", Some("nas")),
            ("/dev/disk/by-path/pci-0000:00:1f.2", None),
            ("tmpfs", None),
        ];
        for (source, server) in cases {
            assert_eq!(server_in(source.as_bytes()), server.map(str::as_bytes), "{source}");
        }
    }
}
