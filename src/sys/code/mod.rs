//! Machine code that tripline copies into other processes, and never runs itself.

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only that processor has a translator"))]
pub mod check_code;
pub mod clock_code;
