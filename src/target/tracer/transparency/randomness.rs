//! Gives each run of a command the random bytes that the first run got: those of `AT_RANDOM`, of `getrandom`,
//! and of reading `/dev/urandom` or `/dev/random`.
//!
//! The syscall runs as usual, and at its exit the bytes are recorded on a [`Tape`] or replaced with those on
//! it. The first run stops at every syscall, and a later one only until it has had all its recorded bytes. A
//! seccomp filter would be cheaper, but cannot be removed: the filtered syscalls would fail once tripline has
//! detached. Other sources of randomness, such as the time or `rdrand`, are not covered.

use crate::model::{Pid, Tid, until_nul};
use crate::target::{Syscall, SyscallEvent, procfs};
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The most bytes that are recorded for one thread. Past this the thread gets fresh bytes.
const MAX_TAPE_BYTES: usize = 64 << 20;
const AT_RANDOM_BYTES: usize = 16;

/// Names a thread in the same way in every run, although its ID differs.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Descent {
    /// The program that the thread, or its nearest ancestor, was started with by exec.
    program: PathBuf,
    /// Which start of that program it was, and then which child each descendant was, down to this thread.
    ordinals: Vec<u32>,
}

/// For each thread, the random bytes that it has got in any run so far. Those bytes are its *track*.
#[derive(Clone, Default)]
pub struct Tape(Arc<Mutex<FxHashMap<Descent, Vec<u8>>>>);

impl Tape {
    fn tracks(&self) -> MutexGuard<'_, FxHashMap<Descent, Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether `program` has asked for more random bytes than every program gets, which are those of
    /// `AT_RANDOM` and 8 for the key of glibc's tcache.
    pub fn has_fed(&self, program: &Path) -> bool {
        let tracks = self.tracks();
        let unasked = |descent: &Descent| if descent.ordinals.len() == 1 { AT_RANDOM_BYTES + 8 } else { 0 };
        tracks.iter().any(|(descent, bytes)| descent.program == program && bytes.len() > unasked(descent))
    }
}

/// What a syscall that is under way means for the random bytes.
#[derive(Clone, Copy)]
enum Awaited {
    /// The syscall fills the buffer at this address with random bytes.
    Fills(u64),
    /// The syscall may open, close or duplicate a random device.
    ChangesDescriptors,
}

impl Awaited {
    /// `devices` are the descriptors on which the thread has a random device open.
    fn of(tid: Tid, syscall: Syscall, devices: &FxHashSet<u64>) -> Option<Self> {
        if let Some((descriptor, buffer)) = syscall.plain_read() {
            let is_random = descriptor.is_none_or(|descriptor| devices.contains(&descriptor));
            return if is_random { Some(Self::Fills(buffer)) } else { None };
        }
        let may_concern_device = match syscall.opened_path() {
            Some(path) => names_random_device(tid, path),
            // `close` and the `dup` family name a descriptor in their first or second argument.
            None => syscall.arguments[..2].iter().any(|argument| devices.contains(argument)),
        };
        if may_concern_device { Some(Self::ChangesDescriptors) } else { None }
    }
}

/// One thread's place on its track.
#[derive(Default)]
struct TapeReader {
    pid: Option<Pid>,
    descent: Descent,
    /// How many threads and processes the thread has created.
    children: u32,
    position: usize,
    awaited: Option<Awaited>,
}

/// One run's use of the tape.
pub struct Randomness {
    tape: Tape,
    /// True in the first run, which finds the tape empty.
    is_recording: bool,
    threads: FxHashMap<Tid, TapeReader>,
    /// How often each program has been started in this run.
    starts: FxHashMap<PathBuf, u32>,
    /// The descriptors on which each process has a random device open.
    devices: FxHashMap<Pid, FxHashSet<u64>>,
}

/// The descriptors on which the thread has `/dev/random` (1:8) or `/dev/urandom` (1:9) open.
fn open_devices(tid: Tid) -> FxHashSet<u64> {
    let is_random = |entry: &std::fs::DirEntry| {
        std::fs::metadata(entry.path()).is_ok_and(|file| {
            file.file_type().is_char_device()
                && [8, 9].map(|minor| libc::makedev(1, minor)).contains(&file.rdev())
        })
    };
    let entries = std::fs::read_dir(format!("/proc/{tid}/fd")).into_iter().flatten().flatten();
    entries.filter(is_random).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Whether the path at this address ends in "random". This heuristic saves a listing of the descriptors after
/// every `open`. It misses a path of more than 64 bytes, and a link with another name.
fn names_random_device(tid: Tid, path: u64) -> bool {
    let mut name = [0; 64];
    procfs::writable_memory(tid).is_ok_and(|memory| memory.read_at(&mut name, path).is_ok())
        && until_nul(&name).ends_with(b"random")
}

impl Randomness {
    pub fn new(tape: Tape) -> Self {
        let (threads, starts, devices) = Default::default();
        let is_recording = tape.tracks().is_empty();
        Self { tape, is_recording, threads, starts, devices }
    }

    /// Says that `pid` is at the first instruction of a program, and deals with its `AT_RANDOM` bytes.
    pub fn program_began(&mut self, pid: Pid) {
        let (tid, program) = (pid.leader(), procfs::program(pid.leader()).unwrap_or_default());
        let start = self.starts.entry(program.clone()).or_default();
        *start += 1;
        let descent = Descent { program, ordinals: vec![*start] };
        self.threads.insert(tid, TapeReader { pid: Some(pid), descent, ..TapeReader::default() });
        self.devices.insert(pid, open_devices(tid));
        procfs::auxiliary_value(&procfs::auxiliary_vector(tid), libc::AT_RANDOM)
            .and_then(|addr| self.play(tid, addr, AT_RANDOM_BYTES));
    }

    pub fn cloned(&mut self, (parent_pid, parent): (Pid, Tid), (pid, child): (Pid, Tid)) {
        let parent = self.threads.entry(parent).or_default();
        parent.children += 1;
        let mut descent = parent.descent.clone();
        descent.ordinals.push(parent.children);
        self.threads.insert(child, TapeReader { pid: Some(pid), descent, ..TapeReader::default() });
        self.devices.insert(pid, self.devices.get(&parent_pid).cloned().unwrap_or_default());
    }

    pub fn forget(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    /// Whether the threads of the process must stop at their syscalls. Any thread may open the device that
    /// another one reads, so they are all followed alike.
    pub fn follows(&self, pid: Pid) -> bool {
        let has_bytes_left = |thread: &TapeReader| {
            self.tape.tracks().get(&thread.descent).is_some_and(|track| thread.position < track.len())
        };
        self.is_recording
            || self.threads.values().filter(|thread| thread.pid == Some(pid)).any(has_bytes_left)
    }

    /// Notes at a syscall's entry whether it matters, and acts on that at its exit.
    pub fn at_syscall(&mut self, pid: Pid, tid: Tid, event: SyscallEvent) {
        let (thread, devices) = (self.threads.entry(tid).or_default(), self.devices.entry(pid).or_default());
        match (event, thread.awaited.take()) {
            (SyscallEvent::Entry(syscall), _) => thread.awaited = Awaited::of(tid, syscall, devices),
            (SyscallEvent::Exit { result: len @ 0.., .. }, Some(Awaited::Fills(addr))) => {
                self.play(tid, addr, len as usize);
            }
            (_, Some(Awaited::ChangesDescriptors)) => *devices = open_devices(tid),
            _ => {}
        }
    }

    /// Replaces the `len` bytes at `addr` with the next ones of the thread's track. Where the track ends, the
    /// bytes are recorded instead.
    fn play(&mut self, tid: Tid, addr: u64, len: usize) -> Option<()> {
        let (thread, memory) = (self.threads.get_mut(&tid)?, procfs::writable_memory(tid).ok()?);
        let mut tracks = self.tape.tracks();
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
