//! Every way out of a call, through its tail calls too, and the code on those ways.

use crate::arch::{self, Cell, Control, Effect, Formula, Operation};
use crate::model::{Addr, AddrRange, Entrance, Exit, Hooked, Input};
use crate::symbols::{FrameRule, Relocation, SymbolKind};
use crate::target::{Disassembly, Loaded, Program};

/// With more, a debug register at the return address is the cheaper way.
const MAX_EXITS: usize = 32;
const MAX_FUNCTIONS: usize = 64;
const MAX_INSTRUCTION_BYTES: u64 = 16;

/// Whether the instruction at `addr` is known to do the same under a uprobe.
fn is_safe(program: &Program, addr: Addr) -> bool {
    let code = program.module_at(addr).and_then(|it| it.image.elf.as_ref()?.bytes_at(it.linked(addr)));
    code.is_some_and(arch::is_safe_under_uprobe)
}

/// Whether a uprobe can stand at a function's entry `addr`. Its thread is held only after that instruction,
/// which therefore must not be an access that a watch could be waiting for.
pub(super) fn can_probe(program: &Program, addr: Addr, sees_reads: bool) -> bool {
    let first =
        program.module_at(addr).and_then(|it| Disassembly(it).operations(addr, MAX_INSTRUCTION_BYTES).next());
    let is_harmless = |access: &arch::MemoryAccess| match access.address.map(|form| form.base) {
        Some(Some(arch::STACK_POINTER)) => true,
        Some(None) => !access.writes,
        _ => !access.writes && !sees_reads,
    };
    is_safe(program, addr)
        && first.is_some_and(|it| it.control != Control::Return && it.accesses.iter().all(is_harmless))
}

/// Where to catch the calls of `hooked`. The kernel must step a thread over most instructions under a
/// uprobe, which takes a debug trap, but it does a push or a jump itself.
pub(super) fn entrance(program: &Program, hooked: &Hooked, exits: &[Exit]) -> Entrance {
    let terms =
        hooked.blocks.iter().flat_map(|it| std::iter::once(&it.start).chain(&it.size)).chain(&hooked.pick);
    let is_needed = |number| {
        arch::PRESERVED.contains(&number)
            || terms.clone().any(|term| term.uses(|it| it == Input::AtEntry(number)))
    };
    // Where the return address comes in a register, it may be signed by then.
    let cheaper = || {
        arch::LINK_REGISTER.is_none().then_some(())?;
        let code = Disassembly(program.module_at(hooked.addr)?);
        let (function, mut depth) = (code.function_with(code.part_at(hooked.addr)?), 0u64);
        for operation in function.operations().filter(|it| it.addr >= hooked.addr) {
            let is_joined =
                operation.addr != hooked.addr && function.predecessors(operation.addr, &|_| true).len() > 1;
            let writes = operation.accesses.iter().any(|it| it.writes);
            match operation.control {
                _ if is_joined || exits.iter().any(|exit| exit.addr == operation.addr) => return None,
                Control::Jump(Some(_)) | Control::Branch(_) => {}
                Control::Next if writes && operation.changes(Cell::General(arch::STACK_POINTER)) => {}
                Control::Next if !writes => {
                    for Effect { to, formula } in &operation.effects {
                        match (to.cell, formula) {
                            (Cell::General(arch::STACK_POINTER), Formula::Sum(form))
                                if form.base == Some(arch::STACK_POINTER) && form.index.is_none() =>
                            {
                                depth = depth.wrapping_sub(form.displacement);
                            }
                            (Cell::General(number), _) if is_needed(number) => return None,
                            _ => {}
                        }
                    }
                    continue;
                }
                _ => return None,
            }
            return Some(Entrance { addr: operation.addr, depth });
        }
        None
    };
    cheaper().filter(|it| is_safe(program, it.addr)).unwrap_or(Entrance { addr: hooked.addr, depth: 0 })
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

pub(super) struct Paths<'a> {
    program: &'a Program,
    /// Functions with hooks of their own, which take a call over when it jumps to them.
    others: &'a [Addr],
    /// A block counts as handed out before it is cleared.
    ends_at_memset: bool,
    pub code: Vec<AddrRange>,
    /// `None` if some jump may leave for code that is not known, or some exit cannot have a uprobe.
    pub exits: Option<Vec<Exit>>,
}

impl<'a> Paths<'a> {
    pub fn from(program: &'a Program, entry: Addr, others: &'a [Addr], ends_at_memset: bool) -> Self {
        let mut paths = Self { program, others, ends_at_memset, code: Vec::new(), exits: Some(Vec::new()) };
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

    /// Takes in the function at `addr`, and gives where its tail calls lead.
    fn visit(&mut self, addr: Addr) -> Option<Vec<Addr>> {
        let module = self.program.module_at(addr)?;
        let function = Disassembly(module).function_with(Disassembly(module).part_at(addr)?);
        self.code.extend(Some(function.ranges()).filter(|all| all.iter().any(|it| it.contains(addr)))?);
        for exit in function.operations().filter(|it| it.control == Control::Return) {
            self.add_exit(exit.addr, arch::RESULT_REGISTER);
        }
        let mut targets = Vec::new();
        for jump in function.tail_calls() {
            match target_of(self.program, module, jump) {
                _ if self.ends_at_memset && self.is_to_memset(module, jump) => {
                    self.add_exit(jump.addr, arch::ARGUMENTS[0]);
                }
                Some(target) => targets.extend(Some(target).filter(|it| !self.others.contains(it))),
                None if may_have_no_frame(module, jump.addr) => self.exits = None,
                None => {}
            }
        }
        Some(targets)
    }

    fn is_to_memset(&self, module: &Loaded, jump: &Operation) -> bool {
        let code = Disassembly(module);
        // The C library calls its own by a slot that has only the address of the IFUNC.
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
pub(super) fn target_of(program: &Program, module: &Loaded, jump: &Operation) -> Option<Addr> {
    let code = Disassembly(module);
    if let Control::Call(Some(to)) | Control::Jump(Some(to)) | Control::Branch(to) = jump.control
        && !code.is_stub(to)
    {
        return Some(to);
    }
    // Any other word is a variable, and may lead elsewhere at the next call.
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
