//! Gives each run of a command the random bytes that the first one got: those of `AT_RANDOM`, of
//! `getrandom`, and of reading `/dev/urandom` or `/dev/random`.
//!
//! The first run stops at every system call, and a later one only until it has had all its recorded bytes. A
//! seccomp filter would be cheaper, but cannot be removed: the filtered calls would fail once tripline has detached.

use super::{procfs, thread};
use crate::arch;
use crate::model::{Pid, Tid, until_nul};
use crate::sys::ptrace;
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// No call is reported by a seccomp filter, for the reason above.
pub const REPORTED_CALLS: &[i64] = &[];
/// Of each thread. Past this it gets fresh bytes.
const MAX_TAPE_BYTES: usize = 64 << 20;
const AT_RANDOM_BYTES: usize = 16;

/// Names a thread in the same way in every run: which start of which program it comes from, and which
/// child it and each of its ancestors since then was.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Descent {
    program: PathBuf,
    ordinals: Vec<u32>,
}

/// The random bytes that each thread has got in any run so far.
#[derive(Clone, Default)]
pub struct Tape(Arc<Mutex<FxHashMap<Descent, Vec<u8>>>>);

impl Tape {
    /// Whether `program` has asked for more than every program gets: the kernel's bytes, and a key for `malloc`.
    pub fn has_fed(&self, program: &Path) -> bool {
        let tracks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let unasked = |descent: &Descent| if descent.ordinals.len() == 1 { AT_RANDOM_BYTES + 8 } else { 0 };
        tracks.iter().any(|(descent, bytes)| descent.program == program && bytes.len() > unasked(descent))
    }
}

/// A call whose result matters.
#[derive(Clone, Copy)]
enum Call {
    Fills(u64),
    ChangesDescriptors,
}

#[derive(Default)]
struct Thread {
    pid: Option<Pid>,
    descent: Descent,
    children: u32,
    position: usize,
    call: Option<Call>,
}

/// One run's use of the tape.
pub struct Randomness {
    tape: Tape,
    /// True in the first run, which finds the tape empty.
    is_recording: bool,
    threads: FxHashMap<Tid, Thread>,
    starts: FxHashMap<PathBuf, u32>,
    /// The descriptors on which each process has a random device open.
    devices: FxHashMap<Pid, FxHashSet<u64>>,
}

fn memory_of(tid: Tid) -> Option<File> {
    File::options().read(true).write(true).open(format!("/proc/{tid}/mem")).ok()
}

fn open_devices(tid: Tid) -> FxHashSet<u64> {
    let is_random = |entry: &std::fs::DirEntry| {
        std::fs::metadata(entry.path()).is_ok_and(|file| {
            file.file_type().is_char_device() && [8, 9].map(|it| libc::makedev(1, it)).contains(&file.rdev())
        })
    };
    let entries = std::fs::read_dir(format!("/proc/{tid}/fd")).into_iter().flatten().flatten();
    entries.filter(is_random).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn names_random_device(tid: Tid, path: u64) -> bool {
    let mut name = [0; 64];
    memory_of(tid).is_some_and(|memory| memory.read_at(&mut name, path).is_ok())
        && until_nul(&name).ends_with(b"random")
}

impl Randomness {
    pub fn new(tape: Tape) -> Self {
        let (threads, starts, devices) = Default::default();
        let is_recording = tape.0.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
        Self { tape, is_recording, threads, starts, devices }
    }

    /// `pid` is at the first instruction of a program.
    pub fn program_began(&mut self, pid: Pid) {
        let (tid, program) = (pid.leader(), procfs::program(pid.leader()).unwrap_or_default());
        let start = self.starts.entry(program.clone()).or_default();
        *start += 1;
        self.threads.insert(
            tid,
            Thread {
                pid: Some(pid),
                descent: Descent { program, ordinals: vec![*start] },
                ..Thread::default()
            },
        );
        self.devices.insert(pid, open_devices(tid));
        procfs::auxiliary_value(tid, libc::AT_RANDOM).and_then(|addr| self.play(tid, addr, AT_RANDOM_BYTES));
    }

    pub fn cloned(&mut self, (parent_pid, parent): (Pid, Tid), (pid, child): (Pid, Tid)) {
        let parent = self.threads.entry(parent).or_default();
        parent.children += 1;
        let mut descent = parent.descent.clone();
        descent.ordinals.push(parent.children);
        self.threads.insert(child, Thread { pid: Some(pid), descent, ..Thread::default() });
        self.devices.insert(pid, self.devices.get(&parent_pid).cloned().unwrap_or_default());
    }

    pub fn forget(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    /// Whether the thread must stop at its next system call's entry or exit.
    /// Any thread may open the device that another one reads, so all of a process's threads are followed alike.
    pub fn follows(&self, pid: Pid, _: Tid) -> bool {
        let has_bytes_left = |thread: &Thread| {
            let tracks = self.tape.0.lock().unwrap_or_else(PoisonError::into_inner);
            tracks.get(&thread.descent).is_some_and(|track| thread.position < track.len())
        };
        self.is_recording
            || self.threads.values().filter(|thread| thread.pid == Some(pid)).any(has_bytes_left)
    }

    /// For a thread that is stopped at a system call's entry or exit.
    pub fn at_system_call(&mut self, pid: Pid, tid: Tid) {
        let (thread, devices) = (self.threads.entry(tid).or_default(), self.devices.entry(pid).or_default());
        let Some((number, [first, second, ..])) = ptrace::entered_call(tid.0) else {
            let result =
                || thread::registers(tid).map(|it| it.general[usize::from(arch::RESULT_REGISTER)] as i64);
            match thread.call.take() {
                Some(Call::Fills(addr)) => {
                    result().and_then(|len| self.play(tid, addr, len.try_into().ok()?));
                }
                Some(Call::ChangesDescriptors) => *devices = open_devices(tid),
                None => {}
            }
            return;
        };
        thread.call = match number {
            libc::SYS_getrandom => Some(Call::Fills(first)),
            libc::SYS_read | libc::SYS_pread64 => devices.contains(&first).then_some(Call::Fills(second)),
            _ if number == libc::SYS_openat || number == arch::OPEN => {
                let path = if number == libc::SYS_openat { second } else { first };
                names_random_device(tid, path).then_some(Call::ChangesDescriptors)
            }
            // Closing and duplicating name a descriptor first or second.
            _ => (devices.contains(&first) || devices.contains(&second)).then_some(Call::ChangesDescriptors),
        };
    }

    /// Puts the tape's next bytes in place of those at `addr`. Where the tape ends, it takes those.
    fn play(&mut self, tid: Tid, addr: u64, len: usize) -> Option<()> {
        let (thread, memory) = (self.threads.get_mut(&tid)?, memory_of(tid)?);
        let mut tracks = self.tape.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (track, start) = (tracks.entry(thread.descent.clone()).or_default(), thread.position);
        let (known, end) = (track.len(), (start + len).min(MAX_TAPE_BYTES));
        thread.position = end;
        if end > known {
            track.resize(end, 0);
            memory.read_exact_at(&mut track[known..], addr + (known - start) as u64).ok()?;
        }
        memory.write_all_at(&track[start..end.min(known)], addr).ok()
    }
}
