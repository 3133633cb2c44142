//! The array of cells that programs count in, and who has which.

use super::layout::cell;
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
pub struct Cell {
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

    /// A cell with these fields set, and the others zero.
    pub fn take(self: &Rc<Self>, fields: &[(usize, u64)]) -> Result<Cell> {
        let full = || {
            let error = Error::new("there are too many threads for --method bpf");
            error.with_kind(ErrorKind::LimitReached).with_hint("use --method sample")
        };
        let cell = Cell { cells: self.clone(), index: self.free.borrow_mut().pop().ok_or_else(full)? };
        for field in 0..cell::BYTES / 8 {
            cell.set(field, 0);
        }
        for &(field, value) in fields {
            cell.set(field, value);
        }
        Ok(cell)
    }
}

impl Cell {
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

impl Drop for Cell {
    fn drop(&mut self) {
        self.cells.free.borrow_mut().push(self.index);
    }
}
