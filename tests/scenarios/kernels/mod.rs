//! What only the guests' older kernels can show: the `hooks` source and the fentry probes.

mod failing_source;
mod fentry;
mod hooks;
