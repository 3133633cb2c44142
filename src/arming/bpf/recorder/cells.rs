//! Hands out the cells of an array that tripline shares with its BPF programs.
//!
//! A *cell* is a fixed number of words, whose meanings `layout::cell` gives. Programs may write it at any time, so
//! every access is atomic.

use crate::arming::bpf::layout::cell;
use crate::model::{Error, ErrorKind, Result};
use crate::sys::bpf::SharedArray;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

pub struct Cells {
    array: Arc<SharedArray>,
    free: RefCell<Vec<usize>>,
}

/// A cell that is free again when this is dropped, so that no failure can leak it.
pub struct SharedCell {
    cells: Rc<Cells>,
    index: usize,
}

impl Cells {
    /// Gives out the cells with these indexes, the lowest first.
    pub fn new(array: Arc<SharedArray>, indexes: std::ops::Range<usize>) -> Rc<Self> {
        Rc::new(Self { array, free: RefCell::new(indexes.rev().collect()) })
    }

    #[cfg(test)]
    pub fn free(&self) -> usize {
        self.free.borrow().len()
    }

    /// Takes a free cell, and sets these fields. The others are zero.
    pub fn take(self: &Rc<Self>, fields: &[(usize, u64)]) -> Result<Rc<SharedCell>> {
        let full = || {
            let error = Error::new("there are too many threads for --method bpf");
            error.with_kind(ErrorKind::LimitReached).with_hint("use --method sample")
        };
        let cell = SharedCell { cells: self.clone(), index: self.free.borrow_mut().pop().ok_or_else(full)? };
        for field in 0..cell::BYTES / 8 {
            cell.set(field, 0);
        }
        for &(field, value) in fields {
            cell.set(field, value);
        }
        Ok(Rc::new(cell))
    }
}

impl SharedCell {
    pub fn index(&self) -> u64 {
        self.index as u64
    }

    fn field(&self, field: usize) -> &AtomicU64 {
        self.cells.array.words.word(self.index * cell::BYTES / 8 + field)
    }

    pub fn get(&self, field: usize) -> u64 {
        self.field(field).load(SeqCst)
    }

    pub fn set(&self, field: usize, value: u64) {
        self.field(field).store(value, SeqCst);
    }
}

impl Drop for SharedCell {
    fn drop(&mut self) {
        self.cells.free.borrow_mut().push(self.index);
    }
}
