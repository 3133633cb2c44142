//! One record of a saved log, and the stacks that its records share.

use crate::model::{
    Addr, AddrRange, Bytes, Crash, Frame, Gap, GapKind, Mode, Origin, PartCount, Record, Stack, StackPool,
    Value, Verdict,
};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The fields of every record type that a report needs. All others are ignored.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Line<'a> {
    #[serde(rename = "type", borrow)]
    pub kind: Cow<'a, str>,
    pub watch: Option<u32>,
    #[serde(borrow)]
    pub spec: Cow<'a, str>,
    pub time_ns: Option<u64>,
    pub pid: Option<i64>,
    pub tid: i64,
    #[serde(borrow)]
    pub comm: Cow<'a, str>,
    #[serde(borrow)]
    pub access: Cow<'a, str>,
    #[serde(borrow)]
    pub old: Option<&'a RawValue>,
    #[serde(borrow)]
    pub new: Option<&'a RawValue>,
    #[serde(borrow)]
    pub stack: Option<&'a RawValue>,
    pub note: Option<String>,
    depth: u32,
    symbol: Option<String>,
    insn: Option<String>,
    mode: Option<String>,
    culprit: bool,
    found: bool,
    runs: u32,
    hint: Option<String>,
    command: Option<String>,
    ip: Option<String>,
    fault_addr: Option<String>,
    #[serde(borrow)]
    old_bytes: Option<Cow<'a, str>>,
    expr: String,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    pub schema: u64,
    pub type_name: Option<String>,
    pub len: u64,
    pub reason: String,
    pub message: String,
    pub signal: String,
    pub count: u64,
    pub hits: u64,
    pub filtered: u64,
    pub lost: u64,
    pub changes: u64,
    pub dismissed: BTreeMap<String, u64>,
    pub other_sites: u64,
    pub other_parts: u64,
    parts: Vec<LoggedPart>,
    pub places: u64,
    #[serde(borrow)]
    pub part: Cow<'a, str>,
    #[serde(borrow)]
    addr: Option<Cow<'a, str>>,
    #[serde(borrow)]
    part_addr: Cow<'a, str>,
    #[serde(borrow)]
    written_addr: Cow<'a, str>,
    written_len: u64,
    #[serde(borrow)]
    new_bytes: Option<Cow<'a, str>>,
    /// A count in a summary, and a list in the answer to `threads`.
    #[serde(borrow)]
    pub threads: Option<&'a RawValue>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    pub complete: bool,
    pub overhead: Option<f64>,
    /// The time of day. In a `start` record it tells one run from another.
    #[serde(borrow)]
    pub time: Option<Cow<'a, str>>,
    /// In a summary: the `time` of its run's `start`, and how many records and hits the run has written.
    pub start_time: Option<String>,
    pub records: Option<u64>,
    pub hit_records: u64,
    gaps: Vec<LoggedGap>,
    pub blind_spots: Vec<String>,
    /// In a summary, its watches; and in each of those, its sites.
    #[serde(borrow)]
    pub watches: Vec<Line<'a>>,
    #[serde(borrow)]
    pub sites: Vec<Line<'a>>,
}

impl<'a> Line<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        // Most lines of the target's own output end here, before the costly making of an error.
        if !text.ends_with('}') {
            return None;
        }
        // On standard error, the target's own unfinished line may come before a record.
        let after_noise = || serde_json::from_str(&text[text.find("{\"type\":")?..]).ok();
        serde_json::from_str::<Self>(text).ok().or_else(after_noise).filter(|line| !line.kind.is_empty())
    }

    /// Why `text` is no record.
    pub fn error_in(text: &'a str) -> Option<String> {
        let error = serde_json::from_str::<Self>(text).err()?;
        Some(error.to_string().replace(" at line 1 column ", " at column "))
    }

    /// For a hit or a change that shows a part: the offset in its place, and the length, of all that was written.
    pub fn written(&self) -> Option<(u64, u64)> {
        let shown = self.new_bytes.as_ref().map_or(1, |hex| hex.len() as u64 / 2);
        let whole = parse_address(&self.written_addr).map(|addr| (addr, self.written_len));
        let (addr, len) = whole.or_else(|| Some((parse_address(&self.part_addr)?, shown)))?;
        Some((addr.checked_sub(parse_address(self.addr.as_ref()?)?)?, len))
    }

    /// For a summary or a site.
    pub fn thread_count(&self) -> Option<u64> {
        self.threads?.get().parse().ok()
    }

    /// For a site, its net change; for a hit on an integer, its own.
    pub fn delta(&self) -> Option<i128> {
        let number = |value: Option<&RawValue>| value?.get().parse::<i128>().ok();
        number(self.delta).or_else(|| number(self.new)?.checked_sub(number(self.old)?))
    }

    pub fn addr(&self) -> Addr {
        self.addr.as_deref().and_then(parse_address).map_or(Addr::NULL, Addr::new)
    }

    /// A record of the kinds that `why` writes, as it was then.
    pub fn part_of_chain(&self, stack: &Arc<Stack>) -> Option<Record> {
        let (stack, address) =
            (self.stack.map(|_| stack.clone()), |text: Option<&str>| parse_address(text?).map(Addr::new));
        let (note, instruction) = (self.note.clone(), self.insn.as_deref().map(Arc::from));
        Some(match &*self.kind {
            "crash" => Record::Crash(Box::new(Crash {
                signal: self.signal.clone(),
                pid: self.pid.unwrap_or(0) as i32,
                tid: self.tid as i32,
                ip: address(self.ip.as_deref()),
                fault_addr: address(self.fault_addr.as_deref()),
                last_writes: Vec::new(),
                note: Some(note?),
                instruction,
                stack,
            })),
            "value" => Record::Value {
                expr: self.expr.clone(),
                value: value_of(self.value),
                text: None,
                after_text: Vec::new(),
            },
            "origin" => Record::Origin(Box::new(Origin {
                depth: self.depth,
                range: AddrRange { addr: address(self.addr.as_deref()).unwrap_or_default(), len: self.len },
                symbol: self.symbol.clone(),
                old: (value_of(self.old), bytes_of(self.old_bytes.as_deref())),
                new: (value_of(self.new), bytes_of(self.new_bytes.as_deref())),
                mode: [Mode::User, Mode::Kernel]
                    .into_iter()
                    .find(|mode| Some(mode.name()) == self.mode.as_deref()),
                note: note.unwrap_or_default(),
                culprit: self.culprit,
                instruction,
                stack,
            })),
            "verdict" => {
                let (reason, hint, command) = (self.reason.clone(), self.hint.clone(), self.command.clone());
                Record::Verdict(Verdict { found: self.found, reason, runs: self.runs, hint, command })
            }
            _ => return None,
        })
    }

    pub fn parts(&self) -> Vec<PartCount> {
        let part = |&LoggedPart { ref part, offset, len, hits, changes, ref writers }| {
            let writers =
                writers.iter().map(|it: &LoggedWriter| (it.writer.as_str().into(), it.hits)).collect();
            PartCount { part: String::as_str(part).into(), offset, len, hits, changes, writers }
        };
        self.parts.iter().map(part).collect()
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let gap = |logged: &LoggedGap| Gap {
            watch: logged.watch,
            kind: GapKind::named(&logged.kind),
            detail: logged.detail.clone(),
        };
        self.gaps.iter().map(gap).collect()
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct LoggedPart {
    part: String,
    offset: u64,
    len: u64,
    hits: u64,
    changes: u64,
    writers: Vec<LoggedWriter>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct LoggedWriter {
    writer: String,
    hits: u64,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct LoggedGap {
    watch: Option<u32>,
    kind: String,
    detail: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct LoggedFrame {
    function: Option<String>,
    file: Option<String>,
    line: Option<u32>,
    module: Option<String>,
    addr: String,
    inlined: bool,
    offset: Option<String>,
}

fn bytes_of(digits: Option<&str>) -> Bytes {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let bytes = digits.and_then(|digits| digits.as_bytes().chunks(2).map(byte).collect::<Option<Vec<u8>>>());
    bytes.map_or_else(|| Bytes::unknown(1), |bytes| Bytes::known(&bytes))
}

fn value_of(logged: Option<&RawValue>) -> Value {
    fn convert(json: Json) -> Value {
        match json {
            Json::Null => Value::Unknown,
            Json::Bool(truth) => Value::Bool(truth),
            Json::Number(number) => number
                .as_i128()
                .map(Value::Signed)
                .or(number.as_f64().map(Value::Float))
                .unwrap_or(Value::Unknown),
            Json::String(text) => parse_address(&text).map_or(Value::Name(text), Value::Pointer),
            Json::Array(items) => Value::List(items.into_iter().map(convert).collect()),
            Json::Object(members) => {
                Value::Record(members.into_iter().map(|(name, it)| (name, convert(it))).collect())
            }
        }
    }
    convert(logged.and_then(|logged| serde_json::from_str(logged.get()).ok()).unwrap_or_default())
}

pub fn parse_address(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

impl From<LoggedFrame> for Frame {
    fn from(logged: LoggedFrame) -> Self {
        let LoggedFrame { function, file, line, module, addr, inlined, offset } = logged;
        let (addr, offset) = (parse_address(&addr).unwrap_or(0), offset.as_deref().and_then(parse_address));
        Self { function, file, line, module, addr, inlined, offset }
    }
}

/// What pieces of text have been parsed to. It starts afresh when it is full.
struct Parsed<T> {
    by_text: FxHashMap<String, Arc<T>>,
    bytes: usize,
}

impl<T> Default for Parsed<T> {
    fn default() -> Self {
        Self { by_text: FxHashMap::default(), bytes: 0 }
    }
}

impl<T> Parsed<T> {
    const MAX_BYTES: usize = 16 << 20;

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

/// Parses each distinct stack and frame once, and shares it.
#[derive(Default)]
pub struct LoggedStacks {
    stacks: Parsed<Stack>,
    frames: Parsed<Frame>,
    pool: StackPool,
}

impl LoggedStacks {
    /// A stack that is missing or damaged has no frames.
    pub fn of(&mut self, line: &Line) -> Arc<Stack> {
        let Self { stacks, frames, pool } = self;
        let text = line.stack.map_or("[]", RawValue::get);
        let parse = || {
            let frame = |text: &RawValue| {
                let parse = || Some(pool.frame(serde_json::from_str::<LoggedFrame>(text.get()).ok()?.into()));
                frames.get(text.get(), parse)
            };
            let texts: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            let frames: Vec<_> = texts.into_iter().map(frame).collect::<Option<_>>()?;
            Some(pool.stack(Stack { frames: frames.into(), ..Stack::default() }))
        };
        stacks.get(text, parse).unwrap_or_else(|| pool.stack(Stack::default()))
    }
}
