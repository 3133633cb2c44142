//! Parses watch specs, expressions and session scripts into trees.
//!
//! The parsers are hand-written and need no target: they check syntax only, and leave names and types to the
//! sizer. Every node keeps its span in the source text, so that a later error can point at it. Sizes and nesting
//! are limited, since the text may come from anywhere.
//!
//! `watch` parses a spec, `parser` an expression into the tree of `expr`, and `script` a script into the commands
//! of `command`.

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
pub use format::FormatCount;
pub use format::{Conversion, Format, MAX_WIDTH};
pub use pattern::parse_pattern;
pub use script::{MAX_SCRIPT_BYTES, open_blocks_after, parse_duration, parse_script};
pub use suggest::did_you_mean;
pub use watch::{ObjectOptions, Spec, Subject};
