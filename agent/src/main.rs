//! mountscope: what is mounted, who mounts it, how long that takes, and why a mount is stuck.

mod api;
mod cli;
mod daemon;
mod detect;
mod engine;
mod event;
mod executor;
mod inspect;
mod metrics;
mod options;
mod probes;
mod profile;
mod secrets;
mod sinks;
mod sources;
mod sys;
mod table;
#[cfg(test)]
mod testing;
mod units;
mod worker;
mod workload;

fn main() -> std::process::ExitCode {
    sys::keep_to_built_in_resolvers();
    cli::main()
}
