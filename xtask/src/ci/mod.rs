//! `cargo xtask ci`: runs CI's guests, and meanwhile the checks that need no kernel.

mod failure;

use std::{
    cmp::Reverse,
    env,
    fs::{self, File},
    panic::resume_unwind,
    path::Path,
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};

use crate::{
    architecture::Architecture,
    shell::{self, Profile},
    test,
    vm::{
        batch::{self, Guest, Outcome},
        catalog::Catalog,
        job::Job,
        qemu::Machine,
    },
};

/// Each is the arguments of a `cargo xtask` command.
const CHECKS: &[&[&str]] =
    &[&["docs", "--check"], &["lint"], &["manifests", "--check"], &["ebpf", "--check"]];
/// About three times what the longest guest takes.
const GUEST_TIMEOUT_SECONDS: u32 = 1200;

#[derive(clap::Args)]
pub struct Options {
    /// Print which scenarios each guest would run, and run nothing
    #[arg(long)]
    list: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let logs = shell::checkout().join("target/ci");
    let architecture = Architecture::of_this_machine()?;
    let built = test::build_scenarios(architecture, Profile::Dev)?.copy_to(&logs)?;
    let mut declared = Catalog::of(&built, architecture)?.ci_guests()?;
    // The longest go first, so that the short ones fill the time until they end.
    declared.sort_by_key(|guest| Reverse(guest.scenarios.len()));

    let mut with_one_cpu = Vec::new();
    let mut with_more_cpus = Vec::new();
    for guest in declared {
        let name = format!("vm {} --cpus {}", guest.kernel.name, guest.cpus);
        if options.list {
            println!("{name}\n  {}", guest.scenarios.join("\n  "));
        }
        let group = if guest.cpus == 1 { &mut with_one_cpu } else { &mut with_more_cpus };
        group.push(Guest {
            name,
            kernel: guest.kernel,
            machine: Machine::emulated(guest.cpus, GUEST_TIMEOUT_SECONDS),
            job: Job::scenarios(&built, &guest.scenarios),
            log: logs.join(format!("{}-cpus-{}.log", guest.kernel.name, guest.cpus)),
        });
    }
    if options.list {
        return Ok(());
    }

    // The checks may install packages too, so they start only after this.
    batch::prepare(&with_more_cpus)?;
    batch::prepare(&with_one_cpu)?;
    let (guests, checks) = thread::scope(|scope| {
        let checks = scope.spawn(|| -> Result<Vec<Outcome>> {
            CHECKS.iter().map(|arguments| check(arguments, &logs)).collect()
        });
        // A guest with several CPUs would slow a neighbour whose scenarios measure time.
        let guests = [with_more_cpus, with_one_cpu].map(|group| batch::run(&group));
        (guests, checks.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    let mut outcomes = Vec::new();
    for group in guests.into_iter().chain([checks]) {
        outcomes.extend(group.unwrap_or_else(|error| {
            let name = error.to_string();
            vec![Outcome { name, has_passed: false, output: format!("{error:#}") }]
        }));
    }
    report(&outcomes)
}

/// Runs a check at idle priority, so that it gets a CPU only while a guest waits.
fn check(arguments: &[&str], logs: &Path) -> Result<Outcome> {
    let name = arguments.join(" ");
    let path = logs.join(format!("{}.log", arguments.concat()));
    let log = File::create(&path)?;
    let status = Command::new("chrt")
        .args(["--idle", "0"])
        .arg(env::current_exe()?)
        .args(arguments)
        .env("CARGO_TERM_QUIET", "true")
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()
        .context("cannot start chrt")?;
    let output = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    Ok(Outcome { name, has_passed: status.success(), output })
}

/// Prints every log, and then the failures again, because CI may keep only the end of the output.
fn report(outcomes: &[Outcome]) -> Result<()> {
    for Outcome { name, output, .. } in outcomes {
        println!("==== {name}\n{output}");
    }
    let mut failures = Vec::new();
    for Outcome { name, output, .. } in outcomes.iter().filter(|outcome| !outcome.has_passed) {
        println!("==== FAILED: {name}\n{}\n", failure::excerpt(output));
        failures.push(format!("  {name}"));
        failures.extend(failure::scenarios(output).map(|scenario| format!("    {scenario}")));
    }
    ensure!(failures.is_empty(), "these have failed:\n{}", failures.join("\n"));
    Ok(())
}
