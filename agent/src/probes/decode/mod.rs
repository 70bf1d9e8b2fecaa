//! Turns the bytes that the probes write into the agent's types.
//!
//! `mountscope_abi` defines the layout of each record. This file tells the kinds of record apart,
//! and decodes those about mounts. Each other kind has a file of its own.

pub mod bases;
mod bytes;
pub mod calls;
pub mod children;
mod flags;
pub mod nfs;
pub mod tasks;

use mountscope_abi::{MountRecord, PHASES, RecordKind, ReturnRecord, mount_bits};
use smallvec::SmallVec;

use self::{
    bases::Base,
    bytes::Reader,
    calls::TracedCall,
    children::{HelperExit, Wait},
    tasks::Processes,
};
use crate::{
    event::{CallId, NfsTimeout},
    sys::clock::Now,
    table::Cause,
};

/// One report from a probe.
pub enum Record {
    /// A traced syscall has exited.
    Call(Box<TracedCall>),
    Base(Box<Base>),
    Return(Returned),
    Mount(Box<MountState>),
    HelperExited(Box<HelperExit>),
    /// A wait has taken the exit status of a mount helper.
    HelperReaped(Wait),
    /// A wait asked for a helper whose status was already gone, and failed with ECHILD.
    HelperMissed(Wait),
    NfsTimeout(NfsTimeout),
}

/// The end of a call whose syscall had exited earlier. In between, the kernel tore down a mount
/// while the caller waited.
pub struct Returned {
    pub call: CallId,
    pub at: u64,
    pub phases: [u64; PHASES],
}

/// What a probe saw of a mount. `kind` says what happened, and which of the `fields` are filled in.
#[derive(Clone)]
pub struct MountState {
    pub kind: RecordKind,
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

/// Decodes one record. Gives `None` if it is too short, or has a code that the probes never use.
pub fn decode(bytes: &[u8], tasks: &mut impl Processes, now: Now) -> Option<Record> {
    let mut reader = Reader(bytes);
    let kind = RecordKind::from_repr(Reader(bytes).take()?)?;
    Some(match kind {
        RecordKind::Call => Record::Call(calls::decode(&reader.take()?, reader, tasks)?.into()),
        RecordKind::Base => Record::Base(Base::decode(&reader.take()?, reader)?.into()),
        RecordKind::Return => {
            let record: ReturnRecord = reader.take()?;
            Record::Return(Returned {
                call: CallId { started: record.started, thread: record.global_tid },
                at: record.returned,
                phases: record.phases,
            })
        }
        RecordKind::HelperExited => {
            Record::HelperExited(children::decode_exit(&reader.take()?, tasks).into())
        }
        RecordKind::HelperReaped => {
            Record::HelperReaped(children::decode_wait(&reader.take()?, tasks))
        }
        RecordKind::HelperMissed => {
            Record::HelperMissed(children::decode_wait(&reader.take()?, tasks))
        }
        RecordKind::NfsTimeout => Record::NfsTimeout(nfs::decode_timeout(&reader.take()?)?),
        _ => {
            let fields: MountRecord = reader.take()?;
            let cause = Cause {
                time: Some(now.wall_time_of(fields.time).into()),
                call: (fields.call_started != 0).then_some(CallId {
                    started: fields.call_started,
                    thread: fields.task.global_tid,
                }),
                process: (fields.task.global_tid != 0).then(|| tasks.process(&fields.task)),
            };
            Record::Mount(MountState { kind, fields, cause, strings: reader.0.to_vec() }.into())
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::{any, prop_assert, proptest},
    };

    use super::{Now, Record, decode, tasks::Anonymous};

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_bytes_decode_without_panic_and_short_ones_are_refused(
            kind in 1..18u32,
            second in 0..64u32,
            rest in vec(any::<u8>(), 0..600),
        ) {
            let bytes = [bytemuck::bytes_of(&[kind, second]), &rest].concat();
            if let Some(Record::Mount(state)) = decode(&bytes, &mut Anonymous, Now::read()) {
                prop_assert!(state.names().is_none_or(|names| names.root.len() < rest.len()));
            }
            prop_assert!(decode(&bytes[..bytes.len().min(20)], &mut Anonymous, Now::read()).is_none());
        }
    }
}
