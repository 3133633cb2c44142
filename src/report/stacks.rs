//! What every format does with stacks: naming their frames, grouping them, and formatting each once.

use crate::model::{Site, Stack, WatchSummary, plural};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Where the hits came from that found no room among the watch's sites, if any did.
pub fn places_past_limit(watch: &WatchSummary) -> Option<String> {
    let kept = plural(watch.sites.len() as u64, "place");
    (watch.other_sites > 0).then(|| format!("from beyond the first {kept}, counted without their stacks"))
}

/// The stacks that end in the same line of the same function.
pub struct Accessor<'a> {
    pub function: String,
    pub location: String,
    pub count: u64,
    pub sites: Vec<&'a Site>,
}

/// The busiest first. One that is called from a thousand places takes one row, and hides no other.
pub fn by_accessor(sites: &[Site]) -> Vec<Accessor<'_>> {
    let (mut accessors, mut indexes) = (Vec::<Accessor>::new(), FxHashMap::default());
    for site in sites {
        let frame = site.stack.frames.first();
        let function = frame.map_or("(no stack)".into(), crate::model::Frame::name);
        let key = (function.clone(), frame.map(|frame| (&frame.file, frame.line, &frame.module)));
        let index = *indexes.entry(key).or_insert(accessors.len());
        if index == accessors.len() {
            let location = frame.map(crate::model::Frame::location).unwrap_or_default();
            accessors.push(Accessor { function, location, count: 0, sites: Vec::new() });
        }
        accessors[index].count = accessors[index].count.saturating_add(site.count);
        accessors[index].sites.push(site);
    }
    accessors.sort_by_key(|accessor| Reverse(accessor.count));
    accessors
}

/// Keeps what a stack looks like, so that it is formatted once and not at each hit.
#[derive(Default)]
pub struct StackCache {
    rendered: FxHashMap<u64, String>,
    bytes: usize,
}

impl StackCache {
    const MAX_BYTES: usize = 16 << 20;

    pub fn get(&mut self, stack: &Stack, render: impl FnOnce() -> String) -> &str {
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.rendered.entry(stack.id).or_insert_with(|| {
            let rendered = render();
            self.bytes += rendered.len();
            rendered
        })
    }
}
