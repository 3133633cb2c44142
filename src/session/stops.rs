//! What the target does: stops under ptrace, hooks that fire, and the kernel's notices.

use super::engine::{Engine, Subject};
use super::seats::Purpose;
use super::space::{History, Placement, Space, SpaceId};
use super::start::{lost_privileges, open_space};
use crate::arch;
use crate::arm::Seat;
use crate::model::{Error, Method, RawHit, Record};
use crate::target::{Loader, Mappings, Memory, Notice, Stop, procfs};

impl Engine {
    pub fn handle_stop(&mut self, tid: i32, stop: Stop) {
        // What a thread did before it stopped comes first, and its memory is still as it left it.
        self.drain_all();
        let seated =
            self.seats.get(&Seat::Thread(tid)).map(|state| (state.space, state.awaits_thread_pointer));
        if let Some((id, awaits_thread_pointer)) =
            seated.filter(|_| !matches!(stop, Stop::Gone { .. } | Stop::Exec { .. }))
        {
            self.collect_hits(id, tid, stop);
            if awaits_thread_pointer {
                self.bind_all_own(id, Seat::Thread(tid));
                self.program_or_warn(Seat::Thread(tid));
            }
        }
        let pid = self.tracer.pid_of(tid);
        match (stop, pid) {
            (Stop::Born { parent, shares_memory }, Some(pid)) => {
                self.thread_born(pid, tid, parent, shares_memory)
            }
            (Stop::Exec { former }, _) => self.program_replaced(tid, former),
            (Stop::Signal(info), Some(pid)) => {
                self.last_fatal_signal.insert(pid, tid);
                self.relay_saw(tid, info);
            }
            (Stop::JobStopped, _) => {
                self.guard(pid.unwrap_or(tid), false);
                self.job_stopped(pid.unwrap_or(tid));
            }
            (Stop::Held, Some(pid)) => self.guard(pid, true),
            (Stop::Exiting { signal }, Some(pid)) => {
                let ends_all = |id: &SpaceId| pid == tid || self.spaces[id].seats.len() == 1;
                if let Some(id) = seated.map(|(id, _)| id).filter(ends_all) {
                    self.check_changes(Some(Some(id)));
                }
                if signal != 0 && self.child == Some(pid) && self.last_fatal_signal.get(&pid) == Some(&tid) {
                    self.report_crash(tid, signal, true);
                }
            }
            (Stop::Gone { status, signal }, _) => return self.thread_gone(tid, status, signal),
            _ => {}
        }
        if !self.paused && !self.pinned.contains(&tid) && !self.ended && self.failure.is_none() {
            self.tracer.release(tid);
        } else if matches!(stop, Stop::Exiting { .. }) {
            // Another thread's exec, and the process's end, wait for this one.
            self.tracer.release(tid);
        }
    }

    fn collect_hits(&mut self, id: SpaceId, tid: i32, stop: Stop) {
        let hits = self.arming.collect(tid, stop, &self.spaces[&id].memory, &mut self.tracer);
        let mut hooks = Vec::new();
        for hit in hits {
            let purposes = self.traps.get(hit.trap).map(|armed| armed.purposes).unwrap_or_default();
            let own = purposes.iter().filter(|purpose| !matches!(purpose, Purpose::Watch { .. }));
            hooks.extend(own.map(|&purpose| (purpose, hit.clone())));
            self.handle_hit(hit);
        }
        self.flush_unfinished(|draft| draft.raw.tid == tid && draft.raw.in_kernel);
        hooks.dedup_by_key(|(purpose, _)| *purpose);
        hooks.into_iter().for_each(|(purpose, hit)| _ = self.run_hook(id, purpose, &hit));
    }

    fn run_hook(&mut self, id: SpaceId, purpose: Purpose, raw: &RawHit) -> Option<()> {
        match purpose {
            Purpose::Watch { .. } | Purpose::ModuleUnload => {}
            Purpose::Entry { watch, site } => self.call_begins(id, raw, watch, site)?,
            Purpose::Loader => {
                let space = self.space_mut(id);
                space.loader.is_consistent(&space.memory).then_some(())?;
                space.loader.ready = true;
                self.paused |= self.starting;
                self.space_mut(id).placements.remove(&0);
                self.libraries_changed(id);
            }
            Purpose::Pointer(binding_id) => {
                let binding = self.spaces[&id].bindings.get(&binding_id)?;
                let (watch, owner, before) = (binding.watch, binding.owner, binding.bytes);
                if binding.frame.is_some() && !self.call_is_live(id, binding_id, raw) {
                    return None;
                }
                self.flush_unfinished(|draft| draft.binding == binding_id);
                self.repoint(id, binding_id).then_some(())?;
                match (owner, self.spaces[&id].bindings[&binding_id].frame) {
                    (Some(seat), Some(_)) => self.reseat_after_call(id, seat, watch),
                    (Some(seat), None) => self.program_or_warn(seat),
                    (None, _) => self.reseat_or_warn(id),
                }
                let moved = self.spaces[&id].bindings[&binding_id].bytes != before;
                if moved && (owner.is_none() || !self.watch(watch).ever_armed) {
                    self.announce(id, watch);
                }
            }
            Purpose::Resolver(watch) => {
                let (registers, space) = (raw.registers?, self.space_mut(id));
                let Placement::Resolving { returns_to, .. } = space.placements.get_mut(&watch)? else {
                    return None;
                };
                *returns_to = match arch::LINK_REGISTER {
                    Some(link) => Some(registers.general[usize::from(link)]),
                    None => space.memory.word(arch::stack_pointer(&registers)),
                };
                self.program_or_warn(Seat::Thread(raw.tid));
            }
            Purpose::ResolverReturn(watch) => {
                let space = self.space_mut(id);
                let &Placement::Resolving { resolver, .. } = space.placements.get(&watch)? else {
                    return None;
                };
                space
                    .resolved_ifuncs
                    .push((resolver, raw.registers?.general[usize::from(arch::RESULT_REGISTER)]));
                self.revisit(id, vec![watch]);
            }
        }
        Some(())
    }

    fn thread_born(&mut self, pid: i32, tid: i32, parent: i32, shares_memory: bool) {
        let parent_pid = self
            .tracer
            .pid_of(parent)
            .or(self.seats.get(&Seat::Thread(parent)).map(|state| state.occupant.pid));
        let is_process = pid == tid;
        if is_process && !self.options.follow_forks {
            return self.tracer.detach(tid);
        }
        // While attaching, spaces are made only after every thread is held.
        let Some(&inherited) =
            self.space_of.get(if is_process { parent_pid.as_ref().unwrap_or(&0) } else { &pid })
        else {
            return;
        };
        if self.method == Method::Sample || self.spaces[&inherited].seats.is_empty() && self.ended {
            return;
        }
        let id = match (is_process, shares_memory) {
            (false, _) => inherited,
            (true, true) => *self.space_of.entry(pid).insert_entry(inherited).get(),
            (true, false) => {
                let mut space = self.spaces[&inherited].forked(
                    Seat::Thread(parent),
                    tid,
                    Memory::of_thread(tid).unwrap_or_default(),
                );
                // The parent may have written again since; the child has what was there at the fork.
                for binding in
                    space.bindings.values_mut().filter(|binding| !binding.history.value.as_slice().is_empty())
                {
                    binding.history = History::starting_at(
                        binding.bytes.map(|bytes| space.memory.bytes(bytes)).unwrap_or_default(),
                    );
                }
                let moving: Vec<_> =
                    space.bindings.iter().filter(|(_, b)| b.frame.is_none()).map(|(&id, _)| id).collect();
                let id = self.add_space(pid, space);
                moving.into_iter().for_each(|binding| _ = self.repoint(id, binding));
                id
            }
        };
        self.guard(pid, true);
        self.seat_thread(pid, tid, id, &[]);
        let parent_top = self.seats.get(&Seat::Thread(parent)).map(|state| state.occupant.stack_top);
        if let (Some(top), Some(state), true) =
            (parent_top, self.seats.get_mut(&Seat::Thread(tid)), is_process)
        {
            // A forked child goes on with its parent's frames.
            state.occupant.stack_top =
                if (state.occupant.stack_top..state.occupant.stack_top + (64 << 20)).contains(&top) {
                    top
                } else {
                    state.occupant.stack_top
                };
        }
        self.program_or_warn(Seat::Thread(tid));
    }

    fn program_replaced(&mut self, pid: i32, former: i32) {
        let Some(&old) = self.space_of.get(&pid) else { return };
        let threads: Vec<i32> = self.spaces[&old]
            .seats
            .iter()
            .filter(|seat| self.seats[seat].occupant.pid == pid)
            .filter_map(|seat| seat.tid())
            .collect();
        threads.into_iter().chain([former, pid]).for_each(|tid| self.vacate(tid));
        let name = procfs::comm(pid);
        if let Some(warning) = lost_privileges(pid) {
            self.warn(warning);
        }
        let placed: Vec<u32> = self
            .enabled_watches()
            .into_iter()
            .filter(|&number| self.spaces[&old].place(number).is_some())
            .collect();
        match open_space(&self.images, pid, true) {
            Ok(space) => {
                let id = self.fresh_id() as SpaceId;
                self.spaces.insert(id, space);
                let numbers = self.surviving_exec(old, id);
                self.leave_space(pid);
                self.space_of.insert(pid, id);
                self.seat_thread(pid, pid, id, &procfs::mappings(pid));
                self.seats_covered -= 1;
                self.revisit(id, numbers);
            }
            Err(error) => {
                self.leave_space(pid);
                self.blind_spot(format!("`{name}` was not watched: {error}."));
                self.warn(error);
            }
        }
        for number in placed {
            if !self.spaces.values().any(|space| space.place(number).is_some()) {
                self.announce_disarmed(number, format!("the process now runs {name}"));
            }
        }
    }

    fn thread_gone(&mut self, tid: i32, status: i32, signal: i32) {
        self.vacate(tid);
        self.pinned.remove(&tid);
        if self.child == Some(tid) {
            (self.child, self.exit_status) = (None, Some(status));
            if self.method == Method::Sample && !self.is_kernel() && signal != 0 {
                self.report_crash(tid, signal, false);
            }
        }
        if self.is_kernel() {
            self.ended = true;
        } else if self.method == Method::Sample {
            if self.pid() == Some(tid) {
                self.end_untraced();
            }
        } else if self.space_of.contains_key(&tid) || self.tracer.is_empty() {
            self.leave_space(tid);
            self.guard(tid, false);
            self.last_fatal_signal.remove(&tid);
            self.ended |= self.tracer.is_empty();
            if self.subject == Subject::Attached(tid) {
                self.exit_status = Some(status);
            }
            if self.pid() == Some(tid) && !self.tracer.threads().is_empty() {
                let note =
                    "the process has ended; watching goes on until its children have too (Ctrl-C ends it)";
                self.out.push(Record::Note(note.into()));
            }
        }
    }

    /// Under `sample`, the session ends with the first process.
    pub fn end_untraced(&mut self) {
        self.drain_all();
        self.ended = true;
        if self.space_of.keys().any(|&pid| Some(pid) != self.pid() && procfs::live_thread(pid).is_some()) {
            self.blind_spot(
                "Child processes that outlived the first one were not watched after its end.".into(),
            );
        }
    }

    /// The space of a hit's process. For the kernel, any process may turn up.
    pub fn space_of_process(&mut self, pid: i32) -> SpaceId {
        self.space_of.get(&pid).copied().unwrap_or_else(|| {
            let space = Space::new(Mappings::read(&self.images, pid), Memory::default(), Loader::default());
            self.add_space(pid, space)
        })
    }

    pub fn apply_notices(&mut self, time: u64) {
        while let Some(notice) = self.notices.next_until(time) {
            match notice {
                Notice::Mapped { pid, mapping } => {
                    if let Some(&id) = self.space_of.get(&pid) {
                        self.space_mut(id).mappings.add(mapping);
                    }
                }
                Notice::Overflowed => {
                    let pids: Vec<_> = self.space_of.iter().map(|(&pid, &id)| (pid, id)).collect();
                    pids.into_iter().for_each(|(pid, id)| self.space_mut(id).mappings.refresh(pid));
                }
                notice if self.is_kernel() || self.method == Method::Sample => self.follow_untraced(notice),
                _ => {}
            }
        }
    }

    /// Keeps up with processes that ptrace does not report on.
    fn follow_untraced(&mut self, notice: Notice) {
        match notice {
            Notice::Spawned { pid, tid, parent_pid, parent_tid } => {
                self.comms.extend(self.comms.get(&parent_tid).map(|&comm| (tid, comm)));
                let is_followed = self.is_kernel()
                    || self.space_of.contains_key(&parent_pid)
                        && (pid == parent_pid || self.options.follow_forks);
                self.seats_covered += u64::from(is_followed && !self.is_kernel());
                if pid != parent_pid && is_followed {
                    let parent = self.space_of_process(parent_pid);
                    // By now the child may have run on, or into another program; its memory tells nothing.
                    let space = self.spaces[&parent].forked(Seat::Thread(parent_tid), pid, Memory::default());
                    self.add_space(pid, space);
                }
            }
            Notice::Renamed { pid, tid, comm, by_exec } => {
                self.comms.insert(tid, comm);
                if by_exec && self.is_kernel() {
                    self.add_space(
                        pid,
                        Space::new(Mappings::empty(&self.images, pid), Memory::default(), Loader::default()),
                    );
                } else if by_exec && self.space_of.contains_key(&pid) {
                    self.lose_to_exec(pid, &procfs::comm_text(&comm));
                }
            }
            Notice::Ended { pid, tid } => {
                self.comms.remove(&tid);
                if pid == tid
                    && self.pid() != Some(pid)
                    && (self.is_kernel() || procfs::live_thread(pid).is_none())
                {
                    self.leave_space(pid);
                }
            }
            Notice::Mapped { .. } | Notice::Overflowed => {}
        }
    }

    fn lose_to_exec(&mut self, pid: i32, name: &str) {
        self.blind_spot(
            "--method sample cannot follow exec, so the programs that the target ran were not watched."
                .into(),
        );
        if self.pid() != Some(pid) {
            return self.leave_space(pid);
        }
        self.flush_unfinished(|_| true);
        let id = self.space_of[&pid];
        self.space_mut(id).memory = Memory::default();
        self.warn(
            Error::new(format!("the process now runs {name}, where --method sample cannot follow"))
                .with_hint("use --method bpf or ptrace"),
        );
        self.enabled_watches()
            .into_iter()
            .for_each(|number| self.announce_disarmed(number, format!("the process now runs {name}")));
    }
}
