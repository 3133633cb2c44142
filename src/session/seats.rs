//! Seats threads and CPUs, and keeps their debug registers programmed.

use super::engine::Engine;
use super::space::SpaceId;
use crate::arch;
use crate::arming::{Context, ThreadInfo};
use crate::model::{Error, Event, Result};
use crate::target::procfs::{self, Mapping};
use crate::target::thread;

pub struct SeatState {
    pub space: SpaceId,
    pub thread_info: ThreadInfo,
    /// It waits for the C library to set its thread pointer.
    pub awaits_thread_pointer: bool,
}

impl Engine {
    /// Takes in a held thread. `regions` are its process's mappings, unless the thread is brand new.
    pub fn seat_thread(&mut self, pid: i32, tid: i32, id: SpaceId, regions: &[Mapping]) {
        let sp = thread::registers(tid).map_or(0, |registers| arch::stack_pointer(&registers));
        let region = regions.get(regions.partition_point(|region| region.range.end() <= sp));
        let stack_top = match region {
            // The environment above the first frame can be large, and is of no use.
            Some(region) if region.path.as_os_str() == "[stack]" => {
                procfs::Stat::read(tid).map_or(0, |stat| stat.stack_start) + 64
            }
            Some(region) => region.range.end(),
            None => sp + 64,
        };
        let context = Context::Thread(tid);
        self.seats.insert(
            context,
            SeatState { space: id, thread_info: ThreadInfo { pid, stack_top }, awaits_thread_pointer: false },
        );
        self.counts.seats_covered += 1;
        self.space_mut(id).seats.push(context);
        self.bind_all_own(id, context);
    }

    pub fn bind_all_own(&mut self, id: SpaceId, context: Context) {
        let numbers: Vec<u32> = self.spaces[&id].placements.keys().copied().collect();
        for number in numbers {
            self.bind_own(id, context, number);
        }
    }

    /// A thread's thread pointer, or a CPU's offset. A thread without one is followed through its
    /// system calls, one of which sets it or comes right after.
    pub fn seat_base(&mut self, context: Context) -> Option<u64> {
        let tid = match context {
            Context::Cpu(cpu) => return self.kernel.get()?.as_ref()?.cpu_offset(cpu),
            Context::Thread(tid) => tid,
        };
        self.tracer.halt(tid);
        let pointer = thread::thread_pointer(tid);
        self.tracer.trace_syscalls(tid, pointer.is_none());
        self.seats.get_mut(&context)?.awaits_thread_pointer = pointer.is_none();
        pointer
    }

    /// Takes all traps from a seat whose thread may still be running.
    pub fn unseat(&mut self, context: Context) {
        let Some(state) = self.seats.remove(&context) else { return };
        let _ = self.arming.program(context, state.thread_info, &[], &Default::default(), &mut self.tracer);
        self.arming.vacate(context);
        if let Context::Thread(tid) = context {
            self.tracer.trace_syscalls(tid, false);
        }
        self.space_mut(state.space).seats.retain(|&other| other != context);
    }

    /// Forgets a thread that has ended or called exec.
    pub fn vacate(&mut self, tid: i32) {
        let context = Context::Thread(tid);
        self.flush_unfinished(|draft| draft.raw.tid == tid);
        self.arming.vacate(context);
        if let Some(state) = self.seats.remove(&context) {
            self.space_mut(state.space).remove_seat(context);
        }
    }

    pub fn reseat(&mut self, id: SpaceId) -> Result<()> {
        let seats = self.spaces[&id].seats.clone();
        seats.into_iter().try_for_each(|context| self.program_seat(context))
    }

    /// Under `sample`, a thread that tripline has not seated may or may not have inherited the traps.
    /// Only arming every thread afresh, until no new one turns up, covers each exactly once.
    pub fn seat_newcomers(&mut self, pid: i32, id: SpaceId) -> Result<()> {
        const ATTEMPTS: usize = 200;
        let living = || procfs::threads(pid).into_iter().filter(|&tid| !procfs::is_dead(tid));
        let has_run = self.counts.reported > 0 || self.watches.iter().any(|watch| watch.ever_armed);
        if self.space_of.len() > 1 {
            self.blind_spot(
                "--method sample does not give a watch to child processes that were there before it.",
            );
        }
        for _ in 0..ATTEMPTS {
            if living().all(|tid| self.seats.contains_key(&Context::Thread(tid))) {
                return Ok(());
            }
            if has_run {
                self.blind_spot("--method sample armed its watches again, and for that moment saw nothing.");
            }
            for context in self.spaces[&id].seats.clone() {
                self.unseat(context);
            }
            self.counts.seats_covered = 0;
            for tid in living() {
                self.seat_thread(pid, tid, id, &[]);
            }
            self.reseat(id)?;
        }
        self.blind_spot("Threads kept starting while the watches were armed, and some may have been missed.");
        Ok(())
    }

    pub fn reseat_or_warn(&mut self, id: SpaceId) {
        for context in self.spaces[&id].seats.clone() {
            self.program_or_warn(context);
        }
    }

    pub fn program_or_warn(&mut self, context: Context) {
        if let Err(error) = self.program_seat(context) {
            self.warn_unseated(error);
        }
    }

    pub fn warn_unseated(&mut self, error: Error) {
        const SENTENCE: &str = "Some threads could not be armed, so their accesses were not seen.";
        if !self.counts.blind_spots.iter().any(|known| known == SENTENCE) {
            self.out.event(Event::Warning(error));
            self.blind_spot(SENTENCE);
        }
    }

    fn program_seat(&mut self, context: Context) -> Result<()> {
        let Some(&SeatState { space: id, thread_info, .. }) = self.seats.get(&context) else { return Ok(()) };
        let (planned, left_out) = self.plan_seat(&self.spaces[&id], context);
        for sentence in left_out {
            self.blind_spot(sentence);
        }
        let breakpoints: Vec<_> = planned
            .into_iter()
            .map(|planned| {
                let breakpoint = self.trap_for(&self.spaces[&id], &planned);
                self.breakpoints.intern(id, breakpoint, planned.purposes)
            })
            .collect();
        self.arming.program(context, thread_info, &breakpoints, &self.spaces[&id].memory, &mut self.tracer)
    }
}
