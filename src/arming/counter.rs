//! Counts traps and nothing else, at their bare cost.

use super::backend::{Backend, Counts, Events, Insertion, Unrecorded};
use super::event::{attributes_of, make_inherited, open_on};
use super::refusal::Refusal;
use crate::model::{BreakpointId, Context};

pub struct Counter {
    inherit: Option<bool>,
}

impl Counter {
    /// `inherit` says whether threads inherit the events, and if so whether processes do too.
    pub fn new(inherit: Option<bool>) -> Self {
        Self { inherit }
    }
}

impl Backend for Counter {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(insertion.breakpoint);
        attributes.__bindgen_anon_1.sample_period = 0;
        if let Some(follow_forks) = self.inherit {
            make_inherited(&mut attributes, follow_forks);
        }
        Ok(vec![open_on(insertion.context, &attributes)?.into()])
    }

    fn remove(&mut self, _: Context, id: BreakpointId, counted: u64, counts: &mut Counts) {
        counts.push((id, Unrecorded { counted, ..Unrecorded::default() }));
    }
}
