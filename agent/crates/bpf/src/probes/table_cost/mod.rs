//! The probes that time reads of /proc/mounts and mountinfo, and copies of namespaces. They
//! slow every syscall on the host a little, so they are attached only while somebody wants the sums.

use std::sync::{Arc, Weak};

use aya::programs::raw_trace_point::RawTracePointLink;
use mountscope_abi::{Family, Reader, Timed};
use mountscope_model::event::Process;

use super::{ProbeError, Probes, shared::tasks::Processes};

/// Each program with its tracepoint. Those that end a timing come before those that begin one.
const PROGRAMS: [(&str, &str); 5] = [
    ("cost_exit", "sys_exit"),
    ("cost_at_sigchld", "signal_generate"),
    ("cost_at_last_switch", "sched_switch"),
    ("cost_enter", "sys_enter"),
    ("cost_of_leaving", "sched_process_exit"),
];

/// The probes stay attached until the last of these guards is dropped.
pub type CountingReaders = Arc<Vec<RawTracePointLink>>;

/// Lets all who want the counts share one attachment, so that no read is counted twice.
#[derive(Default)]
pub(super) struct SharedLinks(Weak<Vec<RawTracePointLink>>);

impl Probes {
    /// Times reads of mountinfo and copies of namespaces, until the returned guard is dropped.
    pub fn count_readers(&mut self) -> Result<CountingReaders, ProbeError> {
        if let Some(counting) = self.table_cost.0.upgrade() {
            return Ok(counting);
        }
        let object = &mut self.object;
        object.require(Family::TableCost)?;
        // A timing that an earlier attachment began would otherwise be ended now.
        for (thread, _) in object.entries::<u32, Timed>("TIMED") {
            object.remove::<u32, Timed>("TIMED", thread);
        }
        let links =
            PROGRAMS.iter().map(|(program, tracepoint)| object.link_raw(program, tracepoint));
        let links = Arc::new(links.collect::<Result<Vec<_>, _>>()?);
        self.table_cost.0 = Arc::downgrade(&links);
        Ok(links)
    }

    /// Each process that has read /proc/mounts or mountinfo or has copied a namespace. Its sums
    /// add up every period in which [`Self::count_readers`] was in force.
    pub fn readers(&mut self) -> Vec<(Arc<Process>, Reader)> {
        let entries = self.object.entries::<u32, Reader>("READERS").into_iter();
        entries.map(|(_, reader)| (self.inbox.tasks.process(&reader.task), reader)).collect()
    }
}
