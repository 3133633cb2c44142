//! Sees through the standard libraries' wrappers of a pointer, as their languages' operators do.

use super::object::Storage;
use super::{Object, Scope};
use crate::model::language::Elements;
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
