//! The probes that count and time FUSE requests. They are attached once there is a FUSE filesystem, since the
//! tracepoints may be in a module until then.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{HashMap as KernelMap, MapData};
use mountscope_abi::{FuseCounts, FuseState};
use mountscope_model::table::Dev;
use mountscope_sys::{
    bpf::{self, Plain},
    mapped_memory::Words,
};

use super::{ProbeError, Probes};
use crate::kernel::{Counts, Kernel};

pub struct FuseCounter {
    /// The programs for the end of a request, and for its start.
    programs: [OwnedFd; 2],
    state: Words,
    counts: KernelMap<MapData, u32, Plain<FuseCounts>>,
    /// Once attaching has been tried. It is empty on a kernel without the tracepoints.
    links: Option<Vec<OwnedFd>>,
}

impl Probes {
    pub fn fuse_counter(&mut self) -> Result<FuseCounter, ProbeError> {
        let object = &mut self.object;
        Ok(FuseCounter {
            programs: [object.program("fuse_request_end")?, object.program("fuse_request_send")?],
            state: object.shared_array("FUSE_STATE")?,
            counts: object.take_map("FUSE_COUNTS")?,
            links: None,
        })
    }
}

impl FuseCounter {
    /// Says whether this kernel's requests are counted. Call it only once a FUSE filesystem is mounted.
    pub fn attach(&mut self, kernel: &Kernel) -> bool {
        let attach = || {
            let slots = [
                FuseState::RequestOwner,
                FuseState::OwnerConnection,
                FuseState::ConnectionDev,
                FuseState::RequestHeader,
                FuseState::ReplyHeader,
            ];
            for (slot, offset) in slots.into_iter().zip(kernel.fuse_request_offsets()?) {
                self.state.set(slot as usize, offset);
            }
            let hooks = self.programs.iter().zip([c"fuse_request_end", c"fuse_request_send"]);
            hooks
                .map(|(program, hook)| bpf::attach_raw(program.as_fd(), hook).ok())
                .collect::<Option<_>>()
        };
        if self.links.is_none() {
            self.links = Some(attach().unwrap_or_default());
        }
        self.links.as_ref().is_some_and(|links| !links.is_empty())
    }

    /// Whether any request has ended since this was last asked.
    pub fn take_news(&mut self) -> bool {
        let has_news = self.state.get(FuseState::HasNews as usize) != 0;
        self.state.set(FuseState::HasNews as usize, 0);
        has_news
    }

    /// A filesystem goes on from the counts of the one that had its number before.
    pub fn counts(&self, dev: Dev) -> Counts {
        let counts = self.counts.get(&dev.to_kernel(), 0).map(|Plain(counts)| counts);
        let FuseCounts { completed, operations, nanoseconds, bytes } = counts.unwrap_or_default();
        Counts { completed, operations, bytes, time: std::time::Duration::from_nanos(nanoseconds) }
    }
}
