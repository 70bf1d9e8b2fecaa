//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Property tests try the same inputs on every run.
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0x6d6f_756e),
        failure_persistence: None,
        ..Config::with_cases(512)
    }
}
