//! Wraps the `bpf` syscall: maps, programs, links and the ring buffer.
//!
//! Each command has a struct here for its member of `union bpf_attr` in `linux/bpf.h`, with the kernel's
//! field names. A struct stops after the last field that tripline uses, and the kernel takes the rest as
//! zero. Closing the descriptor of a link detaches its program. Callers assemble the programs and parse the
//! records.

use super::{SharedWords, new_descriptor, page_size};
use nix::errno::Errno;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

// The values of `enum bpf_cmd`.
const MAP_CREATE: i32 = 0;
const PROG_LOAD: i32 = 5;
const PROG_TEST_RUN: i32 = 10;
const LINK_CREATE: i32 = 28;
// The values of `enum bpf_map_type`.
const MAP_HASH: u32 = 1;
const MAP_ARRAY: u32 = 2;
const MAP_PER_CPU_ARRAY: u32 = 6;
const MAP_RING: u32 = 27;
/// The map flag `BPF_F_MMAPABLE`.
const MMAPABLE: u32 = 1 << 10;
// `BPF_PERF_EVENT` and `BPF_TRACE_UPROBE_MULTI` of `enum bpf_attach_type`.
const ATTACH_PERF_EVENT: u32 = 41;
const ATTACH_UPROBE: u32 = 48;

/// What a program will be attached to.
#[derive(Clone, Copy)]
pub enum ProgramKind {
    /// A perf event such as a hardware breakpoint, through [`attach`].
    PerfEvent,
    /// A kprobe or a uprobe that was opened as a perf event, through [`attach`].
    Kprobe,
    /// A uprobe without a perf event, through [`link_uprobe`].
    Uprobe,
    /// Nothing. The program runs on demand, through [`run_program`].
    RawTracepoint,
}

impl ProgramKind {
    /// The program's `bpf_prog_type`, and its expected attach type where the kernel must know that.
    fn numbers(self) -> (u32, u32) {
        match self {
            Self::PerfEvent => (7, 0),
            Self::Kprobe => (2, 0),
            Self::Uprobe => (2, ATTACH_UPROBE),
            Self::RawTracepoint => (17, 0),
        }
    }
}

/// Makes the `bpf` syscall.
///
/// # Safety
/// `T` must be the struct for `command`, with no implicit padding, which the kernel would read. Every address
/// in `request` must be valid for what the command does with it.
unsafe fn bpf<T>(command: i32, request: &mut T) -> libc::c_long {
    // SAFETY: the request is as long as stated, and the caller vouches for its contents.
    unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(request), size_of::<T>()) }
}

#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
}

#[derive(Default)]
#[repr(C)]
struct ProgLoad {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log_buf: u64,
    kern_version: u32,
    prog_flags: u32,
    prog_name: [u8; 16],
    prog_ifindex: u32,
    expected_attach_type: u32,
}

/// The kernel writes its results to this struct whatever its stated size, so every field for a result is
/// included.
#[derive(Default)]
#[repr(C)]
struct ProgTestRun {
    prog_fd: u32,
    retval: u32,
    data_size_in: u32,
    data_size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat: u32,
    duration: u32,
    ctx_size_in: u32,
    ctx_size_out: u32,
    ctx_in: u64,
}

#[repr(C)]
struct LinkCreate {
    prog_fd: u32,
    target_fd: u32,
    attach_type: u32,
    flags: u32,
    bpf_cookie: u64,
}

#[derive(Default)]
#[repr(C)]
struct UprobeLinkCreate {
    prog_fd: u32,
    target_fd: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    ref_ctr_offsets: u64,
    cookies: u64,
    cnt: u32,
    uprobe_flags: u32,
    pid: i32,
    unused: u32,
}

// Each size is the sum of the fields' sizes, which shows that no struct has implicit padding.
const _: () = {
    assert!(size_of::<MapCreate>() == 20);
    assert!(size_of::<ProgLoad>() == 72);
    assert!(size_of::<ProgTestRun>() == 56);
    assert!(size_of::<LinkCreate>() == 24);
    assert!(size_of::<UprobeLinkCreate>() == 64);
};

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

/// Creates a map whose keys and values have these sizes in bytes.
fn create_map(
    kind: u32,
    [key_size, value_size]: [usize; 2],
    entries: usize,
    flags: u32,
) -> nix::Result<OwnedFd> {
    let mut request = MapCreate {
        map_type: kind,
        key_size: key_size as u32,
        value_size: value_size as u32,
        max_entries: entries as u32,
        map_flags: flags,
    };
    // SAFETY: the request holds no address, and the command returns a new descriptor.
    unsafe { new_descriptor(bpf(MAP_CREATE, &mut request)) }
}

/// Creates a map with one buffer of `size` bytes for each CPU.
pub fn per_cpu_buffer(size: usize) -> nix::Result<OwnedFd> {
    create_map(MAP_PER_CPU_ARRAY, [4, size], 1, 0)
}

/// Creates a hash map that only programs use. The kernel allocates all its memory at once.
pub fn hash_table(key_size: usize, value_size: usize, entries: usize) -> nix::Result<OwnedFd> {
    create_map(MAP_HASH, [key_size, value_size], entries, 0)
}

/// An array map that tripline reads and writes through a mapping, with no syscall.
pub struct SharedArray {
    pub fd: OwnedFd,
    pub words: SharedWords,
}

impl SharedArray {
    pub fn create(entry_size: usize, entries: usize) -> io::Result<Self> {
        let fd = create_map(MAP_ARRAY, [4, entry_size], entries, MMAPABLE)?;
        let words = SharedWords::map(fd.as_fd(), 0, entry_size * entries, true)?;
        Ok(Self { fd, words })
    }
}

/// Loads a program. If the kernel refuses it, the error has the last line of the verifier's log.
pub fn load_program(kind: ProgramKind, code: &[u64]) -> Result<OwnedFd, (Errno, String)> {
    // The helpers that read memory and stacks are open only to GPL-compatible programs.
    let licence = c"Dual MIT/GPL";
    let load = |log: &mut [u8]| {
        let mut request = ProgLoad {
            prog_type: kind.numbers().0,
            expected_attach_type: kind.numbers().1,
            insn_cnt: code.len() as u32,
            insns: code.as_ptr() as u64,
            license: licence.as_ptr() as u64,
            log_level: (!log.is_empty()).into(),
            log_size: log.len() as u32,
            log_buf: if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
            prog_name: *b"tripline\0\0\0\0\0\0\0\0",
            ..ProgLoad::default()
        };
        // SAFETY: code, licence and log outlive the syscall and are as long as stated.
        unsafe { new_descriptor(bpf(PROG_LOAD, &mut request)) }
    };
    // Logging slows the verifier, so only a program that was refused is loaded again with a log.
    load(&mut []).map_err(|errno| {
        let mut log = vec![0; 4 << 20];
        drop(load(&mut log));
        let log = String::from_utf8_lossy(&log);
        let mut reasons = log.trim_end_matches('\0').lines().filter(|line| !line.starts_with("processed "));
        (errno, reasons.next_back().unwrap_or_default().to_owned())
    })
}

/// Runs `program` at each overflow of `event` for as long as the returned link is open. The program can read
/// `cookie` with `bpf_get_attach_cookie`.
pub fn attach(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> nix::Result<OwnedFd> {
    let mut request = LinkCreate {
        prog_fd: number(program),
        target_fd: number(event),
        attach_type: ATTACH_PERF_EVENT,
        flags: 0,
        bpf_cookie: cookie,
    };
    // SAFETY: the request holds no address, and the command returns a new descriptor.
    unsafe { new_descriptor(bpf(LINK_CREATE, &mut request)) }
}

/// Runs `program` whenever the process `pid` reaches `offset` in the file `path`, for as long as the
/// returned link is open.
pub fn link_uprobe(program: BorrowedFd, path: &CStr, offset: u64, pid: i32) -> nix::Result<OwnedFd> {
    let mut request = UprobeLinkCreate {
        prog_fd: number(program),
        attach_type: ATTACH_UPROBE,
        path: path.as_ptr() as u64,
        offsets: std::ptr::from_ref(&offset) as u64,
        cnt: 1,
        pid,
        ..UprobeLinkCreate::default()
    };
    // SAFETY: the path and the one offset outlive the syscall, which returns a new descriptor.
    unsafe { new_descriptor(bpf(LINK_CREATE, &mut request)) }
}

/// Runs a raw tracepoint program once, with `arguments` as its context, and gives its result.
pub fn run_program(program: BorrowedFd, arguments: &[u64]) -> nix::Result<i32> {
    let mut request = ProgTestRun {
        prog_fd: number(program),
        ctx_size_in: size_of_val(arguments) as u32,
        ctx_in: arguments.as_ptr() as u64,
        ..ProgTestRun::default()
    };
    // SAFETY: the kernel only reads `arguments`, which is as long as stated.
    Errno::result(unsafe { bpf(PROG_TEST_RUN, &mut request) })?;
    Ok(request.retval as i32)
}

/// A `BPF_MAP_TYPE_RINGBUF`, to which programs on all CPUs write and from which tripline reads.
pub struct RingBuffer {
    pub fd: OwnedFd,
    /// The page whose first word is the consumer's position.
    consumer: SharedWords,
    /// The page with the producer's position, followed by the data mapped twice, so that no record wraps.
    producer: SharedWords,
    page: usize,
    size: usize,
}

impl RingBuffer {
    /// `size` must be a power of two, and at least one page.
    pub fn create(size: usize) -> io::Result<Self> {
        let (fd, page) = (create_map(MAP_RING, [0, 0], size, 0)?, page_size());
        let consumer = SharedWords::map(fd.as_fd(), 0, page, true)?;
        let producer = SharedWords::map(fd.as_fd(), page, page + 2 * size, false)?;
        Ok(Self { fd, consumer, producer, page, size })
    }

    /// The position just past the newest record.
    pub fn end(&self) -> u64 {
        self.producer.word(0).load(Ordering::Acquire)
    }

    /// Takes the oldest record before `end` out of the ring and hands it to `read`.
    pub fn take<T>(&mut self, end: u64, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        const BUSY: u32 = 1 << 31;
        let position = self.consumer.word(0).load(Ordering::Relaxed);
        if position >= end {
            return None;
        }
        let offset = self.page + position as usize % self.size;
        let len = loop {
            // A program that has reserved a record finishes it without sleeping, so this is brief.
            match self.producer.word(offset / 8).load(Ordering::Acquire) as u32 {
                header if header & BUSY != 0 => std::hint::spin_loop(),
                header => break header as usize & 0x3fff_ffff,
            }
        };
        // SAFETY: a finished record holds still until the consumer position passes it.
        let result = read(unsafe { self.producer.bytes(offset + 8, len) });
        self.consumer.word(0).store(position + 8 + len.next_multiple_of(8) as u64, Ordering::Release);
        Some(result)
    }
}
