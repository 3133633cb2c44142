//! Generated programs that know their own writes, watched under every method and backend.
//!
//! A seed gives a plan (`generator`), which the runtime in tests/programs/generated follows. The runtime logs each
//! write to the watched place (`truth`), and prints the result of each step. The program runs once unwatched and then
//! in five of the ways to watch it (`variant`), and `checker` holds tripline's records against the log.
//!
//! `TRIPLINE_SEEDS` is the number of programs, and `TRIPLINE_FIRST_SEED` the first seed:
//!
//! ```text
//! TRIPLINE_SEEDS=2000 cargo test --release --test suite generated_programs -- --nocapture
//! ```
//!
//! A run that fails leaves a folder under target/tmp/generated. Its file `story` has the faults, and each write with
//! its hits. `command` runs the program again, and `plan` can be cut down by hand.

// The runtime's stores are x86-64 instructions.
#![cfg(target_arch = "x86_64")]

mod campaign;
mod checker;
mod checker_tests;
mod excuses;
mod generator;
mod operations;
mod plan;
mod report;
mod truth;
mod variant;

use crate::support::repeats;

#[test]
fn generated_programs_run_as_unwatched_and_every_write_is_accounted_for() {
    let first = repeats("TRIPLINE_FIRST_SEED", 0);
    let tally = campaign::run_seeds(first..first + repeats("TRIPLINE_SEEDS", 16));
    println!("{tally}");
    assert!(tally.faults.is_empty(), "some programs failed; the output has each with its seed");
    assert!(tally.writes.values().sum::<u64>() > 0, "no program wrote to its place");
}

/// This program has a `rep movsb` in `memcpy`, which tripline steps itself, and whose hit is made only at the return.
#[test]
fn a_stepped_access_in_a_copy_keeps_its_stack() {
    assert!(campaign::run_seeds(333..334).faults.is_empty(), "the output has the faults");
}

/// This program binds a function lazily while the upper halves of the vector registers are in use, and zero.
#[test]
fn lazy_binding_leaves_the_same_bytes_however_often_the_thread_was_stopped() {
    assert!(campaign::run_seeds(278..279).faults.is_empty(), "the output has the faults");
}
