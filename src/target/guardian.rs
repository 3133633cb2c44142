//! A helper process that outlives tripline. Threads are held with SIGSTOP, so if tripline is killed
//! at the wrong moment a target stops for good. The guardian then continues it.

use super::procfs::{self, Stat};
use crate::model::Pid;
use crate::sys::{ptrace, spawn};
use rustc_hash::FxHashSet;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

/// Its events can stop a thread until tripline is gone, and closing uprobes takes long. Some are released later still.
const VIGIL_AFTER_END: Duration = Duration::from_secs(1);
/// For a tripline that has panicked inside a process that lives on.
const LONGEST_VIGIL: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(10);

/// Told of processes through a pipe: a pid to guard it, its negative to forget it, 0 to end.
pub struct Guardian {
    pid: Pid,
    pipe: PipeWriter,
    guarded: FxHashSet<Pid>,
}

impl Guardian {
    pub fn start() -> std::io::Result<Self> {
        let (reader, pipe) = std::io::pipe()?;
        Ok(Self { pid: Pid(spawn::fork_helper(reader, keep_watch)?), pipe, guarded: FxHashSet::default() })
    }

    /// A process that its own job control has stopped is not guarded, so that it stays stopped.
    pub fn guard(&mut self, pid: Pid, guarded: bool) {
        let changed = if guarded { self.guarded.insert(pid) } else { self.guarded.remove(&pid) };
        if changed {
            let _ = self.pipe.write_all(&if guarded { pid.0 } else { -pid.0 }.to_ne_bytes());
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

fn keep_watch(mut pipe: PipeReader) {
    // A name without "tripline" in it survives `pkill tripline`.
    let _ = nix::sys::prctl::set_name(c"trip-guard");
    let parent = parent_id();
    let (mut guarded, mut message) = (FxHashSet::default(), [0; 4]);
    while pipe.read_exact(&mut message).is_ok() {
        match i32::from_ne_bytes(message) {
            0 => return,
            pid @ 1.. => guarded.insert(Pid(pid)),
            negated => guarded.remove(&Pid(-negated)),
        };
    }
    let (start, mut parent_seen) = (Instant::now(), Instant::now());
    while parent_seen.elapsed() < VIGIL_AFTER_END && start.elapsed() < LONGEST_VIGIL {
        if parent_id() == parent {
            parent_seen = Instant::now();
        }
        guarded.retain(|&pid| {
            let thread = procfs::live_thread(pid);
            if thread.is_some_and(|tid| Stat::read(tid).is_ok_and(|stat| stat.state == 'T')) {
                let _ = ptrace::signal_process(pid.0, libc::SIGCONT);
            }
            thread.is_some()
        });
        if guarded.is_empty() {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}
