//! The memory of one made-up process, and the addresses of everything in it.
//!
//! Memory is a map of 8-byte words, and reads as zeros elsewhere. A [`Space`] also holds what the kernel keeps for
//! each address space: the protection of its pages, and its uprobes.

use super::calls::{Life, Uprobes};
use crate::model::{Addr, AddrRange, WatchId};
use crate::target::{FileId, Mapping, Memory};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

pub const PAGE: u64 = 0x1000;
pub const VARIABLES: [u64; 2] = [0x1_0000, 0x1_0008];
pub const POINTER: u64 = 0x1_0100;
/// What [`POINTER`] can point to.
pub const POINTEES: [u64; 2] = [0x2_0000, 0x2_0040];
/// This word is private, until a process maps the one shared page there.
pub const SHAREABLE: u64 = 0x3_0000;
pub const BUFFER_PAGES: [u64; 2] = [0x4_0000, 0x4_1000];
/// Arrays that are too long for the debug registers. The first lies on both pages, and the second on one.
pub const BUFFERS: [u64; 2] = [0x4_0fe0, 0x4_1100];
/// A report on so long an array shows one element, and not the whole.
pub const BUFFER_LEN: u64 = 128;
/// A word on a buffer's page, outside the buffers.
pub const NEIGHBOUR: u64 = 0x4_1800;
/// The blocks that the allocator hands out. There are more than debug registers.
pub const BLOCKS: [u64; 6] = [0x5_0000, 0x5_0040, 0x5_0080, 0x5_00c0, 0x5_0100, 0x5_0140];
/// The one instruction that stores, which is x86-64's `mov [rdi], rsi`, and the address after it.
pub const STORE: u64 = 0x6_0100;
pub const AFTER_STORE: u64 = STORE + 3;
const STORE_CODE: u64 = 0x37_89_48;
/// This word holds the space's number, so that a fake can tell which space a [`Memory`] reads.
pub const SPACE_NUMBER: u64 = 0x7_0000;

pub type Words = Rc<RefCell<BTreeMap<u64, u64>>>;

/// The state of a page that is registered for write protection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageState {
    Writable,
    Protected,
    /// The kernel has taken the protection off, and has told nobody.
    Lost,
}

#[derive(Default)]
pub struct Space {
    pub number: usize,
    /// When the program was loaded.
    pub exec_time: u64,
    private: Words,
    pub shared: RefCell<Option<Words>>,
    /// The registered pages, by address.
    pub pages: RefCell<BTreeMap<u64, PageState>>,
    /// The blocks that are not free, by address.
    pub objects: RefCell<BTreeMap<u64, Life>>,
    /// The blocks that another thread of the parent made or freed, before tripline had heard of the fork.
    pub raced_blocks: RefCell<Vec<u64>>,
    pub uprobes: RefCell<BTreeMap<WatchId, Uprobes>>,
    /// The memory has gone without a stop at which it could be read a last time.
    pub has_vanished: Cell<bool>,
}

pub fn page_of(addr: u64) -> u64 {
    addr - addr % PAGE
}

impl Space {
    /// The memory of a new program, or with `parent` the copy that `fork` makes. A copy has neither protection
    /// nor uprobes.
    pub fn new(number: usize, parent: Option<&Self>, now: u64) -> Self {
        let mut space = Self { number, exec_time: now, ..Self::default() };
        if let Some(parent) = parent {
            space.exec_time = parent.exec_time;
            space.private = Rc::new((*parent.private).clone());
            (space.shared, space.objects) = (parent.shared.clone(), parent.objects.clone());
            space.raced_blocks = parent.raced_blocks.clone();
        }
        space.set_word(STORE, STORE_CODE);
        space.set_word(SPACE_NUMBER, number as u64);
        space
    }

    fn words(&self, addr: u64) -> Words {
        match &*self.shared.borrow() {
            Some(shared) if addr == SHAREABLE => shared.clone(),
            _ => self.private.clone(),
        }
    }

    pub fn word(&self, addr: u64) -> u64 {
        self.words(addr).borrow().get(&addr).copied().unwrap_or(0)
    }

    pub fn set_word(&self, addr: u64, value: u64) {
        self.words(addr).borrow_mut().insert(addr, value);
    }

    /// The addresses of the words from `start` to `end` that are not zero.
    pub fn words_in_use(&self, start: u64, end: u64) -> Vec<u64> {
        let mut used: Vec<u64> = self.private.borrow().range(start..end).map(|(&addr, _)| addr).collect();
        if (start..end).contains(&SHAREABLE) {
            used.push(SHAREABLE);
        }
        used.retain(|&addr| self.word(addr) != 0);
        used
    }

    pub fn memory(self: Rc<Self>) -> Memory {
        Memory::new(move |addr, bytes| {
            let (start, end) = (addr.get(), addr.get().saturating_add(bytes.len() as u64));
            bytes.fill(0);
            for word in self.words_in_use(start & !7, end) {
                for (at, byte) in (word..).zip(self.word(word).to_le_bytes()) {
                    if (start..end).contains(&at) {
                        bytes[(at - start) as usize] = byte;
                    }
                }
            }
            true
        })
    }

    /// The state of the page that holds `addr`, if that is registered.
    pub fn page_state(&self, addr: u64) -> Option<PageState> {
        self.pages.borrow().get(&page_of(addr)).copied()
    }

    pub fn is_protected(&self, addr: u64) -> bool {
        self.page_state(addr) == Some(PageState::Protected)
    }

    /// The mappings that tripline has reason to look at, in address order.
    pub fn mappings(&self) -> Vec<Mapping> {
        let mut all = vec![anonymous(BUFFER_PAGES[0], 2 * PAGE), anonymous(BLOCKS[0], PAGE)];
        if self.shared.borrow().is_some() {
            all.insert(0, shared_mapping());
        }
        all
    }
}

pub fn anonymous(addr: u64, len: u64) -> Mapping {
    Mapping { range: AddrRange { addr: Addr::new(addr), len }, writable: true, ..Mapping::default() }
}

pub fn shared_mapping() -> Mapping {
    Mapping { shared: true, file: FileId { device: 1, inode: 1 }, ..anonymous(SHAREABLE, PAGE) }
}
