//! What a watch covers: a range of bytes or bits, a kind of access, and the privilege levels in which it counts.

use crate::model::Addr;

/// A kind of memory access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Access {
    /// A load.
    Read,
    /// A store.
    Write,
    /// For a watch, loads and stores. For a hit, an instruction that does both, or may have done either.
    ReadWrite,
    /// An instruction fetch.
    Execute,
}

impl Access {
    /// The letters that stand for this access in a spec: `r`, `w`, `rw` or `x`.
    pub fn letters(self) -> &'static str {
        match self {
            Self::Read => "r",
            Self::Write => "w",
            Self::ReadWrite => "rw",
            Self::Execute => "x",
        }
    }

    /// The access that reads, writes or does both. `None` for neither.
    pub(crate) fn of(reads: bool, writes: bool) -> Option<Self> {
        match (reads, writes) {
            (true, true) => Some(Self::ReadWrite),
            (true, false) => Some(Self::Read),
            (false, true) => Some(Self::Write),
            (false, false) => None,
        }
    }

    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadWrite)
    }

    pub(crate) fn writes(self) -> bool {
        matches!(self, Self::Write | Self::ReadWrite)
    }
}

/// The privilege levels in which an access counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Modes {
    pub user: bool,
    pub kernel: bool,
}

impl Modes {
    pub const USER: Self = Self { user: true, kernel: false };
    pub const KERNEL: Self = Self { user: false, kernel: true };
    pub const BOTH: Self = Self { user: true, kernel: true };
}

/// Where the length of a place came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeSource {
    /// The spec gives it, as in `name/16`.
    Explicit,
    /// The type in the debug information gives it.
    Dwarf,
    /// The type in the kernel's BTF gives it.
    Btf,
    /// The sysctl's table entry gives it.
    Sysctl,
    /// The symbol table gives it.
    Elf,
    /// The length is the distance to the next symbol, which is only an upper bound.
    Gap,
    /// Nothing gives it, so a default is used.
    Default,
}

impl SizeSource {
    /// The word for this source in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Explicit => "explicit",
            Self::Dwarf => "dwarf",
            Self::Btf => "btf",
            Self::Sysctl => "sysctl",
            Self::Elf => "elf",
            Self::Gap => "gap",
            Self::Default => "default",
        }
    }
}

/// A run of bytes in the running target.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct AddrRange {
    pub addr: Addr,
    pub len: u64,
}

impl AddrRange {
    /// The address just past the last byte.
    pub fn end(self) -> Addr {
        self.addr.saturating_add(self.len)
    }

    pub fn contains(self, addr: Addr) -> bool {
        (self.addr..self.end()).contains(&addr)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.addr < other.end() && other.addr < self.end()
    }

    /// The bytes from `addr` up to `end`. The range is empty if `end` comes first.
    pub fn between(addr: Addr, end: Addr) -> Self {
        Self { addr, len: end.checked_offset_from(addr).unwrap_or(0) }
    }

    /// The bytes at `offsets` from `origin`.
    pub fn of_offsets(origin: Addr, offsets: Option<std::ops::Range<usize>>) -> Option<Self> {
        offsets.map(|offsets| Self { addr: origin + offsets.start as u64, len: offsets.len() as u64 })
    }

    /// The bytes that lie in both ranges, if there are any.
    pub fn intersection(self, other: Self) -> Option<Self> {
        Some(Self::between(self.addr.max(other.addr), self.end().min(other.end())))
            .filter(|common| common.len > 0)
    }

    /// The smallest range of whole, aligned `unit`s that holds this one.
    pub fn aligned(self, unit: u64) -> Self {
        Self::between(self.addr.align_down(unit), self.end().saturating_add(unit - 1).align_down(unit))
    }

    /// The smallest range that holds both.
    pub fn hull(self, other: Self) -> Self {
        let addr = self.addr.min(other.addr);
        Self { addr, len: self.end().max(other.end()) - addr }
    }
}

/// A bit-field's position, counted from the lowest bit of its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bits {
    pub shift: u8,
    pub width: u8,
}

impl Bits {
    /// How many bytes the bit-field reaches into.
    pub fn byte_len(self) -> u64 {
        (u64::from(self.shift) + u64::from(self.width)).div_ceil(8)
    }
}
