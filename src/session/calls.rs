//! Places that last for one call. A breakpoint tells when a call begins. Nothing tells when it ends,
//! by return, `longjmp` or unwinding alike: at each hit the stack shows whether its frame is still there.

use super::engine::Engine;
use super::needs::{MAX_SHARING_THREADS, unshared_sentence};
use super::space::{Binding, BindingId, SpaceId};
use super::traps::Purpose;
use crate::arch;
use crate::arming::Context;
use crate::explain::Unwound;
use crate::model::{Input, Registers, Term, Trap};
use crate::target::thread;
use std::cmp::Ordering;

/// `term` with the registers and frame address of one call filled in.
pub fn in_call(term: &Term, registers: &Registers, frame: Option<u64>) -> Term {
    term.replaced(&|term| match term {
        Term::Input(Input::FrameAddress) => frame.map(Term::Const),
        Term::Input(Input::Register(number)) if usize::from(*number) < arch::REGISTER_NAMES.len() => {
            Some(Term::Const(registers.general[usize::from(*number)]))
        }
        _ => None,
    })
}

impl Engine {
    pub fn unwind_held(&mut self, id: SpaceId, registers: &Registers) -> Unwound {
        let (explainer, view) = self.space_mut(id).explaining(None);
        explainer.follow(view.mappings);
        explainer.unwind(view, registers, &[], true)
    }

    pub fn frame_address(&mut self, id: SpaceId, registers: &Registers) -> Option<u64> {
        let (explainer, view) = self.space_mut(id).explaining(None);
        explainer.frame_address(view, registers)
    }

    pub fn call_begins(&mut self, id: SpaceId, raw: &Trap, watch: u32, site: usize) -> Option<()> {
        let (registers, context) = (raw.registers?, Context::Thread(raw.tid));
        let each = self.spaces[&id].place(watch)?.sites[site].clone();
        let frame = self.frame_address(id, &registers)?;
        let is_this_call =
            |binding: &Binding| (binding.watch, binding.site, binding.frame) == (watch, site, Some(frame));
        // The last call had the same frame, so its binding and its traps serve again.
        let renewed = self.spaces[&id]
            .owned_by(Some(context))
            .find(|(_, binding)| is_this_call(binding))
            .map(|(id, _)| id);
        let mut changed = self.end_finished_calls(id, context, &registers, frame, renewed);

        let term = in_call(&each.addr, &registers, Some(frame));
        let binding_id = renewed.or_else(|| self.bind(id, watch, site, Some(context), term.clone()))?;
        let binding = self.space_mut(id).bindings.get_mut(&binding_id)?;
        (binding.frame, binding.term) = (Some(frame), term);
        binding.condition = each.condition.map(|condition| in_call(&condition, &registers, Some(frame)));
        changed |= self.repoint(id, binding_id) || renewed.is_none();
        let space = self.space_mut(id);
        let binding = space.bindings.get_mut(&binding_id)?;
        if each.call?.starts_unset {
            changed |= binding.bytes.take().is_some();
            binding.pointers.truncate(1);
        }
        binding.start_history(&space.memory);
        if renewed.is_none() && !self.has_room_for(id, context, binding_id) {
            self.space_mut(id).remove(binding_id);
            let label = self.watch(watch).spec.label();
            self.blind_spot(format!(
                "Recursion went deeper than the slots allow, \
                 so `{label}` was watched only in the outer calls."
            ));
        }
        if changed {
            self.reseat_after_call(id, context, watch);
        }
        Some(())
    }

    /// Unbinds a thread's calls that are over, now that one begins at `frame`. Tells whether any were.
    fn end_finished_calls(
        &mut self,
        id: SpaceId,
        context: Context,
        registers: &Registers,
        frame: u64,
        kept: Option<BindingId>,
    ) -> bool {
        let others = self.spaces[&id].owned_by(Some(context)).filter(|&(binding, _)| Some(binding) != kept);
        let calls: Vec<_> = others.filter_map(|(id, binding)| Some((id, binding.frame?))).collect();
        let (mut any, mut unwound) = (false, None);
        for (binding, its_frame) in calls {
            let is_over = match its_frame.cmp(&frame) {
                Ordering::Less => true,
                Ordering::Equal => false,
                Ordering::Greater => {
                    let unwound = unwound.get_or_insert_with(|| self.unwind_held(id, registers));
                    !self.is_in_progress(id, binding, unwound)
                }
            };
            if is_over {
                self.end_call(id, binding);
                any = true;
            }
        }
        any
    }

    fn has_room_for(&self, id: SpaceId, context: Context, binding: BindingId) -> bool {
        let space = &self.spaces[&id];
        let mut purposes = self.plan_seat(space, context).0.into_iter().flat_map(|planned| planned.purposes);
        match space.bindings[&binding].bytes {
            Some(_) => {
                purposes.any(|purpose| purpose.watched().is_some_and(|planned| planned.binding == binding))
            }
            None => purposes.any(|purpose| purpose == Purpose::Pointer(binding)),
        }
    }

    pub fn reseat_after_call(&mut self, id: SpaceId, context: Context, watch: u32) {
        if self.spaces[&id].seats.len() <= MAX_SHARING_THREADS {
            return self.reseat_or_warn(id);
        }
        self.blind_spot(unshared_sentence(self.watch(watch).spec.label()));
        self.program_or_warn(context);
    }

    fn end_call(&mut self, id: SpaceId, binding: BindingId) {
        self.flush_unfinished(|draft| draft.binding == binding);
        let watch = self.spaces[&id].bindings.get(&binding).map(|binding| binding.watch);
        self.space_mut(id).remove(binding);
        if let Some(watch) = watch.filter(|&watch| self.watch(watch).scoped.is_some()) {
            self.retire(id, watch, "its function has returned".into());
        }
    }

    /// Where the stack cannot be followed far enough to tell, the call counts as in progress.
    fn is_in_progress(&self, id: SpaceId, binding: BindingId, unwound: &Unwound) -> bool {
        let (space, binding) = (&self.spaces[&id], &self.spaces[&id].bindings[&binding]);
        let call = space.place(binding.watch).and_then(|place| place.sites[binding.site].call.as_ref());
        let Some((call, frame)) = call.zip(binding.frame) else { return false };
        match unwound.steps.iter().find(|step| step.frame_address == Some(frame)) {
            // At the entry itself, this is the next call, whose breakpoint has yet to fire.
            Some(step) => step.pc != call.entry && (call.code.iter().any(|code| code.contains(step.code()))),
            None => unwound.truncated && unwound.steps.iter().all(|step| step.frame_address < Some(frame)),
        }
    }

    /// Whether a hit on a call's variable is a real one. If the call is over, its binding goes.
    pub fn call_is_live(&mut self, id: SpaceId, binding: BindingId, raw: &Trap) -> bool {
        let (Some(context @ Context::Thread(owner)), watch) =
            (self.spaces[&id].bindings[&binding].owner, self.spaces[&id].bindings[&binding].watch)
        else {
            return true;
        };
        let registers = if owner == raw.tid {
            raw.user_context().copied()
        } else {
            self.tracer.halt(owner).then(|| thread::registers(owner)).flatten()
        };
        let Some(registers) = registers else { return true };
        let unwound = self.unwind_held(id, &registers);
        let is_live = self.is_in_progress(id, binding, &unwound);
        if !is_live {
            self.end_call(id, binding);
            self.reseat_after_call(id, context, watch);
        }
        is_live
    }

    /// Binds a variable that was named at a stop, for the one call that it belongs to.
    pub fn bind_scoped_call(&mut self, id: SpaceId, watch: u32) -> Option<()> {
        let ((tid, frame), place) = (self.watch(watch).scoped_call?, self.spaces[&id].place(watch)?.clone());
        self.seats.get(&Context::Thread(tid)).filter(|state| state.space == id)?;
        let binding = self.bind(id, watch, 0, Some(Context::Thread(tid)), place.sites[0].addr.clone())?;
        self.space_mut(id).bindings.get_mut(&binding)?.frame = Some(frame);
        Some(())
    }
}
