//! CPU time, in microseconds, user and system together.

use std::time::Duration;

use mountscope_tests::processes;
use nix::{
    sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    },
    time::{ClockId, clock_getcpuclockid},
    unistd::Pid,
};

fn read(clock: ClockId) -> f64 {
    Duration::from(clock.now().unwrap()).as_secs_f64() * 1e6
}

/// The CPU time of a process, its writers and its living children, in whichever cgroup they are.
pub fn of_family(pid: u32) -> f64 {
    let of = |pid: u32| {
        let time = clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(ClockId::now).ok()?;
        Some(Duration::from(time).as_secs_f64() * 1e6)
    };
    // A child may exit while they are counted, as the drain of a helper's output does.
    of(pid).unwrap()
        + processes::children(pid)
            .into_iter()
            .chain(processes::log_writers(pid))
            .filter_map(of)
            .sum::<f64>()
}

/// As [`of_family`], with the children that it has reaped, which the kernel counts in hundredths of a second.
pub fn of_family_and_reaped(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    of_family(pid) + ticks.map(|ticks| ticks.parse::<f64>().unwrap() * 1e4).sum::<f64>()
}

/// The CPU time of the children that this process has reaped.
pub fn of_reaped() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds() as f64
}

/// The CPU time that this thread spends on `work`.
pub fn spent_on(work: impl FnOnce()) -> f64 {
    let before = read(ClockId::CLOCK_THREAD_CPUTIME_ID);
    work();
    read(ClockId::CLOCK_THREAD_CPUTIME_ID) - before
}
