//! Rewrites the options that depend on the host, as mount(8) does before the kernel sees them.

use std::path::Path;

use mountscope_model::{event::Text, options::unquoted, table::split_option};
use nix::unistd::{Group, User, getgid, getuid};

use crate::protocol::JobError;

/// The options of each security module, and a file that exists while that module is in use. The
/// kernel refuses the options of a module that it does not run.
const SECURITY_OPTIONS: [(&[&str], &str); 2] = [
    (&["context", "fscontext", "defcontext", "rootcontext", "seclabel"], "/sys/fs/selinux/enforce"),
    (
        &["smackfsdef", "smackfsfloor", "smackfshat", "smackfsroot", "smackfstransmute"],
        "/sys/fs/smackfs",
    ),
];

/// Replaces the names in `uid=` and `gid=` by numbers, and drops the options of security modules
/// that are not in use.
pub fn translate(written: &[Text]) -> Result<Vec<Text>, JobError> {
    let is_unused_label = |option: &Text| {
        SECURITY_OPTIONS.iter().any(|(keys, proof_of_use)| {
            keys.iter().any(|key| key.as_bytes() == split_option(option).0)
                && !Path::new(proof_of_use).exists()
        })
    };
    written.iter().filter(|option| !is_unused_label(option)).map(with_number).collect()
}

fn with_number(option: &Text) -> Result<Text, JobError> {
    let (key, value) = split_option(option);
    let name = value
        .map(unquoted)
        .filter(|value| value.first().is_some_and(|first| !first.is_ascii_digit()));
    let (key, kind, number) = match (key, name.map(String::from_utf8_lossy).as_deref()) {
        (b"uid", Some("useruid")) => ("uid", "user", Some(getuid().as_raw())),
        (b"gid", Some("usergid")) => ("gid", "group", Some(getgid().as_raw())),
        (b"uid", Some(name)) => {
            ("uid", "user", User::from_name(name).ok().flatten().map(|user| user.uid.as_raw()))
        }
        (b"gid", Some(name)) => {
            ("gid", "group", Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw()))
        }
        _ => return Ok(option.clone()),
    };
    let unknown = || JobError::Malformed(format!("the option {key} names no {kind} of this host"));
    Ok(format!("{key}={}", number.ok_or_else(unknown)?).into())
}
