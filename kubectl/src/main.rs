//! `kubectl mountscope`: asks the agents of a cluster, and joins their answers.
//!
//! It reaches the cluster only by running `kubectl get` and `kubectl exec`, so it knows nothing of logging in. It
//! judges nothing by itself. `agents` finds the agent of each node, `asking` puts a question to many of them, and
//! `workload` finds the nodes of a pod or a claim. Each command has a file or a folder.

mod agents;
mod asking;
mod cluster;
mod doctor;
mod fix;
mod kubectl;
mod namespace;
mod objects;
mod process;
mod suggestions;
mod usage;
mod why;
mod workload;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use mountscope_terminal::output;

use crate::cluster::Cluster;

/// Find, explain and repair broken volumes, on all the nodes of a cluster
#[derive(Parser)]
#[command(version, bin_name = "kubectl mountscope", max_term_width = 100)]
#[command(after_help = "Examples:
  kubectl mountscope doctor                 What is wrong with the cluster's volumes
  kubectl mountscope why pvc/data -n shop   What is wrong with one claim, and why
  kubectl mountscope fix pod/db-0 -n shop   How one pod's volumes can be repaired")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Options of every command")]
    cluster: Cluster,
}

#[derive(Subcommand)]
enum Command {
    /// Find every unhealthy volume in the cluster
    Doctor(doctor::Arguments),
    /// Say whether the volumes of a pod or a claim work, what they rest on, and what holds them
    Why(why::Arguments),
    /// Show each volume's space, operations, latency and errors, the worst first
    Volumes(usage::VolumesArguments),
    /// List the processes that wait for a mount, the longest wait first
    Blocked(usage::BlockedArguments),
    /// Repair the volumes of a pod or a claim; it prints a plan first
    Fix(fix::Arguments),
}

fn main() -> ExitCode {
    let Cli { command, cluster } = Cli::parse();
    output::conclude(match command {
        Command::Doctor(arguments) => doctor::run(arguments, &cluster),
        Command::Why(arguments) => why::run(arguments, &cluster),
        Command::Volumes(arguments) => usage::volumes(arguments, &cluster),
        Command::Blocked(arguments) => usage::blocked(arguments, &cluster),
        Command::Fix(arguments) => fix::run(arguments, &cluster),
    })
}
