//! The `bpf` system call: maps, programs, links and the ring buffer.

use super::{SharedWords, new_descriptor, page_size};
use nix::errno::Errno;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

const MAP_CREATE: i32 = 0;
const PROG_LOAD: i32 = 5;
const PROG_TEST_RUN: i32 = 10;
const LINK_CREATE: i32 = 28;
const MAP_ARRAY: u32 = 2;
const MAP_PER_CPU_ARRAY: u32 = 6;
const MAP_RING: u32 = 27;
const MMAPABLE: u32 = 1 << 10;
const ATTACH_PERF_EVENT: u32 = 41;

#[derive(Clone, Copy)]
pub enum ProgramKind {
    PerfEvent = 7,
    /// Runs on demand, through [`run_program`].
    RawTracepoint = 17,
}

/// `union bpf_attr`, filled in by byte offset.
struct Request([u8; 128]);

impl Request {
    fn new(words: &[(usize, u32)], wide: &[(usize, u64)]) -> Self {
        let mut bytes = [0; 128];
        for (offset, word) in words {
            bytes[*offset..offset + 4].copy_from_slice(&word.to_ne_bytes());
        }
        for (offset, word) in wide {
            bytes[*offset..offset + 8].copy_from_slice(&word.to_ne_bytes());
        }
        Self(bytes)
    }

    /// # Safety
    /// Every address in the request must be valid for what `command` does with it.
    unsafe fn send(&mut self, command: i32) -> libc::c_long {
        // SAFETY: the buffer is as long as stated; the caller vouches for the addresses in it.
        unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) }
    }
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

fn create_map(kind: u32, value_size: usize, entries: usize, flags: u32) -> nix::Result<OwnedFd> {
    let key_size = if kind == MAP_RING { 0 } else { 4 };
    let fields = [(0, kind), (4, key_size), (8, value_size as u32), (12, entries as u32), (16, flags)];
    // SAFETY: the request holds no address, and the command returns a new descriptor.
    unsafe { new_descriptor(Request::new(&fields, &[]).send(MAP_CREATE)) }
}

/// One buffer of `size` bytes for each CPU.
pub fn per_cpu_buffer(size: usize) -> nix::Result<OwnedFd> {
    create_map(MAP_PER_CPU_ARRAY, size, 1, 0)
}

/// An array map that is read and written in place, with no system call.
pub struct SharedArray {
    pub fd: OwnedFd,
    pub words: SharedWords,
}

impl SharedArray {
    pub fn create(entry_size: usize, entries: usize) -> io::Result<Self> {
        let fd = create_map(MAP_ARRAY, entry_size, entries, MMAPABLE)?;
        let words = SharedWords::map(fd.as_fd(), 0, entry_size * entries, true)?;
        Ok(Self { fd, words })
    }
}

/// Loads a program. A refusal comes with the end of the verifier's log.
pub fn load_program(kind: ProgramKind, code: &[u64]) -> Result<OwnedFd, (Errno, String)> {
    // The helpers that read memory and stacks are open only to GPL-compatible programs.
    let licence = c"Dual MIT/GPL";
    let name = u64::from_ne_bytes(*b"tripline");
    let load = |log: &mut [u8]| {
        let log_addr = if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 };
        let words =
            [(0, kind as u32), (4, code.len() as u32), (24, (log_addr != 0).into()), (28, log.len() as u32)];
        let wide = [(8, code.as_ptr() as u64), (16, licence.as_ptr() as u64), (32, log_addr), (48, name)];
        // SAFETY: code, licence and log outlive the call and are as long as stated.
        unsafe { new_descriptor(Request::new(&words, &wide).send(PROG_LOAD)) }
    };
    load(&mut []).map_err(|errno| {
        let mut log = vec![0; 4 << 20];
        drop(load(&mut log));
        let log = String::from_utf8_lossy(&log);
        let mut reasons = log.trim_end_matches('\0').lines().filter(|line| !line.starts_with("processed "));
        (errno, reasons.next_back().unwrap_or_default().to_owned())
    })
}

/// Runs `program` at each overflow of `event` for as long as the returned link is open.
pub fn attach(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> nix::Result<OwnedFd> {
    let words = [(0, number(program)), (4, number(event)), (8, ATTACH_PERF_EVENT)];
    // SAFETY: the request holds no address, and the command returns a new descriptor.
    unsafe { new_descriptor(Request::new(&words, &[(16, cookie)]).send(LINK_CREATE)) }
}

/// Runs a raw tracepoint program once, with `arguments` as its context, and gives its result.
pub fn run_program(program: BorrowedFd, arguments: &[u64]) -> nix::Result<i32> {
    let words = [(0, number(program)), (40, size_of_val(arguments) as u32)];
    let mut request = Request::new(&words, &[(48, arguments.as_ptr() as u64)]);
    // SAFETY: the kernel only reads `arguments`, which is as long as stated.
    Errno::result(unsafe { request.send(PROG_TEST_RUN) })?;
    Ok(i32::from_ne_bytes([request.0[4], request.0[5], request.0[6], request.0[7]]))
}

pub struct RingBuffer {
    pub fd: OwnedFd,
    consumer: SharedWords,
    /// The producer's page, then the data twice over, so that no record wraps.
    producer: SharedWords,
    page: usize,
    size: usize,
}

impl RingBuffer {
    pub fn create(size: usize) -> io::Result<Self> {
        let (fd, page) = (create_map(MAP_RING, 0, size, 0)?, page_size());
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
        let position =
            Some(self.consumer.word(0).load(Ordering::Relaxed)).filter(|&position| position < end)?;
        let offset = self.page + position as usize % self.size;
        let len = loop {
            // A program that has reserved a record finishes it with interrupts off, so this is brief.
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
