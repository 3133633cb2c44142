//! The machine code of a process, by function, in whichever file it lies.
//!
//! Functions are decoded from their files and cached for all runs, which have the same addresses because address
//! space randomization is off. A single instruction is decoded from memory instead, and is not cached.

use crate::arch::{self, Control, Operation};
use crate::model::{Addr, AddrRange};
use crate::sizer::runtimes;
use crate::target::{Disassembly, Function, Mappings, Memory};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

const MAX_INSTRUCTION_BYTES: u64 = 16;

/// The functions that were decoded in any run, by the id of their image and their live address.
#[derive(Default)]
pub struct FunctionCache(RefCell<FxHashMap<(u32, Addr), Rc<Function>>>);

#[derive(Clone, Copy)]
pub struct ProcessCode<'a> {
    pub functions: &'a FunctionCache,
    pub modules: &'a Mappings,
    pub memory: &'a Memory,
}

impl ProcessCode<'_> {
    /// The function that holds `pc`. `None` for code without a file, or whose extent is not known.
    pub fn function_at(&self, pc: Addr) -> Option<Rc<Function>> {
        let module = self.modules.code_at(pc)?;
        let part = Disassembly(module).part_at(pc)?;
        let mut known = self.functions.0.borrow_mut();
        let decode = || Rc::new(Disassembly(module).function_with(part));
        Some(known.entry((module.image.id, module.live(part.start))).or_insert_with(decode).clone())
    }

    /// The instruction at `pc`, as memory has it.
    pub fn operation_at(&self, pc: Addr) -> Option<Rc<Operation>> {
        if !self.modules.is_code(pc) {
            return None;
        }
        let read = |len| self.memory.vector(AddrRange { addr: pc, len });
        // The page after the instruction may be unmapped.
        let code = read(MAX_INSTRUCTION_BYTES).or_else(|| read(4096 - pc.misalignment(4096)))?;
        arch::operations(&code, pc).next().map(Rc::new)
    }

    /// The call instruction whose return address is `addr`.
    pub fn call_before(&self, addr: Addr) -> Option<Rc<Operation>> {
        let function = self.function_at(addr.wrapping_sub(1))?;
        function.ending_at(addr).filter(|operation| matches!(operation.control, Control::Call(_))).cloned()
    }

    /// Whether `addr` lies in a PLT stub.
    fn is_stub(&self, addr: Addr) -> bool {
        self.modules.code_at(addr).is_some_and(|module| Disassembly(module).is_stub(addr))
    }

    /// The name of the function that a call or a jump goes to, also through a PLT stub.
    pub fn callee_name(&self, call: &Operation) -> Option<String> {
        Disassembly(self.modules.code_at(call.addr)?).callee_name(call)
    }

    /// The function that `call` goes to, unless the call is indirect or goes through a PLT stub.
    fn direct_callee(&self, call: &Operation) -> Option<Rc<Function>> {
        let Control::Call(Some(to)) = call.control else { return None };
        if self.is_stub(to) { None } else { self.function_at(to) }
    }

    /// False if the callee is known never to return, by its code or by its name.
    pub fn returns(&self, call: &Operation) -> bool {
        self.direct_callee(call).is_none_or(|callee| callee.can_return())
            && !self.callee_name(call).is_some_and(|name| runtimes::never_returns(&name))
    }

    /// The tail calls by which the target of `call` may have handed over to the function at `callee`. Empty if
    /// `call` leads there directly, or if its target is not known. If no jump seems to lead there, all are
    /// returned.
    pub fn tail_calls_between(&self, call: &Operation, callee: Addr) -> Vec<Rc<Operation>> {
        let is_direct = call.control == Control::Call(Some(callee));
        let called = self.direct_callee(call).filter(|function| !is_direct && function.entry != callee);
        let is_elsewhere = self.modules.code_at(call.addr) != self.modules.code_at(callee);
        let all: Vec<_> = called.iter().flat_map(|function| function.tail_calls().cloned()).collect();
        let may_lead_there = |jump: &&Rc<Operation>| match jump.control {
            Control::Jump(Some(to)) | Control::Branch(to) => to == callee || is_elsewhere && self.is_stub(to),
            _ => true,
        };
        let likely: Vec<_> = all.iter().filter(may_lead_there).cloned().collect();
        if likely.is_empty() { all } else { likely }
    }
}
