//! Follows every call of the allocator in a translated replay, for a watch on all freed blocks.
//!
//! The routines in the replay log most calls, and mark and unmark their blocks, without a stop. They leave the rest to
//! tripline: large blocks, failures, and functions whose block is not simply their result. A [`Heap`] takes in the calls
//! of both kinds, so that it knows the size of every live block. Naming their stacks is left to the engine.
//!
//! A block counts as freed from the entry of the call, because another thread may get it before that call returns.

use super::arena::Arena;
use super::marks::bits_for;
use crate::arch::{self, AllocatorCall};
use crate::model::{
    Addr, AddrRange, BinaryOp, Environment, HookRole, Hooked, Input, Registers, Term, Tid, Trap,
};
use crate::replay::memory::ProcessMemory;
use crate::sys::check_code::{context, kind, mark};
use crate::target::{CheckChannel, Finding, HeapCheck, HeapEvent};
use rustc_hash::FxHashMap;
use std::io;
use std::rc::Rc;

/// All that one function of the allocator does.
#[derive(Default)]
struct Function {
    call: AllocatorCall,
    ends: Option<Hooked>,
    allocates: Option<Hooked>,
}

/// A call that has yet to return.
#[derive(Clone)]
struct OpenCall {
    at_entry: Registers,
    freed: Option<AddrRange>,
}

#[derive(Clone)]
pub struct Heap {
    /// The marks that a freed block counts as having.
    pub marks: u8,
    functions: Rc<FxHashMap<Addr, Function>>,
    sizes: FxHashMap<Addr, u64>,
    calls: FxHashMap<Tid, OpenCall>,
    /// The words of `context::CALL` for each thread but the one whose words are in the arena.
    parked: FxHashMap<Tid, [u64; 4]>,
    running: Option<Tid>,
}

/// The environment of a lifecycle's terms, for a call that may be over by now.
pub struct AtCall<'a> {
    pub at_entry: &'a Registers,
    pub result: Option<u64>,
    pub word: &'a dyn Fn(Addr) -> Option<u64>,
}

impl Environment for AtCall<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        match input {
            Input::Register(number)
                if number == u16::from(arch::RESULT_REGISTER) && self.result.is_some() =>
            {
                self.result
            }
            Input::Register(number) => self.at_entry.general.get(usize::from(number)).copied(),
            Input::AtEntry(number) => Some(self.at_entry.get(Some(number))),
            _ => None,
        }
    }

    fn load(&self, addr: Addr, _len: u8) -> Option<u128> {
        (self.word)(addr).map(u128::from)
    }
}

/// The registers whose product is the size of the block that `hooked` returns, if it is as simple as that.
fn factors_of(hooked: &Hooked) -> Option<Vec<u8>> {
    let register =
        |term: &Term| if let Term::Input(Input::AtEntry(number)) = *term { Some(number) } else { None };
    let block = &hooked.blocks[0];
    match block.size.as_ref()? {
        _ if block.start != Term::Input(Input::Register(arch::RESULT_REGISTER.into()))
            || hooked.size_guess.is_some() =>
        {
            None
        }
        Term::Binary { op: BinaryOp::Multiply, left, right, .. } => {
            Some(vec![register(left)?, register(right)?])
        }
        size => Some(vec![register(size)?]),
    }
}

impl Heap {
    pub fn new(HeapCheck { lifecycle, access, holds, .. }: &HeapCheck) -> Self {
        let mut functions = FxHashMap::<Addr, Function>::default();
        // The recording itself tells what is mapped and unmapped.
        for hooked in lifecycle.hooked.iter().filter(|hooked| !hooked.maps_memory()) {
            let function = functions.entry(hooked.addr).or_default();
            match hooked.role {
                HookRole::Ends => function.ends = Some(hooked.clone()),
                _ => drop(function.allocates.get_or_insert_with(|| hooked.clone())),
            }
            let factors = function.allocates.as_ref().map_or(Some(Vec::new()), factors_of);
            function.call = AllocatorCall {
                frees: function.ends.is_some(),
                allocates: function.allocates.is_some(),
                factors,
            };
        }
        let (sizes, calls, parked, running) = Default::default();
        Self {
            marks: bits_for(*access) | (u8::from(*holds) * mark::HOLD),
            functions: functions.into(),
            sizes,
            calls,
            parked,
            running,
        }
    }

    /// The heap of a forked child, whose one thread is in no call of the allocator that matters.
    pub fn of_child(&self) -> Self {
        let (calls, parked, running) = Default::default();
        Self {
            marks: self.marks,
            functions: self.functions.clone(),
            sizes: self.sizes.clone(),
            calls,
            parked,
            running,
        }
    }

    pub fn function_at(&self, pc: Addr) -> Option<&AllocatorCall> {
        self.functions.get(&pc).map(|function| &function.call)
    }

    /// Puts the call of `tid` in the arena, or with `None` only takes out the one that is there.
    pub fn load(&mut self, arena: &mut Arena, tid: Option<Tid>) {
        if self.running == tid {
            return;
        }
        let words = std::array::from_fn(|index| arena.take_word(context::CALL + 8 * index as u32));
        self.parked.extend(
            std::mem::replace(&mut self.running, tid).filter(|_| words[0] != 0).map(|tid| (tid, words)),
        );
        let words = tid.and_then(|tid| self.parked.remove(&tid)).unwrap_or_default();
        arena.write(context::CALL, object::bytes_of_slice(&words));
    }

    /// Whether the running thread, with this stack pointer, is inside a call of the allocator.
    pub fn is_in_call(arena: &Arena, memory: &ProcessMemory, sp: Addr) -> bool {
        let slot = Addr::new(arena.word(context::CALL).wrapping_neg());
        sp <= slot && memory.word(slot) == Some(arena.word(context::CALL + 8))
    }

    /// Whether the running thread would leave that call by a return with this stack pointer.
    pub fn is_leaving_call(arena: &Arena, memory: &ProcessMemory, sp: Addr) -> bool {
        sp.get() == arena.word(context::CALL).wrapping_neg() && Self::is_in_call(arena, memory, sp)
    }

    /// Takes in a call that `trap` is at the first instruction of. Returns the block that it frees.
    pub fn note_call(&mut self, trap: Trap, out: &CheckChannel) -> Option<AddrRange> {
        let (tid, at_entry) = (trap.tid, trap.registers?);
        let addr = at_entry.addr_in(arch::ARGUMENTS[0]);
        let frees = self.functions.get(&at_entry.pc_addr())?.call.frees;
        let freed = if frees { self.sizes.remove(&addr).map(|len| AddrRange { addr, len }) } else { None };
        out.post(Finding::Heap(HeapEvent::Call(trap.into())));
        if freed.is_some() {
            out.post(Finding::Heap(HeapEvent::Freed(tid, addr)));
        }
        self.calls.insert(tid, OpenCall { at_entry, freed });
        freed
    }

    /// Takes in the return of the thread's call. Returns the block that is in use from now on.
    pub fn note_return(
        &mut self,
        (tid, result): (Tid, u64),
        memory: &ProcessMemory,
        out: &CheckChannel,
    ) -> Option<AddrRange> {
        let OpenCall { at_entry, freed } = self.calls.get(&tid)?;
        let hooked = self.functions.get(&at_entry.pc_addr())?.allocates.as_ref()?;
        let word = |addr| memory.word(addr);
        let (at, block) = (AtCall { at_entry, result: Some(result), word: &word }, &hooked.blocks[0]);
        let mut len = block.size.as_ref().and_then(|size| size.evaluate(&at)).unwrap_or(1);
        if let Some(guess) = &hooked.size_guess {
            len = guess.size(at_entry, |value| memory.word(value).is_none()).clamp(1, len.max(1));
        }
        let addr = block
            .start
            .address(&at)
            .filter(|&addr| arch::is_user_address(addr) && len >> arch::USER_ADDRESS_BITS == 0);
        let (block, event) = match addr {
            Some(addr) if hooked.role == HookRole::Makes => {
                (AddrRange { addr, len }, HeapEvent::HandedOut(Some(tid), AddrRange { addr, len }))
            }
            Some(addr) => {
                out.post(Finding::Heap(HeapEvent::HandedOut(None, AddrRange { addr, len })));
                return Some(AddrRange { addr, len });
            }
            // A null result for a size of 0 means that the block was freed.
            None => freed.filter(|_| len > 0).map(|block| (block, HeapEvent::Kept(block.addr)))?,
        };
        self.sizes.insert(block.addr, block.len);
        out.post(Finding::Heap(event));
        Some(block)
    }

    /// Does all that the routine does for a call, which `trap` is held at.
    pub fn enter(
        &mut self,
        trap: Trap,
        (arena, memory): (&mut Arena, &ProcessMemory),
        out: &CheckChannel,
    ) -> io::Result<()> {
        let (Some(at_entry), functions) = (trap.registers, self.functions.clone()) else { return Ok(()) };
        let Some(function) = functions.get(&at_entry.pc_addr()) else { return Ok(()) };
        let (sp, how) = (
            arch::stack_pointer(&at_entry),
            kind::ASKS | (u8::from(function.call.allocates) * kind::ALLOCATES),
        );
        let words = [sp.get().wrapping_neg(), memory.word(sp).unwrap_or(0), 0, how.into()];
        arena.write(context::CALL, object::bytes_of_slice(&words));
        let Some(freed) = self.note_call(trap, out) else { return Ok(()) };
        arena.cache_size(freed.addr, None);
        let is_unmapped = function.ends.as_ref().and_then(|ends| ends.blocks[0].is_unmapped.as_ref());
        match is_unmapped.and_then(|term| {
            term.evaluate(&AtCall { at_entry: &at_entry, result: None, word: &|addr| memory.word(addr) })
        }) {
            None | Some(0) => arena.set_followed(memory, freed, true),
            // The block goes back to the kernel at once, and may be very large.
            Some(_) => Ok(()),
        }
    }

    /// Does all that the routine does for a return.
    pub fn leave(
        &mut self,
        result: (Tid, u64),
        (arena, memory): (&mut Arena, &ProcessMemory),
        out: &CheckChannel,
    ) -> io::Result<()> {
        arena.set_word(context::CALL, 0);
        let Some(block) = self.note_return(result, memory, out) else { return Ok(()) };
        arena.cache_size(block.addr, self.sizes.get(&block.addr).copied());
        arena.set_followed(memory, block, false)
    }
}
