//! Runs the session language.

use super::engine::{Engine, Halt, Outcome, Subject};
use super::watch::refused;
use super::watches::Watch;
use super::{Ending, Options, Output, Target};
use crate::arch;
use crate::model::{Error, Method, Record, Result, Source};
use crate::size::Object;
use crate::spec::{COMMANDS, Command, CommandKind, Expression, did_you_mean, parse_script};
use crate::target::procfs;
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
enum Leave {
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
    stop_requested: bool,
    debug: Option<(i32, usize)>,
}

pub fn run_session(target: &Target, script: Script, options: Options, out: Output) -> Ending {
    let mut engine = match Engine::new(target, options, out) {
        Ok(engine) => engine,
        Err(refusal) => return refused(refusal),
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
        let mut names: Vec<String> = entries
            .map(crate::symbols::Image::readable_name)
            .filter(|name| name.starts_with(prefix))
            .collect();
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

    fn block(&mut self, commands: &[Command]) -> Result<(), Leave> {
        commands.iter().try_for_each(|command| self.execute(command))
    }

    fn execute(&mut self, command: &Command) -> Result<(), Leave> {
        self.perform(command).map_err(|leave| match leave {
            Leave::Failed(error) => Leave::Failed(error.at(command.span).within(&command.source)),
            exit => exit,
        })
    }

    fn perform(&mut self, command: &Command) -> Result<(), Leave> {
        let record = match &command.kind {
            CommandKind::Watch { spec, pin, stops, block } => {
                return Ok(self.add(Watch::new((**spec).clone(), *pin, *stops, block.clone()))?);
            }
            CommandKind::Delete(number) | CommandKind::Disable(number) | CommandKind::Enable(number) => {
                return Ok(self.switch(number, &command.kind)?);
            }
            CommandKind::Continue(time) => return self.proceed(*time),
            CommandKind::Stop => {
                self.stop_requested = true;
                return Ok(());
            }
            CommandKind::Set { name, value } => {
                let value = self.with_scope(value, |scope, now| scope.object(&value.root)?.captured(now))?;
                self.variables.insert(name.clone(), value);
                return Ok(());
            }
            CommandKind::If { condition, then, otherwise } => {
                let branch = if self.holds(condition)? { then } else { otherwise };
                return self.block(branch);
            }
            CommandKind::Assert(condition) if self.holds(condition)? => return Ok(()),
            CommandKind::Assert(condition) => {
                let error = Error::new(format!("assertion failed: {}", condition.text()))
                    .at(condition.root.span)
                    .within(&condition.source);
                if self.engine.relay.has_prompt {
                    return Err(error.into());
                }
                self.engine.out.push(Record::Error(error));
                return Err(Leave::Exit(1));
            }
            CommandKind::Exit(status) => {
                return Err(Leave::Exit(status.as_ref().map_or(Ok(0), |status| self.number(status))? as i32));
            }
            CommandKind::Core(path) => {
                let tid = self.hold_all();
                return Ok(self.engine.save_core(tid, path.as_ref())?);
            }
            CommandKind::Gdb => {
                let tid = self.hold_all();
                self.debug = Some(self.engine.leave_stopped(tid)?);
                return Err(Leave::Exit(0));
            }
            CommandKind::Detach => {
                self.engine.disarm_all();
                self.engine.detach_threads();
                (self.engine.ended, self.halt) = (true, None);
                Record::Note("detached; the target runs on".into())
            }
            CommandKind::Kill if self.engine.is_kernel() && self.engine.child.is_none() => {
                return Err(Error::new("the kernel cannot be killed")
                    .with_hint("`exit` ends the session")
                    .into());
            }
            CommandKind::Kill => {
                self.engine.kill();
                self.halt = None;
                Record::Note("killed the target".into())
            }
            other => self.look(other)?,
        };
        self.engine.out.push(record);
        Ok(())
    }

    /// The commands that only show something.
    fn look(&mut self, kind: &CommandKind) -> Result<Record> {
        Ok(match kind {
            CommandKind::Print(expr) => {
                let value = self.with_scope(expr, |scope, now| scope.object(&expr.root)?.value(now))?;
                Record::Value { expr: expr.text().to_owned(), value }
            }
            CommandKind::Backtrace => {
                let tid = self.hold_all();
                let at_hit = self.halt.as_ref().map(|halt| halt.hit.stack.clone());
                Record::Backtrace {
                    tid,
                    comm: procfs::comm(tid),
                    stack: at_hit.map_or_else(|| self.engine.backtrace(tid), Ok)?,
                }
            }
            CommandKind::Registers => {
                let tid = self.hold_all();
                let (_, registers) = self.engine.held_thread(tid)?;
                Record::Registers(
                    arch::REGISTER_NAMES
                        .into_iter()
                        .zip(registers.general)
                        .chain([(arch::PC_NAME, registers.pc), ("flags", registers.flags)])
                        .collect(),
                )
            }
            CommandKind::Threads => {
                let tid = self.hold_all();
                Record::Threads(self.engine.thread_rows(tid)?)
            }
            CommandKind::Echo(text) => Record::Echo(text.clone()),
            CommandKind::Help(topic) => {
                let wanted =
                    COMMANDS.iter().filter(|(name, ..)| topic.as_ref().is_none_or(|topic| topic == name));
                let lines: Vec<String> = wanted
                    .map(|(name, arguments, what)| format!("{:36}{what}", format!("{name} {arguments}")))
                    .collect();
                if let Some(topic) = topic.as_ref().filter(|_| lines.is_empty()) {
                    let hint = did_you_mean(topic, COMMANDS.map(|(name, ..)| name))
                        .unwrap_or_else(|| "`help` lists them".into());
                    return Err(Error::new(format!("there is no command `{topic}`")).with_hint(hint));
                }
                Record::Echo(lines.join("\n"))
            }
            _ => {
                self.engine.drain_all();
                Record::Watches(self.engine.watch_rows())
            }
        })
    }

    /// Holds every thread, and gives the current one.
    fn hold_all(&mut self) -> i32 {
        self.engine.freeze();
        self.current_thread().unwrap_or(0)
    }

    fn add(&mut self, mut watch: Watch) -> Result<()> {
        self.engine.freeze();
        self.fix_to_scope(&mut watch)?;
        self.engine.add_watches(vec![watch])
    }

    fn switch(&mut self, number: &Expression, kind: &CommandKind) -> Result<()> {
        let number = self.number(number).and_then(|number| self.engine.existing(number))?;
        self.engine.freeze();
        match (kind, self.engine.watch(number).enabled) {
            (CommandKind::Enable(_), true) => {}
            (CommandKind::Enable(_), false) => {
                self.engine.arm_watches(&[number]).inspect_err(|_| self.engine.disarm(number))?
            }
            _ => {
                let deleted = matches!(kind, CommandKind::Delete(_));
                self.engine.disarm(number);
                self.engine.halts.retain(|halt| halt.hit.place.watch != number);
                let watch = self.engine.watch_mut(number);
                (watch.deleted, watch.ever_armed) = (deleted, true);
                self.engine.announce_disarmed(number, if deleted { "deleted" } else { "disabled" }.into());
            }
        }
        Ok(())
    }

    fn proceed(&mut self, time: Option<Duration>) -> Result<(), Leave> {
        if self.engine.ended {
            self.engine.out.push(Record::Note("the target is not running any more".into()));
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
            self.engine.out.push(Record::Note(format!("{why}; thread {tid} is stopped")));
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
                    let note = self
                        .engine
                        .exit_status
                        .map(|status| format!("the target ended with status {status}"));
                    note.into_iter().for_each(|note| self.engine.out.push(Record::Note(note)));
                    return Ok(());
                }
            }
        }
    }
}
