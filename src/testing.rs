//! What unit tests share.

use proptest::test_runner::{Config as ProptestConfig, RngSeed};

/// The same cases at every run. `PROPTEST_CASES` asks for more of them.
pub fn seeded() -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(1000, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}
