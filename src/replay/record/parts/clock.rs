//! The clock of a recorded program, which must be cheap to read and must reach the recording.
//!
//! The kernel's vDSO reads the cycle counter and a page that the kernel keeps changing, so the program gets a
//! stand-in: a small ELF image with the functions of `sys::clock_code`. Normally those make the real syscall, which
//! is recorded like any other, and the time is exact.
//!
//! A thread that asks dozens of times in a row, with almost nothing in between, gets a *grant*: a table of the
//! present times, and a number of calls that may be answered from it. The number is kept so small that it is used up
//! within about 60 microseconds. If the thread stops asking in the middle of one, the recorder's next tick revokes it,
//! so a reading is never more than a millisecond old, and never runs backwards. The recording holds the table and the
//! number of calls that were answered, as a plain write to the data page.

use super::thread::RecordedSpace;
use crate::arch;
use crate::arch::replay::{CLOCK_SYMBOLS, CLOCK_VERSION};
use crate::model::{Addr, AddrRange};
use crate::replay::format::RecordedEvent;
use crate::replay::memory::ProcessMemory;
use crate::sys::clock_code;
use nix::time::{ClockId, clock_gettime};
use object::{bytes_of_slice, elf};
use std::time::Duration;

/// Where the code lies in the image.
pub const CODE_OFFSET: u64 = 0x400;
/// The length of the image's mapping, and of the data that follows it. It is whole pages on every processor.
pub const PART_LEN: u64 = CODE_OFFSET + clock_code::DATA;
/// Where in the data there is room for an argument of an injected syscall.
const SCRATCH_OFFSET: u64 = 0x800;
/// A thread that comes back to the clock sooner than this is asking densely.
const DENSE: Duration = Duration::from_micros(60);
const DENSE_CALLS_BEFORE_GRANT: u32 = 32;
const MAX_CALLS: u64 = 1024;

impl RecordedSpace {
    pub fn clock_data(&self) -> AddrRange {
        AddrRange { addr: self.stub.addr + PART_LEN, len: PART_LEN }
    }

    pub fn scratch(&self) -> Addr {
        self.clock_data().addr + SCRATCH_OFFSET
    }
}

/// The stand-in for the vDSO: an ELF header, a load and a dynamic segment, and a table of symbols. They
/// have the version that the kernel gives its own, because Go needs a table of versions.
pub fn image() -> Vec<u8> {
    const DYNAMIC: u64 = 0xc0;
    const HASH: u64 = 0x160;
    const SYMBOLS: u64 = 0x180;
    const SYMBOL_VERSIONS: u64 = 0x1e0;
    const STRINGS: u64 = 0x200;
    const VERSIONS: u64 = 0x300;
    const GLOBAL_FUNCTION_IN_A_SECTION: u64 = 0x1_0012 << 32;
    let (mut strings, mut symbols) = (b"\0linux-vdso.so.1\0".to_vec(), vec![0; 3]);
    for (name, entry) in CLOCK_SYMBOLS.iter().zip(clock_code::ENTRIES) {
        symbols.extend([strings.len() as u64 | GLOBAL_FUNCTION_IN_A_SECTION, CODE_OFFSET + entry, 128]);
        strings.extend(name.bytes().chain([0]));
    }
    // There is one bucket, whose chain goes through all the symbols from the last.
    let count = CLOCK_SYMBOLS.len() as u32;
    let hash: Vec<u32> = [1, count + 1, count, 0].into_iter().chain(0..count).collect();
    // A definition has its format and flags, its index and count of names, a hash, and the offsets of its name and of
    // the next. The name follows, as an offset among the strings. The first definition is that of the file itself.
    #[rustfmt::skip]
    let versions: [u32; 14] = [
        1 | 1 << 16, 1 | 1 << 16, elf::hash(b"linux-vdso.so.1"), 20, 28, 1, 0,
        1, 2 | 1 << 16, elf::hash(CLOCK_VERSION.as_bytes()), 20, 0, strings.len() as u32, 0,
    ];
    strings.extend(CLOCK_VERSION.bytes().chain([0]));
    let tags = [
        elf::DT_SONAME,
        elf::DT_HASH,
        elf::DT_SYMTAB,
        elf::DT_SYMENT,
        elf::DT_STRTAB,
        elf::DT_STRSZ,
        elf::DT_VERSYM,
        elf::DT_VERDEF,
        elf::DT_VERDEFNUM,
    ];
    let values = [1, HASH, SYMBOLS, 24, STRINGS, strings.len() as u64, SYMBOL_VERSIONS, VERSIONS, 2];
    let dynamic: Vec<u64> =
        tags.into_iter().zip(values).flat_map(|(tag, value)| [tag.0 as u64, value]).collect();
    #[rustfmt::skip]
    let headers = [
        // The identification; ET_DYN, the machine and the version; the entry; the offsets of the two tables.
        0x0001_0102_464c_457f, 0, 3 | u64::from(arch::ELF_MACHINE) << 16 | 1 << 32, 0, 64, 0,
        // The flags, the header's size and a program header's; two program headers, and a section header's size.
        64 << 32 | 56 << 48, 2 | 64 << 16,
        // Each program header: type and flags, offset, two addresses, two sizes, and alignment.
        1 | 5 << 32, 0, 0, 0, 0x1000, 0x1000, 0x1000,
        2 | 4 << 32, DYNAMIC, DYNAMIC, DYNAMIC, HASH - DYNAMIC, HASH - DYNAMIC, 8,
    ];
    let mut image = Vec::new();
    for (offset, part) in [
        (0, bytes_of_slice::<u64>(&headers)),
        (DYNAMIC, bytes_of_slice(&dynamic)),
        (HASH, bytes_of_slice(&hash)),
        (SYMBOLS, bytes_of_slice(&symbols)),
        (SYMBOL_VERSIONS, bytes_of_slice::<u16>(&[0, 2, 2, 2])),
        (STRINGS, &strings),
        (VERSIONS, bytes_of_slice(&versions)),
        (CODE_OFFSET, clock_code::code()),
    ] {
        image.resize(offset as usize, 0);
        image.extend(part);
    }
    image
}

/// How densely one thread asks for the time.
#[derive(Default)]
pub struct ClockPace {
    dense_calls: u32,
    /// The size of the thread's next grant.
    calls: u64,
}

impl ClockPace {
    /// Takes in a syscall that the thread has made after running for `ran`.
    pub fn note_syscall(&mut self, is_for_clock: bool, ran: Duration) {
        if is_for_clock && ran < DENSE {
            self.dense_calls = self.dense_calls.saturating_add(1);
            if self.dense_calls >= DENSE_CALLS_BEFORE_GRANT && ran < DENSE / 2 {
                self.calls = (2 * self.calls).clamp(1, MAX_CALLS);
            }
        } else if is_for_clock && self.calls > 1 && ran < 4 * DENSE {
            self.calls /= 2;
        } else {
            *self = Self::default();
        }
    }

    /// Writes a grant for a thread that is about to return from its syscall, if it asks densely enough.
    pub fn grant(&self, space: &RecordedSpace) -> Option<ClockGrant> {
        if self.calls == 0 || !space.has_own_clocks {
            return None;
        }
        let mut words = vec![0, self.calls];
        for id in 0..8 {
            let is_coarse = [libc::CLOCK_REALTIME_COARSE, libc::CLOCK_MONOTONIC_COARSE].contains(&id);
            let is_cpu_time = [libc::CLOCK_PROCESS_CPUTIME_ID, libc::CLOCK_THREAD_CPUTIME_ID].contains(&id);
            let time = if is_cpu_time { None } else { clock_gettime(ClockId::from_raw(id)).ok() };
            // Each call adds a nanosecond, which is less than it takes, and must not carry into the seconds.
            words.extend(match time {
                Some(time) if time.tv_nsec() as u64 + MAX_CALLS < 1_000_000_000 => {
                    [time.tv_sec() as u64, time.tv_nsec() as u64, (!is_coarse).into(), 1]
                }
                _ => [0; 4],
            });
        }
        let data = space.clock_data().addr;
        space.memory.write(data, bytes_of_slice(&words)).ok()?;
        Some(ClockGrant { memory: space.memory.clone(), data, words })
    }
}

/// The table that the current thread may read the time from.
pub struct ClockGrant {
    memory: ProcessMemory,
    data: Addr,
    words: Vec<u64>,
}

impl ClockGrant {
    /// Makes the thread's next call a syscall. The thread may be running.
    pub fn revoke(&self) {
        let _ = self.memory.write(self.data + 8, &[0; 8]);
    }

    /// Ends the grant of a thread that has stopped. Returns the write that makes a replay answer the same calls, if
    /// any was answered.
    pub fn settle(mut self) -> Option<RecordedEvent> {
        let used = self.memory.word(self.data)?;
        if used < self.words[1] {
            self.revoke();
        }
        self.words[1] = used;
        (used > 0).then(|| RecordedEvent::Write {
            addr: self.data,
            bytes: bytes_of_slice(&self.words).to_vec().into(),
            is_certain: false,
        })
    }
}
