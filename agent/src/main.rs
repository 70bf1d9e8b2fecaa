//! mountscope: what is mounted, who mounts it, how long that takes, and why a mount is stuck.

mod answers;
mod api;
mod cli;
mod csi;
mod daemon;
mod detect;
mod doctor;
mod engine;
mod errors;
mod event;
mod executor;
mod features;
mod health;
mod inspect;
mod keeper;
mod kernel;
mod kubernetes;
mod metrics;
mod options;
mod panics;
mod probes;
mod profile;
mod publisher;
mod secrets;
mod services;
mod sinks;
mod sources;
mod sys;
mod table;
#[cfg(test)]
mod testing;
mod tracer;
mod units;
mod vitals;
mod worker;
mod workload;

fn main() -> std::process::ExitCode {
    panics::end_the_process();
    sys::keep_to_built_in_resolvers();
    sys::keep_to_one_heap();
    cli::main()
}
