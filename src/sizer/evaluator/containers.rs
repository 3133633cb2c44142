//! Sees through the standard libraries' smart pointers and containers, as their own operators do.
//!
//! The type's `Language` says which types those are and which members hold the data. This file turns that into
//! objects and terms. Each function returns `None` for a type that it does not know, and leaves the error to its
//! caller.

use super::object::Object;
use super::scope::Scope;
use crate::model::language::{Elements, Length};
use crate::model::{BinaryOp, Field, Kind, Term, Type};

/// The first raw pointer inside `object`, however deeply it is wrapped.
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

/// The raw pointer in a wrapper that holds nothing else, and so is passed in a register like a pointer.
pub fn bare_pointer(object: &Object) -> Option<Object> {
    if object.ty().language.is_bare_pointer(object.ty()) { first_pointer(object) } else { None }
}

/// The raw pointer that `*` and `->` go through, if `object` is a smart pointer.
pub fn smart_pointer(object: &Object) -> Option<Object> {
    if object.ty().language.is_smart_pointer(object.ty()) { first_pointer(object) } else { None }
}

/// The array inside a container, or the pointer to its first element.
pub fn contents(scope: &Scope, container: &Object) -> Option<Object> {
    let pointer_at = |path| member_at(container, path).filter(Object::is_pointer);
    let Kind::Record { members, .. } = &container.ty().kind else { return None };
    match container.ty().language.elements(container.ty())? {
        Elements::Within => container.member(&members[0]).ok(),
        Elements::Behind(path) => pointer_at(path),
        Elements::OfType(name) => {
            let (element, _) = scope.types().type_called(None, name)?;
            first_pointer(container)?.part(Term::Const(0), Type::pointer_to(element).into()).ok()
        }
        Elements::WithinOrBehind(within, behind) => {
            let (inside, pointer) =
                (member_at(container, within)?.memory_address()?.clone(), pointer_at(behind)?);
            let start = Term::choice(is_long_string(container)?, pointer.scalar().ok()?.0, inside);
            Some(Object::computed(start, pointer.ty().clone()))
        }
    }
}

fn member_at(container: &Object, path: &[&str]) -> Option<Object> {
    path.iter().try_fold(container.clone(), |outer, name| outer.named_member(name))
}

/// Whether a `std::string` of libc++ keeps its characters on the heap, which its lowest bit tells.
fn is_long_string(string: &Object) -> Option<Term> {
    Some(Term::of_words(BinaryOp::BitAnd, string.read(0, Field::unsigned(1))?, Term::Const(1)))
}

/// How many elements of `element_size` bytes may be read in a container, with a string's terminator. `None` for a
/// type that does not store its length, such as a pointer.
pub fn length(container: &Object, element_size: u64) -> Option<Term> {
    let (ty, language) = (container.ty(), container.ty().language);
    let word = |path: &[&str]| Some(member_at(container, path)?.scalar().ok()?.0);
    let start = match language.elements(ty)? {
        Elements::Within => return None,
        Elements::Behind(path) => word(path),
        Elements::OfType(_) => None,
        // A short string of libc++ has its length in the upper bits of the flag's byte.
        Elements::WithinOrBehind(_, behind) => {
            let short =
                Term::of_words(BinaryOp::ShiftRight, container.read(0, Field::unsigned(1))?, Term::Const(1));
            let long = word(&[behind.split_last()?.1, &["__size_"]].concat())?;
            return Some(Term::choice(is_long_string(container)?, long, short).plus(1));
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
