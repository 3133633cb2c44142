//! Holds and releases threads through ptrace, passing their signals and job control on unchanged.

use super::launch::launch;
use super::process::trace_refusal;
use super::{procfs, thread};
use crate::model::Result;
use crate::sys::ptrace::{self, Resume, SignalInfo, Status};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::time::{Duration, Instant};

/// How long to wait for a thread to stop. One that sleeps uninterruptibly may never do so.
const HALT_PATIENCE: Duration = Duration::from_millis(500);

/// Why a thread stopped. It stays held until [`Tracer::release`].
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// For a reason of tripline's own: a trap's SIGSTOP, an interruption, a system call.
    Held,
    /// A debug register that was set through ptrace has fired.
    DebugTrap(SignalInfo),
    /// The thread's own signal, which it gets on release.
    Signal(SignalInfo),
    /// Job control stopped it, and it stays stopped on release.
    JobStopped,
    /// A new thread or process, before its first instruction.
    Born { parent: i32, shares_memory: bool },
    /// A new program, before its first instruction. The thread that called exec was `former`.
    Exec { former: i32 },
    /// About to end; `signal` is 0 for a plain exit.
    Exiting { signal: i32 },
    /// Ended, with a status as a shell gives it. Nothing is held.
    Gone { status: i32, signal: i32 },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// Stopped, with the news not yet handed out.
    Reported,
    Held {
        signal: i32,
        job_stopped: bool,
    },
    /// Past its exit stop; it never stops again.
    Leaving,
}

struct Thread {
    pid: i32,
    state: State,
    exiting: bool,
    trace_syscalls: bool,
    /// Set until its first stop: the thread that made it, and whether they share memory.
    origin: Option<(i32, bool)>,
    /// While this child has not called exec, the thread sleeps in `vfork` and cannot stop.
    vfork_child: Option<i32>,
}

#[derive(Default)]
pub struct Tracer {
    threads: FxHashMap<i32, Thread>,
    reported: VecDeque<(i32, Status)>,
    /// First stops of threads whose parent has not yet told of them.
    early: FxHashMap<i32, (Status, Instant)>,
    /// The launched command, whose end is reported even when it is not traced.
    child: Option<i32>,
    /// Whether a SIGTRAP from a debug register is tripline's, or the target's own affair.
    pub owns_debug_registers: bool,
}

fn is_ours(info: &SignalInfo) -> bool {
    // Only perf and BPF make the kernel itself send SIGSTOP.
    info.signal == libc::SIGSTOP && (info.code > 0 || info.code == libc::SI_SIGIO)
}

fn is_debug_trap(info: &SignalInfo) -> bool {
    info.signal == libc::SIGTRAP && info.code == libc::TRAP_HWBKPT
}

impl Thread {
    fn new(pid: i32) -> Self {
        Self {
            pid,
            state: State::Running,
            exiting: false,
            trace_syscalls: false,
            origin: None,
            vfork_child: None,
        }
    }
}

impl Tracer {
    /// Starts `command`. If `traced`, it is left held at its first instruction.
    pub fn launch(&mut self, command: &[OsString], null_stdin: bool, traced: bool) -> Result<i32> {
        let pid = launch(command, null_stdin, traced)?;
        let state = State::Held { signal: 0, job_stopped: false };
        self.threads.extend(traced.then_some((pid, Thread { state, ..Thread::new(pid) })));
        self.child = Some(pid);
        Ok(pid)
    }

    /// Whether nothing is known to stand in the way of tracing `pid`.
    pub fn can_seize(pid: i32) -> bool {
        procfs::status_number(pid, "TracerPid") == Some(0)
    }

    /// Seizes the threads of `pid` that are not traced yet, and tells whether there were any.
    pub fn seize_threads(&mut self, pid: i32) -> Result<bool> {
        let before = self.threads.len();
        for tid in procfs::threads(pid) {
            if self.threads.contains_key(&tid) {
                continue;
            }
            let traced_by_us =
                || procfs::status_number(tid, "TracerPid") == Some(nix::unistd::gettid().as_raw());
            match ptrace::seize(tid) {
                Ok(()) => drop(self.threads.insert(tid, Thread::new(pid))),
                // It has ended, or a thread that is already traced has just started it.
                Err(_) if traced_by_us() || procfs::is_dead(tid) => {}
                Err(errno) => return Err(trace_refusal(tid, errno)),
            }
        }
        Ok(self.threads.len() > before)
    }

    /// Every traced thread with its process, in order.
    pub fn threads(&self) -> Vec<(i32, i32)> {
        let alive = self.threads.iter().filter(|(_, thread)| thread.state != State::Leaving);
        let mut threads: Vec<_> = alive.map(|(&tid, thread)| (thread.pid, tid)).collect();
        threads.sort_unstable();
        threads
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    pub fn pid_of(&self, tid: i32) -> Option<i32> {
        self.threads.get(&tid).map(|thread| thread.pid)
    }

    pub fn is_stopped(&self, tid: i32) -> bool {
        self.threads
            .get(&tid)
            .is_some_and(|thread| matches!(thread.state, State::Held { .. } | State::Reported))
    }

    /// Makes the thread stop at each system call, or no longer.
    pub fn trace_syscalls(&mut self, tid: i32, on: bool) {
        self.threads.entry(tid).and_modify(|thread| thread.trace_syscalls = on);
    }

    /// Asks every running thread to stop.
    pub fn interrupt_all(&self) {
        for (&tid, _) in self.threads.iter().filter(|(_, thread)| thread.state == State::Running) {
            let _ = ptrace::interrupt(tid);
        }
    }

    /// Whether every thread that can stop has done so, and was heard.
    pub fn all_held(&self) -> bool {
        let settled = |thread: &Thread| thread.state != State::Running || thread.vfork_child.is_some();
        self.reported.is_empty() && self.threads.values().all(settled)
    }

    /// Stops one thread now. Its stop is handed out later, like any other.
    pub fn halt(&mut self, tid: i32) -> bool {
        let can_stop = |thread: &Thread| thread.state == State::Running && thread.vfork_child.is_none();
        if self.threads.get(&tid).is_some_and(can_stop) && ptrace::interrupt(tid).is_ok() {
            let start = Instant::now();
            while start.elapsed() < HALT_PATIENCE {
                match ptrace::wait(tid, false) {
                    Ok(Some((_, status))) => {
                        self.threads.entry(tid).and_modify(|thread| thread.state = State::Reported);
                        self.reported.push_back((tid, status));
                        break;
                    }
                    Ok(None) => std::thread::yield_now(),
                    Err(_) => break,
                }
            }
        }
        self.is_stopped(tid)
    }

    /// Runs one instruction of a held thread. Tells whether it did; if a signal came first, that
    /// stop is handed out later.
    pub fn step(&mut self, tid: i32) -> bool {
        let Some(thread) = self.threads.get_mut(&tid) else { return false };
        let Ok(Some((_, status))) =
            ptrace::resume(tid, Resume::Step, 0).and_then(|()| ptrace::wait(tid, true))
        else {
            return false;
        };
        let stepped = status == Status::Signal(libc::SIGTRAP)
            && ptrace::signal_info(tid).is_ok_and(|info| info.code == libc::TRAP_TRACE || info.code == 0);
        if !stepped {
            thread.state = State::Reported;
            self.reported.push_back((tid, status));
        }
        stepped
    }

    /// The next stop, without waiting. `likely` is asked first, which is cheaper than asking all.
    pub fn poll(&mut self, likely: Option<i32>) -> Option<(i32, Stop)> {
        loop {
            let waited = |tid| ptrace::wait(tid, false).ok().flatten();
            let next = self.reported.pop_front().or_else(|| waited(likely?)).or_else(|| waited(-1));
            let (tid, status) = next.or_else(|| self.adopt_orphan())?;
            if let Some(stop) = self.interpret(tid, status) {
                return Some((tid, stop));
            }
        }
    }

    /// A parent that is killed inside `fork` never tells of its child, which must not wait for ever.
    fn adopt_orphan(&mut self) -> Option<(i32, Status)> {
        let (&tid, &(status, _)) =
            self.early.iter().find(|(_, (_, since))| since.elapsed() > HALT_PATIENCE * 4)?;
        self.early.remove(&tid);
        let pid = procfs::status_number(tid, "Tgid")?;
        self.threads.insert(tid, Thread { origin: Some((pid, pid != tid)), ..Thread::new(pid) });
        Some((tid, status))
    }

    fn interpret(&mut self, tid: i32, status: Status) -> Option<Stop> {
        let (known, is_child) = (self.threads.contains_key(&tid), self.child == Some(tid));
        let mut job_stopped = false;
        let stop = match status {
            Status::Exited(code) | Status::Killed(code) => {
                self.early.remove(&tid);
                self.threads.remove(&tid);
                self.end_vfork(tid);
                let signal = if status == Status::Killed(code) { code } else { 0 };
                let status = if signal != 0 { 128 + signal } else { code };
                return (known || is_child).then_some(Stop::Gone { status, signal });
            }
            Status::Signal(_) if !known && is_child => return Some(Stop::JobStopped),
            Status::Event { event: libc::PTRACE_EVENT_EXEC, .. } => {
                let former = ptrace::event_message(tid).map_or(tid, |former| former as i32);
                self.threads.remove(&former);
                self.threads.insert(tid, Thread::new(tid));
                self.end_vfork(tid);
                Stop::Exec { former }
            }
            Status::Event { event: libc::PTRACE_EVENT_EXIT, .. } if !known => {
                self.early.remove(&tid);
                return ptrace::resume(tid, Resume::Continue, 0).ok().and(None);
            }
            _ if !known => {
                self.early.insert(tid, (status, Instant::now()));
                return None;
            }
            Status::Syscall => Stop::Held,
            Status::Signal(_) => self.signal_stop(tid),
            Status::Event { event: libc::PTRACE_EVENT_STOP, signal } => {
                job_stopped = signal != libc::SIGTRAP;
                if !job_stopped {
                    thread::hide_interruption(tid);
                }
                match self.threads.get_mut(&tid)?.origin.take() {
                    Some((parent, shares_memory)) => Stop::Born { parent, shares_memory },
                    None if job_stopped => Stop::JobStopped,
                    None => Stop::Held,
                }
            }
            Status::Event { event: libc::PTRACE_EVENT_EXIT, .. } => {
                self.threads.get_mut(&tid)?.exiting = true;
                Stop::Exiting { signal: ptrace::event_message(tid).map_or(0, |status| status as i32 & 0x7f) }
            }
            Status::Event { event, .. } => {
                self.note_child(tid, event);
                Stop::Held
            }
        };
        let signal = if let Stop::Signal(info) = stop { info.signal } else { 0 };
        self.threads.get_mut(&tid)?.state = State::Held { signal, job_stopped };
        Some(stop)
    }

    fn signal_stop(&self, tid: i32) -> Stop {
        match ptrace::signal_info(tid).unwrap_or_default() {
            info if is_ours(&info) => Stop::Held,
            info if is_debug_trap(&info) && self.owns_debug_registers => Stop::DebugTrap(info),
            info => {
                // Untraced, a signal that is ignored would not have woken the thread.
                if ![libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&info.signal) {
                    thread::hide_interruption(tid);
                }
                Stop::Signal(info)
            }
        }
    }

    fn note_child(&mut self, parent: i32, event: i32) -> Option<()> {
        let child = ptrace::event_message(parent).ok()? as i32;
        let (parent_pid, pid) = (self.pid_of(parent)?, procfs::status_number(child, "Tgid")?);
        let is_vfork = event == libc::PTRACE_EVENT_VFORK;
        let shares_memory = pid == parent_pid || ptrace::share_memory(parent, child).unwrap_or(is_vfork);
        self.threads.get_mut(&parent)?.vfork_child = is_vfork.then_some(child);
        let mut thread = Thread { origin: Some((parent, shares_memory)), ..Thread::new(pid) };
        if let Some((status, _)) = self.early.remove(&child) {
            thread.state = State::Reported;
            self.reported.push_front((child, status));
        }
        self.threads.insert(child, thread);
        Some(())
    }

    /// Only a process can be a vfork child, so the scan is not paid for each thread.
    fn end_vfork(&mut self, child: i32) {
        if procfs::status_number(child, "Tgid").is_none_or(|pid| pid == child) {
            for thread in self.threads.values_mut().filter(|thread| thread.vfork_child == Some(child)) {
                thread.vfork_child = None;
            }
        }
    }

    /// Keeps the signal that stopped a held thread from reaching it.
    pub fn swallow_signal(&mut self, tid: i32) {
        if let Some(Thread { state: State::Held { signal, .. }, .. }) = self.threads.get_mut(&tid) {
            *signal = 0;
        }
    }

    pub fn release(&mut self, tid: i32) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let State::Held { signal, job_stopped } = thread.state else { return };
        let how = match thread.trace_syscalls {
            _ if job_stopped => Resume::Listen,
            true => Resume::ToSyscall,
            false => Resume::Continue,
        };
        // A failure means that it was killed, which a later wait reports.
        let _ = ptrace::resume(tid, how, signal);
        thread.state = if thread.exiting { State::Leaving } else { State::Running };
    }

    /// Lets a held thread go for good, unless a signal of tripline's is still queued for it: then
    /// it is released to take that signal, and must be detached at its next stop.
    pub fn detach(&mut self, tid: i32) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let State::Held { signal, .. } = thread.state else { return };
        let owed = |info: &SignalInfo| is_ours(info) || self.owns_debug_registers && is_debug_trap(info);
        if !thread.exiting && ptrace::pending_signals(tid).iter().any(owed) {
            let _ = ptrace::resume(tid, Resume::Continue, signal);
            thread.state = State::Running;
        } else if ptrace::resume(tid, Resume::Detach, signal).is_ok() {
            self.threads.remove(&tid);
            self.end_vfork(tid);
        } else {
            thread.state = State::Running;
        }
    }
}
