//! `cargo xtask matrix`: runs the scenarios that depend on the kernel in a guest of each kernel, and
//! prints a table for docs/kernels.md.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    job::Job,
    kernel::{KERNELS, Kernel},
    qemu::Machine,
};
use crate::{
    shell::{self, Profile},
    test,
};

const SUBJECTS: [&str; 6] = [
    "kernels::reach",
    "kernels::narrow_callers",
    "short_lived::while_the_daemon",
    "every_lost_status_is_explained",
    "each_dead_server_is_one_alert",
    "spoilers::",
];
/// The one scenario that is made long. It prints the figures for the table.
const LONG_RUN: &str = "kernels::reach::a_long_run_of_random_operations";

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    kernels: Vec<Kernel>,
    /// How many random operations are made on each kernel
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    operations: u32,
    #[command(flatten)]
    machine: Machine,
}

pub fn run(options: &Options) -> Result<()> {
    let kernels = if options.kernels.is_empty() { KERNELS } else { &options.kernels };
    let logs = shell::checkout().join("target/matrix");
    fs::create_dir_all(&logs)?;
    let mut jobs = Vec::new();
    for kernel in kernels {
        super::prepare(*kernel)?;
        let built = test::build_scenarios(kernel.architecture, Profile::Release)?;
        let built = built.copy_to(&logs.join(kernel.architecture.name()))?;
        let mut job = Job::scenarios(&built, *kernel, &SUBJECTS.map(str::to_owned));
        // A failure here shows in the log, and the other scenarios still run.
        let rounds = options.operations;
        job.prepare_with(&format!("SCENARIO_ROUNDS={rounds} scenarios {LONG_RUN} || true"));
        job.skip(LONG_RUN);
        jobs.push((*kernel, job));
    }
    let queue = Mutex::new(jobs.into_iter());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| -> Result<()> {
        let work = || -> Result<()> {
            while let Some((kernel, job)) = next() {
                let log = File::create(log_of(kernel, &logs))?;
                let code = super::boot(kernel, &options.machine, &job, [&mut &log, &mut &log])?;
                writeln!(&log, "exit code: {code}")?;
                eprintln!("{} is done", kernel.name);
            }
            Ok(())
        };
        let workers: Vec<_> =
            (0..thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;

    println!(
        "| Kernel | Table | Calls | Random operations | Mounts and unmounts | Scenarios | Result |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut has_passed = true;
    for kernel in kernels {
        has_passed &=
            print_row(*kernel, &String::from_utf8_lossy(&fs::read(log_of(*kernel, &logs))?));
    }
    ensure!(has_passed, "a kernel has failed: see its log in {}", logs.display());
    Ok(())
}

fn log_of(kernel: Kernel, logs: &Path) -> PathBuf {
    logs.join(format!("{}.log", kernel.name))
}

/// Prints what a guest's log shows, and says whether all went well.
fn print_row(kernel: Kernel, log: &str) -> bool {
    let figures = log.lines().find_map(|line| line.split_once("figures: "));
    let figures: Value =
        figures.and_then(|(_, it)| serde_json::from_str(it).ok()).unwrap_or_default();
    let passed =
        |line: &str| line.strip_prefix("test result: ")?.split(' ').nth(1)?.parse::<u32>().ok();
    let has_passed =
        !figures.is_null() && !log.contains("FAILED") && log.ends_with("exit code: 0\n");
    let source = |name: &str| figures[name].as_str().unwrap_or("?").to_owned();
    println!(
        "| {} | `{}` | `{}` | {} | {} | {} | {} |",
        kernel.name,
        source("table"),
        source("calls"),
        figures["operations"],
        figures["changes"],
        log.lines().filter_map(passed).sum::<u32>(),
        if has_passed { "passed" } else { "**failed**" },
    );
    has_passed
}
