//! Turns the stacks of a saved log back into the model's.
//!
//! A log repeats the same stack in hit after hit, and the same frames in stack after stack. Each is
//! therefore looked up by its JSON text, and parsed only the first time.

use crate::model::{Frame, Stack, StackPool};
use crate::report::format::FrameJson;
use rustc_hash::FxHashMap;
use serde_json::value::RawValue;
use std::sync::Arc;

/// What pieces of JSON text have been parsed to. The cache is emptied when it is full, so memory stays flat.
#[derive(Default)]
struct ParseCache<T> {
    by_text: FxHashMap<String, Arc<T>>,
    /// The total length of the keys.
    bytes: usize,
}

impl<T: Default> ParseCache<T> {
    const MAX_BYTES: usize = 16 << 20;

    /// Returns what `text` was parsed to before, or else calls `parse`. A failure is not cached.
    fn get(&mut self, text: &str, parse: impl FnOnce() -> Option<Arc<T>>) -> Option<Arc<T>> {
        if let Some(known) = self.by_text.get(text) {
            return Some(known.clone());
        }
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        let parsed = parse()?;
        self.bytes += text.len();
        self.by_text.insert(text.to_owned(), parsed.clone());
        Some(parsed)
    }
}

/// Parses each distinct stack and frame once, and shares the result.
#[derive(Default)]
pub struct LoggedStacks {
    stacks: ParseCache<Stack>,
    frames: ParseCache<Frame>,
    pool: StackPool,
}

impl LoggedStacks {
    /// Parses the JSON text of a `stack` field. A stack that is missing or damaged has no frames.
    pub fn parse(&mut self, text: Option<&str>) -> Arc<Stack> {
        let (Self { stacks, frames, pool }, text) = (self, text.unwrap_or("[]"));
        let parse = || {
            let frame = |text: &RawValue| {
                let parse = || Some(pool.frame(serde_json::from_str::<FrameJson>(text.get()).ok()?.into()));
                frames.get(text.get(), parse)
            };
            let texts: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            let frames: Vec<_> = texts.into_iter().map(frame).collect::<Option<_>>()?;
            Some(pool.stack(Stack { frames: frames.into(), ..Stack::default() }))
        };
        stacks.get(text, parse).unwrap_or_else(|| pool.stack(Stack::default()))
    }
}
