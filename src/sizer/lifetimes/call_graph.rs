//! Reads from a module's machine code what each function calls, which static variables it uses, and which
//! arguments it reads.
//!
//! Functions are found by the unwind tables, so this works on stripped files too. Calls through a pointer are not
//! followed. Drawing conclusions about an allocator from these facts is left to `allocator_code`.

use super::exits::{instruction_at, target_of};
use crate::arch::{self, AddressForm, Cell, Control, Formula, Operation};
use crate::model::{Addr, AddrRange};
use crate::sizer::lookup::cells_read;
use crate::target::{Disassembly, Loaded, Program};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

/// A walk of the graph stops after this many functions.
const MAX_FUNCTIONS: usize = 1000;
/// The search for a function's arguments stops after this many instructions.
const MAX_INSTRUCTIONS: usize = 2000;

const PAGE_BYTES: u64 = 4096;

/// A function, or a part that the compiler has moved out of one.
pub struct FunctionNode {
    pub code: AddrRange,
    /// Where the function's calls and its jumps to other code lead, within the module.
    pub targets: BTreeSet<Addr>,
    /// The fixed addresses that the function writes to or computes.
    pub written_or_taken: BTreeSet<Addr>,
    /// The fixed addresses that the function reads.
    pub read: BTreeSet<Addr>,
    /// False for a function such as `abort`.
    pub can_return: bool,
}

/// The functions of one module, each decoded when it is first asked for.
pub struct CallGraph<'a> {
    program: &'a Program,
    module: &'a Loaded,
    nodes: RefCell<FxHashMap<Addr, Rc<FunctionNode>>>,
}

impl FunctionNode {
    /// Records the fixed addresses that `operation` uses. `constants` has the registers that earlier instructions
    /// have loaded with an address, as arm64 does with the page of a variable.
    fn note_addresses(&mut self, operation: &Operation, constants: &mut FxHashMap<u8, u64>) {
        let fixed = |form: &AddressForm| {
            let base = form.base.map_or(Some(0), |base| constants.get(&base).copied())?;
            Some(Addr::new(base.wrapping_add(form.displacement)))
        };
        for access in &operation.accesses {
            let addresses = if access.writes { &mut self.written_or_taken } else { &mut self.read };
            addresses.extend(access.address.as_ref().and_then(fixed));
        }
        for effect in &operation.effects {
            self.written_or_taken.extend(match &effect.formula {
                Formula::Constant(value) if !value.is_multiple_of(PAGE_BYTES) => Some(Addr::new(*value)),
                Formula::Sum(form) => fixed(form),
                _ => None,
            });
        }
        for effect in &operation.effects {
            match (effect.to.cell, &effect.formula) {
                (_, Formula::Extension { .. }) => {}
                (Cell::General(number), Formula::Constant(value)) => drop(constants.insert(number, *value)),
                (Cell::General(number), _) => drop(constants.remove(&number)),
                _ => {}
            }
        }
    }
}

/// The registers and memory operands whose values `operation` uses. A push does not count, because compilers push
/// an arbitrary register to align the stack.
fn cells_used(operation: &Operation) -> Vec<Cell> {
    let mut cells: Vec<Cell> = operation.subject.iter().map(|lane| lane.cell).collect();
    if !operation.changes(Cell::General(arch::STACK_POINTER)) {
        cells.extend(operation.effects.iter().flat_map(|effect| cells_read(&effect.formula)));
    }
    let addresses = operation.accesses.iter().filter_map(|access| access.address);
    cells.extend(addresses.flat_map(|form| cells_read(&Formula::Sum(form))));
    cells
}

impl<'a> CallGraph<'a> {
    pub fn new(program: &'a Program, module: &'a Loaded) -> Self {
        Self { program, module, nodes: RefCell::default() }
    }

    /// Where a call or a jump leads, unless that is unknown or in another file.
    fn target(&self, operation: &Operation) -> Option<Addr> {
        target_of(self.program, self.module, operation).filter(|&to| self.module.extent().contains(to))
    }

    /// The function that has code at `addr`.
    pub fn node(&self, addr: Addr) -> Option<Rc<FunctionNode>> {
        let disassembly = Disassembly(self.module);
        let code = self.module.live_range(disassembly.part_at(addr)?);
        if !code.contains(addr) || disassembly.is_stub(addr) {
            return None;
        }
        Some(self.nodes.borrow_mut().entry(code.addr).or_insert_with(|| self.decode(code).into()).clone())
    }

    fn decode(&self, code: AddrRange) -> FunctionNode {
        let (targets, written_or_taken, read, mut constants) = Default::default();
        let mut node = FunctionNode { code, targets, written_or_taken, read, can_return: false };
        for operation in Disassembly(self.module).operations(code.addr, code.len) {
            node.note_addresses(&operation, &mut constants);
            match operation.control {
                Control::Jump(Some(to)) | Control::Branch(to) if code.contains(to) => {}
                Control::Jump(_) | Control::Branch(_) => {
                    node.can_return = true;
                    node.targets.extend(self.target(&operation));
                }
                Control::Call(_) => node.targets.extend(self.target(&operation)),
                Control::Return => node.can_return = true,
                Control::Next | Control::SystemCall | Control::Trap => {}
            }
        }
        node
    }

    /// The functions at `entries`, and those that they reach by at most `depth` calls. The functions that never
    /// return are left out: they report errors, with code that the whole program shares.
    pub fn reached_from(
        &self,
        entries: impl IntoIterator<Item = Addr>,
        depth: usize,
    ) -> Vec<Rc<FunctionNode>> {
        let (mut reached, mut seen, mut next) = (Vec::new(), FxHashSet::default(), Vec::from_iter(entries));
        for _ in 0..=depth {
            for node in std::mem::take(&mut next).into_iter().filter_map(|addr| self.node(addr)) {
                if node.can_return && reached.len() < MAX_FUNCTIONS && seen.insert(node.code.addr) {
                    next.extend(&node.targets);
                    reached.push(node);
                }
            }
        }
        reached
    }

    /// The functions that lie within `distance` bytes of one of `addresses`.
    pub fn near(&self, addresses: &BTreeSet<Addr>, distance: u64) -> Vec<Rc<FunctionNode>> {
        let (mut nodes, mut cursor) = (Vec::new(), self.module.extent().addr);
        for addr in addresses {
            cursor = cursor.max(addr.saturating_sub(distance));
            while cursor < addr.saturating_add(distance).min(self.module.extent().end()) {
                let node = self.node(cursor);
                cursor = node.as_ref().map_or(cursor + 1, |node| node.code.end());
                nodes.extend(node);
            }
        }
        nodes
    }

    /// Whether `addr` lies among the file's writable static variables.
    pub fn is_variable(&self, addr: Addr) -> bool {
        Disassembly(self.module).lies_in(addr, &[".data", ".bss"])
    }

    /// The argument registers that the function at `entry` reads before it overwrites them, itself or in the
    /// first function that it calls on each path. They come in the order of the arguments.
    pub fn arguments_read(&self, entry: Addr) -> Vec<u8> {
        let (mut read, mut seen) = (BTreeSet::new(), FxHashSet::default());
        let mut paths = vec![(entry, arch::ARGUMENTS.to_vec())];
        while let Some((pc, mut intact)) = paths.pop() {
            if intact.is_empty() || seen.len() >= MAX_INSTRUCTIONS || !seen.insert((pc, intact.clone())) {
                continue;
            }
            let Some(operation) = instruction_at(self.module, pc) else { continue };
            if !matches!(operation.control, Control::Call(_)) {
                let used = cells_used(&operation);
                read.extend(intact.iter().copied().filter(|&number| used.contains(&Cell::General(number))));
                intact.retain(|&number| !operation.changes(Cell::General(number)));
            }
            if matches!(operation.control, Control::Call(_) | Control::Jump(_) | Control::Branch(_)) {
                paths.extend(self.target(&operation).map(|to| (to, intact.clone())));
            }
            if matches!(operation.control, Control::Next | Control::Branch(_)) {
                paths.push((operation.next(), intact));
            }
        }
        arch::ARGUMENTS.into_iter().filter(|number| read.contains(number)).collect()
    }
}
