//! Hardware watchpoints by name for Linux.

mod arch;
mod arm;
mod explain;
mod model;
mod plan;
mod size;
mod spec;
mod symbols;
mod sys;
mod target;
