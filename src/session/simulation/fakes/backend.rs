//! The debug registers of the world's threads, as a [`SlotBackend`].

use super::Shared;
use crate::arming::{
    Anchor, Collected, Counts, Events, FreeSlots, HeldThread, Insertion, Refusal, SlotBackend, Unrecorded,
};
use crate::model::{BreakpointId, Context, Tid, Trap};
use crate::session::simulation::world::take_refusal;
use crate::session::simulation::world::thread::{DEBUG_REGISTERS, Excuse, Installed, State};
use nix::errno::Errno;

pub struct FakeBackend {
    pub world: Shared,
    /// A trap holds its thread, and is not recorded in the ring.
    pub holds: bool,
}

impl SlotBackend for FakeBackend {
    fn insert(&mut self, &Insertion { context, id, breakpoint, .. }: &Insertion) -> Result<Events, Refusal> {
        let mut world = self.world.borrow_mut();
        let is_refused = take_refusal(&mut world.refusals.breakpoints);
        let thread = world.thread(context.tid().unwrap());
        if thread.state == State::Dead {
            return Err(Errno::ESRCH.into());
        }
        if is_refused {
            thread.excuse = Some(Excuse::Unarmed);
            return Err(Errno::EMFILE.into());
        }
        assert!(
            thread.breakpoints.len() < DEBUG_REGISTERS,
            "{context} was given more breakpoints than it has slots"
        );
        thread.breakpoints.push(Installed { context, id, breakpoint: breakpoint.clone(), holds: self.holds });
        Ok(Events::new())
    }

    fn remove(&mut self, context: Context, id: BreakpointId, _: u64, counts: &mut Counts) {
        for thread in self.world.borrow_mut().threads.values_mut() {
            thread.breakpoints.retain(|old| (old.context, old.id) != (context, id));
        }
        self.take_counts(counts);
    }

    fn forget(&mut self, context: Context, counts: &mut Counts) {
        let fired = std::mem::take(&mut self.world.borrow_mut().thread(context.tid().unwrap()).fired);
        counts.extend(fired.iter().map(|trap| (trap.breakpoint, Unrecorded::of_lost(1))));
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, _: usize) -> bool {
        let mut world = self.world.borrow_mut();
        // Small batches make the engine come back for the rest.
        let count = world.ring.len().min(1 + world.below(3));
        traps.extend(world.ring.drain(..count));
        !world.ring.is_empty()
    }

    fn collect(&mut self, stop: HeldThread, _: &mut Counts) -> Collected {
        let mut world = self.world.borrow_mut();
        let (time_ns, fired) = (world.clock, std::mem::take(&mut world.thread(stop.tid).fired));
        Collected { traps: fired.into_iter().map(|trap| Trap { time_ns, ..trap }).collect(), failure: None }
    }

    fn in_flight(&self, context: Context) -> Vec<BreakpointId> {
        self.world
            .borrow_mut()
            .thread(context.tid().unwrap())
            .fired
            .iter()
            .map(|trap| trap.breakpoint)
            .collect()
    }

    fn anchor(&self, _: Tid) -> Option<Anchor> {
        None
    }

    fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        let world = self.world.borrow();
        world
            .threads
            .get(&tid)
            .filter(|thread| thread.is_alive())
            .map(|thread| FreeSlots([DEBUG_REGISTERS - thread.breakpoints.len(); 4]))
    }

    fn take_counts(&mut self, counts: &mut Counts) {
        counts.extend(self.world.borrow_mut().ring_losses.drain(..).map(|id| (id, Unrecorded::of_lost(1))));
    }
}
