//! The code of a process, in whichever file it lies, decoded once for all runs.

use super::runtime;
use crate::arch::{self, Control, Operation};
use crate::model::{Addr, AddrRange};
use crate::target::{AddressSpace, Disassembly, Function, Loaded};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

const MAX_INSTRUCTION_BYTES: u64 = 16;

/// What has been decoded in any run, by file and live address.
#[derive(Default)]
pub struct Decoded(RefCell<FxHashMap<(u32, Addr), Rc<Function>>>);

#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub decoded: &'a Decoded,
    pub space: &'a AddressSpace,
}

impl Code<'_> {
    fn module(&self, pc: Addr) -> Option<&Loaded> {
        self.space.mappings().code_at(pc)
    }

    pub fn function_at(&self, pc: Addr) -> Option<Rc<Function>> {
        let module = self.module(pc)?;
        let part = Disassembly(module).part_at(pc)?;
        let mut known = self.decoded.0.borrow_mut();
        let decode = || Rc::new(Disassembly(module).function_with(part));
        Some(known.entry((module.image.id, module.live(part.start))).or_insert_with(decode).clone())
    }

    /// The few instructions from `pc` on, as memory has them.
    fn operations_from(&self, pc: Addr) -> Vec<Operation> {
        let read = |len| self.space.memory().vector(AddrRange { addr: pc, len });
        let code = read(MAX_INSTRUCTION_BYTES).or_else(|| read(4096 - pc.misalignment(4096)));
        arch::operations(&code.unwrap_or_default(), pc).collect()
    }

    pub fn operation_at(&self, pc: Addr) -> Option<Rc<Operation>> {
        self.space.mappings().is_code(pc).then(|| self.operations_from(pc).into_iter().next().map(Rc::new))?
    }

    /// The call that returns to `addr`.
    pub fn call_before(&self, addr: Addr) -> Option<Rc<Operation>> {
        let function = self.function_at(addr.wrapping_sub(1))?;
        function.ending_at(addr).filter(|it| matches!(it.control, Control::Call(_))).cloned()
    }

    pub fn is_stub(&self, addr: Addr) -> bool {
        self.module(addr).is_some_and(|module| Disassembly(module).is_stub(addr))
    }

    /// The name of what a call or a jump goes to, also in another file.
    pub fn callee_name(&self, call: &Operation) -> Option<String> {
        Disassembly(self.module(call.addr)?).callee_name(call)
    }

    pub fn returns(&self, call: &Operation) -> bool {
        let own = match call.control {
            Control::Call(Some(to)) if !self.is_stub(to) => self.function_at(to),
            _ => None,
        };
        own.is_none_or(|callee| callee.can_return())
            && !self.callee_name(call).is_some_and(|it| runtime::never_returns(&it))
    }

    /// The jumps by which a function that `call` has called may have handed over to `callee`. It is empty
    /// if `call` leads there itself.
    pub fn tail_calls_between(&self, call: &Operation, callee: Addr) -> Vec<Rc<Operation>> {
        let called = match call.control {
            Control::Call(Some(to)) if to != callee && !self.is_stub(to) => self.function_at(to),
            _ => None,
        };
        let is_elsewhere = self.module(call.addr) != self.module(callee);
        let all: Vec<_> =
            called.iter().filter(|it| it.entry != callee).flat_map(|it| it.tail_calls().cloned()).collect();
        let may_lead_there = |jump: &&Rc<Operation>| match jump.control {
            Control::Jump(Some(to)) | Control::Branch(to) => to == callee || is_elsewhere && self.is_stub(to),
            _ => true,
        };
        let likely: Vec<_> = all.iter().filter(may_lead_there).cloned().collect();
        if likely.is_empty() { all } else { likely }
    }
}
