//! `call_stuck`, for the calls that the probes have not seen begin.

use mountscope_engine::{detect::stuck::StuckCall, findings::Draft};
use mountscope_sys::clock::Monotonic;
use mountscope_worker::findings::SleepingCall;

use super::Evidence;

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let Evidence { engine, sleeping_calls, .. } = evidence;
    let home_ns = engine.coverage().home_ns;
    let finding = |(call, since): &(SleepingCall, Monotonic)| {
        let SleepingCall { process, syscall, target, mnt_ns, .. } = call.clone();
        let thread = process.tid.unwrap_or(0);
        let call =
            StuckCall { thread, process: process.into(), syscall, target, mnt_ns, phase: None };
        Draft {
            began: Some(*since),
            seen: Some(sleeping_calls.seen),
            settles_after: engine.stuck_after(),
            is_in_scope: !evidence.is_home_only || mnt_ns == home_ns,
            ..call.finding(sleeping_calls.age_of(*since), home_ns)
        }
    };
    sleeping_calls.calls.iter().map(finding).collect()
}
