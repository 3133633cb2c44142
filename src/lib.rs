//! Hardware watchpoints by name for Linux.

mod model;
mod spec;
