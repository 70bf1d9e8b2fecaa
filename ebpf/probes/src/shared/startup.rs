//! The first program that the agent runs, before it attaches any other.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::debug;

use super::task;

/// The agent runs this at its start, to prove that it can run programs and receive their log. It also
/// tells the probes which pid namespace the agent is in.
#[raw_tracepoint]
fn greet(ctx: RawTracePointContext) -> i32 {
    task::note_agents_pid_level();
    debug!(&ctx, "the probes are running");
    0
}
