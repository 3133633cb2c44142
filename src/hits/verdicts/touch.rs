//! Narrows a write to a large place down to the part that a hit or a change shows.
//!
//! A [`Touch`] is the bytes that were accessed, and its [`Focus`] is the part that is shown. The condition is tried
//! on each *unit* of the touch, which is what `old` and `new` stand for: an element of an array, or else the whole
//! place.

use crate::arming::Snapshot;
use crate::hits::ledger::Reason;
use crate::model::{Addr, AddrRange, Bytes, Contents, Extent, Instance, Layout, Moment, Part, Value};

/// Reads a number from what `old` or `new` stands for, given the moment, an offset and a length.
pub type ReadWatched<'a> = &'a dyn Fn(Moment, u64, u8) -> Option<u128>;
/// Evaluates a watch's condition. The result is `None` if something that the condition needs is unknown.
pub type Condition<'a> = &'a dyn Fn(ReadWatched) -> Option<bool>;

/// Some bytes of an instance that were accessed, or found changed.
#[derive(Clone, Copy)]
pub struct Touch<'a> {
    pub instance: &'a Instance,
    pub bytes: AddrRange,
    /// The runs that a masked store has written, in order. The list is empty if all of `bytes` were touched.
    pub runs: &'a [AddrRange],
    pub contents: &'a dyn Contents,
}

/// What is shown of a touch.
pub struct Focus {
    pub part: Part,
    /// All the watched bytes of the touch, where the part does not hold them.
    pub written: Option<AddrRange>,
    /// The address of what `old` and `new` stood for in the condition.
    pub unit: Addr,
    /// The first byte that changed, or else the first that was touched.
    pub first: Addr,
    pub old: Bytes,
    pub new: Bytes,
    pub is_sure: bool,
}

/// Whether the place's own bits have changed. This is `None` if a value is unknown.
pub fn has_changed(layout: &Layout, old: &Bytes, new: &Bytes) -> Option<bool> {
    if !old.is_complete() || !new.is_complete() {
        return None;
    }
    let value = |bytes: &Bytes| Value::decode(layout, bytes.as_slice());
    Some(if layout.bits.is_some() { value(old) != value(new) } else { old != new })
}

/// What a slot has seen, amid what the bytes around it were last found to hold.
pub struct SlotContents<'a> {
    pub addr: Addr,
    pub old: &'a Bytes,
    pub new: &'a Bytes,
    /// The copy that `scan` keeps of the whole place, if the slot is a probe.
    pub around: Option<Snapshot>,
    /// The bytes around the slot that the same access may have written, and whose new values are not known.
    pub overwritten: AddrRange,
}

impl Contents for SlotContents<'_> {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes {
        let mut bytes =
            self.around.as_ref().map_or_else(|| Bytes::unknown(range.len as usize), |copy| copy.bytes(range));
        if let (Moment::New, Some(stale)) = (moment, self.overwritten.intersection(range)) {
            bytes.overlay((stale.addr - range.addr) as i64, (0..stale.len).map(|_| None));
        }
        let seen = if moment == Moment::Old { self.old } else { self.new };
        bytes.overlay(self.addr.wrapping_offset_from(range.addr) as i64, seen.as_slice().iter().copied());
        bytes
    }
}

impl Touch<'_> {
    pub fn extent(&self) -> Extent<'_> {
        self.instance.placed.at(self.instance.range.unwrap_or_default().addr)
    }

    /// Where `bytes` first differ, if they do. The outer `None` means that this is not known.
    fn first_change(&self, bytes: AddrRange) -> Option<Option<Addr>> {
        const BLOCK: u64 = 4096;
        let both = |range| [Moment::Old, Moment::New].map(|moment| self.contents.bytes(moment, range));
        let layout = &self.instance.placed.layout;
        if layout.bits.is_some() {
            let [old, new] = both(self.extent().piece_at(bytes.addr));
            return has_changed(layout, &old, &new).map(|changed| changed.then_some(bytes.addr));
        }
        for offset in (0..bytes.len).step_by(BLOCK as usize) {
            let [old, new] =
                both(AddrRange { addr: bytes.addr + offset, len: BLOCK.min(bytes.len - offset) });
            if let Some(difference) = old.difference(&new) {
                return Some(Some(bytes.addr + offset + difference.start as u64));
            }
            if !old.is_complete() || !new.is_complete() {
                return None;
            }
        }
        Some(None)
    }

    /// Picks the first unit that meets `condition`, or without one the first that has changed. A unit that is sure to
    /// qualify is preferred to one that only may. The error is the reason why none does.
    pub fn focus(&self, must_change: bool, condition: Option<Condition>) -> Result<Focus, Reason> {
        let (extent, is_bit_field) = (self.extent(), self.instance.placed.layout.bits.is_some());
        let whole = [self.bytes];
        let runs = if self.runs.is_empty() { &whole } else { self.runs };
        let runs = runs.iter().filter_map(|run| run.intersection(self.bytes));
        let with_run = |run| move |unit| (unit, run);
        let units: Box<dyn Iterator<Item = (AddrRange, AddrRange)>> = match condition {
            Some(_) => Box::new(runs.flat_map(|run| extent.units_in(run).map(with_run(run)))),
            None => Box::new(runs.flat_map(|run| extent.watched_in(run).map(with_run(run)))),
        };
        let (mut best, mut reason) = (None::<((bool, bool), _, _)>, Reason::Neighbour);
        for (unit, run) in units {
            let touched = unit.intersection(run).unwrap_or(unit);
            let change = self.first_change(touched);
            if must_change && change == Some(None) {
                reason = if is_bit_field { reason } else { Reason::Filtered };
                continue;
            }
            let watched = |moment, offset, len: u8| {
                let range = AddrRange { addr: unit.addr.wrapping_add(offset), len: len.into() };
                if unit.contains(range.addr) {
                    self.contents.bytes(moment, range).number(0, len)
                } else {
                    None
                }
            };
            let holds = condition.map_or(Some(true), |holds| holds(&watched));
            if holds == Some(false) {
                reason = Reason::Filtered;
                continue;
            }
            let (is_sure, first_change) =
                (holds.is_some() && (change.is_some() || !must_change), change.flatten());
            let rank = (is_sure, first_change.is_some());
            if best.is_none_or(|(known, ..)| rank > known) {
                best = Some((rank, touched, first_change));
            }
            // Once one byte's old value is unknown in a long write, so are those of all later bytes.
            if is_sure && (first_change.is_some() || condition.is_some())
                || change.is_none() && self.bytes.len > 64
            {
                break;
            }
        }
        let ((is_sure, _), touched, first_change) = best.ok_or(reason)?;
        Ok(self.show(touched, first_change, is_sure))
    }

    fn show(&self, touched: AddrRange, first_change: Option<Addr>, is_sure: bool) -> Focus {
        let (extent, placed) = (self.extent(), &self.instance.placed);
        let from_change = || AddrRange::between(first_change.unwrap_or(touched.addr), touched.end());
        let part = extent
            .typed_part(touched)
            .unwrap_or_else(|| extent.part(if touched.len <= 64 { touched } else { from_change() }));
        let shown = if placed.shows_parts() { part.range } else { self.instance.range.unwrap_or_default() };
        let all = extent.watched_in(self.bytes).reduce(AddrRange::hull);
        let at = first_change.unwrap_or(touched.addr);
        Focus {
            written: all.filter(|all| all.hull(shown) != shown),
            unit: extent.units_in(AddrRange { addr: at, len: 1 }).next().map_or(at, |unit| unit.addr),
            first: at,
            old: self.contents.bytes(Moment::Old, shown),
            new: self.contents.bytes(Moment::New, shown),
            part,
            is_sure,
        }
    }
}
