//! Lets one process go for good while the others stay traced, because it cannot do its work under a tracer.
//!
//! The order matters, as a breakpoint that fires without a tracer would stop or kill the process. All its
//! threads are stopped, and their last hits are handed out. Then the engine is told, and takes its
//! breakpoints away. Only after that are the threads detached, and whoever wanted to trace them goes on.

use super::{State, Tracer, stubs};
use crate::arch::{self, detour};
use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, Resume};
use crate::target::inferior::LetGoReason;
use crate::target::{Memory, TargetEvent, ThreadControl, procfs, thread};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

/// How long a debugger is kept waiting for a thread that does not stop, and so cannot be detached.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Stage {
    /// The last stops of the process are being handed out.
    Stopping(LetGoReason),
    /// The engine has been sent [`TargetEvent::LetGo`].
    Announced,
    /// The engine has taken that event.
    Disarmed,
    Detaching(Instant),
}

pub struct Handover {
    pid: Pid,
    /// The threads that wait at the entry of `ptrace` for this process to be free. One may be its own.
    callers: Vec<Tid>,
    stage: Stage,
}

impl Tracer {
    /// Begins to let `pid` go. Until that is done, `caller` stays at the stop where it is.
    pub(super) fn hand_over(&mut self, pid: Pid, reason: LetGoReason, caller: Option<Tid>) {
        caller.into_iter().for_each(|tid| self.withheld.add(tid));
        if let Some(handover) = self.handovers.iter_mut().find(|handover| handover.pid == pid) {
            return handover.callers.extend(caller);
        }
        for tid in self.threads_of(pid) {
            if self.hold(tid) {
                self.withheld.add(tid);
            }
        }
        self.handovers.push(Handover {
            pid,
            callers: Vec::from_iter(caller),
            stage: Stage::Stopping(reason),
        });
    }

    /// The engine has taken [`TargetEvent::LetGo`], and will have removed the breakpoints by the next poll.
    pub fn confirm_let_go(&mut self, pid: Pid) {
        for handover in self.handovers.iter_mut().filter(|handover| handover.pid == pid) {
            handover.stage = Stage::Disarmed;
        }
    }

    pub(super) fn advance_handovers(&mut self, events: &mut Vec<TargetEvent>) {
        for mut handover in std::mem::take(&mut self.handovers) {
            if !self.advance(&mut handover, events) {
                self.handovers.push(handover);
            }
        }
    }

    /// Tells whether the handover is complete.
    fn advance(
        &mut self,
        Handover { pid, callers, stage }: &mut Handover,
        events: &mut Vec<TargetEvent>,
    ) -> bool {
        let threads = self.threads_of(*pid);
        match *stage {
            Stage::Stopping(_) if self.reported.iter().any(|(tid, _)| threads.contains(tid)) => {}
            // The process has ended meanwhile.
            Stage::Stopping(_) if threads.is_empty() => *stage = Stage::Detaching(Instant::now()),
            Stage::Stopping(reason) => {
                events.extend(threads.into_iter().map(TargetEvent::ThreadExited));
                events.push(TargetEvent::LetGo { pid: *pid, reason });
                *stage = Stage::Announced;
            }
            Stage::Announced => {}
            Stage::Disarmed => {
                threads.into_iter().for_each(|tid| self.give_up(tid, callers.contains(&tid)));
                *stage = Stage::Detaching(Instant::now());
            }
            Stage::Detaching(since) => {
                let is_free = threads.iter().all(|tid| self.threads[tid].state == State::Leaving);
                if is_free || since.elapsed() > PATIENCE {
                    callers.iter().for_each(|&tid| self.stop_withholding(tid));
                    return true;
                }
            }
        }
        false
    }

    /// Detaches a thread now, or at its next stop. One that `calls_ptrace` must not begin that call traced.
    pub(super) fn give_up(&mut self, tid: Tid, calls_ptrace: bool) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.unwanted = true;
        match thread.state {
            State::Held { .. } if calls_ptrace => {
                self.clear_debug_registers(tid);
                if ptrace::resume(tid.0, Resume::Detach, 0).is_ok() {
                    self.remove(tid);
                }
            }
            State::Held { .. } => self.detach(tid),
            State::Running => drop(self.interrupt(tid)),
            _ => {}
        }
    }

    pub(super) fn stop_withholding(&mut self, tid: Tid) {
        if self.withheld.remove(tid) {
            self.release(tid);
        }
    }

    pub(super) fn threads_of(&self, pid: Pid) -> Vec<Tid> {
        self.threads.iter().filter(|(_, thread)| thread.pid == pid).map(|(&tid, _)| tid).collect()
    }
}

/// Sets up a thread that is at its program's first instruction to call `execve` again, with the same
/// arguments and environment. Once the thread is detached, that call grants what the first has withheld.
pub fn exec_again(tid: Tid) -> Option<()> {
    let saved = thread::general_words(tid)?;
    let sp = arch::stack_pointer(&arch::registers_from_kernel(saved));
    let (reader, memory) = (Memory::of_thread(tid).ok()?, stubs::writable_memory(tid)?);
    let arguments = sp + 8;
    let environment = arguments + (reader.word(sp)? + 1) * 8;
    let path = match original_path(tid, &memory) {
        Some(addr) => addr,
        None => {
            let path = [procfs::program(tid)?.as_os_str().as_bytes(), b"\0"].concat();
            let addr = sp - path.len() as u64;
            memory.write_all_at(&path, addr.get()).ok().map(|()| addr)?
        }
    };
    let stub = stubs::install(&memory, &procfs::mappings(tid).ok()?, detour::EXEC_AGAIN)?;
    let arguments = [path, arguments, environment, path].map(Addr::get);
    let registers = arch::call_registers(&saved, stub, libc::SYS_execve, &arguments);
    ptrace::write_registers(tid.0, GENERAL_REGISTERS, &registers).ok()
}

/// The path that was given to `execve`, which decides the name of the process. It is of no use if it names a
/// script, or a descriptor that has been closed since.
fn original_path(tid: Tid, memory: &std::fs::File) -> Option<Addr> {
    let addr = procfs::auxiliary_value(tid, libc::AT_EXECFN)?;
    let mut bytes = vec![0; libc::PATH_MAX as usize];
    memory.read_at(&mut bytes, addr).ok()?;
    let path = crate::model::until_nul(&bytes);
    let base = if path.starts_with(b"/") { "root" } else { "cwd" };
    let named = [format!("/proc/{tid}/{base}/").as_bytes(), path].concat();
    let identity = |path: &[u8]| {
        std::fs::metadata(std::ffi::OsStr::from_bytes(path)).ok().map(|file| (file.dev(), file.ino()))
    };
    (identity(&named)? == identity(format!("/proc/{tid}/exe").as_bytes())?).then_some(Addr::new(addr))
}
