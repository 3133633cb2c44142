//! The code cache: which of the program's instructions are translated, where, and what branches to them.
//!
//! Code is only ever appended. A block that is out of date is not overwritten: every branch to it is led back to its
//! trap, so that nothing reaches it any more. When the cache is full, its owner starts a new one. Noticing that code has
//! changed is left to the caller.

use super::arena::Arena;
use super::marks::{Mark, MarkKey, Marks};
use crate::arch::translate;
use crate::arch::{AccessFilter, CodeKind, Link, Origin, Stage, TranslatedInstruction, Translation};
use crate::model::{Access, Addr, AddrRange};
use crate::sys::check_code::{arena, context, routine};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::collections::BTreeMap;

/// The most bytes of the program's code that one block stands for.
pub const MAX_BLOCK: u64 = 512;
/// More than any one block's translation takes, even where each byte is compared with memory.
const RESERVE: u32 = 1 << 20;
const BRANCH_SLOTS: u32 = 1 << 16;

struct Block {
    len: u64,
    instructions: Vec<Addr>,
    links: Vec<Link>,
    /// For writable code, the mark by which a store to it is noticed.
    mark: Option<MarkKey>,
}

pub struct CodeCache {
    /// The offset at which the next code goes.
    end: u32,
    /// In the order of their offsets.
    origins: Vec<Origin>,
    instructions: FxHashMap<Addr, TranslatedInstruction>,
    blocks: BTreeMap<Addr, Block>,
    /// The direct branches to each address of the program.
    links: FxHashMap<Addr, SmallVec<[Link; 1]>>,
    /// The addresses that an indirect branch finds.
    landings: FxHashSet<Addr>,
    /// The blocks that have a mark.
    writable: FxHashSet<Addr>,
}

fn set_link(arena: &mut Arena, link: Link, to: u32) {
    arena.write(link.at, &to.wrapping_sub(link.at + 4).to_le_bytes());
}

fn in_routines(offset: u32) -> Origin {
    Origin { offset, pc: Addr::NULL, saved: 0, stage: Stage::Calling(routine::END), record: None }
}

impl CodeCache {
    /// An empty cache, which takes over all of the arena's room for code.
    pub fn new(arena: &mut Arena) -> Self {
        let unknown = arena.address(routine::UNKNOWN_TARGET);
        (0..BRANCH_SLOTS).for_each(|slot| arena.set_word(arena::BRANCH_TABLE + 8 * slot, unknown));
        let origins = vec![translate::branching(routine::UNKNOWN_TARGET), in_routines(routine::BEFORE)];
        let (instructions, blocks, links, landings, writable) = Default::default();
        Self { end: routine::END, origins, instructions, blocks, links, landings, writable }
    }

    pub fn is_full(&self) -> bool {
        self.end > arena::CONTEXT - RESERVE
    }

    /// The offset that the next translation must be made for.
    pub fn end(&self) -> u32 {
        self.end
    }

    pub fn find(&self, pc: Addr) -> Option<TranslatedInstruction> {
        self.instructions.get(&pc).copied()
    }

    pub fn origin(&self, offset: u32) -> Option<Origin> {
        let later = self.origins.partition_point(|origin| origin.offset <= offset);
        (offset < self.end).then(|| self.origins[later - 1])
    }

    /// Whether the code at `offset` is one of the routines, or a filter that they call.
    pub fn is_routine(&self, offset: u32) -> bool {
        self.origin(offset).is_some_and(|origin| origin.stage == in_routines(0).stage)
    }

    /// Writes a translation, and links its branches as far as their targets are translated. Returns its offset.
    pub fn append(&mut self, arena: &mut Arena, translation: &Translation) -> u32 {
        let start = self.end;
        arena.write(start, &translation.code);
        self.end = (start + translation.code.len() as u32).next_multiple_of(16);
        self.origins.extend(&translation.origins);
        for &(pc, instruction) in &translation.instructions {
            self.instructions.insert(pc, instruction);
            self.links
                .get(&pc)
                .into_iter()
                .flatten()
                .for_each(|&link| set_link(arena, link, instruction.start));
        }
        for &link in &translation.links {
            self.links.entry(link.target).or_default().push(link);
            if let Some(target) = self.find(link.target) {
                set_link(arena, link, target.start);
            }
        }
        start
    }

    pub fn add_block(
        &mut self,
        arena: &mut Arena,
        marks: &mut Marks,
        (pc, kind): (Addr, CodeKind),
        translation: Translation,
    ) {
        self.append(arena, &translation);
        let Translation { instructions, links, return_addresses, len, .. } = translation;
        return_addresses.into_iter().for_each(|addr| self.add_landing(arena, addr));
        let mark = (kind == CodeKind::Writable)
            .then(|| marks.add(Mark::holding(AddrRange { addr: pc, len }, Access::Write)));
        self.writable.extend(mark.map(|_| pc));
        let instructions = instructions.into_iter().map(|(pc, _)| pc).collect();
        self.blocks.insert(pc, Block { len, instructions, links, mark });
    }

    /// Lets indirect branches find `target`.
    pub fn add_landing(&mut self, arena: &mut Arena, target: Addr) {
        if self.landings.insert(target) {
            let slot = arena::BRANCH_TABLE + 8 * (target.get() as u32 % BRANCH_SLOTS);
            let next = arena.offset(arena.word(slot)).unwrap_or(routine::UNKNOWN_TARGET);
            let landing = self.append(arena, &translate::landing(target, next, self.end));
            arena.set_word(slot, arena.address(landing));
        }
    }

    /// Compiles the filter with this number.
    pub fn add_filter(&mut self, arena: &mut Arena, number: usize, filter: &AccessFilter) {
        let (code, origins) = (translate::filter(filter, self.end), vec![in_routines(self.end)]);
        let start = self.append(arena, &Translation { code, origins, ..Translation::default() });
        arena.set_word(context::FILTERS + 8 * number as u32, arena.address(start));
    }

    /// Drops the blocks that stand for any code in `range`.
    pub fn invalidate(&mut self, arena: &mut Arena, marks: &mut Marks, range: AddrRange) {
        let near = range.addr.saturating_sub(2 * MAX_BLOCK)..range.end();
        let overlaps = |&addr: &Addr, block: &mut Block| AddrRange { addr, len: block.len }.overlaps(range);
        for (start, block) in self.blocks.extract_if(near, overlaps) {
            for link in &block.links {
                self.links.entry(link.target).or_default().retain(|other| other != link);
            }
            for pc in &block.instructions {
                self.instructions.remove(pc);
                self.links.get(pc).into_iter().flatten().for_each(|&link| set_link(arena, link, link.trap));
            }
            if let Some(key) = block.mark {
                marks.remove(key);
                self.writable.remove(&start);
            }
        }
    }

    /// Drops the blocks of writable code, as before the program runs unchecked.
    pub fn invalidate_writable(&mut self, arena: &mut Arena, marks: &mut Marks) {
        for addr in std::mem::take(&mut self.writable) {
            self.invalidate(arena, marks, AddrRange { addr, len: 1 });
        }
    }
}
