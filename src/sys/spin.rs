//! One turn of a loop that waits for something that usually takes only microseconds, such as a thread's stop.
//!
//! `sched_yield` is the quickest way to wait on an idle machine. On a busy one it hands some other task a
//! whole time slice, and the target then waits for milliseconds at each stop. A thread that sleeps gets its
//! CPU back when it wakes. So, as a heuristic, two slow yields in a short time make the waits that follow
//! sleep instead. The loop and its deadline are left to the caller.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes longer than this has probably given a time slice away.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_micros(10);
/// How long a slow yield is taken to mean that the machine is busy.
const BUSY_FOR: Duration = Duration::from_millis(30);

thread_local! {
    /// When the latest slow yield ended, and whether another came shortly before it.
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
