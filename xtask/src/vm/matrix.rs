//! `cargo xtask matrix`: runs the scenarios that declare `Matrix` in a guest of each kernel, and prints a
//! table for docs/reference/kernels.md.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    batch::{self, Guest, Outcome},
    catalog::Catalog,
    kernel::{KERNELS, Kernel},
    qemu::Machine,
};
use crate::{
    shell::{self, Profile},
    test,
};

#[derive(clap::Args)]
// A guest of the matrix can take more than the hour that others are given.
#[command(mut_arg("timeout", |timeout| timeout.default_value("10800")))]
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
    let mut guests = Vec::new();
    for &kernel in kernels {
        let built = test::build_scenarios(kernel.architecture, Profile::Release)?;
        // Each kernel has its own copies, so that another run of this command leaves its guest alone.
        let built = built.copy_to(&logs.join(kernel.name))?;
        let catalog = Catalog::of(&built, kernel.architecture)?;
        let mut job =
            catalog.job(&built, &catalog.select(kernel, |scenario| scenario.is_in_matrix)?)?;
        let long_run = catalog.select(kernel, |scenario| scenario.is_long_run)?;
        job.begin_with_long_run(&long_run, options.operations);
        guests.push(Guest {
            name: kernel.name.to_owned(),
            kernel,
            machine: options.machine.clone(),
            job,
            log: logs.join(format!("{}.log", kernel.name)),
        });
    }
    let outcomes = batch::run(&guests)?;

    println!(
        "| Kernel | Table | Calls | Random operations | Mounts and unmounts | Scenarios | Result |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut has_passed = true;
    for outcome in &outcomes {
        has_passed &= print_row(outcome);
    }
    ensure!(has_passed, "a kernel has failed: see its log in {}", logs.display());
    Ok(())
}

/// Prints what a guest's log shows, and says whether all went well.
fn print_row(outcome: &Outcome) -> bool {
    let log = &outcome.output;
    let figures = log.lines().find_map(|line| line.split_once("figures: "));
    let figures: Value =
        figures.and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default();
    let passed =
        |line: &str| line.strip_prefix("test result: ")?.split(' ').nth(1)?.parse::<u32>().ok();
    let has_passed = !figures.is_null() && !log.contains("FAILED") && outcome.has_passed;
    let source = |name: &str| figures[name].as_str().unwrap_or("?").to_owned();
    println!(
        "| {} | `{}` | `{}` | {} | {} | {} | {} |",
        outcome.name,
        source("table"),
        source("calls"),
        figures["operations"],
        figures["changes"],
        log.lines().filter_map(passed).sum::<u32>(),
        if has_passed { "passed" } else { "**failed**" },
    );
    has_passed
}
