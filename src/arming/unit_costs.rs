//! Measures what one trap and one ptrace stop cost a thread on this machine.
//!
//! Both are several times dearer under a hypervisor than on bare metal, so no constant would do. The traps are
//! tripline's own, and the stops are those of a helper process. The target is not involved.

use super::abilities::kill_helper;
use super::registers::event::breakpoint_attributes;
use crate::model::{Access, Addr, AddrRange, Modes};
use crate::sys::perf::PerfEvent;
use crate::sys::ptrace::{self, Resume, Status};
use crate::sys::spawn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

const SAMPLES: usize = 64;

/// The costs in nanoseconds. A cost that cannot be measured is 0.
#[derive(Clone, Copy, Default)]
pub struct UnitCosts {
    pub trap_ns: u64,
    /// From a thread's release to its next stop, if it stops again at once.
    pub stop_ns: u64,
}

impl UnitCosts {
    pub fn measure() -> Self {
        Self { trap_ns: trap_ns().unwrap_or(0), stop_ns: stop_ns().unwrap_or(0) }
    }
}

/// Times `once` repeatedly. The result is the median, so that a moment without a CPU does not count.
fn median_ns(mut once: impl FnMut() -> Option<()>) -> Option<u64> {
    let timed = |_| {
        let start = Instant::now();
        once().map(|()| start.elapsed().as_nanos() as u64)
    };
    let mut times: Vec<u64> = (0..SAMPLES).map(timed).collect::<Option<_>>()?;
    Some(*times.select_nth_unstable(SAMPLES / 2).1)
}

fn trap_ns() -> Option<u64> {
    let word = AtomicU64::new(0);
    let bytes = AddrRange { addr: Addr::new(word.as_ptr() as u64), len: 8 };
    let event = PerfEvent::open(&breakpoint_attributes(bytes, Access::Write, Modes::USER), 0, -1).ok()?;
    event.enable().ok()?;
    median_ns(|| {
        std::hint::black_box(&word).store(1, Ordering::Relaxed);
        Some(())
    })
}

fn stop_ns() -> Option<u64> {
    // The helper makes syscalls until its parent has gone, or has killed it.
    let make_syscalls = |_| {
        let parent = nix::unistd::getppid();
        while nix::unistd::getppid() == parent {}
    };
    let child = spawn::fork_helper(std::io::pipe().ok()?.0, make_syscalls).ok()?;
    let next_stop = || {
        loop {
            match ptrace::wait(child, false).ok()? {
                Some((_, status)) => return Some(status),
                None => crate::sys::spin_once(),
            }
        }
    };
    let is_held =
        ptrace::seize(child).and_then(|()| ptrace::interrupt(child)).is_ok() && next_stop().is_some();
    let round_trip = || {
        ptrace::resume(child, Resume::ToSyscall, 0).ok()?;
        (next_stop()? == Status::Syscall).then_some(())
    };
    let cost = if is_held { median_ns(round_trip) } else { None };
    kill_helper(child);
    cost
}
