//! From a whole spec to what must be armed.

use super::code::{Code, is_instruction_aligned};
use super::globals::is_got;
use super::kernel::{self, KernelCall, Owner};
use super::lifecycle;
use super::locals::by_registers;
use super::maker::Maker;
use super::object::Storage;
use super::{Binding, Object, Scope, returns};
use crate::model::{
    Access, Addr, Call, Error, ErrorKind, Holder, Input, Kind, Layout, Lifecycle, Result, Shape, SizeSource,
    Term, Type, unit_of,
};
use crate::spec::{Expr, Expression, Spec, Subject};
use crate::symbols::Image;
use crate::target::{Identity, Loaded};
use std::rc::Rc;

/// perf's length for `mem:ADDR`.
const DEFAULT_LEN: u64 = 4;

#[derive(Clone)]
pub struct Place {
    pub access: Access,
    /// From the first piece to the end of the last.
    pub len: u64,
    pub layout: Layout,
    pub shape: Shape,
    pub size_source: SizeSource,
    /// One for a variable; one for each copy of a function, or of a function's variable; one for each
    /// piece, if they are few enough to have a slot each.
    pub sites: Vec<Site>,
    /// Instead of sites: an IFUNC resolver whose answer must be awaited.
    pub resolver: Option<Addr>,
    /// It lies in a block of thread-local variables that each thread gets at its first use.
    pub has_lazy_block: bool,
    /// The file whose unloading ends the place.
    pub home: Option<Loaded>,
    pub notes: Vec<String>,
    pub blind_spots: Vec<String>,
    /// Why some calls cannot be followed, each without its full stop.
    pub missed_calls: Vec<String>,
    /// For a place in objects: where they begin and end.
    pub lifecycle: Option<Rc<Lifecycle>>,
    pub owner: Option<Owner>,
    /// For the kernel: what must be read at each trap to tell who the task was.
    pub identity: Rc<[Term]>,
}

#[derive(Clone)]
pub struct Site {
    /// Each load in it is a pointer that can move the place.
    pub addr: Term,
    pub condition: Option<Term>,
    pub call: Option<Call>,
    /// Which of those calls count.
    pub pick: Option<Term>,
    /// For a function's returns: `$retval`, and then its parameters.
    pub names_at_return: Rc<[Binding]>,
}

impl Site {
    fn new(addr: Term, call: Option<Call>) -> Self {
        Self { addr, condition: None, call, pick: None, names_at_return: Rc::default() }
    }
}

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
    let sized = scope.place(spec, in_scope || spec.condition.is_some());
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
        let term = at_hit.changing_condition(condition).map_or_else(|| at_hit.condition(condition), Ok)?;
        let term = kernel::on_own_cpu(scope, term);
        site.condition = Some(match code.and_then(|pc| Some((scope.module_at(pc)?, pc))) {
            Some((module, pc)) => by_registers(&term, &module, pc),
            None => term,
        });
    }
    Ok(())
}

impl Place {
    fn new(access: Access, layout: Layout, size_source: SizeSource, sites: Vec<Site>) -> Self {
        let len = layout.byte_len();
        Self {
            access,
            len,
            layout,
            shape: Shape::default(),
            size_source,
            sites,
            resolver: None,
            has_lazy_block: false,
            home: None,
            notes: vec![],
            blind_spots: vec![],
            missed_calls: vec![],
            lifecycle: None,
            owner: None,
            identity: Rc::default(),
        }
    }

    pub(super) fn of_code(addresses: Vec<Addr>) -> Result<Self> {
        if !addresses.iter().copied().all(is_instruction_aligned) {
            return Err(Error::new("no instruction starts at this address").with_hint("use a multiple of 4"));
        }
        let sites = addresses.into_iter().map(|addr| Site::new(addr.into(), None));
        Ok(Self::new(Access::Execute, Type::untyped(1).into(), SizeSource::Default, sites.collect()))
    }

    /// Makes it all the pieces of `shape`, of which it was the first.
    fn repeat(&mut self, shape: Shape, slots: u64) {
        let count = shape.count();
        let has_copies = self.is_in_frames()
            || [Input::ThreadPointer, Input::CpuOffset, Input::Object].into_iter().any(|it| self.uses(it));
        if (2..=slots).contains(&count) && !has_copies {
            let first = self.sites.remove(0);
            let piece =
                |index| Site { addr: first.addr.clone().plus(shape.offset_of(index)), ..first.clone() };
            self.sites = (0..count).map(piece).collect();
        }
        self.shape = shape;
        if !self.has_piece_sites() {
            self.len = self.span();
        }
    }

    fn span(&self) -> u64 {
        self.layout.byte_len().saturating_add(self.shape.offset_of(self.shape.count() - 1))
    }

    /// Makes one site stand for all the pieces, where each had its own.
    pub fn join_pieces(&mut self) {
        self.sites.truncate(1);
        self.len = self.span();
    }

    /// The pieces that one of its sites stands for.
    pub fn shape_of(&self, site: usize) -> Shape {
        if self.has_piece_sites() { self.shape.only(site as u64) } else { self.shape.clone() }
    }

    pub fn has_piece_sites(&self) -> bool {
        self.sites.len() > 1
            && !self.shape.every.is_empty()
            && !self.is_in_frames()
            && self.lifecycle.is_none()
    }

    /// The one address of a place that never moves.
    pub fn fixed_addr(&self) -> Option<Addr> {
        self.sites.first()?.addr.constant_address()
    }

    pub fn uses(&self, input: Input) -> bool {
        self.sites.iter().any(|site| site.addr.uses(|used| used == input))
    }

    /// Whether it lies in objects, which a function makes or is given.
    pub fn is_in_objects(&self) -> bool {
        self.lifecycle.is_some() && self.sites.iter().all(|site| site.names_at_return.is_empty())
    }

    pub fn is_in_frames(&self) -> bool {
        self.sites.iter().any(|site| site.call.is_some())
    }

    pub fn pointer_count(&self) -> usize {
        self.sites.iter().map(|site| site.addr.pointers().len()).max().unwrap_or(0)
    }
}

impl Scope<'_> {
    /// The condition with the script's variables read at each hit. `None` where one is needed as a
    /// constant, or as an address whose memory would have moved on by then.
    fn changing_condition(&self, condition: &Expression) -> Option<Term> {
        let term = Scope { script: Some(self.script_at_hits?), ..self.clone() }.condition(condition).ok()?;
        term.loads().iter().all(|(addr, _)| !addr.uses(Input::is_of_script)).then_some(term)
    }

    fn place(&self, spec: &Spec, in_scope: bool) -> Result<Place> {
        match &spec.subject {
            _ if spec.at_returns => returns::place(self, spec),
            Subject::Address(addr) if spec.access == Some(Access::Execute) => Place::of_code(vec![*addr]),
            Subject::Address(addr) => {
                let object = Object::at(Term::from(*addr), Type::untyped(DEFAULT_LEN), SizeSource::Default);
                self.data_place(spec, spec.access.unwrap_or(Access::ReadWrite), None, vec![(None, object)])
            }
            Subject::Line { file, line } if spec.may_execute() => {
                Place::of_code(self.line_code(file, *line, spec.origin(), in_scope)?)
            }
            Subject::Line { .. } => Err(Error::new("a source line can only be watched for execution")
                .with_hint("leave the access out")),
            Subject::Place { expr, offset } => self.named_place(spec, expr, *offset, in_scope),
        }
    }

    fn named_place(&self, spec: &Spec, expr: &Expr, offset: Option<i64>, in_scope: bool) -> Result<Place> {
        let object = self.object_in(expr, spec.origin(), None);
        let is_data = matches!(&object, Ok(object) if !matches!(object.ty().kind, Kind::Function));
        if let Some(name) =
            expr.as_name().filter(|_| spec.may_execute() && !is_data && !is_got(spec.origin()))
            && let Some(code) = self.function_code(&name, spec.origin(), in_scope && offset.is_none())?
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
                Some(self.in_each_call(expr, spec.origin())?).filter(|all| !all.is_empty()).ok_or(error)?
            }
            object => vec![(None, object?)],
        };
        if spec.access != Some(Access::Execute) {
            return self.data_place(spec, spec.access.unwrap_or(Access::Write), offset, objects);
        }
        match &objects[0].1.storage {
            Storage::Memory(Term::Const(addr))
                if !is_data || self.module_at(Addr::new(*addr)).is_none() || expr.as_name().is_none() =>
            {
                Place::of_code(vec![Addr::new(*addr).wrapping_add_signed(offset.unwrap_or(0))])
            }
            _ => Err(Error::new(format!("`{}` is a variable, and is never executed", spec.label()))
                .with_hint("use :w, :r or :rw")),
        }
    }

    /// If `expr` starts from `function::variable`, what it is in each copy of that function.
    fn in_each_call(&self, expr: &Expr, origin: Option<&str>) -> Result<Vec<(Option<Call>, Object)>> {
        let Some((function, name)) = expr.root_name().and_then(|name| name.rsplit_once("::")) else {
            return Ok(Vec::new());
        };
        let function = &self.function_meant(function);
        let indirect = self.goes_through_pointer(expr, function, name, origin);
        let locals = self.frame_variable(function, name, origin, indirect)?;
        let inside = |(call, local)| Ok((Some(call), self.object_in(expr, origin, Some(&local))?));
        locals.into_iter().map(inside).collect()
    }

    /// Whether `expr` is what the local `name` points to, and not a part of the local itself.
    fn goes_through_pointer(&self, expr: &Expr, function: &str, name: &str, origin: Option<&str>) -> bool {
        let copies = self.function_copies(function, origin).unwrap_or_default();
        let locals = copies.iter().filter_map(|copy| copy.function()).flat_map(|function| function.locals);
        locals.filter(|local| local.is_called(name)).take(1).any(|local| {
            let stand_in = Object::at(Term::Input(Input::FrameAddress), local.ty, SizeSource::Dwarf);
            let object = self.clone().object_in(expr, origin, Some(&stand_in));
            matches!(object, Ok(Object { storage: Storage::Memory(addr), .. }) if !addr.loads().is_empty())
        })
    }

    fn data_place(
        &self,
        spec: &Spec,
        access: Access,
        offset: Option<i64>,
        objects: Vec<(Option<Call>, Object)>,
    ) -> Result<Place> {
        let (label, object) = (spec.label(), objects[0].1.clone());
        let mut sites = Vec::new();
        for (call, object) in objects {
            if matches!(object.storage, Storage::Pieces(_)) {
                let error =
                    Error::new(format!("the compiler has split `{label}` up, so it has no one address"));
                return Err(error.with_hint("watch its members one by one, or build with -O0"));
            }
            let Storage::Memory(addr) = object.storage else {
                let hint = match label.strip_prefix('&') {
                    Some(variable) => format!("leave the `&` out: `{variable}`"),
                    None => "watch a variable in memory; for what an address points to, write `*(int*)ADDR`"
                        .into(),
                };
                return Err(Error::new(format!(
                    "`{label}` is a value or lives in a register, so it has no address"
                ))
                .with_hint(hint));
            };
            if addr.uses(|input| matches!(input, Input::OfCaller(..) | Input::AtHit(_))) {
                let error = Error::new("a function's variable or a register cannot be the index of a place");
                return Err(error.with_hint("watch the whole array, with that variable in the condition"));
            }
            sites.push(Site::new(addr.plus(offset.unwrap_or(0) as u64), call));
        }
        let (mut layout, mut size_source) = (object.layout.clone(), object.size_source);
        match (spec.len, offset) {
            (None, Some(_)) => {
                let hint = format!("add the number of bytes, as in `{label}/4`");
                return Err(Error::new("a byte offset needs a length").with_hint(hint));
            }
            (Some(len), _) => {
                (layout, size_source) = (part_layout(&layout, offset.unwrap_or(0), len), SizeSource::Explicit)
            }
            (None, None) if let Kind::Described(array) = &layout.ty.kind => {
                let first = ["1:1"].into_iter().chain(std::iter::repeat("1")).take(array.dimensions.len());
                let section = first.collect::<Vec<_>>().join(",");
                let error = Error::new(format!("the bounds of `{label}` are known only at run time"));
                return Err(
                    error.with_hint(format!("give the elements to watch, as in `{label}({section})`"))
                );
            }
            (None, None) if layout.byte_len() == 0 => {
                let error = Error::new(format!(
                    "the size of `{label}` is unknown or zero: its type is {}",
                    object.describe()
                ));
                return Err(error.with_hint(format!("give a length, as in `{label}/8`")));
            }
            (None, None) => {}
        }
        let shape = self.shape(spec, &object, &layout)?;
        let mut place = Place::new(access, layout, size_source, sites);
        place.repeat(shape, self.program.rules.data_slots);
        if place.fixed_addr().is_some_and(|addr| addr.get().checked_add(place.len).is_none()) {
            return Err(
                Error::new("this place runs past the end of the address space").with_hint("shorten it")
            );
        }
        if size_source == SizeSource::Default
            && matches!(spec.subject, Subject::Place { .. })
            && matches!(place.layout.ty.kind, Kind::Untyped)
        {
            self.note(format!(
                "nothing tells the size of `{label}`, so one word is taken; `/LEN` sets another"
            ));
        }
        if let Some(addr) = place.fixed_addr() {
            self.check_mapped(addr);
        }
        Ok(place)
    }

    /// An address from a file or from another run is easily taken for one of this process.
    fn check_mapped(&self, addr: Addr) {
        let program = self.program;
        if !program.is_process() || program.memory.number(addr, 1).is_some() {
            return;
        }
        let moved = program.modules.first().filter(|executable| executable.bias != 0);
        self.note(match moved.and_then(|executable| executable.image.symbols().containing(addr.get())) {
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
