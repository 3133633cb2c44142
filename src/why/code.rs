//! The target's functions, decoded: which instruction can come before which, and what a call calls.

use super::runtime;
use crate::arch::{self, Cell, Control, Formula, Operation};
use crate::model::{Addr, AddrRange};
use crate::symbols::{Entry, FileRange, Image, Relocation};
use crate::target::{AddressSpace, Loaded};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_INSTRUCTION_BYTES: u64 = 16;

/// A function with the parts of it that the compiler has moved away.
pub struct Function {
    pub entry: Addr,
    operations: BTreeMap<Addr, Rc<Operation>>,
    jumps_to: FxHashMap<Addr, Vec<Rc<Operation>>>,
}

impl Function {
    pub fn new(entry: Addr, operations: impl Iterator<Item = Operation>) -> Self {
        let operations: BTreeMap<_, _> = operations.map(|it| (it.addr, Rc::new(it))).collect();
        let mut jumps_to: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for operation in operations.values() {
            if let Control::Jump(Some(target)) | Control::Branch(target) = operation.control {
                jumps_to.entry(target).or_default().push(operation.clone());
            }
        }
        Self { entry, operations, jumps_to }
    }

    pub fn ending_at(&self, addr: Addr) -> Option<&Rc<Operation>> {
        self.operations.range(..addr).next_back().map(|(_, it)| it).filter(|it| it.next() == addr)
    }

    /// The jumps that may leave it for another function.
    pub fn tail_calls(&self) -> impl Iterator<Item = &Rc<Operation>> {
        self.operations.values().filter(|operation| match operation.control {
            Control::Jump(Some(target)) | Control::Branch(target) => !self.operations.contains_key(&target),
            control => control == Control::Jump(None),
        })
    }

    pub fn can_return(&self) -> bool {
        self.operations.values().any(|it| it.control == Control::Return) || self.tail_calls().next().is_some()
    }

    pub fn has_branch(&self) -> bool {
        self.operations.values().any(|it| matches!(it.control, Control::Branch(_)))
    }

    /// The instructions of its own that can come just before the one at `pc`.
    pub fn predecessors(&self, pc: Addr, returns: &dyn Fn(&Operation) -> bool) -> Vec<Rc<Operation>> {
        let is_live = |operation: &&Rc<Operation>| match operation.control {
            Control::Call(_) => returns(operation),
            // Padding follows a jump, and nothing leads to it.
            Control::Next if operation.effects.is_empty() && operation.addr != self.entry => {
                !self.predecessors(operation.addr, returns).is_empty()
            }
            _ => operation.falls_through(),
        };
        let before = self.ending_at(pc).filter(|_| pc != self.entry).filter(is_live);
        before.into_iter().chain(self.jumps_to.get(&pc).into_iter().flatten()).cloned().collect()
    }
}

/// What has been decoded in any run, by file and live address.
#[derive(Default)]
pub struct Decoded(RefCell<FxHashMap<(u32, Addr), Rc<Function>>>);

#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub decoded: &'a Decoded,
    pub space: &'a AddressSpace,
}

/// The entry and the parts of the function that has `own` as a part.
fn parts_of(image: &Image, own: FileRange) -> (u64, Vec<FileRange>) {
    fn stem(entry: &Entry) -> &str {
        entry.name.split(".cold").next().unwrap_or_default()
    }
    let symbols = image.symbols();
    let Some(symbol) = symbols.containing(own.start).filter(|it| it.addr == own.start) else {
        return (own.start, vec![own]);
    };
    let is_cold = |entry: &Entry| stem(entry).len() < entry.name.len();
    let is_other_part = |other: &&Entry| {
        other.name.starts_with(stem(symbol))
            && stem(other) == stem(symbol)
            && is_cold(other) != is_cold(symbol)
    };
    let mut others: Vec<&Entry> = symbols.entries().iter().filter(is_other_part).collect();
    others.sort_by_key(|other| other.file != symbol.file);
    let entry = others.first().filter(|_| is_cold(symbol)).map_or(own.start, |hot| hot.addr);
    (entry, others.iter().take(1).map(|it| FileRange { start: it.addr, len: it.size }).chain([own]).collect())
}

impl Code<'_> {
    fn module(&self, pc: Addr) -> Option<&Loaded> {
        self.space.mappings().code_at(pc)
    }

    pub fn function_at(&self, pc: Addr) -> Option<Rc<Function>> {
        let module = self.module(pc)?;
        let (image, linked) = (&module.image, module.linked(pc));
        let by_symbol = || module.symbol_at(pc).map(|it| FileRange { start: it.addr, len: it.size });
        let own = image.unwind_row(linked).map(|row| row.function).or_else(by_symbol)?;
        let decode = || {
            let (entry, parts) = parts_of(image, own);
            let operations = |part: FileRange| {
                let bytes = image.elf.as_ref().and_then(|elf| elf.bytes_at(part.start)).unwrap_or_default();
                let len = bytes.len().min(part.len.min(MAX_FUNCTION_BYTES) as usize);
                arch::operations(&bytes[..len], module.live(part.start))
            };
            Rc::new(Function::new(module.live(entry), parts.into_iter().flat_map(operations)))
        };
        Some(
            self.decoded
                .0
                .borrow_mut()
                .entry((image.id, module.live(own.start)))
                .or_insert_with(decode)
                .clone(),
        )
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
        self.module(addr).is_some_and(|module| {
            let range = |name| module.image.elf.as_ref()?.section_range(name);
            [".plt", ".plt.sec", ".plt.got", ".iplt"]
                .into_iter()
                .filter_map(range)
                .any(|it| it.contains(module.linked(addr)))
        })
    }

    /// The name of what a call or a jump goes to, also in another file.
    pub fn callee_name(&self, call: &Operation) -> Option<String> {
        let module = self.module(call.addr)?;
        let operations = match call.control {
            Control::Call(Some(to)) | Control::Jump(Some(to)) if self.is_stub(to) => self.operations_from(to),
            Control::Call(Some(to)) | Control::Jump(Some(to)) => {
                return module.symbol_at(to).map(Image::readable_name);
            }
            _ => vec![call.clone()],
        };
        let mut page = None;
        let slot = operations.iter().find_map(|operation| {
            if let Some((Cell::General(_), Formula::Constant(addr))) =
                operation.effects.first().map(|it| (it.to.cell, &it.formula))
            {
                page = Some(*addr);
            }
            let form = operation.accesses.iter().find(|it| it.reads)?.address?;
            Some(form.base.map_or(Some(0), |_| page)?.wrapping_add(form.displacement))
        })?;
        module.image.relocations().iter().find_map(|(at, relocation)| match relocation {
            Relocation::Address(name) if module.live(*at).get() == slot => Some(name.clone()),
            _ => None,
        })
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
