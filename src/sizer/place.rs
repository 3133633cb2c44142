//! What must be armed for a spec.

use super::Binding;
use super::code::is_instruction_aligned;
use super::kernel::Owner;
use crate::model::{
    Access, Addr, Call, Error, Input, Layout, Lifecycle, Result, Shape, SizeSource, Term, Type,
};
use crate::target::Loaded;
use std::rc::Rc;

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
    pub(super) fn new(addr: Term, call: Option<Call>) -> Self {
        Self { addr, condition: None, call, pick: None, names_at_return: Rc::default() }
    }
}

impl Place {
    pub(super) fn new(access: Access, layout: Layout, size_source: SizeSource, sites: Vec<Site>) -> Self {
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
    pub(super) fn repeat(&mut self, shape: Shape, slots: u64) {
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
