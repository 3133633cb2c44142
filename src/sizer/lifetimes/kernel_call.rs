//! Resolves `f()` and `f::p` in the kernel: the objects that a kernel function returns or is given.
//!
//! Types come from BTF, and parameters from the calling convention. An object ends at the function that `--until`
//! names, or else at the usual release function for its type.

use super::lifecycle::{attach, takes_no_pointer};
use super::parameters::{RESULT, argument, kept_from_entry, nth};
use crate::arch;
use crate::model::{
    Addr, Block, Carrier, Error, ErrorKind, HookRole, Hooked, Input, Kind, Lifecycle, Number, Result,
    SizeSource, Term, Type,
};
use crate::sizer::evaluator::kernel::{on_own_cpu, release_of};
use crate::sizer::evaluator::{Binding, Object, Scope, pointee};
use crate::sizer::place::Place;
use crate::spec::{Expr, ExprKind, Spec, Subject, did_you_mean};
use crate::symbols::Prototype;
use std::sync::Arc;

struct KernelFunction {
    name: String,
    addr: Addr,
    prototype: Prototype,
}

fn in_register(input: Input, ty: &Arc<Type>) -> Object {
    let value = Term::Input(input).convert(Number::ADDRESS, ty.number().unwrap_or(Number::ADDRESS));
    Object::computed(value, ty.clone()).sized_by(SizeSource::Btf)
}

impl KernelFunction {
    /// Looks the function up, and records its module as the home.
    fn find(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Self> {
        let found = scope.lookup().only(name, scope.lookup().candidates(name, origin)?)?;
        let found = found.filter(|found| found.entry().kind.is_code());
        let found = found.ok_or_else(|| scope.lookup().unknown_name(name, origin))?;
        let btf = scope.program.kernel.as_ref().and_then(|kernel| kernel.btf(&found.module.image.name));
        // A clone such as `f.isra.0` may take other arguments than its source says.
        let is_clone = *found.entry().name != *name;
        let prototype = if is_clone { None } else { btf.and_then(|btf| btf.function(name)) };
        let prototype = prototype.ok_or_else(|| {
            Error::new(format!("the kernel's BTF does not say what `{name}` takes and returns"))
                .with_kind(ErrorKind::Unsupported)
                .with_hint("name a function that it calls, or one that calls it")
        })?;
        scope.found_in(&found.module);
        Ok(Self { name: name.into(), addr: found.addr(), prototype })
    }

    /// The parameters that are numbers or pointers in registers. The list ends before the first parameter that is
    /// larger than a register, since the registers of those after it are not known.
    fn parameters(&self) -> impl Iterator<Item = (&str, Object)> {
        let all = self.prototype.parameters.iter().take_while(|(_, ty)| ty.size <= 8).zip(arch::ARGUMENTS);
        let numbers = all.filter(|((_, ty), _)| ty.number().is_some());
        numbers
            .map(|((name, ty), register)| (name.as_str(), in_register(Input::Register(register.into()), ty)))
    }

    /// The parameter `wanted`, or an error that lists those which can be used.
    fn parameter(&self, wanted: &str) -> Result<Object> {
        let (known, mut objects): (Vec<_>, Vec<_>) = self.parameters().unzip();
        let index = known.iter().position(|name| *name == wanted).ok_or_else(|| {
            let listed = || format!("those that can be used are {}", known.join(", "));
            Error::new(format!("`{}` has no parameter `{wanted}` in a register", self.name))
                .with_hint(did_you_mean(wanted, &known).unwrap_or_else(listed))
        })?;
        Ok(objects.swap_remove(index))
    }

    /// A hook on this function as one that `--until` names. Any of its pointers may be the object.
    fn into_ender(self) -> Result<Hooked> {
        let pointers = self.parameters().map(|(_, parameter)| parameter).filter(Object::is_pointer);
        let blocks = Vec::from_iter(pointers.filter_map(|pointer| Some(Block::at(pointer.scalar().ok()?.0))));
        if blocks.is_empty() {
            return Err(takes_no_pointer(&self.name));
        }
        Ok(Hooked::new(&self.name, self.addr, HookRole::Ends, blocks))
    }
}

/// What the last pointer on the way to a place points to, which is the object that holds the place.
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
    if object.is_pointer() { pointee(scope, &object) } else { last_pointee(scope, base) }
}

/// A kernel function whose results or arguments are the watched objects.
pub struct KernelCall {
    function: KernelFunction,
    /// The name that the place starts from, and what it stands for.
    root: (String, Object),
    /// The objects are the function's results, and not its arguments.
    is_result: bool,
}

impl KernelCall {
    /// The function that `spec` names. `None` for a spec of another form, and outside the kernel.
    pub fn of(scope: &Scope, spec: &Spec) -> Result<Option<Self>> {
        let (Some(root), Some(_)) = (spec.object_root(), &scope.program.kernel) else { return Ok(None) };
        let (name, parameter) = root.rsplit_once("::").unwrap_or((root.trim_end_matches("()"), ""));
        let is_result = spec.maker().is_some();
        // `f::x` can also be a static of that function.
        if !is_result && !scope.lookup().candidates(root, spec.origin())?.is_empty() {
            return Ok(None);
        }
        let function = KernelFunction::find(scope, name, spec.origin())?;
        let object = match &function.prototype.result {
            ty if is_result && matches!(ty.kind, Kind::Pointer(_)) => in_register(Input::Object, ty),
            ty if is_result => {
                let error = Error::new(format!("`{name}` returns `{}`, which is no pointer", ty.name));
                return Err(error.with_hint(format!("for an argument, write `{name}::NAME->MEMBER`")));
            }
            _ => function.parameter(parameter)?,
        };
        Ok(Some(Self { function, root: (root.into(), object), is_result }))
    }

    /// The names that the place, its condition and `--pick` can use.
    pub fn names(&self) -> Vec<Binding> {
        let parameter = |(name, object): (&str, Object)| {
            (name.to_owned(), Ok(if self.is_result { kept_from_entry(object) } else { object }))
        };
        let result = self.is_result.then(|| ("retval".to_owned(), Ok(self.root.1.clone())));
        let own = [(self.root.0.clone(), Ok(self.root.1.clone())), nth()];
        own.into_iter().chain(result).chain(self.function.parameters().map(parameter)).collect()
    }

    /// Gives `place` its hooks. `scope` must have the [`names`](Self::names) bound.
    pub fn add_lifecycle(&self, scope: &Scope, spec: &Spec, place: &mut Place) -> Result<()> {
        let (KernelFunction { name, addr, .. }, site) = (&self.function, &place.sites[0]);
        if spec.objects.after_free {
            let error = Error::new("--after-free must see every allocation, and the kernel makes too many");
            return Err(error.with_kind(ErrorKind::Unsupported).with_hint("use KASAN or KFENCE for that"));
        }
        let pick = spec.objects.pick.as_ref().map(|pick| scope.at_hit().condition(pick)).transpose()?;
        let pick = pick.map(|pick| on_own_cpu(scope, pick));
        let first = if self.is_result {
            scope.blind_spot(format!(
                "The kernel leaves out returns of `{name}` while very many calls are in progress."
            ));
            let uses_parameter = |term: &Term| term.uses(|input| matches!(input, Input::AtEntry(_)));
            let carrier =
                Carrier::Kretprobe { needs_entry: pick.iter().chain(&site.condition).any(uses_parameter) };
            Hooked { carrier, ..Hooked::new(name, *addr, HookRole::Makes, vec![Block::at(RESULT)]) }
        } else {
            Hooked::new(name, *addr, HookRole::Receives(0), vec![Block::at(site.addr.base().clone())])
        };
        let mut hooked = vec![Hooked { pick, ..first }];
        for function in &spec.objects.until {
            hooked.push(KernelFunction::find(&scope.clone(), function, None)?.into_ender()?);
        }
        if spec.objects.until.is_empty() {
            hooked.push(self.usual_ender(scope, spec)?);
        }
        let function = name.as_str().into();
        attach(place, Lifecycle { function, hooked, is_in_kernel: true, ..Lifecycle::default() });
        Ok(())
    }

    /// A hook on the function that frees the object, if its type is a well-known one.
    fn usual_ender(&self, scope: &Scope, spec: &Spec) -> Result<Hooked> {
        let holder = match &spec.subject {
            _ if self.is_result => pointee(scope, &self.root.1),
            Subject::Place { expr, .. } => last_pointee(scope, expr),
            _ => None,
        };
        let holder = holder.map(|object| object.ty().name.clone()).unwrap_or_default();
        let release = scope.program.kernel.as_ref().and_then(|kernel| release_of(kernel, &holder));
        let Some((function, addr)) = release else {
            let cause =
                format!("tripline does not know which function frees the object of `{}`", spec.label());
            return Err(Error::new(cause).with_hint("name it with --until"));
        };
        Ok(Hooked::new(function, addr, HookRole::Ends, vec![Block::at(argument(0))]))
    }
}
