//! Holds and releases threads through ptrace, passing their signals and job control on unchanged.
//!
//! The submodules keep a program from behaving differently because it is traced. Each owns its state, hears
//! of the stops that concern it, and says which threads must stop at their system calls.

mod debuggers;
mod descriptor;
pub(super) mod filters;
mod handover;
mod leak_check;
pub(super) mod rest;
mod short_calls;
mod stubs;
mod trap_signal;
mod withheld;

use super::continues::PendingContinues;
use super::inferior::LetGoReason;
use super::launch::{Launch, launch};
use super::process::{lacks_privileges, trace_refusal};
use super::procfs::{self, Mapping};
use super::randomness::Randomness;
use super::reaper::while_reaping;
use super::restarts::Restarts;
use super::{Exit, Guardian, Remote, StopReason, TargetEvent, ThreadControl, thread};
use crate::arch;
use crate::model::{Addr, Pid, Registers, Result, Tid, VectorRegisters};
use crate::sys::debug_registers;
use crate::sys::ptrace::{self, Queue, Resume, SignalInfo, Status, SyscallStop};
use rustc_hash::FxHashMap;
use short_calls::Departure;
use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::time::{Duration, Instant};

/// How long to wait for a thread to stop. One that sleeps uninterruptibly may never do so.
const HOLD_PATIENCE: Duration = Duration::from_millis(500);

const STEP_PATIENCE: Duration = Duration::from_millis(10);
const MIN_ROUND_STOPS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Made, and not yet at its first stop.
    New,
    Running,
    /// Released only to take a signal of tripline's, at which it stops again.
    TakingSignal,
    /// Stopped, with the news not yet handed out.
    Reported {
        is_first: bool,
    },
    Held {
        signal: i32,
        job_stopped: bool,
    },
    /// Past its exit stop; it never stops again.
    Leaving,
}

struct Thread {
    pid: Pid,
    state: State,
    exiting: bool,
    /// Not while it is being attached to, when nobody could let it go on from there.
    stops_at_exit: bool,
    trace_syscalls: bool,
    /// It stops at each system call, for the sake of protected pages.
    follows_syscalls: bool,
    /// It has been seen to enter a system call, and will stop before it runs any more of the program.
    is_in_syscall: bool,
    /// It has been given a signal since its last stop, so the kernel may be writing the handler's frame.
    was_signalled: bool,
    /// Its next release is for one instruction, unless it has a signal to take.
    wants_step: bool,
    /// It was released for one instruction.
    is_stepping: bool,
    /// Set if its last stop was at the entry or the exit of a system call.
    syscall_stop: Option<SyscallStop>,
    /// tripline has interrupted the thread, which may make its present system call fail with EINTR.
    was_interrupted: bool,
    /// While this child has not called exec, the thread sleeps in `vfork` and cannot stop.
    vfork_child: Option<Tid>,
    /// The thread's present stop may have cut a blocking system call short.
    may_be_cut_short: bool,
    /// The thread is not to be followed, and is let go at its next stop.
    unwanted: bool,
}

#[derive(Default)]
pub struct Tracer {
    threads: FxHashMap<Tid, Thread>,
    /// How many threads of each process are traced.
    processes: FxHashMap<Pid, usize>,
    reported: VecDeque<(Tid, Status)>,
    /// Threads that are about to stop. Asking for one by its id is cheap; asking for any scans them all.
    likely: VecDeque<Tid>,
    last_stopped: Option<Tid>,
    /// Since every running thread was last asked by its id.
    stops_since_round: usize,
    /// First stops of threads whose parent has not yet told of them.
    early: FxHashMap<Tid, (Status, Instant)>,
    /// The parent of each child that is inside `vfork`.
    vfork_parents: FxHashMap<Tid, Tid>,
    /// The launched command, whose end is reported even when it is not traced.
    command: Option<Pid>,
    /// Every traced process descends from tripline.
    has_launched: bool,
    guardian: Option<Guardian>,
    restarts: Restarts,
    continues: PendingContinues,
    short_calls: short_calls::ShortCalls,
    /// A held thread whose registers were read, and showed it outside any system call. This spares each hit
    /// a second look at them.
    outside_call: Cell<Option<Tid>>,
    debuggers: debuggers::Debuggers,
    leak_checks: leak_check::LeakChecks,
    handovers: Vec<handover::Handover>,
    withheld: withheld::Withheld,
    trap_signal: trap_signal::TrapSignal,
    randomness: Option<Randomness>,
    /// Every thread stops at each system call.
    follows_all_calls: bool,
    stalled_step: Option<Tid>,
    follows_forks: bool,
    /// Whether a SIGTRAP from a debug register is tripline's, or the target's own affair.
    owns_debug_registers: bool,
}

fn is_ours(info: &SignalInfo) -> bool {
    // Only perf and BPF make the kernel itself send SIGSTOP.
    info.signal == libc::SIGSTOP && (info.code > 0 || info.code == libc::SI_SIGIO)
}

fn is_debug_trap(info: &SignalInfo) -> bool {
    info.signal == libc::SIGTRAP && info.code == libc::TRAP_HWBKPT
}

fn has_stepped(tid: Tid, status: Status) -> bool {
    status == Status::Signal(libc::SIGTRAP)
        && ptrace::signal_info(tid.0).is_ok_and(|info| info.code == libc::TRAP_TRACE || info.code == 0)
}

/// Whether the stop says nothing but that the thread is stopped.
fn is_plain(status: Status) -> bool {
    matches!(status, Status::Event { event: libc::PTRACE_EVENT_STOP, .. })
}

/// Whether the thread goes on with a system call after this stop.
fn is_inside_syscall(status: Status) -> bool {
    use libc::{PTRACE_EVENT_CLONE, PTRACE_EVENT_FORK, PTRACE_EVENT_SECCOMP, PTRACE_EVENT_VFORK};
    matches!(
        status,
        Status::Event {
            event: PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK | PTRACE_EVENT_SECCOMP,
            ..
        }
    )
}

fn is_job_stop(status: Status) -> bool {
    matches!(status, Status::Event { event: libc::PTRACE_EVENT_STOP, signal } if signal != libc::SIGTRAP)
}

fn wait_now(tid: Tid) -> Option<(Tid, Status)> {
    ptrace::wait(tid.0, false).ok().flatten().map(|(tid, status)| (Tid(tid), status))
}

/// Tells whether it did: the thread may have ended, or one that is traced may just have started it.
fn seize(tid: Tid) -> Result<bool> {
    // While a thread calls exec, its leader is for a moment neither alive nor seen to be dead.
    let mut patience = 0..20;
    loop {
        let Err(errno) = ptrace::seize(tid.0) else { return Ok(true) };
        match procfs::tracer_of(tid) {
            tracer if tracer == Some(procfs::own_tid()) || procfs::is_dead(tid) => return Ok(false),
            None if patience.next().is_some() => std::thread::sleep(Duration::from_millis(1)),
            _ => return Err(trace_refusal(tid, errno)),
        }
    }
}

impl Tracer {
    pub fn new(guardian: Guardian, follows_forks: bool, owns_debug_registers: bool) -> Self {
        Self { guardian: Some(guardian), follows_forks, owns_debug_registers, ..Self::default() }
    }

    /// Starts `command`, and leaves it held at its first instruction.
    pub fn launch(&mut self, command: &[OsString], how: &Launch) -> Result<Pid> {
        let pid = launch(command, how, true)?;
        self.insert(pid, pid.leader(), State::Held { signal: 0, job_stopped: false });
        (self.command, self.has_launched) = (Some(pid), true);
        self.randomness = how.tape.clone().map(Randomness::new);
        self.short_calls.leaves_random_reads = self.randomness.is_some();
        self.short_calls.filters = filters::Filters::of_command(pid.leader());
        self.restarts.filters = self.short_calls.filters;
        self.program_began(pid);
        Ok(pid)
    }

    /// Takes tripline's breakpoints out of a process whose tracer has died, and lets the process go again.
    pub fn rescue(pid: Pid) -> Result<()> {
        let mut tracer = Self { owns_debug_registers: true, ..Self::default() };
        // A thread that is made from now on starts with empty debug registers.
        let seized = tracer.seize_threads(pid);
        tracer.threads_of(pid).into_iter().for_each(|tid| tracer.give_up(tid, false));
        let start = Instant::now();
        while !tracer.traced().is_empty() && start.elapsed() < HOLD_PATIENCE * 4 {
            tracer.poll(&mut Vec::new());
            std::thread::sleep(Duration::from_micros(100));
        }
        seized.map(drop)
    }

    /// `pid` is stopped at the first instruction of a program.
    fn program_began(&mut self, pid: Pid) {
        self.randomness.iter_mut().for_each(|randomness| randomness.program_began(pid));
        if self.owns_debug_registers {
            self.trap_signal.process_began(pid, true);
        }
    }

    /// Has a program that the kernel has denied its privileges start again untraced, and tells whether it will.
    fn restart_with_privileges(&mut self, tid: Tid) -> bool {
        // A run that is given random bytes has a seccomp filter that needs its tracer.
        let will_restart = self.randomness.is_none()
            && lacks_privileges(tid).is_some()
            && handover::exec_again(tid).is_some();
        if will_restart && let Some(thread) = self.threads.get_mut(&tid) {
            thread.state = State::Held { signal: 0, job_stopped: false };
            self.hand_over(Pid(tid.0), LetGoReason::Privileges, None);
        }
        will_restart
    }

    /// Seizes the threads of `pid` that are not traced yet, and tells whether there may be more.
    pub fn seize_threads(&mut self, pid: Pid) -> Result<bool> {
        let mut tids =
            procfs::threads(pid).map_err(|error| super::space::unreadable(pid.leader(), &error))?;
        self.forget_replaced_leader(pid);
        if self.owns_debug_registers && !self.traces_process(pid) {
            self.trap_signal.process_began(pid, false);
        }
        tids.retain(|tid| !self.threads.contains_key(tid));
        let mut must_look_again = false;
        let seize_one = |tid| {
            if seize(tid)? {
                must_look_again = true;
                // A thread that has called exec meanwhile has its leader's id now.
                match (procfs::pid_of(tid), self.threads.get_mut(&pid.leader())) {
                    (None, Some(leader)) if leader.state != State::Running => leader.state = State::Running,
                    (None, Some(_)) => {}
                    (None, None) => self.insert(pid, pid.leader(), State::Running),
                    (Some(_), _) => self.insert(pid, tid, State::Running),
                }
            } else {
                // One that has vanished may be living on as the leader.
                must_look_again |= procfs::pid_of(tid).is_none();
            }
            Ok(())
        };
        let (result, reaped) = while_reaping(pid, || tids.into_iter().try_for_each(seize_one))?;
        for (tid, status) in reaped {
            self.report_later(tid, status);
        }
        result.map(|()| must_look_again)
    }

    /// If a thread that was not seized yet calls exec, the leader goes without a word and leaves it its id.
    pub fn forget_replaced_leader(&mut self, pid: Pid) {
        let leader = pid.leader();
        if self.knows(leader)
            && procfs::tracer_of(leader) != Some(procfs::own_tid())
            && self.command != Some(pid)
            && procfs::pid_of(leader).is_some()
        {
            self.reported.retain(|&(tid, _)| tid != leader);
            self.remove(leader);
        }
    }

    pub fn command(&self) -> Option<Pid> {
        self.command
    }

    pub fn knows(&self, tid: Tid) -> bool {
        self.threads.contains_key(&tid)
    }

    pub fn traces_process(&self, pid: Pid) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Adds the events of the next thread that has stopped or ended, without waiting.
    pub fn poll(&mut self, events: &mut Vec<TargetEvent>) {
        while let Some(tid) = self.restarts.next_overdue() {
            self.interrupt(tid);
        }
        let before = events.len();
        self.advance_handovers(events);
        events.extend(
            self.withheld.take_report().map(|tid| TargetEvent::Stopped { tid, reason: StopReason::Held }),
        );
        while events.len() == before
            && let Some((tid, status)) = self.next_status()
        {
            self.interpret(tid, status, events);
        }
        if events.len() == before {
            self.let_orphan_go(events);
        }
    }

    fn next_status(&mut self) -> Option<(Tid, Status)> {
        // Both ways of asking favour the same threads, so one that stops without pause would starve the others.
        if self.stops_since_round >= self.threads.len().max(MIN_ROUND_STOPS) {
            self.stops_since_round = 0;
            self.likely.extend(
                self.threads.iter().filter(|(_, it)| it.state == State::Running).map(|(&tid, _)| tid),
            );
        }
        let next = (self.reported.pop_front())
            .or_else(|| std::iter::from_fn(|| self.likely.pop_front()).find_map(wait_now))
            .or_else(|| wait_now(self.last_stopped.take()?))
            .or_else(|| wait_now(Tid(-1)))?;
        self.last_stopped = Some(next.0);
        self.stops_since_round += 1;
        Some(next)
    }

    /// A parent that is killed inside `fork` never tells of its child, which must not wait for ever.
    fn let_orphan_go(&mut self, events: &mut Vec<TargetEvent>) {
        let is_overdue = |_: &Tid, (_, since): &mut (Status, Instant)| since.elapsed() > HOLD_PATIENCE * 4;
        for (tid, _) in self.early.extract_if(is_overdue) {
            events.extend(procfs::pid_of(tid).map(|pid| TargetEvent::Escaped { pid, tid }));
            let _ = ptrace::resume(tid.0, Resume::Detach, 0);
        }
    }

    fn interpret(&mut self, tid: Tid, status: Status, events: &mut Vec<TargetEvent>) {
        let is_first = (self.threads.get(&tid))
            .is_some_and(|thread| matches!(thread.state, State::New | State::Reported { is_first: true }));
        let pid = self.threads.get(&tid).map_or(Pid(tid.0), |thread| thread.pid);
        let syscall_stop = if status == Status::Syscall { ptrace::syscall_stop(tid.0) } else { None };
        let (mut was_stepping, mut was_interrupted) = (false, false);
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.syscall_stop = syscall_stop;
            thread.is_in_syscall = matches!(syscall_stop, Some(SyscallStop::Entry { .. }))
                || thread.is_in_syscall && is_inside_syscall(status);
            // An interrupt that comes before a call's entry still wakes that call.
            if is_plain(status) || matches!(syscall_stop, Some(SyscallStop::Exit { .. })) {
                was_interrupted = std::mem::take(&mut thread.was_interrupted);
            }
            was_stepping = std::mem::take(&mut thread.is_stepping);
        }
        let may_be_cut_short = self.may_be_cut_short(tid, status, syscall_stop, was_interrupted);
        let reason = match status {
            Status::Exited(code) => return self.ended(tid, Exit::Code(code), events),
            Status::Killed(signal) => return self.ended(tid, Exit::Signal(signal), events),
            Status::Event { event: libc::PTRACE_EVENT_EXEC, .. } => {
                if self.program_replaced(tid) {
                    return self.detach(tid);
                }
                if self.restart_with_privileges(tid) {
                    return self.advance_handovers(events);
                }
                self.program_began(Pid(tid.0));
                events.push(TargetEvent::Exec { pid: Pid(tid.0), traced: true });
                StopReason::Held
            }
            _ if !self.knows(tid) => return self.stranger_stopped(tid, status, events),
            Status::Syscall => {
                self.hide_syscall_stop(pid, tid, syscall_stop, was_interrupted);
                self.continues.after_system_call(pid, tid);
                self.randomness.iter_mut().for_each(|randomness| randomness.at_system_call(pid, tid));
                StopReason::Held
            }
            Status::Event { event: libc::PTRACE_EVENT_SECCOMP, .. } => {
                self.randomness.iter_mut().for_each(|randomness| randomness.at_system_call(pid, tid));
                StopReason::Held
            }
            Status::Signal(_) if was_stepping && has_stepped(tid, status) => StopReason::Stepped,
            Status::Signal(_) => self.signal_stop(pid, tid),
            Status::Event { event: libc::PTRACE_EVENT_STOP, signal } => match signal {
                _ if is_first => StopReason::Started,
                libc::SIGTRAP => {
                    self.restarts.hide_stop(pid, tid);
                    self.continues.look(pid, tid);
                    StopReason::Held
                }
                _ => StopReason::JobControl,
            },
            Status::Event { event: libc::PTRACE_EVENT_EXIT, .. } => {
                let signal = ptrace::event_message(tid.0).map_or(0, |status| status as i32 & 0x7f);
                StopReason::Exiting { signal: (signal != 0).then_some(signal) }
            }
            Status::Event { event, .. } => {
                if let Ok(child) = ptrace::event_message(tid.0) {
                    events.extend(self.adopt_child(
                        tid,
                        Tid(child as i32),
                        event == libc::PTRACE_EVENT_VFORK,
                    ));
                }
                StopReason::Held
            }
        };
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let job_stopped = is_job_stop(status);
        let signal = if let StopReason::Signal(info) = reason { info.signal } else { 0 };
        thread.may_be_cut_short =
            may_be_cut_short && matches!(reason, StopReason::Held | StopReason::Signal(_));
        thread.state = State::Held { signal, job_stopped };
        thread.exiting |= matches!(reason, StopReason::Exiting { .. });
        if thread.unwanted {
            return self.detach(tid);
        }
        if let (Some(guardian), StopReason::Held | StopReason::JobControl) = (&mut self.guardian, reason) {
            guardian.guard(thread.pid, !job_stopped);
        }
        if self.owns_debug_registers {
            self.trap_signal.note_stop((pid, tid), reason, syscall_stop);
        }
        self.look_for_ptrace((pid, tid), reason, syscall_stop);
        events.push(TargetEvent::Stopped { tid, reason });
    }

    /// Tells whether a stop may have woken a blocking call. A thread that was finishing one is put back first.
    fn may_be_cut_short(
        &mut self,
        tid: Tid,
        status: Status,
        stop: Option<SyscallStop>,
        was_interrupted: bool,
    ) -> bool {
        self.outside_call.set(None);
        match stop {
            Some(SyscallStop::Entry { .. }) => false,
            // A signal that has woken the call has a stop of its own, right after this one.
            Some(SyscallStop::Exit { .. }) => self.short_calls.put_back(tid) || was_interrupted,
            None => {
                self.short_calls.put_back(tid);
                is_plain(status) || matches!(status, Status::Signal(_))
            }
        }
    }

    /// Has a held thread that is about to go on finish the call that its stop has cut short, if there is one.
    fn finish_short_call(&mut self, tid: Tid, is_detaching: bool) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let State::Held { signal, job_stopped } = thread.state else { return };
        let may_be_cut_short =
            std::mem::take(&mut thread.may_be_cut_short) && self.outside_call.get() != Some(tid);
        if may_be_cut_short && !job_stopped && !thread.wants_step {
            self.short_calls.carry_on(thread.pid, tid, Departure { signal, is_detaching });
        } else if !self.short_calls.follows(tid) {
            self.short_calls.forget(tid);
        }
    }

    /// The kernel leaves debug registers set when their tracer goes.
    fn clear_debug_registers(&self, tid: Tid) {
        if self.owns_debug_registers {
            // A failure means that the thread was killed.
            let _ = debug_registers::set(tid.0, &[]);
        }
    }

    /// Starts a system call again if it has failed with EINTR only because tripline interrupted the thread.
    fn hide_syscall_stop(&mut self, pid: Pid, tid: Tid, stop: Option<SyscallStop>, was_interrupted: bool) {
        if stop != Some(SyscallStop::Exit { result: -i64::from(libc::EINTR) }) {
            // This may be the only stop of a sleep that the kernel is about to restart.
            if self.restarts.follows(tid) || was_interrupted {
                self.restarts.hide_stop(pid, tid);
            }
        } else if was_interrupted {
            // The kernel restarts a call only on its way through signal delivery. A second interrupt
            // sends the thread that way, and the call is dealt with at that stop.
            self.interrupt(tid);
        } else {
            // Either a signal follows, which has a stop of its own, or EINTR is the call's true result.
            self.restarts.forget_unless_signalled(tid);
        }
    }

    /// Asks a thread to stop, and tells whether it still exists.
    pub fn interrupt(&mut self, tid: Tid) -> bool {
        self.threads.entry(tid).and_modify(|thread| thread.was_interrupted = true);
        ptrace::interrupt(tid.0).is_ok()
    }

    fn stranger_stopped(&mut self, tid: Tid, status: Status, events: &mut Vec<TargetEvent>) {
        match status {
            Status::Signal(_) if self.command == Some(Pid(tid.0)) => {
                events.push(TargetEvent::Stopped { tid, reason: StopReason::JobControl });
            }
            Status::Event { event: libc::PTRACE_EVENT_EXIT, .. } => {
                self.early.remove(&tid);
                let _ = ptrace::resume(tid.0, Resume::Continue, 0);
            }
            _ => drop(self.early.insert(tid, (status, Instant::now()))),
        }
    }

    fn ended(&mut self, tid: Tid, exit: Exit, events: &mut Vec<TargetEvent>) {
        self.early.remove(&tid);
        let traced = self.remove(tid);
        events.extend(traced.map(|_| TargetEvent::ThreadExited(tid)));
        let command = self.command.take_if(|pid| pid.leader() == tid);
        if let Some(pid) = command.or(traced.filter(|&pid| !self.traces_process(pid))) {
            events.push(TargetEvent::ProcessExited { pid, exit: Some(exit) });
        }
    }

    /// The thread that called exec now has its leader's id. Tells whether it was about to be let go.
    fn program_replaced(&mut self, leader: Tid) -> bool {
        let former = ptrace::event_message(leader.0).map_or(leader, |former| Tid(former as i32));
        let was_unwanted = self.threads.get(&former).is_some_and(|thread| thread.unwanted);
        self.remove(former);
        self.remove(leader);
        self.insert(Pid(leader.0), leader, State::Held { signal: 0, job_stopped: false });
        self.threads.entry(leader).and_modify(|thread| thread.unwanted = was_unwanted);
        was_unwanted
    }

    fn signal_stop(&mut self, pid: Pid, tid: Tid) -> StopReason {
        let info = ptrace::signal_info(tid.0).unwrap_or_default();
        if is_ours(&info) {
            self.continues.restore(pid);
            return StopReason::Held;
        }
        if is_debug_trap(&info) && self.owns_debug_registers {
            return StopReason::DebugTrap(info);
        }
        if info.signal == libc::SIGTRAP && info.code <= 0 && self.trap_signal.is_ignored(pid, tid) {
            self.restarts.hide_stop(pid, tid);
            return StopReason::Held;
        }
        let stops = [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&info.signal);
        if stops || info.signal == libc::SIGCONT {
            self.continues.forget(pid);
        }
        // Untraced, a signal that is ignored would not have woken the thread.
        if !stops {
            self.restarts.hide_stop(pid, tid);
        }
        StopReason::Signal(info)
    }

    /// Takes in a child that the kernel has attached. Nothing here may need a descriptor: a child
    /// that is left out would stay stopped for ever.
    pub fn adopt_child(&mut self, parent: Tid, child: Tid, is_vfork: bool) -> Option<TargetEvent> {
        let parent_pid = self.threads.get(&parent)?.pid;
        let pid = [parent_pid, Pid(child.0)].into_iter().find(|pid| ptrace::is_thread_of(pid.0, child.0))?;
        let shares_memory = pid == parent_pid || ptrace::share_memory(parent.0, child.0).unwrap_or(is_vfork);
        let checks_leaks = self.debuggers.cloned((parent_pid, parent), (pid, child));
        if checks_leaks {
            self.leak_checks.add(child);
        }
        if self.owns_debug_registers {
            self.trap_signal.cloned(parent_pid, (pid, child));
        }
        let unwanted =
            self.threads[&parent].unwanted || pid != parent_pid && !self.follows_forks && !checks_leaks;
        if is_vfork {
            self.threads.get_mut(&parent)?.vfork_child = Some(child);
            self.vfork_parents.insert(child, parent);
        }
        self.randomness.iter_mut().for_each(|it| it.cloned((parent_pid, parent), (pid, child)));
        let early = self.early.remove(&child);
        self.insert(
            pid,
            child,
            if early.is_some() { State::Reported { is_first: true } } else { State::New },
        );
        self.threads.get_mut(&child)?.unwanted = unwanted;
        match early {
            Some((status, _)) => self.reported.push_front((child, status)),
            None => self.likely.push_back(child),
        }
        (!unwanted).then_some(TargetEvent::Cloned {
            parent_pid,
            parent,
            pid,
            child,
            shares_memory,
            traced: true,
        })
    }

    fn insert(&mut self, pid: Pid, tid: Tid, state: State) {
        let thread = Thread {
            pid,
            state,
            exiting: false,
            stops_at_exit: false,
            trace_syscalls: false,
            follows_syscalls: false,
            is_in_syscall: false,
            was_signalled: false,
            wants_step: false,
            is_stepping: false,
            syscall_stop: None,
            was_interrupted: false,
            vfork_child: None,
            may_be_cut_short: false,
            unwanted: false,
        };
        self.threads.insert(tid, thread);
        let count = self.processes.entry(pid).or_default();
        *count += 1;
        if let (Some(guardian), 1) = (&mut self.guardian, *count) {
            guardian.guard(pid, true);
            guardian.guard_debug_registers(pid, self.owns_debug_registers);
        }
    }

    /// Gives the thread's process, if the thread was traced.
    fn remove(&mut self, tid: Tid) -> Option<Pid> {
        if let Some(parent) = self.vfork_parents.remove(&tid).and_then(|parent| self.threads.get_mut(&parent))
        {
            parent.vfork_child.take_if(|child| *child == tid);
        }
        let pid = self.threads.remove(&tid)?.pid;
        self.restarts.forget_thread(tid);
        self.short_calls.forget(tid);
        self.debuggers.forget_thread(tid);
        self.trap_signal.forget_thread(tid);
        self.withheld.remove(tid);
        self.leak_checks.remove(tid).into_iter().for_each(|attached| self.stop_withholding(attached));
        self.randomness.iter_mut().for_each(|randomness| randomness.forget(tid));
        let count = self.processes.get_mut(&pid)?;
        *count -= 1;
        if *count == 0 {
            self.processes.remove(&pid);
            self.continues.forget(pid);
            self.debuggers.forget_process(pid);
            self.trap_signal.forget_process(pid);
            let guardian = self.guardian.as_mut()?;
            guardian.guard(pid, false);
            guardian.guard_debug_registers(pid, false);
        }
        Some(pid)
    }

    /// Whether the thread can be in the program's code now.
    pub fn is_running(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|it| matches!(it.state, State::Running | State::TakingSignal))
    }

    /// Whether it has stopped by now. Its stop is handed out later, like any other.
    pub fn has_stopped(&mut self, tid: Tid) -> bool {
        match self.is_running(tid).then(|| ptrace::wait(tid.0, false)) {
            Some(Ok(None)) => return false,
            Some(Ok(Some((_, status)))) => self.report_later(tid, status),
            // An exec has taken its number.
            Some(Err(_)) | None => {}
        }
        true
    }

    /// Whether a thread at its exit stop has asked to end only itself.
    pub fn exits_alone(&self, tid: Tid) -> bool {
        self.knows(tid)
            && procfs::SyscallFile::open(tid)
                .ok()
                .and_then(|file| file.read()?.call)
                .is_some_and(|(number, _)| number == libc::SYS_exit)
    }

    pub fn was_signalled(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.was_signalled)
    }

    /// Whether the thread has been made, and has yet to come to its first stop.
    pub fn is_new(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.state == State::New)
    }

    /// From its next release on, makes the thread stop at each system call, or no longer.
    pub fn follow_syscalls(&mut self, tid: Tid, on: bool) {
        self.threads.entry(tid).and_modify(|thread| thread.follows_syscalls = on);
    }

    pub fn follows_syscalls(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.follows_syscalls)
    }

    /// Whether the thread has entered a system call, and will stop before it runs any more of the program.
    pub fn is_in_syscall(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.is_in_syscall)
    }

    /// For an interrupted thread that is found asleep in a system call.
    pub fn note_in_syscall(&mut self, tid: Tid) {
        self.threads.entry(tid).and_modify(|thread| thread.is_in_syscall = true);
    }

    /// The result of the system call at whose exit a thread is held.
    pub fn syscall_result(&self, tid: Tid) -> Option<i64> {
        match self.syscall_stop(tid)? {
            SyscallStop::Exit { result } => Some(result),
            SyscallStop::Entry { .. } => None,
        }
    }

    /// From its next release on, every thread stops at each system call.
    pub fn follow_all_calls(&mut self) {
        self.follows_all_calls = true;
    }

    pub fn is_at_system_call(&self, tid: Tid) -> bool {
        self.syscall_stop(tid).is_some()
    }

    /// Where in a system call a thread is held, if its stop has been handed out and it has not been released.
    pub fn syscall_stop(&self, tid: Tid) -> Option<SyscallStop> {
        self.threads.get(&tid).filter(|thread| matches!(thread.state, State::Held { .. }))?.syscall_stop
    }

    /// Makes a held thread's next release one for a single instruction.
    pub fn step_at_release(&mut self, tid: Tid) {
        self.threads.entry(tid).and_modify(|thread| thread.wants_step = true);
    }

    /// The system call that a held thread is about to make.
    pub fn entered_call(&self, tid: Tid) -> Option<(i64, [u64; 6])> {
        match self.syscall_stop(tid)? {
            SyscallStop::Entry { number, arguments, .. } => Some((number, arguments)),
            SyscallStop::Exit { .. } => None,
        }
    }

    /// Lets a thread that was interrupted or stepped, and whose stop was not handed out, run one instruction.
    pub fn start_step(&mut self, tid: Tid) -> bool {
        let is_idle =
            |&(its, status): &(Tid, Status)| its == tid && (is_plain(status) || has_stepped(tid, status));
        let (Some(index), Some(thread)) =
            (self.reported.iter().position(is_idle), self.threads.get_mut(&tid))
        else {
            return false;
        };
        self.reported.remove(index);
        (thread.state, thread.is_stepping) = (State::Running, true);
        ptrace::resume(tid.0, Resume::Step, 0).is_ok()
    }

    /// Whether [`step`](ThreadControl::step) has given up on this thread since the last call, as it fell asleep.
    pub fn take_stalled_step(&mut self, tid: Tid) -> bool {
        self.stalled_step.take_if(|stalled| *stalled == tid).is_some()
    }

    /// Holds all of `threads`, which have one address space, and has one of them do `work`.
    pub fn remotely<T>(
        &mut self,
        threads: &[Tid],
        work: impl FnOnce(&mut Remote, Pid) -> io::Result<T>,
    ) -> io::Result<T> {
        let held: Vec<Tid> = threads.iter().copied().filter(|&tid| self.hold(tid)).collect();
        let is_usable = |tid: &Tid| match self.threads[tid] {
            Thread { exiting: true, .. } | Thread { vfork_child: Some(_), .. } => false,
            // A thread at a call's entry would make that call first.
            Thread { state: State::Held { .. }, syscall_stop, .. } => {
                !matches!(syscall_stop, Some(SyscallStop::Entry { .. }))
            }
            _ => self.reported.iter().any(|&(its, status)| its == *tid && is_plain(status)),
        };
        // One that is in the middle of its own code may be in a restartable sequence.
        let tid = held.into_iter().filter(is_usable).min_by_key(|&tid| thread::system_call(tid).is_none());
        let tid = tid.ok_or_else(|| io::Error::other("none of its threads can be stopped now"))?;
        let Thread { pid, state, .. } = self.threads[&tid];
        let signal = if let State::Held { signal, .. } = state { signal } else { 0 };
        self.threads.entry(tid).and_modify(|it| (it.syscall_stop, it.is_in_syscall) = (None, false));
        if signal == 0 {
            ptrace::interrupt(tid.0).and_then(|()| ptrace::resume(tid.0, Resume::Continue, 0))?;
            let (_, status) = ptrace::wait(tid.0, true)?.ok_or(nix::Error::ESRCH)?;
            if !is_plain(status) {
                self.report_later(tid, status);
                return Err(io::Error::other("its thread was busy"));
            }
            self.restarts.hide_stop(pid, tid);
        }
        let mut remote = Remote::begin(tid, signal, self.has_launched)?;
        self.swallow_signal(tid);
        let result = remote.check_dispatch().and_then(|()| work(&mut remote, pid));
        let finished = remote.finish();
        remote.end.into_iter().for_each(|status| self.report_later(tid, status));
        finished.and(result)
    }

    fn report_later(&mut self, tid: Tid, status: Status) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.state = State::Reported { is_first: thread.state == State::New };
        }
        self.reported.push_back((tid, status));
    }
}

impl ThreadControl for Tracer {
    fn traced(&self) -> Vec<(Pid, Tid)> {
        let alive = self.threads.iter().filter(|(_, thread)| thread.state != State::Leaving);
        let mut threads: Vec<_> = alive.map(|(&tid, thread)| (thread.pid, tid)).collect();
        threads.sort_unstable();
        threads
    }

    fn hold(&mut self, tid: Tid) -> bool {
        match self.threads.get(&tid).filter(|thread| thread.vfork_child.is_none()).map(|thread| thread.state)
        {
            Some(State::Running) if self.interrupt(tid) => {}
            Some(State::New | State::TakingSignal) => {}
            _ => {
                let state = self.threads.get(&tid).map(|thread| thread.state);
                return matches!(state, Some(State::Held { .. } | State::Reported { .. }));
            }
        }
        let start = Instant::now();
        while start.elapsed() < HOLD_PATIENCE {
            match ptrace::wait(tid.0, false) {
                Ok(Some((_, status))) => {
                    self.report_later(tid, status);
                    return true;
                }
                Ok(None) => crate::sys::spin_once(),
                Err(_) => break,
            }
        }
        false
    }

    fn interrupt_all(&mut self) {
        self.withheld.interrupt_all();
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.state == State::Running) {
            thread.was_interrupted = true;
            let _ = ptrace::interrupt(tid.0);
            self.likely.push_back(tid);
        }
    }

    fn all_held(&self) -> bool {
        let is_settled = |thread: &Thread| {
            matches!(thread.state, State::Held { .. } | State::Leaving) || thread.vfork_child.is_some()
        };
        self.reported.is_empty() && !self.withheld.has_report() && self.threads.values().all(is_settled)
    }

    fn release(&mut self, tid: Tid) {
        let is_held = self.threads.get(&tid).is_some_and(|thread| matches!(thread.state, State::Held { .. }));
        if !is_held || self.withheld.defers_release(tid) {
            return;
        }
        self.repair_trap_signal(tid);
        self.finish_short_call(tid, false);
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let State::Held { signal, job_stopped } = thread.state else { return };
        let follows_calls = thread.trace_syscalls
            || thread.follows_syscalls
            || self.follows_all_calls
            || self.short_calls.follows(tid)
            || self.debuggers.follows(thread.pid, tid)
            || self.trap_signal.follows(tid)
            || self.randomness.as_ref().is_some_and(|randomness| randomness.follows(thread.pid, tid));
        thread.is_stepping = std::mem::take(&mut thread.wants_step) && signal == 0 && !job_stopped;
        let how = match follows_calls || self.restarts.follows(tid) || self.continues.follows(thread.pid) {
            _ if job_stopped => Resume::Listen,
            _ if thread.is_stepping => Resume::Step,
            true => Resume::ToSyscall,
            false => Resume::Continue,
        };
        thread.was_signalled = signal != 0;
        thread.is_in_syscall &= matches!(how, Resume::ToSyscall);
        // A failure means that it was killed, which a later wait reports.
        thread.stops_at_exit =
            thread.stops_at_exit || ptrace::stop_at_exit(tid.0, self.randomness.is_some()).is_ok();
        let _ = ptrace::resume(tid.0, how, signal);
        thread.state = if thread.exiting { State::Leaving } else { State::Running };
    }

    fn detach(&mut self, tid: Tid) {
        self.withheld.remove(tid);
        self.repair_trap_signal(tid);
        if self.threads.get(&tid).is_some_and(|thread| thread.unwanted) {
            self.clear_debug_registers(tid);
        }
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let State::Held { signal, .. } = thread.state else { return };
        let is_owed = |info: &SignalInfo| is_ours(info) || self.owns_debug_registers && is_debug_trap(info);
        if !thread.exiting && ptrace::pending_signals(tid.0, Queue::Thread).iter().any(is_owed) {
            let _ = ptrace::resume(tid.0, Resume::Continue, signal);
            thread.state = State::TakingSignal;
        } else if thread.syscall_stop.is_some() {
            // Detaching wakes a thread as a signal does, so a call that is about to begin would fail with EINTR.
            let _ = ptrace::interrupt(tid.0).and_then(|()| ptrace::resume(tid.0, Resume::Continue, signal));
            (thread.state, thread.was_interrupted) = (State::Running, true);
        } else {
            self.finish_short_call(tid, true);
            if ptrace::resume(tid.0, Resume::Detach, signal).is_ok() {
                self.remove(tid);
            } else {
                self.threads.entry(tid).and_modify(|thread| thread.state = State::Running);
            }
        }
    }

    fn abandon(&mut self, command: Option<Pid>) {
        if let Some(pid) = command {
            self.signal(pid, libc::SIGKILL);
            while let Ok(Some((_, Status::Event { .. }))) = ptrace::wait(pid.0, true) {
                let _ = ptrace::resume(pid.0, Resume::Continue, 0);
            }
        }
        for (_, tid) in self.traced() {
            self.hold(tid);
            self.poll(&mut Vec::new());
            self.detach(tid);
        }
    }

    fn spawn(&mut self, command: &[OsString], how: &Launch) -> Result<Pid> {
        launch(command, how, false).inspect(|&pid| self.command = Some(pid))
    }

    fn signal(&mut self, pid: Pid, signal: i32) {
        let _ = ptrace::signal_process(pid.0, signal);
    }

    fn step(&mut self, tid: Tid) -> bool {
        let mut status = ptrace::resume(tid.0, Resume::Step, 0).map(|()| None);
        let mut patience = Instant::now() + STEP_PATIENCE;
        while status == Ok(None) {
            // It may wait for a page that tripline itself has protected.
            if Instant::now() > patience {
                patience += STEP_PATIENCE;
                if procfs::Stat::read(tid).is_ok_and(|stat| stat.state == 'S') {
                    self.stalled_step = self.interrupt(tid).then_some(tid);
                }
            }
            crate::sys::spin_once();
            status = ptrace::wait(tid.0, false);
        }
        let Ok(Some((_, status))) = status else { return false };
        let stepped = has_stepped(tid, status);
        if !stepped {
            self.report_later(tid, status);
        }
        stepped
    }

    fn trace_syscalls(&mut self, tid: Tid, on: bool) {
        self.threads.entry(tid).and_modify(|thread| thread.trace_syscalls = on);
    }

    fn swallow_signal(&mut self, tid: Tid) {
        if let Some(Thread { state: State::Held { signal, .. }, .. }) = self.threads.get_mut(&tid) {
            *signal = 0;
        }
    }

    fn registers(&self, tid: Tid) -> Option<Registers> {
        let words = thread::general_words(tid)?;
        if arch::system_call(&words).is_none() {
            self.outside_call.set(Some(tid));
        }
        Some(arch::registers_from_kernel(words))
    }

    fn vectors(&self, tid: Tid) -> Option<VectorRegisters> {
        thread::vectors(tid)
    }

    fn thread_pointer(&self, tid: Tid) -> Option<u64> {
        thread::thread_pointer(tid)
    }

    fn tracer(&mut self) -> Option<&mut Tracer> {
        Some(self)
    }

    fn stack_top(&self, tid: Tid, mappings: &[Mapping]) -> Addr {
        let sp = thread::registers(tid).map_or(Addr::NULL, |registers| arch::stack_pointer(&registers));
        match mappings.get(mappings.partition_point(|mapping| mapping.range.end() <= sp)) {
            Some(mapping) if mapping.path.as_os_str() == "[stack]" => procfs::main_stack_top(tid),
            Some(mapping) => mapping.range.end(),
            None => sp + procfs::FIRST_FRAME,
        }
    }
}
