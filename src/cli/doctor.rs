//! `doctor`: proves each method with real hits in a child process, and lists what else works.

use super::args::OutputArgs;
use super::job;
use super::printer::Printer;
use crate::front::{WatchRequest, run_watch};
use crate::model::{Activity, Error, Event, Method, Record, Result, Value};
use crate::session::{Ending, Options, Output, Target, abilities};
use crate::spec::Spec;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The argument that makes tripline the child.
pub const TARGET_COMMAND: &str = "self-test";
const WRITES: u64 = 3;

/// The child: says where its variable is, waits for the end of its input, and writes it.
pub fn be_the_target() -> ExitCode {
    static VARIABLE: AtomicU64 = AtomicU64::new(0);
    let told = writeln!(std::io::stdout(), "{}", VARIABLE.as_ptr() as u64);
    let _ = std::io::stdin().read(&mut [0]);
    for value in 1..=WRITES {
        std::hint::black_box(&VARIABLE).store(std::hint::black_box(value), Ordering::Relaxed);
    }
    told.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn self_test(method: Method) -> Result<String> {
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
    let specs = vec![Spec::parse(&format!("mem:{}/8:w", addr.trim()))?];
    let request = WatchRequest {
        target: Target::Attach(child.id() as i32),
        specs,
        pin: false,
        duration: Some(Duration::from_secs(20)),
        on_hit: None,
    };
    let ((out, records, _), mut gate) = (Output::channel(), child.stdin.take());
    let reader = std::thread::spawn(move || {
        let open_gate =
            |record: &Record| drop(gate.take_if(|_| matches!(record, Record::Event(Event::Armed(_)))));
        records.into_iter().flatten().inspect(open_gate).collect::<Vec<_>>()
    });
    run_watch(&request, Options { method: Some(method), ..Options::default() }, out);
    let (mut values, mut caveat) = (Vec::new(), String::new());
    let records = reader.join().unwrap_or_default();
    let _ = child.wait();
    for record in records {
        match record {
            Record::Error(error) => return Err(error),
            Record::Event(Event::Hit(hit)) => values.push(hit.new_value()),
            Record::Event(Event::Warning(warning)) if caveat.is_empty() => caveat = format!("; {warning}"),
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
        [Method::Bpf, Method::Ptrace, Method::Sample].map(|method| (method.name(), self_test(method)));
    let best = methods.iter().find(|(_, result)| result.is_ok()).map(|&(name, _)| name);
    for (name, result) in methods.into_iter().chain(abilities()) {
        out.push(Record::Check { name, result });
    }
    out.note(best.map_or("No method works here.".into(), |name| format!("--method auto uses {name}.")));
    Ending { failed: best.is_none(), ..Ending::default() }
}
