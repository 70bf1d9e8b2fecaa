//! What depends on the kernel: the sources of the table and of calls, and what is said where one is off.

mod call_sources;
mod failing_source;
mod hooks;
mod kprobes;
mod narrow_callers;
mod reach;
