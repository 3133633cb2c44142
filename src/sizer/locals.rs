//! Variables that live in a function's frame: `f::x` in a spec, and those in view at a stop.

use super::code::FunctionCopy;
use super::{Object, Scope};
use crate::arch;
use crate::model::{Addr, Call, Environment, Error, Input, Kind, Number, Result, SizeSource, Term, Type};
use crate::spec::did_you_mean;
use crate::symbols::{FrameRule, Local, Location};
use crate::target::Loaded;
use std::sync::Arc;

/// A variable of a function at one moment.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub ty: Arc<Type>,
    /// `None` if it is not in memory.
    pub addr: Option<Addr>,
    /// For a pointer: where it points, and to what type.
    pub target: Option<(Addr, Arc<Type>)>,
}

fn is_in_scope(local: &Local, pc: u64) -> bool {
    local.scope.is_empty() || local.scope.iter().any(|code| code.contains(pc))
}

fn register_name(number: u16) -> String {
    match arch::REGISTER_NAMES.get(usize::from(number)) {
        Some(name) => format!("the register {name}"),
        None => "a vector register".into(),
    }
}

/// `term` with the frame address written as a register plus an offset, as it is at `pc`.
pub(super) fn by_registers(term: &Term, module: &Loaded, pc: Addr) -> Term {
    let Some(FrameRule::RegisterPlus(register, offset)) =
        module.image.unwind_row(module.linked(pc)).map(|row| row.frame_address)
    else {
        return term.clone();
    };
    let address = Term::Input(Input::Register(register)).plus(offset as u64);
    term.replaced(&|term| (*term == Term::Input(Input::FrameAddress)).then(|| address.clone()))
}

/// The reverse, for the register that the frame address is based on at the link-time `pc`.
pub(super) fn by_frame_address(term: &Term, module: &Loaded, pc: u64) -> Term {
    let Some(FrameRule::RegisterPlus(register, offset)) =
        module.image.unwind_row(pc).map(|row| row.frame_address)
    else {
        return term.clone();
    };
    let value = Term::Input(Input::FrameAddress).plus(offset.wrapping_neg() as u64);
    term.replaced(&|term| (*term == Term::Input(Input::Register(register))).then(|| value.clone()))
}

impl Scope<'_> {
    pub(super) fn local_in_view(&self, name: &str) -> Option<Result<Object>> {
        let module = self.module_at(self.pc?)?;
        let pc = module.linked(self.pc?);
        let functions = module.image.debug()?.functions_at(pc);
        let in_scope = |local: &&Local| local.name == name && is_in_scope(local, pc);
        let mut functions = functions.iter().skip(self.inlined_hidden);
        let local = functions.find_map(|function| function.locals.iter().rev().find(in_scope))?;
        let gone = || {
            Error::new(format!("`{name}` is optimized out at this point")).with_hint("build with -O0 or -Og")
        };
        self.found_in(&module);
        Some(
            local
                .location_at(pc)
                .ok_or_else(gone)
                .and_then(|location| self.local_object(local, location, &module)),
        )
    }

    /// Those that are not optimized out, of the innermost function first.
    pub fn variables_in_view(&self, env: &dyn Environment) -> Vec<Variable> {
        let Some((module, pc)) = self.pc.and_then(|pc| Some((self.module_at(pc)?, pc))) else {
            return Vec::new();
        };
        let pc = module.linked(pc);
        let functions = module.image.debug().map(|debug| debug.functions_at(pc)).unwrap_or_default();
        self.found_in(&module);
        let variable = |local: &Local| {
            let object = self.local_object(local, local.location_at(pc)?, &module).ok()?;
            let is_pointer = matches!(object.ty().kind, Kind::Pointer(_));
            let target = is_pointer.then(|| self.deref(&object).ok()?.bytes(env)).flatten();
            Some(Variable {
                name: local.name.clone(),
                ty: object.ty().clone(),
                addr: object.bytes(env).map(|(range, _)| range.addr),
                target: target.map(|(range, layout)| (range.addr, layout.ty)),
            })
        };
        let locals = functions.iter().flat_map(|function| &function.locals);
        locals.filter(|local| is_in_scope(local, pc)).filter_map(variable).collect()
    }

    pub(super) fn local_object(&self, local: &Local, location: &Location, module: &Loaded) -> Result<Object> {
        let ty = self.completed(&local.ty);
        let fitted = |value: Term| match ty.number() {
            Some(Number::Float32) => value.convert(Number::ADDRESS, Number::Int { bits: 32, signed: false }),
            Some(number) if !number.is_float() => value.convert(Number::ADDRESS, number),
            _ => value,
        };
        Ok(match location {
            Location::Memory(Term::Const(addr)) => {
                Object::at(module.live(*addr).into(), ty, SizeSource::Dwarf)
            }
            Location::Memory(addr) if addr.uses(|input| input == Input::ThreadPointer) => {
                let offset = addr.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(0)));
                Object::at(
                    self.thread_local(module, offset.constant().unwrap_or(0), &local.name)?,
                    ty,
                    SizeSource::Dwarf,
                )
            }
            Location::Memory(addr) => Object::at(addr.clone(), ty, SizeSource::Dwarf),
            Location::Register(number) => Object::computed(fitted(Term::Input(Input::Register(*number))), ty),
            Location::Value(value) => Object::computed(fitted(value.clone()), ty),
        })
    }

    /// For each copy of `function`, when its variable `name` comes to be and where.
    /// With `indirect`, the variable is only the pointer to what is watched.
    pub(super) fn frame_variable(
        &self,
        function: &str,
        name: &str,
        origin: Option<&str>,
        indirect: bool,
    ) -> Result<Vec<(Call, Object)>> {
        let copies = self.function_copies(function, origin)?;
        if name == "return" && !copies.is_empty() {
            return return_addresses(function, &copies);
        }
        let (mut found, mut refusal, mut known) = (Vec::new(), None, Vec::new());
        for copy in &copies {
            let locals = copy.function().map(|function| function.locals).unwrap_or_default();
            known.extend(locals.iter().map(|local| local.name.clone()));
            for local in locals.iter().filter(|local| local.name == name) {
                match self.watched_local(copy, local, indirect) {
                    Ok(pair) => found.push(pair),
                    Err(error) => refusal = Some(error),
                }
            }
        }
        if name == "canary" && !copies.is_empty() && found.is_empty() && refusal.is_none() {
            return super::canary::canaries(function, &copies);
        }
        match refusal {
            Some(error) if found.is_empty() => return Err(error),
            Some(_) => self.blind_spot(format!(
"`{function}::{name}` is not in memory in every copy of `{function}`, and is not watched there."
)),
            None if found.is_empty() && !copies.is_empty() => {
                known.dedup();
                let listed = || if known.is_empty() { "local variables need debug information; build with -g".into() } else { format!("its variables are {}", known.join(", ")) };
                let error = Error::new(format!("`{function}` has no variable `{name}`"));
                return Err(error.with_hint(did_you_mean(name, &known).unwrap_or_else(listed)));
            }
            None => {}
        }
        Ok(found)
    }

    fn watched_local(&self, copy: &FunctionCopy, local: &Local, indirect: bool) -> Result<(Call, Object)> {
        let (name, module, body) = (&local.name, &copy.module, copy.body_start());
        let mut homes = local.locations.iter().filter_map(|(code, location)| match location {
            Location::Memory(addr) => {
                Some(by_frame_address(addr, module, code.map_or(body, |code| code.start.max(body))))
            }
            _ => None,
        });
        let home = homes.next();
        let everywhere = local.locations.iter().all(|(code, _)| code.is_none());
        if let Some(at_entry) = local
            .location_at(copy.entry)
            .filter(|_| indirect && local.is_parameter && !(everywhere && home.is_some()))
        {
            self.note(format!(
                "`{name}` is not in memory, so the value that each call starts with is followed"
            ));
            let call = Call { is_of_argument: true, ..copy.call(copy.entry, false) };
            return Ok((call, self.local_object(local, at_entry, module)?));
        }
        let Some(home) = home else {
            let why = match local.locations.first() {
                Some((_, Location::Register(number))) => format!("lives in {}", register_name(*number)),
                _ => "was optimized out".into(),
            };
            let error = Error::new(format!("`{name}` {why}, so it has no address that hardware could watch"));
            return Err(error.with_hint("declare it volatile, or build the file with -O0"));
        };
        if !everywhere {
            self.blind_spot(format!(
                "`{name}` is in a register for part of its life, where writes to it are not seen."
            ));
        }
        let hook = if indirect && local.is_parameter { body } else { copy.registers_ready(&home) };
        let object = self.local_object(local, &Location::Memory(home), module)?;
        let is_of_argument = indirect && local.is_parameter;
        Ok((Call { is_of_argument, ..copy.call(hook, indirect && !local.is_parameter) }, object))
    }
}

fn return_addresses(function: &str, copies: &[FunctionCopy]) -> Result<Vec<(Call, Object)>> {
    let saved = |copy: &FunctionCopy| {
        let (pc, offset) = copy.return_address_save()?;
        let addr = Term::Input(Input::FrameAddress).plus(offset as u64);
        Some((
            Call { is_return_address: true, ..copy.call(pc, false) },
            Object::at(addr, Type::pointer_to(Type::void()), SizeSource::Default),
        ))
    };
    let found: Vec<_> = copies.iter().filter(|copy| copy.inlined.is_none()).filter_map(saved).collect();
    if found.is_empty() {
        let error = Error::new(format!(
            "`{function}` keeps no return address in memory: it is inlined, or calls nothing"
        ));
        return Err(error.with_hint("watch its caller's, or build with -O0"));
    }
    Ok(found)
}
