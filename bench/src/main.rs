//! Measures the daemon and the programs that it is compared with, its *peers*: mountsnoop and
//! util-linux. They take turns within one run, and most figures are CPU time.
//!
//! A missed target is printed as missed. A wrong result, such as an inexact table, is a failure.

mod answers;
mod client;
mod cpu;
mod load;
mod measures;
mod observer;
mod report;

use std::{fs, thread};

use clap::{Parser, ValueEnum};
use mountscope_tests::Sandbox;

#[derive(Clone, Copy, ValueEnum)]
enum Measure {
    /// One thread binds and unmounts as fast as it can
    Churn,
    /// 100 and 1,000 calls a second
    Rates,
    /// runc starts containers, and runs programs in one
    Runc,
    /// Sixteen threads bind and unmount as fast as they can
    Threads,
    /// A syscall that has nothing to do with mounts
    Syscall,
    /// 1,000 changes a second, beside few and many mounts
    Paced,
    /// `check` and `refs`
    Queries,
    /// The executor, beside spawning mount and umount
    Executor,
    /// The CSI plugin, beside spawning mount and umount for NFS; this needs --kernel
    Csi,
    /// Resident memory with every feature on
    FullMemory,
    /// `doctor` on a large node
    Doctor,
    /// The kubectl plugin with 1,000 simulated nodes
    Cluster,
    /// Keeping the findings current on a large node
    LargeNode,
    /// The same beside many hung mounts and failed disks
    SickNode,
    /// Ten minutes of a compiler, a database and containers that start and stop, which must raise nothing
    Quiet,
    /// CPU beside 1,000 volumes, with 2,000 and 10,000 idle threads
    IdleThreads,
    /// What counting errors costs a cached read, and the unpacking of a source tree
    FileCalls,
    /// The latency that `volumes` gives, beside fio's
    Latency,
    /// What timing a recursive chown costs it
    Walks,
    /// How much of a pod's start the steps of its volume explain
    Starts,
    /// CPU beside 100 disks on the device mapper; this needs --kernel
    IdleDisks,
    /// How soon `--auto-fix rebind` has a container working again
    AutoFix,
    /// Resident memory, up to 90,000 mounts
    Memory,
    /// CPU while nothing happens
    Idle,
    /// The slowest answers beside 16,383 mounts on one path
    Stack,
    /// The slowest answers while mount namespaces come and go
    Containers,
    /// The log and the executor while a plain user makes failing calls
    Flood,
    /// How much of a container's slow start beside 10,000 mounts `profile` explains
    TableCost,
    /// How long the daemon takes to exit
    Exit,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// [default: all]
    measures: Vec<Measure>,
    /// How many times each program is measured; the median is reported
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

fn main() {
    let Arguments { measures, rounds } = Arguments::parse();
    println!("{}", machine());
    for measure in if measures.is_empty() { Measure::value_variants() } else { &measures } {
        let run = match measure {
            Measure::Churn => measures::churn::one_thread,
            Measure::Rates => measures::rates::run,
            Measure::Runc => measures::runc::run,
            Measure::Exit => measures::exit::run,
            Measure::Threads => measures::churn::many_threads,
            Measure::Syscall => measures::syscall::run,
            Measure::Paced => measures::paced::run,
            Measure::Queries => measures::queries::run,
            Measure::Executor => measures::executor::run,
            Measure::Csi => measures::csi::cost,
            Measure::FullMemory => measures::footprint::with_every_feature,
            Measure::Doctor => measures::doctor::run,
            Measure::Cluster => measures::cluster::run,
            Measure::LargeNode => measures::findings::large_node,
            Measure::SickNode => measures::findings::sick_node,
            Measure::Quiet => measures::findings::quiet,
            Measure::IdleThreads => measures::symptoms::idle_threads,
            Measure::FileCalls => measures::symptoms::file_calls,
            Measure::Latency => measures::symptoms::latency,
            Measure::Walks => measures::causes::walks,
            Measure::Starts => measures::causes::starts,
            Measure::IdleDisks => measures::causes::idle_disks,
            Measure::AutoFix => measures::fix::run,
            Measure::Memory => measures::footprint::memory,
            Measure::Idle => measures::footprint::idle,
            Measure::Stack => measures::abuse::stack,
            Measure::Containers => measures::abuse::containers,
            Measure::Flood => measures::flood::run,
            Measure::TableCost => measures::table_cost::run,
        };
        run(&Sandbox::enter(), rounds.into());
    }
}

fn machine() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name\t: "));
    format!(
        "Linux {}, {} CPUs, {}",
        fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim(),
        thread::available_parallelism().unwrap(),
        model.unwrap_or("of an unknown model")
    )
}
