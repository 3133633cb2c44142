//! Follows the objects of one function in a translated replay, for a watch on a place in each live one.
//!
//! The routine in the replay logs the entries of the functions that make and free objects, and every arrival at an
//! address that such a call has returned to. At those it also marks the place behind the result, whatever that is.
//! [`ObjectCalls`] reads the log later: it pairs each return with its entry by the stack pointer, and takes away the
//! marks that no live object has. A mark too many only costs a record. Naming stacks is left to the engine.

use super::arena::Arena;
use super::heap::AtCall;
use super::marks::bits_for;
use crate::arch::{self, ObjectHook};
use crate::model::{Addr, AddrRange, Block, HookRole, Hooked, Lifecycle, Registers, Tid, Trap, Words};
use crate::replay::memory::ProcessMemory;
use crate::sys::check_code::mark;
use crate::target::{CheckChannel, Finding, HeapCheck, HeapEvent};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

/// A call whose result is awaited.
#[derive(Clone)]
struct OpenCall {
    /// The function's index in the lifecycle.
    function: usize,
    at_entry: Trap,
    returns_to: Addr,
    made_before: u64,
    /// The objects in the block that the call resizes, with their numbers.
    suspended: Vec<(Addr, u64)>,
}

#[derive(Clone)]
pub struct ObjectCalls {
    /// The marks that a live object's place counts as having.
    pub marks: u8,
    /// The place in an object at address 0.
    pub place: AddrRange,
    lifecycle: Rc<Lifecycle>,
    /// The number of each live object.
    live: BTreeMap<Addr, u64>,
    made: u64,
    /// The open calls by the stack pointer after their return. A tail call shares it with its caller.
    calls: FxHashMap<Addr, Vec<OpenCall>>,
    /// The objects, real or not, whose places may be marked in vain.
    stale: Vec<Addr>,
    /// The objects whose places the routine may not have marked.
    unmarked: Vec<Addr>,
}

fn needs_result(hooked: &Hooked) -> bool {
    hooked.role == HookRole::Makes || !hooked.new_size.is_empty()
}

fn bytes_of(block: &Block, at: &AtCall) -> Option<AddrRange> {
    let addr = block.start.address(at).filter(|&addr| arch::is_user_address(addr))?;
    let len = block.size.as_ref().and_then(|size| size.evaluate(at));
    Some(AddrRange { addr, len: len.filter(|len| len >> arch::USER_ADDRESS_BITS == 0).unwrap_or(0) })
}

impl ObjectCalls {
    pub fn new(HeapCheck { lifecycle, access, holds, .. }: &HeapCheck, place: AddrRange) -> Self {
        let (marks, lifecycle) = (bits_for(*access) | (u8::from(*holds) * mark::HOLD), lifecycle.clone());
        let (live, made, calls, stale, unmarked) = Default::default();
        Self { marks, place, lifecycle, live, made, calls, stale, unmarked }
    }

    /// What the routine must do for the functions that begin at `pc`.
    pub fn hook_at(&self, pc: Addr) -> ObjectHook {
        let mut hook = ObjectHook::default();
        for hooked in self.lifecycle.hooked.iter().filter(|hooked| hooked.addr == pc) {
            hook.is_entry = true;
            hook.awaits_result |= needs_result(hooked);
            hook.copies_stack |= hooked.role == HookRole::Makes;
            hook.reads_header |=
                hooked.blocks.iter().flat_map(|block| &block.size).any(|size| !size.loads().is_empty());
        }
        hook
    }

    pub fn place_in(&self, object: Addr) -> AddrRange {
        AddrRange { addr: object.wrapping_add(self.place.addr.get()), ..self.place }
    }

    /// Takes in a thread's arrival at a hook. `header` is the word before the first argument. Noting an arrival twice
    /// is harmless, as long as nothing runs in between.
    pub fn note(&mut self, (trap, header): (Trap, u64), is_return: bool, out: &CheckChannel) -> Option<()> {
        let (registers, lifecycle) = (trap.registers?, self.lifecycle.clone());
        if is_return {
            self.note_return(&registers, out);
        }
        let (pc, first) = (registers.pc_addr(), registers.addr_in(arch::ARGUMENTS[0]));
        let word = |addr| (addr == first.wrapping_sub(8)).then_some(header);
        for (function, hooked) in lifecycle.hooked.iter().enumerate().filter(|(_, hooked)| hooked.addr == pc)
        {
            let (at, mut suspended) =
                (AtCall { at_entry: &registers, result: None, word: &word }, Vec::new());
            for block in hooked.blocks.iter().filter(|_| hooked.role == HookRole::Ends) {
                suspended.extend(bytes_of(block, &at).into_iter().flat_map(|bytes| self.end(bytes, out)));
            }
            if needs_result(hooked) && (hooked.role == HookRole::Makes || !suspended.is_empty()) {
                let returns_to = Addr::new(Words(&trap.stack).next()?);
                let calls =
                    self.calls.entry(arch::stack_pointer(&registers) + arch::CALL_PUSHES).or_default();
                // Any other open calls at this depth have been left by `longjmp` or an exception.
                calls.retain(|call| call.returns_to == returns_to && call.function != function);
                calls.push(OpenCall {
                    function,
                    at_entry: trap.clone(),
                    returns_to,
                    made_before: self.made,
                    suspended,
                });
            }
        }
        Some(())
    }

    /// Ends the objects that begin in `block`, and returns them.
    pub fn end(&mut self, block: AddrRange, out: &CheckChannel) -> Vec<(Addr, u64)> {
        let end = block.addr.saturating_add(block.len.max(1));
        let ended = Vec::from_iter(self.live.extract_if(block.addr..end, |_, _| true));
        for &(addr, _) in &ended {
            self.stale.push(addr);
            out.post(Finding::Heap(HeapEvent::Freed(Tid(0), addr)));
        }
        ended
    }

    fn note_return(&mut self, registers: &Registers, out: &CheckChannel) {
        let (result, lifecycle) = (registers.addr_in(arch::RESULT_REGISTER), self.lifecycle.clone());
        let calls = self.calls.remove(&arch::stack_pointer(registers)).unwrap_or_default();
        for call in calls.into_iter().rev().filter(|call| call.returns_to == registers.pc_addr()) {
            let (hooked, at_entry) =
                (&lifecycle.hooked[call.function], call.at_entry.registers.unwrap_or_default());
            let at = AtCall { at_entry: &at_entry, result: Some(result.get()), word: &|_| None };
            if hooked.role == HookRole::Ends {
                let size =
                    hooked.new_size.iter().filter_map(|term| term.evaluate(&at)).fold(1, u64::saturating_mul);
                // A null result for a size of 0 means that the block was freed.
                let (has_failed, old) = (result.is_null() && size != 0, at_entry.addr_in(arch::ARGUMENTS[0]));
                for (addr, nth) in call.suspended {
                    let has_stayed = result == old && self.place_in(addr).end() <= old.saturating_add(size);
                    if (has_failed || has_stayed) && !self.live.contains_key(&addr) {
                        self.live.insert(addr, nth);
                        self.unmarked.push(addr);
                        out.post(Finding::Heap(HeapEvent::Kept(addr)));
                    }
                }
            // An inner call may have made the object, which this one only passes on.
            } else if let Some(block) = bytes_of(&hooked.blocks[0], &at)
                && self.live.get(&result).is_none_or(|&nth| nth <= call.made_before)
            {
                let tid = call.at_entry.tid;
                self.made += 1;
                self.live.insert(result, self.made);
                out.post(Finding::Heap(HeapEvent::Call(call.at_entry.into())));
                out.post(Finding::Heap(HeapEvent::HandedOut(Some(tid), block)));
            }
        }
        if arch::is_user_address(result) && !self.live.contains_key(&result) {
            self.stale.push(result);
        }
    }

    /// Has the next [`correct_marks`](Self::correct_marks) mark an object that the routine has not.
    pub fn mark_later(&mut self, object: Addr) {
        self.unmarked.push(object);
    }

    /// Makes the marks those of the live objects. The whole log must have been read.
    pub fn correct_marks(&mut self, arena: &mut Arena, memory: &ProcessMemory) -> io::Result<()> {
        let (mut stale, mut unmarked) = (std::mem::take(&mut self.stale), std::mem::take(&mut self.unmarked));
        stale.sort_unstable();
        stale.dedup();
        for addr in stale.into_iter().filter(|addr| !self.live.contains_key(addr)) {
            arena.set_followed(memory, self.place_in(addr), false)?;
            let overlapping = addr.saturating_sub(self.place.len - 1)..addr.saturating_add(self.place.len);
            unmarked.extend(self.live.range(overlapping).map(|(&other, _)| other));
        }
        let mut live = unmarked.into_iter().filter(|addr| self.live.contains_key(addr));
        live.try_for_each(|addr| arena.set_followed(memory, self.place_in(addr), true))
    }
}
