//! What the target does under ptrace: its stops, and threads and programs that come and go.

use super::engine::{Engine, Subject};
use super::space::{Space, SpaceId};
use crate::arming::Context;
use crate::model::Method;
use crate::target::{Memory, Stop, lost_identity, procfs};

impl Engine {
    pub fn handle_stop(&mut self, tid: i32, stop: Stop) {
        // What a thread did before it stopped comes first, and its memory is still as it left it.
        self.drain_all();
        let seated =
            self.seats.get(&Context::Thread(tid)).map(|state| (state.space, state.awaits_thread_pointer));
        if let Some((id, awaits_thread_pointer)) =
            seated.filter(|_| !matches!(stop, Stop::Gone { .. } | Stop::Exec { .. }))
        {
            self.collect_hits(id, tid, stop);
            if awaits_thread_pointer {
                self.bind_all_own(id, Context::Thread(tid));
                self.program_or_warn(Context::Thread(tid));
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
                if let Some((id, _)) = seated {
                    self.note_preemption(id, tid, info.signal);
                }
            }
            (Stop::JobStopped, _) => {
                self.guard(pid.unwrap_or(tid), false);
                self.job_stopped(pid.unwrap_or(tid));
            }
            (Stop::Held, Some(pid)) => self.guard(pid, true),
            (Stop::Exiting { signal }, Some(pid)) => {
                let ends_all = |id: &SpaceId| pid == tid || self.spaces[id].seats.len() == 1;
                if let Some(id) = seated.map(|(id, _)| id).filter(ends_all) {
                    self.check_changes_finally(&[id]);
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
            let purposes =
                self.breakpoints.get(hit.breakpoint).map(|armed| armed.purposes).unwrap_or_default();
            let own = purposes.iter().filter(|purpose| purpose.watched().is_none());
            hooks.extend(own.map(|&purpose| (purpose, hit.clone())));
            self.handle_hit(hit);
        }
        self.flush_unfinished(|draft| draft.raw.tid == tid && draft.raw.in_kernel);
        hooks.dedup_by_key(|(purpose, _)| *purpose);
        for (purpose, hit) in hooks {
            self.run_hook(id, purpose, &hit);
        }
    }

    fn thread_born(&mut self, pid: i32, tid: i32, parent: i32, shares_memory: bool) {
        let parent_pid = self
            .tracer
            .pid_of(parent)
            .or(self.seats.get(&Context::Thread(parent)).map(|state| state.thread_info.pid));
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
            (true, false) => self.fork_space(inherited, parent, pid),
        };
        self.guard(pid, true);
        self.seat_thread(pid, tid, id, &[]);
        if is_process {
            self.inherit_stack_top(parent, tid);
        }
        self.program_or_warn(Context::Thread(tid));
    }

    fn fork_space(&mut self, inherited: SpaceId, parent: i32, child: i32) -> SpaceId {
        let memory = Memory::of_thread(child).unwrap_or_default();
        let mut space = self.spaces[&inherited].forked(Context::Thread(parent), child, memory);
        let mut may_move = Vec::new();
        // The parent may have written again since; the child has what was there at the fork.
        for (&id, binding) in &mut space.bindings {
            binding.start_history(&space.memory);
            may_move.extend(binding.frame.is_none().then_some(id));
        }
        let id = self.add_space(child, space);
        for binding in may_move {
            self.repoint(id, binding);
        }
        id
    }

    /// A forked child goes on with its parent's frames, unless it was given a stack of its own.
    fn inherit_stack_top(&mut self, parent: i32, child: i32) {
        const MAX_STACK: u64 = 64 << 20;
        if let Some(top) = self.seats.get(&Context::Thread(parent)).map(|state| state.thread_info.stack_top)
            && let Some(state) = self.seats.get_mut(&Context::Thread(child))
            && top.checked_sub(state.thread_info.stack_top).is_some_and(|depth| depth < MAX_STACK)
        {
            state.thread_info.stack_top = top;
        }
    }

    fn program_replaced(&mut self, pid: i32, former: i32) {
        let Some(&old) = self.space_of.get(&pid) else { return };
        let threads: Vec<i32> = self.spaces[&old]
            .seats
            .iter()
            .filter(|context| self.seats[context].thread_info.pid == pid)
            .filter_map(|context| context.tid())
            .collect();
        for tid in threads.into_iter().chain([former, pid]) {
            self.vacate(tid);
        }
        let name = procfs::comm(pid);
        if let Some(warning) = lost_identity(pid) {
            self.warn(warning);
        }
        let placed: Vec<u32> = self
            .enabled_watches()
            .into_iter()
            .filter(|&number| self.spaces[&old].place(number).is_some())
            .collect();
        match Space::open(&self.images, pid, true) {
            Ok(space) => {
                let id = self.fresh_id() as SpaceId;
                self.spaces.insert(id, space);
                let numbers = self.surviving_exec(old, id);
                self.leave_space(pid);
                self.space_of.insert(pid, id);
                self.seat_thread(pid, pid, id, &procfs::mappings(pid));
                self.counts.seats_covered -= 1;
                self.warn_of_side_effects(pid, true);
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
                self.out.note(note);
            }
        }
    }
}
