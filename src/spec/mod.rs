//! Turns specs, expressions and session commands into trees with spans.

mod command;
mod expr;
mod format;
mod lexer;
mod options;
mod parser;
mod pattern;
mod script;
mod suggest;
mod watch;

pub use command::{COMMANDS, Command, CommandKind, FrameMove, Query, help};
pub use expr::{Expr, ExprKind, Expression, Finder, Subscript, TypeName, UnaryOp};
pub use format::{Conversion, Count, Format, MAX_WIDTH};
pub use pattern::parse_pattern;
pub use script::{MAX_SCRIPT_BYTES, open_blocks_after, parse_duration, parse_script};
pub use suggest::did_you_mean;
pub use watch::{ObjectOptions, Spec, Subject};
