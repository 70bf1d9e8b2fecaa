//! Reads the signatures on block devices, by running the host's blkid(8). It never writes to one.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    process::{Command, Stdio},
};

use mountscope_model::{event::Text, secrets, table::split_option};

use crate::{
    jobs::{channel::Channel, program},
    protocol::{JobError, Reason},
};

const FOUND_NOTHING: i32 = 2;
const FOUND_SEVERAL: i32 = 8;

/// What blkid printed about one device, as lines of `KEY=VALUE`.
pub struct Signature(Vec<u8>);

impl Signature {
    pub fn get(&self, key: &str) -> Option<Text> {
        let mut pairs = self.0.split(|byte| *byte == b'\n').map(split_option);
        pairs.find(|(name, _)| *name == key.as_bytes())?.1.map(Text::copy)
    }
}

/// Runs blkid, and returns its exit code and its output. Any code other than 0, [`FOUND_NOTHING`]
/// and [`FOUND_SEVERAL`] is an error.
fn run(arguments: &[&[u8]], channel: &Channel) -> Result<(i32, Vec<u8>), JobError> {
    let failed = |message| JobError::Refused { reason: Reason::HelperFailed, message };
    let blkid = program::find("blkid").ok_or_else(|| {
        failed(
            "blkid is not installed: install util-linux, or give the device's path and type".into(),
        )
    })?;
    let mut command = Command::new(blkid);
    command.args(arguments.iter().map(|word| OsStr::from_bytes(word))).stdin(Stdio::null());
    let ended = program::run(&mut command, channel)
        .map_err(|error| failed(format!("cannot run blkid: {error}")))?;
    match ended.code() {
        Some(code @ (0 | FOUND_NOTHING | FOUND_SEVERAL)) => Ok((code, ended.output)),
        _ => Err(failed(format!(
            "blkid {}: {}",
            ended.outcome(),
            secrets::scrub(&ended.output, b"", &[])
        ))),
    }
}

/// Reads the signature from the device itself, not from blkid's cache. A device with the signatures
/// of several filesystems is an error.
pub fn signature(device: &Text, channel: &Channel) -> Result<Signature, JobError> {
    match run(&[b"-p", b"-o", b"export", device], channel)? {
        (FOUND_SEVERAL, _) => Err(JobError::Refused {
            reason: Reason::Ambiguous,
            message: format!(
                "{device} has the signatures of several filesystems, so it was not mounted: \
                 `wipefs {device}` lists them; give fstype to choose one"
            ),
        }),
        (_, output) => Ok(Signature(output)),
    }
}

pub fn type_of(device: &Text, channel: &Channel) -> Result<String, JobError> {
    let signature = signature(device, channel)?;
    let holds = match (signature.get("TYPE"), signature.get("PTTYPE")) {
        (Some(fstype), _) if signature.get("USAGE") == Some("filesystem".into()) => {
            return Ok(fstype.to_string());
        }
        (Some(other), _) => format!("holds {other}, which is not a filesystem"),
        (None, Some(table)) => {
            format!("holds a {table} partition table, and no filesystem of its own")
        }
        (None, None) => "holds no filesystem that blkid knows, or cannot be read".to_owned(),
    };
    let message = format!("{device} {holds}: it was neither mounted nor formatted");
    Err(JobError::Refused { reason: Reason::NoFilesystem, message })
}

/// The devices that have a tag such as `UUID`. With `only`, no other device is read.
pub fn devices_with(
    (tag, value): (&str, &[u8]),
    only: Option<&Text>,
    channel: &Channel,
) -> Result<BTreeSet<Text>, JobError> {
    // blkid ends a quoted value at its last quote, so the value itself may hold any.
    let wanted = [tag.as_bytes(), b"=\"", value, b"\""].concat();
    let mut arguments: Vec<&[u8]> = vec![b"-c", b"/dev/null", b"-o", b"device", b"-t", &wanted];
    arguments.extend(only.map(|device| &**device));
    let (_, output) = run(&arguments, channel)?;
    Ok(output
        .split(|byte| *byte == b'\n')
        .filter(|line| line.starts_with(b"/"))
        .map(Text::copy)
        .collect())
}
