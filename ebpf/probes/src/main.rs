//! The eBPF programs. They only observe: none changes what the kernel does.
//!
//! Each kind of probe has a folder here, and one of the same name in the agent's `bpf` crate, which says
//! where each program is attached. Some are attached nowhere: the agent runs those itself, to ask a
//! question or to change the probes' state.

#![no_std]
#![no_main]
#![feature(core_intrinsics, macro_metavar_expr_concat)]
#![expect(internal_features, reason = "the BPF target has atomic addition only as an intrinsic")]

mod shared;

// The kinds of probe.
mod blocked;
mod calls;
mod descendants;
mod errors;
mod fuse;
mod fuse_servers;
mod helpers;
mod hooks;
mod memory;
mod nfs;
mod sightings;
mod steps;
mod table_cost;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic does not load.
    loop {}
}
