//! `f()` and `f::p` in the kernel: the objects that one of its functions returns or is given, typed by BTF.

use super::release_of;
use crate::arch;
use crate::model::{
    Addr, Block, Carrier, Duty, Error, ErrorKind, Hooked, Input, Kind, Lifecycle, Number, Result, SizeSource,
    Term, Type,
};
use crate::sizer::maker::nth;
use crate::sizer::parameters::kept_from_entry;
use crate::sizer::{Binding, Object, Place, Scope, advice, parts};
use crate::spec::{Expr, ExprKind, Spec, Subject, did_you_mean};
use crate::symbols::Prototype;
use std::sync::Arc;

struct Function {
    name: String,
    addr: Addr,
    prototype: Prototype,
}

fn in_register(input: Input, ty: &Arc<Type>) -> Object {
    let value = Term::Input(input).convert(Number::ADDRESS, ty.number().unwrap_or(Number::ADDRESS));
    Object { size_source: SizeSource::Btf, ..Object::computed(value, ty.clone()) }
}

impl Function {
    /// `None` if no function has that name.
    fn find(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Option<Self>> {
        let found = scope.lookup().only(name, scope.lookup().candidates(name, origin)?)?;
        let Some(found) = found.filter(|found| found.definition.entry.kind.is_code()) else {
            return Ok(None);
        };
        let btf = scope.program.kernel.as_ref().and_then(|kernel| kernel.btf(&found.module.image.name));
        // A clone such as `f.isra.0` may take other arguments than its source says.
        let prototype =
            btf.filter(|_| *found.definition.entry.name == *name).and_then(|btf| btf.function(name));
        let prototype = prototype.ok_or_else(|| {
            Error::new(format!("the kernel's BTF does not say what `{name}` takes and returns"))
                .with_kind(ErrorKind::Unsupported)
                .with_hint("name a function that it calls, or one that calls it")
        })?;
        scope.found_in(&found.module);
        Ok(Some(Self { name: name.into(), addr: found.addr(), prototype }))
    }

    /// Up to the first that is not a number or a pointer in a register.
    fn parameters(&self) -> impl Iterator<Item = (&str, Object)> {
        let all = self.prototype.parameters.iter().take_while(|(_, ty)| ty.size <= 8).zip(arch::ARGUMENTS);
        let numbers = all.filter(|((_, ty), _)| ty.number().is_some());
        numbers
            .map(|((name, ty), register)| (name.as_str(), in_register(Input::Register(register.into()), ty)))
    }

    /// As the function that `--until` names.
    fn into_ender(self) -> Result<Hooked> {
        let pointers = self.parameters().filter(|(_, it)| matches!(it.ty().kind, Kind::Pointer(_)));
        let blocks: Vec<Block> =
            pointers.filter_map(|(_, it)| Some(Block::at(it.scalar().ok()?.0))).collect();
        if blocks.is_empty() {
            let error =
                Error::new(format!("`{}` takes no pointer, so it cannot be given an object", self.name));
            return Err(error.with_hint("--until names the function that takes an object back"));
        }
        Ok(Hooked::new(&self.name, self.addr, Duty::Ends, blocks))
    }
}

/// What the last pointer on the way to a place points to.
fn last_pointee(scope: &Scope, expr: &Expr) -> Option<Object> {
    let (ExprKind::Member { base, .. }
    | ExprKind::Index { base, .. }
    | ExprKind::Slice { base, .. }
    | ExprKind::Every { base }
    | ExprKind::Unary { operand: base, .. }) = &expr.kind
    else {
        return None;
    };
    let object = scope.object(base).ok()?;
    if matches!(object.ty().kind, Kind::Pointer(_)) {
        parts::deref(scope, &object).ok()
    } else {
        last_pointee(scope, base)
    }
}

pub struct KernelCall {
    function: Function,
    /// The name that the place starts from, and what it stands for.
    root: (String, Object),
    is_result: bool,
}

impl KernelCall {
    /// `None` for a spec of another form, or another target.
    pub fn of(scope: &Scope, spec: &Spec) -> Result<Option<Self>> {
        let root = if let Subject::Place { expr, .. } = &spec.subject { expr.root_name() } else { None };
        let Some(root) = root.filter(|_| spec.may_name_objects() && scope.program.kernel.is_some()) else {
            return Ok(None);
        };
        let (name, parameter) = root.rsplit_once("::").unwrap_or((root.trim_end_matches("()"), ""));
        let is_result = spec.maker().is_some();
        // `f::x` can also be a static of that function.
        if !is_result && !scope.lookup().candidates(root, spec.origin())?.is_empty() {
            return Ok(None);
        }
        let function = Function::find(scope, name, spec.origin())?
            .ok_or_else(|| advice::unknown_name(scope, name, spec.origin()))?;
        let object = match &function.prototype.result {
            ty if is_result && matches!(ty.kind, Kind::Pointer(_)) => in_register(Input::Object, ty),
            ty if is_result => {
                let error = Error::new(format!("`{name}` returns `{}`, which is no pointer", ty.name));
                return Err(error.with_hint(format!("for an argument, write `{name}::NAME->MEMBER`")));
            }
            _ => function.parameters().find(|(known, _)| *known == parameter).map(|(_, it)| it).ok_or_else(
                || {
                    let known: Vec<&str> = function.parameters().map(|(name, _)| name).collect();
                    let listed = || format!("those that can be used are {}", known.join(", "));
                    Error::new(format!("`{name}` has no parameter `{parameter}` in a register"))
                        .with_hint(did_you_mean(parameter, &known).unwrap_or_else(listed))
                },
            )?,
        };
        Ok(Some(Self { function, root: (root.into(), object), is_result }))
    }

    /// What the place, its condition and `--pick` can use.
    pub fn names(&self) -> Vec<Binding> {
        let parameter = |(name, object): (&str, Object)| {
            let value =
                object.scalar().ok().filter(|_| self.is_result).map(|(value, _)| kept_from_entry(&value));
            (
                name.to_owned(),
                Ok(value.map_or(object.clone(), |it| Object::computed(it, object.ty().clone()))),
            )
        };
        let result = self.is_result.then(|| ("retval".to_owned(), Ok(self.root.1.clone())));
        let own = [(self.root.0.clone(), Ok(self.root.1.clone())), nth()];
        own.into_iter().chain(result).chain(self.function.parameters().map(parameter)).collect()
    }

    /// `scope` has its [`names`](Self::names).
    pub fn lifecycle(&self, scope: &Scope, spec: &Spec, place: &Place) -> Result<Lifecycle> {
        let (Function { name, addr, .. }, site) = (&self.function, &place.sites[0]);
        if spec.objects.after_free {
            let error = Error::new("--after-free must see every allocation, and the kernel makes too many");
            return Err(error.with_kind(ErrorKind::Unsupported).with_hint("use KASAN or KFENCE for that"));
        }
        let at_hook = Scope { label: None, has_thread: true, ..scope.clone() };
        let pick = spec.objects.pick.as_ref().map(|pick| at_hook.condition(pick)).transpose()?;
        let pick = pick.map(|pick| super::on_own_cpu(scope, pick));
        let mut first =
            Hooked::new(name, *addr, Duty::Receives(0), vec![Block::at(site.addr.base().clone())]);
        if self.is_result {
            let needs_entry = pick
                .iter()
                .chain(&site.condition)
                .any(|it| it.uses(|input| matches!(input, Input::AtEntry(_))));
            let result = Block::at(Term::Input(Input::Register(arch::RESULT_REGISTER.into())));
            first = Hooked {
                carrier: Carrier::Kretprobe { needs_entry },
                ..Hooked::new(name, *addr, Duty::Makes, vec![result])
            };
            scope.blind_spot(format!(
                "The kernel leaves out returns of `{name}` while very many calls are in progress."
            ));
        }
        let mut hooked = vec![Hooked { pick, ..first }];
        for function in &spec.objects.until {
            let found = Function::find(&scope.clone(), function, None)?;
            hooked.push(found.ok_or_else(|| advice::unknown_name(scope, function, None))?.into_ender()?);
        }
        if spec.objects.until.is_empty() {
            hooked.push(self.usual_ender(scope, spec)?);
        }
        Ok(Lifecycle { function: name.as_str().into(), hooked, is_in_kernel: true, ..Lifecycle::default() })
    }

    /// For an object of a well-known kind.
    fn usual_ender(&self, scope: &Scope, spec: &Spec) -> Result<Hooked> {
        let holder = match &spec.subject {
            _ if self.is_result => parts::deref(scope, &self.root.1).ok(),
            Subject::Place { expr, .. } => last_pointee(scope, expr),
            _ => None,
        };
        let holder = holder.map(|object| object.ty().name.clone()).unwrap_or_default();
        let release = scope.program.kernel.as_ref().and_then(|kernel| release_of(kernel, &holder));
        let (function, addr) = release.ok_or_else(|| {
            Error::new(format!(
                "tripline does not know which function frees the object of `{}`",
                spec.label()
            ))
            .with_hint("name it with --until")
        })?;
        let object = Term::Input(Input::Register(arch::ARGUMENTS[0].into()));
        Ok(Hooked::new(function, addr, Duty::Ends, vec![Block::at(object)]))
    }
}
