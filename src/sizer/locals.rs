//! Variables that live in a function's frame: `f::x` in a spec, and those in view at a stop.

use super::code::FunctionCopy;
use super::object::{Storage, fitted};
use super::{Object, Scope, callers};
use crate::arch;
use crate::model::{
    Addr, Call, Environment, Error, Input, Kind, Layout, Result, SizeSource, Term, Type, WhichCall,
};
use crate::spec::did_you_mean;
use crate::symbols::{FileRange, FrameRule, Function, Local, Location};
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

/// A term of the debug information of `module`, with its addresses as they are in the process.
fn relocated(term: &Term, module: &Loaded) -> Term {
    term.replaced(&|term| match term {
        Term::Load { addr, field } => {
            Some(Term::Load { addr: Term::from(module.live(addr.constant()?)).into(), field: *field })
        }
        Term::Input(Input::LoadBias) => Some(module.live(0).into()),
        _ => None,
    })
}

/// The offset and size of each number in a value of type `ty` at `offset`.
fn numbers_in(ty: &Type, offset: u64) -> Vec<(u64, u64)> {
    match &ty.kind {
        Kind::Record { .. } => {
            ty.visible_members().iter().flat_map(|it| numbers_in(&it.layout.ty, offset + it.offset)).collect()
        }
        Kind::Array { element, .. } if element.size == ty.size => numbers_in(element, offset),
        _ => Vec::from_iter((ty.size > 0).then_some((offset, ty.size))),
    }
}

/// `pieces` with the padding of `ty` put back between them. None is left if they do not fit its members.
fn with_padding(pieces: Vec<(u64, Option<Storage>)>, ty: &Type) -> Vec<(u64, Option<Storage>)> {
    let (numbers, mut padded, mut end) = (numbers_in(ty, 0), Vec::new(), 0);
    if numbers.iter().map(|it| it.1).eq(pieces.iter().map(|it| it.0)) {
        for ((offset, size), piece) in numbers.into_iter().zip(pieces) {
            padded.extend([(offset.saturating_sub(end), None), piece]);
            end = offset + size;
        }
    }
    padded
}

impl Scope<'_> {
    /// The registers that the compiler keeps variables in across the call that is in progress here. It may use
    /// any register for that if it knows the callee.
    pub fn registers_kept_across_call(&self) -> Vec<Input> {
        let Some((module, pc)) = self.pc.and_then(|pc| Some((self.module_at(pc)?, pc))) else {
            return Vec::new();
        };
        let pc = module.linked(pc);
        let functions = module.image.debug().map(|debug| debug.functions_at(pc)).unwrap_or_default();
        let locations = functions.iter().flat_map(|it| &it.locals).flat_map(|local| &local.locations);
        let lasting =
            locations.filter(|(code, _)| code.is_some_and(|it| it.contains(pc) && it.contains(pc + 1)));
        lasting.flat_map(|(_, location)| location.inputs()).collect()
    }

    /// What the function in view was given in `register`, by the call that returns to `caller`.
    pub fn argument(&self, register: u8, caller: Addr) -> Option<Term> {
        let (own, other) = (self.module_at(self.pc?)?, self.module_at(caller)?);
        let name = own.image.debug()?.function_entered_once(own.linked(self.pc?))?;
        let value = other.image.debug()?.argument_of_call(other.linked(caller), &name, register.into())?;
        Some(relocated(&value, &other))
    }

    pub(super) fn local_in_view(&self, name: &str) -> Option<Result<Object>> {
        let module = self.module_at(self.pc?)?;
        let pc = module.linked(self.pc?);
        let functions = module.image.debug()?.functions_at(pc);
        let in_scope = |local: &&Local| local.is_called(name) && is_in_scope(local, pc);
        let mut functions = functions.iter().skip(self.inlined_hidden);
        let (function, local) =
            functions.find_map(|it| Some((it, it.locals.iter().rev().find(in_scope)?)))?;
        let is_in_frame = |(_, location): &(_, Location)| {
            matches!(location, Location::Memory(_) | Location::Value(Term::Const(_)))
        };
        if self.reads_later && !(local.stays_put() && local.locations.iter().all(is_in_frame)) {
            let own = Function { locals: vec![local.clone()], ..function.clone() };
            return Some(callers::variable(self, &[(module, own)], name, WhichCall::InView));
        }
        let gone = || {
            Error::new(format!("`{name}` is optimized out at this point")).with_hint("build with -O0 or -Og")
        };
        self.found_in(&module);
        let holds = |code: &Option<FileRange>| self.has_thread && code.is_none_or(|code| code.contains(pc));
        let recovered = || local.recovered.iter().find(|(code, _)| holds(code)).map(|(_, it)| it);
        let location = local.location_at(pc).or_else(recovered).ok_or_else(gone);
        Some(location.and_then(|location| self.local_object(local, location, &module)))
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
        self.located(&local.name, &local.ty, location, module)
    }

    /// The variable `name`, wherever the debug information of `module` says that it is.
    pub(super) fn located(
        &self,
        name: &str,
        ty: &Arc<Type>,
        location: &Location,
        module: &Loaded,
    ) -> Result<Object> {
        let ty = self.completed(ty);
        if let Some((addr, values)) = location.as_flag().filter(|_| ty.number().is_some()) {
            self.note(format!("the compiler keeps `{name}` as one byte, since it has only two values"));
            let layout = Layout { flag: Some(values), ..ty.into() };
            return Ok(Object::new(layout, Storage::Memory(module.live(addr).into()), SizeSource::Dwarf));
        }
        Ok(match self.storage(name, location, module)? {
            Storage::Computed(value) => Object::computed(fitted(value, &ty), ty),
            Storage::Pieces(pieces)
                if ty.language.may_omit_padding() && pieces.iter().map(|it| it.0).sum::<u64>() < ty.size =>
            {
                let storage = Storage::Pieces(with_padding(pieces, &ty));
                Object::new(ty.into(), storage, SizeSource::Dwarf)
            }
            storage => Object::new(ty.into(), storage, SizeSource::Dwarf),
        })
    }

    fn storage(&self, name: &str, location: &Location, module: &Loaded) -> Result<Storage> {
        Ok(match location {
            Location::Memory(Term::Const(addr)) => Storage::Memory(module.live(*addr).into()),
            Location::Memory(addr) if addr.uses(|input| input == Input::ThreadPointer) => {
                let offset = addr.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(0)));
                Storage::Memory(self.thread_local(module, offset.constant().unwrap_or(0), name)?)
            }
            Location::Memory(addr) => Storage::Memory(relocated(addr, module)),
            Location::Register(number) => Storage::Computed(Term::Input(Input::Register(*number))),
            Location::Value(value) => Storage::Computed(relocated(value, module)),
            Location::Pieces(pieces) => {
                let piece = |(len, location): &(u64, Option<Location>)| {
                    (*len, location.as_ref().and_then(|it| self.storage(name, it, module).ok()))
                };
                Storage::Pieces(pieces.iter().map(piece).collect())
            }
        })
    }

    /// In a method, the member `name` of `this`.
    pub(super) fn member_in_view(&self, name: &str) -> Option<Result<Object>> {
        let object = self.deref(&self.local_in_view("this")?.ok()?).ok()?;
        object.named_member(name).map(Ok)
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
            for local in locals.iter().filter(|local| local.is_called(name)) {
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
        let home = home_of(local, copy);
        let everywhere = local.stays_put();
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
                Some((_, Location::Pieces(_))) => "is split into pieces".into(),
                _ => "was optimized out".into(),
            };
            let error = Error::new(format!("`{name}` {why}, so it has no address that hardware could watch"));
            return Err(error.with_hint("declare it volatile, or build the file with -O0"));
        };
        if local.locations.iter().any(|(_, it)| matches!(it, Location::Register(_) | Location::Pieces(_))) {
            self.misses_calls(format!(
                "`{name}` is in a register for part of its life, where writes to it were not seen"
            ));
        } else if !everywhere {
            self.blind_spot(format!("`{name}` is in memory for only part of its function."));
        }
        let hook = if indirect && local.is_parameter { body } else { copy.registers_ready(&home) };
        let rivals = if indirect { Vec::new() } else { code_of_rivals(local, &home, copy) };
        let call = Call {
            is_of_argument: indirect && local.is_parameter,
            rivals: rivals.into_iter().map(|code| module.live_range(code)).collect(),
            ..copy.call(hook, indirect && !local.is_parameter || local.has_escaped)
        };
        Ok((call, self.local_object(local, &Location::Memory(home), module)?))
    }
}

/// The first place in memory that `local` has, by the frame address where that can be told.
fn home_of(local: &Local, copy: &FunctionCopy) -> Option<Term> {
    let (code, addr) = local.locations.iter().find_map(|(code, location)| match location {
        Location::Memory(addr) => Some((code, addr)),
        _ => None,
    })?;
    if !addr.uses(|input| matches!(input, Input::Register(_))) {
        return Some(addr.clone());
    }
    let pc = code.map_or_else(|| copy.with_frame(), |code| code.start.max(copy.body_start()));
    Some(by_frame_address(addr, &copy.module, pc))
}

/// The code in which the bytes at `home` belong to another variable. Being outside its own block is not
/// enough: some compilers start that only after the first value is stored.
fn code_of_rivals(local: &Local, home: &Term, copy: &FunctionCopy) -> Vec<FileRange> {
    const SOME_FRAME: u64 = 1 << 40;
    let bytes = |home: &Term, len| {
        let at = |term: &Term| (*term == Term::Input(Input::FrameAddress)).then_some(Term::Const(SOME_FRAME));
        home.replaced(&at).constant().map(|start| FileRange { start, len })
    };
    let own_code = match &copy.inlined {
        Some(function) if local.scope.is_empty() => &function.ranges,
        _ => &local.scope,
    };
    let debug = copy.module.image.debug().filter(|_| !own_code.is_empty());
    let Some((debug, own)) = debug.zip(bytes(home, local.ty.size)) else { return Vec::new() };
    let shares = |other: &Local| {
        home_of(other, copy).and_then(|home| bytes(&home, other.ty.size)).is_some_and(|it| it.overlaps(own))
    };
    let is_apart =
        |other: &Local| !other.scope.iter().any(|code| own_code.iter().any(|it| it.overlaps(*code)));
    // A parameter of an inlined function can be the very same object.
    let mut others = debug.locals_of_frame(copy.entry);
    others.retain(|other| !other.is_parameter && is_apart(other) && shares(other));
    others.into_iter().flat_map(|other| other.scope).collect()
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
