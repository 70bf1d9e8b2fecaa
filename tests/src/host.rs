//! What the kernel under test can do.

use std::{env, fs};

/// Whether the tests run in a virtual machine that `cargo xtask vm` started.
pub fn is_guest() -> bool {
    env::var_os("SCENARIOS_IN_GUEST").is_some()
}

pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers: Vec<u32> = release
        .split(|character: char| !character.is_ascii_digit())
        .take(2)
        .map(|number| number.parse().unwrap())
        .collect();
    (numbers[0], numbers[1]) >= (major, minor)
}

/// The table source that needs no re-reading on this kernel.
pub fn event_source() -> &'static str {
    if kernel_is_at_least(6, 15) { "fanotify" } else { "hooks" }
}

/// The ways of tracing calls from their own functions that a guest's kernel has, the best first.
pub fn function_sources() -> &'static [&'static str] {
    if env::consts::ARCH == "aarch64" && !kernel_is_at_least(6, 4) {
        &["kprobe"]
    } else {
        &["fentry", "kprobe"]
    }
}

/// How many rounds a long test makes: fewer under emulation, unless `SCENARIO_ROUNDS` says.
pub fn rounds(native: usize, emulated: usize) -> usize {
    env::var("SCENARIO_ROUNDS")
        .map_or(if is_guest() { emulated } else { native }, |rounds| rounds.parse().unwrap())
}

/// The seed of the random scenarios, which `SCENARIO_SEED` can change.
pub fn seed() -> u64 {
    env::var("SCENARIO_SEED").map_or(1, |seed| seed.parse().unwrap())
}

/// Returns `possible`, and if it is false, says that the test is skipped and what it `needs`. Use
/// it as `if !can_run(...) { return; }`. In CI, a test that cannot run fails instead.
#[track_caller]
pub fn can_run(possible: bool, needs: &str) -> bool {
    if !possible {
        assert!(env::var_os("CI").is_none(), "this test needs {needs}");
        // Not eprintln, whose output the test runner hides.
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped: this test needs {needs}\n").as_bytes(),
        );
    }
    possible
}
