//! Undoes what a hit does to SIGTRAP, where the debug registers are set through ptrace.
//!
//! Such a hit forces a SIGTRAP on its thread. If the signal is blocked or ignored, the kernel first unblocks
//! it and resets its action to the default, and keeps no record of how they were. So both must be known from
//! before. Stopping at every syscall would always tell them, but would slow every program. As a heuristic,
//! only the first syscalls of each program and thread are followed, since that is where signals are set up. A
//! handler that is installed later may not be known, and then cannot be restored.

use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace::{self, SignalInfo};
use crate::target::{Memory, Remote, StopReason, SyscallEvent, procfs};
use rustc_hash::FxHashMap;

const TRAP_BIT: u64 = 1 << (libc::SIGTRAP - 1);
/// How many syscalls of a new program are followed.
const SYSCALLS_OF_PROGRAM: u32 = 200;
/// How many syscalls of a new thread are followed. As many are followed after each repair, since a thread
/// that has blocked the signal for a while is likely to unblock it soon.
const SYSCALLS_OF_THREAD: u32 = 16;

/// The kernel's `struct sigaction`: the handler, the flags, the restorer and the mask.
#[derive(Clone, Copy)]
pub struct SignalAction([u64; 4]);

const IGNORE: SignalAction = SignalAction([libc::SIG_IGN as u64, 0, 0, 0]);

/// What is known of one thread's dealings with SIGTRAP.
#[derive(Default)]
struct TrapHistory {
    /// The signal mask at the latest stop that was not a trap.
    mask: u64,
    syscalls_to_follow: u32,
    /// The action that the thread's present syscall sets.
    new_action: Option<SignalAction>,
    /// The thread has been given a signal, whose handler may run with SIGTRAP blocked.
    may_be_in_handler: bool,
    /// The thread's present stop is for a trap, and has not been repaired yet.
    has_trapped: bool,
}

#[derive(Default)]
pub struct TrapSignal {
    threads: FxHashMap<Tid, TrapHistory>,
    /// The processes that are known to handle or ignore SIGTRAP.
    actions: FxHashMap<Pid, SignalAction>,
}

impl SignalAction {
    fn read(tid: Tid, addr: u64) -> Option<Self> {
        let memory = Memory::of_thread(tid).ok()?;
        let word = |index: u64| memory.word(Addr::new(addr).wrapping_add(index * 8));
        Some(Self([word(0)?, word(1)?, word(2)?, word(3)?]))
    }

    fn ignores(self) -> bool {
        self.0[0] == IGNORE.0[0]
    }

    /// Makes this the action of SIGTRAP in the remote thread's process.
    pub fn install(self, remote: &mut Remote) -> std::io::Result<()> {
        remote.with_scratch_page(|remote, page| {
            remote.write(page, object::bytes_of_slice(&self.0))?;
            Ok(remote.syscall(libc::SYS_rt_sigaction, &[libc::SIGTRAP as u64, page.get(), 0, 8]).map(drop)?)
        })
    }
}

impl TrapSignal {
    /// Says that the process is at the first instruction of a program, or has just been attached to.
    pub fn process_began(&mut self, pid: Pid, is_at_exec: bool) {
        let tid = pid.leader();
        if procfs::status_mask(tid, "SigIgn").is_some_and(|ignored| ignored & TRAP_BIT != 0) {
            self.actions.insert(pid, IGNORE);
        }
        if is_at_exec {
            let mask = ptrace::signal_mask(tid.0).unwrap_or(0);
            let history = TrapHistory { mask, syscalls_to_follow: SYSCALLS_OF_PROGRAM, ..Default::default() };
            self.threads.insert(tid, history);
        }
    }

    pub fn cloned(&mut self, parent_pid: Pid, (pid, child): (Pid, Tid)) {
        self.actions.extend(self.actions.get(&parent_pid).map(|&action| (pid, action)));
        self.threads
            .insert(child, TrapHistory { syscalls_to_follow: SYSCALLS_OF_THREAD, ..TrapHistory::default() });
    }

    /// Whether the thread must stop at its syscalls.
    pub fn follows(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.syscalls_to_follow > 0)
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.actions.remove(&pid);
    }

    /// Learns the thread's mask at a stop, and the process's action at a successful `sigaction`.
    pub fn note_stop(&mut self, (pid, tid): (Pid, Tid), reason: StopReason, event: Option<SyscallEvent>) {
        let thread = self.threads.entry(tid).or_default();
        match (reason, event) {
            (StopReason::DebugTrap(_) | StopReason::Stepped, _) => return thread.has_trapped = true,
            (StopReason::Signal(_), _) => thread.may_be_in_handler = true,
            (_, Some(SyscallEvent::Entry(syscall))) => {
                let [signal, action, ..] = syscall.arguments;
                if syscall.is(libc::SYS_rt_sigaction) && signal as i32 == libc::SIGTRAP && action != 0 {
                    thread.new_action = SignalAction::read(tid, action);
                }
                return;
            }
            (_, Some(SyscallEvent::Exit { result, .. })) => {
                thread.syscalls_to_follow = thread.syscalls_to_follow.saturating_sub(1);
                match thread.new_action.take() {
                    Some(SignalAction([0, ..])) if result == 0 => drop(self.actions.remove(&pid)),
                    Some(action) if result == 0 => drop(self.actions.insert(pid, action)),
                    _ => {}
                }
            }
            _ => {}
        }
        // A stop can come between a trap and its signal, and then finds the signal unblocked already.
        let mask = ptrace::signal_mask(tid.0).unwrap_or(thread.mask);
        let is_trapping =
            || ptrace::pending_signals(tid.0, ptrace::Queue::Thread).iter().any(SignalInfo::is_debug_trap);
        if thread.mask & !mask & TRAP_BIT == 0 || !is_trapping() {
            thread.mask = mask;
        }
    }

    /// Whether a SIGTRAP that some process has sent would be ignored, had no hit reset the action.
    pub fn is_ignored(&self, pid: Pid, tid: Tid) -> bool {
        self.actions.get(&pid).is_some_and(|action| action.ignores())
            && procfs::has_default_action(tid, libc::SIGTRAP)
    }

    /// If the thread has stopped for a trap that unblocked SIGTRAP, blocks it again. Returns the action that
    /// the trap has reset, which the caller must install. `is_alone` tells whether the process has one
    /// thread.
    pub fn repair(
        &mut self,
        (pid, tid): (Pid, Tid),
        is_alone: impl FnOnce() -> bool,
    ) -> Option<SignalAction> {
        let thread = self.threads.get_mut(&tid).filter(|thread| thread.has_trapped)?;
        thread.has_trapped = false;
        // A mask that differs in other signals too has been set anew since it was last seen.
        let was_blocked =
            thread.mask & TRAP_BIT != 0 && ptrace::signal_mask(tid.0) == Ok(thread.mask & !TRAP_BIT);
        let lost_action = self.actions.get(&pid).copied().filter(|action| {
            (was_blocked || thread.may_be_in_handler || action.ignores())
                && procfs::has_default_action(tid, libc::SIGTRAP)
        });
        thread.may_be_in_handler &= lost_action.is_some();
        // Only a trap with the signal blocked resets a handler.
        if was_blocked || lost_action.is_some_and(|action| !action.ignores()) {
            thread.syscalls_to_follow = thread.syscalls_to_follow.max(SYSCALLS_OF_THREAD);
            // A failure means that the thread was killed, which a later wait reports.
            let _ =
                ptrace::signal_mask(tid.0).and_then(|mask| ptrace::set_signal_mask(tid.0, mask | TRAP_BIT));
        }
        // Ignoring a signal discards it wherever it is pending, and another thread's hit would be lost with
        // it.
        lost_action.filter(|action| !action.ignores() || is_alone())
    }
}
