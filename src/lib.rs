//! Hardware watchpoints by name for Linux.

mod arch;
mod model;
mod spec;
mod symbols;
mod sys;
