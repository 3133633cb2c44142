//! The debug registers of one run: a watchpoint for each range of watched bytes, and the waypoints.
//!
//! Bytes on a stack are written all the time by calls that have nothing to do with the failure. Their watchpoint is
//! therefore off until a waypoint at the entry of their [owning call](OwningCall) is reached. Each process has one
//! list of waypoints, so the stepper's are merged in here. The caller tells which call has begun, and which writes
//! came from outside it.

use super::stopped::thread::StoppedThread;
use super::watched::WatchedRun;
use crate::arch;
use crate::model::{Addr, Pid, Registers, Result};
use crate::why::proofs::{OwningCall, WatchedBytes};
use std::collections::BTreeSet;
use std::path::Path;

/// After this many *stray* writes, which are made while the owning call is not in progress, a watchpoint is turned
/// off again until the owner's next call.
const MAX_STRAY_WRITES: u32 = 50;
/// A heuristic: a thread whose stack pointer is further than this from a frame is on another stack.
const MAX_STACK_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum WatchpointState {
    AwaitingCall,
    Watched { stray_writes: u32 },
    GivenUp,
}

struct Watchpoint {
    id: u32,
    owner: Option<OwningCall>,
    state: WatchpointState,
}

impl Watchpoint {
    fn awaited_call(&self) -> Option<OwningCall> {
        if self.state == WatchpointState::AwaitingCall { self.owner } else { None }
    }
}

#[derive(Default)]
pub struct Watchpoints {
    all: Vec<Watchpoint>,
    /// The processes that run the failing program.
    processes: BTreeSet<Pid>,
    stepper_waypoints: Vec<Addr>,
}

/// Whether the thread is on the stack of `owner`, while that call is not in progress.
pub fn is_outside_call(thread: &mut StoppedThread, registers: &Registers, owner: OwningCall) -> bool {
    let (frames, is_truncated) = thread.frames(registers);
    match frames.iter().find(|frame| frame.step.frame_address >= Some(owner.frame_address)) {
        _ if arch::stack_pointer(registers).abs_diff(owner.frame_address) > MAX_STACK_BYTES => false,
        Some(frame) if frame.step.frame_address == Some(owner.frame_address) => {
            thread.code().function_at(frame.step.code()).is_some_and(|function| function.entry != owner.entry)
        }
        // No frame has the owner's address. That is also so for another thread, whose stack lies wholly to one
        // side.
        Some(_) => thread.stack_holds(owner.frame_address),
        None => !is_truncated && thread.stack_holds(owner.frame_address),
    }
}

impl Watchpoints {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Watches `bytes` in every process that runs `program`, of which there must be one. They get the next index.
    pub fn add(&mut self, watched: &mut WatchedRun, bytes: WatchedBytes, program: &Path) -> Result<()> {
        let id = watched.watch_writes(bytes.range, program)?;
        let mut state = WatchpointState::Watched { stray_writes: 0 };
        if bytes.owner.is_some() {
            watched.disable(id)?;
            state = WatchpointState::AwaitingCall;
        }
        self.all.push(Watchpoint { id, owner: bytes.owner, state });
        Ok(())
    }

    /// `None` if the watch is not one of these, or was given up.
    pub fn index_of(&self, id: u32) -> Option<usize> {
        self.all.iter().position(|point| point.id == id && point.state != WatchpointState::GivenUp)
    }

    pub fn is_watched(&self, index: usize) -> bool {
        self.all.get(index).is_some_and(|point| matches!(point.state, WatchpointState::Watched { .. }))
    }

    /// Whether the watchpoint was given up, or was never set because the failing program never began.
    pub fn is_given_up(&self, index: usize) -> bool {
        self.all.get(index).is_none_or(|point| point.state == WatchpointState::GivenUp)
    }

    pub fn add_process(&mut self, watched: &mut WatchedRun, pid: Pid) -> Result<()> {
        self.processes.insert(pid);
        watched.set_waypoints(pid, self.waypoints())
    }

    pub fn remove_process(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.processes.contains(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.processes.iter().copied()
    }

    fn awaited_entries(&self) -> impl Iterator<Item = Addr> {
        self.all.iter().filter_map(Watchpoint::awaited_call).map(|call| call.entry)
    }

    fn waypoints(&self) -> Vec<Addr> {
        let distinct: BTreeSet<Addr> =
            self.awaited_entries().chain(self.stepper_waypoints.iter().copied()).collect();
        distinct.into_iter().collect()
    }

    fn renew_waypoints(&self, watched: &mut WatchedRun) -> Result<()> {
        self.processes.iter().try_for_each(|&pid| watched.set_waypoints(pid, self.waypoints()))
    }

    pub fn set_stepper_waypoints(&mut self, watched: &mut WatchedRun, addresses: Vec<Addr>) -> Result<()> {
        if self.stepper_waypoints == addresses {
            return Ok(());
        }
        self.stepper_waypoints = addresses;
        self.renew_waypoints(watched)
    }

    /// Whether some watchpoint waits for a call of the function that begins at `pc`.
    pub fn awaits(&self, pc: Addr) -> bool {
        self.awaited_entries().any(|entry| entry == pc)
    }

    /// Turns on the watchpoints that have waited for `call`, and returns their indexes.
    pub fn begin_call(&mut self, watched: &mut WatchedRun, call: OwningCall) -> Result<Vec<usize>> {
        let begun: Vec<usize> =
            (0..self.all.len()).filter(|&index| self.all[index].awaited_call() == Some(call)).collect();
        for &index in &begun {
            self.all[index].state = WatchpointState::Watched { stray_writes: 0 };
        }
        // The waypoint goes first, because the watchpoint may need its debug register.
        self.renew_waypoints(watched)?;
        begun.iter().try_for_each(|&index| watched.enable(self.all[index].id))?;
        Ok(begun)
    }

    /// Counts a write that was made while the owning call was not in progress.
    pub fn note_stray_write(&mut self, watched: &mut WatchedRun, index: usize) -> Result<()> {
        if let WatchpointState::Watched { stray_writes } = &mut self.all[index].state
            && *stray_writes < MAX_STRAY_WRITES
        {
            *stray_writes += 1;
            return Ok(());
        }
        self.turn_off(watched, index, WatchpointState::AwaitingCall)
    }

    /// Turns a watchpoint off for the rest of the run.
    pub fn give_up(&mut self, watched: &mut WatchedRun, index: usize) -> Result<()> {
        self.turn_off(watched, index, WatchpointState::GivenUp)
    }

    fn turn_off(&mut self, watched: &mut WatchedRun, index: usize, state: WatchpointState) -> Result<()> {
        self.all[index].state = state;
        watched.disable(self.all[index].id)?;
        self.renew_waypoints(watched)
    }
}
