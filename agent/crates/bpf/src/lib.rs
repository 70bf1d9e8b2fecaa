//! The agent's side of the eBPF programs. [`probes`] loads and attaches them, and decodes what they report.
//! [`kernel`] uses one of them to read superblocks and mounts in the kernel's memory.
//!
//! This crate reports facts. It must not know the event loop, and must not judge whether anything is wrong.

pub mod kernel;
pub mod probes;
