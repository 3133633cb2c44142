//! A trace in Chrome's JSON format, which Perfetto opens. A hit is an instant on its thread's track,
//! each number in a watched value is a counter, and what has no thread is an instant across all tracks.

use super::coverage::distinct_gaps;
use super::json::Escaping;
use super::log::{Line, Reading, readings};
use super::stacks::StackCache;
use crate::model::{Stack, plural};
use rustc_hash::FxHashSet;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// Each event carries its own copy of the stack, and Perfetto loads the whole file into a browser.
const MAX_FRAMES: usize = 16;

#[derive(Serialize)]
struct TraceEvent<'a, A> {
    #[serde(rename = "ph")]
    phase: char,
    /// Of an instant: its thread, or everything.
    #[serde(rename = "s", skip_serializing_if = "Option::is_none")]
    scope: Option<char>,
    name: &'a str,
    pid: i64,
    tid: i64,
    #[serde(rename = "ts")]
    microseconds: f64,
    args: A,
}

#[derive(Serialize)]
struct Details<'a> {
    old: Option<&'a str>,
    new: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    stack: &'a str,
}

impl<'a> Details<'a> {
    fn of(line: &Line<'a>, stack: &'a str) -> Self {
        Self { old: line.old.map(RawValue::get), new: line.new.map(RawValue::get), stack }
    }
}

fn stack_text(stack: &Stack) -> String {
    let frames = stack.frames.iter().take(MAX_FRAMES);
    let mut lines: Vec<_> = frames.map(|frame| format!("{} {}", frame.name(), frame.location())).collect();
    if stack.frames.len() > MAX_FRAMES {
        lines.push(format!(
            "... and {} in the log",
            plural((stack.frames.len() - MAX_FRAMES) as u64, "more frame")
        ));
    }
    lines.join("\n")
}

/// The list of events, and whose and when the next ones are.
struct Events<W> {
    out: Escaping<W>,
    has_begun: bool,
    pid: i64,
    tid: i64,
    time_ns: u64,
}

impl<W: Write> Events<W> {
    fn add(&mut self, phase: char, scope: Option<char>, name: &str, args: impl Serialize) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        self.out.write_all(if is_first { b"\n" } else { b",\n" })?;
        let (pid, tid, microseconds) = (self.pid, self.tid, self.time_ns as f64 / 1e3);
        Ok(serde_json::to_writer(
            &mut self.out,
            &TraceEvent { phase, scope, name, pid, tid, microseconds, args },
        )?)
    }
}

pub struct TraceWriter<W> {
    events: Events<W>,
    /// The target, for records that name no process.
    first_pid: i64,

    named_threads: FxHashSet<i64>,
    stacks: StackCache,
}

impl<W: Write> TraceWriter<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(b"{\"traceEvents\":[")?;
        Ok(Self {
            events: Events { out: Escaping(out), has_begun: false, pid: 0, tid: 0, time_ns: 0 },
            first_pid: 0,

            named_threads: FxHashSet::default(),
            stacks: StackCache::default(),
        })
    }

    pub fn write(&mut self, line: &Line, time_ns: u64, stack: &Stack) -> io::Result<()> {
        let events = &mut self.events;
        (events.pid, events.tid, events.time_ns) = (line.pid.unwrap_or(self.first_pid), line.tid, time_ns);
        match &*line.kind {
            "start" => {
                self.first_pid = line.pid.unwrap_or(0);
                Ok(())
            }
            "hit" => self.hit(line, stack),
            "change" => {
                events.add(
                    'i',
                    Some('g'),
                    &format!("{}: unexplained change", line.spec),
                    Details::of(line, ""),
                )?;
                self.counters(line)
            }
            "lost" => events.add(
                'i',
                Some('g'),
                &format!("{} lost", plural(line.count, "trap")),
                json!({"watch": line.watch}),
            ),
            "crash" => events.add('i', Some('g'), &line.signal, json!({"stack": stack_text(stack)})),
            "summary" => self.gaps(line),
            _ => Ok(()),
        }
    }

    /// A gap has no time, so each comes at the end of its run.
    fn gaps(&mut self, summary: &Line) -> io::Result<()> {
        distinct_gaps(&summary.gaps()).iter().try_for_each(|gap| {
            let details = json!({"watches": gap.watches, "detail": gap.detail});
            self.events.add('i', Some('g'), &format!("gap in this run: {}", gap.kind), details)
        })
    }

    fn hit(&mut self, hit: &Line, stack: &Stack) -> io::Result<()> {
        let events = &mut self.events;
        if self.named_threads.insert(hit.tid) {
            events.add('M', None, "thread_name", json!({"name": hit.comm}))?;
            if events.pid == hit.tid {
                events.add('M', None, "process_name", json!({"name": hit.comm}))?;
            }
        }
        let name = format!(
            "{}: {}",
            hit.spec,
            stack.frames.first().map(crate::model::Frame::name).unwrap_or_default()
        );
        events.add('i', Some('t'), &name, Details::of(hit, self.stacks.get(stack, || stack_text(stack))))?;
        self.counters(hit)
    }

    fn counters(&mut self, line: &Line) -> io::Result<()> {
        let number = |(path, reading): (String, Reading)| {
            let Reading::Number(number) = reading else { return None };
            Some((if path.is_empty() { "value".into() } else { path }, number))
        };
        let numbers: BTreeMap<String, f64> = readings(line.new).into_iter().filter_map(number).collect();
        // A kernel variable is one variable, whichever process writes it.
        if self.first_pid == 0 {
            self.events.pid = 0;
        }
        if numbers.is_empty() { Ok(()) } else { self.events.add('C', None, &line.spec, numbers) }
    }

    /// Ends the trace, and gives its writer back.
    pub fn finish(mut self) -> io::Result<W> {
        self.events.out.write_all(b"\n]}\n")?;
        self.events.out.flush()?;
        Ok(self.events.out.0)
    }
}
