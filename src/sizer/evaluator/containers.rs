//! Sees through the standard libraries' wrappers of a pointer, as their languages' operators do.

use super::object::Storage;
use super::{Object, Scope};
use crate::model::language::{Elements, Length};
use crate::model::{BinaryOp, Field, Kind, Term};

fn first_pointer(object: &Object) -> Option<Object> {
    match &object.ty().kind {
        Kind::Record { members, .. } => {
            members.iter().find_map(|member| first_pointer(&object.member(member).ok()?))
        }
        Kind::Variants { variants, .. } => {
            variants.iter().find_map(|variant| first_pointer(&object.member(&variant.member).ok()?))
        }
        Kind::Pointer(_) => Some(object.clone()),
        _ => None,
    }
}

/// The raw pointer that is all there is of `object`.
pub(super) fn bare_pointer(object: &Object) -> Option<Object> {
    object.ty().language.is_bare_pointer(object.ty()).then(|| first_pointer(object))?
}

/// The raw pointer that `*` and `->` go through.
pub(super) fn smart_pointer(object: &Object) -> Option<Object> {
    object.ty().language.is_smart_pointer(object.ty()).then(|| first_pointer(object))?
}

/// The array inside a container, or the pointer to its first element.
pub(super) fn contents(scope: &Scope, container: &Object) -> Option<Object> {
    let at = |path: &[&str]| path.iter().try_fold(container.clone(), |outer, name| outer.named_member(name));
    let pointer_at = |path| at(path).filter(|it| matches!(it.ty().kind, Kind::Pointer(_)));
    let Kind::Record { members, .. } = &container.ty().kind else { return None };
    match container.ty().language.elements(container.ty())? {
        Elements::Within => container.member(&members[0]).ok(),
        Elements::Behind(path) => pointer_at(path),
        Elements::OfType(name) => {
            let (element, _) = scope.types().type_called(None, name)?;
            first_pointer(container)?
                .part(Term::Const(0), crate::model::Type::pointer_to(element).into())
                .ok()
        }
        Elements::WithinOrBehind(within, behind) => {
            let (Storage::Memory(inside), pointer) = (at(within)?.storage, pointer_at(behind)?) else {
                return None;
            };
            let flag =
                Term::of_words(BinaryOp::BitAnd, container.read(0, Field::unsigned(1))?, Term::Const(1));
            let start = Term::choice(flag, pointer.scalar().ok()?.0, inside);
            Some(Object::computed(start, pointer.ty().clone()))
        }
    }
}

/// How many elements of `element_size` bytes may be read in a container. `None` for anything that does
/// not keep its length, such as a pointer.
pub(super) fn length(container: &Object, element_size: u64) -> Option<Term> {
    let (ty, language) = (container.ty(), container.ty().language);
    let at = |path: &[&str]| path.iter().try_fold(container.clone(), |outer, name| outer.named_member(name));
    let word = |path: &[&str]| Some(at(path)?.scalar().ok()?.0);
    let start = match language.elements(ty)? {
        Elements::Within => return None,
        Elements::Behind(path) => word(path),
        Elements::OfType(_) => None,
        // A short string of libc++ has its length in the upper bits of the flag's byte.
        Elements::WithinOrBehind(_, behind) => {
            let first_byte = container.read(0, Field::unsigned(1))?;
            let is_long = Term::of_words(BinaryOp::BitAnd, first_byte.clone(), Term::Const(1));
            let short = Term::of_words(BinaryOp::ShiftRight, first_byte, Term::Const(1));
            let long = word(&[behind.split_last()?.1, &["__size_"]].concat())?;
            return Some(Term::choice(is_long, long, short).plus(1));
        }
    };
    language.lengths().iter().find_map(|length| match *length {
        Length::Count(path) => word(path),
        Length::CountBeforeTerminator(path) => Some(word(path)?.plus(1)),
        Length::End(path) => {
            let bytes = Term::of_words(BinaryOp::Subtract, word(path)?, start.clone()?);
            Some(Term::of_words(BinaryOp::Divide, bytes, Term::Const(element_size)))
        }
    })
}
