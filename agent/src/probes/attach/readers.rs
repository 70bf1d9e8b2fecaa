//! Attaches the probe that counts who reads /proc/mounts and mountinfo. It slows every read on the
//! host a little, so it is attached only while somebody wants the counts.

use std::sync::{Arc, Weak};

use aya::programs::raw_trace_point::RawTracePointLink;
use mountscope_abi::Family;

use crate::probes::{error::ProbeError, object::Object};

/// The probe stays attached until the last of these guards is dropped.
pub type CountingReaders = Arc<RawTracePointLink>;

/// Lets all who want the counts share one attachment, so that no read is counted twice.
#[derive(Default)]
pub struct ReaderProbe(Weak<RawTracePointLink>);

impl ReaderProbe {
    pub fn attach(&mut self, object: &mut Object) -> Result<CountingReaders, ProbeError> {
        if let Some(counting) = self.0.upgrade() {
            return Ok(counting);
        }
        object.require(Family::Readers)?;
        let link = Arc::new(object.link_raw("count_readers", "sys_enter")?);
        self.0 = Arc::downgrade(&link);
        Ok(link)
    }
}
