//! The guardian: a helper process, `trip-guard`, that rescues the target if tripline is killed.
//!
//! Threads are held with SIGSTOP, which a perf event or a BPF program sends and the tracer swallows. SIGTRAP
//! would be the usual choice, but it can be blocked, and kills the target if the tracer dies. SIGSTOP only
//! leaves the target stopped, and the guardian then continues it.
//!
//! Debug registers that were set through ptrace outlive their tracer, and their next hit kills the target
//! with SIGTRAP. The guardian clears them, but is too late for a hit in the moment before it has done so.
//!
//! The guardian learns of tripline's death when their pipe closes. The tracer must tell it which processes to
//! guard.

use super::Tracer;
use crate::model::Pid;
use crate::sys::{ptrace, spawn};
use crate::target::procfs::{self, Stat};
use rustc_hash::FxHashSet;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

/// How long the guardian goes on after tripline has ended. tripline's perf events can stop a thread until
/// they are released. That takes long for uprobes, and some are released only after the process has gone.
const WATCH_AFTER_END: Duration = Duration::from_secs(1);
/// The limit if tripline's process never ends, as when the library has panicked in a program that lives on.
const LONGEST_WATCH: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(10);
/// After so many looks in a row, a process that another tracer holds is continued too. A tracer that attaches
/// before the guardian looks takes tripline's SIGSTOP for job control, and keeps the process stopped.
const LOOKS_AT_A_HELD_PROCESS: u32 = 20;

/// Marks a message as being about debug registers. No pid is this large.
const DEBUG_REGISTERS: i32 = 1 << 30;
/// How long to wait for the kernel to detach tripline's tracees, which it does a moment after the pipe
/// closes.
const WAIT_FOR_RELEASE: Duration = Duration::from_secs(2);

/// tripline's handle on the guardian. Each message on the pipe is an `i32`: a pid to guard, a negated pid to
/// stop guarding, or 0 to exit.
pub struct Guardian {
    pid: Pid,
    pipe: PipeWriter,
    /// The messages that are in force, so that only changes are sent.
    guarded: FxHashSet<i32>,
}

impl Guardian {
    pub fn start() -> std::io::Result<Self> {
        let (reader, pipe) = std::io::pipe()?;
        Ok(Self { pid: Pid(spawn::fork_helper(reader, run_guardian)?), pipe, guarded: FxHashSet::default() })
    }

    /// Says whether the process is to be continued if tripline dies. A process that its own job control has
    /// stopped must not be guarded, so that it stays stopped.
    pub fn guard(&mut self, pid: Pid, guarded: bool) {
        self.tell(pid.0, guarded);
    }

    /// Says whether the process may have debug registers that were set through ptrace.
    pub fn guard_debug_registers(&mut self, pid: Pid, guarded: bool) {
        self.tell(pid.0 | DEBUG_REGISTERS, guarded);
    }

    fn tell(&mut self, message: i32, guarded: bool) {
        let changed = if guarded { self.guarded.insert(message) } else { self.guarded.remove(&message) };
        if changed {
            let _ = self.pipe.write_all(&if guarded { message } else { -message }.to_ne_bytes());
        }
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        // After a panic the targets may still be held, so the guardian must do its job.
        if !std::thread::panicking() && self.pipe.write_all(&[0; 4]).is_ok() {
            let _ = ptrace::wait(self.pid.0, true);
        }
    }
}

/// The guardian's main function.
fn run_guardian(mut pipe: PipeReader) {
    // A name without "tripline" in it survives `pkill tripline`.
    let _ = nix::sys::prctl::set_name(c"trip-guard");
    let parent = parent_id();
    let (mut guarded, mut message) = (FxHashSet::default(), [0; 4]);
    while pipe.read_exact(&mut message).is_ok() {
        match i32::from_ne_bytes(message) {
            0 => return,
            pid @ 1.. => guarded.insert(pid),
            negated => guarded.remove(&-negated),
        };
    }
    let (armed, held): (Vec<i32>, Vec<i32>) = guarded.into_iter().partition(|pid| pid & DEBUG_REGISTERS != 0);
    clear_debug_registers(armed.into_iter().map(|pid| Pid(pid & !DEBUG_REGISTERS)));
    continue_stopped(parent, held.into_iter().map(|pid| (Pid(pid), 0)).collect());
}

fn clear_debug_registers(processes: impl Iterator<Item = Pid>) {
    let start = Instant::now();
    for pid in processes {
        let is_traced = || procfs::live_thread(pid).and_then(procfs::tracer_of).is_some();
        while is_traced() && start.elapsed() < WAIT_FOR_RELEASE {
            std::thread::sleep(Duration::from_micros(100));
        }
        // Yama may forbid it, and there is nobody left to tell.
        let _ = Tracer::rescue(pid);
    }
}

/// Sends SIGCONT to each guarded process whenever it is found stopped. Each comes with the number of looks in
/// a row that found another tracer holding it.
fn continue_stopped(parent: u32, mut guarded: Vec<(Pid, u32)>) {
    let (start, mut parent_seen) = (Instant::now(), Instant::now());
    while parent_seen.elapsed() < WATCH_AFTER_END && start.elapsed() < LONGEST_WATCH {
        let is_orphan = parent_id() != parent;
        if !is_orphan {
            parent_seen = Instant::now();
        }
        guarded.retain_mut(|(pid, looks)| {
            let Some(thread) = procfs::live_thread(*pid) else { return false };
            let state = Stat::read(thread).map(|stat| stat.state).ok();
            *looks = if is_orphan && state == Some('t') { *looks + 1 } else { 0 };
            if state == Some('T') || *looks == LOOKS_AT_A_HELD_PROCESS {
                let _ = ptrace::signal_process(pid.0, libc::SIGCONT);
            }
            true
        });
        if guarded.is_empty() {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}
