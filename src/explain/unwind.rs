//! Walks a user stack by call frame information, and by frame pointers where there is none.

use super::{KnownCode, View};
use crate::arch;
use crate::model::{Addr, AddrRange, Environment, Input, Registers, Term};
use crate::symbols::{FileRange, FrameRule, Image, UnwindRow};
use crate::target::{Loaded, Memory};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use std::cell::RefCell;

const MAX_FRAMES: usize = 512;
const PAGE: u64 = 4096;
/// Nothing of interest lies beyond these, and naming the C library's start-up code is slow.
const OUTERMOST: [&str; 4] = ["main", "runtime.goexit", "runtime.goexit.abi0", "runtime.mstart.abi0"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub pc: Addr,
    /// `pc` is a return address, so the code that it stands for is just before it.
    pub is_return: bool,
    pub frame_address: Option<Addr>,
}

impl Step {
    pub fn code(self) -> Addr {
        self.pc.wrapping_sub(self.is_return.into())
    }
}

/// A frame with the registers that it will go on with. In a caller, only the preserved ones mean anything.
#[derive(Clone, Copy)]
pub struct LiveFrame {
    pub step: Step,
    pub registers: Registers,
}

#[derive(Default)]
pub struct Unwound {
    pub steps: SmallVec<[Step; 32]>,
    pub truncated: bool,
}

/// How to leave the frame at one address.
struct Rule {
    how: How,
    /// For a function that has called on another stack: its stack pointer on its own.
    before_switch: Vec<Term>,
    outermost: bool,
}

enum How {
    Table(UnwindRow),
    /// The kernel saved the interrupted registers this far above the stack pointer.
    SignalReturn(u64),
    FramePointer,
}

/// The bytes copied at the trap; and beyond them live memory, if the thread is held.
struct StackMemory<'a> {
    start: Addr,
    copied: &'a [u8],
    live: Option<&'a Memory>,
    page: RefCell<(Addr, Vec<u8>)>,
}

impl<'a> StackMemory<'a> {
    fn new(start: Addr, copied: &'a [u8], live: Option<&'a Memory>) -> Self {
        // No page starts at 1, so nothing is cached yet.
        Self { start, copied, live, page: RefCell::new((Addr::new(1), Vec::new())) }
    }

    fn word(&self, addr: Addr) -> Option<u64> {
        let within = |bytes: &[u8], start: Addr| {
            Some(u64::from_le_bytes(*bytes.get(addr.checked_offset_from(start)? as usize..)?.first_chunk()?))
        };
        within(self.copied, self.start).or_else(|| {
            let (memory, mut page) = (self.live?, self.page.borrow_mut());
            let start = addr.align_down(PAGE);
            if page.0 != start {
                *page = (start, memory.vector(AddrRange { addr: start, len: PAGE }).unwrap_or_default());
            }
            within(&page.1, page.0).or_else(|| memory.word(addr))
        })
    }
}

struct Frame<'a> {
    registers: &'a Registers,
    address: Option<Addr>,
    stack: &'a StackMemory<'a>,
}

impl Environment for Frame<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        match input {
            Input::Register(number) if usize::from(number) < arch::REGISTER_NAMES.len() => {
                Some(self.registers.general[usize::from(number)])
            }
            Input::Register(_) => Some(self.registers.pc),
            _ => self.address.map(Addr::get),
        }
    }

    fn load(&self, addr: Addr, _len: u8) -> Option<u128> {
        self.stack.word(addr).map(u128::from)
    }
}

impl Frame<'_> {
    fn value(&self, rule: &FrameRule) -> Option<u64> {
        match rule {
            FrameRule::Undefined => None,
            FrameRule::Saved(offset) => self.stack.word(self.address?.wrapping_add_signed(*offset)),
            FrameRule::RegisterPlus(register, offset) => {
                Some(self.input(Input::Register(*register))?.wrapping_add_signed(*offset))
            }
            FrameRule::Computed(term) => term.evaluate(self),
        }
    }

    fn caller_by_table(&self, row: &UnwindRow) -> Option<Caller> {
        let (mut sp, mut restored) = (self.address?.get(), SmallVec::new());
        let mut returns_to = arch::LINK_REGISTER.map(|link| self.registers.general[usize::from(link)]);
        for (register, rule) in &row.registers {
            let value = self.value(rule);
            if *register == row.return_register {
                returns_to = if matches!(rule, FrameRule::Undefined) {
                    Some(0)
                } else {
                    value.filter(|&addr| addr != 0)
                };
            }
            // In an epilogue, a register whose slot is below the stack pointer is already restored.
            match value.filter(|_| usize::from(*register) < arch::REGISTER_NAMES.len()) {
                Some(value) if *register == u16::from(arch::STACK_POINTER) => sp = value,
                Some(value) => restored.push((*register as u8, value)),
                None => {}
            }
        }
        Some(Caller { pc: arch::code_address(returns_to?), sp, restored })
    }

    fn caller_by_frame_pointer(&self) -> Option<Caller> {
        let record = self.registers.addr_in(arch::FRAME_POINTER);
        if record.is_null() {
            return Some(Caller::default());
        }
        let sp = record.get().checked_add(16)?;
        let restored = smallvec![(arch::FRAME_POINTER, self.stack.word(record)?)];
        Some(Caller { pc: arch::code_address(self.stack.word(record + 8)?), sp, restored })
    }

    fn interrupted(&self, offset: u64) -> Option<Caller> {
        let saved = |index: usize| {
            self.stack.word(arch::stack_pointer(self.registers).wrapping_add(offset + 8 * index as u64))
        };
        let mut caller = Caller { pc: saved(arch::SIGNAL_LAYOUT.len())?, ..Caller::default() };
        for (index, &number) in arch::SIGNAL_LAYOUT.iter().enumerate() {
            match number {
                arch::STACK_POINTER => caller.sp = saved(index)?,
                _ => caller.restored.push((number, saved(index)?)),
            }
        }
        Some(caller)
    }
}

/// How a caller's registers differ from its callee's. Copying them all would cost more than the step does.
#[derive(Default)]
struct Caller {
    /// 0 at the end of the stack.
    pc: u64,
    sp: u64,
    restored: SmallVec<[(u8, u64); 6]>,
}

impl Caller {
    fn restore(&self, registers: &mut Registers) {
        for &(number, value) in &self.restored {
            registers.general[usize::from(number)] = value;
        }
        (registers.pc, registers.general[usize::from(arch::STACK_POINTER)]) = (self.pc, self.sp);
    }
}

/// What holds at the first instruction of every function, and so of one that has no unwind table.
fn row_at_entry() -> UnwindRow {
    let return_register = arch::LINK_REGISTER.map_or(arch::REGISTER_NAMES.len() as u16, u16::from);
    let pushed = arch::CALL_PUSHES as i64;
    UnwindRow {
        code: FileRange { start: 0, len: 0 },
        function: FileRange { start: 0, len: 0 },
        frame_address: FrameRule::RegisterPlus(arch::STACK_POINTER.into(), pushed),
        registers: Vec::from_iter((pushed > 0).then_some((return_register, FrameRule::Saved(-pushed)))),
        return_register,
        signal_frame: false,
    }
}

/// The unwind row for a thread that has just run past the end of its function's table. glibc ends the tables of
/// `clone` and of the signal trampoline at their system call, because the stack may be another one afterwards.
/// For a thread that is inside that system call, the last row still holds.
fn row_just_before(module: &Loaded, step: Step) -> Option<UnwindRow> {
    const MAX_BYTES_PAST_TABLE: u64 = 12;
    if step.is_return {
        return None;
    }
    let function_at = |addr| module.symbol_at(addr).map(|symbol| symbol.addr);
    let earlier = (1..=MAX_BYTES_PAST_TABLE).map(|distance| step.pc.wrapping_sub(distance));
    let mut in_function = earlier.take_while(|&addr| function_at(addr) == function_at(step.pc));
    in_function.find_map(|addr| module.image.unwind_row(module.linked(addr)))
}

fn find_rule(view: View, step: Step) -> Rule {
    let Some(module) = view.mappings.code_at(step.code()) else {
        return Rule { how: How::FramePointer, before_switch: Vec::new(), outermost: false };
    };
    let code = module.image.elf.as_ref().and_then(|elf| elf.bytes_at(module.linked(step.pc)));
    let how = (code.and_then(arch::signal_context_offset).map(How::SignalReturn))
        .or_else(|| module.image.unwind_row(module.linked(step.code())).map(How::Table));
    let is_at_entry = || module.symbol_at(step.code()).is_some_and(|it| module.live(it.addr) == step.code());
    let how = how.or_else(|| is_at_entry().then(|| How::Table(row_at_entry())));
    let how = how.or_else(|| row_just_before(module, step).map(How::Table));
    let is_library = module.image.elf.as_ref().is_some_and(|elf| elf.soname.is_some());
    let outermost = !is_library
        && module
            .symbol_at(step.code())
            .is_some_and(|entry| OUTERMOST.contains(&Image::readable_name(entry).as_str()));
    // No call comes before a function's first instruction: a coroutine was started with this return address.
    let starts_function = || {
        module
            .image
            .unwind_row(module.linked(step.pc))
            .is_some_and(|row| row.function.start == module.linked(step.pc))
    };
    let outermost = outermost || how.is_none() && step.is_return && starts_function();
    let stack_pointer = Term::Input(Input::Register(arch::STACK_POINTER.into()));
    let symbol = (step.is_return && !is_library).then(|| module.symbol_at(step.code())).flatten();
    let before_switch = symbol
        .map_or_else(Vec::new, |it| module.image.runtime().stacks_before_switch(&it.name, &stack_pointer));
    Rule { how: how.unwrap_or(How::FramePointer), before_switch, outermost }
}

/// The caller's registers, for a thread whose call has led to no code. `None` if a return has led there.
fn caller_of_nothing(view: View, registers: &Registers) -> Option<Registers> {
    let (mut caller, sp) = (*registers, arch::stack_pointer(registers));
    let (returns_to, last_return) = match arch::LINK_REGISTER {
        Some(link) => (registers.addr_in(link), Some(registers.addr_in(link))),
        None => {
            caller.general[usize::from(arch::STACK_POINTER)] = sp.get().wrapping_add(8);
            (view.memory.pointer(sp)?, view.memory.pointer(sp.wrapping_sub(8)))
        }
    };
    caller.pc = arch::code_address(returns_to.get());
    let (code, start, _) = super::accessor::code_around(view, caller.pc_addr().wrapping_sub(1))?;
    // An old zero below the stack pointer is too common to tell of a return.
    let has_returned =
        last_return == Some(registers.pc_addr()) && (registers.pc != 0 || returns_to.is_null());
    let follows_call =
        arch::LINK_REGISTER.is_some() || arch::first_call_of(&code, start, caller.pc_addr()).is_some();
    (follows_call && !has_returned && view.mappings.is_code(caller.pc_addr())).then_some(caller)
}

#[derive(Default)]
pub(super) struct Unwinder {
    known_code: KnownCode,
    rules: FxHashMap<Addr, Rule>,
}

impl Unwinder {
    pub fn known_code(&self) -> &KnownCode {
        &self.known_code
    }

    fn rule(&mut self, view: View, step: Step) -> &Rule {
        self.rules.entry(step.code()).or_insert_with(|| {
            self.known_code.insert(step.code());
            find_rule(view, step)
        })
    }

    /// The canonical frame address of a held thread's innermost frame.
    pub fn frame_address(&mut self, view: View, registers: &Registers) -> Option<Addr> {
        let step = Step { pc: registers.pc_addr(), is_return: false, frame_address: None };
        let How::Table(row) = &self.rule(view, step).how else {
            return None;
        };
        let stack = StackMemory::new(Addr::NULL, &[], Some(view.memory));
        Frame { registers, address: None, stack: &stack }.value(&row.frame_address).map(Addr::new)
    }

    /// `copied` is the stack from the stack pointer up. With `live`, memory is as it was at the trap.
    pub fn unwind(&mut self, view: View, registers: &Registers, copied: &[u8], live: bool) -> Unwound {
        let stack = StackMemory::new(arch::stack_pointer(registers), copied, live.then_some(view.memory));
        let mut steps = SmallVec::new();
        let is_whole = self.walk(view, (*registers, false), &stack, |step, _| steps.push(step));
        Unwound { steps, truncated: !is_whole }
    }

    /// The frames of a held thread, and whether the outer ones could not be found. Where a bad call has led
    /// to no code, its caller comes next.
    pub fn live_frames(&mut self, view: View, registers: &Registers) -> (Vec<LiveFrame>, bool) {
        let (stack, mut frames) = (StackMemory::new(Addr::NULL, &[], Some(view.memory)), Vec::new());
        let mut start = (*registers, false);
        if !view.mappings.is_code(registers.pc_addr()) {
            let step = Step { pc: registers.pc_addr(), is_return: false, frame_address: None };
            frames.push(LiveFrame { step, registers: *registers });
            let Some(caller) = caller_of_nothing(view, registers) else { return (frames, true) };
            start = (caller, true);
        }
        let is_whole =
            self.walk(view, start, &stack, |step, &registers| frames.push(LiveFrame { step, registers }));
        (frames, !is_whole)
    }

    /// Tells whether it got to the outermost frame.
    fn walk(
        &mut self,
        view: View,
        (mut registers, mut is_return): (Registers, bool),
        stack: &StackMemory,
        mut visit: impl FnMut(Step, &Registers),
    ) -> bool {
        for _ in 0..MAX_FRAMES {
            let mut step = Step { pc: registers.pc_addr(), is_return, frame_address: None };
            let rule = self.rule(view, step);
            if !rule.before_switch.is_empty() {
                let frame = Frame { registers: &registers, address: None, stack };
                let Some(sp) = rule.before_switch.iter().find_map(|term| term.evaluate(&frame)) else {
                    visit(step, &registers);
                    break;
                };
                registers.general[usize::from(arch::STACK_POINTER)] = sp;
            }
            let mut frame = Frame { registers: &registers, address: None, stack };
            let (caller, crosses_signal) = match &rule.how {
                How::Table(row) => {
                    frame.address = frame.value(&row.frame_address).map(Addr::new);
                    (frame.caller_by_table(row), row.signal_frame)
                }
                How::SignalReturn(offset) => (frame.interrupted(*offset), true),
                How::FramePointer => (frame.caller_by_frame_pointer(), false),
            };
            (step.frame_address, step.is_return) = (frame.address, is_return && !crosses_signal);
            visit(step, &registers);
            let Some(caller) = caller.filter(|_| !rule.outermost) else { return rule.outermost };
            if caller.pc == 0 {
                return true;
            }
            let (from, to) = (arch::stack_pointer(&registers), Addr::new(caller.sp));
            let advances = crosses_signal || to > from || to == from && !is_return;
            caller.restore(&mut registers);
            is_return = !crosses_signal;
            // What is not code is no caller: the stack is smashed, or the guess was wrong.
            let call = registers.pc_addr() - 1;
            if !advances || !self.rules.contains_key(&call) && !view.mappings.is_code(call) {
                break;
            }
        }
        false
    }
}
