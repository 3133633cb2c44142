//! [`Addr`], an address in the running target.
//!
//! The operators panic on overflow in a debug build. For a number that comes from the target, callers use the
//! wrapping or saturating methods.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// An address in the running target, as opposed to a link-time address, an offset or a length.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Addr(u64);

impl Addr {
    pub const NULL: Self = Self(0);

    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    /// Whether the address lies in the upper half of the address space, which is the kernel's.
    pub fn is_in_kernel(self) -> bool {
        self.0 >> 63 == 1
    }

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    pub fn wrapping_add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    pub fn wrapping_add_signed(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }

    pub fn wrapping_sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }

    pub fn saturating_add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }

    pub fn saturating_sub(self, bytes: u64) -> Self {
        Self(self.0.saturating_sub(bytes))
    }

    /// How many bytes this address lies past `origin`. `None` if it lies before it.
    pub fn checked_offset_from(self, origin: Self) -> Option<u64> {
        self.0.checked_sub(origin.0)
    }

    pub fn wrapping_offset_from(self, origin: Self) -> u64 {
        self.0.wrapping_sub(origin.0)
    }

    pub fn abs_diff(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }

    /// How many bytes this address lies past a multiple of `unit`.
    pub fn misalignment(self, unit: u64) -> u64 {
        self.0 % unit
    }

    pub fn align_down(self, unit: u64) -> Self {
        self - self.misalignment(unit)
    }
}

impl Add<u64> for Addr {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

impl AddAssign<u64> for Addr {
    fn add_assign(&mut self, bytes: u64) {
        self.0 += bytes;
    }
}

impl Sub<u64> for Addr {
    type Output = Self;

    fn sub(self, bytes: u64) -> Self {
        Self(self.0 - bytes)
    }
}

impl Sub for Addr {
    type Output = u64;

    fn sub(self, origin: Self) -> u64 {
        self.0 - origin.0
    }
}

impl fmt::LowerHex for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::LowerHex::fmt(&self.0, f)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
