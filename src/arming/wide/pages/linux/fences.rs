//! Stops a thread right after a store, without single-stepping it.
//!
//! A *fence* is a perf breakpoint after the store that sends its thread SIGSTOP, and so ends the moment for
//! which a page is open. A single step would raise SIGTRAP, which kills the thread if tripline dies
//! meanwhile. Each thread keeps one perf event, which is moved from store to store. Finding the address after
//! the store is left to the caller.

use crate::arming::registers::event::breakpoint_attributes;
use crate::model::{Access, Addr, AddrRange, Modes, Tid};
use crate::sys::perf::PerfEvent;

/// One thread's fence. Dropping it frees its debug register.
#[derive(Default)]
pub struct Fence {
    breakpoint: Option<PerfEvent>,
    /// What the breakpoint is enabled on.
    position: Option<(Addr, Access)>,
}

impl Fence {
    /// Moves the fence of `tid`, or with `None` disables it.
    pub fn set(&mut self, tid: Tid, position: Option<(Addr, Access)>) -> nix::Result<()> {
        if self.position == position {
            return Ok(());
        }
        self.position = None;
        let Some((addr, access)) = position else {
            self.breakpoint.take_if(|breakpoint| breakpoint.disable().is_err());
            return Ok(());
        };
        let mut attributes = breakpoint_attributes(AddrRange { addr, len: 1 }, access, Modes::USER);
        let breakpoint = match self.breakpoint.take() {
            Some(breakpoint) => breakpoint,
            None => PerfEvent::open(&attributes, tid.0, -1)
                .and_then(|event| event.stop_on_overflow(tid.0).map(|()| event))?,
        };
        attributes.set_disabled(0);
        breakpoint.modify(&attributes)?;
        *self = Self { breakpoint: Some(breakpoint), position };
        Ok(())
    }
}
