//! The target's memory as data: addresses, ranges, and contents. Reading that memory is left to `target`.

pub mod access;
pub mod addr;
pub mod bytes;
pub mod patch;
pub mod words;
