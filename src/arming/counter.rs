//! Counts traps and nothing else, at their bare cost.

use super::event::{attributes_of, make_inherited, open_on};
use super::refusal::Refusal;
use super::{Capture, Context, Events, Tallies, ThreadInfo, Unrecorded};
use crate::plan::Breakpoint;
use crate::target::Memory;
use std::rc::Rc;

pub struct Counter {
    /// Whether threads inherit the events, and if so whether processes do too.
    pub inherit: Option<bool>,
}

impl Capture for Counter {
    fn open(
        &mut self,
        context: Context,
        _: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        _: &Memory,
    ) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(breakpoint);
        attributes.__bindgen_anon_1.sample_period = 0;
        if let Some(follow_forks) = self.inherit {
            make_inherited(&mut attributes, follow_forks);
        }
        Ok(vec![open_on(context, &attributes)?.into()])
    }

    fn close(&mut self, _: Context, breakpoint: &Breakpoint, counted: u64, tallies: &mut Tallies) {
        tallies.push((breakpoint.id, Unrecorded { counted, ..Unrecorded::default() }));
    }
}
