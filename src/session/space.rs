//! One address space, and what each watch has come to mean in it.

use super::history::History;
use crate::arch;
use crate::arming::Context;
use crate::explain::{Explainer, Unwound, View};
use crate::model::{Access, AddrRange, Error, Placed, Registers, Result, Term, Trap};
use crate::sizer::Place;
use crate::target::{Images, Kernel, Loader, Mappings, Memory};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

pub type SpaceId = u32;
pub type BindingId = u64;

pub struct Space {
    pub mappings: Mappings,
    pub memory: Memory,
    pub loader: Loader,
    pub explainer: Explainer,
    pub placements: BTreeMap<u32, Placement>,
    pub bindings: FxHashMap<BindingId, Binding>,
    /// The bindings of each owner, oldest first; under `None`, those of every thread.
    owned: FxHashMap<Option<Context>, Vec<BindingId>>,
    /// The threads that run in it, or the kernel's CPUs.
    pub seats: Vec<Context>,
    pub resolved_ifuncs: Vec<(u64, u64)>,
    /// The session itself waits for the loader, whether a watch does or not.
    pub awaits_libraries: bool,
    /// Goroutines that may have been preempted at a breakpoint, the latest first.
    pub preempted: VecDeque<Registers>,
}

#[derive(Clone)]
pub enum Placement {
    /// For a library that is not loaded.
    Waiting,
    /// For an IFUNC resolver to be called, and then to return.
    Resolving {
        resolver: u64,
        returns_to: Option<u64>,
    },
    Placed {
        place: Rc<Place>,
        shown: Arc<Placed>,
        unloadable: bool,
    },
}

/// One site of a place, for everyone, or for one thread, CPU or call.
#[derive(Clone)]
pub struct Binding {
    pub watch: u32,
    pub site: usize,
    pub owner: Option<Context>,
    /// The canonical frame address of the call that it lasts for.
    pub frame: Option<u64>,
    /// With the owner's inputs filled in, so that only pointers are left to read.
    pub term: Term,
    pub condition: Option<Term>,
    /// `None` while a pointer on the way is null.
    pub bytes: Option<AddrRange>,
    pub pointers: Vec<AddrRange>,
    pub shown: Arc<Placed>,
    /// The name of its address, and the generation of the mappings that gave it.
    pub symbol: Option<(u64, Option<Arc<str>>)>,
    pub history: History,
}

impl Binding {
    /// Forgets the past, and takes what the place holds now as its value.
    pub fn start_history(&mut self, memory: &Memory) {
        let data = self.bytes.filter(|_| self.shown.access != Access::Execute);
        self.history = History::starting_at(data.map(|bytes| memory.bytes(bytes)).unwrap_or_default());
    }
}

impl Space {
    pub fn new(mappings: Mappings, memory: Memory, loader: Loader) -> Self {
        Self {
            mappings,
            memory,
            loader,
            explainer: Explainer::default(),
            placements: BTreeMap::new(),
            bindings: FxHashMap::default(),
            owned: FxHashMap::default(),
            seats: Vec::new(),
            resolved_ifuncs: Vec::new(),
            awaits_libraries: false,
            preempted: VecDeque::new(),
        }
    }

    /// The address space of a process, seen through its thread `tid`.
    pub fn open(images: &Images, tid: i32, at_exec: bool) -> Result<Self> {
        let memory = Memory::of_thread(tid).map_err(|error| {
            let hint = match error.raw_os_error() {
                Some(libc::EMFILE) => "raise the limit on open files with `ulimit -n`",
                _ => "it is another user's, setuid, unreadable or a kernel thread; run tripline as root",
            };
            Error::new(format!("cannot read the memory of process {tid}: {error}")).with_hint(hint)
        })?;
        let mappings = Mappings::read(images, tid);
        if let Some(elf) = mappings.any_foreign(arch::ELF_MACHINE) {
            let error = Error::new(format!("{elf} is a program for another architecture, or a 32-bit one"));
            return Err(error.with_hint("tripline watches 64-bit programs of its own architecture"));
        }
        let loader = Loader::find(tid, &mappings, at_exec);
        Ok(Self::new(mappings, memory, loader))
    }

    /// A process that is not traced, of which only the names of its frames are needed.
    pub fn for_naming(mappings: Mappings) -> Self {
        Self::new(mappings, Memory::default(), Loader::default())
    }

    /// The copy that `fork` makes. Of what threads own, the child keeps what `parent` had.
    pub fn forked(&self, parent: Context, child: i32, memory: Memory) -> Self {
        let mut space = Self::new(self.mappings.forked(child), memory, self.loader.clone());
        (space.placements, space.resolved_ifuncs) = (self.placements.clone(), self.resolved_ifuncs.clone());
        space.awaits_libraries = self.awaits_libraries;
        for (id, binding) in self.owned_by(None).chain(self.owned_by(Some(parent))) {
            let history = History::starting_at(binding.history.value.clone());
            space.insert(
                id,
                Binding { owner: binding.owner.map(|_| Context::Thread(child)), history, ..binding.clone() },
            );
        }
        space
    }

    pub fn owned_by(&self, owner: Option<Context>) -> impl Iterator<Item = (BindingId, &Binding)> {
        self.owned.get(&owner).into_iter().flatten().map(|id| (*id, &self.bindings[id]))
    }

    pub fn insert(&mut self, id: BindingId, binding: Binding) {
        self.owned.entry(binding.owner).or_default().push(id);
        self.bindings.insert(id, binding);
    }

    pub fn remove(&mut self, id: BindingId) {
        if let Some(binding) = self.bindings.remove(&id) {
            self.owned.entry(binding.owner).or_default().retain(|&other| other != id);
        }
    }

    pub fn remove_watch(&mut self, watch: u32) -> Option<Placement> {
        self.bindings.retain(|_, binding| binding.watch != watch);
        for ids in self.owned.values_mut() {
            ids.retain(|id| self.bindings.contains_key(id));
        }
        self.placements.remove(&watch)
    }

    pub fn remove_all_watches(&mut self) {
        self.awaits_libraries = false;
        self.placements.clear();
        self.bindings.clear();
        self.owned.clear();
    }

    pub fn remove_seat(&mut self, context: Context) {
        self.seats.retain(|&other| other != context);
        for id in self.owned.remove(&Some(context)).into_iter().flatten() {
            self.bindings.remove(&id);
        }
    }

    pub fn place(&self, watch: u32) -> Option<&Rc<Place>> {
        match self.placements.get(&watch)? {
            Placement::Placed { place, .. } => Some(place),
            _ => None,
        }
    }

    pub fn needs_loader(&self) -> bool {
        self.awaits_libraries
            || self.placements.values().any(|placement| matches!(placement, Placement::Waiting))
    }

    pub fn unwind_hit(&mut self, raw: &Trap) -> Unwound {
        let (explainer, view) = self.explaining(None);
        explainer.follow(view.mappings);
        raw.user_context().map_or_else(Unwound::default, |registers| {
            explainer.unwind(view, registers, &raw.stack, raw.held)
        })
    }

    pub fn explaining<'a>(&'a mut self, kernel: Option<&'a Kernel>) -> (&'a mut Explainer, View<'a>) {
        (&mut self.explainer, View { mappings: &self.mappings, memory: &self.memory, kernel })
    }
}
