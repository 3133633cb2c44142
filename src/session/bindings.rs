//! Ties a place to the threads that it is for, and follows its pointers to an address.

use super::engine::Engine;
use super::history::History;
use super::space::{Binding, BindingId, Placement, SpaceId};
use crate::arch;
use crate::arming::Context;
use crate::model::{Access, AddrRange, Environment, Error, Input, Method, Result, Term};
use crate::sizer::Place;
use crate::target::{Mappings, Memory};
use std::cell::RefCell;
use std::sync::Arc;

/// Linux maps nothing below this, so an address here comes from a null pointer.
pub const LOWEST_ADDRESS: u64 = 4096;

/// Reads memory, and keeps the addresses that it read.
struct Following<'a> {
    memory: &'a Memory,
    read: RefCell<Vec<AddrRange>>,
}

impl Environment for Following<'_> {
    fn input(&self, _: Input) -> Option<u64> {
        None
    }

    fn load(&self, addr: u64, len: u8) -> Option<u128> {
        let value = self.memory.number(addr, len)?;
        self.read.borrow_mut().push(AddrRange { addr: arch::untagged(addr), len: len.into() });
        Some(value)
    }
}

/// Where `term` leads now, unless through a null pointer; and the pointers on the way.
pub fn follow(term: &Term, memory: &Memory, kernel: bool) -> (Option<u64>, Vec<AddrRange>) {
    let following = Following { memory, read: RefCell::default() };
    let addr = term.evaluate(&following).map(|addr| if kernel { addr } else { arch::untagged(addr) });
    let mut pointers = following.read.take();
    pointers.dedup();
    let is_plausible = |&addr: &u64| {
        addr >= LOWEST_ADDRESS
            && if kernel {
                arch::is_kernel_address(addr)
            } else {
                addr >> 47 == 0 || arch::TRAPS_BEFORE_ACCESS && addr >> 48 == 0
            }
    };
    (addr.filter(|addr| pointers.is_empty() || is_plausible(addr)), pointers)
}

/// Until its file is relocated, a pointer with an initializer holds a link-time address.
fn is_unrelocated(addr: u64, pointers: &[AddrRange], mappings: &Mappings, memory: &Memory) -> bool {
    let home = pointers.last().and_then(|pointer| mappings.holding(pointer.addr));
    home.is_some_and(|home| home.bias != 0 && home.extent().contains(addr.wrapping_add(home.bias)))
        && memory.number(addr, 1).is_none()
}

impl Engine {
    pub fn bind_place(&mut self, id: SpaceId, number: u32, place: &Place) -> Result<()> {
        if place.is_in_frames() {
            self.bind_scoped_call(id, number);
        } else if place.uses(Input::ThreadPointer) || place.uses(Input::CpuOffset) {
            for context in self.spaces[&id].seats.clone() {
                self.bind_own(id, context, number);
            }
        } else {
            for (index, site) in place.sites.iter().enumerate() {
                self.bind(id, number, index, None, site.addr.clone());
            }
        }
        let is_null = self.spaces[&id]
            .bindings
            .values()
            .any(|binding| binding.watch == number && binding.bytes.is_none());
        if is_null && (self.is_kernel() || self.method == Method::Sample) {
            let why = if self.spaces[&id].memory.is_readable() {
                "is null now"
            } else {
                "cannot be read, as under lockdown"
            };
            return Err(Error::new(format!(
                "a pointer on the way {why}, and here pointers cannot be followed"
            ))
            .with_hint("try again once it is set"));
        }
        Ok(())
    }

    /// Binds a thread-local or per-CPU place for one seat.
    pub fn bind_own(&mut self, id: SpaceId, context: Context, number: u32) {
        let Some(place) = self.spaces[&id].place(number).cloned() else { return };
        let is_bound = self.spaces[&id].owned_by(Some(context)).any(|(_, binding)| binding.watch == number);
        if is_bound
            || place.is_in_frames()
            || !(place.uses(Input::ThreadPointer) || place.uses(Input::CpuOffset))
        {
            return;
        }
        if let Some(base) = self.seat_base(context) {
            let term = place.sites[0]
                .addr
                .replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(base)));
            self.bind(id, number, 0, Some(context), term);
        }
    }

    pub fn bind(
        &mut self,
        id: SpaceId,
        watch: u32,
        site: usize,
        owner: Option<Context>,
        term: Term,
    ) -> Option<BindingId> {
        let Placement::Placed { place, shown, .. } = self.spaces[&id].placements.get(&watch)? else {
            return None;
        };
        let (condition, shown) = (place.sites[site].condition.clone(), shown.clone());
        let history = History::default();
        let binding = Binding {
            watch,
            site,
            owner,
            frame: None,
            term,
            condition,
            bytes: None,
            pointers: vec![],
            shown,
            symbol: None,
            history,
        };
        let binding_id = self.fresh_id();
        self.space_mut(id).insert(binding_id, binding);
        self.repoint(id, binding_id);
        Some(binding_id)
    }

    /// Follows a binding's pointers again. Tells whether the place, or a pointer to it, has moved.
    pub fn repoint(&mut self, id: SpaceId, binding_id: BindingId) -> bool {
        let (kernel, rules) = (self.is_kernel(), self.abilities.rules);
        let Some(number) = self.spaces[&id].bindings.get(&binding_id).map(|binding| binding.watch) else {
            return false;
        };
        let (pinned, space) = (self.is_pinned(number), self.space_mut(id));
        let Some(binding) = space.bindings.get_mut(&binding_id) else { return false };
        let (addr, mut pointers) = follow(&binding.term, &space.memory, kernel);
        let addr = addr.filter(|&addr| !is_unrelocated(addr, &pointers, &space.mappings, &space.memory));
        if let Some(addr) = addr.filter(|_| pinned) {
            (binding.term, pointers) = (Term::Const(addr), Vec::new());
        }
        let bytes = addr.map(|addr| AddrRange { addr, len: binding.shown.len });
        let moved = bytes != binding.bytes;
        if moved {
            (binding.bytes, binding.symbol) = (bytes, None);
            binding.start_history(&space.memory);
            if binding.shown.access != Access::Execute && binding.shown.addr != addr {
                let shown = Arc::make_mut(&mut binding.shown);
                (shown.addr, shown.slots) =
                    (addr, bytes.into_iter().flat_map(|bytes| rules.cover(bytes)).collect());
            }
        }
        std::mem::replace(&mut binding.pointers, pointers) != binding.pointers || moved
    }
}
