//! Finds where uprobes can stand to see a call begin and return.
//!
//! tripline never rewrites a return address, as a uretprobe does: that breaks exceptions, and breaks the program
//! if tripline dies. Instead a uprobe stands on each *exit* of a function and of the functions that it tail-calls,
//! and a return is paired with its call by the stack pointer and the return address. Where the exits are not all
//! known, the caller falls back to a debug register at the return address.

use crate::arch::{self, Cell, CellWrite, Control, Formula, Operation};
use crate::model::{Addr, AddrRange, Entrance, Exit, HookRole, Hooked, Input};
use crate::symbols::{FrameRule, Relocation, SymbolKind};
use crate::target::{Disassembly, Loaded, Program};

/// With more exits than this, a debug register at the return address is cheaper than uprobes.
const MAX_EXITS: usize = 32;
/// Tail calls are followed into at most this many functions.
const MAX_FUNCTIONS: usize = 64;
const MAX_INSTRUCTION_BYTES: u64 = 16;

pub fn instruction_at(module: &Loaded, addr: Addr) -> Option<Operation> {
    Disassembly(module).operations(addr, MAX_INSTRUCTION_BYTES).next()
}

/// Whether the instruction at `addr` is known to behave the same under a uprobe.
fn is_safe(program: &Program, addr: Addr) -> bool {
    let Some(module) = program.module_at(addr) else { return false };
    let code = module.image.elf.as_ref().and_then(|elf| elf.bytes_at(module.linked(addr)));
    code.is_some_and(arch::is_safe_under_uprobe)
}

/// Whether a uprobe can stand at a function's entry `addr`. The thread is held only after that instruction has
/// run, so the instruction must not be an access that the watch could be waiting for. `sees_reads` is true if that
/// includes reads.
pub fn can_probe(program: &Program, addr: Addr, sees_reads: bool) -> bool {
    let first = program.module_at(addr).and_then(|module| instruction_at(module, addr));
    let is_harmless = |access: &arch::MemoryAccess| match access.address.map(|form| form.base) {
        Some(Some(arch::STACK_POINTER)) => true,
        Some(None) => !access.writes,
        _ => !access.writes && !sees_reads,
    };
    let is_fit =
        |first: Operation| first.control != Control::Return && first.accesses.iter().all(is_harmless);
    is_safe(program, addr) && first.is_some_and(is_fit)
}

/// Where to put the uprobe that catches the calls of `hooked`. The kernel must single-step most instructions under
/// a uprobe, which costs a debug trap, but it emulates a push or a jump. So one of those is preferred.
pub fn entrance(program: &Program, hooked: &Hooked, exits: &[Exit]) -> Entrance {
    // Where the return address comes in a register, it may have been signed by the first push.
    let cheaper = if arch::LINK_REGISTER.is_none() { first_emulated(program, hooked, exits) } else { None };
    cheaper.filter(|later| is_safe(program, later.addr)).unwrap_or(Entrance { addr: hooked.addr, depth: 0 })
}

/// The first push or jump of `hooked`, if every call passes it exactly once with the registers that the hook needs
/// still unchanged.
fn first_emulated(program: &Program, hooked: &Hooked, exits: &[Exit]) -> Option<Entrance> {
    const STACK: Cell = Cell::General(arch::STACK_POINTER);
    let of_blocks = hooked.blocks.iter().flat_map(|block| std::iter::once(&block.start).chain(&block.size));
    let terms: Vec<_> = of_blocks.chain(&hooked.pick).collect();
    let is_used = |number| terms.iter().any(|term| term.uses(|input| input == Input::AtEntry(number)));
    let code = Disassembly(program.module_at(hooked.addr)?);
    let (function, mut depth) = (code.function_with(code.part_at(hooked.addr)?), 0u64);
    for operation in function.operations().filter(|operation| operation.addr >= hooked.addr) {
        let addr = operation.addr;
        let is_joined = addr != hooked.addr && function.predecessors(addr, &|_| true).len() > 1;
        let writes = operation.accesses.iter().any(|access| access.writes);
        match operation.control {
            _ if is_joined || exits.iter().any(|exit| exit.addr == addr) => return None,
            Control::Jump(Some(_)) | Control::Branch(_) => return Some(Entrance { addr, depth }),
            Control::Next if writes && operation.changes(STACK) => return Some(Entrance { addr, depth }),
            Control::Next if !writes => {}
            _ => return None,
        }
        for CellWrite { to, formula } in &operation.effects {
            match (to.cell, formula) {
                (STACK, Formula::Sum(form))
                    if form.base == Some(arch::STACK_POINTER) && form.index.is_none() =>
                {
                    depth = depth.wrapping_sub(form.displacement);
                }
                (Cell::General(number), _) if arch::PRESERVED.contains(&number) || is_used(number) => {
                    return None;
                }
                _ => {}
            }
        }
    }
    None
}

/// Whether the stack at `pc` is as a function's caller left it. If not, no jump there is a tail call.
fn may_have_no_frame(module: &Loaded, pc: Addr) -> bool {
    match module.image.unwind_row(module.linked(pc)).map(|row| row.frame_address) {
        Some(FrameRule::RegisterPlus(register, offset)) => {
            (register, offset) == (arch::STACK_POINTER.into(), arch::CALL_PUSHES as i64)
        }
        _ => true,
    }
}

/// The code that a call can run through before it returns, not counting the functions that it calls.
pub struct Paths<'a> {
    program: &'a Program,
    /// Functions with hooks of their own, which take a call over when it jumps to them.
    others: &'a [Addr],
    /// What the function's hook is for.
    role: HookRole,
    /// The function itself, and those that it reaches by tail calls.
    pub code: Vec<AddrRange>,
    /// `None` if some jump may leave for code that is not known, or some exit cannot have a uprobe.
    pub exits: Option<Vec<Exit>>,
}

impl<'a> Paths<'a> {
    /// Follows the function at `entry` through its tail calls.
    pub fn of(program: &'a Program, entry: Addr, others: &'a [Addr], role: HookRole) -> Self {
        let mut paths = Self { program, others, role, code: Vec::new(), exits: Some(Vec::new()) };
        let (mut waiting, mut budget) = (vec![entry], 0..MAX_FUNCTIONS);
        while let Some(addr) = waiting.pop() {
            if !paths.code.iter().any(|code| code.contains(addr)) {
                match budget.next().and_then(|_| paths.visit(addr)) {
                    Some(targets) => waiting.extend(targets),
                    None => paths.exits = None,
                }
            }
        }
        let is_unfit = |exit: &Exit| exit.addr == entry || !is_safe(program, exit.addr);
        paths.exits.take_if(|exits| exits.len() > MAX_EXITS || exits.iter().any(is_unfit));
        paths
    }

    fn add_exit(&mut self, addr: Addr, result: u8) {
        self.exits.iter_mut().for_each(|exits| exits.push(Exit { addr, result }));
    }

    /// Adds the function at `addr` with its exits, and returns where its tail calls lead.
    fn visit(&mut self, addr: Addr) -> Option<Vec<Addr>> {
        let module = self.program.module_at(addr)?;
        let function = Disassembly(module).function_with(Disassembly(module).part_at(addr)?);
        self.code.extend(Some(function.ranges()).filter(|all| all.iter().any(|range| range.contains(addr)))?);
        for exit in function.operations().filter(|operation| operation.control == Control::Return) {
            self.add_exit(exit.addr, arch::RESULT_REGISTER);
        }
        let mut targets = Vec::new();
        for jump in function.tail_calls() {
            match target_of(self.program, module, jump) {
                // An allocator's block counts as handed out before `calloc` clears it, so that jump is an exit.
                _ if self.role == HookRole::Allocates && self.is_to_memset(module, jump) => {
                    self.add_exit(jump.addr, arch::ARGUMENTS[0]);
                }
                Some(target) if !self.others.contains(&target) => targets.push(target),
                None if may_have_no_frame(module, jump.addr) => self.exits = None,
                _ => {}
            }
        }
        Some(targets)
    }

    fn is_to_memset(&self, module: &Loaded, jump: &Operation) -> bool {
        let code = Disassembly(module);
        // The C library calls its own `memset` through a GOT entry whose relocation has only the IFUNC's address.
        let is_own = |slot: Addr| {
            let resolver = module.image.own_symbols().named("memset").map(|entry| entry.addr);
            module.image.relocations().iter().any(|(at, relocation)| {
                module.live(*at) == slot && Some(relocation) == resolver.map(Relocation::Indirect).as_ref()
            })
        };
        matches!(jump.control, Control::Jump(_))
            && (code.callee_name(jump).is_some_and(|name| name == "memset")
                || code.slot_of(jump).is_some_and(is_own))
    }
}

/// Where a call or a jump in `module` leads, also through the PLT or the GOT.
pub fn target_of(program: &Program, module: &Loaded, jump: &Operation) -> Option<Addr> {
    let code = Disassembly(module);
    if let Control::Call(Some(to)) | Control::Jump(Some(to)) | Control::Branch(to) = jump.control
        && !code.is_stub(to)
    {
        return Some(to);
    }
    // A pointer outside the GOT is a variable, and may lead elsewhere at the next call.
    let slot = code.slot_of(jump).filter(|&slot| code.lies_in(slot, &[".got", ".got.plt"]))?;
    let is_bound = |&to: &Addr| program.module_at(to).is_some() && !code.is_stub(to);
    program.memory.pointer(slot).filter(is_bound).or_else(|| {
        let name = code.callee_name(jump)?;
        let (module, entry) = program.modules.iter().find_map(|module| {
            Some((module, module.image.own_symbols().named(&name).filter(|entry| entry.exported)?))
        })?;
        (entry.kind == SymbolKind::Function).then(|| module.live(entry.addr))
    })
}
