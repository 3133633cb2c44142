//! The variables of the function in view, at a stop or in a condition.

use super::located::relocated;
use super::{Object, Scope, callers, located, parts};
use crate::model::{Addr, Environment, Error, Input, Kind, Result, Term, Type, WhichCall};
use crate::symbols::{FileRange, Function, Local, Location};
use crate::target::Loaded;
use std::sync::Arc;

/// A variable of a function at one moment.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub ty: Arc<Type>,
    /// `None` if it is not in memory.
    pub addr: Option<Addr>,
    /// The DWARF number of the register that its value comes from, if it is not in memory.
    pub register: Option<u16>,
    /// For a pointer: where it points, and to what type.
    pub target: Option<(Addr, Arc<Type>)>,
}

fn is_in_scope(local: &Local, pc: u64) -> bool {
    local.scope.is_empty() || local.scope.iter().any(|code| code.contains(pc))
}

pub struct InView<'a> {
    scope: &'a Scope<'a>,
    module: Loaded,
    /// As linked.
    pc: u64,
    /// The innermost first.
    functions: Vec<Function>,
}

impl<'a> InView<'a> {
    /// `None` if no code is in view, or it has no debug information.
    pub fn of(scope: &'a Scope<'a>) -> Option<Self> {
        let module = scope.lookup().module_at(scope.pc?)?;
        let pc = module.linked(scope.pc?);
        let functions = module.image.debug()?.functions.at(pc);
        Some(Self { scope, module, pc, functions })
    }

    fn locals(&self) -> impl Iterator<Item = &Local> {
        self.functions.iter().flat_map(|function| &function.locals)
    }

    /// Whether the compiler keeps a variable in `register` across the call that is in progress here. It may use
    /// any register for that if it knows the callee.
    pub fn keeps_across_call(&self, register: Input) -> bool {
        let spans_call = |code: FileRange| {
            code.contains(self.pc) && self.functions.iter().all(|it| self.pc + 1 < it.kept_until(code))
        };
        let mut locations = self.locals().flat_map(|local| &local.locations);
        locations
            .any(|(code, location)| code.is_some_and(spans_call) && location.inputs().contains(&register))
    }

    /// What the function was given in `register`, by the call that returns to `caller`.
    pub fn argument(&self, register: u8, caller: Addr) -> Option<Term> {
        let other = self.scope.lookup().module_at(caller)?;
        let name = self.module.image.debug()?.functions.name_if_entered_once(self.pc)?;
        let value =
            other.image.debug()?.functions.argument_of_call(other.linked(caller), &name, register.into())?;
        Some(relocated(&value, &other))
    }

    pub(super) fn local(&self, name: &str) -> Option<Result<Object>> {
        let (scope, module, pc) = (self.scope, &self.module, self.pc);
        let in_scope = |local: &&Local| local.is_called(name) && is_in_scope(local, pc);
        let mut functions = self.functions.iter().skip(scope.inlined_hidden);
        let (function, local) =
            functions.find_map(|it| Some((it, it.locals.iter().rev().find(in_scope)?)))?;
        let is_in_frame = |(_, location): &(_, Location)| {
            matches!(location, Location::Memory(_) | Location::Value(Term::Const(_)))
        };
        if scope.reads_later && !(local.stays_put() && local.locations.iter().all(is_in_frame)) {
            let own = function.with_only(local);
            return Some(callers::variable(scope, &[(module.clone(), own)], name, WhichCall::InView));
        }
        let gone = || {
            Error::new(format!("`{name}` is optimized out at this point")).with_hint("build with -O0 or -Og")
        };
        scope.found_in(module);
        let holds = |code: &Option<FileRange>| scope.has_thread && code.is_none_or(|code| code.contains(pc));
        let recovered = || local.recovered.iter().find(|(code, _)| holds(code)).map(|(_, it)| it);
        let location = local.location_at(pc).or_else(recovered).ok_or_else(gone);
        Some(location.and_then(|location| located::local_object(scope, local, location, module)))
    }

    /// In a method, the member `name` of `this`.
    pub(super) fn member(&self, name: &str) -> Option<Object> {
        parts::deref(self.scope, &self.local("this")?.ok()?).ok()?.named_member(name)
    }

    /// Those that are not optimized out, of the innermost function first.
    pub fn variables(&self, env: &dyn Environment) -> Vec<Variable> {
        self.scope.found_in(&self.module);
        let variable = |local: &Local| {
            let object =
                located::local_object(self.scope, local, local.location_at(self.pc)?, &self.module).ok()?;
            let is_pointer = matches!(object.ty().kind, Kind::Pointer(_));
            let target = is_pointer.then(|| parts::deref(self.scope, &object).ok()?.bytes(env)).flatten();
            Some(Variable {
                name: local.name.clone(),
                ty: object.ty().clone(),
                addr: object.bytes(env).map(|(range, _)| range.addr),
                register: object.register(),
                target: target.map(|(range, layout)| (range.addr, layout.ty)),
            })
        };
        self.locals().filter(|local| is_in_scope(local, self.pc)).filter_map(variable).collect()
    }
}
