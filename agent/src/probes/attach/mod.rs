//! Which program goes on which tracepoint or kernel function, with a file for each feature.

pub mod calls;
pub mod children;
pub mod hooks;
pub mod nfs;
pub mod readers;
