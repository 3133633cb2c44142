//! The memory that translated code needs in its host, laid out as `sys::check_code` says.
//!
//! The front of the arena is a file in memory that tripline has mapped too, so code and context are written without a
//! syscall. The shadow is private to the host, and a fork inherits it. The program knows nothing of either, so the
//! arena moves away when the recording maps something there.

use super::marks::{Mark, Marks};
use crate::model::{Addr, AddrRange, unit_of};
use crate::replay::memory::ProcessMemory;
use crate::replay::play::host::Host;
use crate::replay::play::source::memory_file;
use crate::sys::SharedBytes;
use crate::sys::check_code::{self, arena, context, mark};
use nix::errno::Errno;
use std::collections::BTreeSet;
use std::os::fd::AsRawFd;

const CHUNK: u64 = 1 << arena::CHUNK_BITS;
const CHUNKS: usize = 1 << (32 - arena::CHUNK_BITS);
const MIXED: u32 = u32::MAX;
/// The widest access that a check loads the marks of.
const WIDEST: u64 = 64;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE;

pub struct Arena {
    base: Addr,
    pub shared: SharedBytes,
    /// A copy of `context::OWNERS`, which a child or a moved arena starts from.
    owners: Vec<u32>,
    /// The high halves of all the addresses that have had marks.
    high_halves: BTreeSet<u64>,
}

fn chunk_index(addr: Addr) -> usize {
    (addr.get() as u32 >> arena::CHUNK_BITS) as usize
}

fn owner_for(addr: Addr) -> u32 {
    (addr.get() >> 32) as u32 + 1
}

/// Splits `range` at the ends of chunks.
fn chunks(range: AddrRange) -> impl Iterator<Item = AddrRange> {
    let starts = (range.addr.align_down(CHUNK).get()..range.end().get()).step_by(CHUNK as usize);
    starts.filter_map(move |start| range.intersection(AddrRange { addr: Addr::new(start), len: CHUNK }))
}

/// Reserves the addresses for an arena, apart from `avoided`. Programs seldom map anything in this part.
fn reserve(host: &mut Host, avoided: AddrRange) -> nix::Result<Addr> {
    let candidates =
        (0..256).map(|step| AddrRange { addr: Addr::new(0x4700_0000_0000 - (step << 38)), len: arena::LEN });
    for range in candidates.filter(|range| !range.overlaps(avoided)) {
        match host.map(range, (libc::PROT_READ | libc::PROT_WRITE, PRIVATE), None) {
            Err(Errno::EEXIST) => {}
            result => return result.map(|()| range.addr),
        }
    }
    Err(Errno::ENOMEM)
}

/// Maps a new front for the arena at `base`.
fn share(host: &mut Host, base: Addr, owners: &[u32]) -> nix::Result<SharedBytes> {
    let errno = |error: std::io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::ENOMEM));
    let file = memory_file(arena::SHADOW.into()).map_err(errno)?;
    let mut shared = SharedBytes::map(&file).map_err(errno)?;
    let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let front = AddrRange { addr: base, len: arena::SHADOW.into() };
    host.map(front, (protection, libc::MAP_SHARED | libc::MAP_FIXED), Some((file.as_raw_fd(), 0)))?;
    host.syscall(
        libc::SYS_mprotect,
        &[base.get() + u64::from(arena::TRACE_END), 4096, libc::PROT_NONE as u64],
    )?;
    shared[..check_code::code().len()].copy_from_slice(check_code::code());
    shared[context::OWNERS as usize..][..4 * CHUNKS].copy_from_slice(object::bytes_of_slice(owners));
    Ok(shared)
}

impl Arena {
    pub fn create(host: &mut Host) -> nix::Result<Self> {
        let (base, owners) = (reserve(host, AddrRange::default())?, vec![0; CHUNKS]);
        Ok(Self { shared: share(host, base, &owners)?, base, owners, high_halves: BTreeSet::new() })
    }

    /// The arena of a fork of this one's host. It has the same shadow, and an empty front.
    pub fn of_child(&self, host: &mut Host) -> nix::Result<Self> {
        let (owners, high_halves) = (self.owners.clone(), self.high_halves.clone());
        Ok(Self { shared: share(host, self.base, &owners)?, base: self.base, owners, high_halves })
    }

    /// Moves the shadow out of the way of `range`, with an empty front.
    pub fn move_away(&mut self, host: &mut Host, range: AddrRange) -> nix::Result<()> {
        let (base, len) = (reserve(host, range)?, arena::LEN - u64::from(arena::SHADOW));
        let (from, to) = (self.address(arena::SHADOW), base.get() + u64::from(arena::SHADOW));
        host.syscall(
            libc::SYS_mremap,
            &[from, len, len, (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64, to],
        )?;
        host.unmap(self.range())?;
        (self.shared, self.base) = (share(host, base, &self.owners)?, base);
        Ok(())
    }

    pub fn range(&self) -> AddrRange {
        AddrRange { addr: self.base, len: arena::LEN }
    }

    pub fn address(&self, offset: u32) -> u64 {
        self.base.get() + u64::from(offset)
    }

    /// The offset of an address in the arena's front.
    pub fn offset(&self, addr: u64) -> Option<u32> {
        addr.checked_sub(self.base.get())
            .filter(|&offset| offset <= arena::SHADOW.into())
            .map(|offset| offset as u32)
    }

    pub fn word(&self, offset: u32) -> u64 {
        self.shared[offset as usize..].first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    pub fn set_word(&mut self, offset: u32, value: u64) {
        self.write(offset, &value.to_le_bytes());
    }

    /// Returns the word, and leaves 0.
    pub fn take_word(&mut self, offset: u32) -> u64 {
        let value = self.word(offset);
        self.set_word(offset, 0);
        value
    }

    pub fn write(&mut self, offset: u32, bytes: &[u8]) {
        self.shared[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn shadow_of(&self, addr: Addr) -> Addr {
        Addr::new(self.address(arena::SHADOW) + u64::from(addr.get() as u32))
    }

    /// Lets the marks in the chunk of `addr` count for that address.
    fn claim(&mut self, addr: Addr) {
        let (index, own) = (chunk_index(addr), owner_for(addr));
        let owner = if [0, own].contains(&self.owners[index]) { own } else { MIXED };
        self.owners[index] = owner;
        self.write(context::OWNERS + 4 * index as u32, &owner.to_le_bytes());
    }

    /// Makes the shadow of `range` agree with `marks`. With `keeps_followed`, the marks of followed objects are left as they are.
    pub fn update_shadow(
        &mut self,
        memory: &ProcessMemory,
        marks: &Marks,
        range: AddrRange,
        keeps_followed: bool,
    ) -> std::io::Result<()> {
        for part in chunks(range) {
            let (shadow, len) = (self.shadow_of(part.addr), part.len as usize);
            let mut bytes = if keeps_followed { memory.bytes(shadow, len) } else { Vec::new() };
            bytes.iter_mut().for_each(|byte| *byte &= mark::FOLLOWED);
            bytes.resize(len, 0);
            if marks.overlapping(part).next().is_some() {
                self.high_halves.insert(part.addr.get() >> 32);
                self.claim(part.addr);
            }
            for high in &self.high_halves {
                let twin =
                    AddrRange { addr: Addr::new(high << 32 | u64::from(part.addr.get() as u32)), ..part };
                marks.overlapping(twin).for_each(|each| paint(&mut bytes, twin, each));
            }
            memory.write(shadow, &bytes)?;
            // A check of the bytes just below a multiple of 4 GiB reads on past the shadow's end.
            if part.addr.misalignment(1 << 32) < WIDEST {
                memory.write(shadow + (1 << 32), &bytes[..len.min(WIDEST as usize)])?;
            }
        }
        Ok(())
    }

    /// Sets or clears [`mark::FOLLOWED`] on the bytes of a block. In a chunk that has marks for other addresses too, the marks
    /// stay, and tripline has to pass over the accesses that they lead to.
    pub fn set_followed(
        &mut self,
        memory: &ProcessMemory,
        block: AddrRange,
        is_followed: bool,
    ) -> std::io::Result<()> {
        for part in chunks(block) {
            if is_followed {
                self.claim(part.addr);
            } else if self.owners[chunk_index(part.addr)] != owner_for(part.addr) {
                continue;
            }
            let mut bytes = memory.bytes(self.shadow_of(part.addr), part.len as usize);
            if is_followed || bytes.iter().any(|byte| byte & mark::FOLLOWED != 0) {
                bytes.iter_mut().for_each(|byte| {
                    *byte = *byte & !mark::FOLLOWED | (u8::from(is_followed) * mark::FOLLOWED)
                });
                memory.write(self.shadow_of(part.addr), &bytes)?;
            }
        }
        Ok(())
    }

    /// For each chunk, the span of the bytes of `range` that have [`mark::FOLLOWED`].
    pub fn followed_in(&self, memory: &ProcessMemory, range: AddrRange) -> Vec<AddrRange> {
        let is_owned =
            |part: &AddrRange| [MIXED, owner_for(part.addr)].contains(&self.owners[chunk_index(part.addr)]);
        let span = |part: AddrRange| {
            let (bytes, is_followed) =
                (memory.bytes(self.shadow_of(part.addr), part.len as usize), |byte: &u8| {
                    byte & mark::FOLLOWED != 0
                });
            AddrRange::of_offsets(
                part.addr,
                Some(bytes.iter().position(is_followed)?..bytes.iter().rposition(is_followed)? + 1),
            )
        };
        chunks(range).filter(is_owned).filter_map(span).collect()
    }

    /// Tells the routine for objects that there is a hook at this return address.
    pub fn cache_return_address(&mut self, addr: Addr) {
        self.set_word(arena::SIZES + 8 * (addr.get() as u32 & 0xff_ffff), addr.get());
    }

    /// Enters a new block in the cache of sizes, if the routines can mark it by themselves. With `None` for the size,
    /// takes it out.
    pub fn cache_size(&mut self, addr: Addr, size: Option<u64>) {
        let word = arena::SIZES + 8 * (addr.get() as u32 >> 4 & 0xff_ffff);
        match size.filter(|&size| size >> arena::SIZE_BITS == 0 && addr.misalignment(CHUNK) + size < CHUNK) {
            Some(size) => {
                self.claim(addr);
                self.set_word(word, addr.get() << arena::SIZE_BITS | size);
            }
            None if self.word(word) >> arena::SIZE_BITS == addr.get() => self.set_word(word, 0),
            None => {}
        }
    }
}

/// Adds one mark to `bytes`, which are the shadow of `range`. A byte with several marks has no filter.
fn paint(bytes: &mut [u8], range: AddrRange, each: &Mark) {
    let filtered = each.check.as_ref().filter(|_| each.bits & mark::FILTER != 0);
    for run in each.runs_in(range) {
        let own = &mut bytes[(run.addr - range.addr) as usize..][..run.len as usize];
        for byte in own.iter_mut() {
            *byte = if *byte & (mark::READ | mark::WRITE) == 0 {
                *byte | each.bits
            } else {
                (*byte | each.bits) & !mark::FILTER
            };
        }
        if let Some(check) = filtered
            && let Some(first) = check.instance.placed.at(each.range.addr).units_in(run).next()
        {
            let len = unit_of(&check.instance.placed.layout).byte_len().max(1);
            let skipped = (first.addr.get() + len - run.addr.get()) % len;
            own.iter_mut().skip(skipped as usize).step_by(len as usize).for_each(|byte| *byte |= mark::UNIT);
        }
    }
}
