//! JSON Lines.

mod escape;
mod object;
mod summary;

use super::log::RecordCounts;
use super::stacks::StackCache;
use super::wall_time;
use crate::model::{
    AddrRange, Backend, Bytes, Change, Crash, Error, Event, Frame, Gap, HeapObject, Hit, Mode, Move, Origin,
    Placed, Record, Stack, Summary, Symbol, Task, ThreadRow, Value, Verdict, WatchRow,
};
pub(super) use escape::Escaping;
use object::Object;
use serde::Serialize;
use serde_json::{Value as Json, json};
use std::io::{self, Write};

pub const SCHEMA: u64 = 1;

#[derive(Default)]
pub struct JsonWriter {
    stacks: StackCache,
    /// `None` outside a run, as when the summary is that of a report.
    run: Option<RunSoFar>,
}

/// What the log has of a run. Its summary repeats this, so that a reader can tell if a piece is missing.
struct RunSoFar {
    start_time: String,
    records: RecordCounts,
}

fn hex(addr: impl std::fmt::LowerHex) -> String {
    format!("{addr:#x}")
}

fn value_json(value: &Value) -> Json {
    match value {
        Value::Unknown => Json::Null,
        Value::Bool(truth) => json!(truth),
        Value::Signed(number) => json!(number),
        Value::Unsigned(number) => json!(number),
        Value::Float(number) if number.is_finite() => json!(number),
        Value::Float(number) => json!(number.to_string().to_lowercase()),
        Value::Pointer(addr) => json!(hex(*addr)),
        Value::Name(text) | Value::Text(text) => json!(text),
        Value::List(items) | Value::Words(items) => items.iter().map(value_json).collect(),
        Value::Record(members) => {
            members.iter().map(|(name, value)| (name.clone(), value_json(value))).collect()
        }
    }
}

/// Frames come by the million, so no tree is built for them.
#[derive(Serialize)]
struct FrameJson<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    module: Option<&'a str>,
    addr: String,
    inlined: bool,
    offset: Option<String>,
}

fn frame_json(frame: &Frame) -> FrameJson<'_> {
    FrameJson {
        function: frame.function.as_deref(),
        file: frame.file.as_deref(),
        line: frame.line,
        module: frame.module.as_deref(),
        addr: hex(frame.addr),
        inlined: frame.inlined,
        offset: frame.offset.map(hex),
    }
}

fn stack_json(stack: &Stack) -> Vec<FrameJson<'_>> {
    stack.frames.iter().map(frame_json).collect()
}

fn text_of(json: &impl Serialize) -> String {
    // Only a map whose keys are not strings can fail.
    serde_json::to_string(json).unwrap_or_default()
}

fn placed_json(kind: &str, placed: &Placed) -> Json {
    let slots: Json =
        placed.slots.iter().map(|slot| json!({"addr": hex(slot.addr), "len": slot.len})).collect();
    let pointers: Json =
        placed.pointer_slots.iter().map(|&(addr, len)| json!({"addr": addr.map(hex), "len": len})).collect();
    let mut record = json!({
        "type": kind, "watch": placed.watch, "spec": placed.spec, "addr": placed.addr.map(hex),
        "len": placed.len, "access": placed.access.letters(), "size_source": placed.size_source.name(),
        "type_name": placed.type_name(), "slots": slots, "pointer_slots": pointers,
        "slots_needed": placed.slots_needed, "fits": placed.fits(), "pinned": placed.pinned,
        "scope": placed.scope, "notes": placed.notes, "backend": placed.backend.map(Backend::name),
        "places": placed.shape.count(),
    });
    if let Some(Move { pid, tid, stack, old, new }) = placed.moved.as_deref() {
        let [old, new] = [old, new].map(|bytes| value_json(&Value::decode(&placed.layout, bytes.as_slice())));
        record["moved"] = json!({"pid": pid, "tid": tid, "old": old, "new": new, "stack": stack_json(stack)});
    }
    record
}

fn problem_json(kind: &str, error: &Error) -> Json {
    let mut record = json!({"type": kind, "message": error.message(), "hint": error.hint()});
    if let Some((source, span)) = error.location() {
        let (line, column) = source.position(span);
        record["location"] = json!({"file": source.file, "line": line, "column": column});
    }
    record
}

fn gap_json(gap: &Gap) -> Json {
    json!({"watch": gap.watch, "kind": gap.kind.name(), "detail": gap.detail})
}

fn symbol_json(symbol: &Symbol) -> Json {
    json!({
        "type": "symbol", "name": symbol.name, "addr": hex(symbol.addr), "len": symbol.len,
        "size_source": symbol.size_source.name(), "kind": symbol.kind, "module": symbol.module,
        "file": symbol.file,
    })
}

fn watch_row_json(row: &WatchRow) -> Json {
    json!({"watch": row.watch, "spec": row.spec, "enabled": row.enabled, "hits": row.hits})
}

fn thread_row_json(row: &ThreadRow) -> Json {
    json!({
        "pid": row.pid, "tid": row.tid, "comm": row.comm, "current": row.current,
        "stack": stack_json(&row.stack),
    })
}

fn origin_json(origin: &Origin) -> Json {
    let digits = |bytes: &Bytes| -> Option<String> {
        bytes.as_slice().iter().map(|byte| byte.map(|byte| format!("{byte:02x}"))).collect()
    };
    json!({
        "type": "origin", "depth": origin.depth, "addr": hex(origin.range.addr), "len": origin.range.len,
        "symbol": origin.symbol, "old": value_json(&origin.old.0), "new": value_json(&origin.new.0),
        "old_bytes": digits(&origin.old.1), "new_bytes": digits(&origin.new.1),
        "insn": origin.instruction.as_deref(), "mode": origin.mode.map(Mode::name), "note": origin.note,
        "culprit": origin.culprit, "stack": origin.stack.as_deref().map(stack_json),
    })
}

fn check_json(name: &str, result: &Result<String, Error>) -> Json {
    let (message, hint) = match result {
        Ok(message) => (message.as_str(), None),
        Err(error) => (error.message(), error.hint()),
    };
    json!({"type": "check", "name": name, "ok": result.is_ok(), "message": message, "hint": hint})
}

fn write_part((part, addr): (&str, u64), written: Option<AddrRange>, object: &mut Object) {
    object.any("part", part);
    object.address("part_addr", Some(addr));
    if let Some(written) = written {
        object.address("written_addr", Some(written.addr.get()));
        object.any("written_len", &written.len);
    }
}

fn write_change(change: &Change, out: &mut Vec<u8>) {
    let mut object = Object::begin(out, "change");
    object.any("watch", &change.place.watch);
    object.any("spec", &change.place.spec);
    object.any("time_ns", &change.time_ns);
    change.wall_time.inspect(|&time| object.any("time", &wall_time(time)));
    object.address("addr", Some(change.addr.get()));
    write_part((change.part(), change.part_addr()), change.written, &mut object);
    object.value("old", change.old_value());
    object.value("new", change.new_value());
    object.bytes("old_bytes", &change.old);
    object.bytes("new_bytes", &change.new);
    object.end();
}

fn write_json(json: &Json, out: &mut Vec<u8>) {
    out.extend_from_slice(json.to_string().as_bytes());
}

impl JsonWriter {
    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        let start = out.len();
        if let Record::Event(Event::Start { time, .. }) = record {
            self.run = Some(RunSoFar { start_time: wall_time(*time), records: RecordCounts::default() });
        }
        match record {
            Record::Event(event) => self.write_event(event, out),
            other => match self.record_json(other) {
                Some(json) => write_json(&json, out),
                None => return,
            },
        }
        if let Some(run) = &mut self.run {
            run.records.count(matches!(record, Record::Event(Event::Hit(_))));
        }
        escape::escape_from(start, out);
        out.push(b'\n');
    }

    /// The same as `write` gives for a summary, without holding it all in memory.
    pub fn stream_summary(&mut self, totals: &Summary, out: &mut impl Write) -> io::Result<()> {
        summary::write_summary(totals, self.run.take(), &mut Escaping(&mut *out))?;
        out.write_all(b"\n")
    }

    fn write_event(&mut self, event: &Event, out: &mut Vec<u8>) {
        let json = match event {
            Event::Hit(hit) => return self.write_hit(hit, out),
            Event::Change(change) => return write_change(change, out),
            Event::Start { method, pid, pids, cgroup, traced, time } => json!({
                "type": "start", "schema": SCHEMA, "method": method.name(), "pid": pid, "traced": traced, "pids": pids,
                "cgroup": cgroup.as_ref().map(|path| path.to_string_lossy()), "time": wall_time(*time),
            }),
            Event::Armed(placed) => placed_json("armed", placed),
            Event::Pending { watch, reason } => json!({"type": "pending", "watch": watch, "reason": reason}),
            Event::Disarmed { watch, reason } => {
                json!({"type": "disarmed", "watch": watch, "reason": reason})
            }
            Event::Lost { watch, count } => json!({"type": "lost", "watch": watch, "count": count}),
            Event::Warning(warning) => problem_json("warning", warning),
            // Writing to a vector cannot fail.
            Event::Summary(totals) => {
                return summary::write_summary(totals, self.run.take(), out).unwrap_or_default();
            }
        };
        write_json(&json, out);
    }

    /// `None` for an event, and for what is only meant for a terminal.
    fn record_json(&mut self, record: &Record) -> Option<Json> {
        Some(match record {
            Record::Resolved(placed) => placed_json("resolved", placed),
            Record::Symbol(symbol) => symbol_json(symbol),
            Record::Error(error) => problem_json("error", error),
            Record::Note(message) => json!({"type": "note", "message": message}),
            Record::Echo(text) => json!({"type": "echo", "text": text}),
            Record::Printed { text, .. } => match text.strip_suffix('\n') {
                Some(line) => json!({"type": "echo", "text": line}),
                None => json!({"type": "echo", "text": text, "unfinished": true}),
            },
            Record::Memory { expr, addr, bytes } => {
                let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                json!({"type": "memory", "expr": expr, "addr": hex(addr), "len": bytes.len(), "bytes": digits})
            }
            Record::Found { addr, symbol, part } => {
                json!({"type": "found", "addr": hex(addr), "symbol": symbol, "part": part})
            }
            Record::Heartbeat { time, time_ns, totals } => {
                summary::heartbeat_json(wall_time(*time), *time_ns, totals)
            }
            Record::Value { expr, value, .. } => {
                json!({"type": "value", "expr": expr, "value": value_json(value)})
            }
            Record::Watches(rows) => {
                json!({"type": "watches", "watches": rows.iter().map(watch_row_json).collect::<Json>()})
            }
            Record::Backtrace { tid, comm, stack } => {
                json!({"type": "backtrace", "tid": tid, "comm": comm, "stack": stack_json(stack)})
            }
            Record::Threads(rows) => {
                json!({"type": "threads", "threads": rows.iter().map(thread_row_json).collect::<Json>()})
            }
            Record::Registers(registers) => {
                let registers: Json = registers.iter().map(|&(name, value)| (name, hex(value))).collect();
                json!({"type": "registers", "registers": registers})
            }
            Record::Crash(crash) => self.crash_json(crash),
            Record::Origin(origin) => origin_json(origin),
            Record::Verdict(Verdict { found, reason, runs, hint, command }) => json!({
                "type": "verdict", "found": found, "reason": reason, "runs": runs, "hint": hint,
                "command": command,
            }),
            Record::Frame { number, stack } => {
                json!({"type": "frame", "number": number, "frame": stack.frames.iter().nth(*number).map(frame_json)})
            }
            Record::Check { name, result } => check_json(name, result),
            Record::Done { ok } => json!({"type": "done", "ok": ok}),
            Record::Event(_) | Record::Progress(_) | Record::Ready | Record::Running => return None,
        })
    }

    fn crash_json(&mut self, crash: &Crash) -> Json {
        json!({
            "type": "crash", "signal": crash.signal, "pid": crash.pid, "tid": crash.tid, "ip": crash.ip.map(hex),
            "insn": crash.instruction.as_deref(), "fault_addr": crash.fault_addr.map(hex), "note": crash.note,
            "stack": crash.stack.as_deref().map(stack_json),
            "last_writes": crash.last_writes.iter().map(|hit| self.hit_json(hit)).collect::<Json>(),
        })
    }

    fn write_hit(&mut self, hit: &Hit, out: &mut Vec<u8>) {
        let mut object = Object::begin(out, "hit");
        object.any("watch", &hit.place.watch);
        object.any("spec", &hit.place.spec);
        object.any("time_ns", &hit.time_ns);
        hit.wall_time.inspect(|&time| object.any("time", &wall_time(time)));
        object.any("pid", &hit.pid);
        object.any("tid", &hit.tid);
        object.any("comm", &*hit.comm);
        object.any("cpu", &hit.cpu);
        object.address("addr", Some(hit.addr()));
        object.any("symbol", &hit.symbol.as_deref());
        write_part((hit.part(), hit.part_addr()), hit.written, &mut object);
        object.any("access", hit.access.letters());
        object.any("mode", hit.mode().name());
        object.value("old", hit.old_value());
        object.value("new", hit.new_value());
        object.bytes("old_bytes", &hit.old);
        object.bytes("new_bytes", &hit.new);
        object.any("value_source", hit.value_source.name());
        object.address("ip", hit.ip());
        object.any("insn", &hit.instruction.as_deref());
        object.any("undecided", &hit.undecided);
        object.raw("stack", self.stacks.get(&hit.stack, || text_of(&stack_json(&hit.stack))));
        if hit.stack.truncated {
            object.any("stack_truncated", &true);
        }
        if let Some(result) = &hit.result {
            object.value("retval", Value::clone(result));
        }
        if let Some(note) = &hit.note {
            object.any("note", &**note);
        }
        if let Some(Task { uid, ppid, parent, cgroup }) = hit.task() {
            object.any("uid", uid);
            object.any("ppid", ppid);
            object.any("parent", parent);
            object.any("cgroup", cgroup);
        }
        if let Some(heap_object) = &hit.object {
            object.raw("object", &self.object_text(heap_object));
        }
        object.end();
    }

    fn object_text(&mut self, HeapObject { nth, addr, size, born, freed, .. }: &HeapObject) -> String {
        let mut stack = |stack: &Stack| self.stacks.get(stack, || text_of(&stack_json(stack))).to_owned();
        let (size, born, freed) = (text_of(size), stack(born), freed.as_deref().map_or("null".into(), stack));
        format!(r#"{{"nth":{nth},"addr":"{addr:#x}","size":{size},"born":{born},"freed":{freed}}}"#)
    }

    fn hit_json(&mut self, hit: &Hit) -> Json {
        let mut bytes = Vec::new();
        self.write_hit(hit, &mut bytes);
        serde_json::from_slice(&bytes).unwrap_or_default()
    }
}
