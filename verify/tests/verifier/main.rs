//! Tests of the verifier's public API: properties, public vectors, and what a proof does and does not show.

mod bundles;
mod documented;
mod fixture;
mod forks;
mod formats_page;
mod merkle;
mod parsers;
mod policies;
mod proofs;
mod queries;
mod receipts;
mod roster;
mod shards;
mod tiles;
mod vectors;
mod worked_examples;

use proptest::test_runner::{Config, RngSeed};

/// Generates the same cases on every run, so a failure reproduces without a regression file.
fn build_proptest_config(case_count: u32) -> Config {
    Config { cases: case_count, rng_seed: RngSeed::Fixed(6962), failure_persistence: None, ..Config::default() }
}

/// Asserts that a result is an error that matches a pattern.
macro_rules! assert_fails {
    ($result:expr, $error:pat $(if $guard:expr)?) => {
        match $result {
            Err($error) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
use assert_fails;
