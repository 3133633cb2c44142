//! Formats that other tools read: folded stacks for flame graphs, and Chrome's trace format for Perfetto.

use super::log::Line;
use super::text::{function_of, location_of};
use crate::model::{Stack, Summary, printable};
use rustc_hash::FxHashSet;
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// One line for each stack: the watch, the frames from the outermost in, and the count.
pub fn folded_stacks(summary: &Summary) -> String {
    let mut counts = BTreeMap::<String, u64>::new();
    for (watch, site) in
        summary.watches.iter().flat_map(|watch| watch.sites.iter().map(move |site| (watch, site)))
    {
        let names =
            std::iter::once(watch.spec.clone()).chain(site.stack.frames.iter().rev().map(function_of));
        let names: Vec<String> = names.map(|name| printable(&name).replace(';', ":")).collect();
        let count = counts.entry(names.join(";")).or_default();
        *count = count.saturating_add(site.count);
    }
    counts.into_iter().map(|(stack, count)| format!("{stack} {count}\n")).collect()
}

/// Each hit is an instant on its thread's track, and each numeric watch a counter.
pub struct TraceWriter<W> {
    out: W,
    named: FxHashSet<i64>,
    separator: &'static str,
    result: io::Result<()>,
}

impl<W: Write> TraceWriter<W> {
    pub fn new(mut out: W) -> Self {
        Self {
            result: out.write_all(b"{\"traceEvents\":["),
            out,
            named: FxHashSet::default(),
            separator: "\n",
        }
    }

    pub fn hit(&mut self, hit: &Line, stack: &Stack) {
        let (pid, tid, time) = (hit.pid.unwrap_or(0), hit.tid, hit.time_ns.unwrap_or(0) as f64 / 1e3);
        let frames: Vec<String> = stack
            .frames
            .iter()
            .take(16)
            .map(|frame| format!("{} {}", function_of(frame), location_of(frame)))
            .collect();
        let name = format!("{}: {}", hit.spec, stack.frames.first().map(function_of).unwrap_or_default());
        let details = json!({"old": hit.old.map(|old| old.get()), "new": hit.new.map(|new| new.get()), "stack": frames.join("\n")});
        let events = [
            self.named.insert(tid).then(|| json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": hit.comm}})),
            Some(json!({"ph": "i", "s": "t", "name": name, "pid": pid, "tid": tid, "ts": time, "args": details})),
            hit.new_number().map(|value| json!({"ph": "C", "name": hit.spec, "pid": pid, "ts": time, "args": {"value": value}})),
        ];
        for event in events.into_iter().flatten() {
            if self.result.is_ok() {
                self.result = write!(self.out, "{}{event}", std::mem::replace(&mut self.separator, ",\n"));
            }
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.result.and_then(|()| self.out.write_all(b"\n]}\n")).and_then(|()| self.out.flush())
    }
}
