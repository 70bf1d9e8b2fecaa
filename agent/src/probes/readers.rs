//! The probe that counts who reads lists of mounts. It slows every read a little, so it runs
//! only on demand.

use std::sync::Arc;

use aya::programs::raw_trace_point::RawTracePointLink;
use mountscope_abi::{Family, Reader};

use super::{ProbeError, Probes, programs::failed_on, require, tasks::Processes};
use crate::event::Process;

/// The probe is attached for as long as any of these lasts.
pub type CountingReaders = Arc<RawTracePointLink>;

impl Probes {
    pub fn count_readers(&mut self) -> Result<CountingReaders, ProbeError> {
        if let Some(counting) = self.counting_readers.upgrade() {
            return Ok(counting);
        }
        require(&self.settings.offsets, Family::Readers)?;
        let program = self.raw_program("count_readers")?;
        let link = Arc::new(
            program
                .attach("sys_enter")
                .and_then(|link| program.take_link(link))
                .map_err(failed_on("sys_enter"))?,
        );
        self.counting_readers = Arc::downgrade(&link);
        Ok(link)
    }

    /// Each process with its number of reads, over all the time that the probe was attached.
    pub fn readers(&mut self) -> Vec<(Arc<Process>, u64)> {
        self.entries::<u32, Reader>("READERS")
            .into_iter()
            .map(|(_, reader)| (self.tasks.process(&reader.task), reader.reads))
            .collect()
    }
}
