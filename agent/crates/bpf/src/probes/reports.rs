//! What the kinds of probe tell the engine, and which kind decodes each record.

use mountscope_abi::RecordKind;
use mountscope_model::event::NfsTimeout;
use mountscope_sys::clock::Now;

use super::{
    calls::{self, Base, Returned, TracedCall},
    helpers::{self, HelperReport},
    nfs::{self, NfsServers},
    shared::{
        bytes::Reader,
        mounts::{self, MountState},
        tasks::Processes,
    },
    steps::{self, ToolExit, Work},
};

/// One message from a probe.
pub enum Record {
    /// A traced syscall has exited.
    Call(Box<TracedCall>),
    Base(Box<Base>),
    Return(Returned),
    Mount(Box<MountState>),
    Report(Report),
}

/// A record that only the detectors need. The engine passes it on without looking into it.
pub enum Report {
    Helper(HelperReport),
    NfsTimeout(NfsTimeout),
    Tool(Box<ToolExit>),
}

/// What a kind has read from its maps at a regular check. The engine passes this on to the detectors too.
pub enum Measurement<'a> {
    NfsServers(NfsServers<'a>),
    Work(Work),
}

/// Decodes one record. Gives `None` if it is too short, or has a code that the probes never use.
pub fn decode(bytes: &[u8], tasks: &mut impl Processes, now: Now) -> Option<Record> {
    let kind = RecordKind::from_repr(Reader(bytes).take()?)?;
    let reader = Reader(bytes);
    match kind {
        RecordKind::Call | RecordKind::Base | RecordKind::Return => {
            calls::decode(kind, reader, tasks)
        }
        RecordKind::HelperExited | RecordKind::HelperReaped | RecordKind::HelperMissed => {
            helpers::decode(kind, reader, tasks).map(Record::Report)
        }
        RecordKind::NfsTimeout => nfs::decode(reader).map(Record::Report),
        RecordKind::ToolExited => steps::decode(reader, tasks).map(Record::Report),
        RecordKind::Attached
        | RecordKind::Detached
        | RecordKind::Described
        | RecordKind::Changed
        | RecordKind::Reparented
        | RecordKind::GroupEnded
        | RecordKind::Reconfigured
        | RecordKind::DentryChanged
        | RecordKind::Pivoted
        | RecordKind::TreeTooLarge => {
            Some(Record::Mount(mounts::decode(kind, reader, tasks, now)?.into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::{any, prop_assert, proptest},
    };

    use super::{Now, Record, decode};
    use crate::probes::shared::tasks::Anonymous;

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn any_bytes_decode_without_panic_and_short_ones_are_refused(
            kind in 1..19u32,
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
