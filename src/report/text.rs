//! Records as a person reads them.

use super::{StackCache, Style, diagnostic, summary};
use crate::model::{
    Access, Bytes, Event, Frame, Hit, Placed, Record, SizeSource, Slot, Stack, Summary, Symbol, ThreadRow,
    Value, ValueSource, WatchRow, plural, printable,
};

/// Longer names push their own line's columns out, and not those of the whole stack.
const MAX_NAME_WIDTH: usize = 40;

#[derive(Default)]
pub struct TextWriter {
    style: Style,
    stacks: StackCache,
    hits: u64,
    pid: Option<i32>,
    /// The watches whose place has been described in full.
    described: Vec<u32>,
}

pub(super) fn function_of(frame: &Frame) -> String {
    frame.function.clone().unwrap_or_else(|| match (&frame.module, frame.offset) {
        (Some(module), Some(offset)) => format!("{module}+{offset:#x}"),
        _ => format!("{:#x}", frame.addr),
    })
}

/// File and line, or failing that the module.
pub(super) fn location_of(frame: &Frame) -> String {
    let file = frame.file.as_deref().map(|path| path.rsplit('/').next().unwrap_or(path));
    match (file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{file}:{line}"),
        (_, _, Some(module)) if frame.function.is_some() || frame.offset.is_none() => {
            format!("[{}]", module.trim_matches(['[', ']']))
        }
        _ => String::new(),
    }
}

pub(super) fn render_stack(stack: &Stack, indent: &str, style: Style) -> String {
    let width = |text: fn(&Frame) -> String| {
        stack
            .frames
            .iter()
            .map(|frame| text(frame).chars().count())
            .filter(|&len| len <= MAX_NAME_WIDTH)
            .max()
            .unwrap_or(0)
    };
    let (name_width, location_width, mut text) = (width(function_of), width(location_of), String::new());
    for (index, frame) in stack.frames.iter().enumerate() {
        let source =
            stack.source_line.as_ref().filter(|(at, _)| *at == index).map(|(_, line)| printable(line));
        let columns = [
            style.function(&format!("{:name_width$}", function_of(frame))),
            format!("{:location_width$}", printable(&location_of(frame))),
            [frame.inlined.then(|| style.faint("(inlined)")), source.map(Into::into)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        ];
        text += &format!("{indent}{}\n", columns.join("  ").trim_end());
    }
    if stack.truncated {
        text += &format!("{indent}{}\n", style.faint("... (the outer frames could not be found)"));
    }
    text
}

fn describe(placed: &Placed, style: Style) -> String {
    let source = match placed.size_source {
        SizeSource::Explicit => "as given",
        SizeSource::Dwarf => "size from DWARF",
        SizeSource::Btf => "size from BTF",
        SizeSource::Elf => "size from the ELF symbol",
        SizeSource::Gap => "an estimate: the gap to the next symbol",
        SizeSource::Default => "default size",
    };
    let at = match (&placed.scope, placed.addr) {
        (Some(scope), _) => format!(" {scope}"),
        (None, Some(addr)) => format!(" at {addr:#x}"),
        (None, None) if placed.access == Access::Execute => String::new(),
        (None, None) => " behind a pointer".into(),
    };
    let ty = placed.type_name().map(|name| format!("{name}, ")).unwrap_or_default();
    let size = placed
        .layout
        .bits
        .map_or_else(|| plural(placed.len, "byte"), |bits| plural(bits.width.into(), "bit"));
    let what = match placed.access {
        Access::Execute => format!("execution{at}"),
        Access::Read => format!("{ty}{size}{at} ({source}), reads"),
        Access::Write => format!("{ty}{size}{at} ({source}), writes"),
        Access::ReadWrite => format!("{ty}{size}{at} ({source}), reads and writes"),
    };
    let slots = match placed.fits() {
        true => format!("{} of {} slots", placed.slots_needed, placed.slots_available),
        false => format!("too large: needs {} slots of {}", placed.slots_needed, placed.slots_available),
    };
    let pointers = match placed.pointer_slots.len() as u64 {
        0 if placed.pinned => ", pinned".into(),
        0 => String::new(),
        count => format!(" ({count} to follow {})", if count == 1 { "the pointer" } else { "the pointers" }),
    };
    let notes: String = placed.notes.iter().map(|note| format!("    note: {}\n", printable(note))).collect();
    format!("{}  {}, {slots}{pointers}\n{notes}", style.strong(&placed.spec), printable(&what))
}

/// `name: old -> new`; for an aggregate, only the members that changed.
fn transition(placed: &Placed, old: &Bytes, new: &Bytes, style: Style) -> String {
    let [old, new] = [old, new].map(|bytes| Value::decode(&placed.layout, bytes.as_slice()));
    let is_words = matches!(new, Value::Words(_));
    let shown = |value: &Value| match value {
        // Without a type, a large number is most likely an address or a set of flags.
        Value::Unsigned(word)
            if placed.type_name().is_none() && (is_words || *word >> 32 != 0) && *word > 9 =>
        {
            format!("{word:#x} ({word})")
        }
        other => other.to_string(),
    };
    let step = |(path, old, new): (String, &Value, &Value)| {
        format!(
            "{}: {} -> {}",
            style.strong(&format!("{}{path}", placed.label)),
            shown(old),
            style.value(&shown(new))
        )
    };
    match old.differences(&new) {
        same if same.is_empty()
            && (new == Value::Unknown
                || !matches!(new, Value::Record(_) | Value::List(_) | Value::Words(_))) =>
        {
            step((String::new(), &old, &new))
        }
        same if same.is_empty() => format!("{}: written, with no change", style.strong(&placed.label)),
        differences => differences.into_iter().map(step).collect::<Vec<_>>().join(", "),
    }
}

impl TextWriter {
    pub fn new(style: Style) -> Self {
        Self { style, ..Self::default() }
    }

    fn hit(&mut self, hit: &Hit, label: &str, out: &mut Vec<u8>) {
        let (style, placed) = (self.style, &*hit.place);
        let name = match (&hit.symbol, placed.label.starts_with(|c: char| c.is_ascii_digit())) {
            (Some(symbol), true) => {
                &Placed { label: format!("{symbol} ({})", placed.label), ..placed.clone() }
            }
            _ => placed,
        };
        let what = match hit.access {
            Access::Execute => format!("{} reached", style.strong(&name.label)),
            Access::Read => {
                format!("{}: read {}", style.strong(&name.label), style.value(&hit.new_value().to_string()))
            }
            _ => transition(name, &hit.old, &hit.new, style),
        };
        let process = if self.pid == Some(hit.pid) || hit.pid == hit.tid {
            String::new()
        } else {
            format!(" of {}", hit.pid)
        };
        let thread = if self.pid.is_none_or(|pid| pid != hit.pid) && hit.pid == hit.tid {
            "process"
        } else {
            "thread"
        };
        let mode = if self.pid.is_none() {
            format!(" on CPU {}", hit.cpu)
        } else if hit.in_kernel {
            ", in a system call".into()
        } else {
            String::new()
        };
        let who = format!(
            "{thread} {}{process} \"{}\"{mode}  +{:.3}s",
            hit.tid,
            hit.comm,
            hit.time_ns as f64 / 1e9
        );
        let mut text = format!("\n{}  {what}   {}\n", style.strong(label), style.faint(&who));
        text.extend(
            hit.instruction.as_ref().map(|instruction| format!("    {}\n", style.faint(instruction))),
        );
        out.extend(text.bytes());
        out.extend_from_slice(self.stacks.get(&hit.stack, || render_stack(&hit.stack, "    ", style).into()));
        let notes = [
            hit.note.as_deref(),
            hit.undecided.then_some("undecided: what would tell whether this hit counts was not observed"),
            (hit.value_source == ValueSource::None && hit.access.writes() && label == "#1")
                .then_some("`?` is a value that was not observed"),
        ];
        out.extend(
            notes.into_iter().flatten().flat_map(|note| {
                format!("    {} {}\n", style.doubtful("note:"), printable(note)).into_bytes()
            }),
        );
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> String {
        let style = self.style;
        match event {
            Event::Start { method, pid } => {
                self.pid = *pid;
                let target = pid.map_or("the kernel".into(), |pid| format!("process {pid}"));
                format!(
                    "{}\n",
                    style.faint(&format!("tripline: watching {target}, method {}", method.name()))
                )
            }
            Event::Armed(placed) if self.described.contains(&placed.watch) => {
                let at = placed.addr.map(|addr| format!(" at {addr:#x}")).unwrap_or_default();
                format!("watch {}: {} is armed{at}\n", placed.watch, printable(&placed.label))
            }
            Event::Armed(placed) => {
                self.described.push(placed.watch);
                format!("watch {}: {}", placed.watch, describe(placed, style))
            }
            Event::Pending { watch, reason } => format!("watch {watch} is pending: {}\n", printable(reason)),
            Event::Disarmed { watch, reason } => {
                format!("watch {watch} is disarmed: {}\n", printable(reason))
            }
            Event::Hit(hit) => {
                self.hits += 1;
                self.hit(hit, &format!("#{}", self.hits), out);
                String::new()
            }
            Event::Change(change) => format!(
                "\n{}  {}   {}\n    no hit explains this: another process, the kernel or a device wrote it\n",
                style.doubtful("change"),
                transition(&change.place, &change.old, &change.new, style),
                style.faint(&format!("by +{:.3}s", change.time_ns as f64 / 1e9)),
            ),
            Event::Lost { watch, count } => {
                let of = watch.map(|watch| format!(" of watch {watch}")).unwrap_or_default();
                format!("\n{} {}{of} could not be recorded\n", style.bad("lost:"), plural(*count, "trap"))
            }
            Event::Warning(warning) => diagnostic::render(&style.doubtful("warning:"), warning, style),
            // A lone hit has just been shown with its stack.
            Event::Summary(totals) => summary::render(totals, self.hits != 1 || totals.hits != 1, style),
        }
    }

    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        let style = self.style;
        let text = match record {
            Record::Event(event) => self.event(event, out),
            Record::Resolved(placed) => {
                let slot = |slot: &Slot| format!("    slot: {:#x}/{}\n", slot.addr, slot.len);
                let slots: String = placed.slots.iter().filter(|_| placed.fits()).map(slot).collect();
                describe(placed, style) + &slots
            }
            Record::Symbol(Symbol { name, addr, len, size_source, kind, module, file }) => {
                let size = format!("{}{len}", if *size_source == SizeSource::Gap { "~" } else { "" });
                let origin = file.as_ref().map_or_else(
                    || module.clone(),
                    |file| format!("{module}, {}", file.rsplit('/').next().unwrap_or(file)),
                );
                format!(
                    "{addr:#018x} {size:>8}  {kind:12}  {}  {}\n",
                    style.strong(name),
                    style.faint(&format!("({origin})"))
                )
            }
            Record::Error(error) => diagnostic::render(&style.bad("error:"), error, style),
            Record::Note(note) => format!("{}\n", printable(note)),
            Record::Echo(text) => text.split('\n').map(|line| format!("{}\n", printable(line))).collect(),
            Record::Value { expr, value } => {
                format!("{} = {}\n", printable(expr), style.value(&value.to_string()))
            }
            Record::Watches(rows) if rows.is_empty() => "no watches\n".into(),
            Record::Watches(rows) => {
                let row = |row: &WatchRow| {
                    let state = if row.enabled { "enabled" } else { "disabled" };
                    format!(
                        "{:>3}  {state:8}  {:>12}  {}\n",
                        row.watch,
                        plural(row.hits, "hit"),
                        printable(&row.spec)
                    )
                };
                rows.iter().map(row).collect()
            }
            Record::Backtrace { tid, comm, stack } => {
                format!("thread {tid} \"{}\"\n{}", printable(comm), render_stack(stack, "    ", style))
            }
            Record::Threads(rows) => {
                let row = |row: &ThreadRow| {
                    let at = row
                        .stack
                        .frames
                        .first()
                        .map(|frame| format!("{}  {}", function_of(frame), location_of(frame)));
                    let line = format!(
                        "{} {:>7}  {:16}  {}",
                        if row.current { '*' } else { ' ' },
                        row.tid,
                        row.comm,
                        at.unwrap_or_default()
                    );
                    format!("{}\n", printable(&line))
                };
                rows.iter().map(row).collect()
            }
            Record::Registers(registers) => registers
                .iter()
                .map(|(name, value)| format!("{name:6}{value:#018x}  {}\n", *value as i64))
                .collect(),
            Record::Crash { signal, tid, stack, last_writes } => {
                let stack =
                    stack.as_ref().map(|stack| render_stack(stack, "    ", style)).unwrap_or_default();
                let writes = if last_writes.is_empty() {
                    "No write was reported before it."
                } else {
                    "The last writes before it, oldest first:"
                };
                out.extend(
                    format!("\n{} thread {tid} died of {signal}\n{stack}\n{writes}\n", style.bad("crash:"))
                        .bytes(),
                );
                last_writes.iter().for_each(|hit| self.hit(hit, &format!("watch {}", hit.place.watch), out));
                String::new()
            }
            Record::Check { name, result: Ok(message) } => {
                format!("{}  {name:15} {}\n", style.value("ok"), printable(message))
            }
            Record::Check { name, result: Err(error) } => {
                diagnostic::render(&format!("{}  {name:15}", style.bad("no")), error, style)
            }
            Record::Done { .. } | Record::Ready | Record::Progress(_) => String::new(),
        };
        out.extend(text.bytes());
    }

    /// The lines of a table of writers that is redrawn while watching, at most `rows` of them.
    pub fn live_table(totals: &Summary, earlier: Option<(&Summary, f64)>, rows: usize) -> Vec<String> {
        summary::live_table(totals, earlier, rows)
    }
}
