//! `f()` in a spec: the function that makes objects, and the pointer that it returns.

use super::containers::{bare_pointer, smart_pointer};
use super::function_copy::FunctionCopy;
use super::{Binding, Object, Scope, advice, allocator, code, parameters, parts};
use crate::arch;
use crate::model::{
    Block, Duty, Error, ErrorKind, Hooked, Input, Kind, Number, Result, SizeSource, Term, Type, plural,
};
use crate::spec::{Expression, Spec};
use std::sync::Arc;

pub(super) struct Maker {
    /// The call as it is written, and the function's name.
    call: String,
    pub name: String,
    copies: Vec<FunctionCopy>,
    /// The type of the pointer, and its value when the function returns.
    pointer: Arc<Type>,
    result: Term,
}

/// The out-of-line copies of a function that is to be hooked. The calls of the others are a gap.
pub(super) fn callable_copies(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Vec<FunctionCopy>> {
    let all = code::function_copies(scope, name, origin)?;
    let (inlined, copies): (Vec<_>, Vec<_>) =
        all.into_iter().filter(FunctionCopy::begins_call).partition(|copy| copy.inlined.is_some());
    let places = plural(inlined.len() as u64, "place");
    if copies.is_empty() && inlined.is_empty() {
        let not_a_function = || {
            Error::new(format!("`{name}` is no function")).with_hint("name the function that it points to")
        };
        let is_variable = !scope.lookup().candidates(name, origin)?.is_empty();
        return Err(if is_variable { not_a_function() } else { advice::unknown_name(scope, name, origin) });
    }
    if copies.is_empty() {
        let error =
            Error::new(format!("`{name}` is inlined in {places} and never called, so it cannot be hooked"));
        return Err(error.with_kind(ErrorKind::Unsupported).with_hint(
            "name the function that it calls or that calls it, or build it with the attribute `noinline`",
        ));
    }
    if copies.iter().any(|copy| copy.is_ifunc() || copy.moving_stack().is_some()) {
        let error =
            Error::new(format!("`{name}` is a Go function or an IFUNC, whose returns cannot be followed"));
        return Err(error.with_kind(ErrorKind::Unsupported).with_hint("watch one object by its address"));
    }
    if !inlined.is_empty() {
        scope.note(format!("`{name}` is also inlined in {places}, where it is not seen"));
        scope.misses_calls(format!("`{name}` is inlined in {places}, and those calls were not seen"));
    }
    Ok(copies)
}

/// The type of the pointer in a result of type `ty`, and its value at the return.
fn pointer_in(ty: &Arc<Type>) -> Option<(Arc<Type>, Term)> {
    let in_register = Term::Input(Input::Register(arch::RESULT_REGISTER.into()));
    let in_memory =
        Object::at(Term::Input(Input::AtEntry(arch::RESULT_ADDRESS)), ty.clone(), SizeSource::Dwarf);
    if matches!(ty.kind, Kind::Pointer(_)) {
        Some((ty.clone(), in_register))
    } else if let Some(raw) = smart_pointer(&in_memory) {
        Some((raw.ty().clone(), raw.scalar().ok()?.0))
    } else {
        Some((bare_pointer(&in_memory)?.ty().clone(), in_register))
    }
}

impl Maker {
    /// `None` for a spec of another form.
    pub fn of(scope: &Scope, spec: &Spec) -> Result<Option<Self>> {
        let Some(call) = spec.maker().filter(|_| scope.program.kernel.is_none()) else { return Ok(None) };
        // Among overloads, `()` chooses the one without parameters.
        let plain = call.strip_suffix("()").unwrap_or(call);
        let is_overloaded = code::function_copies(scope, plain, spec.origin()).is_err()
            && code::function_copies(scope, call, spec.origin()).is_ok_and(|copies| !copies.is_empty());
        let copies = callable_copies(scope, if is_overloaded { call } else { plain }, spec.origin())?;
        let described = copies[0].function().filter(|it| it.result.is_some() || !it.locals.is_empty());
        let ty = described.map_or(Type::pointer_to(Type::void()), |it| it.result.unwrap_or_else(Type::void));
        let (pointer, result) = pointer_in(&ty).ok_or_else(|| {
            Error::new(format!("`{plain}` returns `{}`, which is no pointer", ty.name)).with_hint(format!(
                "name the function that returns the object; for an argument, write \
                 `{plain}::NAME->MEMBER` with --until"
            ))
        })?;
        Ok(Some(Self { call: call.into(), name: plain.into(), copies, pointer, result }))
    }

    /// What the place and its condition can use.
    pub fn names(&self) -> Vec<Binding> {
        let object = || Ok(Object::computed(Term::Input(Input::Object), self.pointer.clone()));
        vec![(self.call.clone(), object()), ("retval".into(), object()), nth()]
    }

    /// With the fix, if its result points to nothing in particular.
    pub fn why_untyped(&self) -> Option<String> {
        let Self { call, name, pointer, .. } = self;
        let is_untyped = pointer.name.split([' ', '*']).any(|word| word == "void" || word == "u8");
        is_untyped.then(|| {
            format!("what `{name}` returns has no type; cast it, as in `((struct conn*){call})->refs`")
        })
    }

    /// How many bytes an object has, unless more may follow those of its type.
    pub fn size(&self, scope: &Scope) -> Option<u64> {
        let object = parts::deref(scope, &Object::computed(Term::Const(0), self.pointer.clone())).ok()?;
        let Kind::Record { members, .. } = &object.ty().kind else { return None };
        let last = members.last().map(|member| &member.layout.ty.kind);
        (!matches!(last, Some(Kind::Array { count: None | Some(0 | 1), .. }))).then_some(object.ty().size)
    }

    /// A hook for each copy.
    pub fn hooks(&self, scope: &Scope, pick: Option<&Expression>) -> Result<Vec<Hooked>> {
        let size = allocator::requested_size(&self.name);
        let hook = |copy: &FunctionCopy| {
            let mut names = self.names();
            names.extend(parameters::at_return(scope, copy));
            names.extend(size.clone().map(|it| ("size".into(), Ok(Object::number(it, Number::ADDRESS)))));
            let at_return = Scope { bound: &names, pc: None, label: None, has_thread: true, ..scope.clone() };
            let block = Block { size: size.clone(), ..Block::at(self.result.clone()) };
            Ok(Hooked {
                pick: pick.map(|pick| at_return.condition(pick)).transpose()?,
                ..Hooked::new(&self.name, copy.addr(), Duty::Makes, vec![block])
            })
        };
        self.copies.iter().map(hook).collect()
    }
}

pub(super) fn nth() -> Binding {
    ("nth".into(), Ok(Object::number(Term::Input(Input::Nth), Number::LONG)))
}
