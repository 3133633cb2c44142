//! The sizer: from a spec to a place, with its address, length, type and the source of that length.

mod advice;
mod allocator;
mod allocator_code;
mod block_offset;
mod call_graph;
mod callers;
mod canary;
mod code;
mod containers;
mod exits;
mod expression;
mod function_copy;
mod globals;
mod ifunc;
mod in_view;
mod kernel;
mod lifecycle;
mod listing;
mod locals;
mod located;
mod lookup;
mod maker;
mod names;
mod object;
mod operators;
mod parameters;
mod parts;
mod place;
mod placing;
mod returns;
pub mod runtimes;
mod script;
mod shape;
mod subscripts;
#[cfg(test)]
mod tests;
mod types;

pub use code::call_at;
pub use in_view::{InView, Variable};
pub use listing::list_symbols;
pub use lookup::may_lie_in;
pub use object::Object;
pub use parts::{bytes_meant, members_of, text_behind};
pub use place::Place;
pub use placing::place;
pub use script::register;
pub use shape::MAX_PLACES;

use crate::model::{Addr, Layout, Result, Term};
use crate::spec::{Expr, Expression};
use crate::target::{Loaded, Program};
use std::cell::RefCell;

/// What a session adds to the names of the program.
pub trait ScriptScope {
    fn variable(&self, name: &str) -> Option<Object>;
    /// `None` if there is no such map.
    fn entry(&self, map: &str, key: &Object) -> Option<Result<Object>>;
    fn hits(&self, watch: u64) -> Option<Object>;
}

/// What names mean while one expression is sized.
#[derive(Clone)]
pub struct Scope<'a> {
    pub program: &'a Program,
    pub script: Option<&'a dyn ScriptScope>,
    /// The same names as they will be at each hit, for a watch's condition.
    pub script_at_hits: Option<&'a dyn ScriptScope>,
    /// The place as the user wrote it, for hints that repeat it.
    pub label: Option<&'a str>,
    /// The code whose variables are in view.
    pub pc: Option<Addr>,
    /// How many of the functions that are inlined there are not, from the innermost on.
    pub inlined_hidden: usize,
    /// They are read later, when the function has gone on from there.
    pub reads_later: bool,
    /// The place that `new` and `old` stand for.
    pub watched: Option<Layout>,
    /// Whether `tid`, `pid`, `cpu` and `comm` mean the thread.
    pub has_thread: bool,
    /// A name is being looked for in yet another program, so a library's private symbol of that
    /// name would be a stranger, and nobody will read advice on a miss.
    pub is_incidental: bool,
    /// Pairs of an IFUNC resolver and what it was seen to return.
    pub resolved_ifuncs: &'a [(Addr, Addr)],
    /// Names that come before all of the program's, such as `retval`.
    pub bound: &'a [Binding],
    /// Whether a function can be hooked without a debug register.
    pub has_uprobes: bool,
    pub findings: RefCell<Findings>,
}

/// A name, and what it stands for or why it cannot be used.
pub type Binding = (String, Result<Object>);

/// What came to light on the way to a place.
#[derive(Clone, Default)]
pub struct Findings {
    /// The file that defines the first name used.
    home: Option<Loaded>,
    /// Why a variable on the way has no type.
    lacks_type: Option<String>,
    notes: Vec<String>,
    blind_spots: Vec<String>,
    /// Why some calls cannot be followed.
    missed_calls: Vec<String>,
    /// A thread-local variable on the way is in a block that each thread gets at its first use.
    has_lazy_block: bool,
    /// The kernel's object that was found first.
    owner: Option<kernel::Owner>,
}

impl<'a> Scope<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self {
            program,
            script: None,
            script_at_hits: None,
            label: None,
            pc: None,
            inlined_hidden: 0,
            reads_later: false,
            watched: None,
            has_thread: false,
            is_incidental: false,
            resolved_ifuncs: &[],
            bound: &[],
            has_uprobes: false,
            findings: RefCell::default(),
        }
    }

    pub fn object(&self, expr: &Expr) -> Result<Object> {
        expression::object_in(self, expr, None, None)
    }

    /// A term that is 1 when `condition` holds.
    pub fn condition(&self, condition: &Expression) -> Result<Term> {
        let truth = self.object(&condition.root).and_then(|object| object.truth());
        truth.map_err(|error| condition.blame(error))
    }

    fn lookup(&self) -> lookup::Lookup<'a> {
        lookup::Lookup::new(self)
    }

    fn types(&self) -> types::Types<'a> {
        types::Types::new(self)
    }

    fn note(&self, note: String) {
        self.findings.borrow_mut().notes.push(note);
    }

    fn blind_spot(&self, sentence: String) {
        self.findings.borrow_mut().blind_spots.push(sentence);
    }

    fn misses_calls(&self, cause: String) {
        self.findings.borrow_mut().missed_calls.push(cause);
    }

    fn found_in(&self, module: &Loaded) {
        self.findings.borrow_mut().home.get_or_insert_with(|| module.clone());
    }

    fn home(&self) -> Option<Loaded> {
        self.findings.borrow().home.clone()
    }
}
