//! What every format does with stacks: grouping them by their innermost frame, and formatting each once.
//!
//! A *site* is one distinct stack with its count of hits. An *accessor* is the function and line that made
//! an access, which is the innermost frame of one or more sites.

use super::grouped;
use crate::model::{Frame, Site, Stack, WatchSummary, plural};
use rustc_hash::FxHashMap;

use std::cmp::Reverse;
use std::fmt::Display;

/// Says where a watch's `other_sites` came from: the hits whose stacks found no room among its sites.
pub fn places_past_limit(watch: &WatchSummary) -> String {
    format!(
        "from beyond the first {}, counted without their stacks",
        plural(watch.sites.len() as u64, "place")
    )
}

/// The sites whose innermost frame is the same line of the same function.
pub struct AccessorGroup<'a> {
    pub function: String,
    pub location: String,
    pub count: u64,
    pub sites: Vec<&'a Site>,
}

/// Groups sites by accessor, the busiest first. An accessor that is called from a thousand places then takes
/// one row, and hides no other.
pub fn by_accessor(sites: &[Site]) -> Vec<AccessorGroup<'_>> {
    let keyed = sites.iter().map(|site| {
        let frame = site.stack.frames.first();
        let function = frame.map_or("(no stack)".into(), Frame::name);
        ((function, frame.map(|frame| (&frame.file, frame.line, &frame.module))), site)
    });
    let mut accessors = Vec::new();
    for ((function, _), sites) in grouped(keyed) {
        let location = sites[0].stack.frames.first().map(Frame::location).unwrap_or_default();
        let count = sites.iter().map(|site| site.count).fold(0, u64::saturating_add);
        accessors.push(AccessorGroup { function, location, count, sites });
    }
    accessors.sort_by_key(|accessor| Reverse(accessor.count));
    accessors
}

/// The text of each stack, by the stack's id, so that a stack is formatted once and not at each hit.
/// The cache is emptied when it is full, so memory stays flat.
#[derive(Default)]
pub struct StackCache<T = String> {
    rendered: FxHashMap<u64, T>,
    bytes: usize,
}

impl<T: Default + Display> StackCache<T> {
    const MAX_BYTES: usize = 16 << 20;

    pub fn get(&mut self, stack: &Stack, render: impl FnOnce() -> T) -> &T {
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.rendered.entry(stack.id).or_insert_with(|| {
            let rendered = render();
            // `Display` is how a `String` and JSON's `RawValue` both give their text. This runs once for each
            // stack.
            self.bytes += rendered.to_string().len();
            rendered
        })
    }
}
