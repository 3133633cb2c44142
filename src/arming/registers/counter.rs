//! The backend for runs that only count. Its events have no sample period, so a trap costs the bare minimum.
//!
//! A breakpoint's count is read once, when the breakpoint is removed.

use super::backend::{Counts, Events, Insertion, SlotBackend, Unrecorded};
use super::event::{attributes_of, open_on};
use super::refusal::Refusal;
use crate::model::{BreakpointId, Context};

pub struct Counter;

impl SlotBackend for Counter {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(insertion);
        attributes.__bindgen_anon_1.sample_period = 0;
        Ok(vec![open_on(insertion.context, &attributes)?.into()])
    }

    fn remove(&mut self, _: Context, id: BreakpointId, counted: u64, counts: &mut Counts) {
        counts.push((id, Unrecorded { counted, ..Unrecorded::default() }));
    }
}
