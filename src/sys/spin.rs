//! One turn of a loop that waits for something which usually takes only microseconds, such as a thread's stop.
//!
//! Yielding is the quickest way on an idle machine. On a busy one it hands some other task a whole time slice,
//! and the target then waits for milliseconds at each stop. A thread that sleeps gets its CPU back when it wakes.
//! So, as a heuristic, a yield that takes long makes the waits that follow sleep instead.

use std::cell::Cell;
use std::time::{Duration, Instant};

const SLOW_YIELD: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_micros(10);
/// How long a slow yield is taken to mean that the machine is busy.
const BUSY_FOR: Duration = Duration::from_millis(30);

thread_local! {
    /// When the latest slow yield ended, and whether the one before it was just as recent.
    static SLOW_YIELDS: Cell<Option<(Instant, bool)>> = const { Cell::new(None) };
}

/// Lets other threads run for a moment.
pub fn spin_once() {
    let start = Instant::now();
    let recent = SLOW_YIELDS.get().filter(|&(at, _)| start < at + 2 * BUSY_FOR);
    // One slow yield alone happens on any machine.
    if recent.is_some_and(|(at, is_repeated)| is_repeated && start < at + BUSY_FOR) {
        return std::thread::sleep(SLEEP);
    }
    std::thread::yield_now();
    let end = Instant::now();
    if end - start > SLOW_YIELD {
        SLOW_YIELDS.set(Some((end, recent.is_some())));
    }
}
