//! One copy of a function's code, and the addresses in it at which its frame and variables are ready.

use super::lookup::Found;
use crate::arch::{self, Cell, Control, Effect, Formula, Operation};
use crate::model::language::MovingStack;
use crate::model::{Addr, Call, Input, Term};
use crate::symbols::{FileRange, FrameRule, Function, Location, UnwindRow};
use crate::target::{Disassembly, Loaded};
use std::rc::Rc;

/// Of one function's unwind table.
const MAX_ROWS: usize = 1000;

/// One copy of a function. Addresses are link-time addresses.
pub(super) struct FunctionCopy {
    pub module: Loaded,
    pub entry: u64,
    pub size: u64,
    pub inlined: Option<Function>,
    pub ifunc: Option<Found>,
}

impl FunctionCopy {
    pub fn at(module: Loaded, entry: u64, size: u64) -> Self {
        Self { module, entry, size, inlined: None, ifunc: None }
    }

    pub fn function(&self) -> Option<Function> {
        self.inlined.clone().or_else(|| self.module.image.debug()?.functions.at(self.entry).pop())
    }

    pub fn moving_stack(&self) -> Option<&'static MovingStack> {
        let of_runtime = self.module.image.runtime().moving_stack()?;
        self.function().map_or(Some(of_runtime), |function| function.language.moving_stack())
    }

    /// Whether a call begins here. The other copies are the later parts of calls that began in another copy.
    pub fn begins_call(&self) -> bool {
        self.inlined.as_ref().is_none_or(|function| !function.continues_call)
    }

    pub fn is_ifunc(&self) -> bool {
        self.ifunc.is_some()
    }

    pub fn addr(&self) -> Addr {
        self.module.live(self.entry)
    }

    /// Where the frame is set up and the parameters are in it.
    pub fn body_start(&self) -> u64 {
        let function = self.inlined.is_none().then(|| self.function()).flatten();
        let code = FileRange { start: self.entry, len: self.size };
        let found = self.module.image.debug().zip(function);
        found.map_or(self.entry, |(debug, it)| {
            debug.lines.body_start(code, it.language.marks_every_prologue())
        })
    }

    /// An address at which the frame exists. A function may begin with a quick way out that needs none.
    pub fn with_frame(&self) -> u64 {
        let (image, body) = (&self.module.image, self.body_start());
        let rule = |row: &UnwindRow| match row.frame_address {
            FrameRule::RegisterPlus(register, offset) => Some((register, offset)),
            _ => None,
        };
        let longest = image.unwind_row(body).and_then(|at_body| {
            let first = image.unwind_row(at_body.function.start).filter(|it| rule(it) == rule(&at_body))?;
            let next = |row: &UnwindRow| {
                image.unwind_row(row.code.end()).filter(|it| it.function.start == row.function.start)
            };
            let rows = std::iter::successors(Some(first), next).take(MAX_ROWS);
            rows.filter(|row| rule(row) != rule(&at_body)).max_by_key(|row| row.code.len)
        });
        longest.map_or(body, |row| row.code.start)
    }

    /// For an inlined loop that is entered in its middle: the one jump that leads there.
    pub fn jump_into(&self) -> Option<u64> {
        let (own, code) = (self.inlined.as_ref()?, Disassembly(&self.module));
        let is_own = |addr| own.ranges.iter().any(|it| it.contains(self.module.linked(addr)));
        let function = code.function_with(code.part_at(self.addr())?);
        let first = function.operations().find(|it| it.addr == self.addr())?;
        let before = function.predecessors(first.addr, &|_| true);
        let is_padding = matches!(first.control, Control::Next) && first.effects.is_empty();
        if before.iter().any(|it| !is_own(it.addr)) || before.is_empty() && !is_padding {
            return None;
        }
        let enters = |it: &&Rc<Operation>| {
            !is_own(it.addr)
                && matches!(it.control, Control::Jump(Some(to)) | Control::Branch(to) if is_own(to))
        };
        match function.operations().filter(enters).collect::<Vec<_>>()[..] {
            [only] if matches!(only.control, Control::Jump(_)) => Some(self.module.linked(only.addr)),
            _ => None,
        }
    }

    /// The first address at which the registers in `term` are as the body has them. In optimized code
    /// that can be well before the body's first line, with stores in between.
    pub fn registers_ready(&self, term: &Term) -> u64 {
        let body = self.body_start();
        let elf = self.module.image.elf.as_ref().filter(|elf| elf.number == arch::ELF_MACHINE);
        let prologue = elf.and_then(|elf| elf.bytes_at(self.entry)?.get(..(body - self.entry) as usize));
        let settled = |part: &Term| match part {
            Term::Input(Input::Register(number)) => {
                arch::settled_from(prologue?, self.entry, u8::try_from(*number).ok()?)
            }
            Term::Load { .. } => None,
            _ => Some(self.entry),
        };
        term.subterms().into_iter().map(|part| settled(part).unwrap_or(body)).max().unwrap_or(body)
    }

    /// Whether the function around this copy may compute a pointer into its frame.
    pub fn takes_address_in_frame(&self) -> bool {
        const STACK: Cell = Cell::General(arch::STACK_POINTER);
        const FRAME: Cell = Cell::General(arch::FRAME_POINTER);
        let code = Disassembly(&self.module);
        let Some(function) = code.part_at(self.addr()).map(|part| code.function_with(part)) else {
            return true;
        };
        let uses = |effect: &Effect, cell| match &effect.formula {
            Formula::Copy(lane) => lane.cell == cell,
            Formula::Either(first, second) => first.cell == cell || second.cell == cell,
            Formula::Mix(lanes) => lanes.iter().any(|lane| lane.cell == cell),
            Formula::Sum(form) => {
                [form.base, form.index].into_iter().flatten().any(|it| Cell::General(it) == cell)
            }
            Formula::Constant(_) | Formula::Extension { .. } => false,
        };
        // The prologue saves the caller's frame pointer before it sets its own.
        let mut has_frame_pointer = false;
        function.operations().flat_map(|operation| &operation.effects).any(|effect| {
            has_frame_pointer |= effect.to.cell == FRAME && uses(effect, STACK);
            ![STACK, FRAME, Cell::Flags].contains(&effect.to.cell)
                && (uses(effect, STACK) || has_frame_pointer && uses(effect, FRAME))
        })
    }

    /// The first address at which every parameter can be read.
    pub fn parameters_ready(&self) -> u64 {
        let locals = self.function().map(|function| function.locals).unwrap_or_default();
        let mut locations =
            locals.iter().filter(|local| local.is_parameter).flat_map(|local| &local.locations);
        let stored_by_prologue = locations.any(|location| matches!(location, (None, Location::Memory(_))));
        if stored_by_prologue { self.body_start() } else { self.entry }
    }

    /// The first address at which the return address is on the stack, and its offset in the frame.
    pub fn return_address_save(&self) -> Option<(u64, i64)> {
        (self.entry..self.entry + self.size.clamp(1, 512)).find_map(|pc| {
            let row = self.module.image.unwind_row(pc)?;
            row.registers.iter().find_map(|(register, rule)| match rule {
                FrameRule::Saved(offset) if *register == row.return_register => Some((pc, *offset)),
                _ => None,
            })
        })
    }

    pub fn call(&self, hook: u64, starts_unset: bool) -> Call {
        // An inlined function's variables are in the frame of the function around it.
        let outer = self.module.image.debug().and_then(|debug| debug.functions.at(self.entry).pop());
        let code = outer
            .as_ref()
            .map_or(vec![FileRange { start: self.entry, len: self.size }], |outer| outer.ranges.clone());
        Call {
            hook: self.module.live(hook),
            entry: self.module.live(outer.map_or(self.entry, |outer| outer.entry)),
            code: code.into_iter().map(|range| self.module.live_range(range)).collect(),
            starts_unset,
            is_return_address: false,
            is_in_frame: false,
            is_private: false,
            is_of_argument: false,
            rivals: Vec::new(),
            moving_stack: self.moving_stack(),
        }
    }
}
