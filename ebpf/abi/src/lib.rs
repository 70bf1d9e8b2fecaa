//! The types that the eBPF probes and the agent share: the settings that the agent passes in, and
//! the records that the probes send back.
//!
//! Both sides read these structs as raw bytes. So each is `repr(C)` and derives `Pod`, which
//! refuses implicit padding.
//!
//! Times in these structs are `CLOCK_MONOTONIC` nanoseconds, which the agent turns into [`Monotonic`]
//! as it decodes them. A *global* pid or thread id is the one in the initial pid namespace.
//! The *home* namespace is the mount namespace whose table the agent keeps.

#![no_std]

// What every kind of probe may use.
mod fields;
mod file_calls;
mod mounts;
mod ring;
mod settings;
mod syscall;
mod task;
mod time;

// The kinds of probe that have records or maps of their own.
mod blocked;
mod calls;
mod errors;
mod fuse;
mod helpers;
mod nfs;
mod steps;
mod table_cost;

pub use self::{
    blocked::*, calls::*, errors::*, fields::*, file_calls::*, fuse::*, helpers::*, mounts::*,
    nfs::*, ring::*, settings::*, steps::*, syscall::*, table_cost::*, task::*, time::*,
};
