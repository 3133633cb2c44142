//! One address space, and what each watch has come to mean in it.

use crate::arm::Seat;
use crate::explain::{Explainer, View};
use crate::model::{Bytes, Placed, Registers, Slot, Term, TrapId};
use crate::size::Place;
use crate::target::{Kernel, Loader, Mappings, Memory};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::BTreeMap;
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
    pub owned: FxHashMap<Option<Seat>, Vec<BindingId>>,
    /// The threads that run in it, or the kernel's CPUs.
    pub seats: Vec<Seat>,
    pub resolved_ifuncs: Vec<(u64, u64)>,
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
    pub owner: Option<Seat>,
    /// The canonical frame address of the call that it lasts for.
    pub frame: Option<u64>,
    /// With the owner's inputs filled in, so that only pointers are left to read.
    pub term: Term,
    pub condition: Option<Term>,
    /// `None` while a pointer on the way is null.
    pub bytes: Option<Slot>,
    pub pointers: Vec<Slot>,
    pub shown: Arc<Placed>,
    /// The name of its address, and the generation of the mappings that gave it.
    pub symbol: Option<(u64, Option<Arc<str>>)>,
    pub history: History,
}

/// Its registers, its address in the kernel, and the traps that have reported it.
type LastAccess = (Option<Registers>, u64, SmallVec<[TrapId; 4]>);

#[derive(Clone, Default)]
pub struct History {
    /// The last value observed.
    pub value: Bytes,
    /// Each thread's latest store since memory was last checked; under 0, what the check found.
    pub latest: FxHashMap<i32, Bytes>,
    /// Counts hits, so that a check can tell whether any came in between.
    pub hits: u64,
    /// What the last check found and could not explain, and the count of hits then.
    pub suspect: Option<(Bytes, u64)>,
    /// The count of hits at the last check that found nothing wrong.
    pub quiet_at: Option<u64>,
    /// Each thread's last access to a place of several slots.
    pub accesses: FxHashMap<i32, LastAccess>,
    /// How often in a row an exclusive access has trapped with no change of value.
    pub futile: u32,
}

impl History {
    pub fn starting_at(value: Bytes) -> Self {
        Self { latest: [(0, value.clone())].into_iter().collect(), value, ..Self::default() }
    }

    pub fn forget(&mut self) {
        self.value.forget();
        self.latest.insert(0, self.value.clone());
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
        }
    }

    /// The copy that `fork` makes. Of what threads own, the child keeps what `parent` had.
    pub fn forked(&self, parent: Seat, child: i32, memory: Memory) -> Self {
        let mut space = Self::new(self.mappings.forked(child), memory, self.loader.clone());
        (space.placements, space.resolved_ifuncs) = (self.placements.clone(), self.resolved_ifuncs.clone());
        for &id in self.ids(None).iter().chain(self.ids(Some(parent))) {
            let binding = &self.bindings[&id];
            let history = History::starting_at(binding.history.value.clone());
            space.insert(
                id,
                Binding { owner: binding.owner.map(|_| Seat::Thread(child)), history, ..binding.clone() },
            );
        }
        space
    }

    pub fn ids(&self, owner: Option<Seat>) -> &[BindingId] {
        self.owned.get(&owner).map_or(&[], Vec::as_slice)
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
        self.owned.values_mut().for_each(|ids| ids.retain(|id| self.bindings.contains_key(id)));
        self.placements.remove(&watch)
    }

    pub fn remove_seat(&mut self, seat: Seat) {
        self.seats.retain(|&other| other != seat);
        self.owned.remove(&Some(seat)).into_iter().flatten().for_each(|id| drop(self.bindings.remove(&id)));
    }

    pub fn place(&self, watch: u32) -> Option<&Rc<Place>> {
        match self.placements.get(&watch)? {
            Placement::Placed { place, .. } => Some(place),
            _ => None,
        }
    }

    pub fn explaining<'a>(&'a mut self, kernel: Option<&'a Kernel>) -> (&'a mut Explainer, View<'a>) {
        (&mut self.explainer, View { mappings: &self.mappings, memory: &self.memory, kernel })
    }
}
