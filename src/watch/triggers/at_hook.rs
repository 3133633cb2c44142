//! What a term means while a thread is held at a hook.

use crate::arch;
use crate::model::{Addr, AddrRange, Block, Environment, Input, Registers, Term, Trap};
use crate::target::{Memory, ThreadControl};

#[derive(Clone, Copy)]
pub(super) struct AtHook<'a> {
    pub trap: &'a Trap,
    pub memory: &'a Memory,
    pub threads: &'a dyn ThreadControl,
    pub frame: Option<Addr>,
    /// For a return.
    pub at_entry: Option<&'a Registers>,
    pub nth: u64,
    pub object: Addr,
}

impl Environment for AtHook<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        let trap = self.trap;
        match input {
            Input::Tid => Some(trap.tid.0 as u64),
            Input::Pid => Some(trap.pid.0 as u64),
            Input::Cpu => Some(trap.cpu.into()),
            Input::CommWord(half) => Some(trap.comm?.word(half)),
            Input::ThreadPointer => self.threads.thread_pointer(trap.tid),
            Input::FrameAddress => self.frame.map(Addr::get),
            Input::Register(number) => {
                arch::register_value(number, trap.registers.as_ref()?, || self.threads.vectors(trap.tid))
            }
            Input::AtEntry(number) => self.at_entry?.general.get(usize::from(number)).copied(),
            Input::Object => Some(self.object.get()),
            Input::Current => trap.current.map(Addr::get),
            Input::Nth => Some(self.nth),
            Input::AtHit(register) => Some(trap.registers?.get(register)),
            Input::OfCaller(..)
            | Input::Passed(_)
            | Input::LoadBias
            | Input::CpuOffset
            | Input::Variable { .. }
            | Input::Hits(_) => None,
        }
    }

    fn load(&self, addr: Addr, len: u8) -> Option<u128> {
        self.trap.loaded(addr).or_else(|| self.memory.number(addr, len))
    }
}

impl<'a> AtHook<'a> {
    pub fn new(trap: &'a Trap, (memory, threads): (&'a Memory, &'a dyn ThreadControl)) -> Self {
        Self { trap, memory, threads, frame: None, at_entry: None, nth: 0, object: Addr::NULL }
    }

    /// `None` for a null pointer, and for an error code in its place.
    pub fn address(&self, term: &Term) -> Option<Addr> {
        const MAX_ERRNO: u64 = 4095;
        let addr = term.address(self)?;
        match self.trap.in_kernel {
            true => Some(addr).filter(|&it| it.is_in_kernel() && it.get() < MAX_ERRNO.wrapping_neg()),
            false => Some(arch::untagged(addr)).filter(|&it| arch::is_user_address(it)),
        }
    }

    /// Without a size, it is its first byte.
    pub fn block(&self, block: &Block) -> Option<AddrRange> {
        let addr = self.address(&block.start)?;
        let len = block.size.as_ref().and_then(|size| size.evaluate(self));
        Some(AddrRange {
            addr,
            len: len.filter(|len| len >> arch::USER_ADDRESS_BITS == 0).unwrap_or(1).max(1),
        })
    }

    /// `None` if something that it needs cannot be read.
    pub fn picks(&self, pick: Option<&Term>) -> Option<bool> {
        pick.map_or(Some(true), |pick| Some(pick.evaluate(self)? != 0))
    }

    /// `term` with all that is only known during this call filled in.
    pub fn settled(&self, term: &Term) -> Term {
        let is_of_call = |input| matches!(input, Input::FrameAddress | Input::Register(_));
        term.replaced(&|part| match part {
            Term::Input(Input::Object | Input::Nth | Input::Register(_) | Input::AtEntry(_)) => {
                part.evaluate(self).map(Term::Const)
            }
            // A variable in the frame is gone with the call.
            Term::Load { addr, .. }
                if addr.loads().is_empty() && addr.uses(is_of_call) && self.is_in_frame(addr) =>
            {
                part.evaluate(self).map(Term::Const)
            }
            _ => None,
        })
    }

    fn is_in_frame(&self, addr: &Term) -> bool {
        const RED_ZONE: u64 = 128;
        let bounds = self.trap.registers.as_ref().map(arch::stack_pointer).zip(self.frame);
        bounds.zip(addr.address(self)).is_some_and(|((sp, frame), addr)| {
            (sp.saturating_sub(RED_ZONE)..frame.saturating_add(RED_ZONE)).contains(&addr)
        })
    }
}
