//! Arithmetic on pages and on ranges of bytes.

use crate::model::{Addr, AddrRange, Instance};
use crate::sys::page_size;

/// Every page that a process can have.
pub const ALL_PAGES: AddrRange = AddrRange { addr: Addr::NULL, len: 1 << 63 };

pub fn page_len() -> u64 {
    page_size() as u64
}

pub fn page_of(addr: Addr) -> AddrRange {
    pages_of(AddrRange { addr, len: 1 })
}

/// The whole pages that hold `bytes`.
pub fn pages_of(bytes: AddrRange) -> AddrRange {
    bytes.aligned(page_len())
}

/// The whole pages that hold an instance's bytes.
pub fn pages_under(instance: &Instance) -> AddrRange {
    pages_of(instance.range.unwrap_or_default())
}

pub fn each_page(pages: AddrRange) -> impl Iterator<Item = Addr> {
    (0..pages.len).step_by(page_size()).map(move |offset| pages.addr + offset)
}

/// The parts of `whole` before and after `hole`.
pub fn outside(whole: AddrRange, hole: AddrRange) -> impl Iterator<Item = AddrRange> {
    let sides = [AddrRange::between(whole.addr, hole.addr), AddrRange::between(hole.end(), whole.end())];
    sides.into_iter().filter_map(move |side| side.intersection(whole))
}
