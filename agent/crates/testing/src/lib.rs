//! What the unit tests of several crates share. The product itself must not use this crate.

pub mod cluster;
pub mod streams;

use std::time::Duration;

use mountscope_model::event::Call;
use proptest::test_runner::{Config, RngSeed};

/// Property tests try the same inputs on every run.
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0x6d6f_756e),
        failure_persistence: None,
        ..Config::with_cases(512)
    }
}

/// A call that began at `since_boot` on the monotonic clock.
pub fn call(syscall: &str, target: &str, error: Option<&str>, since_boot: Duration) -> Call {
    let started = since_boot.as_nanos();
    let call = serde_json::json!({
        "id": format!("{started:x}-1"), "syscall": syscall, "target": target, "error": error,
        "flags": [], "options": [], "options_hidden": 0,
        "duration_ns": 1000, "duration_bound": "exact", "phases": {}, "mnt_ns": 1,
    });
    serde_json::from_value(call).unwrap()
}
