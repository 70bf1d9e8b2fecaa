//! Runs several guests, as many at a time as this machine has cores, each with a log of its own.

use std::{
    fs::{self, File},
    panic::resume_unwind,
    path::PathBuf,
    sync::Mutex,
    thread,
    time::Instant,
};

use anyhow::{Context, Result};

use super::{job::Job, kernel::Kernel, qemu::Machine};

pub struct Guest {
    /// What the guest is called in messages.
    pub name: String,
    pub kernel: Kernel,
    pub machine: Machine,
    pub job: Job,
    pub log: PathBuf,
}

pub struct Outcome {
    pub name: String,
    pub has_passed: bool,
    /// All that the guest printed.
    pub output: String,
}

/// Installs and downloads what the guests need. Two threads or processes must not install at once.
pub fn prepare(guests: &[Guest]) -> Result<()> {
    guests.iter().try_for_each(|guest| super::prepare(guest.kernel).map(drop))
}

/// Starts the guests in the order given, and returns their outcomes in that order.
pub fn run(guests: &[Guest]) -> Result<Vec<Outcome>> {
    prepare(guests)?;
    let queue = Mutex::new(guests.iter().enumerate());
    let next = || queue.lock().ok()?.next();
    let work = || -> Vec<_> {
        std::iter::from_fn(next).map(|(position, guest)| (position, run_one(guest))).collect()
    };
    let cores = thread::available_parallelism()?.get();
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    });
    outcomes.sort_by_key(|(position, _)| *position);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

fn run_one(guest: &Guest) -> Result<Outcome> {
    let started = Instant::now();
    let log = File::create(&guest.log)?;
    let code = super::boot(guest.kernel, &guest.machine, &guest.job, [&mut &log, &mut &log])
        .with_context(|| format!("cannot run {}", guest.name))?;
    eprintln!("{} ended with code {code} after {} s", guest.name, started.elapsed().as_secs());
    let output = String::from_utf8_lossy(&fs::read(&guest.log)?).into_owned();
    Ok(Outcome { name: guest.name.clone(), has_passed: code == 0, output })
}
