//! From an object to its members, its elements, or what it points to.

use super::containers::{contents, length, smart_pointer};
use super::object::{Object, Storage};
use super::subscripts::{self, has_bounds};
use super::{Scope, expression, globals};
use crate::model::{
    AddrRange, BinaryOp, Environment, Error, Every, Field, Kind, Number, Result, SizeSource, Span, Term,
    Type, Value,
};
use crate::spec::{Expr, ExprKind, Subscript, did_you_mean};

fn member_of_virtual_base(object: &Object, name: &str) -> Option<Object> {
    object.ty().virtual_bases().into_iter().find_map(|base| {
        let vtable = object.read(base.holder, Field::unsigned(8))?;
        let part = object.part(vtable.plus(base.entry).load_word().plus(base.holder), base.ty.into()).ok()?;
        part.named_member(name).or_else(|| member_of_virtual_base(&part, name))
    })
}

/// The members that a programmer wrote, inherited ones too.
fn member_names(ty: &Type) -> Vec<String> {
    let mut names: Vec<String> = ty.visible_members().into_iter().map(|member| member.name).collect();
    names.retain(|name| !name.starts_with("_vptr"));
    for name in ty.virtual_bases().iter().flat_map(|base| member_names(&base.ty)) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// A reference stands for what it refers to. Anything else stands for itself.
pub(super) fn referent(scope: &Scope, object: Object) -> Result<Object> {
    if !matches!(object.ty().kind, Kind::Pointer(_)) || !object.ty().language.is_reference(object.ty()) {
        return Ok(object);
    }
    let referent = deref(scope, &object)?;
    // A procedure's code is no variable, so what can change is the pointer.
    Ok(if matches!(referent.ty().kind, Kind::Function) {
        object
    } else {
        Object { is_referent: true, ..referent }
    })
}

pub(super) fn deref(scope: &Scope, pointer: &Object) -> Result<Object> {
    match &pointer.ty().kind {
        Kind::Pointer(pointee) => {
            Ok(Object::at(pointer.scalar()?.0, scope.types().pointee(pointee)?, pointer.size_source))
        }
        Kind::Record { .. } if let Some(raw) = smart_pointer(pointer) => deref(scope, &raw),
        Kind::Array { element, .. } => pointer.part(Term::Const(0), element.clone().into()),
        // Writing `*` before a reference, as if it were a pointer, does no harm.
        _ if pointer.is_referent => Ok(pointer.clone()),
        // A word without a type may well be a pointer, though to what is unknown.
        Kind::Untyped | Kind::Int { .. } if pointer.ty().size == 8 => {
            Ok(Object::at(pointer.scalar()?.0, Type::void(), SizeSource::Default))
        }
        _ => {
            let addr = match pointer.storage {
                Storage::Computed(Term::Const(addr)) => format!("{addr:#x}"),
                _ => "ADDR".into(),
            };
            Err(Error::new(format!("{} is not a pointer", pointer.describe()))
                .with_hint(format!("say what it points to, as in `*(int*){addr}`")))
        }
    }
}

/// The string that `object` points to, if it is a readable `char *`, and whether it goes on further.
pub fn text_behind(
    scope: &Scope,
    object: &Object,
    most: u64,
    env: &dyn Environment,
) -> Option<(Value, bool)> {
    let first = matches!(object.ty().kind, Kind::Pointer(_)).then(|| deref(scope, object).ok())??;
    if !matches!(first.ty().kind, Kind::Char { .. }) {
        return None;
    }
    let byte = |offset| Some(first.read(offset, Field::unsigned(1))?.evaluate(env)? as u8);
    byte(0)?;
    let text: Vec<u8> = (0..most).map_while(byte).take_while(|&byte| byte != 0).collect();
    Some((Value::text(&text), byte(text.len() as u64) != Some(0)))
}

/// What can follow `.` or `->` after `object`.
pub fn members_of(scope: &Scope, object: &Object) -> Vec<String> {
    let is_pointer = matches!(object.ty().kind, Kind::Pointer(_)) || smart_pointer(object).is_some();
    let record = is_pointer.then(|| deref(scope, object).ok()).flatten();
    member_names(record.as_ref().unwrap_or(object).ty())
}

/// The bytes that `hexdump` shows of `object`: those that it points to, or else its own. The length is
/// 0 where no type gives one.
pub fn bytes_meant(scope: &Scope, object: &Object, env: &dyn Environment) -> Result<AddrRange> {
    let own = object.bytes(env).filter(|_| !matches!(object.ty().kind, Kind::Pointer(_)));
    if let Some((range, _)) = own {
        return Ok(range);
    }
    let pointee = deref(scope, object).ok().filter(|it| !matches!(it.ty().kind, Kind::Char { .. }));
    let addr = object.scalar()?.0.address(env).ok_or_else(|| {
        Error::new("the address cannot be read now").with_hint("a pointer on the way may be null")
    })?;
    Ok(AddrRange { addr, len: pointee.map_or(0, |it| it.ty().size) })
}

pub(super) fn member(scope: &Scope, mut base: Object, name: &str) -> Result<Object> {
    for _ in 0..4 {
        if matches!(base.ty().kind, Kind::Pointer(_)) {
            base = deref(scope, &base)?;
        }
    }
    let members = base.ty().visible_members();
    if let Some(member) = members.iter().find(|it| base.ty().language.is_same_name(&it.name, name)) {
        return base.member(member);
    }
    if let Some(inherited) = member_of_virtual_base(&base, name) {
        scope.blind_spot(format!(
            "`{name}` is in a virtual base, which is found only once a constructor has set the vtable pointer."
        ));
        return Ok(inherited);
    }
    if let Some(pointer) = smart_pointer(&base) {
        return member(scope, pointer, name);
    }
    if let Ok(Some(shared)) = globals::global(scope, &format!("{}::{name}", base.ty().name), None) {
        return Ok(shared);
    }
    let all = member_names(base.ty());
    let names: Vec<&str> = all.iter().map(String::as_str).collect();
    let hint = match base.ty().kind {
        Kind::Record { .. } => did_you_mean(name, &names)
            .unwrap_or_else(|| format!("its members are {}", names[..names.len().min(24)].join(", "))),
        Kind::Untyped | Kind::Void | Kind::Incomplete { .. } => {
            "members need debug information: build with -g, cast the address, or write `NAME+OFFSET/LEN`"
                .into()
        }
        Kind::Array { .. } => "choose an element first, as in `[0]`, or every one with `[*]`".into(),
        _ => "only structs, unions and classes have members".into(),
    };
    Err(Error::new(format!("no member `{name}` in {}", base.describe())).with_hint(hint))
}

/// The first element of an array or of what a pointer points to, and the count if it is fixed.
fn elements(scope: &Scope, base: &Object) -> Result<(Object, Option<u64>)> {
    let (first, count) = match &base.ty().kind {
        Kind::Array { count, .. } => (deref(scope, base)?, count.filter(|&count| count > 0)),
        Kind::Pointer(_) => {
            let pointee = deref(scope, base)?;
            if let Some(what) = pointee.ty().language.opaque_kind(pointee.ty()) {
                let error = Error::new(format!("{} is {what}", base.describe()));
                return Err(
                    error.with_hint("watch the function that changes it, or a value that it points to")
                );
            }
            if let Some(Ok(inner)) =
                base.ty().language.indexes_pointee(base.ty()).then(|| elements(scope, &pointee))
            {
                return Ok(inner);
            }
            (pointee, None)
        }
        _ => {
            let inner = contents(scope, base).ok_or_else(|| {
                Error::new(format!("{} is not an array", base.describe()))
                    .with_hint("to watch some of its bytes, write `NAME+OFFSET/LEN`")
            })?;
            return match inner.ty().kind {
                Kind::Pointer(_) => Ok((deref(scope, &inner)?, None)),
                _ => elements(scope, &inner),
            };
        }
    };
    if first.ty().size == 0 {
        return Err(
            Error::new(format!("the size of {} is unknown", first.describe())).with_hint("cast the pointer")
        );
    }
    Ok((first, count))
}

/// `offset`, or a term without a value while the index `last` is past the length of the container `base`.
///
/// This holds only where the element is read. As a watch's place it is the address that the language's
/// operator computes, because `push_back` writes an element before it updates the length, and because
/// the write of an overrun is what such a watch is meant to find.
fn within_length(scope: &Scope, base: &Object, element: &Object, last: Term, offset: Term) -> Term {
    if scope.label.is_some() {
        return offset;
    }
    let is_reference =
        matches!(base.ty().kind, Kind::Pointer(_)) && base.ty().language.indexes_pointee(base.ty());
    let pointee = if is_reference { deref(scope, base).ok() } else { None };
    match length(pointee.as_ref().unwrap_or(base), element.ty().size) {
        Some(length) => Term::choice(Term::of_words(BinaryOp::Less, last, length), offset, Term::unknown()),
        None => offset,
    }
}

pub(super) fn element(scope: &Scope, base: &Object, index: &Expr) -> Result<Object> {
    if has_bounds(base.ty()) {
        return subscripts::choose(scope, base, &[Subscript::At(index.clone())]);
    }
    let ((first, count), position) = (elements(scope, base)?, expression::index(scope, index)?);
    if let Some((position, count)) =
        position.constant().zip(count).filter(|(position, count)| position >= count)
    {
        let error = Error::new(format!("index {} is outside {}", position as i64, base.describe()));
        let hint = format!("the last element is [{}]; for bytes past it write `NAME+OFFSET/LEN`", count - 1);
        return Err(error.with_hint(hint).at(index.span));
    }
    let offset =
        Term::binary(BinaryOp::Multiply, Number::ADDRESS, position.clone(), Term::Const(first.ty().size));
    first.part(within_length(scope, base, &first, position, offset), first.layout.clone())
}

/// The first element of `array`, standing for all. `written` names the array, and `whole` also has the `[*]`.
pub(super) fn every(scope: &Scope, array: &Object, written: &Expr, whole: &Expr) -> Result<Object> {
    let (mut element, count) = elements(scope, array)?;
    let unbounded = || {
        Error::new(format!("the length of {} is not known", array.describe()))
            .with_hint("give the elements as a slice, such as `[0..100]`")
    };
    let start = written.sliced().unwrap_or(written).span.end;
    let first = match (array.ty().bounds, &written.kind) {
        (Some(bounds), _) if bounds.rank > 1 => {
            let error = Error::new(format!("{} has more than one dimension", array.describe()));
            return Err(error.with_hint("watch whole columns, or a member of one element"));
        }
        (Some(bounds), _) => bounds.first as u64,
        (_, ExprKind::Slice { from, .. }) => first_index(scope, from.as_deref())?,
        _ => 0,
    };
    let (count, stride) = (count.ok_or_else(unbounded)?, element.ty().size);
    element
        .every
        .push((Span::new(start, whole.span.end), Every { first, count, stride, ..Every::default() }));
    Ok(element)
}

pub(super) fn first_index(scope: &Scope, from: Option<&Expr>) -> Result<u64> {
    from.map_or(Ok(0), |from| expression::constant(scope, from))
}

pub(super) fn slice(scope: &Scope, base: &Object, from: Option<&Expr>, to: Option<&Expr>) -> Result<Object> {
    if has_bounds(base.ty()) {
        let before = |end: &Expr| {
            let kind = ExprKind::Literal(expression::constant(scope, end)?.wrapping_sub(1), Number::LONG);
            Ok::<_, Error>(Expr { kind, span: end.span })
        };
        return subscripts::choose(
            scope,
            base,
            &[Subscript::Range(from.cloned(), to.map(before).transpose()?)],
        );
    }
    let (first, count) = elements(scope, base)?;
    let start = first_index(scope, from)?;
    let open = || Error::new("this slice needs an end").with_hint("write it like `[0..4]`");
    let end = to.map(|to| expression::constant(scope, to)).transpose()?.or(count).ok_or_else(open)?;
    if start >= end || end > count.unwrap_or(u32::MAX.into()) {
        let error =
            Error::new(format!("the slice {start}..{end} is empty, or reaches outside {}", base.describe()));
        return Err(error.with_hint("the end is excluded, so `[2..4]` is elements 2 and 3"));
    }
    let offset = Term::Const(start.wrapping_mul(first.ty().size));
    let offset = within_length(scope, base, &first, Term::Const(end - 1), offset);
    first.part(offset, Type::array_of(first.ty().clone(), Some(end - start)).into())
}
