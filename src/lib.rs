//! Hardware watchpoints by name for Linux.

mod arch;
mod model;
mod plan;
mod size;
mod spec;
mod symbols;
mod sys;
mod target;
