//! What the probes know of calls that are under way, and the sums that they keep in the kernel.

use std::sync::Arc;

use foldhash::HashSet;
use mountscope_bpf::probes::{Probes, table_cost::CountingReaders};
use mountscope_model::{
    answers::{Counters, MountGroup, NfsLatency, Position, Reader},
    errors::one_line,
    event::{Process, Text, Time},
    table::{Dev, Table},
};
use mountscope_sys::clock::Now;

use super::{Fields, Handle};
use crate::set_up::SetUps;

/// The traced calls. [`Handle::calls`] gives them.
pub struct Calls<'a>(pub(super) &'a Handle);

impl Calls<'_> {
    /// Whether some process is inside an unmount of `target`. Its mount may have left the table long
    /// before, while its filesystem is still being flushed.
    pub fn is_being_unmounted(&self, target: &Text) -> bool {
        self.0.lock().tracer.is_being_unmounted(target)
    }

    /// The pids of the descendants of this process that are in a mount call or have sums as readers.
    pub fn descendant_pids(&self) -> HashSet<Option<u32>> {
        let tracer = &mut self.0.lock().tracer;
        let callers = tracer.calls_in_flight().into_iter().map(|call| call.process);
        let readers = tracer.probes.as_mut().map(Probes::readers).unwrap_or_default();
        let processes = callers.chain(readers.into_iter().map(|(process, _)| process));
        processes.filter(|process| process.is_descendant).map(|process| process.pid).collect()
    }

    /// Looks at the steps of volumes and at the mounts that keep failing, beside the table as it was last known.
    pub fn set_ups<T>(&self, look: impl FnOnce(&SetUps, &Table) -> T) -> T {
        let engine = self.0.lock();
        look(&engine.detectors.set_ups, engine.keeper.table())
    }

    /// Takes in the tools and the walks that are under way now, without waiting for the next regular check.
    pub fn measure_now(&self) {
        self.0.lock_after_iteration().check_optional_probes(Now::read());
    }

    /// Forgets the failed mounts on a target whose pod has gone.
    pub fn forget_failures_on(&self, target: &Text) {
        self.0.lock().detectors.set_ups.failures.end(target);
    }

    /// Who has frozen a filesystem that is frozen now, if the probes saw that.
    pub fn freezer_of(&self, dev: Dev) -> Option<Arc<Process>> {
        self.0.lock().tracer.probes.as_mut()?.freezer_of(dev)
    }

    /// When the mount namespace that now has this number was created, if the probes saw that.
    pub fn birth_of(&self, mnt_ns: u32) -> Option<Time> {
        let born = self.0.lock().tracer.probes.as_ref()?.birth_of(mnt_ns)?;
        Some(Now::read().wall_time_of(born).into())
    }

    /// The sums that the probes keep in the kernel.
    pub async fn counters(&self) -> Counters {
        self.0
            .when_current(Fields::Known, |engine, Position { seq, .. }| {
                let Some(probes) = &mut engine.tracer.probes else {
                    return Counters { seq, ..Counters::default() };
                };
                let nfs = probes.nfs_latencies().into_iter().map(|(server, procedure, latency)| {
                    NfsLatency {
                        server: server.ip().to_string(),
                        port: server.port(),
                        procedure,
                        total_us: latency.total_ns / 1000,
                        buckets: latency.buckets.to_vec(),
                    }
                });
                let readers = probes.readers().into_iter();
                let readers = readers.map(|(process, sums)| Reader {
                    process: Process::clone(&process),
                    reads: sums.reads,
                    read_ns: sums.read_ns,
                    copies: sums.copies,
                    copy_ns: sums.copy_ns,
                });
                let groups = Some(MountGroup::largest_in(engine.keeper.table()));
                Counters { seq, nfs: nfs.collect(), readers: readers.collect(), groups }
            })
            .await
    }

    /// Times reads of mountinfo and copies of namespaces, while the result is held. A failure is logged.
    pub fn count_readers(&self) -> Option<CountingReaders> {
        let counting = self.0.lock().tracer.probes.as_mut()?.count_readers();
        counting.inspect_err(|error| tracing::warn!("{}", one_line(error))).ok()
    }
}
