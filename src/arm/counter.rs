//! Counts traps and nothing else, at their bare cost.

use super::event::{attributes_of, make_inherited, open_on};
use super::refusal::Refusal;
use super::{Capture, Events, Occupant, Seat, Tallies, Tally};
use crate::plan::Trap;
use crate::target::Memory;
use std::rc::Rc;

pub struct Counter {
    /// Whether threads inherit the events, and if so whether processes do too.
    pub inherit: Option<bool>,
}

impl Capture for Counter {
    fn open(&mut self, seat: Seat, _: Occupant, trap: &Rc<Trap>, _: &Memory) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(trap);
        attributes.__bindgen_anon_1.sample_period = 0;
        if let Some(follow_forks) = self.inherit {
            make_inherited(&mut attributes, follow_forks);
        }
        Ok(vec![open_on(seat, &attributes)?.into()])
    }

    fn close(&mut self, _: Seat, trap: &Trap, counted: u64, tallies: &mut Tallies) {
        tallies.push((trap.id, Tally { counted, ..Tally::default() }));
    }
}
