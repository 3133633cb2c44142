//! Acts on the traps that are tripline's own: at the loader, a resolver, a function's entry, a pointer.

use super::engine::Engine;
use super::space::{Binding, BindingId, Placement, SpaceId};
use super::traps::Purpose;
use crate::arch;
use crate::arming::Context;
use crate::model::Trap;

impl Engine {
    /// The thread of `raw` is held.
    pub fn run_hook(&mut self, id: SpaceId, purpose: Purpose, raw: &Trap) -> Option<()> {
        match purpose {
            Purpose::Watch(_) | Purpose::ModuleUnload => None,
            Purpose::Entry { watch, site } => self.call_begins(id, raw, watch, site),
            Purpose::Loader => self.loader_reports(id),
            Purpose::Pointer(binding) => self.pointer_written(id, binding, raw),
            Purpose::Resolver(watch) => self.resolver_called(id, watch, raw),
            Purpose::ResolverReturn(watch) => self.resolver_returned(id, watch, raw),
        }
    }

    fn loader_reports(&mut self, id: SpaceId) -> Option<()> {
        let space = self.space_mut(id);
        if !space.loader.is_consistent(&space.memory) {
            return None;
        }
        (space.loader.ready, space.awaits_libraries) = (true, false);
        self.paused |= self.starting;
        self.libraries_changed(id);
        Some(())
    }

    fn pointer_written(&mut self, id: SpaceId, binding: BindingId, raw: &Trap) -> Option<()> {
        let &Binding { watch, owner, frame, bytes: before, .. } = self.spaces[&id].bindings.get(&binding)?;
        if frame.is_some() && !self.call_is_live(id, binding, raw) {
            return None;
        }
        self.flush_unfinished(|draft| draft.binding == binding);
        if !self.repoint(id, binding) {
            return None;
        }
        match (owner, frame) {
            (Some(context), Some(_)) => self.reseat_after_call(id, context, watch),
            (Some(context), None) => self.program_or_warn(context),
            (None, _) => self.reseat_or_warn(id),
        }
        let moved = self.spaces[&id].bindings[&binding].bytes != before;
        if moved && (owner.is_none() || !self.watch(watch).ever_armed) {
            self.announce(id, watch);
        }
        Some(())
    }

    fn resolver_called(&mut self, id: SpaceId, watch: u32, raw: &Trap) -> Option<()> {
        let (registers, space) = (raw.registers?, self.space_mut(id));
        let Placement::Resolving { returns_to, .. } = space.placements.get_mut(&watch)? else { return None };
        *returns_to = match arch::LINK_REGISTER {
            Some(link) => Some(registers.general[usize::from(link)]),
            None => space.memory.word(arch::stack_pointer(&registers)),
        };
        self.program_or_warn(Context::Thread(raw.tid));
        Some(())
    }

    fn resolver_returned(&mut self, id: SpaceId, watch: u32, raw: &Trap) -> Option<()> {
        let space = self.space_mut(id);
        let &Placement::Resolving { resolver, .. } = space.placements.get(&watch)? else { return None };
        let chosen = raw.registers?.general[usize::from(arch::RESULT_REGISTER)];
        space.resolved_ifuncs.push((resolver, chosen));
        self.revisit(id, vec![watch]);
        Some(())
    }
}
