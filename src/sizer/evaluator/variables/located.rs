//! Turns a DWARF location into an object with run-time addresses.
//!
//! A location uses link-time addresses, registers and the *frame address* (DWARF's CFA). This file adds the load
//! bias and the TLS block, and converts between the frame address and the register that it is based on. Choosing
//! the location that holds at a program counter is left to the callers.

use crate::model::{Addr, Error, ErrorKind, Input, Kind, Layout, Member, Result, SizeSource, Term, Type};
use crate::sizer::evaluator::object::{Object, Storage, with_input};
use crate::sizer::evaluator::scope::Scope;
use crate::symbols::{FrameRule, Local, Location};
use crate::target::Loaded;
use std::sync::Arc;

/// The register that the frame address is based on at the link-time `pc`, and the offset from it.
fn frame_rule(module: &Loaded, pc: u64) -> Option<(Input, u64)> {
    let FrameRule::RegisterPlus(register, offset) = module.image.unwind_row(pc)?.frame_address else {
        return None;
    };
    Some((Input::Register(register), offset as u64))
}

/// Rewrites the frame address in `term` as a register plus an offset, as it is at `pc`.
pub fn by_registers(term: &Term, module: &Loaded, pc: Addr) -> Term {
    let Some((register, offset)) = frame_rule(module, module.linked(pc)) else { return term.clone() };
    with_input(term, Input::FrameAddress, &Term::Input(register).plus(offset))
}

/// The reverse of [`by_registers`], at the link-time `pc`. The result stays valid when that register changes.
pub fn by_frame_address(term: &Term, module: &Loaded, pc: u64) -> Term {
    let Some((register, offset)) = frame_rule(module, pc) else { return term.clone() };
    with_input(term, register, &Term::Input(Input::FrameAddress).plus(offset.wrapping_neg()))
}

/// The address of the thread-local variable `name`, which lies at `offset` in the TLS block of `module`.
pub fn thread_local(scope: &Scope, module: &Loaded, offset: u64, name: &str) -> Result<Term> {
    let Some(loader) = &scope.program.loader else {
        return Ok(Term::Input(Input::ThreadPointer).plus(offset));
    };
    if !loader.ready {
        return Err(Error::new(format!("`{name}` has no address before the loader has run"))
            .with_kind(ErrorKind::UnknownName));
    }
    let unknown = || {
        Error::new(format!("cannot tell where {} keeps the thread-local `{name}`", module.image.name))
            .with_hint("this needs glibc 2.34 or later, or musl; watch one thread's copy by its address")
    };
    let block = scope.program.tls_block(module).ok_or_else(unknown)?;
    scope.findings.borrow_mut().has_lazy_block |= !loader.musl && !block.loads().is_empty();
    Ok(block.plus(offset))
}

/// Replaces the link-time addresses in a term from the debug information of `module` by run-time ones.
pub fn relocated(term: &Term, module: &Loaded) -> Term {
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
    let of_member = |member: Member| numbers_in(&member.layout.ty, offset + member.offset);
    match &ty.kind {
        Kind::Record { .. } => ty.visible_members().into_iter().flat_map(of_member).collect(),
        Kind::Array { element, .. } if element.size == ty.size => numbers_in(element, offset),
        _ => Vec::from_iter((ty.size > 0).then_some((offset, ty.size))),
    }
}

/// Puts the padding of `ty` back between `pieces`, for a compiler that leaves it out of the location. If the
/// pieces do not match the members, the result is empty, so the value counts as optimized out and is not misread.
fn with_padding(pieces: Vec<(u64, Option<Storage>)>, ty: &Type) -> Storage {
    if !ty.language.may_omit_padding() || pieces.iter().map(|&(len, _)| len).sum::<u64>() >= ty.size {
        return Storage::Pieces(pieces);
    }
    let (numbers, mut padded, mut end) = (numbers_in(ty, 0), Vec::new(), 0);
    if numbers.iter().map(|&(_, size)| size).eq(pieces.iter().map(|&(len, _)| len)) {
        for ((offset, size), piece) in numbers.into_iter().zip(pieces) {
            padded.extend([(offset.saturating_sub(end), None), piece]);
            end = offset + size;
        }
    }
    Storage::Pieces(padded)
}

/// The object for a function's variable at one of its locations.
pub fn local_object(scope: &Scope, local: &Local, at: &Location, module: &Loaded) -> Result<Object> {
    located(scope, &local.name, &local.ty, at, module)
}

/// The object for the variable `name`, at a location from the debug information of `module`.
pub fn located(scope: &Scope, name: &str, ty: &Arc<Type>, at: &Location, module: &Loaded) -> Result<Object> {
    let ty = scope.types().completed(ty);
    if let (Some((addr, values)), Some(_)) = (at.as_flag(), ty.number()) {
        scope.note(format!("the compiler keeps `{name}` as one byte, since it has only two values"));
        let layout = Layout { flag: Some(values), ..ty.into() };
        return Ok(Object::new(layout, Storage::Memory(module.live(addr).into()), SizeSource::Dwarf));
    }
    let storage = match storage(scope, name, at, module)? {
        Storage::Computed(value) => return Ok(Object::in_register(value, ty)),
        Storage::Pieces(pieces) => with_padding(pieces, &ty),
        storage => storage,
    };
    Ok(Object::new(ty.into(), storage, SizeSource::Dwarf))
}

fn storage(scope: &Scope, name: &str, location: &Location, module: &Loaded) -> Result<Storage> {
    Ok(match location {
        Location::Memory(Term::Const(addr)) => Storage::Memory(module.live(*addr).into()),
        Location::Memory(addr) if addr.uses(|input| input == Input::ThreadPointer) => {
            let offset = addr.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(0)));
            Storage::Memory(thread_local(scope, module, offset.constant().unwrap_or(0), name)?)
        }
        Location::Memory(addr) => Storage::Memory(relocated(addr, module)),
        Location::Register(number) => Storage::Computed(Term::Input(Input::Register(*number))),
        Location::Value(value) => Storage::Computed(relocated(value, module)),
        Location::Pieces(pieces) => {
            let piece = |(len, location): &(u64, Option<Location>)| {
                (*len, location.as_ref().and_then(|piece| storage(scope, name, piece, module).ok()))
            };
            Storage::Pieces(pieces.iter().map(piece).collect())
        }
    })
}
