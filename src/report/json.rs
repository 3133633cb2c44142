//! JSON Lines. Hits are written by hand, because there are millions; the rest goes through serde.

use super::{StackCache, diagnostic};
use crate::model::{
    Access, Bytes, Error, Event, Frame, Hit, Layout, Placed, Record, Stack, Summary, Value, ValueSource,
    WatchSummary,
};
use serde_json::{Value as Json, json};

pub const SCHEMA: u64 = 1;

#[derive(Default)]
pub struct JsonWriter {
    stacks: StackCache,
}

fn hex(addr: u64) -> String {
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

fn bytes_json(bytes: &Bytes) -> Json {
    let known = bytes.complete().filter(|bytes| !bytes.is_empty());
    json!(known.map(|bytes| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()))
}

fn decoded(layout: &Layout, bytes: &Bytes) -> Json {
    value_json(&Value::decode(layout, bytes.as_slice()))
}

fn stack_json(stack: &Stack) -> Json {
    let frame = |Frame { function, file, line, module, addr, inlined, offset }: &Frame| json!({"function": function, "file": file, "line": line, "module": module, "addr": hex(*addr), "inlined": inlined, "offset": offset.map(hex)});
    stack.frames.iter().map(frame).collect()
}

fn placed_json(kind: &str, placed: &Placed) -> Json {
    let slots: Json =
        placed.slots.iter().map(|slot| json!({"addr": hex(slot.addr), "len": slot.len})).collect();
    let pointers: Json =
        placed.pointer_slots.iter().map(|&(addr, len)| json!({"addr": addr.map(hex), "len": len})).collect();
    json!({
        "type": kind, "watch": placed.watch, "spec": placed.spec, "addr": placed.addr.map(hex), "len": placed.len,
        "access": placed.access.letters(), "size_source": placed.size_source.name(), "type_name": placed.type_name(),
        "slots": slots, "pointer_slots": pointers, "slots_needed": placed.slots_needed, "fits": placed.fits(),
        "pinned": placed.pinned, "scope": placed.scope, "notes": placed.notes,
    })
}

fn problem_json(kind: &str, error: &Error) -> Json {
    let mut record = json!({"type": kind, "message": error.message(), "hint": error.hint()});
    if let Some((source, span)) = error.location() {
        let (line, column) = diagnostic::position(source, span);
        record["location"] = json!({"file": source.file, "line": line, "column": column});
    }
    record
}

fn summary_json(summary: &Summary) -> Json {
    let watch = |watch: &WatchSummary| {
        let sites: Json = watch
            .sites
            .iter()
            .map(|site| json!({"count": site.count, "stack": stack_json(&site.stack)}))
            .collect();
        json!({
            "watch": watch.watch, "spec": watch.spec, "hits": watch.hits, "filtered": watch.filtered, "lost": watch.lost,
            "sites": sites, "other_sites": watch.other_sites,
        })
    };
    json!({
        "type": "summary", "hits": summary.hits, "lost": summary.lost, "complete": summary.complete, "changes": summary.changes,
        "threads": summary.threads, "blind_spots": summary.blind_spots, "watches": summary.watches.iter().map(watch).collect::<Json>(),
    })
}

/// Appends members to an object that is being written.
struct Members<'a>(&'a mut Vec<u8>);

impl Members<'_> {
    fn raw(&mut self, name: &str, json: &[u8]) -> &mut Self {
        for part in [b",\"", name.as_bytes(), b"\":", json] {
            self.0.extend_from_slice(part);
        }
        self
    }

    fn any(&mut self, name: &str, value: &(impl serde::Serialize + ?Sized)) -> &mut Self {
        // Writing to a vector cannot fail.
        let _ = serde_json::to_writer(&mut *self.raw(name, b"").0, value);
        self
    }

    /// A string of hex digits after `prefix`, or null.
    fn digits(&mut self, name: &str, prefix: &str, digits: Option<impl Iterator<Item = u8>>) -> &mut Self {
        let Some(digits) = digits else { return self.raw(name, b"null") };
        let out = &mut *self.raw(name, b"\"").0;
        out.extend(prefix.bytes().chain(digits.map(|digit| b"0123456789abcdef"[usize::from(digit & 15)])));
        out.push(b'"');
        self
    }

    fn address(&mut self, name: &str, addr: Option<u64>) -> &mut Self {
        self.digits(
            name,
            "0x",
            addr.map(|addr| {
                (0..=addr.max(1).ilog2() / 4).rev().map(move |digit| (addr >> (4 * digit)) as u8)
            }),
        )
    }

    fn bytes(&mut self, name: &str, bytes: &Bytes) -> &mut Self {
        let digits = bytes.as_slice().iter().flatten().flat_map(|&byte| [byte >> 4, byte]);
        self.digits(name, "", (bytes.is_complete() && !bytes.is_blank()).then_some(digits))
    }

    fn value(&mut self, name: &str, value: Value) -> &mut Self {
        match value {
            Value::Signed(number) => self.any(name, &number),
            Value::Unsigned(number) => self.any(name, &number),
            other => self.any(name, &value_json(&other)),
        }
    }
}

impl JsonWriter {
    fn hit(&mut self, hit: &Hit, out: &mut Vec<u8>) {
        let source = match hit.value_source {
            ValueSource::Operand => "operand",
            ValueSource::Memory => "memory",
            ValueSource::None => "none",
        };
        let [old, new] = if hit.access == Access::Execute {
            [Value::Unknown, Value::Unknown]
        } else {
            [hit.old_value(), hit.new_value()]
        };
        out.extend_from_slice(b"{\"type\":\"hit\"");
        let mut members = Members(out);
        members.any("watch", &hit.place.watch).any("spec", &hit.place.spec).any("time_ns", &hit.time_ns);
        members.any("pid", &hit.pid).any("tid", &hit.tid).any("comm", &*hit.comm).any("cpu", &hit.cpu);
        members
            .address("addr", Some(hit.addr))
            .any("symbol", &hit.symbol.as_deref())
            .any("access", hit.access.letters());
        members
            .any("mode", if hit.in_kernel { "kernel" } else { "user" })
            .value("old", old)
            .value("new", new);
        members.bytes("old_bytes", &hit.old).bytes("new_bytes", &hit.new).any("value_source", source);
        members
            .address("ip", hit.ip)
            .any("insn", &hit.instruction.as_deref())
            .any("undecided", &hit.undecided);
        members.raw("stack", self.stacks.get(&hit.stack, || stack_json(&hit.stack).to_string().into()));
        if hit.stack.truncated {
            members.any("stack_truncated", &true);
        }
        if let Some(note) = &hit.note {
            members.any("note", &**note);
        }
        out.push(b'}');
    }

    fn hit_json(&mut self, hit: &Hit) -> Json {
        let mut bytes = Vec::new();
        self.hit(hit, &mut bytes);
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        let json = match record {
            Record::Event(Event::Hit(hit)) => {
                self.hit(hit, out);
                return out.push(b'\n');
            }
            Record::Event(Event::Start { method, pid }) => {
                json!({"type": "start", "schema": SCHEMA, "method": method.name(), "pid": pid})
            }
            Record::Event(Event::Armed(placed)) => placed_json("armed", placed),
            Record::Event(Event::Pending { watch, reason }) => {
                json!({"type": "pending", "watch": watch, "reason": reason})
            }
            Record::Event(Event::Disarmed { watch, reason }) => {
                json!({"type": "disarmed", "watch": watch, "reason": reason})
            }
            Record::Event(Event::Change(change)) => json!({
                "type": "change", "watch": change.place.watch, "spec": change.place.spec, "time_ns": change.time_ns,
                "old": decoded(&change.place.layout, &change.old), "new": decoded(&change.place.layout, &change.new),
                "old_bytes": bytes_json(&change.old), "new_bytes": bytes_json(&change.new),
            }),
            Record::Event(Event::Lost { watch, count }) => {
                json!({"type": "lost", "watch": watch, "count": count})
            }
            Record::Event(Event::Warning(warning)) => problem_json("warning", warning),
            Record::Event(Event::Summary(summary)) => summary_json(summary),
            Record::Resolved(placed) => placed_json("resolved", placed),
            Record::Symbol(symbol) => json!({
                "type": "symbol", "name": symbol.name, "addr": hex(symbol.addr), "len": symbol.len,
                "size_source": symbol.size_source.name(), "kind": symbol.kind, "module": symbol.module, "file": symbol.file,
            }),
            Record::Error(error) => problem_json("error", error),
            Record::Note(message) => json!({"type": "note", "message": message}),
            Record::Echo(text) => json!({"type": "echo", "text": text}),
            Record::Value { expr, value } => {
                json!({"type": "value", "expr": expr, "value": value_json(value)})
            }
            Record::Watches(rows) => {
                let rows = rows.iter().map(|row| json!({"watch": row.watch, "spec": row.spec, "enabled": row.enabled, "hits": row.hits}));
                json!({"type": "watches", "watches": rows.collect::<Json>()})
            }
            Record::Backtrace { tid, comm, stack } => {
                json!({"type": "backtrace", "tid": tid, "comm": comm, "stack": stack_json(stack)})
            }
            Record::Threads(rows) => {
                let rows = rows.iter().map(|row| json!({"pid": row.pid, "tid": row.tid, "comm": row.comm, "current": row.current, "stack": stack_json(&row.stack)}));
                json!({"type": "threads", "threads": rows.collect::<Json>()})
            }
            Record::Registers(registers) => {
                json!({"type": "registers", "registers": registers.iter().map(|&(name, value)| (name, hex(value))).collect::<Json>()})
            }
            Record::Crash { signal, tid, stack, last_writes } => json!({
                "type": "crash", "signal": signal, "tid": tid, "stack": stack.as_deref().map(stack_json),
                "last_writes": last_writes.iter().map(|hit| self.hit_json(hit)).collect::<Json>(),
            }),
            Record::Check { name, result } => match result {
                Ok(message) => {
                    json!({"type": "check", "name": name, "ok": true, "message": message, "hint": null})
                }
                Err(error) => {
                    json!({"type": "check", "name": name, "ok": false, "message": error.message(), "hint": error.hint()})
                }
            },
            Record::Done { ok } => json!({"type": "done", "ok": ok}),
            Record::Progress(_) | Record::Ready => return,
        };
        out.extend(json.to_string().bytes().chain([b'\n']));
    }
}
