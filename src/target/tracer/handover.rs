//! Detaches from one process for good, while the others stay traced, because it cannot do its work under a
//! tracer.
//!
//! The order matters, as a breakpoint that fires without a tracer would stop or kill the process. First all
//! its threads are stopped, and their last hits are reported. Then the engine is told, and removes its
//! breakpoints. Only after that are the threads detached, and whoever wanted to trace them is resumed. Each
//! poll advances a handover by at most one [`HandoverStage`].

use super::remote::stubs;
use super::tracee::TraceeState;
use super::{Tracer, registers};
use crate::arch::{self, detour};
use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace::{self, Resume};
use crate::target::event::LetGoReason;
use crate::target::{Memory, TargetEvent, ThreadControl, procfs};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

/// How long a debugger is kept waiting for a thread that does not stop, and so cannot be detached.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum HandoverStage {
    /// The last stops of the process are being reported.
    Stopping(LetGoReason),
    /// The engine has been sent [`TargetEvent::LetGo`].
    Announced,
    /// The engine has answered that event, and has removed its breakpoints.
    Disarmed,
    /// The threads have been detaching since this time.
    Detaching(Instant),
}

pub struct Handover {
    pid: Pid,
    /// The threads that wait at the entry of `ptrace` for this process to be free. One may be of the process
    /// itself.
    callers: Vec<Tid>,
    stage: HandoverStage,
}

impl Handover {
    /// Notes that the engine has answered [`TargetEvent::LetGo`] for `pid`, if that is this handover's
    /// process.
    pub fn confirm(&mut self, pid: Pid) {
        if self.pid == pid {
            self.stage = HandoverStage::Disarmed;
        }
    }
}

impl Tracer {
    /// Begins a handover of `pid`. Until that is complete, `caller` stays stopped.
    pub(super) fn hand_over(&mut self, pid: Pid, reason: LetGoReason, caller: Option<Tid>) {
        if let Some(tid) = caller {
            self.withheld.add(tid);
        }
        if let Some(handover) = self.handovers.iter_mut().find(|handover| handover.pid == pid) {
            return handover.callers.extend(caller);
        }
        for tid in self.threads_of(pid) {
            if self.hold(tid) {
                self.withheld.add(tid);
            }
        }
        let (callers, stage) = (Vec::from_iter(caller), HandoverStage::Stopping(reason));
        self.handovers.push(Handover { pid, callers, stage });
    }

    pub(super) fn advance_handovers(&mut self, events: &mut Vec<TargetEvent>) {
        for mut handover in std::mem::take(&mut self.handovers) {
            if !self.advance(&mut handover, events) {
                self.handovers.push(handover);
            }
        }
    }

    /// Takes the handover's next step, and returns whether it is complete.
    fn advance(&mut self, handover: &mut Handover, events: &mut Vec<TargetEvent>) -> bool {
        let Handover { pid, callers, stage } = handover;
        let threads = self.threads_of(*pid);
        match *stage {
            HandoverStage::Stopping(_) if self.waits.queued.iter().any(|(tid, _)| threads.contains(tid)) => {}
            // The process has ended meanwhile.
            HandoverStage::Stopping(_) if threads.is_empty() => {
                *stage = HandoverStage::Detaching(Instant::now())
            }
            HandoverStage::Stopping(reason) => {
                events.extend(threads.into_iter().map(TargetEvent::ThreadExited));
                events.push(TargetEvent::LetGo { pid: *pid, reason });
                *stage = HandoverStage::Announced;
            }
            HandoverStage::Announced => {}
            HandoverStage::Disarmed => {
                threads.into_iter().for_each(|tid| self.detach_soon(tid, callers.contains(&tid)));
                *stage = HandoverStage::Detaching(Instant::now());
            }
            HandoverStage::Detaching(since) => {
                let is_free =
                    threads.iter().all(|&tid| self.tracees.state(tid) == Some(TraceeState::Leaving));
                if is_free || since.elapsed() > PATIENCE {
                    callers.iter().for_each(|&tid| self.stop_withholding(tid));
                    return true;
                }
            }
        }
        false
    }

    /// Detaches a thread now, or at its next stop. A thread that `calls_ptrace` is held at the entry of that
    /// syscall, and must be detached right there so that it does not make the syscall traced.
    pub(super) fn detach_soon(&mut self, tid: Tid, calls_ptrace: bool) {
        let Some(tracee) = self.tracees.get_mut(tid) else { return };
        tracee.is_unwanted = true;
        match tracee.state {
            TraceeState::Held { .. } if calls_ptrace => {
                self.clear_debug_registers(tid);
                if ptrace::resume(tid.0, Resume::Detach, 0).is_ok() {
                    self.remove(tid);
                }
            }
            TraceeState::Held { .. } => self.detach(tid),
            TraceeState::Running => drop(self.interrupt(tid)),
            _ => {}
        }
    }
}

/// Sets up a thread that is at its program's first instruction to call `execve` again, with the same
/// arguments and environment. Once the thread is detached, that exec grants the privileges that the first
/// withheld.
pub fn exec_again(tid: Tid) -> Option<()> {
    let saved = registers::general_words(tid)?;
    let sp = arch::stack_pointer(&arch::registers_from_kernel(saved));
    let (reader, memory) = (Memory::of_thread(tid).ok()?, procfs::writable_memory(tid).ok()?);
    // A new program's stack holds `argc`, then `argv` with its null, and then the environment.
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
    registers::write_general_words(tid, &arch::syscall_registers(&saved, stub, libc::SYS_execve, &arguments))
        .ok()
}

/// The address of the path that was given to `execve`, which decides the name of the process. Returns `None`
/// if the path does not lead to the executable, as for a script or for a descriptor that has been closed
/// since.
fn original_path(tid: Tid, memory: &std::fs::File) -> Option<Addr> {
    let addr = procfs::auxiliary_value(&procfs::auxiliary_vector(tid), libc::AT_EXECFN)?;
    let mut bytes = vec![0; libc::PATH_MAX as usize];
    memory.read_at(&mut bytes, addr).ok()?;
    let path = crate::model::until_nul(&bytes);
    let base = if path.starts_with(b"/") { "root" } else { "cwd" };
    let named = [format!("/proc/{tid}/{base}/").as_bytes(), path].concat();
    let identity = |path: &[u8]| {
        std::fs::metadata(std::ffi::OsStr::from_bytes(path)).ok().map(|file| (file.dev(), file.ino()))
    };
    if identity(&named)? == identity(format!("/proc/{tid}/exe").as_bytes())? {
        Some(Addr::new(addr))
    } else {
        None
    }
}
