//! From a location in the debug information to an object, with the addresses of the process.

use super::object::{Storage, fitted};
use super::{Object, Scope, globals};
use crate::model::{Addr, Input, Kind, Layout, Result, SizeSource, Term, Type};
use crate::symbols::{FrameRule, Local, Location};
use crate::target::Loaded;
use std::sync::Arc;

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
pub(super) fn relocated(term: &Term, module: &Loaded) -> Term {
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

pub(super) fn local_object(
    scope: &Scope,
    local: &Local,
    location: &Location,
    module: &Loaded,
) -> Result<Object> {
    located(scope, &local.name, &local.ty, location, module)
}

/// The variable `name`, wherever the debug information of `module` says that it is.
pub(super) fn located(
    scope: &Scope,
    name: &str,
    ty: &Arc<Type>,
    location: &Location,
    module: &Loaded,
) -> Result<Object> {
    let ty = scope.types().completed(ty);
    if let Some((addr, values)) = location.as_flag().filter(|_| ty.number().is_some()) {
        scope.note(format!("the compiler keeps `{name}` as one byte, since it has only two values"));
        let layout = Layout { flag: Some(values), ..ty.into() };
        return Ok(Object::new(layout, Storage::Memory(module.live(addr).into()), SizeSource::Dwarf));
    }
    Ok(match storage(scope, name, location, module)? {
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

fn storage(scope: &Scope, name: &str, location: &Location, module: &Loaded) -> Result<Storage> {
    Ok(match location {
        Location::Memory(Term::Const(addr)) => Storage::Memory(module.live(*addr).into()),
        Location::Memory(addr) if addr.uses(|input| input == Input::ThreadPointer) => {
            let offset = addr.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(0)));
            Storage::Memory(globals::thread_local(scope, module, offset.constant().unwrap_or(0), name)?)
        }
        Location::Memory(addr) => Storage::Memory(relocated(addr, module)),
        Location::Register(number) => Storage::Computed(Term::Input(Input::Register(*number))),
        Location::Value(value) => Storage::Computed(relocated(value, module)),
        Location::Pieces(pieces) => {
            let piece = |(len, location): &(u64, Option<Location>)| {
                (*len, location.as_ref().and_then(|it| storage(scope, name, it, module).ok()))
            };
            Storage::Pieces(pieces.iter().map(piece).collect())
        }
    })
}
