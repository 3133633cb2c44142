//! Gives each part of an expression its object: names, members, elements, casts.

use super::Scope;
use super::object::{Object, Storage};
use crate::model::{BinaryOp, Error, Input, Kind, Moment, Number, Result, SizeSource, Span, Term, Type};
use crate::spec::{Expr, ExprKind, TypeName, UnaryOp, did_you_mean};
use crate::target::Loaded;

/// `a.b.c` as its first name and the members after it, each with its own expression.
fn dotted(expr: &Expr) -> (&Expr, Vec<(&str, &Expr)>) {
    match &expr.kind {
        ExprKind::Member { base, name, arrow: false } => {
            let (root, mut members) = dotted(base);
            members.push((name, expr));
            (root, members)
        }
        _ => (expr, Vec::new()),
    }
}

/// The expression as one dotted name, such as Go's `main.counter`, if it is nothing else.
pub(super) fn as_name(expr: &Expr) -> Option<String> {
    let (Expr { kind: ExprKind::Name { path, .. }, .. }, members) = dotted(expr) else { return None };
    Some(members.iter().fold(path.clone(), |name, (member, _)| format!("{name}.{member}")))
}

impl Scope<'_> {
    pub fn object(&self, expr: &Expr) -> Result<Object> {
        self.object_in(expr, None, None)
    }

    /// `origin` is the spec's `@WHERE`; `local` stands in for the first name, when that is `f::x`.
    pub(super) fn object_in(
        &self,
        expr: &Expr,
        origin: Option<&str>,
        local: Option<&Object>,
    ) -> Result<Object> {
        let inner = |expr: &Expr| self.object_in(expr, origin, local);
        let result = match &expr.kind {
            ExprKind::Literal(value, number) => Ok(Object::number(Term::Const(*value), *number)),
            ExprKind::Text(text) => Ok(Object::characters(Storage::Text(text.clone()), text.len() as u64)),
            ExprKind::Name { path, global, origin: own } => match local {
                Some(local) => Ok(local.clone()),
                None => self.name(path, *global, own.as_deref().or(origin)),
            },
            ExprKind::ScriptVariable(name) => {
                self.script.and_then(|script| script.variable(name)).ok_or_else(|| {
                    let hint = if name == "exit" {
                        "it is set when the program ends".into()
                    } else {
                        format!("write `set ${name} = ...` first")
                    };
                    Error::new(format!("`${name}` is not set")).with_hint(hint)
                })
            }
            ExprKind::Hits(watch) => self.constant(watch).and_then(|watch| {
                let hits = self.script.and_then(|script| script.hits(watch));
                let missing =
                    || Error::new(format!("there is no watch {watch}")).with_hint("`list` shows the watches");
                Ok(Object::integer(hits.ok_or_else(missing)? as i64))
            }),
            ExprKind::Member { base, name, .. } => match self.dotted_global(expr, origin) {
                Some(object) => object,
                None => self
                    .member(inner(base)?, name)
                    .map_err(|error| error.at(Span::new(expr.span.end - name.len(), expr.span.end))),
            },
            ExprKind::Index { base, index } => self.element(&inner(base)?, index),
            ExprKind::Slice { base, from, to } => self.slice(&inner(base)?, from.as_deref(), to.as_deref()),
            ExprKind::Cast { ty, operand } => self.cast(ty, &inner(operand)?),
            ExprKind::Unary { op: UnaryOp::Deref, operand } => self.deref(&inner(operand)?),
            ExprKind::Unary { op, operand } => inner(operand)?.unary(*op),
            ExprKind::Binary { op, left, right } => self.binary(*op, inner(left)?, self.object(right)?),
        };
        result.map_err(|error| error.at(expr.span))
    }

    /// The longest name that exists wins over member access.
    fn dotted_global(&self, expr: &Expr, origin: Option<&str>) -> Option<Result<Object>> {
        let name = as_name(expr)?;
        let modules = self.modules(origin).ok()?;
        let has_it =
            |module: &&Loaded| module.image.is_go() || module.image.own_symbols().named(&name).is_some();
        let module = modules
            .into_iter()
            .find(has_it)
            .filter(|_| !self.is_reserved(name.split('.').next().unwrap_or("")))?;
        self.global(&name, origin.or(Some(&module.image.name))).transpose()
    }

    fn is_reserved(&self, name: &str) -> bool {
        self.watched.is_some() && matches!(name, "old" | "new")
    }

    fn name(&self, name: &str, global: bool, origin: Option<&str>) -> Result<Object> {
        if !global && origin.is_none() {
            let reserved = || self.reserved(name).or_else(|| self.enumerator_of_watched(name));
            if let Some(object) = reserved().map(Ok).or_else(|| self.local_in_view(name)) {
                return object;
            }
        }
        if let Some(object) =
            self.global(name, origin)?.or_else(|| self.enumerator(name).filter(|_| self.has_thread))
        {
            return Ok(object);
        }
        if matches!(name, "old" | "new") && self.has_thread {
            let hint =
                "`old` and `new` are the values of a watched variable at a hit; an execute watch has none";
            return Err(Error::new(format!("`{name}` means nothing here")).with_hint(hint));
        }
        let error = self.unknown_name(name, origin);
        let mut reserved: Vec<String> = ["new", "old", "tid", "pid", "cpu", "comm"].map(String::from).into();
        if let Some(Kind::Enum { names, .. }) = self.watched.as_ref().map(|layout| &layout.ty.kind) {
            reserved.extend(names.iter().map(|(name, _)| name.clone()));
        }
        Err(match did_you_mean(name, reserved).filter(|_| self.has_thread) {
            Some(hint) => error.with_hint(hint),
            None => error,
        })
    }

    fn reserved(&self, name: &str) -> Option<Object> {
        let watched = |moment| {
            let layout = self.watched.clone()?;
            Some(Object { layout, storage: Storage::Watched(moment, 0), size_source: SizeSource::Dwarf })
        };
        let input = |input| Some(Object::number(Term::Input(input), Number::INT));
        let truth = |value| Some(Object::computed(Term::Const(value), Type::new("bool", 1, Kind::Bool)));
        match name {
            _ if !self.has_thread => None,
            "old" => watched(Moment::Old),
            "new" => watched(Moment::New),
            "tid" => input(Input::Tid),
            "pid" => input(Input::Pid),
            "cpu" => input(Input::Cpu),
            "comm" => Some(Object::characters(Storage::Comm, 16)),
            "true" => truth(1),
            "false" => truth(0),
            "NULL" | "nullptr" | "nil" => {
                Some(Object::computed(Term::Const(0), Type::pointer_to(Type::void())))
            }
            _ => None,
        }
    }

    fn constant(&self, expr: &Expr) -> Result<u64> {
        let (term, number) =
            Scope { has_thread: true, ..self.clone() }.object(expr)?.scalar().map_err(|e| e.at(expr.span))?;
        let error =
            || Error::new("this must be a whole number that is known in advance").with_hint("write a number");
        term.constant().filter(|_| !number.is_float()).ok_or_else(|| error().at(expr.span))
    }

    fn deref(&self, pointer: &Object) -> Result<Object> {
        match &pointer.ty().kind {
            Kind::Pointer(pointee) => {
                Ok(Object::at(pointer.scalar()?.0, self.pointee(pointee)?, pointer.size_source))
            }
            Kind::Array { element, .. } => pointer.part(Term::Const(0), element.clone().into()),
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

    fn member(&self, mut base: Object, name: &str) -> Result<Object> {
        for _ in 0..4 {
            if matches!(base.ty().kind, Kind::Pointer(_)) {
                base = self.deref(&base)?;
            }
        }
        let members = base.ty().visible_members();
        // Rust numbers the fields of a tuple.
        if let Some(member) =
            members.iter().find(|m| m.name == name || m.name.strip_prefix("__") == Some(name))
        {
            return base.part(Term::Const(member.offset), member.layout.clone());
        }
        if let Some(pointer) = smart_pointer(&base) {
            return self.member(pointer, name);
        }
        if let Ok(Some(shared)) = self.global(&format!("{}::{name}", base.ty().name), None) {
            return Ok(shared);
        }
        let names: Vec<&str> = members.iter().map(|member| member.name.as_str()).collect();
        let hint = match base.ty().kind {
            Kind::Record { .. } => did_you_mean(name, &names)
                .unwrap_or_else(|| format!("its members are {}", names[..names.len().min(24)].join(", "))),
            Kind::Untyped | Kind::Void | Kind::Incomplete { .. } => {
                "members need debug information: build with -g, cast the address, or write `NAME+OFFSET/LEN`"
                    .into()
            }
            Kind::Array { .. } => "choose an element first, as in `[0]`".into(),
            _ => "only structs, unions and classes have members".into(),
        };
        Err(Error::new(format!("no member `{name}` in {}", base.describe())).with_hint(hint))
    }

    /// The first element of an array or of what a pointer points to, and the count if it is fixed.
    fn elements(&self, base: &Object) -> Result<(Object, Option<u64>)> {
        let (first, count) = match &base.ty().kind {
            Kind::Array { count, .. } => (self.deref(base)?, count.filter(|&count| count > 0)),
            Kind::Pointer(_) => (self.deref(base)?, None),
            // `std::array` and its like wrap one array.
            Kind::Record { members }
                if members.len() == 1 && matches!(members[0].layout.ty.kind, Kind::Array { .. }) =>
            {
                return self.elements(&base.part(Term::Const(members[0].offset), members[0].layout.clone())?);
            }
            _ => {
                let hint = "to watch some of its bytes, write `NAME+OFFSET/LEN`";
                return Err(Error::new(format!("{} is not an array", base.describe())).with_hint(hint));
            }
        };
        if first.ty().size == 0 {
            return Err(Error::new(format!("the size of {} is unknown", first.describe()))
                .with_hint("cast the pointer"));
        }
        Ok((first, count))
    }

    fn element(&self, base: &Object, index: &Expr) -> Result<Object> {
        let (first, count) = self.elements(base)?;
        let (position, number) = Scope { has_thread: true, ..self.clone() }.object(index)?.scalar()?;
        if let Some((position, count)) =
            position.constant().zip(count).filter(|(position, count)| position >= count)
        {
            let error = Error::new(format!("index {} is outside {}", position as i64, base.describe()));
            let hint =
                format!("the last element is [{}]; for bytes past it write `NAME+OFFSET/LEN`", count - 1);
            return Err(error.with_hint(hint).at(index.span));
        }
        if number.is_float() {
            return Err(Error::new("an index must be a whole number")
                .with_hint("cast it to `long`")
                .at(index.span));
        }
        let offset =
            Term::binary(BinaryOp::Multiply, Number::ADDRESS, position, Term::Const(first.ty().size));
        first.part(offset, first.layout.clone())
    }

    fn slice(&self, base: &Object, from: Option<&Expr>, to: Option<&Expr>) -> Result<Object> {
        let (first, count) = self.elements(base)?;
        let start = from.map(|from| self.constant(from)).transpose()?.unwrap_or(0);
        let open = || Error::new("this slice needs an end").with_hint("write it like `[0..4]`");
        let end = to.map(|to| self.constant(to)).transpose()?.or(count).ok_or_else(open)?;
        if start >= end || end > count.unwrap_or(u32::MAX.into()) {
            let error = Error::new(format!(
                "the slice {start}..{end} is empty, or reaches outside {}",
                base.describe()
            ));
            return Err(error.with_hint("the end is excluded, so `[2..4]` is elements 2 and 3"));
        }
        let offset = Term::Const(start.wrapping_mul(first.ty().size));
        first.part(offset, Type::array_of(first.ty().clone(), Some(end - start)).into())
    }

    fn cast(&self, written: &TypeName, operand: &Object) -> Result<Object> {
        let (ty, size_source) = self.named_type(written)?;
        let Some(to) = ty.number() else {
            let hint = format!("cast the address instead: `*({}*)&NAME`", written.base);
            return Err(Error::new(format!("a value cannot be converted to `{}`", ty.name))
                .with_hint(hint)
                .at(written.span));
        };
        // Bytes without a type have no value to convert; the cast says what they are.
        if matches!(operand.ty().kind, Kind::Untyped)
            && (operand.ty().size >= ty.size || self.watched.is_none())
        {
            return Ok(Object { size_source, ..operand.part(Term::Const(0), ty.into())? });
        }
        let (value, from) =
            if matches!(ty.kind, Kind::Bool) { (operand.truth()?, Number::INT) } else { operand.scalar()? };
        Ok(Object { size_source, ..Object::computed(value.convert(from, to), ty) })
    }
}

/// The raw pointer inside `std::unique_ptr` or `std::shared_ptr`.
fn smart_pointer(object: &Object) -> Option<Object> {
    fn first_pointer(object: &Object) -> Option<Object> {
        let Kind::Record { members } = &object.ty().kind else {
            return matches!(object.ty().kind, Kind::Pointer(_)).then(|| object.clone());
        };
        members.iter().find_map(|member| {
            first_pointer(&object.part(Term::Const(member.offset), member.layout.clone()).ok()?)
        })
    }
    let name = object.ty().name.strip_prefix("std::")?.trim_start_matches("__1::");
    (name.starts_with("unique_ptr<") || name.starts_with("shared_ptr<")).then(|| first_pointer(object))?
}
