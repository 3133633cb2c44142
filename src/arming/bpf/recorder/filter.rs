//! What the programs' filters go by: the instructions that tripline has decoded, and each place's value.
//!
//! A program cannot decode an instruction. So tripline does that at the instruction's first trap, and writes what it
//! learns to the table of *sites*, which the programs read. Unknown instructions, string instructions and
//! floating-point arithmetic always pass up.
//!
//! tripline never sees a dropped trap, so the programs also keep each filtered place's value, in a cell that all of
//! its events share.

use super::cells::{Cells, SharedCell};
use crate::arch::{self, Operand};
use crate::arming::KernelFilter;
use crate::arming::bpf::layout::{cell, site};
use crate::model::{Addr, AddrRange, BreakpointId, Context, Result, ValueId};
use crate::plan::{Breakpoint, MAX_TRAP_DELAY_NS, SiteFacts, SiteVerdict};
use crate::sys::bpf::SharedArray;
use crate::target::Memory;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

const REMEMBERED_DEPARTURES: usize = 256;

/// The value of a place, which all of its events share.
struct FilteredPlace {
    cell: Rc<SharedCell>,
    /// The own cell of each of those events.
    events: FxHashMap<(Context, BreakpointId), Rc<SharedCell>>,
    /// The latest values of the most recently removed events.
    departed: VecDeque<u64>,
}

pub struct FilterState {
    sites: SharedArray,
    /// The indexes of the sites that are in use.
    learned: Vec<usize>,
    values: FxHashMap<ValueId, FilteredPlace>,
}

impl FilteredPlace {
    /// Tells the programs whether another thread can write the place. That is not known of CPUs, nor of threads
    /// that inherit their events.
    fn count_threads(&self) {
        let mut threads = self.events.keys().map(|(context, _)| context.tid());
        let count = match threads.next().flatten() {
            Some(first) if threads.all(|other| other == Some(first)) => 1,
            Some(_) => 2,
            None => 0,
        };
        self.cell.set(cell::THREADS, count);
    }
}

/// The word `site::DETAILS` for an instruction.
fn details(facts: &SiteFacts, breakpoint: &Breakpoint) -> u64 {
    let mut details = site::IS_KNOWN | facts.arithmetic.map_or(0, site::arithmetic);
    if facts.holds {
        details |= site::HOLDS;
    }
    if facts.sets_flags {
        details |= site::UPDATES;
        let len = breakpoint.capture.len;
        let condition = breakpoint.filter.as_ref().and_then(|filter| filter.condition.as_ref());
        for flags in [0, arch::ZERO_FLAG, arch::SIGN_FLAG] {
            if condition.is_some_and(|term| term.is_false_for(len as u8, arch::range_by_flags(flags, len))) {
                details |= site::FALSE_BY_FLAGS << (flags / arch::ZERO_FLAG);
            }
        }
    }
    details as u64
}

/// The value of an event's latest trap, if it has had one.
fn latest(event: &SharedCell) -> Option<u64> {
    if event.get(cell::RUNS) > 0 { Some(event.get(cell::LATEST)) } else { None }
}

impl FilterState {
    pub fn new() -> std::io::Result<Self> {
        let sites = SharedArray::create(site::BYTES, site::COUNT)?;
        Ok(Self { sites, learned: Vec::new(), values: FxHashMap::default() })
    }

    pub fn sites(&self) -> RawFd {
        self.sites.fd.as_raw_fd()
    }

    /// The cell that keeps `value`. A new cell starts with what is in memory, and lasts only if an event joins it.
    pub fn cell_for(
        &self,
        value: ValueId,
        cells: &Rc<Cells>,
        bytes: AddrRange,
        memory: &Memory,
    ) -> Result<Rc<SharedCell>> {
        if let Some(known) = self.values.get(&value) {
            return Ok(known.cell.clone());
        }
        let now = memory.number(bytes.addr, bytes.len as u8);
        cells.take(&[(cell::VALUE, now.unwrap_or(0) as u64), (cell::VALUE_KNOWN, now.is_some().into())])
    }

    /// Adds an event, whose cell is `own`, to those that share the `cell` of `value`.
    pub fn join(
        &mut self,
        value: ValueId,
        cell: Rc<SharedCell>,
        event: (Context, BreakpointId),
        own: Rc<SharedCell>,
    ) {
        let new = || FilteredPlace { cell, events: FxHashMap::default(), departed: VecDeque::new() };
        let value = self.values.entry(value).or_insert_with(new);
        value.events.insert(event, own);
        value.count_threads();
    }

    /// Takes an event from those that share a value. The value is forgotten with its last event.
    pub fn leave(&mut self, id: ValueId, event: (Context, BreakpointId)) {
        let Some(value) = self.values.get_mut(&id) else { return };
        if let Some(last) = value.events.remove(&event).and_then(|own| latest(&own)) {
            value.departed.push_front(last);
            value.departed.truncate(REMEMBERED_DEPARTURES);
        }
        value.count_threads();
        if value.events.is_empty() {
            self.values.remove(&id);
        }
    }
}

impl KernelFilter for FilterState {
    fn learn(&mut self, id: BreakpointId, breakpoint: &Breakpoint, pc: Addr, facts: SiteFacts) {
        let index = site::index(pc, id);
        let field = |field| self.sites.words.word(index * site::BYTES / 8 + field);
        let is_there =
            (field(site::PC).load(SeqCst), field(site::BREAKPOINT).load(SeqCst)) == (pc.get(), id.0.into());
        let has_verdict =
            || field(site::SMALL).load(SeqCst).to_le_bytes()[site::VERDICT] != SiteVerdict::Unknown as u8;
        if is_there && (facts.verdict == SiteVerdict::Unknown || has_verdict()) {
            return;
        }
        let word =
            |register: Option<u8>| register.map_or(arch::KERNEL_WORDS, |r| arch::kernel_word(Some(r))) as u8;
        let (mut bytes, mut displacement, mut immediate) = ([0; 8], 0, 0);
        bytes[site::VERDICT] = facts.verdict as u8;
        bytes[site::WRITES] = facts.writes.into();
        if let Some((address, width, data)) = facts.operand {
            bytes[site::BASE] = word(address.base);
            bytes[site::INDEX] = word(address.index);
            bytes[site::SCALE] = address.shift;
            bytes[site::SOURCE] = word(None);
            bytes[site::POSITIONS] = (width - breakpoint.capture.len + 1) as u8;
            displacement = address.displacement;
            match data {
                Operand::Register { number, shift } => {
                    bytes[site::SOURCE] = word(Some(number));
                    bytes[site::SOURCE_SHIFT] = shift;
                }
                Operand::Immediate(value) => immediate = value,
                _ => {}
            }
        }
        // A program checks the address before and after it reads the rest.
        if field(site::PC).swap(0, SeqCst) == 0 {
            self.learned.push(index);
        }
        field(site::BREAKPOINT).store(id.0.into(), SeqCst);
        field(site::SMALL).store(u64::from_le_bytes(bytes), SeqCst);
        field(site::DISPLACEMENT).store(displacement, SeqCst);
        field(site::IMMEDIATE).store(immediate, SeqCst);
        field(site::DETAILS).store(details(&facts, breakpoint), SeqCst);
        field(site::PC).store(pc.get(), SeqCst);
    }

    fn forget_sites(&mut self) {
        for index in self.learned.drain(..) {
            self.sites.words.word(index * site::BYTES / 8 + site::PC).store(0, SeqCst);
        }
    }

    fn latest_values(&self, value: ValueId) -> Vec<u64> {
        let Some(value) = self.values.get(&value) else { return Vec::new() };
        // With no other thread's trap near it, the latest trap's reading has outdated all earlier ones.
        let is_last_known = !arch::TRAPS_BEFORE_ACCESS
            && value.cell.get(cell::VALUE_KNOWN) != 0
            && value.cell.get(cell::RIVAL_AT) + MAX_TRAP_DELAY_NS < value.cell.get(cell::WRITTEN_AT);
        if is_last_known {
            return vec![value.cell.get(cell::VALUE)];
        }
        value.events.values().filter_map(|own| latest(own)).chain(value.departed.iter().copied()).collect()
    }

    fn forget_value_unless(&mut self, value: ValueId, sure: Option<u64>) {
        if let Some(value) = self.values.get(&value)
            && sure != Some(value.cell.get(cell::VALUE))
        {
            value.cell.set(cell::VALUE_KNOWN, 0);
        }
    }

    fn restate_value(&mut self, value: ValueId, now: u64) {
        let Some(value) = self.values.get_mut(&value) else { return };
        value.cell.set(cell::VALUE, now);
        value.departed.clear();
        for own in value.events.values() {
            own.set(cell::LATEST, now);
        }
    }
}
