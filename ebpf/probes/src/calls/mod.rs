//! Traces the syscalls that mount, unmount or change a mount.
//!
//! There are two sets of programs, of which the agent attaches one: `by_functions` where the host allows
//! it, and otherwise `by_tracepoints`. Both leave the work to `tracking`, which uses the other files.
//!
//! These programs also do some work for `helpers` and `sightings`, so that the exit of a syscall runs only
//! one program.

mod arguments;
mod bases;
mod binds;
mod by_functions;
mod by_tracepoints;
mod namespaces;
mod rate_limit;
mod routine;
mod tracking;
