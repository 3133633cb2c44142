//! Tells a crash from a signal that the program handles and survives.

use crate::explain::TargetView;
use crate::model::{Addr, Crash, Pid, Tid};
use crate::session::Crashed;
use crate::sys::ptrace::SignalInfo;
use crate::target::procfs;
use nix::sys::signal::Signal;
use rustc_hash::{FxHashMap, FxHashSet};

const FAULTS: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP];
/// How a program is asked to end.
const REQUESTS: [i32; 5] = [libc::SIGKILL, libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGPIPE];

fn is_fault(info: SignalInfo) -> bool {
    FAULTS.contains(&info.signal) && info.code > 0
}

/// Whether it is a sign of a bug, wherever it comes.
fn is_crash_signal(signal: i32) -> bool {
    FAULTS.contains(&signal) || [libc::SIGABRT, libc::SIGSYS].contains(&signal)
}

#[derive(Default)]
pub struct Crashes {
    /// The last fault of each thread that a handler has taken, and its instruction.
    handled: FxHashMap<Tid, (SignalInfo, Addr)>,
    /// The thread of each process that got a signal last.
    last_signalled: FxHashMap<Pid, Tid>,
    reported: FxHashSet<Pid>,
}

impl Crashes {
    /// For a thread that is about to take a signal.
    pub fn at_signal(
        &mut self,
        (pid, tid): (Pid, Tid),
        info: SignalInfo,
        mut target: TargetView,
    ) -> Option<Crashed> {
        self.last_signalled.insert(pid, tid);
        if !is_crash_signal(info.signal) {
            return None;
        }
        if procfs::has_default_action(tid, info.signal) {
            return self.describe((pid, tid), Some(info), target);
        }
        if is_fault(info) {
            self.handled.insert(tid, (info, target.threads().registers(tid)?.pc_addr()));
        }
        None
    }

    /// For a thread at its end. Of signals that are no sign of a bug, only the command's own are worth a word.
    pub fn at_exit(
        &mut self,
        (pid, tid): (Pid, Tid),
        (signal, is_command): (Option<i32>, bool),
        target: TargetView,
    ) -> Option<Crashed> {
        let is_its_own = self.last_signalled.get(&pid).map_or(tid == pid.leader(), |&last| last == tid);
        let crashed = match signal {
            // A handler may end the process itself.
            None if self.handled.contains_key(&tid) => self.describe((pid, tid), None, target),
            Some(signal) if is_its_own && (is_command || is_crash_signal(signal)) => {
                self.describe((pid, tid), Some(SignalInfo { signal, ..SignalInfo::default() }), target)
            }
            _ => None,
        };
        self.handled.remove(&tid);
        crashed
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.last_signalled.remove(&pid);
        self.reported.remove(&pid);
    }

    /// The first crash of a process. Without `last`, only a fault whose handler has not returned is one.
    fn describe(
        &mut self,
        (pid, tid): (Pid, Tid),
        last: Option<SignalInfo>,
        target: TargetView,
    ) -> Option<Crashed> {
        if self.reported.contains(&pid) || last.is_some_and(|info| REQUESTS.contains(&info.signal)) {
            return None;
        }
        let mut held = target.into_stopped(tid, true);
        let frames = held.as_mut().map(|thread| thread.frames(&thread.registers()).0).unwrap_or_default();
        let unmended = self.handled.get(&tid).and_then(|&(info, pc)| {
            let frame = frames.iter().position(|it| it.step.pc == pc && !it.step.is_return)?;
            // A signal that the handler has raised comes once that has returned.
            Some((info, frame)).filter(|_| frame > 0 || last.is_some_and(|last| !is_fault(last)))
        });
        let (info, frame) = unmended.or(last.map(|info| (info, 0)))?;
        let (signal, ip) = (last.unwrap_or(info).signal, frames.get(frame).map(|it| it.step.pc));
        let crash = Crash {
            signal: Signal::try_from(signal).ok()?.as_str().into(),
            pid: pid.0,
            tid: tid.0,
            ip,
            instruction: held.as_mut().zip(ip).and_then(|(thread, ip)| thread.explain().instruction_text(ip)),
            // An address that the processor cannot even form is not passed on.
            fault_addr: (is_fault(info) && info.code != libc::SI_KERNEL).then(|| Addr::new(info.addr)),
            stack: held.map(|mut thread| thread.backtrace()),
            ..Crash::default()
        };
        self.reported.insert(pid);
        Some(Crashed { crash, signal, is_fault: is_fault(info), frame })
    }
}
