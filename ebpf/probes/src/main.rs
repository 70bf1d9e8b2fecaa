//! The eBPF programs. They only observe: none changes what the kernel does.
//!
//! `agent/src/probes/attach` says where each one is attached. Some are attached nowhere: the agent
//! runs those itself, to ask a question or to change the probes' state.

#![no_std]
#![no_main]
#![feature(core_intrinsics, macro_metavar_expr_concat)]
#![expect(internal_features, reason = "the BPF target has atomic addition only as an intrinsic")]

mod arguments;
mod bases;
mod binds;
mod call_functions;
mod calls;
mod children;
mod floods;
mod functions;
mod hooks;
mod kernel;
mod loops;
mod memory;
mod mounts;
mod namespaces;
mod nfs;
mod output;
mod sightings;
mod syscall;
mod table_cost;
mod task;
mod tracepoints;
mod tree;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic does not load.
    loop {}
}
