//! The probes that trace mount calls, and time their phases.

mod attach;
mod bases;
mod decode;
mod flags;
mod rate_limit;

use mountscope_abi::InFlight;
use mountscope_model::event::CallId;
use mountscope_sys::clock::Monotonic;

pub use self::{
    attach::Describe,
    bases::{Base, PathArgument},
    decode::{CallInFlight, Reconfigured, Returned, TracedCall},
    rate_limit::DroppedCalls,
};
pub(super) use self::{decode::decode, rate_limit::DroppedCounts};
use super::{Functions, ProbeError, Probes, shared::attachment};

impl Probes {
    pub fn attach_tracepoint_calls(&mut self, describe: Describe) -> Result<(), ProbeError> {
        attach::by_tracepoints(&mut self.object, describe)
    }

    pub fn attach_function_calls(
        &mut self,
        functions: &Functions,
        describe: Describe,
    ) -> Result<(), ProbeError> {
        self.on_calls = attach::by_functions(&mut self.object, functions, describe)?;
        self.inbox.losses.ignore_skipped_calls(attachment::misses(&self.on_calls));
        Ok(())
    }

    pub fn attach_phases(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        self.attachments.extend(attach::phases(&mut self.object, functions)?);
        Ok(())
    }

    /// The calls that were left out of floods since this method was last called.
    pub fn take_dropped_calls(&mut self) -> Vec<DroppedCalls> {
        self.dropped_counts.take_new(&mut self.object, &mut self.inbox.tasks)
    }

    pub fn calls_in_flight(&mut self) -> Vec<CallInFlight> {
        let entries = self.object.entries::<u32, InFlight>("IN_FLIGHT").into_iter();
        let tasks = &mut self.inbox.tasks;
        entries
            .filter_map(|(thread, call)| decode::decode_in_flight(thread, &call, tasks))
            .collect()
    }

    pub fn is_in_flight(&self, call: CallId) -> bool {
        let found = self.object.get::<u32, InFlight>("IN_FLIGHT", call.thread);
        found.is_some_and(|found| found.started == call.started.as_nanos())
    }

    /// When a mount namespace was created, if the probes saw that.
    pub fn birth_of(&self, mnt_ns: u32) -> Option<Monotonic> {
        self.object.get("BIRTHS", mnt_ns).map(Monotonic::from_nanos)
    }

    /// Ends a call if its thread is no longer in that syscall. The kernel may have skipped the probe that would have
    /// ended it.
    pub fn forget_if_returned(&mut self, call: CallId) -> Result<(), ProbeError> {
        self.object.run("forget_if_returned", &[call.thread.into(), call.started.as_nanos()])
    }

    /// Ends the call of a thread that was waiting for a teardown, if the thread has since run in
    /// user space or been stopped. The tracepoints would notice only at its next syscall.
    pub fn finish_if_computing(&mut self, call: CallId) -> Result<(), ProbeError> {
        self.object.run("finish_if_computing", &[call.thread.into(), call.started.as_nanos()])
    }
}
