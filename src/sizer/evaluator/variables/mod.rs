//! Finds the program's variables, and gives each an object.
//!
//! `located` turns a DWARF location into an object. `globals` uses it for variables with a symbol, `in_view` for the
//! locals at one program counter, and `callers` for locals that are read later. Deciding which of them a name means is
//! left to `names`.

pub mod callers;
pub mod globals;
pub mod in_view;
pub mod located;
