//! Records as text for people and as JSON Lines for programs, and pictures from a saved log.

mod diagnostic;
mod exports;
mod html;
mod json;
mod log;
mod style;
mod summary;
mod text;

pub use exports::{TraceWriter, folded_stacks};
pub use html::page;
pub use json::JsonWriter;
pub use log::Log;
pub use style::Style;
pub use text::TextWriter;

use crate::model::Stack;
use rustc_hash::FxHashMap;

/// Keeps what a stack looks like, so that it is formatted once and not at each hit.
#[derive(Default)]
struct StackCache(FxHashMap<u64, Vec<u8>>, usize);

impl StackCache {
    const MAX_BYTES: usize = 16 << 20;

    fn get(&mut self, stack: &Stack, render: impl FnOnce() -> Vec<u8>) -> &[u8] {
        if self.1 > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.0.entry(stack.id).or_insert_with(|| {
            let rendered = render();
            self.1 += rendered.len();
            rendered
        })
    }
}
