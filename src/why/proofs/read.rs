//! Bytes whose last write is worth knowing, with what was known of them when they were read.

use super::naming::Place;
use super::slice::Load;
use crate::model::{Addr, AddrRange};

/// The call that some bytes on a stack belong to. Before it they were some other call's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub entry: Addr,
    pub frame_address: Addr,
}

#[derive(Clone, Debug)]
pub struct Lead {
    pub load: Load,
    pub place: Option<Place>,
    pub owner: Option<Owner>,
    /// The heap block that they lie in.
    pub block: Option<AddrRange>,
    /// They are a pointer to something.
    pub points_somewhere: bool,
    /// The allocator has read them.
    pub is_metadata: bool,
}
