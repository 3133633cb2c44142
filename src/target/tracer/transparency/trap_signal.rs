//! Undoes what a hit does to SIGTRAP, where ptrace sets the debug registers.
//!
//! Such a hit forces a SIGTRAP on its thread. If the signal is blocked or ignored, the kernel first unblocks
//! it and resets its action to the default, and keeps no record of how they were. So both must be known from
//! before. Stopping at every system call would tell them always, and slow every program. As a heuristic, only
//! the first calls of each program and thread are followed, since that is where signals are set up.

use super::Tracer;
use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace::{self, SyscallStop};
use crate::target::{Memory, Remote, StopReason, procfs};
use rustc_hash::FxHashMap;

const TRAP_BIT: u64 = 1 << (libc::SIGTRAP - 1);
const CALLS_OF_PROGRAM: u32 = 200;
/// Also after each repair, since a thread that has blocked the signal for a while is about to unblock it.
const CALLS_OF_THREAD: u32 = 16;

/// The kernel's `struct sigaction`: the handler, the flags, the restorer and the mask.
type Action = [u64; 4];
const IGNORE: Action = [libc::SIG_IGN as u64, 0, 0, 0];

#[derive(Default)]
struct Thread {
    /// The signal mask at the latest stop that was not a trap.
    mask: u64,
    calls_to_follow: u32,
    /// The action that the thread's present system call sets.
    new_action: Option<Action>,
    /// The thread has been given a signal, whose handler may run with SIGTRAP blocked.
    may_be_in_handler: bool,
    has_trapped: bool,
}

#[derive(Default)]
pub struct TrapSignal {
    threads: FxHashMap<Tid, Thread>,
    /// The processes that are known to handle or ignore SIGTRAP.
    actions: FxHashMap<Pid, Action>,
}

fn is_ignoring(action: &Action) -> bool {
    action[0] == IGNORE[0]
}

fn read_action(tid: Tid, addr: u64) -> Option<Action> {
    let memory = Memory::of_thread(tid).ok()?;
    let word = |index: u64| memory.word(Addr::new(addr).wrapping_add(index * 8));
    Some([word(0)?, word(1)?, word(2)?, word(3)?])
}

fn set_action(remote: &mut Remote, action: &Action) -> std::io::Result<()> {
    let (len, protection) = (size_of::<Action>() as u64, (libc::PROT_READ | libc::PROT_WRITE) as u64);
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    let page = remote.call(libc::SYS_mmap, &[0, len, protection, flags, u64::MAX, 0])?;
    remote.write(Addr::new(page), object::bytes_of_slice(action))?;
    remote.call(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, page, 0, 8])?;
    remote.call(libc::SYS_munmap, &[page, len])?;
    Ok(())
}

impl TrapSignal {
    /// The process is stopped at the first instruction of a program, or has just been attached to.
    pub fn process_began(&mut self, pid: Pid, is_at_exec: bool) {
        let tid = pid.leader();
        let ignored = procfs::status(tid, "SigIgn").and_then(|set| u64::from_str_radix(&set, 16).ok());
        self.actions.extend(ignored.is_some_and(|set| set & TRAP_BIT != 0).then_some((pid, IGNORE)));
        if is_at_exec {
            let mask = ptrace::signal_mask(tid.0).unwrap_or(0);
            self.threads.insert(tid, Thread { mask, calls_to_follow: CALLS_OF_PROGRAM, ..Thread::default() });
        }
    }

    pub fn cloned(&mut self, parent_pid: Pid, (pid, child): (Pid, Tid)) {
        self.actions.extend(self.actions.get(&parent_pid).map(|&action| (pid, action)));
        self.threads.insert(child, Thread { calls_to_follow: CALLS_OF_THREAD, ..Thread::default() });
    }

    /// Whether the thread must stop at its system calls.
    pub fn follows(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.calls_to_follow > 0)
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.actions.remove(&pid);
    }

    pub fn note_stop(&mut self, (pid, tid): (Pid, Tid), reason: StopReason, stop: Option<SyscallStop>) {
        let thread = self.threads.entry(tid).or_default();
        match (reason, stop) {
            (StopReason::DebugTrap(_) | StopReason::Stepped, _) => return thread.has_trapped = true,
            (StopReason::Signal(_), _) => thread.may_be_in_handler = true,
            (_, Some(SyscallStop::Entry { number, arguments: [signal, action, ..], is_native })) => {
                if is_native
                    && number == libc::SYS_rt_sigaction
                    && signal as i32 == libc::SIGTRAP
                    && action != 0
                {
                    thread.new_action = read_action(tid, action);
                }
                return;
            }
            (_, Some(SyscallStop::Exit { result })) => {
                thread.calls_to_follow = thread.calls_to_follow.saturating_sub(1);
                match thread.new_action.take() {
                    Some([0, ..]) if result == 0 => drop(self.actions.remove(&pid)),
                    Some(action) if result == 0 => drop(self.actions.insert(pid, action)),
                    _ => {}
                }
            }
            _ => {}
        }
        // A stop can come between a trap and its signal, and then finds the signal unblocked already.
        let mask = ptrace::signal_mask(tid.0).unwrap_or(thread.mask);
        let is_trapping =
            || ptrace::pending_signals(tid.0, ptrace::Queue::Thread).iter().any(super::is_debug_trap);
        if thread.mask & !mask & TRAP_BIT == 0 || !is_trapping() {
            thread.mask = mask;
        }
    }

    /// Whether a SIGTRAP that some process has sent would be ignored, had no hit reset the action.
    pub fn is_ignored(&self, pid: Pid, tid: Tid) -> bool {
        self.actions.get(&pid).is_some_and(is_ignoring) && procfs::has_default_action(tid, libc::SIGTRAP)
    }
}

impl Tracer {
    /// Restores the mask and the action of SIGTRAP, if the thread's stop was for a trap that changed them.
    pub(super) fn repair_trap_signal(&mut self, tid: Tid) {
        let (Some(thread), Some(pid)) =
            (self.trap_signal.threads.get_mut(&tid), self.threads.get(&tid).map(|thread| thread.pid))
        else {
            return;
        };
        if !std::mem::take(&mut thread.has_trapped) {
            return;
        }
        // A mask that differs in other signals too has been set anew since it was last seen.
        let was_blocked =
            thread.mask & TRAP_BIT != 0 && ptrace::signal_mask(tid.0) == Ok(thread.mask & !TRAP_BIT);
        let lost_action = self.trap_signal.actions.get(&pid).copied().filter(|action| {
            (was_blocked || thread.may_be_in_handler || is_ignoring(action))
                && procfs::has_default_action(tid, libc::SIGTRAP)
        });
        thread.may_be_in_handler &= lost_action.is_some();
        // Only a trap with the signal blocked resets a handler.
        if was_blocked || lost_action.is_some_and(|action| !is_ignoring(&action)) {
            thread.calls_to_follow = thread.calls_to_follow.max(CALLS_OF_THREAD);
            // A failure means that the thread was killed, which a later wait reports.
            let _ =
                ptrace::signal_mask(tid.0).and_then(|mask| ptrace::set_signal_mask(tid.0, mask | TRAP_BIT));
        }
        // Ignoring a signal discards it wherever it is pending, and another thread's hit would be lost with it.
        let is_alone = self.processes.get(&pid) == Some(&1);
        if let Some(action) = lost_action.filter(|action| is_alone || !is_ignoring(action))
            && let Err(error) = self.remotely(&[tid], |remote, _| set_action(remote, &action))
        {
            log::debug!("the action of SIGTRAP in process {pid} cannot be restored: {error}");
        }
    }
}
