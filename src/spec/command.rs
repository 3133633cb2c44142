//! The commands of the session language, and their help.

use super::{Expression, Spec, did_you_mean};
use crate::model::{Error, Result, Source, Span};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// Every command: its name, its arguments, and what it does.
pub const COMMANDS: [(&str, &str, &str); 29] = [
    (
        "watch",
        "[OPTION]... SPEC [{ ... }]",
        "stop at a hit; or run the block with the thread held, then go on",
    ),
    ("break", "FUNCTION [{ ... }]", "the same for execution; the block sees the function's arguments"),
    ("trace", "[OPTION]... SPEC", "report hits and never stop"),
    ("catch", "crash [{ ... }]", "stop at a crash, or run the block, with the crashing thread held"),
    ("list", "", "show the watches"),
    ("delete", "N", "remove a watch"),
    ("disable", "N", "keep a watch but free its slots"),
    ("enable", "N", "arm a disabled watch again"),
    ("continue", "[TIME]", "run until a stop, the target's end, or the time"),
    ("run", "[TIME]", "the same as continue"),
    ("finish", "", "run until the chosen frame returns"),
    ("restart", "", "launch the command again, with the watches kept"),
    ("stop", "", "in a block: stay stopped afterwards"),
    ("print", "EXPR", "show a value"),
    ("backtrace", "", "show the stopped thread's stack"),
    ("frame", "[N]", "choose the frame that names refer to; 0 is the innermost"),
    ("up", "[N]", "choose its caller, or the frame N further out"),
    ("down", "[N]", "choose the frame that it has called, or the one N further in"),
    ("registers", "", "show the stopped thread's registers"),
    ("threads", "", "show every thread and where it is"),
    ("echo", "TEXT", "print the text"),
    ("set", "$NAME = EXPR", "set a script variable; $exit and hits(N) are built in"),
    ("if", "COND { ... } [else { ... }]", "run a block if the condition holds"),
    ("assert", "COND", "end with status 1 unless the condition holds"),
    ("core", "FILE", "write a core file"),
    ("gdb", "", "hand the stopped process to gdb"),
    ("detach", "", "remove all watches and let the target run on"),
    ("kill", "", "kill the target"),
    ("exit", "[N]", "end the session"),
];

#[derive(Clone, Debug)]
pub struct Command {
    pub kind: CommandKind,
    pub span: Span,
    pub source: Arc<Source>,
}

#[derive(Clone, Debug)]
pub enum CommandKind {
    /// `watch`, `break` or `trace`; only the last does not stop.
    Watch {
        spec: Box<Spec>,
        pin: bool,
        stops: bool,
        block: Option<Rc<[Command]>>,
    },
    Delete(Expression),
    Disable(Expression),
    Enable(Expression),
    CatchCrash(Option<Rc<[Command]>>),
    Continue(Option<Duration>),
    Finish,
    Restart,
    /// `frame`, `up` or `down`, with its number if one was given.
    Frame(FrameMove, Option<Expression>),
    Stop,
    Show(Query),
    Set {
        name: String,
        value: Expression,
    },
    If {
        condition: Expression,
        then: Vec<Command>,
        otherwise: Vec<Command>,
    },
    Assert(Expression),
    Core(String),
    Gdb,
    Detach,
    Kill,
    Exit(Option<Expression>),
}

#[derive(Clone, Copy, Debug)]
pub enum FrameMove {
    To,
    Up,
    Down,
}

/// A command that only shows something.
#[derive(Clone, Debug)]
pub enum Query {
    List,
    Print(Expression),
    Backtrace,
    Registers,
    Threads,
    Echo(String),
    Help(Option<String>),
}

pub(super) fn unknown_command(name: &str) -> Error {
    const OF_GDB: [&str; 8] = ["step", "s", "next", "n", "stepi", "until", "call", "x"];
    let hint = match name {
        _ if OF_GDB.contains(&name) => Some("`gdb` hands the stopped process to gdb, which has it".into()),
        "info" => Some("`list`, `threads` and `registers` show those".into()),
        "rwatch" | "awatch" => Some("write `watch NAME:r` for reads, or `watch NAME:rw`".into()),
        _ => did_you_mean(name, COMMANDS.map(|(name, ..)| name)),
    };
    Error::new(format!("there is no command `{name}`"))
        .with_hint(hint.unwrap_or_else(|| "`help` lists the commands".into()))
}

/// Gives an error in the command `name` that has no fix of its own the command's form as one.
pub(super) fn with_usage(error: Error, name: &str) -> Error {
    match COMMANDS.iter().find(|(known, ..)| *known == name).filter(|_| error.hint().is_none()) {
        Some((_, arguments, _)) => error.with_hint(format!("write `{name} {arguments}`")),
        None => error,
    }
}

/// A line on the command `topic`, or on every one.
pub fn help(topic: Option<&str>) -> Result<String> {
    let wanted = COMMANDS.iter().filter(|(name, ..)| topic.is_none_or(|topic| topic == *name));
    let lines: Vec<String> =
        wanted.map(|(name, arguments, what)| format!("{:36}{what}", format!("{name} {arguments}"))).collect();
    match topic {
        Some("watch" | "trace") => {
            Ok(lines.join("\n") + "\nOPTION is --pin, --pick 'COND', --until FUNCTION or --after-free")
        }
        Some(topic) if lines.is_empty() => Err(unknown_command(topic)),
        _ => Ok(lines.join("\n")),
    }
}
