//! Machine code that tripline copies into other processes, and never runs itself.

pub mod check_code;
pub mod clock_code;
