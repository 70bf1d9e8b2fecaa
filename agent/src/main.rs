//! mountscope: what is mounted, who mounts it, how long that takes, and why a mount is stuck.
//!
//! This crate is the command line: it parses arguments, asks a daemon or the crates in `crates/`, and prints
//! for people. It must not decide anything about a mount itself.

mod cli;

fn main() -> std::process::ExitCode {
    mountscope_sys::panics::end_the_process();
    mountscope_sys::keep_to_built_in_resolvers();
    mountscope_sys::keep_to_one_heap();
    cli::main()
}
