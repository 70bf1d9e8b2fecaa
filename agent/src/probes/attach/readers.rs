//! Attaches the probes that time reads of /proc/mounts and mountinfo, and copies of namespaces. They
//! slow every syscall on the host a little, so they are attached only while somebody wants the sums.

use std::sync::{Arc, Weak};

use aya::programs::raw_trace_point::RawTracePointLink;
use mountscope_abi::{Family, Timed};

use crate::probes::{error::ProbeError, object::Object};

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
pub struct ReaderProbe(Weak<Vec<RawTracePointLink>>);

impl ReaderProbe {
    pub fn attach(&mut self, object: &mut Object) -> Result<CountingReaders, ProbeError> {
        if let Some(counting) = self.0.upgrade() {
            return Ok(counting);
        }
        object.require(Family::Readers)?;
        // A timing that an earlier attachment began would otherwise be ended now.
        for (thread, _) in object.entries::<u32, Timed>("TIMED") {
            object.remove::<u32, Timed>("TIMED", thread);
        }
        let links =
            PROGRAMS.iter().map(|(program, tracepoint)| object.link_raw(program, tracepoint));
        let links = Arc::new(links.collect::<Result<Vec<_>, _>>()?);
        self.0 = Arc::downgrade(&links);
        Ok(links)
    }
}
