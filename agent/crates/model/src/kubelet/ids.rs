//! Recognises the ids of pods and containers, and finds them in the path of a cgroup. No I/O happens here.

use crate::{
    event::{Container, Pod, Workload},
    table::path,
};

pub fn is_container_id(text: &[u8]) -> bool {
    text.len() == 64 && text.iter().all(u8::is_ascii_hexdigit)
}

/// Whether `text` looks like a pod's uid. That is a UUID, or a hash of 32 digits for a static pod.
pub fn is_pod_uid(text: &[u8]) -> bool {
    matches!(text.len(), 32 | 36)
        && text.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
}

/// A fast test that rules out most paths before they are parsed. An id is at least 32 bytes long,
/// so wherever it starts, it fills one of the path's 16-byte blocks with hex digits, `-` and `_`.
pub fn may_hold_id(path: &[u8]) -> bool {
    let is_of_id = |byte: u8| byte.is_ascii_hexdigit() | (byte == b'-') | (byte == b'_');
    let (blocks, _) = path.as_chunks::<16>();
    blocks.iter().any(|block| block.iter().fold(true, |all, byte| all & is_of_id(*byte)))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Finds the pod and the container that a cgroup's path names. It understands the names of both
/// cgroup drivers, cgroupfs and systemd.
pub fn in_cgroup(cgroup: &[u8]) -> Workload {
    let mut found = Workload::default();
    // The shortest name with an id in it is `pod` followed by a hash of 32 digits.
    for name in path::components(cgroup)
        .filter(|name| name.len() >= 35)
        .flat_map(|name| name.split(|byte| *byte == b':'))
    {
        let stem =
            name.strip_suffix(b".slice").or_else(|| name.strip_suffix(b".scope")).unwrap_or(name);
        let last_word = stem.rsplit(|byte| *byte == b'-').next().unwrap_or(stem);
        let uid = stem.strip_prefix(b"pod").or_else(|| last_word.strip_prefix(b"pod"));
        if let Some(uid) =
            uid.map(|uid| text(uid).replace('_', "-")).filter(|uid| is_pod_uid(uid.as_bytes()))
        {
            found = Workload { pod: Some(Pod::unnamed(uid)), ..Workload::default() };
        } else if is_container_id(last_word) {
            found.container = Some(Container { id: Some(text(last_word)), name: None });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::{json, to_value};

    use super::{in_cgroup, may_hold_id};

    const UID: &str = "0f3a1b2c-1111-2222-3333-444455556666";

    #[test]
    fn both_drivers_and_all_three_runtimes_are_read() {
        let id = "ab".repeat(32);
        let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
        for cgroup in [
            format!("/kubepods/besteffort/pod{UID}/{id}"),
            format!("/kubepods/pod{UID}/crio-{id}"),
            format!("/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"),
            format!("/kubepods.slice/{slice}/crio-{id}.scope/container"),
            format!("/kubepods.slice/{slice}/docker-{id}.scope"),
            format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
        ] {
            let found = in_cgroup(cgroup.as_bytes());
            assert_eq!(
                (found.pod.unwrap().uid, found.container.unwrap().id),
                (UID.to_owned(), Some(id.clone())),
                "{cgroup}"
            );
        }
        assert_eq!(
            to_value(in_cgroup(b"/system.slice/podman-restart-with-a-rather-long-name.service"))
                .unwrap(),
            json!({})
        );
    }

    #[test]
    fn the_quick_look_finds_an_id_wherever_it_starts() {
        for id in [UID.to_owned(), UID.replace('-', "_"), UID.replace('-', "")] {
            assert!((0..40).all(|before| may_hold_id(("/".repeat(before) + &id).as_bytes())));
        }
        assert!(!may_hold_id(b"/user.slice/user-1000.slice/session-12.scope"));
    }
}
