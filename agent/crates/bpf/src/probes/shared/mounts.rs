//! Decodes the record of a mount, which the probes of `hooks` and of `sightings` both send.

use mountscope_abi::{MountRecord, RecordKind, mount_bits};
use mountscope_model::{event::CallId, table::Cause};
use mountscope_sys::clock::{Monotonic, Now};
use smallvec::SmallVec;

use super::{bytes::Reader, tasks::Processes};

/// What a probe saw of a mount. `kind` says what happened, and which of the `fields` are filled in.
#[derive(Clone)]
pub struct MountState {
    pub kind: RecordKind,
    pub time: Monotonic,
    pub fields: MountRecord,
    pub cause: Cause,
    strings: Vec<u8>,
}

/// The components of a path from the top down, each as the address of its dentry and its name.
type Chain<'a> = SmallVec<[(u64, &'a [u8]); 4]>;

/// The strings and paths that follow the fixed fields in the record of a mount.
pub struct MountNames<'a> {
    pub fstype: &'a [u8],
    pub subtype: &'a [u8],
    pub source: &'a [u8],
    pub root: Chain<'a>,
    pub mountpoint: Chain<'a>,
}

impl MountState {
    /// Whether one of the [`mount_bits`] is set.
    pub fn has(&self, bit: u32) -> bool {
        self.fields.bits & bit != 0
    }

    /// A copy that keeps its time, and names no call and no process.
    pub fn without_cause(&self) -> Self {
        Self { cause: Cause { time: self.cause.time, ..Cause::default() }, ..self.clone() }
    }

    /// `None` if the probe could not describe the mount in full.
    pub fn names(&self) -> Option<MountNames<'_>> {
        let mut rest = Some(Reader(&self.strings)).filter(|_| self.has(mount_bits::COMPLETE))?;
        Some(MountNames {
            fstype: rest.string()?,
            subtype: rest.string()?,
            source: rest.string()?,
            root: read_chain(&mut rest)?,
            mountpoint: read_chain(&mut rest)?,
        })
    }
}

/// Reads the dentries of a path, which a probe lists from the bottom up and ends with a zero.
fn read_chain<'a>(reader: &mut Reader<'a>) -> Option<Chain<'a>> {
    let mut links = Chain::new();
    while let dentry @ 1.. = reader.take::<u64>()? {
        links.push((dentry, reader.string()?));
    }
    links.reverse();
    Some(links)
}

pub fn decode(
    kind: RecordKind,
    mut reader: Reader<'_>,
    tasks: &mut impl Processes,
    now: Now,
) -> Option<MountState> {
    let fields: MountRecord = reader.take()?;
    let call = CallId {
        started: Monotonic::from_nanos(fields.call_started),
        thread: fields.task.global_tid,
    };
    let time = Monotonic::from_nanos(fields.time);
    let cause = Cause {
        time: Some(now.wall_time_of(time).into()),
        call: (fields.call_started != 0).then_some(call),
        process: (fields.task.global_tid != 0).then(|| tasks.process(&fields.task)),
    };
    Some(MountState { kind, time, fields, cause, strings: reader.0.to_vec() })
}
