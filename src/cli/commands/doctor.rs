//! `doctor`: proves each method and backend with real writes in a child process, and lists what else works.

use super::args::OutputArgs;
use super::job;
use super::printer::Printer;
use crate::front::{WatchRequest, run_watch};
use crate::model::{Activity, Backend, Error, Event, Method, Record, Result, Value};
use crate::session::{Ending, Options, Output, Target, Trace, Wide, abilities};
use crate::spec::Spec;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The argument that makes tripline the child.
pub const TARGET_COMMAND: &str = "self-test";
const WRITES: u64 = 3;
const WORDS: usize = 512;

/// The child: says where its buffer is, waits for the end of its input, and writes the first word.
pub fn be_the_target() -> ExitCode {
    static BUFFER: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
    let told = writeln!(std::io::stdout(), "{}", BUFFER.as_ptr() as u64);
    let _ = std::io::stdin().read(&mut [0]);
    for value in 1..=WRITES {
        std::hint::black_box(&BUFFER[0]).store(std::hint::black_box(value), Ordering::Relaxed);
    }
    told.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Watches `len` bytes of the child's buffer, and gives all that was reported.
fn watch_child(len: usize, options: Options) -> Result<Vec<Event>> {
    let failed = |error| Error::new(format!("cannot start a test process: {error}"));
    let mut child = Command::new("/proc/self/exe")
        .arg(TARGET_COMMAND)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    let mut addr = String::new();
    child
        .stdout
        .take()
        .map(|stdout| BufReader::new(stdout).read_line(&mut addr))
        .transpose()
        .map_err(failed)?;
    let specs = vec![Spec::parse(&format!("mem:{}/{len}:w", addr.trim()))?];
    let request = WatchRequest {
        target: Target::Attach(child.id() as i32),
        specs,
        pin: false,
        duration: Some(Duration::from_secs(20)),
        on_hit: None,
        on_crash: None,
    };
    let ((out, records, _), mut gate) = (Output::channel(), child.stdin.take());
    let reader = std::thread::spawn(move || {
        let open_gate =
            |record: &Record| drop(gate.take_if(|_| matches!(record, Record::Event(Event::Armed(_)))));
        records.into_iter().flatten().inspect(open_gate).collect::<Vec<_>>()
    });
    run_watch(&request, options, out);
    let records = reader.join().unwrap_or_default();
    let _ = child.wait();
    let event = |record| match record {
        Record::Error(error) => Some(Err(error)),
        Record::Event(event) => Some(Ok(event)),
        _ => None,
    };
    records.into_iter().filter_map(event).collect()
}

fn test_method(method: Method) -> Result<String> {
    every_write_was_seen(&watch_child(8, Options { method: Some(method), ..Options::default() })?)
}

fn test_pages() -> Result<String> {
    let events = watch_child(8 * WORDS, Options { wide: Wide::Pages, ..Options::default() })?;
    for event in &events {
        if let Event::Armed(placed) = event
            && placed.backend() != Backend::Pages
        {
            return Err(Error::new(format!("a test buffer could only be {}", placed.notes.join("; "))));
        }
    }
    every_write_was_seen(&events)
}

fn test_scan() -> Result<String> {
    // Traced, the child is compared once more before it ends.
    let options = Options { wide: Wide::Scan, trace: Trace::Always, ..Options::default() };
    let value = |event: &Event| match event {
        Event::Change(change) => change.new_bytes(),
        Event::Hit(hit) => hit.new_bytes(),
        _ => None,
    };
    match watch_child(8 * WORDS, options)?.iter().rev().find_map(value) {
        Some(bytes) if u64::from(bytes[0]) == WRITES => Ok("found a test write in a large buffer".into()),
        _ => Err(Error::new("a test buffer was written, and comparing it found nothing")),
    }
}

fn every_write_was_seen(events: &[Event]) -> Result<String> {
    let (mut values, mut caveat) = (Vec::new(), String::new());
    for event in events {
        match event {
            Event::Hit(hit) => values.push(hit.new_value()),
            Event::Warning(warning) if caveat.is_empty() => caveat = format!("; {warning}"),
            _ => {}
        }
    }
    if values.iter().cloned().ne((1..=WRITES).map(|value| Value::Unsigned(value.into()))) {
        let error = Error::new(format!(
            "a test made {WRITES} writes, and the values seen were {}",
            Value::List(values)
        ));
        return Err(
            error.with_hint("do not trust this method here; a virtual machine may not pass debug traps on")
        );
    }
    Ok(format!("caught {WRITES} of {WRITES} test writes, with their values{caveat}"))
}

/// Fails only if no method works.
pub fn doctor(output: &OutputArgs) -> Result<i32> {
    let printer = Printer::open(output, false, &Activity::default(), None)?;
    Ok(job::run(printer, check_all).status(job::Verdicts::default()))
}

fn check_all(mut out: Output) -> Ending {
    let methods =
        [Method::Bpf, Method::Ptrace, Method::Sample].map(|method| (method.name(), test_method(method)));
    let best = methods.iter().find(|(_, result)| result.is_ok()).map(|&(name, _)| name);
    for (name, result) in
        methods.into_iter().chain([("pages", test_pages()), ("scan", test_scan())]).chain(abilities())
    {
        out.push(Record::Check { name, result });
    }
    out.note(best.map_or("No method works here.".into(), |name| format!("--method auto uses {name}.")));
    Ending { failed: best.is_none(), ..Ending::default() }
}
