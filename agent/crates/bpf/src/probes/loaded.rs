//! The loaded probes, and what they do for every kind: they hand over records, and count those that are lost.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Weak},
};

use aya::{
    maps::{MapData, RingBuf},
    programs::raw_trace_point::RawTracePointLink,
};
use mountscope_sys::{btf::Btf, clock::Now};

use super::{
    Losses, MountState, ProbeError, ProbeOptions, Record,
    calls::DroppedCounts,
    inbox::Inbox,
    shared::{
        attachment::{self, Attachment},
        object::Object,
        ring::Ring,
    },
    table_cost::SharedLinks,
};

/// The maps that no program of the symptoms uses.
const TRACING_MAPS: &[&str] = &[
    "BIRTHS",
    "CHANGE_HANDLER",
    "DROPPED_CALLS",
    "ERROR_HANDLER",
    "EXITED",
    "IN_FLIGHT",
    "LATENCIES",
    "RATE_BUCKETS",
    "READERS",
    "RPCS",
    "RUNNING",
    "SAVED_ARGUMENTS",
    "SERVERS",
    "TIMED",
    "TOOLS",
    "WATCHED",
];

/// Each kind of probe adds its own methods to this, in its own folder.
pub struct Probes {
    /// This comes first, so that it is dropped before the attachments. It has the kernel detach them in the
    /// background.
    pub(super) object: Object,
    ring: Ring,
    /// A second, small ring, in which the programs that the agent runs itself leave their answers.
    pub(super) replies: RingBuf<MapData>,
    pub(super) inbox: Inbox,
    pub(super) dropped_counts: DroppedCounts,
    /// The probes on the functions of calls. Each time that the kernel skips one, a call is lost.
    pub(super) on_calls: Vec<Attachment>,
    /// The other probes on functions that stay attached until the end.
    pub(super) attachments: Vec<Attachment>,
    pub(super) table_cost: SharedLinks,
    /// See [`Self::link_to_sys_enter`].
    at_sys_enter: Weak<RawTracePointLink>,
}

impl Probes {
    /// Creates the maps, and runs one program to prove that this is allowed. Attaches nothing.
    pub fn load(options: ProbeOptions, btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let mut object = Object::load(options, btf)?;
        let counters = object.shared_array("COUNTERS")?;
        let mut probes = Self {
            ring: Ring::open(&mut object, options.ring_bytes as usize)?,
            replies: object.take_map("REPLIES")?,
            inbox: Inbox::new(object.tasks()?, counters),
            dropped_counts: DroppedCounts::new(object.shared_array("COUNTERS")?),
            on_calls: Vec::new(),
            attachments: Vec::new(),
            table_cost: SharedLinks::default(),
            at_sys_enter: Weak::new(),
            object,
        };
        probes.object.run("greet", &[])?;
        probes.object.flush_log();
        Ok(probes)
    }

    /// For a command that traces no calls. It may have few descriptors to spare, and each map takes one.
    pub fn give_up_tracing(&mut self) {
        self.object.close_maps(TRACING_MAPS);
    }

    /// Without fentry, `errors` and `steps` share one program on the entry of every syscall. It stays attached while
    /// either holds this.
    pub(super) fn link_to_sys_enter(&mut self) -> Result<Arc<RawTracePointLink>, ProbeError> {
        if let Some(link) = self.at_sys_enter.upgrade() {
            return Ok(link);
        }
        let link = Arc::new(self.object.link_raw("file_call_at_sys_enter", "sys_enter")?);
        self.at_sys_enter = Arc::downgrade(&link);
        Ok(link)
    }

    /// The descriptor to poll for records. It wakes its poller only as [`Self::wake_at`] has asked.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// The size of the ring.
    pub fn ring_bytes(&self) -> usize {
        self.ring.capacity()
    }

    /// Asks for one wake-up, from the first probe that sends a record while `bytes` or more are
    /// already waiting in the ring. With zero, that is the very next record.
    pub fn wake_at(&mut self, bytes: usize) {
        self.ring.wake_at(bytes);
    }

    /// Asks for one wake-up at the next urgent record, however few bytes are waiting, or withdraws that.
    pub fn wake_if_urgent(&mut self, is_wanted: bool) {
        self.ring.wake_if_urgent(is_wanted);
    }

    /// Says whether the records of routine work are to wake the agent as others do. At first they are not.
    pub fn wake_for_routine(&mut self, is_wanted: bool) {
        self.ring.wake_for_routine(is_wanted);
    }

    /// How many records have told of a change about which the kernel must be asked while it lasts.
    pub fn urgent_records(&self) -> u64 {
        self.ring.urgent_records()
    }

    /// The position in the ring after every record that a probe has begun to write.
    pub fn written(&self) -> usize {
        self.ring.written()
    }

    /// The position in the ring after every record that the agent has taken.
    pub fn read(&self) -> usize {
        self.ring.read()
    }

    /// Whether every record before `position`, which came from [`Self::written`], has been taken.
    pub fn has_read(&self, position: usize) -> bool {
        self.ring.has_read(position)
    }

    /// Takes the records that were begun before this call, in order. It stops early at one that a
    /// probe on another CPU is still writing, and [`Self::has_read`] tells whether it did.
    pub fn take_records(&mut self, now: Now) -> Vec<Record> {
        self.object.flush_log();
        self.ring.drain(|bytes| self.inbox.receive(bytes, now));
        let records = self.inbox.take_records();
        if !records.is_empty() {
            self.inbox.losses.note_record();
        }
        records
    }

    /// Returns records that were taken and not dealt with. They come first in the next batch.
    pub fn put_back(&mut self, records: Vec<Record>) {
        self.inbox.put_back(records);
    }

    /// All that was lost since the probes were loaded.
    pub fn losses(&self) -> Losses {
        self.inbox.losses.total()
    }

    /// What was lost since this method was last called.
    pub fn take_losses(&mut self, is_for_query: bool) -> Losses {
        self.inbox.losses.check_skipped_calls(is_for_query, || attachment::misses(&self.on_calls));
        self.inbox.losses.take_new()
    }

    /// Runs a program that replies with the record of one mount, if it finds that mount.
    pub(super) fn ask_about_mount(
        &mut self,
        program: &'static str,
        argument: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.object.run(program, &[argument])?;
        Ok(self.replies.next().and_then(|bytes| self.inbox.receive_mount_reply(&bytes, now)))
    }
}
