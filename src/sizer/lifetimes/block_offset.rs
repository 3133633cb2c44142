//! Finds the offset of a maker's object in the block that the allocator returned.
//!
//! A maker may put a header before its object. `free` is then given another address than the object's, and
//! most allocators do not tell how large a block is. So the maker's result is followed back through its code,
//! over copies and constant sums, to the allocator's result. Anything else on the way leaves the offset unknown.

use super::allocator::requested_size;
use super::exits::target_of;
use crate::arch::{self, Cell, CellWrite, Control, Formula, Lane, Operation};
use crate::model::Addr;
use crate::symbols::Image;
use crate::target::{Disassembly, Loaded, Program};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// How many wrappers, such as `xmalloc`, may lie between the maker and the allocator.
const MAX_WRAPPERS: usize = 4;
/// The walk back through one function gives up after this many steps.
const MAX_STEPS: usize = 5000;

/// Where the pointer that is being followed is kept.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PointerLocation {
    Register(u8),
    /// At this displacement from the stack pointer or the frame pointer.
    Stack(u8, u64),
    /// In the static variable at this address.
    Static(u64),
}

impl PointerLocation {
    fn of(operation: &Operation, cell: Cell) -> Option<Self> {
        match cell {
            Cell::General(number) => Some(Self::Register(number)),
            Cell::Memory(index) => {
                let form = operation.accesses.get(usize::from(index))?.address?;
                match (form.base, form.index) {
                    (None, None) => Some(Self::Static(form.displacement)),
                    (Some(base @ (arch::STACK_POINTER | arch::FRAME_POINTER)), None) => {
                        Some(Self::Stack(base, form.displacement))
                    }
                    _ => None,
                }
            }
            Cell::Vector(_) | Cell::Flags => None,
        }
    }

    /// Where the pointer that is here after `operation` was before it, each location with the constant that the
    /// instruction adds. A null pointer has no source. `None` if the pointer is computed in any other way.
    fn before(self, operation: &Operation) -> Option<Vec<(Self, u64)>> {
        let copied =
            |lane: &Lane| if lane.len == 8 { Some((Self::of(operation, lane.cell)?, 0)) } else { None };
        let writes_here = |effect: &&CellWrite| Self::of(operation, effect.to.cell) == Some(self);
        let Some(effect) = operation.effects.iter().find(writes_here) else { return Some(vec![(self, 0)]) };
        match &effect.formula {
            Formula::Constant(0) => Some(Vec::new()),
            Formula::Copy(lane) => Some(vec![copied(lane)?]),
            Formula::Either(first, second) => Some(vec![copied(first)?, copied(second)?]),
            Formula::Sum(form) if form.index.is_none() => {
                Some(vec![(Self::Register(form.base?), form.displacement)])
            }
            _ => None,
        }
    }
}

/// The offset of the result of the function at `entry` in its block. `None` unless every path through the function
/// gives the same offset.
pub fn offset_in_block(program: &Program, entry: Addr) -> Option<u64> {
    of_function(program, entry, MAX_WRAPPERS)
}

/// The offset for the function that `call` leads to. `wrappers` is how many more functions may be entered.
fn of_callee(program: &Program, module: &Loaded, call: &Operation, wrappers: usize) -> Option<u64> {
    if Disassembly(module).callee_name(call).is_some_and(|name| requested_size(&name).is_some()) {
        return Some(0);
    }
    of_function(program, target_of(program, module, call)?, wrappers.checked_sub(1)?)
}

fn of_function(program: &Program, entry: Addr, wrappers: usize) -> Option<u64> {
    let module = program.module_at(entry)?;
    if module.symbol_at(entry).is_some_and(|symbol| requested_size(&Image::readable_name(symbol)).is_some()) {
        return Some(0);
    }
    let (code, result) = (Disassembly(module), PointerLocation::Register(arch::RESULT_REGISTER));
    let function = code.function_with(code.part_at(entry)?);
    let tail_calls = function.tail_calls().map(|jump| of_callee(program, module, jump, wrappers));
    let mut offsets: BTreeSet<u64> = tail_calls.collect::<Option<_>>()?;
    let returns = function.operations().filter(|operation| operation.control == Control::Return);
    // Each waiting item is an address, where the pointer is just before it, and what is added from there on.
    let (mut waiting, mut seen) =
        (Vec::from_iter(returns.map(|exit| (exit.addr, result, 0u64))), FxHashSet::default());
    while let Some((pc, location, added)) = waiting.pop() {
        if pc == function.entry || seen.len() > MAX_STEPS {
            return None;
        }
        if !seen.insert((pc, location, added)) {
            continue;
        }
        for operation in function.predecessors(pc, &|_| true) {
            if matches!(operation.control, Control::Call(_)) && location == result {
                offsets.insert(added.wrapping_add(of_callee(program, module, &operation, wrappers)?));
                continue;
            }
            // Any callee may change a static variable.
            if matches!((operation.control, location), (Control::Call(_), PointerLocation::Static(_))) {
                return None;
            }
            let sources = location.before(&operation)?.into_iter();
            waiting.extend(sources.map(|(source, more)| (operation.addr, source, added.wrapping_add(more))));
        }
    }
    if offsets.len() == 1 { offsets.pop_first() } else { None }
}
