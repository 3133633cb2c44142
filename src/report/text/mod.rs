//! Records as a person reads them.

mod answers;
mod chain;
mod diagnostic;
mod folding;
mod parts;
mod place;
mod stack;
mod style;
mod summary;

pub use style::Style;
pub use summary::live_table;

use super::stacks::StackCache;
use super::wall_time;
use crate::model::{
    Access, Backend, Change, Crash, Event, HeapObject, Hit, Record, Task, Value, ValueSource, plural,
    printable,
};
use folding::{Fold, Folding, Showing};
use place::{describe, describe_move, reach, transition};
use rustc_hash::FxHashSet;
use stack::{render_stack, stack_in_short};
use std::time::SystemTime;

const INDENT: &str = "    ";
const NO_INSTRUCTION: &str =
    "the instruction is unknown; after a jump or a return, the first frame is where it led";

#[derive(Default)]
pub struct TextWriter {
    style: Style,
    stacks: StackCache,
    hits: u64,
    /// `None` for the kernel.
    pid: Option<i32>,
    /// The watches whose place has been described in full.
    described: FxHashSet<u32>,
    follows_hit: bool,
    /// `printf` has left a line open.
    is_in_line: bool,
    folding: Option<Folding>,
}

fn when(time_ns: u64, on_wall: Option<SystemTime>) -> String {
    on_wall.map_or_else(|| format!("+{:.3}s", time_ns as f64 / 1e9), wall_time)
}

impl TextWriter {
    pub fn new(style: Style) -> Self {
        Self { style, ..Self::default() }
    }

    /// One for a terminal, which folds repeats.
    pub fn folding(style: Style) -> Self {
        Self { folding: Some(Folding::new()), ..Self::new(style) }
    }

    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        let text = self.text_of(record);
        if !text.is_empty() || matches!(record, Record::Ready) {
            self.write_folds(out);
            let is_printed = matches!(record, Record::Printed { .. });
            out.extend((self.is_in_line && !is_printed).then_some(b'\n'));
            self.is_in_line = is_printed && !text.ends_with('\n');
            self.follows_hit = matches!(record, Record::Event(Event::Hit(_)));
        }
        out.extend_from_slice(text.as_bytes());
    }

    /// For when some time has passed.
    pub fn write_due(&mut self, out: &mut Vec<u8>) {
        if self.folding.as_mut().is_some_and(Folding::is_due) {
            self.write_folds(out);
        }
    }

    fn write_folds(&mut self, out: &mut Vec<u8>) {
        for Fold { count, stack, last } in self.folding.as_mut().map(Folding::take_folds).unwrap_or_default()
        {
            let from = match stack {
                Some(number) => format!("stack {number}"),
                None => format!(
                    "further stacks in {}",
                    last.stack.frames.first().map(|it| it.name()).unwrap_or_default()
                ),
            };
            let (more, what) = (plural(count, "more hit"), self.what(&last));
            let line = format!(
                "{}  {what}\n",
                self.style.faint(&format!("{more} from {from}, up to #{}", last.number))
            );
            out.extend(std::mem::take(&mut self.is_in_line).then_some(b'\n'));
            out.extend_from_slice(line.as_bytes());
        }
    }

    fn text_of(&mut self, record: &Record) -> String {
        let style = self.style;
        match record {
            Record::Event(event) => self.event(event),
            Record::Resolved(placed) => answers::resolved(placed, style),
            Record::Symbol(symbol) => answers::symbol(symbol, style),
            Record::Error(error) => diagnostic::render(&style.bad("error:"), error, style),
            Record::Note(note) => format!("{}\n", printable(note)),
            Record::Echo(text) => text.split('\n').map(|line| format!("{}\n", printable(line))).collect(),
            Record::Value { expr, value, text, after_text } => {
                answers::value(expr, value, text.as_ref(), style) + &answers::bytes_after_text(after_text)
            }
            Record::Printed { shown, .. } => shown.clone(),
            Record::Memory { addr, bytes, .. } => answers::hexdump(*addr, bytes),
            Record::Found { addr, part, .. } => format!(
                "{}\n",
                format!("{addr:#x}  {}", printable(part.as_deref().unwrap_or_default())).trim_end()
            ),
            Record::Heartbeat { time, totals, .. } => {
                format!("{} so far: {}", wall_time(*time), summary::totals_line(totals, style))
            }
            Record::Watches(rows) if rows.is_empty() => "no watches\n".into(),
            Record::Watches(rows) => rows.iter().map(answers::watch_row).collect(),
            Record::Backtrace { tid, comm, stack } => {
                format!("thread {tid} \"{}\"\n{}", printable(comm), render_stack(stack, INDENT, style))
            }
            Record::Threads(rows) => rows.iter().map(answers::thread_row).collect(),
            Record::Registers(registers) => registers.iter().map(answers::register).collect(),
            Record::Crash(crash) => self.crash(crash),
            Record::Origin(origin) => chain::origin(origin, style),
            Record::Verdict(verdict) => chain::verdict(verdict, style),
            Record::Frame { number, stack } => stack::render_frame(stack, *number, style),
            Record::Check { name, result: Ok(message) } => {
                format!("{}  {name:15} {}\n", style.value("ok"), printable(message))
            }
            Record::Check { name, result: Err(error) } => {
                diagnostic::render(&format!("{}  {name:15}", style.bad("no")), error, style)
            }
            Record::Done { .. } | Record::Ready | Record::Running | Record::Progress(_) => String::new(),
        }
    }

    fn event(&mut self, event: &Event) -> String {
        let (style, gap) = (self.style, if self.follows_hit { "\n" } else { "" });
        match event {
            Event::Start { method, pid, pids, cgroup, .. } => {
                self.pid = pid.or(cgroup.as_ref().map(|_| 0));
                let target = match (cgroup, pid) {
                    (Some(path), _) => {
                        format!("the cgroup {}, with {} in it now", path.display(), pids.len())
                    }
                    (_, Some(pid)) if pids.len() > 1 => format!("process {pid} and {} more", pids.len() - 1),
                    (_, Some(pid)) => format!("process {pid}"),
                    (_, None) => "the kernel".into(),
                };
                style.faint(&format!("tripline: watching {target}, method {}", method.name())) + "\n"
            }
            Event::Armed(placed) if self.described.contains(&placed.watch) => {
                let at = placed.addr.map(|addr| format!(" at {addr:#x}")).unwrap_or_default();
                let by = placed
                    .backend
                    .filter(|&it| it != Backend::Registers)
                    .map(|it| format!(", by {}", it.name()));
                format!(
                    "{gap}watch {}: {} is armed{at}{}\n{}",
                    placed.watch,
                    printable(&placed.label),
                    by.unwrap_or_default(),
                    describe_move(placed, style)
                )
            }
            Event::Armed(placed) => {
                self.described.insert(placed.watch);
                format!(
                    "{gap}watch {}: {}{}",
                    placed.watch,
                    describe(placed, style),
                    describe_move(placed, style)
                )
            }
            Event::Pending { watch, reason } => {
                format!("{gap}watch {watch} is pending: {}\n", printable(reason))
            }
            Event::Disarmed { watch, reason } => {
                format!("{gap}watch {watch} is disarmed: {}\n", printable(reason))
            }
            Event::Hit(hit) => {
                self.hits += 1;
                let heading = format!("#{}", hit.number);
                match self.folding.as_mut().map(|folding| folding.take(hit)) {
                    None => self.hit(hit, &heading, None),
                    Some(Showing::Whole(number)) => self.hit(hit, &heading, Some(number)),
                    Some(Showing::Short(number)) => self.short_hit(hit, &heading, number),
                    Some(Showing::Folded) => String::new(),
                }
            }
            Event::Change(change) => self.change(change),
            Event::Lost { watch, count } => {
                let of = watch.map(|watch| format!(" of watch {watch}")).unwrap_or_default();
                format!("\n{} {}{of} could not be recorded\n", style.bad("lost:"), plural(*count, "trap"))
            }
            Event::Warning(warning) => diagnostic::render(&style.doubtful("warning:"), warning, style),
            // A lone hit has just been shown with its stack.
            Event::Summary(totals) => {
                summary::render(totals, self.hits != 1 || totals.hits != 1, self.folding.as_ref(), style)
            }
        }
    }

    fn change(&self, change: &Change) -> String {
        let (style, (label, layout)) = (self.style, change.shown());
        let why = match change.is_scanned {
            true => "found by comparing, so its writer is not known",
            false => "no hit explains this: another process, the kernel or a device wrote it",
        };
        let mut text = format!(
            "\n{}  {}   {}\n{INDENT}{why}\n",
            style.doubtful("change"),
            transition(label, layout, &change.old, &change.new, style),
            style.faint(&format!("by {}", when(change.time_ns, change.wall_time))),
        );
        if let Some(written) = change.written {
            let reach = printable(&reach(&change.place, change.addr, written)).into_owned();
            text += &format!("{INDENT}{} the changes span {reach}\n", style.doubtful("note:"));
        }
        text
    }

    fn what(&self, hit: &Hit) -> String {
        let (style, place) = (self.style, &*hit.place);
        let is_address = place.label.starts_with(|c: char| c.is_ascii_digit());
        let (label, layout) = hit.shown();
        let label = match &hit.symbol {
            Some(symbol) if is_address && !place.shows_parts() => &format!("{symbol} ({label})"),
            _ => label,
        };
        match hit.access {
            Access::Execute if let Some(result) = hit.result.as_deref() => {
                let value = Some(result).filter(|it| **it != Value::Unknown).map(|it| format!(" {it}"));
                format!("{} returned{}", style.strong(label), style.value(&value.unwrap_or_default()))
            }
            Access::Execute => format!("{} reached", style.strong(label)),
            Access::Read => {
                format!("{}: read {}", style.strong(label), style.value(&hit.new_value().to_string()))
            }
            _ => transition(label, layout, &hit.old, &hit.new, style),
        }
    }

    /// For a stack that has been shown as `number`.
    fn short_hit(&self, hit: &Hit, heading: &str, number: usize) -> String {
        let doubt = if hit.undecided { "  (undecided)" } else { "" };
        let rest = format!("{}  stack {number}: {}{doubt}", self.who(hit), stack_in_short(&hit.stack, 1));
        format!("{}  {}   {}\n", self.style.strong(heading), self.what(hit), self.style.faint(&rest))
    }

    /// Its stack is known by `number` from now on.
    fn hit(&mut self, hit: &Hit, heading: &str, number: Option<usize>) -> String {
        let (style, place) = (self.style, &*hit.place);
        let who = self.who(hit) + &number.map(|number| format!("  stack {number}")).unwrap_or_default();
        let mut text = format!("\n{}  {}   {}\n", style.strong(heading), self.what(hit), style.faint(&who));
        if let Some(Task { uid, ppid, parent, cgroup }) = hit.task() {
            let cgroup = cgroup.as_ref().map(|path| format!(", cgroup {path}")).unwrap_or_default();
            text += &format!(
                "{INDENT}{}\n",
                style.faint(&format!("uid {uid}, parent {ppid} \"{parent}\"{cgroup}"))
            );
        }
        text.extend(
            hit.instruction.as_ref().map(|instruction| format!("{INDENT}{}\n", style.faint(instruction))),
        );
        text += self.stacks.get(&hit.stack, || render_stack(&hit.stack, INDENT, style));
        let is_unobserved = hit.value_source == ValueSource::None && hit.access.writes();
        let reach =
            hit.written.map(|written| format!("the whole write spans {}", reach(place, hit.addr, written)));
        let notes = [
            reach.as_deref(),
            hit.note.as_deref(),
            hit.undecided.then_some("undecided: what would tell whether this hit counts was not observed"),
            (hit.ip.is_none() && !hit.in_kernel).then_some(NO_INSTRUCTION),
            (is_unobserved && heading == "#1").then_some("`?` is a value that was not observed"),
        ];
        for note in notes.into_iter().flatten() {
            text += &format!("{INDENT}{} {}\n", style.doubtful("note:"), printable(note));
        }
        text.extend(hit.object.as_ref().map(|object| self.life(object)));
        text
    }

    /// Where an object was freed, if it was, and where it was made.
    fn life(&mut self, HeapObject { nth, addr, maker, born, freed, .. }: &HeapObject) -> String {
        let (style, made) = (self.style, if maker.is_some() { "allocated" } else { "first passed" });
        let (mut text, mut subject) = (String::new(), format!("object {nth}, at {addr:#x}, was"));
        for (what, stack) in freed.iter().map(|freed| ("freed", freed)).chain([(made, born)]) {
            text += &format!("  {}\n", style.faint(&format!("{subject} {what} here:")));
            text += self.stacks.get(stack, || render_stack(stack, INDENT, style));
            subject = "and".into();
        }
        text
    }

    fn who(&self, hit: &Hit) -> String {
        let Hit { pid, tid, comm, cpu, .. } = hit;
        let task = match (self.pid == Some(*pid), pid == tid) {
            (true, _) => format!("thread {tid}"),
            (false, true) => format!("process {pid}"),
            (false, false) => format!("thread {tid} of {pid}"),
        };
        let mode = match self.pid {
            None => &format!(" on CPU {cpu}"),
            Some(_) if hit.in_kernel => ", in a system call",
            Some(_) => "",
        };
        format!("{task} \"{comm}\"{mode}  {}", when(hit.time_ns, hit.wall_time))
    }

    fn crash(&mut self, crash: &Crash) -> String {
        let Crash { signal, pid, tid, last_writes, .. } = crash;
        let who = match self.pid {
            Some(first) if first != *pid && pid == tid => format!("process {pid}"),
            Some(first) if first != *pid => format!("thread {tid} of {pid}"),
            _ => format!("thread {tid}"),
        };
        let at = crash.fault_addr.map(|addr| format!(", at address {addr:#x}")).unwrap_or_default();
        let headline = crash.note.clone().unwrap_or_else(|| format!("{who} died of {signal}{at}"));
        let mut text = format!("\n{} {}\n", self.style.bad("crash:"), printable(&headline));
        text.extend(crash.instruction.as_ref().map(|it| format!("{INDENT}{}\n", self.style.faint(it))));
        text.extend(crash.stack.as_ref().map(|stack| render_stack(stack, INDENT, self.style)));
        if crash.note.is_some() {
            return text;
        }
        text += match last_writes[..] {
            [] => "\nNo write was reported before it.\n",
            _ => "\nThe last writes before it, oldest first:\n",
        };
        text.extend(last_writes.iter().map(|hit| self.hit(hit, &format!("watch {}", hit.place.watch), None)));
        text
    }
}
