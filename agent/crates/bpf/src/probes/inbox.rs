//! Receives the probes' records: decodes each one, and keeps the count of those that were lost.

use mountscope_sys::{clock::Now, mapped_memory::Words};

use super::{
    reports::{Record, decode},
    shared::{
        losses::{LossCounters, ProbeCounters},
        mounts::MountState,
        tasks::{Processes, Tasks},
    },
};

pub struct Inbox<P = Tasks, C = Words> {
    pub tasks: P,
    pub losses: LossCounters<C>,
    /// The records that are decoded and not yet handed out, oldest first.
    waiting: Vec<Record>,
}

impl<P: Processes, C: ProbeCounters> Inbox<P, C> {
    pub fn new(tasks: P, counters: C) -> Self {
        Self { tasks, losses: LossCounters::new(counters), waiting: Vec::new() }
    }

    /// Decodes a record from the ring, and queues it for [`Self::take_records`].
    pub fn receive(&mut self, bytes: &[u8], now: Now) {
        match decode(bytes, &mut self.tasks, now) {
            Some(record) => self.waiting.push(record),
            None => self.reject(bytes),
        }
    }

    /// Decodes the reply of a program that was asked to describe a mount.
    pub fn receive_mount_reply(&mut self, bytes: &[u8], now: Now) -> Option<Box<MountState>> {
        match decode(bytes, &mut self.tasks, now) {
            Some(Record::Mount(state)) => Some(state),
            _ => {
                self.reject(bytes);
                None
            }
        }
    }

    fn reject(&mut self, bytes: &[u8]) {
        tracing::error!("a probe sent a malformed record of {} bytes", bytes.len());
        self.losses.count_malformed();
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.waiting)
    }

    /// Undoes the latest [`Self::take_records`] for these records.
    pub fn put_back(&mut self, records: Vec<Record>) {
        self.waiting = records;
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable, bytes_of};
    use mountscope_abi::{Counter, MountRecord, RecordKind, ReturnRecord};

    use super::{Inbox, Now, ProbeCounters};
    use crate::probes::shared::{losses::Losses, tasks::Anonymous};

    struct NothingLost;

    impl ProbeCounters for NothingLost {
        fn count(&self, _: Counter) -> u64 {
            0
        }
    }

    fn mount() -> MountRecord {
        MountRecord { kind: RecordKind::Described as u32, ..MountRecord::zeroed() }
    }

    fn changes(changes: u64) -> Losses {
        Losses { changes, ..Losses::default() }
    }

    #[test]
    fn a_malformed_record_is_reported_once_as_a_lost_change() {
        let mut inbox = Inbox::new(Anonymous, NothingLost);
        let good = mount();
        let unknown_kind = MountRecord { kind: 99, ..mount() };
        for bytes in [&bytes_of(&good)[..20], bytes_of(&good), bytes_of(&unknown_kind), &[]] {
            inbox.receive(bytes, Now::read());
        }
        assert_eq!(inbox.take_records().len(), 1);
        assert_eq!(inbox.losses.take_new(), changes(3));
        assert_eq!((inbox.losses.take_new(), inbox.losses.total()), (changes(0), changes(3)));
    }

    #[test]
    fn a_reply_that_describes_no_mount_is_a_lost_change() {
        let mut inbox = Inbox::new(Anonymous, NothingLost);
        let good = mount();
        let other = ReturnRecord { kind: RecordKind::Return as u32, ..ReturnRecord::zeroed() };
        let replies = [bytes_of(&good), &bytes_of(&good)[..20], bytes_of(&other)];
        let decoded = replies.map(|bytes| inbox.receive_mount_reply(bytes, Now::read()).is_some());
        assert_eq!(decoded, [true, false, false]);
        assert_eq!(inbox.losses.take_new(), changes(2));
    }
}
