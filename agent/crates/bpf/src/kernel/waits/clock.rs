//! Tells from the scheduler's records for how long a thread has been asleep, so that one look is enough.

use std::time::Duration;

use crate::kernel::{
    layout::{Layouts, Sleeps},
    reading::{Address, Reading},
};

/// The scheduler's clock, which all CPUs share, as ours has last read it.
pub fn now(layouts: &Layouts, reading: &mut Reading<'_>) -> Option<u64> {
    let clocks = layouts.clocks.get()?;
    let own = reading.own_task()?;
    let cpu = reading.follow(own, &[clocks.queue, clocks.cpu]);
    Some(reading.long(cpu.plus(clocks.clock)))
}

/// The time at which a thread has last run is on a clock of its CPU, which leaves out interrupts and stolen time.
/// The result can therefore be a little too short.
pub fn asleep_for(
    task: Address,
    now: u64,
    layouts: &Layouts,
    sleeps: &Sleeps,
    reading: &mut Reading<'_>,
) -> Option<Duration> {
    let clocks = layouts.clocks.get()?;
    let cpu = reading.follow(task, &[clocks.queue, clocks.cpu]);
    let words = reading.all([
        cpu.plus(clocks.clock),
        cpu.plus(clocks.task_clock),
        task.plus(sleeps.last_ran),
    ]);
    // An idle CPU does not keep its clocks up to date.
    let age = words[1].saturating_sub(words[2]).saturating_add(now.saturating_sub(words[0]));
    // That is wrong for a sleeper that has been moved to another CPU, but it did run after it last got one.
    let arrived = sleeps.arrived.map_or(0, |member| reading.long(task.plus(member)));
    (words[2] != 0).then(|| Duration::from_nanos(age.min(now.saturating_sub(arrived))))
}
