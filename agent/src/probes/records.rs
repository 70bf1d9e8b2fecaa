//! Decodes what the ring buffer holds.

use bytemuck::Pod;
use mountscope_abi::{MountRecord, PHASES, RecordKind, ReturnRecord, mount_bits};
use smallvec::SmallVec;

use super::{HelperExit, TracedCall, Wait, calls, children, nfs, tasks::Processes};
use crate::{
    event::{CallId, NfsTimeout},
    sys::clock::Now,
    table::Cause,
};

pub enum Record {
    Call(Box<TracedCall>),
    Return(Returned),
    Mount(Box<MountState>),
    HelperExited(Box<HelperExit>),
    HelperReaped(Wait),
    HelperMissed(Wait),
    NfsTimeout(NfsTimeout),
}

/// The end of a call whose teardown ran after its exit.
pub struct Returned {
    pub call: CallId,
    pub at: u64,
    pub phases: [u64; PHASES],
}

/// What a probe saw of a mount.
#[derive(Clone)]
pub struct MountState {
    pub kind: RecordKind,
    pub fields: MountRecord,
    pub cause: Cause,
    strings: Vec<u8>,
}

/// Dentries with their names, from the top down.
type Chain<'a> = SmallVec<[(u64, &'a [u8]); 4]>;

/// A mount's strings.
pub struct MountNames<'a> {
    pub fstype: &'a [u8],
    pub subtype: &'a [u8],
    pub source: &'a [u8],
    pub root: Chain<'a>,
    pub mountpoint: Chain<'a>,
}

impl MountState {
    pub fn has(&self, bit: u32) -> bool {
        self.fields.bits & bit != 0
    }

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
            root: rest.chain()?,
            mountpoint: rest.chain()?,
        })
    }
}

pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn take<T: Pod>(&mut self) -> Option<T> {
        self.0.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        let string = until_nul(self.0);
        self.0 = self.0.get(string.len() + 1..)?;
        Some(string)
    }

    fn chain(&mut self) -> Option<Chain<'a>> {
        let mut links = Chain::new();
        while let dentry @ 1.. = self.take::<u64>()? {
            links.push((dentry, self.string()?));
        }
        links.reverse();
        Some(links)
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(bytes).map_or(bytes, std::ffi::CStr::to_bytes)
}

pub fn decode(bytes: &[u8], tasks: &mut impl Processes, now: Now) -> Option<Record> {
    let mut reader = Reader(bytes);
    let kind = RecordKind::from_repr(Reader(bytes).take()?)?;
    Some(match kind {
        RecordKind::Call => Record::Call(calls::decode(&reader.take()?, reader, tasks)?.into()),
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
    use std::sync::Arc;

    use proptest::{
        collection::vec,
        prelude::{any, prop_assert, proptest},
    };

    use super::{Now, Processes, Record, decode};
    use crate::event::Process;

    struct Anonymous;

    impl Processes for Anonymous {
        fn process(&mut self, _: &mountscope_abi::Task) -> Arc<Process> {
            Arc::default()
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_bytes_decode_without_panic_and_short_ones_are_refused(kind in 1..16u32, second in 0..64u32, rest in vec(any::<u8>(), 0..600)) {
            let bytes = [bytemuck::bytes_of(&[kind, second]), &rest].concat();
            if let Some(Record::Mount(state)) = decode(&bytes, &mut Anonymous, Now::read()) {
                prop_assert!(state.names().is_none_or(|names| names.root.len() < rest.len()));
            }
            prop_assert!(decode(&bytes[..bytes.len().min(20)], &mut Anonymous, Now::read()).is_none());
        }
    }
}
