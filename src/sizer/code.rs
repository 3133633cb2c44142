//! Where functions and lines are, in every copy of them.

use super::Scope;
use super::advice::ambiguous;
use super::lookup::Found;
use crate::arch::{self, Control, Operation};
use crate::model::language::MovingStack;
use crate::model::{Addr, Call, Error, ErrorKind, Input, Result, Term, plural};
use crate::symbols::{FileRange, FrameRule, Function, Location, SymbolKind, UnwindRow};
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
    ifunc: Option<Found>,
}

impl FunctionCopy {
    fn at(module: Loaded, entry: u64, size: u64) -> Self {
        Self { module, entry, size, inlined: None, ifunc: None }
    }

    pub fn function(&self) -> Option<Function> {
        self.inlined.clone().or_else(|| self.module.image.debug()?.functions_at(self.entry).pop())
    }

    pub fn moving_stack(&self) -> Option<&'static MovingStack> {
        let of_runtime = self.module.image.runtime().moving_stack()?;
        self.function().map_or(Some(of_runtime), |function| function.language.moving_stack())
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
        found.map_or(self.entry, |(debug, it)| debug.body_start(code, it.language.marks_every_prologue()))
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
    fn jump_into(&self) -> Option<u64> {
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

    /// The first address at which every parameter can be read.
    fn parameters_ready(&self) -> u64 {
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
        let outer = self.module.image.debug().and_then(|debug| debug.functions_at(self.entry).pop());
        let code = outer
            .as_ref()
            .map_or(vec![FileRange { start: self.entry, len: self.size }], |outer| outer.ranges.clone());
        Call {
            hook: self.module.live(hook),
            entry: self.module.live(outer.map_or(self.entry, |outer| outer.entry)),
            code: code.into_iter().map(|range| self.module.live_range(range)).collect(),
            starts_unset,
            is_return_address: false,
            is_of_argument: false,
            rivals: Vec::new(),
            moving_stack: self.moving_stack(),
        }
    }
}

/// What an execute watch comes to.
pub(super) enum Code {
    At(Vec<Addr>),
    /// This IFUNC resolver has yet to say.
    Unresolved(Addr),
}

/// The compiler's specialized clones, and a constructor's variants, are one function.
fn ensure_one_function(name: &str, found: &[Found]) -> Result<()> {
    let identity = |found: &Found| (found.module.image.id, found.definition.signature(), found.source_file());
    let mut distinct = found.to_vec();
    if distinct.len() > 1 {
        distinct.sort_by_cached_key(identity);
        distinct.dedup_by_key(|found| identity(found));
    }
    if distinct.len() > 1 { Err(ambiguous(name, &distinct)) } else { Ok(()) }
}

impl Scope<'_> {
    /// The out-of-line copies of the function `name`, then the inlined ones. Empty if it is no function.
    pub(super) fn function_copies(&self, name: &str, origin: Option<&str>) -> Result<Vec<FunctionCopy>> {
        let mut found = self.candidates(name, origin)?;
        let is_variable =
            !found.is_empty() && found.iter().all(|found| !found.definition.entry.kind.is_code());
        found.retain(|found| found.definition.entry.kind.is_code());
        ensure_one_function(name, &found)?;
        let module = match found.first() {
            Some(first) => first.module.clone(),
            None => match self.modules(origin)?.first() {
                Some(&module) if !is_variable => module.clone(),
                _ => return Ok(Vec::new()),
            },
        };
        let out_of_line = found.iter().map(|found| {
            let entry = &found.definition.entry;
            let ifunc = (entry.kind == SymbolKind::Ifunc).then(|| found.clone());
            FunctionCopy {
                module: found.module.clone(),
                entry: entry.addr,
                size: entry.size,
                inlined: None,
                ifunc,
            }
        });
        let mut copies: Vec<FunctionCopy> = out_of_line.collect();
        let debug = module.image.debug().filter(|_| copies.iter().all(|copy| copy.ifunc.is_none()));
        for function in debug.map(|debug| debug.inlined_copies(name)).unwrap_or_default() {
            if !copies.iter().any(|copy| copy.entry == function.entry) {
                copies.push(FunctionCopy {
                    module: module.clone(),
                    entry: function.entry,
                    size: 0,
                    inlined: Some(function),
                    ifunc: None,
                });
            }
        }
        // gcc splits a function into an inlined head and a `.part` that the head calls.
        if copies.len() > 1 {
            copies.retain(|copy| {
                !found.iter().any(|f| {
                    f.definition.entry.addr == copy.entry && f.definition.entry.name.contains(".part.")
                })
            });
        }
        if !copies.is_empty() {
            self.found_in(&module);
        }
        Ok(copies)
    }

    /// In `main::x`, `main` is the function that the source calls so, and not the runtime's.
    pub(super) fn function_meant(&self, written: &str) -> String {
        let own = || self.program.modules.first()?.image.debug()?.main_function();
        (written == "main").then(own).flatten().unwrap_or_else(|| written.to_owned())
    }

    /// The calls of the function that has code at `pc`.
    pub fn call_at(&self, pc: Addr) -> Option<Call> {
        let module = self.module_at(pc)?;
        let entry = module.linked(pc);
        Some(FunctionCopy::at(module, entry, 0).call(entry, false))
    }

    /// With `in_scope`, each address is one where the function's parameters can be read.
    pub(super) fn function_code(
        &self,
        name: &str,
        origin: Option<&str>,
        in_scope: bool,
    ) -> Result<Option<Code>> {
        let (function, wants_resolver) =
            name.strip_suffix("::resolver").map_or((name, false), |name| (name, true));
        let mut copies = self.function_copies(function, origin)?;
        if let Some(plain) = function.strip_suffix("()").filter(|_| copies.is_empty()) {
            copies = self.function_copies(plain, origin)?;
        }
        match copies.first().map(|copy| &copy.ifunc) {
            Some(Some(ifunc)) if !wants_resolver => return Ok(Some(self.implementation(ifunc))),
            Some(None) if wants_resolver => return Ok(None),
            None => return Ok(None),
            _ => {}
        }
        let inlined = copies.iter().filter(|copy| copy.inlined.is_some()).count();
        let room = self.program.rules.execute_slots.unwrap_or(self.program.rules.data_slots) as usize;
        if copies.len() > room && inlined < copies.len() {
            copies.retain(|copy| copy.inlined.is_none());
            self.blind_spot(format!(
"`{name}` is also inlined in {inlined} places, too many for the slots; those calls are not seen."
));
        } else if inlined > 0 {
            self.note(format!(
                "`{name}` is inlined in {}; each takes a slot",
                plural(inlined as u64, "place")
            ));
        }
        let address = |copy: &FunctionCopy| {
            copy.module.live(match in_scope {
                // It starts again from its entry after growing its stack.
                _ if copy.moving_stack().is_some() => copy.body_start(),
                _ if let Some(jump) = copy.jump_into() => jump,
                true => copy.parameters_ready(),
                false => copy.entry,
            })
        };
        Ok(Some(Code::At(copies.iter().map(address).collect())))
    }

    pub(super) fn line_code(
        &self,
        file: &str,
        line: u32,
        origin: Option<&str>,
        in_scope: bool,
    ) -> Result<Vec<Addr>> {
        for module in self.modules(origin)? {
            let Some((found, addresses)) =
                module.image.debug().and_then(|debug| debug.line_addresses(file, line))
            else {
                continue;
            };
            if addresses.is_empty() {
                return Err(Error::new(format!("{file} has no code at or after line {line}"))
                    .with_hint("check the line number"));
            }
            if found != line {
                self.note(format!("line {line} of {file} has no code, so line {found} is used"));
            }
            self.found_in(module);
            let adjusted = |addr: u64| match module.image.symbols().containing(addr) {
                Some(entry) if in_scope && entry.addr == addr => {
                    FunctionCopy::at(module.clone(), addr, entry.size).parameters_ready()
                }
                _ => addr,
            };
            return Ok(addresses.into_iter().map(|addr| module.live(adjusted(addr))).collect());
        }
        let later = format!("for a library that is loaded later, write `{file}:{line}@libNAME`");
        Err(Error::new(format!("no source file `{file}` in the debug information"))
            .with_hint(format!("check the name and build with -g; {later}"))
            .with_kind(ErrorKind::UnknownName))
    }
}

/// Whether a debug register can break at `addr`.
pub(super) fn is_instruction_aligned(addr: Addr) -> bool {
    !arch::TRAPS_BEFORE_ACCESS || addr.get().is_multiple_of(arch::EXECUTE_LEN)
}
