//! From a whole spec to its place.

use super::code::Code;
use super::globals::is_got;
use super::kernel::{self, KernelCall};
use super::lifecycle;
use super::located::by_registers;
use super::maker::Maker;
use super::object::Storage;
use super::place::Site;
use super::{Object, Place, Scope, code, expression, locals, returns, shape};
use crate::model::{
    Access, Addr, Call, Error, ErrorKind, Holder, Input, Kind, Layout, Result, SizeSource, Term, Type,
    unit_of,
};
use crate::spec::{Expr, Expression, Spec, Subject};
use crate::symbols::Image;
use crate::target::Identity;

/// perf's length for `mem:ADDR`.
const DEFAULT_LEN: u64 = 4;

/// Sizes `spec`. With `in_scope`, a function is watched where its parameters can be read.
pub fn place(scope: &Scope, spec: &Spec, in_scope: bool) -> Result<Place> {
    let scope = Scope { label: Some(spec.label()), ..scope.clone() };
    let blame = |error: Error, lacks_type: &Option<String>| match (&spec.origin, error.kind(), lacks_type) {
        (Some((_, span)), ErrorKind::UnknownOrigin, _) => spec.blame(error.repointed(*span)),
        (_, _, Some(why)) => spec.blame(error.with_first_hint(why)),
        _ => spec.blame(error),
    };
    let maker = Maker::of(&scope, spec).map_err(|error| blame(error, &None))?;
    let call = KernelCall::of(&scope, spec).map_err(|error| blame(error, &None))?;
    let names = maker.as_ref().map(Maker::names).or(call.as_ref().map(KernelCall::names)).unwrap_or_default();
    let names = [&names, scope.bound].concat();
    let scope = Scope { bound: &names, ..scope };
    let sized = subject_place(&scope, spec, in_scope || spec.condition.is_some());
    let lacks_type =
        maker.as_ref().and_then(Maker::why_untyped).or(scope.findings.borrow().lacks_type.clone());
    let mut place = sized.map_err(|error| blame(error, &lacks_type))?;
    add_conditions(&scope, spec, &mut place)?;
    match call {
        Some(call) => call.lifecycle(&scope, spec, &place).map(|it| lifecycle::set(&mut place, it)),
        None => lifecycle::add(&scope, spec, maker.as_ref(), &mut place),
    }
    .map_err(|error| spec.blame(error))?;
    let findings = scope.findings.take();
    (place.home, place.notes, place.blind_spots) = (findings.home, findings.notes, findings.blind_spots);
    (place.missed_calls, place.owner) = (findings.missed_calls, findings.owner);
    place.has_lazy_block = findings.has_lazy_block;
    if let Some(kernel) = &scope.program.kernel {
        place.identity = kernel.identity().map(Identity::terms).unwrap_or_default().into();
        // A pointer that was worked out has forgotten where its type came from.
        let has_dwarf =
            place.home.iter().chain(&scope.program.modules[..1]).any(|it| it.image.debug().is_some());
        if place.size_source == SizeSource::Dwarf && !has_dwarf {
            place.size_source = SizeSource::Btf;
        }
    }
    place.notes.extend(findings.lacks_type);
    place.notes.dedup();
    place.blind_spots.dedup();
    Ok(place)
}

fn add_conditions(scope: &Scope, spec: &Spec, place: &mut Place) -> Result<()> {
    let Some(condition) = &spec.condition else { return Ok(()) };
    let watched = (place.access != Access::Execute).then(|| unit_of(&place.layout));
    for site in &mut place.sites {
        let code =
            site.addr.constant_address().filter(|_| place.access == Access::Execute && !spec.at_returns);
        let pc = code.or(site.call.as_ref().map(|call| call.hook)).or(scope.pc.filter(|_| !spec.at_returns));
        let bound = &[&site.names_at_return, scope.bound].concat();
        // An object's condition has the parameters as they were at entry.
        let reads_later = code.is_none() && spec.object_function().is_none() && scope.program.is_process();
        let at_hit = Scope {
            pc,
            reads_later,
            bound,
            label: None,
            watched: watched.clone(),
            has_thread: true,
            ..scope.clone()
        };
        let term = changing_condition(&at_hit, condition).map_or_else(|| at_hit.condition(condition), Ok)?;
        let term = kernel::on_own_cpu(scope, term);
        site.condition = Some(match code.and_then(|pc| Some((scope.lookup().module_at(pc)?, pc))) {
            Some((module, pc)) => by_registers(&term, &module, pc),
            None => term,
        });
    }
    Ok(())
}

/// The condition with the script's variables read at each hit. `None` where one is needed as a
/// constant, or as an address whose memory would have moved on by then.
fn changing_condition(scope: &Scope, condition: &Expression) -> Option<Term> {
    let term = Scope { script: Some(scope.script_at_hits?), ..scope.clone() }.condition(condition).ok()?;
    term.loads().iter().all(|(addr, _)| !addr.uses(Input::is_of_script)).then_some(term)
}

fn subject_place(scope: &Scope, spec: &Spec, in_scope: bool) -> Result<Place> {
    match &spec.subject {
        _ if spec.at_returns => returns::place(scope, spec),
        Subject::Address(addr) if spec.access == Some(Access::Execute) => Place::of_code(vec![*addr]),
        Subject::Address(addr) => {
            let object = Object::at(Term::from(*addr), Type::untyped(DEFAULT_LEN), SizeSource::Default);
            data_place(scope, spec, spec.access.unwrap_or(Access::ReadWrite), None, vec![(None, object)])
        }
        Subject::Line { file, line } if spec.may_execute() => {
            Place::of_code(code::line_code(scope, file, *line, spec.origin(), in_scope)?)
        }
        Subject::Line { .. } => {
            Err(Error::new("a source line can only be watched for execution")
                .with_hint("leave the access out"))
        }
        Subject::Place { expr, offset } => named_place(scope, spec, expr, *offset, in_scope),
    }
}

fn named_place(
    scope: &Scope,
    spec: &Spec,
    expr: &Expr,
    offset: Option<i64>,
    in_scope: bool,
) -> Result<Place> {
    let object = expression::object_in(scope, expr, spec.origin(), None);
    let is_data = matches!(&object, Ok(object) if !matches!(object.ty().kind, Kind::Function));
    if let Some(name) = expr.as_name().filter(|_| spec.may_execute() && !is_data && !is_got(spec.origin()))
        && let Some(code) = code::function_code(scope, &name, spec.origin(), in_scope && offset.is_none())?
    {
        return match (code, offset) {
            (Code::At(addresses), None) => Place::of_code(addresses),
            (Code::At(addresses), Some(offset)) => {
                Place::of_code(vec![addresses[0].wrapping_add_signed(offset)])
            }
            (Code::Unresolved(resolver), _) => {
                Ok(Place { resolver: Some(resolver), ..Place::of_code(vec![])? })
            }
        };
    }
    let objects = match object {
        Err(error) if error.kind() == ErrorKind::UnknownName => {
            Some(in_each_call(scope, expr, spec.origin())?).filter(|all| !all.is_empty()).ok_or(error)?
        }
        object => vec![(None, object?)],
    };
    if spec.access != Some(Access::Execute) {
        return data_place(scope, spec, spec.access.unwrap_or(Access::Write), offset, objects);
    }
    match &objects[0].1.storage {
        Storage::Memory(Term::Const(addr))
            if !is_data
                || scope.lookup().module_at(Addr::new(*addr)).is_none()
                || expr.as_name().is_none() =>
        {
            Place::of_code(vec![Addr::new(*addr).wrapping_add_signed(offset.unwrap_or(0))])
        }
        _ => Err(Error::new(format!("`{}` is a variable, and is never executed", spec.label()))
            .with_hint("use :w, :r or :rw")),
    }
}

/// If `expr` starts from `function::variable`, what it is in each copy of that function.
fn in_each_call(scope: &Scope, expr: &Expr, origin: Option<&str>) -> Result<Vec<(Option<Call>, Object)>> {
    let Some((function, name)) = expr.root_name().and_then(|name| name.rsplit_once("::")) else {
        return Ok(Vec::new());
    };
    let function = &code::function_meant(scope, function);
    let indirect = goes_through_pointer(scope, expr, function, name, origin);
    let locals = locals::frame_variable(scope, function, name, origin, indirect)?;
    let inside = |(call, local)| Ok((Some(call), expression::object_in(scope, expr, origin, Some(&local))?));
    locals.into_iter().map(inside).collect()
}

/// Whether `expr` is what the local `name` points to, and not a part of the local itself.
fn goes_through_pointer(
    scope: &Scope,
    expr: &Expr,
    function: &str,
    name: &str,
    origin: Option<&str>,
) -> bool {
    let copies = code::function_copies(scope, function, origin).unwrap_or_default();
    let locals = copies.iter().filter_map(|copy| copy.function()).flat_map(|function| function.locals);
    locals.filter(|local| local.is_called(name)).take(1).any(|local| {
        let stand_in = Object::at(Term::Input(Input::FrameAddress), local.ty, SizeSource::Dwarf);
        let object = expression::object_in(&scope.clone(), expr, origin, Some(&stand_in));
        matches!(object, Ok(Object { storage: Storage::Memory(addr), .. }) if !addr.loads().is_empty())
    })
}

fn data_place(
    scope: &Scope,
    spec: &Spec,
    access: Access,
    offset: Option<i64>,
    objects: Vec<(Option<Call>, Object)>,
) -> Result<Place> {
    let (label, object) = (spec.label(), objects[0].1.clone());
    let site =
        |(call, object)| Ok(Site::new(address_of(object, label)?.plus(offset.unwrap_or(0) as u64), call));
    let sites = objects.into_iter().map(site).collect::<Result<_>>()?;
    let (layout, size_source) = layout_of(spec, offset, &object)?;
    let shape = shape::shape(scope, spec, &object, &layout)?;
    let mut place = Place::new(access, layout, size_source, sites);
    place.repeat(shape, scope.program.rules.data_slots);
    if place.fixed_addr().is_some_and(|addr| addr.get().checked_add(place.len).is_none()) {
        return Err(Error::new("this place runs past the end of the address space").with_hint("shorten it"));
    }
    if size_source == SizeSource::Default
        && matches!(spec.subject, Subject::Place { .. })
        && matches!(place.layout.ty.kind, Kind::Untyped)
    {
        scope.note(format!("nothing tells the size of `{label}`, so one word is taken; `/LEN` sets another"));
    }
    if let Some(addr) = place.fixed_addr() {
        check_mapped(scope, addr);
    }
    Ok(place)
}

fn address_of(object: Object, label: &str) -> Result<Term> {
    if matches!(object.storage, Storage::Pieces(_)) {
        let error = Error::new(format!("the compiler has split `{label}` up, so it has no one address"));
        return Err(error.with_hint("watch its members one by one, or build with -O0"));
    }
    let Storage::Memory(addr) = object.storage else {
        let hint = match label.strip_prefix('&') {
            Some(variable) => format!("leave the `&` out: `{variable}`"),
            None => "watch a variable in memory; for what an address points to, write `*(int*)ADDR`".into(),
        };
        return Err(Error::new(format!("`{label}` is a value or lives in a register, so it has no address"))
            .with_hint(hint));
    };
    if addr.uses(|input| matches!(input, Input::OfCaller(..) | Input::AtHit(_))) {
        let error = Error::new("a function's variable or a register cannot be the index of a place");
        return Err(error.with_hint("watch the whole array, with that variable in the condition"));
    }
    Ok(addr)
}

/// The object's, unless the spec gives a length.
fn layout_of(spec: &Spec, offset: Option<i64>, object: &Object) -> Result<(Layout, SizeSource)> {
    let (label, layout) = (spec.label(), &object.layout);
    match (spec.len, offset) {
        (Some(len), _) => Ok((part_layout(layout, offset.unwrap_or(0), len), SizeSource::Explicit)),
        (None, Some(_)) => {
            let hint = format!("add the number of bytes, as in `{label}/4`");
            Err(Error::new("a byte offset needs a length").with_hint(hint))
        }
        _ if let Kind::Described(array) = &layout.ty.kind => {
            let first = ["1:1"].into_iter().chain(std::iter::repeat("1")).take(array.dimensions.len());
            let section = first.collect::<Vec<_>>().join(",");
            let error = Error::new(format!("the bounds of `{label}` are known only at run time"));
            Err(error.with_hint(format!("give the elements to watch, as in `{label}({section})`")))
        }
        _ if layout.byte_len() == 0 => {
            let what = format!("the size of `{label}` is unknown or zero: its type is {}", object.describe());
            Err(Error::new(what).with_hint(format!("give a length, as in `{label}/8`")))
        }
        _ => Ok((layout.clone(), object.size_source)),
    }
}

/// An address from a file or from another run is easily taken for one of this process.
fn check_mapped(scope: &Scope, addr: Addr) {
    let program = scope.program;
    if !program.is_process() || program.memory.number(addr, 1).is_some() {
        return;
    }
    let moved = program.modules.first().filter(|executable| executable.bias != 0);
    scope.note(match moved.and_then(|executable| executable.image.symbols().containing(addr.get())) {
        Some(entry) => format!(
            "nothing is mapped at {addr:#x}; in the file that is `{}`, which is loaded elsewhere, \
             so watch it by name",
            Image::readable_name(entry)
        ),
        None => {
            format!("nothing readable is mapped at {addr:#x} now; most addresses differ from run to run")
        }
    });
}

/// The type of `len` bytes at `offset` in a place, where they are a whole part of it.
fn part_layout(whole: &Layout, offset: i64, len: u64) -> Layout {
    let inside = u64::try_from(offset)
        .ok()
        .filter(|&offset| offset.saturating_add(len) <= whole.ty.size && whole.bits.is_none());
    let is_all = |offset| offset == 0 && len == whole.ty.size;
    let ty = inside.and_then(|offset| {
        let holder = Holder::of(&whole.ty, offset, len);
        let part = ((holder.offset, holder.ty.size) == (offset, len)).then_some(holder.ty);
        is_all(offset).then(|| whole.ty.clone()).or(part)
    });
    ty.unwrap_or_else(|| Type::untyped(len)).into()
}
