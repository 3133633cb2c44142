//! Runs a session: takes commands as they come, and lets the target run between them.

use super::engine::{Engine, Halt, Outcome, Subject};
use super::{Ending, Options, Output, Target};
use crate::model::{Error, Method, Record, Result, Source};
use crate::sizer::Object;
use crate::spec::{Command, CommandKind, parse_script};
use crate::symbols::Image;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

/// What a pipe or a prompt sends.
pub enum Input {
    Commands(Arc<Source>),
    /// Ctrl-C at the prompt.
    Interrupt,
    /// Asks for the names that begin so.
    Complete(String, Sender<Vec<String>>),
}

/// Where a session's commands come from.
pub enum Script {
    Whole(Vec<Command>),
    Pipe(Receiver<Input>),
    Prompt(Receiver<Input>),
}

/// Why commands stop being run.
pub enum Leave {
    Failed(Error),
    Exit(i32),
}

impl From<Error> for Leave {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Interpreter {
    pub engine: Engine,
    /// The command that runs beside a kernel watch, until the first `continue` starts it.
    beside_kernel: Vec<std::ffi::OsString>,
    pub variables: FxHashMap<String, Object>,
    /// The hit that the target is stopped at, or whose block is running.
    pub halt: Option<Halt>,
    /// The target stays stopped between commands. One that was attached to otherwise runs.
    stopped: bool,
    pub stop_requested: bool,
    pub debug: Option<(i32, usize)>,
}

pub fn run_session(target: &Target, script: Script, options: Options, out: Output) -> Ending {
    let mut engine = match Engine::new(target, options, out) {
        Ok(engine) => engine,
        Err((error, out)) => return out.refuse(error),
    };
    (engine.relay.is_session, engine.relay.has_prompt) = (true, matches!(script, Script::Prompt(_)));
    if let Err(error) = engine.start(target, false).and_then(|()| engine.load_libraries(true)) {
        return engine.finish(Some(error));
    }
    let beside_kernel = if let Target::Kernel(command) = target { command.clone() } else { Vec::new() };
    let stopped = matches!(target, Target::Launch(_));
    let mut interpreter = Interpreter {
        engine,
        beside_kernel,
        variables: FxHashMap::default(),
        halt: None,
        stopped,
        stop_requested: false,
        debug: None,
    };
    let result = match script {
        Script::Whole(commands) => commands.iter().try_for_each(|command| interpreter.top_level(command)),
        Script::Pipe(inputs) | Script::Prompt(inputs) => interpreter.converse(&inputs),
    };
    let Interpreter { mut engine, debug, .. } = interpreter;
    if engine.child.is_some() && !engine.seats.is_empty() {
        engine.drain_all();
        engine.kill();
    }
    let gave_up = engine.relay.gave_up.map(|signal| 128 + signal);
    let (status, failure) = match result {
        Err(Leave::Exit(status)) => (status, None),
        Err(Leave::Failed(error)) => (0, Some(error)),
        Ok(()) => (gave_up.unwrap_or(0), None),
    };
    let ending = engine.finish(failure);
    Ending { status: Some(status), child: None, debug, failed: ending.failed && status == 0, ..ending }
}

impl Interpreter {
    /// Runs commands as they arrive. A mistake is reported, and the session goes on.
    fn converse(&mut self, inputs: &Receiver<Input>) -> Result<(), Leave> {
        let mut failed = false;
        loop {
            self.engine.out.push(Record::Ready);
            let results = match self.next_input(inputs) {
                Ok(Some(Input::Commands(source))) => match parse_script(&source) {
                    Ok(commands) => commands.iter().try_for_each(|command| self.top_level(command)),
                    Err(error) => Err(error.into()),
                },
                Ok(Some(_)) => {
                    self.stop("interrupted");
                    Ok(())
                }
                Ok(None) => {
                    return if failed && !self.engine.relay.has_prompt {
                        Err(Leave::Exit(125))
                    } else {
                        Ok(())
                    };
                }
                Err(leave) => Err(leave),
            };
            match results {
                Err(Leave::Failed(error)) => {
                    self.engine.out.push(Record::Error(error));
                    self.engine.out.push(Record::Done { ok: false });
                    failed = true;
                }
                other => other?,
            }
        }
    }

    /// Waits for input, with a target that is not stopped running meanwhile.
    fn next_input(&mut self, inputs: &Receiver<Input>) -> Result<Option<Input>, Leave> {
        loop {
            self.engine.flush();
            let mut received = inputs.try_recv();
            let is_empty =
                |received: &Result<Input, TryRecvError>| matches!(received, Err(TryRecvError::Empty));
            if is_empty(&received) && !self.stopped && !self.engine.ended {
                self.resume(|| {
                    received = inputs.try_recv();
                    !is_empty(&received)
                })?;
            } else if is_empty(&received) && !self.engine.idle() {
                return Ok(None);
            }
            match received {
                Ok(Input::Complete(prefix, reply)) => drop(reply.send(self.names_from(&prefix))),
                Ok(input) => return Ok(Some(input)),
                Err(TryRecvError::Disconnected) => return Ok(None),
                Err(TryRecvError::Empty) => {}
            }
        }
    }

    fn names_from(&self, prefix: &str) -> Vec<String> {
        let Some(&id) = self.engine.watched_spaces().first() else { return Vec::new() };
        let modules = self.engine.program(id).modules;
        let entries = modules.iter().flat_map(|module| module.image.own_symbols().entries());
        let mut names: Vec<String> =
            entries.map(Image::readable_name).filter(|name| name.starts_with(prefix)).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn top_level(&mut self, command: &Command) -> Result<(), Leave> {
        let result = self.execute(command);
        if !matches!(result, Err(Leave::Failed(_))) {
            let failed_assertion =
                matches!(result, Err(Leave::Exit(_))) && matches!(command.kind, CommandKind::Assert(_));
            self.engine.out.push(Record::Done { ok: !failed_assertion });
        }
        self.engine.flush();
        if self.engine.relay.gave_up.is_some() || self.engine.out.is_closed() {
            return Err(Leave::Exit(self.engine.relay.gave_up.map_or(0, |signal| 128 + signal)));
        }
        result
    }

    /// Holds every thread, and gives the current one.
    pub fn hold_all(&mut self) -> i32 {
        self.engine.freeze();
        self.current_thread().unwrap_or(0)
    }

    pub fn proceed(&mut self, time: Option<Duration>) -> Result<(), Leave> {
        if self.engine.ended {
            self.engine.out.note("the target is not running any more");
            return Ok(());
        }
        self.engine.launch_beside_kernel(&std::mem::take(&mut self.beside_kernel))?;
        self.engine.untrace_if_sampling();
        self.stopped = false;
        let deadline = time.map(|time| Instant::now() + time);
        let result = self.resume(|| deadline.is_some_and(|deadline| Instant::now() >= deadline));
        self.engine.freeze();
        self.engine.flush_unfinished(|draft| draft.raw.in_kernel);
        self.engine.take_tallies();
        self.stopped |=
            matches!(self.engine.subject, Subject::Launched(_)) && self.engine.method != Method::Sample;
        result
    }

    fn stop(&mut self, why: &str) {
        let tid = self.hold_all();
        if !std::mem::replace(&mut self.stopped, !self.engine.tracer.is_empty()) && self.stopped {
            self.engine.out.note(format!("{why}; thread {tid} is stopped"));
        }
    }

    /// Runs the target, and the blocks of the watches that fire, until `reached` or a stop.
    fn resume(&mut self, mut reached: impl FnMut() -> bool) -> Result<(), Leave> {
        loop {
            self.halt = None;
            self.engine.thaw();
            match self.engine.run(|_| reached())? {
                Outcome::Halted(halt) => {
                    let block = self.engine.watch(halt.hit.place.watch).block.clone();
                    (self.halt, self.stop_requested) = (Some(*halt), block.is_none());
                    let result = self.block(&block.unwrap_or_default());
                    if self.stop_requested || matches!(result, Err(Leave::Failed(_))) {
                        self.stop("hit");
                        return result;
                    }
                    result?;
                }
                Outcome::Interrupted => {
                    self.stop("interrupted");
                    return Ok(());
                }
                Outcome::Reached => return Ok(()),
                Outcome::Ended => {
                    if let Some(status) = self.engine.exit_status {
                        self.engine.out.note(format!("the target ended with status {status}"));
                    }
                    return Ok(());
                }
            }
        }
    }
}
